"""The two ways in which Covey says no."""


class InputError(Exception):
    """Bad usage or bad input. The message names the file, the cause and the remedy."""


class RefusedError(Exception):
    """A rule, a gate or a verification said no."""

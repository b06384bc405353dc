"""The ways in which Covey says no."""


class InputError(Exception):
    """Bad usage or bad input. The message names the file, the cause and the remedy."""


class RefusedError(Exception):
    """A rule, a gate or a verification said no."""


class StorageError(InputError):
    """The database or the object store failed. The same request may succeed later."""

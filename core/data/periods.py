"""Read a period from the two ends that a person typed."""

from collections.abc import Callable

from covey.core.protocol.gateway import Period
from covey.core.text import dates


def read_period(
    since: str | None,
    until: str | None,
    zone: str | None = None,
    spell: Callable[[str], str] = "--{}".format,
) -> Period:
    """A day counts to its end. Without `zone` a day is in UTC, and a time must give its own.

    `spell` names the two fields in an error, by default as the command line's options.
    """

    def read(text: str, field: str) -> dates.Moment:
        return dates.read(text, local=dates.zone(zone)) if zone else dates.read_field(text, field)

    return Period(
        since=None if since is None else read(since, spell("since")).start,
        until=None if until is None else read(until, spell("until")).last,
    )

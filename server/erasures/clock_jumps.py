"""Notice when the clock jumps ahead under a running server, so that retention waits for a week.

That is time enough to set the clock right. A jump while no server runs cannot be told from a pause.
"""

import time
from datetime import datetime, timedelta

from sqlalchemy import Connection

from covey.compliance.requests import records
from covey.server.alerts import notifications
from covey.server.fleet import Fleet

_LEAST = timedelta(hours=1)
_DOUBTED_FOR = timedelta(days=7)
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # only Linux has the first


def boot_time_s() -> float:
    """When the machine started, by the clock. It changes only when the clock is set."""
    return time.time() - time.clock_gettime(_UPTIME)


_seen = {"boot_time_s": boot_time_s()}  # by this process


def notice(fleet: Fleet) -> None:
    """Record a jump since this process last looked, and raise an alert."""
    now, boot_s = fleet.clock.now(), boot_time_s()
    if (jump := timedelta(seconds=boot_s - _seen["boot_time_s"])) >= _LEAST:
        with fleet.database.writing() as connection:
            records.mark(connection, "jumped from", counted_time(connection, now - jump))
            records.mark(connection, "jumped to", now)
            text = (
                f"The server's clock jumped ahead by {jump / timedelta(hours=1):,.0f} hours. "
                "Retention leaves that time out for seven days; if the clock is wrong, set it."
            )
            notifications.queue(fleet, connection, "clock.jumped", text)
    _seen["boot_time_s"] = boot_s


def counted_time(connection: Connection, now: datetime) -> datetime:
    """The time that retention goes by."""
    before = records.marked(connection, "jumped from")
    after = records.marked(connection, "jumped to")
    if before and after and before <= now < after + _DOUBTED_FOR:
        return min(now, before + abs(now - after))
    return now

"""How far the robot's clock can be trusted to delete by. The rules:

- Time counts as it passes, with or without a server.
- While the service runs, any step of the clock against the machine's uptime is a jump.
- A pause of the service counts if it is up to a quarter of `keep_days`. A longer one is a jump.
- A jump does not count, until a check-in finds the server's clock in agreement.

So a wrong clock deletes nothing early, and a robot that is offline keeps nothing for more than
`keep_days` of the time that counts.
"""

import logging
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

from pydantic import AwareDatetime

from covey.client.directory import RobotDirectory
from covey.core.errors import InputError
from covey.core.protocol.gateway import ErasureOrder, Period
from covey.core.system.files import read_json, write_atomically
from covey.core.values import Value

FILE = "clock.json"
CLOCK_TOLERANCE = timedelta(minutes=5)

_log = logging.getLogger(__name__)
_WRITTEN_EVERY = timedelta(hours=1)
_SURELY_FUTURE = timedelta(days=1)
_NEVER = datetime.fromtimestamp(0, UTC)


class _Record(Value):
    """Without the file, all time so far is one jump."""

    format: Literal[1] = 1
    seen: AwareDatetime = _NEVER  # the robot's clock, when it was last noted
    jumps: tuple[tuple[AwareDatetime, AwareDatetime], ...] = ()  # each from one reading to another


def clock_fault(ahead: timedelta) -> str | None:
    """What to tell the owner, if the clock is that far ahead of the server's."""
    if abs(ahead) <= CLOCK_TOLERANCE:
        return None
    minutes = round(abs(ahead) / timedelta(minutes=1))
    amount = f"{minutes // 1440} days" if minutes >= 2880 else f"{minutes} minutes"
    side = "ahead of" if ahead > timedelta() else "behind"
    return f"its clock is {amount} {side} the server's; set it, or start NTP"


def counted_time(directory: RobotDirectory, now: datetime) -> datetime:
    """The time that expiry goes by: `now`, less the jumps of the last `keep_days`."""
    keep = timedelta(days=directory.settings.logs.keep_days)
    oldest, _ = _count_back(_after_pause(directory, _read(directory), now), keep)
    return min(now, oldest + keep)


class Timekeeper:
    """Watches the clock for the robot's service."""

    def __init__(self, directory: RobotDirectory) -> None:
        self._directory = directory
        self._last: tuple[datetime, float] | None = None

    def tick(self, now: datetime, uptime_s: float | None = None) -> None:
        """Call it often, and before anything expires."""
        directory, stored = self._directory, _read(self._directory)
        uptime_s = time.clock_gettime(time.CLOCK_BOOTTIME) if uptime_s is None else uptime_s
        if self._last is None:
            record = _after_pause(directory, stored, now)
        else:
            expected = self._last[0] + timedelta(seconds=uptime_s - self._last[1])
            jumped = [(expected, now)] if abs(now - expected) > CLOCK_TOLERANCE else []
            record = stored.model_copy(update={"seen": now, "jumps": (*stored.jumps, *jumped)})
            if stored.seen == _NEVER:
                record = _after_pause(directory, stored, now)
        is_news = record.jumps != stored.jumps
        with suppress(OSError):  # on a full disk, the next tick finds the jump again
            if is_news or abs(now - stored.seen) >= _WRITTEN_EVERY:
                _, recent = _count_back(record, timedelta(days=directory.settings.logs.keep_days))
                _write(directory, record.model_copy(update={"jumps": recent}))
            if is_news and stored.seen != _NEVER:
                _log.warning(
                    "the clock went from %s to %s; logs do not age by that until the server agrees",
                    *(f"{reading:%F %R}" for reading in record.jumps[-1]),
                )
            self._last = now, uptime_s


def compare(directory: RobotDirectory, now: datetime, server_time: datetime) -> None:
    """Let all time so far count, if a check-in finds that the two clocks agree."""
    stored = _read(directory)
    is_news = stored.jumps or abs(now - stored.seen) >= _WRITTEN_EVERY
    if is_news and abs(now - server_time) <= CLOCK_TOLERANCE:
        with suppress(OSError):  # a full disk must not stop the orders
            _write(directory, _Record(seen=now))


def as_logged(order: ErasureOrder, now: datetime, server_time: datetime) -> ErasureOrder:
    """Add to an order's visits the times under which a wrong clock may have logged them.

    They are each visit by the robot's clock, if that is wrong now, and all of the future, for a log
    that is dated then may be from any time.
    """
    if not order.visits:
        return order
    visits = [*order.visits, Period(since=server_time + _SURELY_FUTURE)]
    if abs(ahead := now - server_time) > CLOCK_TOLERANCE:
        early, late = ahead - CLOCK_TOLERANCE, ahead + CLOCK_TOLERANCE
        visits += [
            Period(
                since=visit.since and visit.since + early, until=visit.until and visit.until + late
            )
            for visit in order.visits
        ]
    return order.model_copy(update={"visits": tuple(visits)})


def _after_pause(directory: RobotDirectory, record: _Record, now: datetime) -> _Record:
    longest = timedelta(days=directory.settings.logs.keep_days) / 4
    counts = -CLOCK_TOLERANCE <= now - record.seen <= longest
    jumps = record.jumps if counts else (*record.jumps, (record.seen, now))
    return record.model_copy(update={"seen": now, "jumps": jumps})


def _count_back(
    record: _Record, length: timedelta
) -> tuple[datetime, tuple[tuple[datetime, datetime], ...]]:
    """The clock's reading that much counted time ago, and the jumps since."""
    reading, first = record.seen - length, len(record.jumps)
    for before, after in reversed(record.jumps):
        if reading >= after:
            break
        reading, first = before - (after - reading), first - 1
    return reading, record.jumps[first:]


def _read(directory: RobotDirectory) -> _Record:
    try:
        return read_json(_Record, directory.path / FILE)
    except (InputError, FileNotFoundError):
        return _Record()


def _write(directory: RobotDirectory, record: _Record) -> None:
    write_atomically(directory.path / FILE, record.to_json(), private=True)

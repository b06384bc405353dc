"""Which robots are ready to train now, and at which hours they were lately."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, Row, select

from covey.core.protocol.gateway import CheckIn
from covey.server.fleet import Fleet
from covey.server.storage.tables.robots import check_ins

KEPT_DAYS = 14  # then the sweep removes what a check-in reported
_STALE = timedelta(minutes=1)  # the same state is not written more often


def record(fleet: Fleet, robot: str, state: CheckIn) -> None:
    now = fleet.clock.now().astimezone(UTC)
    fields = state.model_dump(exclude={"protocol", "folder"})  # which are kept elsewhere
    with fleet.reading() as connection:
        last = connection.execute(select(check_ins).filter_by(robot=robot)).first()
    same = last and all(getattr(last, name) == value for name, value in fields.items())
    if last and same and abs(now - last.time) < _STALE:
        return
    hours = dict(last.ready_hours if last else {})
    if state.ready:
        hours[str(now.date())] = hours.get(str(now.date()), 0) | 1 << now.hour
    with fleet.transaction() as ledger:
        row = fields | {"robot": robot, "time": now, "ready_hours": hours}
        ledger.connection.execute(check_ins.delete().filter_by(robot=robot))
        ledger.connection.execute(check_ins.insert(), row)


def latest(connection: Connection) -> dict[str, Row[Any]]:
    return {row.robot: row for row in connection.execute(select(check_ins))}


def is_online(fleet: Fleet, seen: datetime) -> bool:
    return seen > online_since(fleet)


def online_since(fleet: Fleet) -> datetime:
    return fleet.clock.now() - _STALE - timedelta(seconds=3 * fleet.settings.check_in_s)


def usual_hours(ready_hours: dict[str, int]) -> set[int]:
    """The hours in which a robot was ready on half or more of the days that it ever was."""
    days = Counter(hour for bits in ready_hours.values() for hour in range(24) if bits >> hour & 1)
    return {hour for hour, count in days.items() if 2 * count >= len(ready_hours)}

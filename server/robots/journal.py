"""Keep the roster in the journal, so that a restore undoes no step of a robot's life."""

from datetime import datetime
from typing import Literal

from sqlalchemy import select

from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger
from covey.compliance.tables.ties import ties
from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.storage.tables.robots import invitations, robots


class _Tie(Value):
    kind: str
    name: str
    since: datetime | None
    until: datetime | None


class _Member(Value):
    format: Literal[1, 2] = 2
    name: str
    certificate: str
    tls_key: str
    expires: datetime
    isolated: bool
    ties: tuple[_Tie, ...]
    dismissal: str | None = None
    wipe: str | None = None


_ROBOTS = EntryKind("robots", _Member)


def record(ledger: Ledger, robot: str) -> None:
    """Call it in each transaction that changes the robot's row or its ties."""
    if member := _stored(ledger, robot):
        ledger.journal.record(_ROBOTS, robot, member)


def replay(fleet: Fleet, ledger: Ledger) -> list[str]:
    """Unused tokens end, since one may have been used or replaced."""
    connection = ledger.connection
    for member in fleet.journal.entries(_ROBOTS):
        if member == (stored := _stored(ledger, member.name)):
            continue
        row = member.model_dump(exclude={"format", "ties"})
        if stored:
            connection.execute(robots.update().filter_by(name=member.name).values(row))
        else:
            connection.execute(robots.insert(), row | {"assignments": 0})
        rekeyed = stored and stored.certificate != member.certificate  # its bundle keys are stale
        if rekeyed or member.dismissal:
            unassigned = {"version": None, "assignment": None}
            connection.execute(robots.update().filter_by(name=member.name).values(unassigned))
        connection.execute(ties.delete().filter_by(robot=member.name))
        rows = [tie.model_dump() | {"robot": member.name} for tie in member.ties]
        connection.execute(ties.insert(), rows)
    ended = connection.execute(invitations.delete().filter_by(used_by=None)).rowcount
    return [f"invitations: {ended} that were unused have ended"] if ended else []


def _stored(ledger: Ledger, robot: str) -> _Member | None:
    if (row := ledger.connection.execute(select(robots).filter_by(name=robot)).first()) is None:
        return None
    rows = ledger.connection.execute(select(ties).filter_by(robot=robot).order_by(ties.c.id))
    fields = {name: getattr(row, name) for name in _Member.model_fields if name in robots.c}
    robot_ties = tuple(_Tie.model_validate(tie, from_attributes=True) for tie in rows)
    return _Member(**fields, ties=robot_ties)

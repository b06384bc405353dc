"""Store requests and legal holds: in the database, and in the journal, which outlives a restore."""

from collections.abc import Mapping
from datetime import date, datetime
from typing import Literal, TypeAlias

from pydantic import AwareDatetime
from sqlalchemy import Connection, Table, select

from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests.subject_requests import RecordingSpan, Request, Words
from covey.compliance.tables.erasure import concerned, holds, marks, requests, shifts
from covey.core.protocol.gateway import Period
from covey.core.values import Label, Value

Mark: TypeAlias = Literal["swept", "expired", "policies sealed", "jumped from", "jumped to"]


class Hold(Value):
    format: Literal[1] = 1
    id: str
    scope: str  # in words
    subject: Label | None = None
    whole: bool = False  # it covers all of the subject's time
    spans: tuple[RecordingSpan, ...]
    ground: Words
    owner: Label
    placed: date
    review: date
    released: date | None = None
    reason: Words | None = None  # of its release


class _Shifts(Value):
    format: Literal[1] = 1
    subject: str
    shifts: tuple[tuple[str, AwareDatetime, AwareDatetime], ...]


REQUESTS = EntryKind("requests", Request)
HOLDS = EntryKind("holds", Hold)
SHIFTS = EntryKind("shifts", _Shifts)


def save(ledger: Ledger, request: Request) -> Request:
    connection = ledger.connection
    days = [event.day for event in request.events] + [(request.completed or request.entered).date()]
    row = {
        "kind": request.kind,
        "subject": request.subject,
        "due": request.due,
        "closed": None if request.is_open or request.restricts else max(days),
        "record": request.model_dump_json(),
    }
    _put(connection, requests, request.id, row)
    listed = connection.scalars(select(concerned.c.robot).filter_by(request=request.id))
    for robot in {span.robot for span in request.spans}.difference(listed):
        connection.execute(concerned.insert(), {"request": request.id, "robot": robot})
    ledger.journal.record(REQUESTS, request.id, request)
    return request


def save_hold(ledger: Ledger, hold: Hold) -> Hold:
    row = {"released": hold.released, "record": hold.model_dump_json()}
    _put(ledger.connection, holds, hold.id, row)
    ledger.journal.record(HOLDS, hold.id, hold)
    return hold


def listed_holds(connection: Connection, *, released: bool = False) -> list[Hold]:
    """By review date. `released` adds those that have ended."""
    query = select(holds.c.record) if released else select(holds.c.record).filter_by(released=None)
    listed = map(Hold.model_validate_json, connection.scalars(query))
    return sorted(listed, key=lambda hold: (bool(hold.released), hold.review, hold.id))


def add_shift(connection: Connection, subject: str, robot: str, period: Period) -> bool:
    row = {"subject": subject, "robot": robot, **dict(period)}
    if is_new := not connection.execute(select(shifts).filter_by(**row)).first():
        connection.execute(shifts.insert(), row)
    return is_new


def record_shifts(ledger: Ledger, subject: str) -> None:
    query = select(*shifts.c["robot", "since", "until"]).filter_by(subject=subject)
    entry = _Shifts(subject=subject, shifts=tuple(map(tuple, ledger.connection.execute(query))))
    ledger.journal.record(SHIFTS, subject, entry)


def replay_shifts(ledger: Ledger) -> None:
    for entry in ledger.journal.entries(SHIFTS):
        for robot, since, until in entry.shifts:
            add_shift(ledger.connection, entry.subject, robot, Period(since=since, until=until))


def mark(connection: Connection, name: Mark, time: datetime | None) -> None:
    connection.execute(marks.delete().filter_by(name=name))
    if time:
        connection.execute(marks.insert(), {"name": name, "time": time})


def marked(connection: Connection, name: Mark) -> datetime | None:
    time: datetime | None = connection.scalar(select(marks.c.time).filter_by(name=name))
    return time


def _put(connection: Connection, table: Table, name: str, row: Mapping[str, object]) -> None:
    if not connection.execute(table.update().filter_by(id=name).values(row)).rowcount:
        connection.execute(table.insert(), {**row, "id": name})

"""Requests as the officer works through them. One is not done with until it has had its reply."""

from datetime import date, datetime
from typing import get_args

from sqlalchemy import ColumnElement, Connection, func, select

from covey.compliance import requests
from covey.compliance.requests import Event, Kind, Request, Status, Step
from covey.compliance.tables.erasure import requests as table
from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.rights import deadlines, desk, recipients, records, scope
from covey.server.rights.recipients import Recipient
from covey.server.rights.records import Hold

SOON_DAYS = 7


class Queued(Value):
    id: str
    kind: Kind
    subject: str
    site: str | None  # of a visit
    received: date
    due: date
    status: Status
    days_left: int | None  # negative if overdue; none once no deadline runs
    next: str | None  # what it waits for


class Case(Queued):
    record: Request
    obstacles: tuple[str, ...]
    holds: tuple[Hold, ...]
    recipients: tuple[Recipient, ...]
    steps: tuple[Step, ...]  # that may be recorded


class Summary(Value):
    open: int
    overdue: int
    due_soon: int
    holds_to_review: int
    last_sweep: datetime | None
    sweep_stopped: bool


def next_for(request: Request) -> str | None:
    if request.status == "unverified":
        return "check their identity"
    if request.status == "pending":
        waiting = sum(each.state == "pending" for each in request.robots.values())
        if request.kind != "erasure":
            return "download their data"
        if any(each.failure for each in request.stores.values()):
            return "have a failing store repaired"
        return f"wait for {waiting} robot{'s' * (waiting > 1)}" if waiting else "wait for the sweep"
    if not request.answered:
        return "reply to them"
    return "wait for the hold's release" if request.status == "held" else None


def queued(request: Request, today: date) -> Queued:
    return Queued(
        **request.model_dump(include={"id", "kind", "subject", "site", "received", "due"}),
        status=request.status,
        days_left=None if request.answered else (request.due - today).days,
        next=next_for(request),
    )


def listed(
    fleet: Fleet, search: str, *, closed: bool, offset: int, limit: int
) -> tuple[list[Queued], int]:
    """The fewest days left first, and how many there are. Closed ones come newest first."""
    with fleet.reading() as connection:
        is_open, timed = _conditions(connection)
        text = table.c.subject + " " + table.c.id + " " + table.c.kind
        where = ~is_open if closed else is_open, text.icontains(search, autoescape=True)
        order = (table.c.due.desc(),) if closed else (~timed, table.c.due)
        query = select(table.c.record).where(*where).order_by(*order, table.c.id)
        found = connection.scalars(query.offset(offset).limit(limit)).all()
        total = connection.scalars(select(func.count()).where(*where)).one()
    today = fleet.clock.now().date()
    return [queued(Request.model_validate_json(each), today) for each in found], total


def summary(fleet: Fleet) -> Summary:
    now, swept = fleet.clock.now(), deadlines.last_sweep(fleet)
    with fleet.reading() as connection:
        is_open, timed = _conditions(connection)
        rows = connection.execute(select(table.c.due, timed).where(is_open)).all()
        holds = records.listed_holds(connection)
    left = [(due - now.date()).days for due, binds in rows if binds]
    return Summary(
        open=len(rows),
        overdue=sum(days < 0 for days in left),
        due_soon=sum(0 <= days <= SOON_DAYS for days in left),
        holds_to_review=sum(each.review <= now.date() for each in holds),
        last_sweep=swept,
        sweep_stopped=not swept or now - swept > deadlines.STOPPED_AFTER,
    )


def case(fleet: Fleet, name: str) -> Case:
    with fleet.reading() as connection:
        found = requests.find(connection, name)
        told = recipients.of(connection, scope.present(connection, found), found)
        holds = [each for each in records.listed_holds(connection) if each.id in found.holds]
    events = (Event(step=step, day=found.received, note="-") for step in get_args(Step))
    return Case(
        **dict(queued(found, fleet.clock.now().date())),
        record=found,
        obstacles=tuple(found.obstacles),
        holds=tuple(holds),
        recipients=tuple(told),
        steps=tuple(each.step for each in events if not desk.objection(found, each)),
    )


def _conditions(connection: Connection) -> tuple[ColumnElement[bool], ColumnElement[bool]]:
    """Which rows are open, and which are timed: those that have had no final reply."""
    timed = table.c.id.in_([request.id for request in requests.unanswered(connection)])
    active = requests.listed(connection, active=True)
    return timed | table.c.id.in_([request.id for request in active if request.is_open]), timed

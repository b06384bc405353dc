"""Requests as the officer works through them. One is not done with until it has had its reply."""

from datetime import date, datetime
from typing import get_args

from covey.compliance.requests import (
    deadlines,
    disclosures,
    filing,
    records,
    scope,
    subject_requests,
)
from covey.compliance.requests.disclosures import Recipient
from covey.compliance.requests.fleet_records import FleetRecords
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import Kind, Request, RequestEvent, Status, Step
from covey.core.text.names import folded
from covey.core.values import Value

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


class QueueSummary(Value):
    open: int
    overdue: int
    due_soon: int
    holds_to_review: int
    last_sweep: datetime | None
    sweep_stopped: bool


def _next_step(request: Request) -> str | None:
    if request.status == "unverified":
        return "check their identity"
    if request.status == "pending":
        waiting = sum(robot.state == "pending" for robot in request.robots.values())
        if request.kind != "erasure":
            return "download their data"
        if request.has_failing_store:
            return "have a failing store repaired"
        if not waiting:
            return "wait for the sweep"
        return "wait for 1 robot" if waiting == 1 else f"wait for {waiting} robots"
    if not request.answered:
        return "reply to them"
    return "wait for the hold's release" if request.status == "held" else None


def queued(request: Request, today: date) -> Queued:
    return Queued(
        **request.model_dump(include={"id", "kind", "subject", "site", "received", "due"}),
        status=request.status,
        days_left=None if request.answered else (request.due - today).days,
        next=_next_step(request),
    )


def listed(fleet: FleetRecords, search: str, *, closed: bool) -> list[Queued]:
    """The fewest days left first. Closed ones come newest first."""
    with fleet.reading() as connection:
        matches = [
            request
            for request in subject_requests.listed(connection)
            if request.is_queued != closed
            and folded(search) in folded(f"{request.subject} {request.id} {request.kind}")
        ]
    if closed:
        matches.sort(key=lambda request: (-request.due.toordinal(), request.id))
    else:
        matches.sort(key=lambda request: (bool(request.answered), request.due, request.id))
    today = fleet.clock.now().date()
    return [queued(request, today) for request in matches]


def summary(fleet: FleetRecords) -> QueueSummary:
    now, swept = fleet.clock.now(), deadlines.last_sweep(fleet)
    with fleet.reading() as connection:
        waiting = [request for request in subject_requests.listed(connection) if request.is_queued]
        holds = records.listed_holds(connection)
    left = [(request.due - now.date()).days for request in waiting if not request.answered]
    return QueueSummary(
        open=len(waiting),
        overdue=sum(days < 0 for days in left),
        due_soon=sum(0 <= days <= SOON_DAYS for days in left),
        holds_to_review=sum(hold.review <= now.date() for hold in holds),
        last_sweep=swept,
        sweep_stopped=not swept or now - swept > deadlines.STOPPED_AFTER,
    )


def case(fleet: FleetRecords, name: str) -> Case:
    with fleet.reading() as connection:
        request = subject_requests.find(connection, name)
        recipients = disclosures.recipients(connection, scope.present(connection, request), request)
        holds = [hold for hold in records.listed_holds(connection) if hold.id in request.holds]
    events = (RequestEvent(step=step, day=request.received, note="-") for step in get_args(Step))
    return Case(
        **dict(queued(request, fleet.clock.now().date())),
        record=request,
        obstacles=tuple(request.obstacles),
        holds=tuple(holds),
        recipients=tuple(recipients),
        steps=tuple(event.step for event in events if not filing.objection(request, event)),
    )

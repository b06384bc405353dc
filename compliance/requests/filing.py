"""Enter a request, and record what is done about it."""

from collections.abc import Sequence
from datetime import date, timedelta

from sqlalchemy import Connection

from covey.compliance.consent import decisions
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import disclosures, records, scope, spellings, subject_requests
from covey.compliance.requests.fleet_records import FleetRecords
from covey.compliance.requests.subject_requests import (
    Kind,
    RecordingSpan,
    Request,
    RequestEvent,
    RobotProgress,
    Step,
)
from covey.core.errors import InputError, RefusedError, give
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Period
from covey.core.system.files import check


def enter(fleet: FleetRecords, ledger: Ledger, request: Request) -> Request:
    """Record a new request, and act on it if the requester's identity is known."""
    ledger.append(f"{request.kind}.requested", request=request.id, law=request.law, due=request.due)
    if request.last("identity checked"):
        ledger.append("request.identity_checked", request=request.id, due=request.due)
    return settle(fleet, ledger, _begun(ledger, request) if request.verified else request)


def scope_of(
    ledger: Ledger, subject: str, kind: Kind, site: str | None, visit: Period
) -> tuple[str, list[RecordingSpan]]:
    """Give the subject and the times that a request would cover, or refuse it. It only reads."""
    spellings.check_name(subject)
    subject = spellings.of(ledger.connection, subject)
    if site is None:
        spellings.require_decided(ledger.connection, subject)
    spans = _spans(ledger, subject, site, visit)
    for other in subject_requests.listed(ledger.connection, subject=subject, active=True):
        is_same = other.is_own_erasure if site is None else set(spans) == set(other.spans)
        if kind == other.kind == "erasure" and other.is_open and is_same:
            remedy = "" if other.verified else "; it goes ahead once you note the identity check"
            raise RefusedError(f"this erasure is entered already, as request {other.id}{remedy}")
    return subject, spans


def note(
    fleet: FleetRecords, name: str, step: Step, words: str, day: date | None = None
) -> Request:
    """Record a step, and act on it. `words` say how, why or who, and are kept with the record."""
    today = fleet.clock.now().date()
    fields = {"step": step, "day": day or today, "note": words, "by": fleet.actor}
    event = check(RequestEvent, fields, "the note")
    with fleet.transaction() as ledger:
        request = subject_requests.find(ledger.connection, name)
        if not request.received <= event.day <= today + timedelta(days=1):
            raise InputError(
                f"{event.day} is not between its receipt, {request.received}, and today"
            )
        if fault := objection(request, event):
            raise RefusedError(f"request {name} {fault}")
        if step == "recipient notified":
            spans = scope.present(ledger.connection, request)
            recipients = disclosures.recipients(ledger.connection, spans)
            if words not in (names := [recipient.name for recipient in recipients]):
                raise InputError(
                    f"{words!r} is not among its recipients: {', '.join(names) or 'none'}"
                )
        if step == "replied":
            event = event.model_copy(update={"final": request.was_done_by(event.day)})
        request = request.but(events=(*request.events, event))
        if step == "identity checked" and not request.verified:
            request = _begun(ledger, request.but(verified=True))
        if step == "extended":
            due = subject_requests.legal_date(request.received, request.law, extended=True)
            request = request.but(due=due)
        ledger.append(f"request.{step.replace(' ', '_')}", request=name, due=request.due)
        return settle(fleet, ledger, request)


def tie(fleet: FleetRecords, subject: str, robots: Sequence[str], period: Period) -> None:
    """Record that a teleoperator drove these robots, or may have, in that time."""
    spellings.check_name(subject)
    require_ends(period, "a shift")
    with fleet.transaction() as ledger:
        connection = ledger.connection
        subject = spellings.of(connection, subject)
        robots = [spellings.find_robot(connection, robot) for robot in robots]
        active = subject_requests.listed(connection, subject=subject, active=True)
        if any(request.erases for request in active):
            raise RefusedError(
                "their erasure is under way; when it is complete, tie them and enter another"
            )
        for robot in robots:
            if records.add_shift(connection, subject, robot, period):
                ledger.append("teleoperator.tied", subject, robot=robot, **dict(period))
        records.record_shifts(ledger, subject)


def extend_to(fleet: FleetRecords, ledger: Ledger, request: Request, subject: str) -> None:
    """Make a request that is in force cover all of a subject, after two spellings were merged."""
    spans = tuple(_spans(ledger, subject, None, scope.ALWAYS))
    request = request.but(subject=subject, spans=spans, scan=None)
    if request.erases:
        request = _begun(ledger, request)  # each robot erases again, perhaps a longer time
    enforce(fleet, ledger, records.save(ledger, request))


def require_known(connection: Connection, subject: str) -> None:
    """Also accepts a name that is only in a request, which is all that erasure may leave."""
    spellings.check_name(subject)
    if all(request.site for request in subject_requests.listed(connection, subject=subject)):
        spellings.require_known(connection, subject)


def require_ends(period: Period, what: str) -> None:
    if not (period.since and period.until and period.since < period.until):
        raise InputError(
            f"{what} needs a start and a later end", give("give {} and {}", "since", "until")
        )


def enforce(fleet: FleetRecords, ledger: Ledger, request: Request) -> None:
    """Restrict the data, or free it, as the request now stands."""
    if request.site is None:
        change = decisions.restrict if request.restricts else decisions.lift
        change(ledger, request.subject, reason(request))
    fleet.restrict_clips(ledger.connection, (span.robot for span in request.spans))


def reason(request: Request) -> str:
    return f"request:{request.id}"


def _spans(ledger: Ledger, subject: str, site: str | None, visit: Period) -> list[RecordingSpan]:
    connection, now = ledger.connection, ledger.clock.now()
    if site is None:
        if visit != scope.ALWAYS:
            raise InputError(
                "a start and an end give the time of a visit", give("name its {} too", "site")
            )
        require_known(connection, subject)
        past = scope.of_subject(connection, subject, Period(until=now))
        owned = [span for span in scope.of_subject(connection, subject) if not span.passing]
        return owned + [span for span in past if span.passing]
    require_ends(visit, "a visit")
    if not visit.overlaps(Period(until=now)):
        raise InputError(f"the visit is still to come: it is now {now:%F %R} UTC")
    until = min(visit.until or now, now)
    return scope.of_site(connection, site, Period(since=visit.since, until=until))


def _begun(ledger: Ledger, request: Request) -> Request:
    """Act on a verified request. An erasure ends all consent, so that nothing new arrives."""
    if request.kind == "restriction":
        return request.but(completed=ledger.clock.now())
    if request.kind != "erasure":
        return request
    if request.site is None:
        decisions.withdraw(ledger, request.subject, *Purpose)
    return request.but(robots={span.robot: RobotProgress() for span in request.spans})


def settle(fleet: FleetRecords, ledger: Ledger, request: Request) -> Request:
    """Save a changed request, and put it into effect."""
    records.save(ledger, request)
    if not (request.kind == "erasure" and request.stores):  # or it would undo the sweep's work
        enforce(fleet, ledger, request)
    return request


def objection(request: Request, event: RequestEvent) -> str | None:
    """Why this step cannot be recorded, or None if it can."""
    step, limit = event.step, subject_requests.legal_date(request.received, request.law)
    if step in ("extended", "refused") and not request.is_open:
        return f"is {request.status} already"
    if step.startswith("identity") and request.status == "refused":
        return "was refused; enter a new one"
    if step == "identity not shown" and request.verified:
        return "was not entered as unverified, and has been acted on"
    if step == "refused" and request.erases:
        return "is being carried out; to keep some of the data, place a hold"
    if step == "extended" and request.last("extended"):
        return "has been extended once, which is all that the law allows"
    if step == "extended" and event.day > limit:
        return f"could be extended only by a notice sent by {limit}"
    if step == "lifted" and not (request.kind == "restriction" and request.status == "completed"):
        return "is not a restriction in force"
    if step == "lifted" and request.last("lifted"):
        return "has been lifted already"
    return None

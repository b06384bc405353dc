"""Which robots and times a request or a hold covers, and what that restricts."""

from collections.abc import Iterable
from datetime import date
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, Row, select

from covey.compliance.requests import records, subject_requests
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import RecordingSpan, Request
from covey.compliance.tables.erasure import shifts
from covey.compliance.tables.ties import ties
from covey.core.errors import InputError, see
from covey.core.protocol.gateway import ErasureOrder, Period, RestrictedPeriod
from covey.core.text.names import among

ALWAYS = Period()


class RequestScope:
    """A set of recording spans, indexed by robot."""

    def __init__(self, spans: Iterable[RecordingSpan]) -> None:
        self.periods: dict[str, list[Period]] = {}
        for span in spans:
            self.periods.setdefault(span.robot, []).append(span.period)

    def touches(self, robot: str, day: date) -> bool:
        return any(period.touches(day) for period in self.periods.get(robot, ()))

    def shares_a_day(self, span: RecordingSpan) -> bool:
        return any(map(span.period.whole_days.overlaps, self.periods.get(span.robot, ())))


class ClipRestrictions:
    """Says which clips a request or a hold restricts. Make a new one after each change to them."""

    def __init__(self, connection: Connection) -> None:
        self._held = held(connection)
        self._requested = cache(partial(_requested, connection))

    def covers(self, robot: str, sha256: str, day: date) -> bool:
        days, named_clips = self._requested(robot)
        return sha256 in named_clips or days.touches(robot, day) or self._held.touches(robot, day)


def of_subject(
    connection: Connection, subject: str, within: Period = ALWAYS
) -> list[RecordingSpan]:
    """The subject's spans as the owner of robots, and then as their teleoperator."""
    worked = connection.execute(select(shifts).filter_by(subject=subject).order_by(shifts.c.since))
    spans = _owned(connection, subject) + [_span(shift, passing=True) for shift in worked]
    return _within(spans, within)


def of_site(connection: Connection, site: str, within: Period) -> list[RecordingSpan]:
    placements = connection.execute(select(ties).filter_by(kind="site").order_by(ties.c.id))
    if not (spans := [_span(tie, passing=True) for tie in placements if among(site, [tie.name])]):
        raise InputError(
            f"no robot has worked at a site named {site!r}", see("fleet list", "check the spelling")
        )
    return _within(spans, within)


def present(connection: Connection, record: Request | Hold) -> list[RecordingSpan]:
    """The record's spans. One that was open ends if the robot has since changed hands."""
    if not record.subject or all(span.period.until for span in record.spans):
        return list(record.spans)
    owned = _owned(connection, record.subject)

    def ended(span: RecordingSpan) -> RecordingSpan:
        since, until = span.period.since, span.period.until
        periods = (tie.period for tie in owned if tie.robot == span.robot)
        ends = [tie.until for tie in periods if (tie.holds(since) if since else not tie.since)]
        if ends and not until:
            return span.model_copy(update={"period": Period(since=since, until=ends[-1])})
        return span

    return list(map(ended, record.spans))


def held(connection: Connection) -> RequestScope:
    holds = records.listed_holds(connection)
    return RequestScope(span for hold in holds for span in present(connection, hold))


def restraints(connection: Connection, robot: str) -> tuple[RestrictedPeriod, ...]:
    """What the robot must keep and not use. An erasure under way needs none: it has its order."""
    active = subject_requests.listed(connection, robot=robot, active=True)
    waiting = [request for request in active if request.restricts and not request.erases]
    restricting: list[Request | Hold] = [*waiting, *records.listed_holds(connection)]
    return tuple(
        RestrictedPeriod(period=span.period, hold=isinstance(record, Hold))
        for record in restricting
        if any(span.robot == robot for span in record.spans)
        for span in present(connection, record)
        if span.robot == robot
    )


def erasure_order(connection: Connection, request: Request, robot: str) -> ErasureOrder:
    """The times that the robot must erase for a request. It lists no clips."""
    spans = [span for span in present(connection, request) if span.robot == robot]
    return ErasureOrder(
        id=request.id,
        periods=tuple(span.period for span in spans if not span.passing),
        visits=tuple(span.period for span in spans if span.passing),
    )


def _requested(connection: Connection, robot: str) -> tuple[RequestScope, set[str]]:
    """Once a robot has named a visit's clips, the rest of those days is free again."""
    spans, named_clips = [], set[str]()
    for request in subject_requests.listed(connection, robot=robot, active=True):
        if request.restricts:
            answer = request.robots.get(robot)
            resolved = answer and answer.state in ("erased", "held")
            spans += [
                span for span in present(connection, request) if not (span.passing and resolved)
            ]
            named_clips.update(answer.clips if answer else ())
    return RequestScope(spans), named_clips


def _owned(connection: Connection, subject: str) -> list[RecordingSpan]:
    query = select(ties).filter_by(kind="subject", name=subject).order_by(ties.c.id)
    return [_span(tie, passing=False) for tie in connection.execute(query)]


def _span(row: Row[Any], *, passing: bool) -> RecordingSpan:
    period = Period(since=row.since, until=row.until)
    return RecordingSpan(robot=row.robot, period=period, passing=passing)


def _within(spans: Iterable[RecordingSpan], within: Period) -> list[RecordingSpan]:
    return [
        span.model_copy(update={"period": span.period.within(within)})
        for span in spans
        if span.period.overlaps(within)
    ]

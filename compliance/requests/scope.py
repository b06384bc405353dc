"""Which robots and times a request or a hold covers, and what that restricts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import date

from sqlalchemy import Connection, select

from covey.compliance.requests import records, subject_requests
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import RecordingSpan, Request
from covey.compliance.tables.erasure import shifts
from covey.core.errors import InputError, see
from covey.core.protocol.gateway import Period, Restraint
from covey.core.text.names import among
from covey.server.robots import roster
from covey.server.storage.tables.clips import clips
from covey.server.storage.tables.robots import ties

ALWAYS = Period()


class RequestScope:
    """Spans, asked about by robot."""

    def __init__(self, spans: Iterable[RecordingSpan]) -> None:
        self.periods: dict[str, list[Period]] = {}
        for span in spans:
            self.periods.setdefault(span.robot, []).append(span.period)

    def touches(self, robot: str, day: date) -> bool:
        return any(period.touches(day) for period in self.periods.get(robot, ()))

    def shares_a_day(self, span: RecordingSpan) -> bool:
        return any(map(span.period.whole_days.overlaps, self.periods.get(span.robot, ())))


def of_subject(
    connection: Connection, subject: str, within: Period = ALWAYS
) -> list[RecordingSpan]:
    """As the owner of robots, and as their teleoperator."""
    owned = roster.periods_of(connection, subject)
    worked = connection.execute(select(shifts).filter_by(subject=subject).order_by(shifts.c.since))
    spans = [RecordingSpan(robot=robot, period=period) for robot, period in owned] + [
        RecordingSpan(
            robot=row.robot, period=Period(since=row.since, until=row.until), passing=True
        )
        for row in worked
    ]
    return list(_within(spans, within))


def of_site(connection: Connection, site: str, within: Period) -> list[RecordingSpan]:
    there = select(ties).filter_by(kind="site").order_by(ties.c.id)
    if not (rows := [tie for tie in connection.execute(there) if among(site, [tie.name])]):
        raise InputError(
            f"no robot has worked at a site named {site!r}", see("fleet list", "check the spelling")
        )
    spans = [
        RecordingSpan(
            robot=row.robot, period=Period(since=row.since, until=row.until), passing=True
        )
        for row in rows
    ]
    return list(_within(spans, within))


def present(connection: Connection, record: Request | Hold) -> list[RecordingSpan]:
    """Its spans. One that was open ends if the robot has since changed hands."""
    if not record.subject or all(span.period.until for span in record.spans):
        return list(record.spans)
    owned = roster.periods_of(connection, record.subject)

    def ended(span: RecordingSpan) -> RecordingSpan:
        since, until = span.period.since, span.period.until
        ends = [
            period.until
            for robot, period in owned
            if robot == span.robot and (period.holds(since) if since else not period.since)
        ]
        period = Period(since=since, until=until or (ends[-1] if ends else None))
        return span.model_copy(update={"period": period})

    return list(map(ended, record.spans))


def held(connection: Connection) -> RequestScope:
    holds = records.listed_holds(connection)
    return RequestScope(span for hold in holds for span in present(connection, hold))


def restraints(connection: Connection, robot: str) -> tuple[Restraint, ...]:
    """For the robot. An erasure under way needs none: its order arrives in the same message."""
    asked = subject_requests.listed(connection, robot=robot, active=True)
    waiting = [request for request in asked if request.restricts and not request.erases]
    every: list[Request | Hold] = [*waiting, *records.listed_holds(connection)]
    return tuple(
        Restraint(period=span.period, hold=isinstance(record, Hold))
        for record in every
        if any(span.robot == robot for span in record.spans)
        for span in present(connection, record)
        if span.robot == robot
    )


def restrict_clips(connection: Connection, spans: Sequence[RecordingSpan] | str) -> None:
    """Set each clip's flag anew, for the robots of some spans, or for one robot."""
    holds = held(connection)
    for robot in {spans} if isinstance(spans, str) else {span.robot for span in spans}:
        covered, named = _asked(connection, robot)
        changes = defaultdict(list)
        columns = select(clips.c.sha256, clips.c.covers, clips.c.restricted)
        for name, day, was in connection.execute(columns.filter_by(robot=robot)).all():
            now = name in named or covered.touches(robot, day) or holds.touches(robot, day)
            if now != was:
                changes[now].append(name)
        for now, names in changes.items():
            its = clips.update().filter_by(robot=robot).where(clips.c.sha256.in_(names))
            connection.execute(its.values(restricted=now))


def _asked(connection: Connection, robot: str) -> tuple[RequestScope, set[str]]:
    """Once a robot has named a visit's clips, the rest of those days is free again."""
    spans, named = [], set[str]()
    for request in subject_requests.listed(connection, robot=robot, active=True):
        if request.restricts:
            answer = request.robots.get(robot)
            resolved = answer and answer.state in ("erased", "held")
            spans += [
                span for span in present(connection, request) if not (span.passing and resolved)
            ]
            named.update(answer.clips if answer else ())
    return RequestScope(spans), named


def _within(spans: Iterable[RecordingSpan], within: Period) -> Iterator[RecordingSpan]:
    for span in spans:
        if span.period.overlaps(within):
            yield span.model_copy(update={"period": span.period.within(within)})

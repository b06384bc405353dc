"""What the server tells a robot about consent, and the withdrawals that it hears back."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import product

from sqlalchemy import Connection, select

from covey.compliance.consent import decisions
from covey.compliance.consent.history import ConsentRecord, History
from covey.compliance.consent.uses import ties_of
from covey.compliance.tables.consent import consents, withdrawals_heard
from covey.compliance.tables.erasure import shifts
from covey.core.protocol.consent import FIRST_PURPOSES, JOB_PURPOSES, Method, Purpose
from covey.core.protocol.gateway import Period
from covey.core.protocol.grants import Gap, Grant, Withdrawal
from covey.core.protocol.identity import verify
from covey.core.values import sha256
from covey.server.fleet import Fleet
from covey.server.releases import assignments
from covey.server.robots.roster import Enrolled

# Their first grant covers the logs that are there.
_REACHING_BACK = Purpose.RECORD, Purpose.TRAIN, Purpose.STATISTICS


@dataclass(frozen=True)
class RobotConsent:
    """The consent of all of a robot's subjects, taken together."""

    allowed: frozenset[Purpose]
    grants: tuple[Grant, ...]
    gaps: tuple[Gap, ...]
    restricted: bool
    withdrawal_heard: str | None


def for_orders(connection: Connection, now: datetime, robot: Enrolled) -> RobotConsent:
    """The consent to put in a robot's orders, for the purposes that its software knows."""
    known = [purpose for purpose in Purpose if robot.protocol != 1 or purpose in FIRST_PURPOSES]
    histories = decisions.histories(connection, consents.c.subject.in_(robot.subjects))
    by_subject = [histories[name].grants(now) for name in robot.subjects]
    grants = []
    for purpose in known:
        if by_subject and all(purpose in granted for granted in by_subject):
            ends = [granted[purpose].until for granted in by_subject]
            grants.append(Grant(purpose=purpose, until=min(filter(None, ends), default=None)))
    is_restricted = any(histories[name].restrictions() for name in robot.subjects)
    heard = select(withdrawals_heard.c.withdrawal).filter_by(robot=robot.name)
    return RobotConsent(
        allowed=frozenset(Purpose(grant.purpose) for grant in grants if not is_restricted),
        grants=tuple(grants),
        gaps=(
            *(gap for name in robot.subjects for gap in _gaps(histories[name], now, known)),
            *_gaps_in_shifts(connection, now, robot.name, sorted(JOB_PURPOSES.intersection(known))),
        ),
        restricted=is_restricted,
        withdrawal_heard=connection.scalar(heard),
    )


def record_withdrawal(fleet: Fleet, robot: str, withdrawal: Withdrawal) -> None:
    """Enter a withdrawal for those whose robot it was. One that is sent again is entered once.

    It outranks every grant so far, for none was made in knowledge of it. So the robot's clock
    decides only from when it counts.
    """
    statement = withdrawal.statement(robot)
    stem = sha256(f"{robot} {withdrawal.id}".encode())[:24]
    with fleet.transaction() as ledger:
        connection, now = ledger.connection, ledger.clock.now()
        key = assignments.certificate_of(connection, robot).identity.signing_key
        verify(key, withdrawal.signature, "withdrawal", statement)
        connection.execute(withdrawals_heard.delete().filter_by(robot=robot))
        connection.execute(
            withdrawals_heard.insert(), {"robot": robot, "withdrawal": withdrawal.id}
        )
        if connection.execute(select(consents.c.id).filter_by(id=f"{stem}-0")).first():
            return
        since = min(withdrawal.time or now, now)
        subjects = sorted({name for name, tie in ties_of(connection, robot) if _covers(tie, since)})
        records = [
            ConsentRecord(
                id=f"{stem}-{number}",
                subject=subject,
                act="withdrawn",
                purpose=purpose,
                decided=decisions.history(connection, subject).next_turn(now),
                entered=now,
                since=since,
                method=Method.ROBOT,
                proof=f"{statement.decode()} {base64.b64encode(withdrawal.signature).decode()}",
            )
            for number, (subject, purpose) in enumerate(product(subjects, withdrawal.ended))
        ]
        decisions.enter(ledger, [(record, decisions.PLAIN) for record in records])


def _gaps(history: History, now: datetime, purposes: Iterable[Purpose]) -> Iterator[Gap]:
    for purpose in purposes:
        starts = [record.since for record in history.records if record.purpose == purpose]
        if starts and purpose not in _REACHING_BACK:
            yield Gap(purpose=purpose, until=min(starts))
        yield from history.gaps(purpose, now)


def _gaps_in_shifts(
    connection: Connection, now: datetime, robot: str, purposes: Sequence[Purpose]
) -> list[Gap]:
    """The times at which a teleoperator worked whose consent does not cover a federated job.

    That is all of a shift while they lack consent, and otherwise any part in a gap of their own.
    The server never sees the episodes, so the robot has to leave them out.
    """
    worked = connection.execute(select(shifts).filter_by(robot=robot)).all()
    if not worked:
        return []
    names = {shift.subject for shift in worked}
    histories = decisions.histories(connection, consents.c.subject.in_(names))
    gaps: list[Gap] = []
    for purpose in purposes:
        lacking = {
            name: histories[name].gaps(purpose, now)
            if purpose in histories[name].allowed(now)
            else [Gap(purpose=purpose)]
            for name in names
        }
        parts = [
            (max(shift.since, gap.since or shift.since), min(shift.until, gap.until or shift.until))
            for shift in worked
            for gap in lacking[shift.subject]
            if gap.overlaps(shift.since, shift.until)
        ]
        gaps += [
            Gap(purpose=purpose, since=since, until=until) for since, until in sorted({*parts})
        ]
    return gaps


def _covers(tie: Period, time: datetime) -> bool:
    """The moment of a handover is the new subjects'."""
    return tie.holds(time) and time != tie.until

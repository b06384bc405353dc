"""What data subjects agree to, and what that allows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from functools import cache, partial
from typing import Self

from sqlalchemy import Connection, select

from covey.compliance.consent import decisions as consent_decisions
from covey.compliance.consent import notices
from covey.compliance.consent.decisions import PLAIN, Terms
from covey.compliance.consent.history import ConsentRecord
from covey.compliance.requests import spellings
from covey.compliance.tables.consent import consent_remarks
from covey.compliance.tables.erasure import shifts
from covey.compliance.tables.sealed import subject_key
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Period
from covey.core.system.files import check, scratch_writes, sync_everything
from covey.core.values import Label, Value
from covey.server.fleet import Fleet
from covey.server.storage.tables.robots import ties

_MANY_KEYS, _KEYS_A_TURN = 50, 200


class ConsentDecision(ConsentRecord):
    by: str | None = None
    note: str | None = None


class ConsentStanding(Value):
    subject: str
    at: datetime
    purposes: tuple[Purpose, ...]  # that they agree to, restricted or not
    since: dict[Purpose, datetime]  # from when each of those has stood without a break
    restrictions: tuple[str, ...]
    decisions: tuple[ConsentDecision, ...]  # that count, one for each purpose that has any
    history: tuple[ConsentDecision, ...]  # all that there are, in the order that they were made


class _Named(Value):
    subject: Label


class Uses:
    """What may be done with robots' data. It reads each thing once, so it suits many clips.

    Make a new one in each transaction.
    """

    def __init__(self, connection: Connection, now: datetime) -> None:
        self._ties = cache(partial(ties_of, connection))
        self._shifts = cache(partial(_shifts_on, connection))
        self._history = cache(partial(consent_decisions.history, connection))
        self._agrees = cache(lambda subject: self._history(subject).grants(now))

    @classmethod
    def of_all(cls, connection: Connection, now: datetime, purpose: Purpose) -> Self:
        """For one purpose alone, and most of the fleet. It reads everything in three queries."""
        uses = cls(connection, now)
        owned, worked = (defaultdict[str, list[tuple[str, Period]]](list) for _ in range(2))
        tied = select(*ties.c["robot", "name", "since", "until"]).filter_by(kind="subject")
        for found, query in (
            (owned, tied),
            (worked, select(*shifts.c["robot", "subject", "since", "until"])),
        ):
            for robot, name, since, until in connection.execute(query).all():
                found[robot].append((name, Period(since=since, until=until)))
        uses._ties, uses._shifts = cache(owned.__getitem__), cache(worked.__getitem__)
        uses._history = cache(consent_decisions.histories_of(connection, purpose).__getitem__)
        return uses

    def may_use(self, robot: str, day: date, purpose: Purpose, covers: date | None = None) -> bool:
        """Each subject of the robot on that day consented then, does now, and is not restricted.

        Teleoperators' shifts are compared with the day that a clip `covers`.
        """
        return (
            self._consented(robot, day, purpose)
            and not self.is_restricted(robot, day)
            and not self._operator_objects(robot, covers or day, purpose)
        )

    def must_go(self, robot: str, day: date, purpose: Purpose) -> bool:
        """The data has lost its consent, and no restriction says to keep it."""
        return not self._consented(robot, day, purpose) and not self.is_restricted(robot, day)

    def is_restricted(self, robot: str, day: date) -> bool:
        return any(self._history(subject).restrictions() for subject in self._subjects(robot, day))

    def _subjects(self, robot: str, day: date) -> list[str]:
        return [name for name, period in self._ties(robot) if period.touches(day)]

    def _operator_objects(self, robot: str, day: date, purpose: Purpose) -> bool:
        """Their consent has ended. One who was never asked works on another lawful basis."""
        return purpose in (Purpose.CLIPS, Purpose.TRANSCRIPTS) and any(
            self._history(name).last(purpose) and purpose not in self._agrees(name)
            for name, period in self._shifts(robot)
            if period.touches(day)
        )

    def _consented(self, robot: str, day: date, purpose: Purpose) -> bool:
        subjects = self._subjects(robot, day)
        return bool(subjects) and all(
            purpose in self._agrees(subject) and self._history(subject).agreed_on(day, purpose)
            for subject in subjects
        )


def may_use(
    connection: Connection,
    now: datetime,
    robot: str,
    day: date,
    purpose: Purpose,
    covers: date | None = None,
) -> bool:
    return Uses(connection, now).may_use(robot, day, purpose, covers)


def grant(
    fleet: Fleet, subject: str, purposes: Sequence[Purpose], terms: Terms = PLAIN
) -> ConsentStanding:
    """Under the newest notice, if the terms name none."""
    with fleet.transaction() as ledger:
        subject = find(ledger.connection, subject)
        versions = list(notices.listed(ledger.connection))
        if fault := notices.fault(versions, terms.notice):
            raise InputError(fault)
        if versions and not terms.notice:
            terms = terms.model_copy(update={"notice": versions[-1]})
        consent_decisions.grant(ledger, subject, *purposes, terms=terms)
    return standing(fleet, subject)


def withdraw(
    fleet: Fleet, subject: str, purposes: Sequence[Purpose], terms: Terms = PLAIN
) -> ConsentStanding:
    with fleet.transaction() as ledger:
        subject = find(ledger.connection, subject)
        consent_decisions.withdraw(ledger, subject, *purposes, terms=terms)
    with fleet.reading() as connection:
        spellings.require_decided(connection, subject, "the withdrawal is entered, but ")
    return standing(fleet, subject)


def standing(fleet: Fleet, subject: str, at: datetime | None = None) -> ConsentStanding:
    """Now, or at any other time."""
    with fleet.reading() as connection:
        subject = find(connection, subject)
        history = consent_decisions.history(connection, subject)
        rows = connection.execute(select(consent_remarks).filter_by(subject=subject))
        remarks = {row.record: {"by": row.by, "note": row.note} for row in rows}
    now = fleet.clock.now()
    decisions = {
        record.id: ConsentDecision.model_validate(dict(record) | remarks.get(record.id, {}))
        for record in history.records
    }
    counting = (history.last(purpose, at) for purpose in Purpose)
    purposes = sorted(history.grants_at(at) if at else history.grants(now))
    began = {purpose: history.unbroken_since(purpose, at or now) for purpose in purposes}
    return ConsentStanding(
        subject=subject,
        at=at or now,
        purposes=tuple(purposes),
        since={purpose: time for purpose, time in began.items() if time},
        restrictions=tuple(history.restrictions(at)),
        decisions=tuple(decisions[decision.id] for decision in counting if decision),
        history=tuple(decisions.values()),
    )


def make_keys(fleet: Fleet, names: Iterable[str]) -> None:
    """Call it before entering many new subjects, so that no transaction syncs all their keys."""
    if len(keys := sorted(map(subject_key, set(names)))) < _MANY_KEYS:
        return
    for start in range(0, len(keys), _KEYS_A_TURN):
        with fleet.transaction(), scratch_writes():
            for key in keys[start : start + _KEYS_A_TURN]:
                fleet.vault.make_key(key)
    sync_everything()


def ties_of(connection: Connection, robot: str) -> list[tuple[str, Period]]:
    """Each subject that the robot has had, and when."""
    rows = connection.execute(select(ties).filter_by(robot=robot, kind="subject"))
    return [(tie.name, Period(since=tie.since, until=tie.until)) for tie in rows]


def find(connection: Connection, name: str) -> str:
    """The subject of that name, as the fleet spells it. Raises `InputError` if there is none."""
    check(_Named, {"subject": name}, "the name")
    require_known(connection, subject := spellings.of(connection, name))
    return subject


def require_known(connection: Connection, subject: str) -> None:
    """In this very spelling. A misspelt name must not pass for a withdrawal."""
    check(_Named, {"subject": subject}, "the name")
    if subject not in (found := spellings.alike(connection, subject)):
        remedy = f"it is spelt {found[0]!r}" if found else "see `covey fleet list`"
        raise InputError(f"{subject!r} is not a subject of this fleet; {remedy}")


def _shifts_on(connection: Connection, robot: str) -> list[tuple[str, Period]]:
    rows = connection.execute(select(shifts).filter_by(robot=robot))
    return [(row.subject, Period(since=row.since, until=row.until)) for row in rows]

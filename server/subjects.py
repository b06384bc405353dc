"""Record what a data subject agrees to."""

from collections.abc import Sequence
from datetime import date, datetime
from functools import cache, partial

from sqlalchemy import Connection, select

from covey.compliance import consent
from covey.compliance.tables.ledger import entries
from covey.core.consent import Purpose
from covey.core.errors import InputError
from covey.core.files import check
from covey.core.values import Label, Value
from covey.server import roster
from covey.server.fleet import Fleet


class _Named(Value):
    subject: Label


class Uses:
    """What may be done with robots' data. It reads each thing once, so it suits many clips.

    Make a new one in each transaction.
    """

    def __init__(self, connection: Connection, now: datetime) -> None:
        self._subjects = cache(partial(roster.subjects_on, connection))
        self._history = cache(partial(consent.history, connection))
        self._agrees = cache(lambda subject: self._history(subject).grants(now))

    def may_use(self, robot: str, day: date, purpose: Purpose) -> bool:
        """Each subject of the robot on that day consented then, does now, and is not restricted."""
        return self._consented(robot, day, purpose) and not self.is_restricted(robot, day)

    def must_go(self, robot: str, day: date, purpose: Purpose) -> bool:
        """The data has lost its consent, and no restriction says to keep it."""
        return not self._consented(robot, day, purpose) and not self.is_restricted(robot, day)

    def is_restricted(self, robot: str, day: date) -> bool:
        return any(self._history(each).restrictions() for each in self._subjects(robot, day))

    def _consented(self, robot: str, day: date, purpose: Purpose) -> bool:
        subjects = self._subjects(robot, day)
        return bool(subjects) and all(
            purpose in self._agrees(each) and self._history(each).agreed_on(day, purpose)
            for each in subjects
        )


def may_use(connection: Connection, now: datetime, robot: str, day: date, purpose: Purpose) -> bool:
    return Uses(connection, now).may_use(robot, day, purpose)


def grant(fleet: Fleet, subject: str, purposes: Sequence[Purpose]) -> frozenset[Purpose]:
    with fleet.transaction() as ledger:
        require_known(ledger.connection, subject)
        consent.grant(ledger, subject, *purposes)
    return granted(fleet, subject)


def withdraw(fleet: Fleet, subject: str, purposes: Sequence[Purpose]) -> frozenset[Purpose]:
    with fleet.transaction() as ledger:
        require_known(ledger.connection, subject)
        consent.withdraw(ledger, subject, *purposes)
    return granted(fleet, subject)


def granted(fleet: Fleet, subject: str) -> frozenset[Purpose]:
    with fleet.reading() as connection:
        require_known(connection, subject)
        return consent.granted_by(connection, fleet.clock.now(), subject)


def require_known(connection: Connection, subject: str) -> None:
    """A misspelt name must not pass for a withdrawal."""
    named = select(entries).filter_by(subject=subject).limit(1)
    check(_Named, {"subject": subject}, "the name")
    if not (connection.execute(named).first() or roster.periods_of(connection, subject)):
        raise InputError(f"{subject!r} is not a subject of this fleet; see `covey fleet list`")

"""Who agreed to what. The history is kept, and the latest word counts."""

from collections import defaultdict
from datetime import datetime

from sqlalchemy import Connection, select

from covey.compliance.ledger import Ledger
from covey.compliance.tables.consent import consents
from covey.core.consent import Purpose


def grant(ledger: Ledger, subject: str, *purposes: Purpose) -> None:
    _decide(ledger, subject, purposes, granted=True)


def withdraw(ledger: Ledger, subject: str, *purposes: Purpose) -> None:
    _decide(ledger, subject, purposes, granted=False)


def granted_by(connection: Connection, now: datetime, *subjects: str) -> frozenset[Purpose]:
    """What all of them agree to."""
    each = [_current(connection, subject)[subject] for subject in subjects]
    return frozenset(set.intersection(*each) if each else ())


def consenting(connection: Connection, now: datetime, purpose: Purpose) -> set[str]:
    return {subject for subject, purposes in _current(connection).items() if purpose in purposes}


def _current(connection: Connection, subject: str | None = None) -> dict[str, set[Purpose]]:
    query = select(consents).order_by(consents.c.id)
    current: dict[str, set[Purpose]] = defaultdict(set)
    for row in connection.execute(query.filter_by(subject=subject) if subject else query):
        change = current[row.subject].add if row.granted else current[row.subject].discard
        change(Purpose(row.purpose))
    return current


def _decide(ledger: Ledger, subject: str, purposes: tuple[Purpose, ...], *, granted: bool) -> None:
    before = granted_by(ledger.connection, ledger.clock.now(), subject)
    if changed := sorted({each for each in purposes if (each in before) != granted}):
        row = {"subject": subject, "granted": granted, "time": ledger.clock.now()}
        ledger.connection.execute(consents.insert(), [row | {"purpose": each} for each in changed])
        kind = "consent.granted" if granted else "consent.withdrawn"
        ledger.append(kind, subject, purposes=changed)

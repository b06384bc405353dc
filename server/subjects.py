"""Record what a data subject agrees to."""

from collections.abc import Sequence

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

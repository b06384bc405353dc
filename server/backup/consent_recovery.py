"""Bring back from the vault what the database has lost of consent.

A decision reaches the vault before its transaction commits. After a restore or a crash, those that
end, shorten or restrict are entered again. Those that allow more are not, and are reported.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from pydantic import AwareDatetime
from sqlalchemy import Connection, select

from covey.compliance.consent import decisions
from covey.compliance.consent.history import ConsentRecord
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import restore
from covey.compliance.tables.consent import consents
from covey.core.values import Digest, Value
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.storage.claims import claim

_MENDED = "request:", "hold:"  # their own records in the vault say when they have ended
_AT_ONCE = 500  # ids in a query
_IMPORTS = "consent-imports"  # the kind of note that lasts while an import is unfinished


class _Import(Value):
    format: Literal[1] = 1
    sha256: Digest  # of the file
    began: AwareDatetime


@contextmanager
def importing(fleet: Fleet, sha256: str) -> Iterator[None]:
    """Around the transactions of an import, so that `settle` can tell if it was cut short."""
    with claim(fleet.path, [f"{_IMPORTS}/{sha256}"]):
        with fleet.transaction():
            fleet.vault.remember(_IMPORTS, sha256, _Import(sha256=sha256, began=fleet.clock.now()))
        yield
        with fleet.transaction():
            fleet.vault.forget(_IMPORTS, sha256)


def settle(fleet: Fleet) -> None:
    """Finish a withdrawal, restriction, request or hold that a crash cut short."""
    with fleet.reading() as connection:
        lost = _lost(fleet, connection, decisions.CLOSING) or restore.lost(fleet, connection)
    if lost:
        with fleet.transaction() as ledger:
            decisions.store(ledger, _lost(fleet, ledger.connection, decisions.CLOSING))
            restore.finish(fleet, ledger)
            fleet.vault.mend_if_reached()
    _report_imports(fleet)


def after_restore(fleet: Fleet, ledger: Ledger) -> list[str]:
    """The gaps, in words. They name subjects, so they are for the officer alone."""
    connection, now = ledger.connection, ledger.clock.now()
    decisions.store(ledger, _lost(fleet, connection, decisions.CLOSING))
    histories = decisions.histories(connection)
    grants, gaps = defaultdict(set), []
    for decision in _lost(fleet, connection, decisions.OPENING):
        history = histories[decision.subject]
        if decision.purpose:
            last = history.last(decision.purpose)
            if (not last or last.decided <= decision.decided) and (
                not decision.until or decision.until > now
            ):
                grants[decision.subject].add(decision.purpose)
        elif decision.reason in history.restrictions() and not decision.reason.startswith(_MENDED):
            gaps.append(
                f"{decision.subject} is restricted again for '{decision.reason}', which was lifted "
                f"on {decision.entered:%F}, after the backup; lift it again if that still holds"
            )
    return gaps + [
        f"{subject}'s consent to {', '.join(sorted(purposes))} was entered after the backup, "
        "and is not restored; enter it again if it still stands"
        for subject, purposes in sorted(grants.items())
    ]


def _report_imports(fleet: Fleet) -> None:
    try:
        notes = list(fleet.vault.remembered(_IMPORTS, _Import))
    except FileNotFoundError:  # one has just finished
        return
    for note in notes:
        with claim(fleet.path, [f"{_IMPORTS}/{note.sha256}"], wait=False) as has_stopped:
            if not (has_stopped and fleet.vault.recall(_IMPORTS, note.sha256, _Import)):
                continue
            text = (
                f"The import of a consent sheet that began at {note.began:%F %R} UTC was cut "
                "short, so only some of its decisions may be entered. Import the same file again."
            )
            with fleet.transaction() as ledger:
                once = f"{note.sha256} {note.began}"
                notifications.tell(
                    fleet, ledger.connection, "consent.import_unfinished", text, once=once
                )
            with fleet.transaction():
                fleet.vault.forget(_IMPORTS, note.sha256)


def _lost(fleet: Fleet, connection: Connection, kind: str) -> list[ConsentRecord]:
    """Oldest first. Of two at one time, a grant comes first, and so loses."""
    notes = fleet.vault.remembered(kind, decisions.Memory)
    lost = {record.id: record for note in notes for record in note.records}
    ids = list(lost)
    for start in range(0, len(ids), _AT_ONCE):
        query = select(consents.c.id).where(consents.c.id.in_(ids[start : start + _AT_ONCE]))
        for found in connection.scalars(query):
            del lost[found]
    return sorted(
        lost.values(),
        key=lambda decision: (decision.entered, decision.act != "granted", decision.id),
    )

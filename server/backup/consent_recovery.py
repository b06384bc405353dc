"""Bring back from the journal what the database has lost of consent.

A decision is in the journal before its transaction commits. After a restore or a crash, those that
end, shorten or restrict are entered again. Those that allow more are not, and are reported.
"""

from collections import defaultdict

from sqlalchemy import Connection, select

from covey.compliance.consent import decisions
from covey.compliance.consent.history import ConsentRecord
from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import journal
from covey.compliance.tables.consent import consents
from covey.server import consent_import
from covey.server.fleet import Fleet

_MENDED = "request:", "hold:"  # their own records in the journal say when they have ended
_AT_ONCE = 500  # ids in a query


def settle(fleet: Fleet) -> None:
    """Finish a withdrawal, restriction, request or hold that a crash cut short."""
    with fleet.reading() as connection:
        lost = _lost(fleet, connection, decisions.CLOSING) or journal.lost(fleet, connection)
    if lost:
        with fleet.transaction() as ledger:
            decisions.store(ledger, _lost(fleet, ledger.connection, decisions.CLOSING))
            journal.finish(fleet, ledger)
            fleet.vault.mend_if_reached()
    consent_import.report_unfinished(fleet)


def replay(fleet: Fleet, ledger: Ledger) -> list[str]:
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


def _lost(
    fleet: Fleet, connection: Connection, kind: EntryKind[decisions.DecisionBatch]
) -> list[ConsentRecord]:
    """Oldest first. Of two at one time, a grant comes first, and so loses."""
    batches = fleet.journal.entries(kind)
    lost = {record.id: record for batch in batches for record in batch.records}
    ids = list(lost)
    for start in range(0, len(ids), _AT_ONCE):
        query = select(consents.c.id).where(consents.c.id.in_(ids[start : start + _AT_ONCE]))
        for known in connection.scalars(query):
            del lost[known]
    return sorted(
        lost.values(),
        key=lambda decision: (decision.entered, decision.act != "granted", decision.id),
    )

"""Where clips went: to people outside the fleet, and into policies."""

import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from typing import Any, Literal

from pydantic import AwareDatetime
from sqlalchemy import Connection, Row, select

from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger, size
from covey.compliance.tables.erasure import disclosures, refinements
from covey.core.errors import RefusedError
from covey.core.system.files import check
from covey.core.values import Label, Value
from covey.server.clips.encrypted_objects import ClipId
from covey.server.robots import roster
from covey.server.storage.tables.clips import clips as clips_table
from covey.server.storage.vault import ErasedError

EXPORTED = "clip.exported"


class Disclosure(Value):
    """The clips of one robot and day that one export gave to a recipient."""

    recipient: str
    robot: str
    day: date
    clips: int
    time: AwareDatetime


class _Export(Value):
    format: Literal[1] = 1
    first: int  # its entries in the ledger
    stop: int
    given: tuple[Disclosure, ...]


_EXPORTS = EntryKind("exports", _Export)


class _Named(Value):
    recipient: Label


def record(ledger: Ledger, recipient: str, clips: Iterable[ClipId], by: str | None = None) -> None:
    """Call it before clips, or what is made from them, leave. It writes the ledger's entries."""
    check(_Named, {"recipient": recipient}, "the export")
    counts: Counter[tuple[str, date]] = Counter()
    first = size(ledger.connection)
    for clip, stored in _stored(ledger.connection, clips):
        counts[clip.robot, stored.covers] += 1
        facts = {"clip": clip.sha256, "recipient": recipient, "by": by}
        roster.note(ledger, EXPORTED, clip.robot, stored.day, **facts)
    given = [
        Disclosure(recipient=recipient, robot=robot, day=day, clips=count, time=ledger.clock.now())
        for (robot, day), count in counts.items()
    ]
    record_export(ledger, first, given)
    for disclosure in given:
        ledger.connection.execute(disclosures.insert(), disclosure.model_dump())


def record_export(ledger: Ledger, first: int, given: Sequence[Disclosure] = ()) -> None:
    """Record in the journal who was given clips by the export whose entries begin at `first`."""
    if (stop := size(ledger.connection)) > first or given:
        export = _Export(first=first, stop=stop, given=tuple(given))
        ledger.journal.record(_EXPORTS, secrets.token_hex(16), export)


def replay(ledger: Ledger) -> set[int]:
    """Enter later exports again. Gives the positions of the entries that they account for."""
    connection, exports = ledger.connection, list(ledger.journal.entries(_EXPORTS))
    stored = connection.execute(select(*(disclosures.c[name] for name in Disclosure.model_fields)))
    known = Counter(Disclosure.model_validate(row._asdict()) for row in stored)
    recorded = Counter(disclosure for export in exports for disclosure in export.given)
    for disclosure in (recorded - known).elements():
        connection.execute(disclosures.insert(), disclosure.model_dump())
    return {position for export in exports for position in range(export.first, export.stop)}


def record_refinement(ledger: Ledger, policy_sha256: str, clips: Iterable[ClipId]) -> None:
    """Call it when a policy that was refined on clips, or on their fits, is stored."""
    connection = ledger.connection
    for robot, day in {(clip.robot, stored.covers) for clip, stored in _stored(connection, clips)}:
        row = {"policy_sha256": policy_sha256, "robot": robot, "day": day}
        if not connection.execute(select(refinements).filter_by(**row)).first():
            connection.execute(refinements.insert(), row)


def _stored(connection: Connection, clips: Iterable[ClipId]) -> Iterator[tuple[ClipId, Row[Any]]]:
    for clip in sorted(set(clips)):
        row = connection.execute(select(clips_table).filter_by(**clip._asdict())).first()
        if row is None:
            raise ErasedError("a clip was erased while it was in use; try again")
        if row.restricted:
            raise RefusedError("a clip is restricted by a request or a legal hold")
        yield clip, row

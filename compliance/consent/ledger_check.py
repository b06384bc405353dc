"""Check the table of consent against the ledger, which cannot be changed unseen."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import chain, groupby
from typing import Any

from pydantic import ValidationError
from sqlalchemy import Connection, select

from covey.compliance.consent.decisions import CLOSING, OPENING
from covey.compliance.consent.history import ConsentRecord
from covey.compliance.ledger.journal import Journal
from covey.compliance.ledger.log import LOST
from covey.compliance.tables.consent import consents, notices
from covey.compliance.tables.ledger import entries
from covey.core.values import sha256

NOTICE = "notice.added"


def faults(connection: Connection, journal: Journal) -> list[str]:
    """Each names an entry, and no subject. Verify the ledger itself first.

    An entry whose body was erased no longer says what its records were. They are compared with the
    journal's copies.
    """
    return [*_in_records(connection, journal), *_in_notices(connection)]


def _in_records(connection: Connection, journal: Journal) -> Iterator[str]:
    filed: dict[int, list[tuple[str, str]]] = defaultdict(list)
    newest = -1
    for row in connection.execute(select(consents).order_by(consents.c.number)):
        if row.entry < newest:
            yield f"a consent record of entry {row.entry} is out of order"
        newest = row.entry
        try:
            record = ConsentRecord.model_validate(
                {name: row._mapping[name] for name in ConsentRecord.model_fields}
            )
            filed[row.entry].append((row.act, sha256(record.to_json())))
        except ValidationError:
            filed[row.entry].append((row.act, "unreadable"))
    present = {digest for records in filed.values() for _, digest in records}
    vouched = cache(lambda: _in_whole_batches(journal, present))
    lost = {position for body in _bodies(connection, LOST) for position in body["positions"]}
    query = select(entries).where(entries.c.leaf.like('%"consent.%')).order_by(entries.c.position)
    for entry in connection.execute(query):
        kind, records = json.loads(entry.leaf)["kind"], filed.pop(entry.position, [])
        digests = Counter(digest for _, digest in records)
        if not records:
            if entry.position not in lost:  # a restore brought back its leaf alone
                yield f"the consent records of entry {entry.position} are missing"
        elif any(kind != f"consent.{act}" for act, _ in records) or not (
            digests == Counter(json.loads(entry.body)["records"])
            if entry.body
            else digests.keys() <= vouched()
        ):
            yield f"the consent records of entry {entry.position} were altered"
    for position in sorted(filed):
        yield f"a consent record names entry {position}, which does not record it"


def _in_whole_batches(journal: Journal, present: set[str]) -> set[str]:
    """The digests of the journal's records. A batch was entered at once, so none may lack one."""
    vouched: set[str] = set()
    for batch in chain(journal.entries(CLOSING), journal.entries(OPENING)):
        for _, alike in groupby(batch.records, lambda record: (record.subject, record.act)):
            if (digests := {sha256(record.to_json()) for record in alike}) <= present:
                vouched |= digests
    return vouched


def _in_notices(connection: Connection) -> Iterator[str]:
    logged = {body["version"]: body["sha256"] for body in _bodies(connection, NOTICE)}
    for row in connection.execute(select(notices)):
        if not logged.pop(row.version, None) == row.sha256 == sha256(row.text.encode()):
            yield f"notice {row.version} is not the text that the ledger records"
    yield from (f"notice {version} is missing" for version in logged)


def _bodies(connection: Connection, kind: str) -> list[dict[str, Any]]:
    bodies = connection.scalars(select(entries.c.body).where(entries.c.leaf.like(f'%"{kind}"%')))
    return [json.loads(body) for body in bodies if body]

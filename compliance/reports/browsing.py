"""Read the ledger a page at a time, newest first, without going through all of it."""

import json
from contextlib import suppress
from datetime import date
from typing import Any, Literal

from sqlalchemy import Row, Text, func, select, type_coerce

from covey.compliance.ledger.log import Leaf, size
from covey.compliance.requests import spellings
from covey.compliance.requests.fleet_records import FleetRecords
from covey.compliance.tables.ledger import entries
from covey.core.values import Value

SEARCHED = 50_000  # entries, in one search for words


class ShownEntry(Value):
    position: int
    kind: str
    day: date | None
    body: Literal["public", "personal", "withheld", "gone", "unreadable"]
    subject: str | None = None
    facts: dict[str, Any] | None = None


class LedgerPage(Value):
    items: tuple[ShownEntry, ...]
    total: int
    size: int  # of the whole ledger
    earlier: int | None  # the entries before this one were not searched


def find(
    fleet: FleetRecords, search: str, *, before: int | None, personal: bool, offset: int, limit: int
) -> LedgerPage:
    """`search` is a whole subject, kind or position; or else part of a leaf or of public facts."""
    position, earlier = entries.c.position, None
    with fleet.reading() as connection:
        count = size(connection)
        end = count if before is None else min(before, count)
        of_subject = entries.c.subject.in_(spellings.alike(connection, search) if search else ())
        if not search:
            where, total, offset = position < end - offset, end, 0
        else:
            if personal and connection.scalar(select(entries.c.subject).where(of_subject).limit(1)):
                where = of_subject
            elif connection.scalar(select(entries.c.kind).filter_by(kind=search).limit(1)):
                where = entries.c.kind == search
            elif search.isdecimal() and len(search) < 10:
                where = position == int(search)
            else:
                earlier = max(end - SEARCHED, 0)
                is_public = entries.c.leaf.contains('"personal":false')
                in_leaf = entries.c.leaf.icontains(search, autoescape=True)
                in_body = type_coerce(entries.c.body, Text).icontains(search, autoescape=True)
                where = position.between(earlier, end - 1) & (in_leaf | (is_public & in_body))
            total = connection.scalars(select(func.count()).where(where)).one()
        query = (
            select(*entries.c["position", "leaf", "body"]).where(where).order_by(position.desc())
        )
        rows = connection.execute(query.offset(offset).limit(limit)).all()
    items = tuple(_shown(row, personal) for row in rows)
    return LedgerPage(items=items, total=total, size=count, earlier=earlier or None)


def _shown(row: Row[Any], personal: bool) -> ShownEntry:
    """A damaged entry must not hide the page on which the ledger is verified."""
    with suppress(ValueError, TypeError):
        leaf = Leaf.model_validate_json(row.leaf)
        fields: dict[str, Any] = {"position": row.position, "kind": leaf.kind, "day": leaf.day}
        if row.body is None or (leaf.personal and not personal):
            return ShownEntry(**fields, body="gone" if row.body is None else "withheld")
        facts = dict(json.loads(row.body))
        subject = facts.pop("subject", None)
        return ShownEntry(
            **fields, body="personal" if subject else "public", subject=subject, facts=facts
        )
    return ShownEntry(position=row.position, kind="", day=None, body="unreadable")

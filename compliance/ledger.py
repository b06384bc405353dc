"""An append-only ledger from which a person can still be erased.

A leaf holds a kind, a day and a salted commitment to a body. Erasure destroys a personal body and
its salt, and appends an entry that says which. Every leaf stays, so the tree still verifies.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import ValidationError
from sqlalchemy import Connection, select

from covey.compliance.tables.ledger import checkpoints, entries
from covey.core.checkpoint import Checkpoint, Tree
from covey.core.clock import Clock
from covey.core.errors import RefusedError
from covey.core.values import Digest, Value

ERASED = "ledger.erased"


class Leaf(Value):
    kind: str
    day: date
    personal: bool
    commitment: Digest


class Entry(Value):
    """The tree hashes the bytes of `leaf`, which is a `Leaf` as JSON."""

    leaf: str
    salt: bytes | None
    body: str | None


def commitment(salt: bytes, body: str) -> str:
    return hashlib.sha256(salt + body.encode()).hexdigest()


@dataclass(frozen=True)
class Ledger:
    """Writes in its caller's transaction, so that a deed and its record stand or fall together."""

    connection: Connection
    origin: str
    key: Ed25519PrivateKey
    clock: Clock

    def append(self, kind: str, subject: str | None = None, /, **facts: object) -> None:
        """Facts about a person need their `subject`. All others are public."""
        now, salt = self.clock.now(), os.urandom(32)
        facts |= {"subject": subject, "time": now.isoformat()} if subject else {}
        body = json.dumps(facts, default=str)
        leaf = Leaf(
            kind=kind, day=now.date(), personal=bool(subject), commitment=commitment(salt, body)
        ).model_dump_json()
        tree = self._tree()
        row = {"position": tree.size, "leaf": leaf, "subject": subject, "salt": salt, "body": body}
        self.connection.execute(entries.insert(), row)
        tree = tree.appended(leaf.encode())
        note = Checkpoint(self.origin, tree.size, tree.root).signed(self.key)
        head = {"size": tree.size, "note": note, "peaks": b"".join(tree.peaks)}
        self.connection.execute(checkpoints.insert(), head)

    def erase(self, subject: str) -> int:
        theirs = entries.update().where(entries.c.subject == subject)
        erase = theirs.values(subject=None, salt=None, body=None).returning(entries.c.position)
        if positions := sorted(self.connection.scalars(erase)):
            self.append(ERASED, positions=positions)
        return len(positions)

    def entries(self) -> Iterator[Entry]:
        for row in self.connection.execute(select(entries).order_by(entries.c.position)):
            try:
                yield Entry(leaf=row.leaf, salt=row.salt, body=row.body)
            except ValidationError:
                raise RefusedError(f"entry {row.position} was altered: it is not text") from None

    def misfiled(self) -> list[int]:
        """The entries that erasure would miss, or take wrongly."""
        rows = self.connection.execute(select(entries).order_by(entries.c.position))
        return [
            row.position
            for row in rows
            if json.loads(row.body or "{}").get("subject") != row.subject
        ]

    def checkpoint(self) -> str:
        newest = select(checkpoints.c.note).order_by(checkpoints.c.size.desc()).limit(1)
        return str(self.connection.scalar(newest))

    def _tree(self) -> Tree:
        newest = select(checkpoints).order_by(checkpoints.c.size.desc()).limit(1)
        if (row := self.connection.execute(newest).first()) is None:
            return Tree()
        starts = range(0, len(row.peaks), 32)
        return Tree(row.size, tuple(row.peaks[start : start + 32] for start in starts))

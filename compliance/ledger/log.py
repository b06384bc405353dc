"""An append-only ledger from which a person can still be erased.

A leaf holds a kind, a day and a salted commitment to a body. Erasure destroys a personal body and
its salt, and appends an entry that says which. Every leaf stays, so the tree still verifies.
Both are stored under their subject's key, so that no old copy of the row gives them away.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, Literal

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from pydantic import NonNegativeInt, ValidationError
from sqlalchemy import Connection, bindparam, func, select

from covey.compliance.ledger.journal import Journal
from covey.compliance.tables.ledger import entries
from covey.compliance.tables.sealed import Under, subject_key
from covey.core.errors import InputError, RefusedError
from covey.core.system.clock import Clock
from covey.core.transparency import merkle
from covey.core.transparency.merkle import HASH_BYTES, Node, Tree
from covey.core.transparency.signed_tree_head import Checkpoint, Growth
from covey.core.values import Bytes32, Digest, Value

ERASED = "ledger.erased"
LOST = "ledger.lost"  # a restore could not bring back these bodies
_BATCH = 5000

_SIZE = select(func.coalesce(func.max(entries.c.position) + 1, 0))
_NODES = select(entries.c.position, entries.c.nodes).where(
    entries.c.position.in_(bindparam("positions", expanding=True))
)


class Leaf(Value):
    position: NonNegativeInt
    kind: str
    day: date
    personal: bool
    commitment: Digest


class LedgerEntry(Value):
    """The tree hashes the bytes of `leaf`, which is a `Leaf` as JSON."""

    leaf: str
    signature: bytes  # of the checkpoint that ends here; it serves to find a damaged entry
    salt: bytes | None = None
    body: str | None = None
    withheld: bool = False  # the body exists, and is personal


class Inclusion(Value):
    """The proof that one leaf is in the ledger."""

    format: Literal[1] = 1
    key: Bytes32
    checkpoint: str
    leaf: str
    proof: tuple[Bytes32, ...]


def commitment(salt: bytes, body: str) -> str:
    return hashlib.sha256(salt + body.encode()).hexdigest()


def size(connection: Connection) -> int:
    return int(connection.scalars(_SIZE).one())


@dataclass
class Ledger:
    """Writes in its caller's transaction, so that a change and its entry stand or fall together."""

    connection: Connection
    origin: str
    key: Ed25519PrivateKey
    clock: Clock
    journal: Journal
    has_grown: bool = field(default=False, init=False)

    def append(self, kind: str, subject: str | None = None, /, **facts: object) -> int:
        """Facts about a person need their `subject`. All others are public. Gives the position."""
        now, salt, tree = self.clock.now(), os.urandom(32), self._tree()
        if subject:
            facts |= {"subject": subject, "time": now.isoformat()}
        body = json.dumps(facts, default=str)
        leaf = Leaf(
            position=tree.size,
            kind=kind,
            day=now.date(),
            personal=bool(subject),
            commitment=commitment(salt, body),
        )
        self._insert(
            tree, [{"leaf": leaf.model_dump_json(), "subject": subject, "salt": salt, "body": body}]
        )
        return tree.size

    def extend(self, rows: Iterable[dict[str, Any]]) -> None:
        """Append rows that were made elsewhere. Each has a `leaf`, and may have a body."""
        self._insert(self._tree(), rows)

    def erase(self, subject: str) -> None:
        """Destroy the subject's bodies, and record which entries lost theirs."""
        query = select(entries.c.position).filter_by(subject=subject).order_by(entries.c.position)
        for batch in _batches(list(self.connection.scalars(query))):
            self._blank(batch)
            self.append(ERASED, positions=batch)

    def account_for_losses(self) -> int:
        """After a restore: record each body that is gone, and that no entry yet accounts for."""
        personal = select(entries.c.position, entries.c.body).where(entries.c.subject.is_not(None))
        rows = self.connection.execute(personal.execution_options(yield_per=_BATCH))
        for batch in _batches([position for position, body in rows if body is None]):
            self._blank(batch)  # their key has gone
        accounted: set[int] = set()
        for kind in ERASED, LOST:
            notes = select(entries.c.body).filter_by(kind=kind)
            for body in filter(None, self.connection.scalars(notes)):
                accounted.update(json.loads(body)["positions"])
        gone = select(entries.c.position).filter_by(body=None).order_by(entries.c.position)
        lost = [position for position in self.connection.scalars(gone) if position not in accounted]
        for batch in _batches(lost):
            self.append(LOST, positions=batch)
        return len(lost)

    def about(self, subject: str) -> Iterator[tuple[int, str, dict[str, Any]]]:
        """The position, kind and facts of each of their entries, oldest first."""
        query = select(entries).filter_by(subject=subject).order_by(entries.c.position)
        for row in self.connection.execute(query).all():
            if row.body:
                yield row.position, row.kind, json.loads(row.body)

    def entries(self, start: int, stop: int) -> list[LedgerEntry]:
        query = select(entries).where(entries.c.position.between(start, stop - 1))
        checked = []
        for row in self.connection.execute(query.order_by(entries.c.position)):
            try:
                entry = LedgerEntry(
                    leaf=row.leaf, signature=row.signature, salt=row.salt, body=row.body
                )
            except ValidationError:
                raise RefusedError(f"entry {row.position} was altered: it is not text") from None
            if entry.body and _subject_of(entry.body) != row.subject:  # erasure would miss it
                raise RefusedError(
                    f"entry {row.position} is filed under another subject than its own"
                )
            checked.append(entry)
        return checked

    def stream(self) -> Iterator[LedgerEntry]:
        for start in range(0, size(self.connection), _BATCH):
            yield from self.entries(start, start + _BATCH)

    def checkpoint(self) -> str:
        return self._note(size(self.connection))

    def inclusion(self, position: int) -> Inclusion:
        if not 0 <= position < (count := size(self.connection)):
            raise InputError(f"there is no entry {position}; they run from 0 to {count - 1}")
        return Inclusion(
            key=self.public_key,
            checkpoint=self._note(count),
            leaf=self.entries(position, position + 1)[0].leaf,
            proof=self._hashes(merkle.inclusion_path(position, count)),
        )

    def growth(self, since: int) -> Growth:
        """There is no proof for a size that the ledger has not reached."""
        count = size(self.connection)
        path = merkle.consistency_path(min(since, count), count)
        return Growth(checkpoint=self._note(count), proof=self._hashes(path))

    @property
    def public_key(self) -> bytes:
        return self.key.public_key().public_bytes_raw()

    def _blank(self, positions: list[int]) -> None:
        update = entries.update().where(entries.c.position.in_(positions))
        self.connection.execute(update.values(subject=None, salt=None, body=None))

    def _insert(self, tree: Tree, rows: Iterable[dict[str, Any]]) -> None:
        pending = []
        for row in rows:
            place = {"position": tree.size, "kind": json.loads(row["leaf"])["kind"]}
            place |= {"subject": None, "salt": None, "body": None}
            tree, nodes = tree.grown(row["leaf"].encode())
            signature = self.key.sign(Checkpoint(self.origin, tree.size, tree.root).text)
            pending.append(
                place | _sealed(row) | {"nodes": b"".join(nodes), "signature": signature}
            )
            if len(pending) == _BATCH:
                self.connection.execute(entries.insert(), pending)
                pending = []
        if pending:
            self.connection.execute(entries.insert(), pending)
        self.has_grown = True

    def _note(self, count: int) -> str:
        """With the stored signature, so that a changed tree is never signed by being read."""
        last = select(entries.c.signature).filter_by(position=count - 1)
        (root,) = self._hashes([range(count)])
        signature = self.connection.scalars(last).one()
        return Checkpoint(self.origin, count, root).note(self.public_key, signature)

    def _tree(self) -> Tree:
        nodes = merkle.cover(range(count := size(self.connection)))
        return Tree(count, tuple(self._read(nodes).values()))

    def _hashes(self, subtrees: Sequence[range]) -> tuple[bytes, ...]:
        covers = [merkle.cover(subtree) for subtree in subtrees]
        hashes = self._read([node for cover in covers for node in cover])
        return tuple(merkle.joined([hashes[node] for node in cover]) for cover in covers)

    def _read(self, nodes: Sequence[Node]) -> dict[Node, bytes]:
        rows = self.connection.execute(_NODES, {"positions": [node.last for node in nodes]})
        stored = {position: hashes for position, hashes in rows}  # noqa: C416
        if missing := {node.last for node in nodes} - stored.keys():
            raise RefusedError(f"entry {min(missing)} was dropped from the ledger")
        return {node: stored[node.last][node.height * HASH_BYTES :][:HASH_BYTES] for node in nodes}


def _sealed(row: dict[str, Any]) -> dict[str, Any]:
    """The salt too, or the leaf's commitment would confirm a guess at the body."""
    if not row.get("subject"):
        return row
    key = subject_key(row["subject"])
    return row | {name: Under(key, row[name]) for name in ("salt", "body")}


def _subject_of(body: str) -> object:
    try:
        return json.loads(body).get("subject")
    except (ValueError, AttributeError):  # its commitment will not match either
        return None


def _batches(positions: list[int]) -> Iterator[list[int]]:
    return (positions[start : start + _BATCH] for start in range(0, len(positions), _BATCH))

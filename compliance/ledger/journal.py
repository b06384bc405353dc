"""The journal: the changes that a restore from an older backup must not undo.

A module declares a kind of entry, records each change before the transaction that makes it commits,
and has a function that replays the entries into a restored database:

    USERS = EntryKind("users", Account)
    ledger.journal.record(USERS, account.name, account)
    for account in ledger.journal.entries(USERS): ...

A crash can leave an entry whose transaction never committed, and a replay can run twice. So a
replay first compares each entry with the database. `server.backup.recovery` has their order.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from covey.core.system.files import read_json, shred, write_atomically
from covey.core.values import Value, sha256

V = TypeVar("V", bound=Value)


@dataclass(frozen=True)
class EntryKind(Generic[V]):
    """Declares a kind of journal entry: the folder that holds them, and their class."""

    folder: str
    model: type[V]

    def file(self, name: str) -> Path:
        return Path("notes", self.folder, f"{sha256(name.encode())}.json")


@dataclass(frozen=True)
class Journal:
    """Keeps each entry in a file of the vault, which no backup holds, and of its mirrors."""

    vault: Path
    copies: Callable[[], Iterable[Path]]  # the vault, and the mirrors that can be reached now

    def record(self, kind: EntryKind[V], name: str, entry: V) -> None:
        """Write and sync an entry, replacing any of that name. Call it inside a transaction."""
        for copy in self.copies():
            write_atomically(copy / kind.file(name), entry.to_json(), private=True)

    def find(self, kind: EntryKind[V], name: str) -> V | None:
        path = self.vault / kind.file(name)
        return read_json(kind.model, path) if path.exists() else None

    def entries(self, kind: EntryKind[V]) -> Iterator[V]:
        """All of a kind, in an order that says nothing of when they were recorded."""
        paths = sorted(self.vault.glob(f"notes/{kind.folder}/[!.]*"))
        return (read_json(kind.model, path) for path in paths)

    def discard(self, kind: EntryKind[Any], name: str) -> None:
        shred(*(copy / kind.file(name) for copy in self.copies()))

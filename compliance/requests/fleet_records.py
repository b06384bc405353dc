"""What requests and holds need from the fleet that they concern. The server's `Fleet` has it."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from sqlalchemy import Connection

from covey.compliance.ledger.log import Ledger
from covey.core.system.clock import Clock
from covey.core.values import Value

V = TypeVar("V", bound=Value)


class VaultNotes(Protocol):
    """Reads back what `Ledger.remember` wrote, which outlives a crash or a restore."""

    def remembered(self, kind: str, model: type[V]) -> Iterator[V]: ...


class FleetRecords(Protocol):
    clock: Clock
    actor: str | None  # the signed-in user

    @property
    def vault(self) -> VaultNotes: ...

    def transaction(self) -> AbstractContextManager[Ledger]: ...

    def reading(self) -> AbstractContextManager[Connection]: ...

    def restrict_clips(self, connection: Connection, robots: Iterable[str]) -> None: ...

    def public_subjects(self, connection: Connection) -> list[list[str]]: ...

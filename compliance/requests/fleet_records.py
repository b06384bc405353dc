"""What requests and holds need from the fleet that they concern. The server's `Fleet` has it."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from sqlalchemy import Connection

from covey.compliance.ledger.journal import Journal
from covey.compliance.ledger.log import Ledger
from covey.core.system.clock import Clock


class FleetRecords(Protocol):
    clock: Clock
    actor: str | None  # the signed-in user

    @property
    def journal(self) -> Journal: ...

    def transaction(self) -> AbstractContextManager[Ledger]: ...

    def reading(self) -> AbstractContextManager[Connection]: ...

    def restrict_clips(self, connection: Connection, robots: Iterable[str]) -> None: ...

    def public_subjects(self, connection: Connection) -> list[list[str]]: ...

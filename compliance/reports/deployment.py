"""What reports need to know of a fleet beyond its tables: its settings, and rules of erasure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from sqlalchemy import Table

from covey.compliance.ledger.verification import VerifiedLedger
from covey.compliance.reports.controller import DataController
from covey.compliance.requests.fleet_records import FleetRecords
from covey.core.system.progress import Progress


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """It holds no address, for a URL may hold a password."""

    name: str
    controller: DataController
    clips_days: int  # these three are limits of retention
    health_days: int
    requests_months: int
    uses_postgresql: bool
    uses_object_store: bool
    has_vault_mirror: bool
    tables: Sequence[Table]
    files: Mapping[str, str]  # what erasure does to each file or folder


class ReportSource(FleetRecords, Protocol):
    @property
    def deployment(self) -> Deployment: ...

    def verify_ledger(self, *, progress: Progress) -> VerifiedLedger: ...

    def export_ledger(self, path: Path, progress: Progress) -> VerifiedLedger: ...

"""A fleet directory: its settings, keys, database and ledger."""

import copy
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypeAlias, get_args

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, select

from covey.compliance import exports
from covey.compliance.consent import ledger_check
from covey.compliance.ledger import verification
from covey.compliance.ledger.journal import Journal
from covey.compliance.ledger.log import Ledger, size
from covey.compliance.ledger.verification import VerifiedLedger
from covey.compliance.reports.deployment import Deployment
from covey.compliance.requests.scope import ClipRestrictions
from covey.compliance.tables.ledger import entries
from covey.core.errors import InputError, RefusedError
from covey.core.policy.contract import PolicyContract
from covey.core.protocol import tls
from covey.core.system import processes
from covey.core.system.clock import Clock, SystemClock
from covey.core.system.files import (
    InputFile,
    atomic_file,
    claim_folder,
    empty_folder,
    make_private,
    read_json,
    read_toml,
    refuse_existing,
    write_atomically,
    write_toml,
)
from covey.core.system.progress import Progress, silent
from covey.core.values import Value
from covey.server.settings import FleetSettings
from covey.server.storage import ledger_mirror
from covey.server.storage.authority import Authority
from covey.server.storage.database import Database
from covey.server.storage.erasure_rules import FLEET_FILES
from covey.server.storage.ownership import RESTORING, UNPACKING
from covey.server.storage.schema import schema
from covey.server.storage.store import BucketStore, FolderStore, ObjectStore
from covey.server.storage.tables.clips import clips
from covey.server.storage.tables.public import public_episodes
from covey.server.storage.tables.releases import signed_roles
from covey.server.storage.vault import Vault

KeyName: TypeAlias = Literal["enrolment", "ledger"]

LOCK = "serve.lock"
_UNFINISHED = "a restore into it has not finished; run the same `covey restore` again"


def staff(user: str) -> str:
    """The subject under which the ledger files what a user of the console did."""
    return f"user:{user}"


class _StoredContract(Value):
    format: Literal[1] = 1
    contract: PolicyContract


class Fleet:
    """An open fleet directory. Every function that acts on a fleet takes one first.

    It may be used while `covey serve` runs. `clock` replaces the system's, and `recovering` is for
    a restore. Raises `InputError` if `path` is no fleet directory, and `RefusedError` if its
    database is older than its vault or a restore has not finished.

        fleet = Fleet(Path("my-fleet"))
    """

    def __init__(self, path: Path, clock: Clock | None = None, *, recovering: bool = False) -> None:
        self.path, self.clock = path, clock or SystemClock()
        if (path / UNPACKING).exists():
            raise InputError(f"{path}: {_UNFINISHED}")
        self._settings_read_ns = self._required("fleet.toml").stat().st_mtime_ns
        self.settings = read_toml(FleetSettings, path / "fleet.toml")
        make_private(path)
        if "/" in (simulated := self.settings.simulated_as or ""):
            anchored = {"simulated_as": str(path.absolute() / simulated)}
            self.settings = self.settings.model_copy(update=anchored)
        self.database = Database(self.settings.database or self._required("fleet.db"), self.vault)
        self.recovering = recovering
        self.actor: str | None = None
        with self.reading() as connection:
            self._require_current(connection)

    @classmethod
    def create(
        cls, path: Path, settings: FleetSettings, contract: PolicyContract, clock: Clock
    ) -> Self:
        claim_folder(path)
        make_private(path)
        try:
            for name in get_args(KeyName):
                write_atomically(path / "keys" / f"{name}.key", os.urandom(32), private=True)
            Authority.create(path / "keys")
            write_atomically(path / "contract.json", _StoredContract(contract=contract).to_json())
            if not settings.database:
                write_atomically(path / "fleet.db", b"", private=True)
            write_toml(path / "fleet.toml", settings)
            fleet = cls(path, clock)
            fleet.store.keys("policies")
            with fleet.transaction() as ledger:
                if ledger.connection.execute(select(entries).limit(1)).first():
                    raise InputError(
                        f"{fleet.database.name}: holds a fleet; name an empty database"
                    )
                ledger.append("fleet.created", name=settings.name)
        except InputError:  # the folder was empty, and can be tried again
            empty_folder(path)
            raise
        return fleet

    @property
    def is_served(self) -> bool:
        return processes.is_owned(self.path / LOCK)

    @property
    def scratch(self) -> Path:
        """For the console's temporary files. It empties this as it starts and as it stops."""
        folder = self.path / "scratch"
        folder.mkdir(0o700, exist_ok=True)
        return folder

    @cached_property
    def store(self) -> ObjectStore:
        return BucketStore(self.settings.store) if self.settings.store else FolderStore(self.path)

    @cached_property
    def vault(self) -> Vault:
        return Vault(self.path / "vault", self._mirror(self.settings))

    @property
    def journal(self) -> Journal:
        return self.vault.journal

    @property
    def authority(self) -> Authority:
        """The one that the newest root names, which issues every new certificate."""
        roots = select(signed_roles.c.json).filter_by(role="root")
        with self.reading() as connection:
            newest = connection.scalar(roots.order_by(signed_roles.c.version.desc()).limit(1))
        named = tls.authority_in(newest) if newest else None
        return Authority(self.path / "keys", tls.authority_number(named) if named else 1)

    @cached_property
    def contract(self) -> PolicyContract:
        """The inputs, outputs and control rate that every policy of this fleet has."""
        return read_json(_StoredContract, self.path / "contract.json").contract

    @property
    def deployment(self) -> Deployment:
        """What privacy reports say of how this fleet is set up."""
        return Deployment(
            name=self.settings.name,
            controller=self.settings.controller,
            **dict(self.settings.retention),
            uses_postgresql=bool(self.settings.database),
            uses_object_store=bool(self.settings.store),
            has_vault_mirror=bool(self.settings.vault_mirror),
            tables=schema().sorted_tables,
            files=FLEET_FILES,
        )

    def key(self, name: KeyName) -> Ed25519PrivateKey:
        path = self.path / "keys" / f"{name}.key"
        if len(secret := path.read_bytes()) != 32:
            raise InputError(f"{path}: not a 32-byte key; restore it from a backup")
        return Ed25519PrivateKey.from_private_bytes(secret)

    def public_key(self, name: KeyName) -> bytes:
        return self.key(name).public_key().public_bytes_raw()

    @contextmanager
    def transaction(self) -> Iterator[Ledger]:
        """One transaction over the ledger and, through its connection, every table."""
        with self.database.writing() as connection:
            self._require_current(connection)
            first = size(connection) if self.actor else 0
            ledger = self.ledger(connection)
            yield ledger
            if self.actor and ledger.has_grown:
                span = [first, size(connection) - 1]
                ledger.append("user.acted", staff(self.actor), entries=span)
            self.vault.require_owner()  # or a restore took over, and may have missed this
        if ledger.has_grown:
            for folder in self.vault.copies:
                with suppress(OSError):  # the next transaction catches up
                    ledger_mirror.catch_up(folder, self._leaves_from)

    def acting(self, user: str) -> Self:
        """The same fleet, whose transactions record that they were this user's."""
        _ = self.store, self.contract  # so that the copies share them
        acting = copy.copy(self)
        acting.actor = user
        return acting

    def reading(self) -> AbstractContextManager[Connection]:
        """Open a database connection for queries, in a `with` block."""
        return self.database.reading()

    def ledger(self, connection: Connection) -> Ledger:
        """To read. `transaction` gives the one to write."""
        origin = f"covey/{self.settings.name}"
        return Ledger(connection, origin, self._ledger_key, self.clock, self.journal)

    def restrict_clips(self, connection: Connection, robots: Iterable[str]) -> None:
        """Flag or free these robots' clips, as the requests and holds now stand."""
        restrictions = ClipRestrictions(connection)
        for robot in set(robots):
            stored = select(*clips.c["sha256", "covers", "restricted"]).filter_by(robot=robot)
            changed = [
                name
                for name, day, was_restricted in connection.execute(stored).all()
                if restrictions.covers(robot, name, day) != was_restricted
            ]
            if changed:
                update = clips.update().filter_by(robot=robot).where(clips.c.sha256.in_(changed))
                connection.execute(update.values(restricted=~clips.c.restricted))

    def public_subjects(self, connection: Connection) -> list[list[str]]:
        """The subjects of each public episode."""
        return list(connection.scalars(select(public_episodes.c.subjects)))

    def verify_ledger(
        self, checkpoint: InputFile | None = None, progress: Progress = silent
    ) -> VerifiedLedger:
        """Check the ledger's signatures and hashes, and that the consent records agree with it.

        `checkpoint` is a file from an earlier audit, which the ledger must extend. Returns the
        counts of what was verified. Raises `RefusedError` if anything was altered.
        """
        key = self.public_key("ledger")
        earlier = exports.read_checkpoint(checkpoint, key) if checkpoint else None
        with self.database.snapshot() as connection:
            ledger = self.ledger(connection)
            verified = verification.verify(
                ledger.stream, ledger.checkpoint(), key, earlier, progress
            )
            if faults := ledger_check.faults(connection, self.journal):
                raise RefusedError("; ".join(faults[:5]))
        return verified

    def export_ledger(self, path: Path, progress: Progress = silent) -> VerifiedLedger:
        """Write the ledger to a new JSON Lines file for an auditor, and return its verified counts.

        Raises `RefusedError` if it does not verify. The file is still written, as evidence.
        """
        refuse_existing(path)
        with self.transaction() as ledger:
            ledger.append("ledger.exported")
        with self.database.snapshot() as connection, atomic_file(path) as file:
            ledger = self.ledger(connection)
            file.writelines(exports.lines(ledger.stream(), ledger.checkpoint(), ledger.public_key))
        return exports.verify_export(path, progress=progress)

    def _leaves_from(self, start: int) -> Iterator[str]:
        newer = select(entries.c.leaf).where(entries.c.position >= start)
        with self.reading() as connection:
            yield from connection.scalars(newer.order_by(entries.c.position))

    def _mirror(self, settings: FleetSettings) -> Path | None:
        return settings.vault_mirror and self.path.resolve() / settings.vault_mirror

    def _follow_mirror(self) -> None:
        """A running server must erase from a mirror that was named after it started."""
        file = self.path / "fleet.toml"
        with suppress(InputError, OSError):  # someone is editing it
            if (changed_ns := file.stat().st_mtime_ns) != self._settings_read_ns:
                self.vault.mirror = self._mirror(read_toml(FleetSettings, file))
                self._settings_read_ns = changed_ns

    def _require_current(self, connection: Connection) -> None:
        """An older database could hold erased data, or consent that was withdrawn."""
        self._follow_mirror()
        self.vault.require_owner()
        if self.recovering:
            return
        if (self.path / RESTORING).exists():
            raise RefusedError(f"{self.path}: {_UNFINISHED}")
        if ledger_mirror.count(self.vault.path) > size(connection):
            raise RefusedError(
                f"{self.database.name}: older than the fleet's vault; if an earlier copy was put "
                "back, run `covey restore` without a file"
            )

    @cached_property
    def _ledger_key(self) -> Ed25519PrivateKey:
        return self.key("ledger")

    def _required(self, name: str) -> Path:
        if not (self.path / name).is_file():
            raise InputError(
                f"{self.path}: not a fleet directory, for it has no {name}; name one with --fleet"
            )
        return self.path / name

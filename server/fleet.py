"""A fleet directory: its settings, keys, database and ledger."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypeAlias, get_args

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from sqlalchemy import Connection, select

from covey.compliance import verification
from covey.compliance.ledger import Ledger
from covey.compliance.tables.ledger import entries
from covey.compliance.verification import Verified
from covey.core import processes
from covey.core.clock import Clock, SystemClock
from covey.core.contract import PolicyContract
from covey.core.errors import InputError
from covey.core.files import (
    claim_folder,
    read_json,
    read_toml,
    refuse_existing,
    write_atomically,
    write_toml,
)
from covey.core.values import Value
from covey.server.authority import Authority
from covey.server.database import Database
from covey.server.settings import Settings
from covey.server.store import Bucket, Folder, Store
from covey.server.vault import Vault

KeyName: TypeAlias = Literal["enrolment", "ledger", "root", "release", "online"]

LOCK = "serve.lock"
OFFLINE_KEYS = "offline-keys"
_OFFLINE = "root", "release"


class _StoredContract(Value):
    format: Literal[1] = 1
    contract: PolicyContract


class Fleet:
    def __init__(self, path: Path, clock: Clock | None = None, offline: Path | None = None) -> None:
        """`offline` is the folder of the root and release keys. The server is never given it."""
        self.path, self.clock, self._offline = path, clock or SystemClock(), offline
        self.settings = read_toml(Settings, self._required("fleet.toml"))
        self.database = Database(self.settings.database or self._required("fleet.db"))

    @classmethod
    def create(cls, path: Path, settings: Settings, contract: PolicyContract, clock: Clock) -> Self:
        claim_folder(path)
        try:
            for name in get_args(KeyName):
                folder = OFFLINE_KEYS if name in _OFFLINE else "keys"
                write_atomically(path / folder / f"{name}.key", os.urandom(32), private=True)
            Authority.create(path / "keys")
            write_atomically(path / "contract.json", _StoredContract(contract=contract).to_json())
            if not settings.database:
                write_atomically(path / "fleet.db", b"", private=True)
            write_toml(path / "fleet.toml", settings)
            fleet = cls(path, clock, path / OFFLINE_KEYS)
            fleet.store.keys("policies")
            with fleet.transaction() as ledger:
                if ledger.connection.execute(select(entries).limit(1)).first():
                    raise InputError(
                        f"{fleet.database.name}: holds a fleet; name an empty database"
                    )
                ledger.append("fleet.created", name=settings.name)
        except InputError:  # the folder was empty, and can be tried again
            for each in path.iterdir():
                shutil.rmtree(each) if each.is_dir() else each.unlink()
            raise
        return fleet

    @property
    def is_served(self) -> bool:
        return processes.is_owned(self.path / LOCK)

    @cached_property
    def store(self) -> Store:
        return Bucket(self.settings.store) if self.settings.store else Folder(self.path)

    @cached_property
    def vault(self) -> Vault:
        mirror = self.settings.vault_mirror
        return Vault(self.path / "vault", mirror and self.path / mirror)

    @cached_property
    def authority(self) -> Authority:
        return Authority(self.path / "keys")

    @cached_property
    def contract(self) -> PolicyContract:
        return read_json(_StoredContract, self.path / "contract.json").contract

    def key(self, name: KeyName) -> Ed25519PrivateKey:
        path = self.path / "keys" / f"{name}.key"
        if name in _OFFLINE and not path.exists():
            path = (self._offline or path.parent) / path.name
            if not path.exists():
                raise InputError(f"{path}: missing; name the folder of offline keys with --keys")
        if len(secret := path.read_bytes()) != 32:
            raise InputError(f"{path}: not a 32-byte key; restore it from a backup")
        return Ed25519PrivateKey.from_private_bytes(secret)

    def public_key(self, name: KeyName) -> bytes:
        return self.key(name).public_key().public_bytes_raw()

    @contextmanager
    def transaction(self) -> Iterator[Ledger]:
        """One transaction over the ledger and, through its connection, every table."""
        with self.database.writing() as connection:
            yield Ledger(connection, f"covey/{self.settings.name}", self._ledger_key, self.clock)

    def reading(self) -> AbstractContextManager[Connection]:
        return self.database.reading()

    def verify_ledger(self, since: Path | None = None) -> Verified:
        with self.transaction() as ledger:
            return verification.verify_ledger(ledger, since)

    def export_ledger(self, path: Path) -> Verified:
        refuse_existing(path)
        with self.transaction() as ledger:
            verified = verification.verify_ledger(ledger)
            write_atomically(path, verification.export(ledger))
        return verified

    @cached_property
    def _ledger_key(self) -> Ed25519PrivateKey:
        return self.key("ledger")

    def _required(self, name: str) -> Path:
        if not (self.path / name).is_file():
            raise InputError(
                f"{self.path}: not a fleet directory, for it has no {name}; name one with --fleet"
            )
        return self.path / name

"""A fleet directory: its settings, keys, database and ledger."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal, Self, TypeAlias, get_args

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from covey.compliance import verification
from covey.compliance.ledger import Ledger
from covey.compliance.verification import Verified
from covey.core.clock import Clock, SystemClock
from covey.core.contract import PolicyContract
from covey.core.errors import InputError
from covey.core.files import claim_folder, read_json, read_toml, write_atomically, write_toml
from covey.core.values import Name, Value
from covey.server.database import begin, open_database

KeyName: TypeAlias = Literal["enrolment", "ledger", "root", "release", "online"]


class Settings(Value):
    """fleet.toml."""

    format: Literal[1] = 1
    name: Name
    simulated_as: Name  # the installed robot that replays clips and validates policies


class _StoredContract(Value):
    format: Literal[1] = 1
    contract: PolicyContract


class Fleet:
    def __init__(self, path: Path, clock: Clock | None = None) -> None:
        for name in "fleet.toml", "fleet.db":
            if not (path / name).is_file():
                raise InputError(
                    f"{path}: not a fleet directory, for it has no {name}; name one with --fleet"
                )
        self.path, self.clock = path, clock or SystemClock()
        self.settings = read_toml(Settings, path / "fleet.toml")
        self._engine = open_database(path / "fleet.db")

    @classmethod
    def create(cls, path: Path, settings: Settings, contract: PolicyContract, clock: Clock) -> Self:
        claim_folder(path)
        for name in get_args(KeyName):
            write_atomically(path / "keys" / f"{name}.key", os.urandom(32), private=True)
        write_atomically(path / "contract.json", _StoredContract(contract=contract).to_json())
        write_atomically(path / "fleet.db", b"", private=True)
        write_toml(path / "fleet.toml", settings)
        fleet = cls(path, clock)
        with fleet.transaction() as ledger:
            ledger.append("fleet.created", name=settings.name)
        return fleet

    @cached_property
    def contract(self) -> PolicyContract:
        return read_json(_StoredContract, self.path / "contract.json").contract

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
        with begin(self._engine) as connection:
            yield Ledger(connection, f"covey/{self.settings.name}", self.key("ledger"), self.clock)

    def verify_ledger(self, since: Path | None = None) -> Verified:
        with self.transaction() as ledger:
            return verification.verify_ledger(ledger, since)

    def export_ledger(self, path: Path) -> Verified:
        if path.exists():
            raise InputError(f"{path}: already exists; name a new file")
        with self.transaction() as ledger:
            verified = verification.verify_ledger(ledger)
            write_atomically(path, verification.export(ledger))
        return verified

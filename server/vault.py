"""What no backup may hold: the keys that erasure destroys, and what a restore must not undo.

It is a folder of small files. Each change goes to the mirror too. While the mirror's disk is away
the vault works on, but cannot say that a key is gone; `mend` then brings the mirror up to date.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.core.errors import RefusedError, StorageError
from covey.core.files import claim_folder, read_json, remove, write_atomically
from covey.core.values import Value, sha256
from covey.server import leaves

V = TypeVar("V", bound=Value)
_KEY_BYTES, _NONCE_BYTES = 32, 12


class ErasedError(RefusedError):
    """The key is gone."""


class _Mirrored(Value):
    format: Literal[1] = 1


class Vault:
    """Write inside a transaction, which keeps other writers out."""

    def __init__(self, path: Path, mirror: Path | None = None) -> None:
        self.path, self.mirror = path, mirror

    @property
    def copies(self) -> tuple[Path, ...]:
        """Those that can be reached."""
        has_mirror = self.mirror and (self.mirror / leaves.LEAVES).exists()
        return (self.path, self.mirror) if self.mirror and has_mirror else (self.path,)

    def mend(self) -> None:
        """Make the mirror what the vault is. The first call for a folder sets it up."""
        if self.mirror is None:
            return
        if self.recall("mirrors", str(self.mirror), _Mirrored):
            self._require_mirror()
        elif self.mirror not in self.copies:
            claim_folder(self.mirror)
        if leaves.count(self.mirror) > leaves.count(self.path):
            raise StorageError(f"{self.path}: older than its mirror; copy {self.mirror} over it")
        leaves.catch_up(self.mirror, lambda start: leaves.read(self.path, start))
        if not self.recall("mirrors", str(self.mirror), _Mirrored):
            self.remember("mirrors", str(self.mirror), _Mirrored())
        own, theirs = (
            {each.relative_to(copy) for each in copy.glob("*/*/[!.]*")}
            for copy in (self.path, self.mirror)
        )
        _shred(*(self.mirror / each for each in theirs - own))
        for each in own:
            data = (self.path / each).read_bytes()
            if each not in theirs or (self.mirror / each).read_bytes() != data:
                write_atomically(self.mirror / each, data, private=True)

    def mend_if_reached(self) -> None:
        if self.mirror in self.copies:
            self.mend()

    def seal(self, name: str, data: bytes, label: str | None = None) -> bytes:
        """Encrypt under the key of that name, which is made if there is none."""
        try:
            key = self._key(alias(name), name)
        except ErasedError:
            self._write(_key_file(name), key := os.urandom(_KEY_BYTES))
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + AESGCM(key).encrypt(nonce, data, (label or name).encode())

    def seal_ahead(self, name: str, data: bytes) -> tuple[bytes, bytes]:
        """Encrypt outside a transaction. Gives the key too; a new one is only in memory."""
        try:
            key = self._key(alias(name), name)
        except ErasedError:
            key = os.urandom(_KEY_BYTES)
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + AESGCM(key).encrypt(nonce, data, name.encode()), key

    def keep_key(self, name: str, key: bytes) -> None:
        """Store the key that `seal_ahead` gave."""
        with suppress(ErasedError):
            if self._key(alias(name), name) == key:
                return
        self._write(_key_file(name), key)

    def unseal(self, name: str, sealed: bytes, *, is_alias: bool = False) -> bytes:
        """What was sealed with its alias for a label opens by the alias alone."""
        cipher = AESGCM(self._key(name if is_alias else alias(name), name))
        try:
            return cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], name.encode())
        except (InvalidTag, ValueError):
            raise StorageError(f"{name}: damaged, for it does not decrypt") from None

    def has_key(self, name: str) -> bool:
        self._require_mirror()
        return any((copy / _key_file(name)).exists() for copy in self.copies)

    def destroy(self, *names: str) -> None:
        _shred(*(copy / _key_file(name) for copy in self.copies for name in names))

    def others(self, kind: str, kept: set[str]) -> list[Path]:
        """The files of the keys of a kind that are not named in `kept`."""
        files = {_key_file(name) for name in kept}
        return [
            path
            for copy in self.copies
            for path in copy.glob(f"keys/{kind}/*")
            if path.relative_to(copy) not in files
        ]

    def destroy_others(self, kind: str, kept: set[str]) -> int:
        _shred(*(others := self.others(kind, kept)))
        return len(others)

    def remember(self, kind: str, name: str, value: Value) -> None:
        self._write(_note_file(kind, name), value.to_json())

    def recall(self, kind: str, name: str, model: type[V]) -> V | None:
        path = self.path / _note_file(kind, name)
        return read_json(model, path) if path.exists() else None

    def remembered(self, kind: str, model: type[V]) -> Iterator[V]:
        return (read_json(model, path) for path in sorted(self.path.glob(f"notes/{kind}/[!.]*")))

    def forget(self, kind: str, name: str) -> None:
        _shred(*(copy / _note_file(kind, name) for copy in self.copies))

    def _require_mirror(self) -> None:
        away = self.mirror and self.mirror not in self.copies
        if away and self.recall("mirrors", str(self.mirror), _Mirrored):
            raise StorageError(
                f"{self.mirror}: the vault's mirror is missing; mount it, or change vault_mirror"
            )

    def _key(self, file: str, name: str) -> bytes:
        try:
            key = (self.path / "keys" / file).read_bytes()
        except FileNotFoundError:
            key = b""
        if len(key) != _KEY_BYTES or not any(key):  # a crash may leave one that is half destroyed
            raise ErasedError(f"{name} has been erased")
        return key

    def _write(self, file: Path, data: bytes) -> None:
        for copy in self.copies:
            write_atomically(copy / file, data, private=True)


def alias(name: str) -> str:
    """A key's name says whose it is, or which clip's. What outlives the key uses this instead."""
    return f"{name.partition('/')[0]}/{sha256(name.encode())}"


def _key_file(name: str) -> Path:
    return Path("keys", alias(name))


def _note_file(kind: str, name: str) -> Path:
    return Path("notes", kind, f"{sha256(name.encode())}.json")


def _shred(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError), path.open("r+b", buffering=0) as file:  # it goes in any case
            file.write(bytes(path.stat().st_size))
            os.fsync(file.fileno())
    remove(*paths)

"""What no backup may hold: the keys that erasure destroys, and what a restore must not undo.

It is a folder of small files. Each change goes to the mirror too, if the fleet has one.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.core.errors import RefusedError, StorageError
from covey.core.files import read_json, remove, write_atomically
from covey.core.values import Value, sha256

V = TypeVar("V", bound=Value)
_KEY_BYTES, _NONCE_BYTES = 32, 12


class ErasedError(RefusedError):
    """The key is gone."""


class Vault:
    """Write inside a transaction, which keeps other writers out."""

    def __init__(self, path: Path, mirror: Path | None = None) -> None:
        self._path, self._copies = path, (path, mirror) if mirror else (path,)

    def seal(self, name: str, data: bytes) -> bytes:
        """Encrypt under the key of that name, which is made if there is none."""
        if not (self._path / _key_file(name)).exists():
            self._write(_key_file(name), os.urandom(_KEY_BYTES))
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + AESGCM(self._key(name)).encrypt(nonce, data, name.encode())

    def unseal(self, name: str, sealed: bytes) -> bytes:
        cipher = AESGCM(self._key(name))
        try:
            return cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], name.encode())
        except (InvalidTag, ValueError):
            raise StorageError(f"{name}: damaged, for it does not decrypt") from None

    def has_key(self, name: str) -> bool:
        return any((copy / _key_file(name)).exists() for copy in self._copies)

    def destroy(self, *names: str) -> None:
        _shred(*(copy / _key_file(name) for copy in self._copies for name in names))

    def destroy_others(self, kind: str, kept: set[str]) -> int:
        """Destroy every key of a kind that is not named in `kept`."""
        files = {_key_file(name) for name in kept}
        others = [
            path
            for copy in self._copies
            for path in copy.glob(f"keys/{kind}/*")
            if path.relative_to(copy) not in files
        ]
        _shred(*others)
        return len(others)

    def remember(self, kind: str, name: str, value: Value) -> None:
        self._write(_note_file(kind, name), value.to_json())

    def recall(self, kind: str, name: str, model: type[V]) -> V | None:
        path = self._path / _note_file(kind, name)
        return read_json(model, path) if path.exists() else None

    def remembered(self, kind: str, model: type[V]) -> Iterator[V]:
        return (read_json(model, path) for path in sorted(self._path.glob(f"notes/{kind}/[!.]*")))

    def forget(self, kind: str, name: str) -> None:
        _shred(*(copy / _note_file(kind, name) for copy in self._copies))

    def _key(self, name: str) -> bytes:
        try:
            key = (self._path / _key_file(name)).read_bytes()
        except FileNotFoundError:
            key = b""
        if len(key) != _KEY_BYTES or not any(key):  # a crash may leave one that is half destroyed
            raise ErasedError(f"{name} has been erased")
        return key

    def _write(self, file: Path, data: bytes) -> None:
        for copy in reversed(self._copies):
            write_atomically(copy / file, data, private=True)


def _key_file(name: str) -> Path:
    return Path("keys", name.partition("/")[0], sha256(name.encode()))


def _note_file(kind: str, name: str) -> Path:
    return Path("notes", kind, f"{sha256(name.encode())}.json")


def _shred(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError), path.open("r+b", buffering=0) as file:  # it goes in any case
            file.write(bytes(path.stat().st_size))
            os.fsync(file.fileno())
    remove(*paths)

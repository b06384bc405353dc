"""What no backup may hold: the keys that erasure destroys, and the journal that a restore replays.

It is a folder of small files. Each change goes to the mirror too. While the mirror's disk is away
the vault works on, but cannot say that a key is gone; `mend` then brings the mirror up to date.
"""

import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from covey.compliance.ledger.journal import EntryKind, Journal
from covey.core.errors import RefusedError, StorageError
from covey.core.system import temporary
from covey.core.system.files import (
    claim_folder,
    remove,
    scratch_writes,
    shred,
    sync_everything,
    write_atomically,
)
from covey.core.values import Value, sha256
from covey.server.storage import ledger_mirror, ownership
from covey.server.storage.turns import Lock, in_turns

_KEY_BYTES, _NONCE_BYTES = 32, 12


class ErasedError(RefusedError):
    """The key is gone."""


class _Mirrored(Value):
    format: Literal[1] = 1


_MIRRORS = EntryKind("mirrors", _Mirrored)


class Vault:
    """Write inside a transaction, which keeps other writers out."""

    def __init__(self, path: Path, mirror: Path | None = None) -> None:
        self.path, self.mirror = path, mirror
        self.journal = Journal(path, lambda: self.copies)

    @property
    def copies(self) -> tuple[Path, ...]:
        """Those that can be reached, and are this fleet's to write to.

        A mirror that vault_mirror no longer names is among them until `mend` has emptied it.
        """
        claim = ownership.claim_of(self.path.parent)
        named = self.mirror and self.mirror.resolve()
        former = [mirror for mirror in (claim.mirrors if claim else ()) if mirror != named]
        mirrors = filter(None, (self.mirror, *former))
        return self.path, *filter(self._is_usable, mirrors)

    def require_owner(self) -> None:
        """Refuse a fleet that a restore has replaced, or a copy: what it entered would be lost."""
        for copy in self.path, self.mirror if self._has_mirrored() else None:
            if copy and (other := self._other_owner(copy)):
                raise RefusedError(
                    f"{self.path.parent}: {copy} belongs to the fleet in {other}, which took over "
                    "from this one, or of which this is a copy; use that fleet, and delete this one"
                )

    def mend(self, lock: Lock = nullcontext) -> None:
        """Make the mirror what the vault is. The first call for a folder sets it up.

        Outside a transaction give the writers' `lock`, which it holds only in short turns.
        """
        if (mirror := self.mirror) is None:
            return
        with lock():
            self.open_mirror()
        files = {*_files(self.path), *_files(mirror)}
        differing = [file for file in files if _read(self.path / file) != _read(mirror / file)]
        in_turns(lock, sorted(differing), partial(self._copy_to, mirror))
        self._empty_former_mirrors(mirror)

    def open_mirror(self) -> None:
        """Claim the mirror, or check that it is this vault's, and update its copy of the ledger."""
        if (mirror := self.mirror) is None:
            return
        self.require_owner()
        self._require_mirror()
        if not (mirror / ledger_mirror.LEAVES).exists():
            claim_folder(mirror)
        shared = min(ledger_mirror.count(mirror), ledger_mirror.count(self.path))
        lasts = {
            next(ledger_mirror.read(copy, shared - 1)) for copy in (self.path, mirror) if shared
        }
        if self._other_owner(mirror) or len(lasts) > 1:
            raise StorageError(
                f"{mirror}: it mirrors another fleet; set vault_mirror to a new folder"
            )
        if ledger_mirror.count(mirror) > ledger_mirror.count(self.path):
            raise StorageError(f"{self.path}: older than its mirror; copy {mirror} over it")
        self._require_whole()
        ledger_mirror.catch_up(mirror, lambda start: ledger_mirror.read(self.path, start))
        ownership.keep(self.path.parent, mirror)
        if not self._has_mirrored():
            self.journal.record(_MIRRORS, str(mirror), _Mirrored())

    def mend_if_reached(self, lock: Lock = nullcontext) -> None:
        if self.mirror in self.copies:
            self.mend(lock)

    def copy_into(self, folder: Path) -> None:
        """Make the vault of a restored fleet. This one may be in use meanwhile."""
        with scratch_writes():  # one wait for the disk, and not one for each key
            ledger_mirror.catch_up(folder, lambda start: ledger_mirror.read(self.path, start))
            for file in _files(self.path):
                if (data := _read(self.path / file)) is not None:
                    write_atomically(folder / file, data, private=True)
        sync_everything()

    def strays(self) -> list[Path]:
        """The files that killed commands half wrote here, and their links to other strays."""
        return [path for copy in self.copies for path in temporary.strays_under(copy)]

    def seal(self, name: str, data: bytes) -> bytes:
        """Encrypt under the key of that name, which is made if there is none."""
        return encrypt(self.make_key(name), data, name)

    def key(self, name: str) -> bytes:
        """Raises `ErasedError` if there is none."""
        return self._key(alias(name), name)

    def make_key(self, name: str) -> bytes:
        """The key of that name, which is made if there is none."""
        try:
            return self.key(name)
        except ErasedError:
            self._require_whole()  # or the new key might replace the only copy of a lost one
            key = os.urandom(_KEY_BYTES)
            self._write_key(name, key)
            return key

    def seal_ahead(self, name: str, data: bytes) -> tuple[bytes, bytes]:
        """Encrypt outside a transaction. Gives the key too; a new one is only in memory."""
        try:
            key = self.key(name)
        except ErasedError:
            key = os.urandom(_KEY_BYTES)
        return encrypt(key, data, name), key

    def keep_key(self, name: str, key: bytes) -> None:
        """Store the key that `seal_ahead` gave."""
        with suppress(ErasedError):
            if self.key(name) == key:
                return
        self._write_key(name, key)

    def unseal(self, name: str, sealed: bytes, *, is_alias: bool = False) -> bytes:
        """What was sealed with its alias for a label opens by the alias alone."""
        cipher = AESGCM(self._key(name if is_alias else alias(name), name))
        try:
            return cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], name.encode())
        except (InvalidTag, ValueError):
            raise StorageError(f"{name}: damaged, for it does not decrypt") from None

    def has_key(self, name: str) -> bool:
        return bool(self.with_keys([name]))

    def with_keys(self, names: Iterable[str]) -> list[str]:
        """Those of the names that have a key in any copy."""
        self._require_mirror()
        copies, files = self.copies, {name: _key_file(name) for name in names}
        return [name for name in files if any((copy / files[name]).exists() for copy in copies)]

    def destroy(self, *names: str) -> None:
        shred(*(copy / _key_file(name) for copy in self.copies for name in names))

    def others(self, kind: str, kept: set[str]) -> list[Path]:
        """The files of the keys of a kind that are not named in `kept`."""
        files = {_key_file(name) for name in kept}
        return [
            path
            for copy in self.copies
            for path in copy.glob(f"keys/{kind}/[!.]*")
            if path.relative_to(copy) not in files
        ]

    def destroy_others(self, kind: str, kept: set[str]) -> int:
        others = self.others(kind, kept)
        shred(*others)
        return len(others)

    def _copy_to(self, mirror: Path, file: Path) -> None:
        self.require_owner()
        if (data := _read(self.path / file)) is None:
            shred(mirror / file)
        else:
            write_atomically(mirror / file, data, private=True)

    def _empty_former_mirrors(self, mirror: Path) -> None:
        """Erasure no longer reaches a folder that vault_mirror has stopped naming."""
        fleet = self.path.parent
        claim = ownership.claim_of(fleet)
        # Covey 0.1.0 did not expand a "~" in vault_mirror.
        unexpanded = [file.parent for file in fleet.glob(f"~/**/{ledger_mirror.LEAVES}")]
        for former in *(claim.mirrors if claim else ()), *unexpanded:
            is_readable = os.access(former / ledger_mirror.LEAVES, os.R_OK)
            if not (is_readable and ledger_mirror.count(former)):
                continue
            if former.samefile(mirror) or former.samefile(self.path):
                continue
            is_ours = next(ledger_mirror.read(former, 0)) == next(ledger_mirror.read(self.path, 0))
            if is_ours and not self._other_owner(former):
                empty(former)
                self.journal.discard(_MIRRORS, str(former))
            ownership.release(fleet, former)

    def _is_usable(self, mirror: Path) -> bool:
        return os.access(mirror / ledger_mirror.LEAVES, os.F_OK) and not self._other_owner(mirror)

    def _other_owner(self, copy: Path) -> Path | None:
        return ownership.other_owner(self.path.parent, copy)

    def _has_mirrored(self) -> bool:
        return bool(self.mirror and self.journal.find(_MIRRORS, str(self.mirror)))

    def _require_mirror(self) -> None:
        if self.mirror not in self.copies and self._has_mirrored():
            raise StorageError(
                f"{self.mirror}: the vault's mirror is missing; mount it, or change vault_mirror"
            )

    def _require_whole(self) -> None:
        """Erasure takes no folder and no key of the fleet's, so a vault that lacks one is damaged.

        The mirror then has the only copy, and must not be made to match.
        """
        if (mirror := self.mirror) is None:
            return
        for pattern in "keys/*", "notes/*", "keys/fleet/[!.]*":
            for mirrored in mirror.glob(pattern):
                if (own := self.path / mirrored.relative_to(mirror)).exists():
                    continue
                has_data = any(mirrored.glob("[!.]*")) if mirrored.is_dir() else "fleet" in pattern
                if has_data and self._is_usable(mirror):
                    raise StorageError(f"{own}: lost; copy {mirror} over {self.path}")

    def _key(self, file: str, name: str) -> bytes:
        try:
            key = (self.path / "keys" / file).read_bytes()
        except FileNotFoundError:
            key = b""
        if len(key) != _KEY_BYTES or not any(key):  # a crash may leave one that is half destroyed
            raise ErasedError(f"{name} has been erased")
        return key

    def _write_key(self, name: str, key: bytes) -> None:
        for copy in self.copies:
            write_atomically(copy / _key_file(name), key, private=True)


def encrypt(key: bytes, data: bytes, label: str) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, data, label.encode())


def alias(name: str) -> str:
    """A key's name says whose it is, or which clip's. What outlives the key uses this instead."""
    return f"{name.partition('/')[0]}/{sha256(name.encode())}"


def empty(copy: Path) -> None:
    """Shred all that Covey wrote to a copy of the vault."""
    temporary.clear(temporary.strays_under(copy))
    shred(*(copy / file for file in _files(copy)))
    remove(copy / ownership.OWNER, copy / ledger_mirror.LEAVES)
    for folder in *copy.glob("keys/*"), *copy.glob("notes/*"), copy / "keys", copy / "notes":
        with suppress(OSError):
            folder.rmdir()


def _files(copy: Path) -> list[Path]:
    paths = *copy.glob("keys/*/[!.]*"), *copy.glob("notes/*/[!.]*")
    return [path.relative_to(copy) for path in paths]


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _key_file(name: str) -> Path:
    return Path("keys", alias(name))

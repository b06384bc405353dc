"""Root and release keys. They are OpenSSH's Ed25519 files, so `ssh-keygen` can make them too."""

import base64
import binascii
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeAlias

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from securesystemslib.signer import Key, SSlibKey

from covey.core.errors import InputError
from covey.core.system.files import refuse_existing, write_atomically

OFFLINE_KEYS = "offline-keys"  # where a new fleet's keys lie, until they are moved
DELEGATED = Path("keys", "release.key")
VARIABLE = "COVEY_PASSPHRASE"
MAX_BYTES = 2**14

Passphrase: TypeAlias = Callable[[Path], str | None]  # is given the key's file
Unlocked: TypeAlias = dict[str, Ed25519PrivateKey]  # by TUF's key id

_PUBLIC = re.compile(rb"\0\0\0\x0bssh-ed25519\0\0\0\x20(.{32})", re.DOTALL)
_BODY = re.compile(rb"-----BEGIN OPENSSH PRIVATE KEY-----([^-]+)|ssh-ed25519 (\S+)")
_OPEN = b"openssh-key-v1\0\0\0\0\x04none"


def from_environment(_: Path | None = None) -> str | None:
    return os.environ.get(VARIABLE) or None


def read_passphrase(path: Path) -> str:
    """The file's first line."""
    try:
        line = _head(path).decode("utf-8-sig").partition("\n")[0].removesuffix("\r")
    except UnicodeDecodeError:
        line = ""
    if not line:
        raise InputError(f"{path}: its first line must be the passphrase, in UTF-8")
    return line


class Keyring:
    """The keys in some files and folders. With none named, a change is left for others to sign."""

    def __init__(self, *places: Path, passphrase: Passphrase = from_environment) -> None:
        self.places, self.passphrase = places, passphrase

    @classmethod
    def of(cls, fleet: Path, passphrase: Passphrase = from_environment) -> Self:
        """Those that are in the fleet directory."""
        return cls(fleet / OFFLINE_KEYS, fleet / DELEGATED, passphrase=passphrase)

    def files(self) -> dict[str, Path]:
        """By key id. A copy with no passphrase is preferred."""
        paths = sorted(self.private_files(), key=is_protected, reverse=True)
        return {public_key(path).keyid: path for path in paths}

    def unlock(self, wanted: Collection[str]) -> Unlocked:
        """It may prompt, so call it outside a transaction."""
        files = self.files()
        return {key: private_key(files[key], self.passphrase) for key in files if key in wanted}

    def private_files(self) -> Iterator[Path]:
        for place in self.places:
            for path in sorted(place.iterdir()) if place.is_dir() else (place,):
                with suppress(InputError):  # a folder may hold much else
                    if path.is_file() and _blob(path).startswith(b"openssh") and public_key(path):
                        yield path


def generate(path: Path, passphrase: str | None) -> Ed25519PrivateKey:
    """Its public half goes beside it, as FILE.pub."""
    public, key = path.with_name(f"{path.name}.pub"), Ed25519PrivateKey.generate()
    refuse_existing(path)
    refuse_existing(public)
    write(path, key, passphrase)
    line = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
    write_atomically(public, line + b"\n")
    return key


def write(path: Path, key: Ed25519PrivateKey, passphrase: str | None) -> None:
    cipher = (
        serialization.BestAvailableEncryption(os.fsencode(passphrase))
        if passphrase
        else serialization.NoEncryption()
    )
    data = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, cipher)
    write_atomically(path, data, private=True)


def protect(path: Path, old: Passphrase, new: str | None) -> None:
    """Change a key's passphrase."""
    write(path, private_key(path, old), new)


def public_half(key: Ed25519PrivateKey) -> Key:
    return SSlibKey.from_crypto(key.public_key())


def public_key(path: Path) -> Key:
    """From either half. It lies in the clear even in a file that has a passphrase."""
    if not (match := _PUBLIC.search(_blob(path))):
        raise InputError(f"{path}: not an Ed25519 key; make one with `covey release keygen`")
    return SSlibKey.from_crypto(Ed25519PublicKey.from_public_bytes(match[1]))


def has_correct_id(key: Key) -> bool:
    """TUF takes a key's id on trust, and a signer is shown nothing else."""
    public = Ed25519PublicKey.from_public_bytes(bytes.fromhex(key.keyval.get("public", "")))
    return SSlibKey.from_crypto(public) == key


def is_protected(path: Path) -> bool:
    return not _blob(path).startswith(_OPEN)


def private_key(path: Path, passphrase: Passphrase) -> Ed25519PrivateKey:
    public, given = public_key(path), None
    if not _blob(path).startswith(b"openssh"):
        raise InputError(f"{path}: a public key; name its private half")
    if is_protected(path) and not (given := passphrase(path)):
        raise InputError(f"{path}: it has a passphrase; give --passphrase-file, or set {VARIABLE}")
    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_ssh_private_key(_head(path), os.fsencode(given) if given else None)
        if isinstance(key, Ed25519PrivateKey) and public_half(key) == public:
            return key
    raise InputError(f"{path}: {'wrong passphrase' if given else 'damaged; use a copy of the key'}")


def _blob(path: Path) -> bytes:
    with suppress(binascii.Error):
        if match := _BODY.search(_head(path)):
            return base64.b64decode(match[1] or match[2])
    return b""


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES)

"""A Merkle tree's head (RFC 6962), signed as a C2SP checkpoint."""

import base64
import binascii
import hashlib
from dataclasses import dataclass
from functools import reduce
from typing import Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from covey.core.errors import RefusedError

_DASH = "\N{EM DASH}"


@dataclass(frozen=True)
class Tree:
    """The roots of a tree's full subtrees, largest first: all that it takes to append."""

    size: int = 0
    peaks: tuple[bytes, ...] = ()

    def appended(self, leaf: bytes) -> "Tree":
        peaks, node, size = list(self.peaks), _hash(b"\0", leaf), self.size
        while size & 1:
            node, size = _hash(b"\1", peaks.pop(), node), size >> 1
        return Tree(self.size + 1, (*peaks, node))

    @property
    def root(self) -> bytes:
        if not self.peaks:
            return _hash()
        return reduce(lambda right, left: _hash(b"\1", left, right), reversed(self.peaks))


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes

    def signed(self, key: Ed25519PrivateKey) -> str:
        text = f"{self.origin}\n{self.size}\n{base64.b64encode(self.root).decode()}\n"
        key_id = _key_id(self.origin, key.public_key().public_bytes_raw())
        signature = base64.b64encode(key_id + key.sign(text.encode())).decode()
        return f"{text}\n{_DASH} {self.origin} {signature}\n"

    @classmethod
    def verified(cls, note: str, public_key: bytes) -> Self:
        """Signatures by other keys, such as a witness's, are ignored."""
        text, _, signatures = note.partition("\n\n")
        try:
            origin, size, root = text.split("\n")
            for line in signatures.splitlines():
                blob = base64.b64decode(line.rpartition(" ")[2], validate=True)
                if line.startswith(f"{_DASH} {origin} ") and blob[:4] == _key_id(
                    origin, public_key
                ):
                    key = Ed25519PublicKey.from_public_bytes(public_key)
                    key.verify(blob[4:], f"{text}\n".encode())
                    return cls(origin, int(size), base64.b64decode(root, validate=True))
        except (InvalidSignature, binascii.Error, ValueError):
            pass
        raise RefusedError("the checkpoint is not signed by the ledger's key")


def _key_id(name: str, public_key: bytes) -> bytes:
    return _hash(name.encode(), b"\n\1", public_key)[:4]


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()

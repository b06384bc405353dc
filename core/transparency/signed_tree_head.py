"""A Merkle tree's head (RFC 6962), signed as a C2SP checkpoint."""

import base64
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from covey.core.errors import RefusedError
from covey.core.values import Bytes32, Value

_DASH = "\N{EM DASH}"


@dataclass(frozen=True)
class Checkpoint:
    origin: str
    size: int
    root: bytes

    @property
    def text(self) -> bytes:
        """What is signed."""
        return f"{self.origin}\n{self.size}\n{base64.b64encode(self.root).decode()}\n".encode()

    def note(self, public_key: bytes, signature: bytes) -> str:
        blob = base64.b64encode(_key_id(self.origin, public_key) + signature).decode()
        return f"{self.text.decode()}\n{_DASH} {self.origin} {blob}\n"

    @classmethod
    def verified(cls, note: str, public_key: bytes) -> Self:
        """Signatures by other keys, such as a witness's, are ignored."""
        text, _, signatures = note.partition("\n\n")
        with suppress(InvalidSignature, ValueError):
            origin, size, root = text.split("\n")
            key_id = _key_id(origin, public_key)
            for line in signatures.splitlines():
                blob = base64.b64decode(line.rpartition(" ")[2], validate=True)
                if line.startswith(f"{_DASH} {origin} ") and blob[:4] == key_id:
                    key = Ed25519PublicKey.from_public_bytes(public_key)
                    key.verify(blob[4:], f"{text}\n".encode())
                    return cls(origin, int(size), base64.b64decode(root, validate=True))
        raise RefusedError("the checkpoint is not signed by the ledger's key")


class Growth(Value):
    """The newest checkpoint, with the proof that its tree begins with an older one."""

    format: Literal[1] = 1
    checkpoint: str
    proof: tuple[Bytes32, ...]


def growth_path(size: int) -> str:
    """Where a robot that holds a checkpoint of that size downloads its `Growth`."""
    return f"ledger/{size}"


def _key_id(name: str, public_key: bytes) -> bytes:
    return hashlib.sha256(name.encode() + b"\n\1" + public_key).digest()[:4]

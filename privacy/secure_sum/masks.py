"""Masks and box keys, derived alike by robots and by the server that removes them."""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from covey.core.errors import RefusedError
from covey.core.protocol.identity import verify
from covey.core.values import Array
from covey.privacy.randomness import Keystream
from covey.privacy.secure_sum.messages import KEY_BYTES, MemberKeys

KEYS_SUBJECT = "secure-sum keys"
_BLOCK_WORDS = 2**14  # a block of a mask stays in the processor's cache


def check_keys(keys: MemberKeys, fleet_key: bytes, binding: bytes, sums: int) -> None:
    """Keys count only if an enrolled robot signed them for this very session."""
    identity = keys.certificate.verified(fleet_key)
    verify(identity.signing_key, keys.signature, KEYS_SUBJECT, binding + keys.keys)
    if len(keys.keys) != (sums + 1) * KEY_BYTES:
        raise RefusedError(f"{identity.robot} sent the wrong number of keys")


def agree(private: X25519PrivateKey, public: bytes) -> bytes:
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        raise RefusedError("a robot's public key is degenerate") from None


def derive(secret: bytes, context: bytes) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, None, b"covey/1 " + context).derive(secret)


def apply_mask(words: Array, secret: bytes, context: bytes, *, add: bool) -> None:
    """Add or subtract a mask in place, modulo 2^32."""
    stream = Keystream(derive(secret, b"mask " + context))
    operation = np.add if add else np.subtract
    for start in range(0, len(words), _BLOCK_WORDS):
        block = words[start : start + _BLOCK_WORDS]
        operation(block, stream.words(len(block)), out=block)

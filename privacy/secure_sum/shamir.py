"""Shamir's secret sharing over the prime field 2^31 - 1, sixteen bits of a secret at a time."""

from functools import lru_cache

import numpy as np

from covey.core.errors import RefusedError
from covey.core.values import Array
from covey.privacy.randomness import Keystream

_PRIME = 2**31 - 1


def split(secret: bytes, holders: int, threshold: int) -> Array:
    """Shares [holders, len(secret) / 2] as uint32. Any `threshold` of them give the secret."""
    limbs = np.frombuffer(secret, dtype="<u2").astype(np.int64)
    points = np.arange(1, holders + 1)[:, None]
    shares = np.zeros((holders, len(limbs)), dtype=np.int64)
    for coefficient in (*Keystream().below(_PRIME, (threshold - 1, len(limbs))), limbs):
        shares = (shares * points + coefficient) % _PRIME
    return shares.astype("<u4")


def combine(holders: tuple[int, ...], shares: Array) -> bytes:
    """The secret from the shares [holders, limbs] of these holders, who count from 0."""
    terms = shares.astype(np.int64) % _PRIME * _weights_at_zero(holders)[:, None] % _PRIME
    limbs = terms.sum(axis=0) % _PRIME
    if (limbs >= 2**16).any():
        raise RefusedError("the shares do not belong to one secret")
    return bytes(limbs.astype("<u2").tobytes())


@lru_cache(maxsize=1024)
def _weights_at_zero(holders: tuple[int, ...]) -> Array:
    """Lagrange's basis polynomials at zero."""
    points = np.array(holders, dtype=np.int64) + 1
    numerators, denominators = np.ones((2, len(points)), dtype=np.int64)
    for other in points:
        numerators = numerators * np.where(points == other, 1, other) % _PRIME
        denominators = denominators * np.where(points == other, 1, other - points) % _PRIME
    inverses = np.array([pow(number, -1, _PRIME) for number in denominators.tolist()])
    return np.asarray(numerators * inverses % _PRIME)

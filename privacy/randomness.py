"""Noise and masks, from AES-256 in counter mode."""

import math
import os

import numpy as np
import scipy  # which loads its parts on first use
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from covey.core.values import Array


class Keystream:
    """Keyed by the operating system, unless the key is an agreed secret or the lab's seed."""

    def __init__(self, key: bytes | None = None) -> None:
        aes = algorithms.AES256(os.urandom(32) if key is None else key)
        self._cipher = Cipher(aes, modes.CTR(bytes(16))).encryptor()

    def words(self, count: int) -> Array:
        """Uniform 32-bit integers."""
        return np.frombuffer(self._cipher.update(bytes(4 * count)), dtype="<u4")

    def below(self, bound: int, shape: tuple[int, ...]) -> Array:
        """Integers below a bound of at most 2^31, uniform to within 2^-33."""
        wide = self.words(2 * math.prod(shape)).view("<u8")
        return np.asarray(wide % np.uint64(bound), dtype=np.int64).reshape(shape)

    def normal(self, count: int) -> Array:
        """Standard normal values. Both tails are drawn from near 0, where floats are dense."""
        wide = self.words(2 * count).view("<u8")
        tail = ((wide >> np.uint64(1)).view(np.int64) + 0.5) * 2.0**-64
        return np.asarray(scipy.special.ndtri(tail) * (1.0 - 2.0 * (wide & np.uint64(1))))

"""Low-rank adapters: a weight becomes `weight + trained @ projection`, from `trained` = 0.

The projection is random, public and frozen, as in FFA-LoRA (Sun et al. 2024). The weight is then
linear in what trains. So the mean of the robots' adapters is the mean of their weights, and noise
is never multiplied by noise.
"""

import hashlib
from dataclasses import dataclass
from math import prod

import numpy as np

from covey.core.values import Array


@dataclass(frozen=True)
class Adapter:
    """The adapter of one weight, seen as a matrix [outputs, inputs]."""

    name: str
    weight_shape: tuple[int, ...]
    inputs: int
    inputs_first: bool  # the weight is stored as [inputs, outputs]
    rank: int

    @property
    def shape(self) -> tuple[int, int]:
        """Of the factor that trains."""
        return prod(self.weight_shape) // self.inputs, min(self.rank, self.inputs)

    def projection(self, policy_sha256: str) -> Array:
        """The frozen factor [rank, inputs], with rows of length one.

        It comes from a hash, so every machine and every version of NumPy makes the same one.
        """
        if self.rank >= self.inputs:
            return np.eye(self.inputs, dtype=np.float32)
        size = self.rank * self.inputs
        stream = hashlib.shake_256(f"{policy_sha256} {self.name}".encode()).digest(size)
        signs = (np.frombuffer(stream, np.uint8) & 1).astype(np.float32) * 2 - 1
        return signs.reshape(self.rank, self.inputs) * np.float32(self.inputs**-0.5)

    def merged(self, weight: Array, trained: Array, projection: Array) -> Array:
        change = projection.T @ trained.T if self.inputs_first else trained @ projection
        return np.asarray(weight + change.reshape(self.weight_shape))

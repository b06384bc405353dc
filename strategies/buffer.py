"""Buffered asynchronous aggregation (Nguyen et al. 2022), with a cohort's sum for a client's."""

import math
from dataclasses import dataclass, field

import numpy as np

from covey.core.values import Array


@dataclass
class Buffer:
    size: int
    updates: list[Array] = field(default_factory=list)
    variance: float = 0.0

    def __len__(self) -> int:
        return len(self.updates)

    def add(self, update: Array, noise: float, staleness: int) -> None:
        """`staleness` counts the server's steps since the cohort was sent its weights."""
        weight = 1 / math.sqrt(1 + staleness) / self.size
        self.updates.append(weight * update)
        self.variance += (weight * noise) ** 2

    def drain(self) -> tuple[Array, float]:
        """The weighted mean, and the standard deviation of its noise."""
        drained = np.sum(self.updates, axis=0), math.sqrt(self.variance)
        self.updates, self.variance = [], 0.0
        return drained

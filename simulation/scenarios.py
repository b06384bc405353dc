"""Scenarios: ranges of physical conditions to draw episodes from."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from covey.core.values import Value

Conditions: TypeAlias = Mapping[str, float]
"""Parameters that differ from the robot's nominal ones. The robot gives the names a meaning."""


class Scenario(Value):
    name: str
    ranges: dict[str, tuple[float, float]]

    def draw(self, rng: np.random.Generator) -> Conditions:
        return {name: float(rng.uniform(*bounds)) for name, bounds in self.ranges.items()}

    def spread(self, count: int, rng: np.random.Generator) -> list[Conditions]:
        """A Latin hypercube: cut each range into `count` parts, and one draw falls in each."""
        columns = {
            name: low + (high - low) * (rng.permutation(count) + rng.random(count)) / count
            for name, (low, high) in self.ranges.items()
        }
        return [{name: float(column[i]) for name, column in columns.items()} for i in range(count)]

    def upper_bounds(self) -> Conditions:
        return {name: high for name, (_, high) in self.ranges.items()}

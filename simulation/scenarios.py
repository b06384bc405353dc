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

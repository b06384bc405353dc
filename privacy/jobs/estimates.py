"""Estimates with 95% intervals, from noised sums."""

import math
from typing import Self

import scipy

from covey.core.values import Value

CONFIDENCE = 0.95
Z = 1.959964  # standard deviations on each side of a normal estimate
COUNT_SIGNIFICANCE = 4.0  # a count that is fewer deviations above zero is no use as a divisor


class Estimate(Value):
    value: float
    low: float
    high: float

    @classmethod
    def around(
        cls, value: float, half: float, least: float = -math.inf, most: float = math.inf
    ) -> Self:
        """An interval of this half-width, cut to the values that are possible."""
        value, low, high = (
            min(max(end, least), most) for end in (value, value - half, value + half)
        )
        return cls(value=value, low=low, high=high)

    def __format__(self, style: str) -> str:
        style = style or ".3g"
        return f"{self.value:{style}} ({self.low:{style}} to {self.high:{style}})"

    def __str__(self) -> str:
        return format(self)


def half_width(noise_variance: float, sampling_variance: float, episodes: float) -> float:
    """Student's quantile serves for the sampling, since its variance was estimated."""
    student = scipy.special.stdtrit(max(episodes - 1, 1), (1 + CONFIDENCE) / 2)
    return math.sqrt(Z**2 * noise_variance + student**2 * sampling_variance)


def share(value: float, noise: float, episodes: float) -> Estimate:
    """Wilson's interval for a share of episodes, with privacy noise of this deviation added."""
    value, weight = min(max(value, 0.0), 1.0), Z**2 / episodes
    centre = (value + weight / 2) / (1 + weight)
    spread = weight * value * (1 - value) + weight**2 / 4 + (1 + weight) * (Z * noise) ** 2
    wide = Estimate.around(centre, math.sqrt(spread) / (1 + weight), 0, 1)
    return Estimate(value=value, low=min(wide.low, value), high=max(wide.high, value))

"""A private count, mean or histogram of a declared quantity, over the robots' stored episodes.

The error bars are for the privacy noise. They describe the episodes that took part.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from covey.core.episode import ACTION, OPERATOR, Episode
from covey.core.values import Array, Value
from covey.privacy.jobs.base import Job, Query, Sum
from covey.privacy.jobs.estimates import COUNT_SIGNIFICANCE, Estimate, Z


@dataclass(frozen=True)
class Quantity:
    """A number that each episode has. None leaves the episode out."""

    measure: Callable[[Episode, float], float | None]  # given the control rate
    natural_range: tuple[float, float] | None = None
    is_binary: bool = False  # it is 0 or 1


def _takeover_steps(episode: Episode) -> Array:
    """The steps of a takeover. In a demonstration there is no policy to take over from."""
    if episode.kind != "takeover":
        return np.zeros(len(episode.channels[ACTION]), dtype=bool)
    return np.asarray(episode.channels[OPERATOR][:, 0] > 0)


def _takeovers(episode: Episode) -> float:
    steps = _takeover_steps(episode)
    return float((np.diff(steps, prepend=False) & steps).sum())


QUANTITIES = {
    "duration_s": Quantity(lambda episode, rate: len(episode.channels[ACTION]) / rate),
    "energy_j": Quantity(lambda episode, _: episode.header.energy_j),
    "success": Quantity(lambda episode, _: episode.header.succeeded, (0, 1), is_binary=True),
    "takeovers": Quantity(lambda episode, _: _takeovers(episode)),
    "operator_share": Quantity(lambda episode, _: float(_takeover_steps(episode).mean()), (0, 1)),
}
_VALUE, _COUNT = math.sqrt(0.6), math.sqrt(0.4)  # the weights within a mean's vector


class Bin(Value):
    low: float | None  # none for the bin of all that lies below the range
    high: float | None
    count: Estimate


class StatisticResult(Value):
    count: Estimate  # of the episodes that have the quantity
    mean: Estimate | None = None
    outside: Estimate | None = None  # the share beyond the range, which a mean counts at its ends
    bins: tuple[Bin, ...] = ()
    problem: str | None = None


class Statistic(Job):
    """`covey ask`. A mean or a histogram needs a range, unless the quantity is a share."""

    statistic: Literal["count", "mean", "histogram"]
    quantity: str | None = None
    range: tuple[float, float] | None = None
    bins: int = Field(default=10, ge=1, le=1000)
    control_hz: PositiveFloat

    @model_validator(mode="after")
    def _is_declared(self) -> Self:
        known = ", ".join(QUANTITIES)
        if self.quantity is None and self.statistic != "count":
            raise ValueError(f"a {self.statistic} needs a quantity: one of {known}")
        if self.quantity is not None and self.statistic == "count":
            raise ValueError(
                "a count is of episodes, and takes no quantity; choose them by kind or outcome, "
                "or ask for a mean"
            )
        if self.quantity is not None and self.quantity not in QUANTITIES:
            raise ValueError(f"{self.quantity!r} is not a declared quantity; they are: {known}")
        if self.range and not 0 < self.range[1] - self.range[0] < math.inf:
            raise ValueError("the range must go from a lower to a higher number")
        if self.statistic != "count" and self._range is None:
            raise ValueError(f"give the range that {self.quantity} lies in, from low to high")
        return self

    def size(self, query: Query) -> int:
        return {"count": 1, "mean": 3, "histogram": len(self._edges) + 1}[self.statistic]

    def contribution(self, episode: Episode, query: Query) -> Array | None:
        value: float | None = 0.0
        if self.quantity:
            value = QUANTITIES[self.quantity].measure(episode, self.control_hz)
        if value is None or not math.isfinite(value):
            return None
        if self.statistic == "count":
            return np.ones(1)
        edges = self._edges
        low, high = edges[0], edges[-1]
        if self.statistic == "histogram":
            place = len(edges) - 1 if value == high else np.searchsorted(edges, value, "right")
            return np.asarray(np.arange(len(edges) + 1) == place, dtype=float)
        centred, inside = np.clip(2 * (value - low) / (high - low) - 1, -1, 1), low <= value <= high
        return np.array([_VALUE * centred, _COUNT * inside, _COUNT * (not inside)])

    def result(self, sums: Sequence[Sum]) -> StatisticResult:
        total, noise = sums[0].total, sums[0].noise
        if self.statistic == "mean":
            return self._mean(total, noise)
        count = Estimate.around(float(total.sum()), Z * noise * math.sqrt(len(total)), 0)
        if self.statistic == "count":
            return StatisticResult(count=count)
        bins = [
            Bin(low=low, high=high, count=Estimate.around(bin_count, Z * noise, 0))
            for (low, high), bin_count in zip(
                pairwise([None, *self._edges.tolist(), None]), total.tolist(), strict=True
            )
        ]
        return StatisticResult(count=count, bins=tuple(bins))

    @property
    def _range(self) -> tuple[float, float] | None:
        return self.range or (QUANTITIES[self.quantity].natural_range if self.quantity else None)

    @property
    def _edges(self) -> Array:
        two_values = self.quantity and QUANTITIES[self.quantity].is_binary
        low, high = self._range or (0, 1)
        return np.linspace(low, high, 3 if two_values else self.bins + 1)

    def _mean(self, total: Array, noise: float) -> StatisticResult:
        count, count_noise = float(total[1:].sum()) / _COUNT, math.sqrt(2) * noise / _COUNT
        counted = Estimate.around(count, Z * count_noise, 0)
        if count <= max(COUNT_SIGNIFICANCE * count_noise, 0.5):
            return StatisticResult(
                count=counted, problem="too few episodes took part to give a mean"
            )
        low, high = self._edges[[0, -1]].tolist()
        centred = float(total[0]) / _VALUE / count
        half = Z * math.hypot(noise / _VALUE, centred * count_noise) / count
        outside = Estimate.around(
            float(total[2]) / _COUNT / count, Z * noise / _COUNT / count, 0, 1
        )
        radius = (high - low) / 2
        mean = Estimate.around(low + radius * (1 + centred), radius * half, low, high)
        if total[2] > 3 * noise + 1e-6 and outside.value > 0.01:
            problem = (
                f"{outside.value:.0%} of the episodes lie outside the range, so their mean would "
                "be wrong; ask again with a wider range, or for a histogram"
            )
            return StatisticResult(count=counted, outside=outside, problem=problem)
        return StatisticResult(count=counted, mean=mean, outside=outside)

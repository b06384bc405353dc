"""Compare policies' errors in pairs, through one bounded vector for each episode.

The quantities are each policy's error, and the difference within each pair. Each is measured in its
own typical size, so a close pair is told apart even beside a policy that is far worse. The vector
holds those values, their squares, who won each pair, and whether the episode was capped.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from covey.core.values import Array, Value
from covey.privacy.jobs import estimates
from covey.privacy.jobs.estimates import COUNT_SIGNIFICANCE, Estimate
from covey.privacy.jobs.scales import Scales

HEADROOM = 2.5  # an episode is capped when its values are this many times their typical size
# The weights of the vector's parts. Their squares add up to 1.
_VALUES, _SQUARES, _WINS, _COUNT = np.sqrt([0.55, 0.1, 0.17, 0.18]).tolist()
_ERROR_WEIGHT = 0.5  # beside a difference's 1: decisions rest on the differences
_CAPPED_SIGNIFICANCE = 2.5
_MOST_CAPPED = 0.05  # with more episodes shown to be capped, the means are not reported


class PolicyError(Value):
    """One policy's mean squared action error."""

    name: str
    sha256: str | None  # none for holding position
    error: Estimate | None  # none if there were too few episodes, or too many were capped
    joints: dict[str, Estimate] | None = None


class PairedDifference(Value):
    """Two policies on the same episodes. A negative difference favours the first."""

    first: str
    second: str
    difference: Estimate | None
    wins: Estimate | None  # the share of episodes with a lower error for the first; a tie is half

    def swapped(self) -> "PairedDifference":
        difference, wins = self.difference, self.wins
        if difference:
            difference = Estimate(
                value=-difference.value, low=-difference.high, high=-difference.low
            )
        if wins:
            wins = Estimate(value=1 - wins.value, low=1 - wins.high, high=1 - wins.low)
        return PairedDifference(
            first=self.second, second=self.first, difference=difference, wins=wins
        )


class ErrorComparison(Value):
    """What an evaluation found. Intervals are at 95%, for noise and the choice of episodes."""

    policies: tuple[PolicyError, ...]
    pairs: tuple[PairedDifference, ...] = ()
    episodes: Estimate | None = None
    capped: Estimate | None = None  # the share of episodes whose errors were cut down to the cap
    problem: str | None = None  # why errors are missing

    def of(self, sha256: str | None) -> PolicyError | None:
        """A policy by its hash. None gives holding position."""
        return next((policy for policy in self.policies if policy.sha256 == sha256), None)

    def between(self, first: PolicyError, second: PolicyError) -> PairedDifference | None:
        both_ways = (*self.pairs, *(pair.swapped() for pair in self.pairs))
        names = first.name, second.name
        return next((pair for pair in both_ways if (pair.first, pair.second) == names), None)


def fewest_episodes(noise: float, repeats: int) -> int:
    """Below this, so many sums with this noise in each tell nothing."""
    return max(math.ceil(COUNT_SIGNIFICANCE * math.sqrt(2 / repeats) * noise / _COUNT), 2)


@dataclass(frozen=True)
class SumEstimates:
    """The estimates in a sum, without the policies' names."""

    episodes: Estimate
    capped: Estimate
    means: list[Estimate]  # of the errors, and then of the pairs' differences
    wins: list[Estimate]
    too_many_capped: bool


@dataclass(frozen=True)
class Encoding:
    """How the errors of this many policies become a vector, and how a sum of those is read."""

    policies: int

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        return list(combinations(range(self.policies), 2))

    @cached_property
    def design(self) -> Array:
        """[quantities, policies]: it turns errors into the errors and their differences."""
        units = np.eye(self.policies)
        return np.vstack([units, *(units[first] - units[second] for first, second in self.pairs)])

    @property
    def size(self) -> int:
        return 2 * len(self.design) + len(self.pairs) + 2

    def row(self, errors: Array, scales: Scales) -> Array:
        quantities = self.design @ errors
        values = (quantities - self._offsets(scales)) / self._caps(scales)
        length = float(np.linalg.norm(values))
        values /= max(length, 1.0)
        wins = -np.sign(quantities[self.policies :]) / math.sqrt(len(self.pairs) or 1)
        counts = np.array([length <= 1, length > 1], dtype=float)
        parts = [_VALUES * values, _SQUARES * values**2, _WINS * wins, _COUNT * counts]
        return np.concatenate(parts)

    def shown_capped(self, total: Array, noise: float) -> float:
        """The share of the episodes that must have been capped, for all the noise."""
        beyond_noise = total[-1] - _CAPPED_SIGNIFICANCE * noise - 1e-6
        return float(max(beyond_noise, 0) / max(total[-2:].sum(), total[-1], _COUNT))

    def read(
        self, total: Array, noise: float, scales: Scales, repeats: int = 1
    ) -> SumEstimates | None:
        """`total` adds up `repeats` sums of the same episodes. None if noise drowns their count."""
        count, count_noise = float(total[-2:].sum()) / _COUNT, math.sqrt(2) * noise / _COUNT
        if count <= max(COUNT_SIGNIFICANCE * count_noise, 1.5 * repeats):
            return None
        episodes, deviation, caps = count / repeats, noise / count, self._caps(scales)
        values, squares, signs = np.split(total[:-2] / count, [len(caps), 2 * len(caps)])

        # Generalised least squares: each quantity also tells something about the others.
        basis, _ = np.linalg.qr(self.design / caps[:, None])
        offsets = self._offsets(scales)
        means = caps * (basis @ (basis.T @ (values / _VALUES + offsets / caps)))
        noise_variances = np.square(caps * deviation / _VALUES) * np.square(basis).sum(axis=1)
        noise_variances += np.square((means - offsets) * count_noise / count)

        # Where noise drowns the squares, the typical sizes stand in for the episodes' spread.
        guessed = 0.7 * np.square(np.maximum(scales.sizes, np.abs(means - offsets)))
        measured = np.square(caps) * squares / _SQUARES - np.square(caps * values / _VALUES)
        weight = 1 / (1 + np.square(np.square(caps) * deviation / _SQUARES / guessed))
        spreads = weight * np.maximum(measured, 0) + (1 - weight) * guessed
        sampling_variances = spreads / (episodes - 1)

        least = np.where(np.arange(len(caps)) < self.policies, 0.0, -math.inf)
        win_unit = math.sqrt(len(self.pairs)) / _WINS / 2
        capped = float(total[-1]) / _COUNT / count
        return SumEstimates(
            episodes=Estimate.around(episodes, estimates.Z * count_noise / repeats, 0),
            capped=Estimate.around(capped, estimates.Z * deviation / _COUNT, 0, 1),
            means=[
                Estimate.around(mean, estimates.half_width(noised, sampled, episodes), floor)
                for mean, noised, sampled, floor in zip(
                    means.tolist(), noise_variances, sampling_variances, least, strict=True
                )
            ],
            wins=[
                estimates.share(
                    0.5 + win_unit * sign,
                    win_unit * math.hypot(deviation, sign * count_noise / count),
                    episodes,
                )
                for sign in signs.tolist()
            ],
            too_many_capped=self.shown_capped(total, noise) > _MOST_CAPPED,
        )

    def expected(
        self, episodes: int, noise: float, scales: Scales, repeats: int
    ) -> SumEstimates | None:
        """The intervals that such a sum would give, if each quantity had its typical size."""
        caps = self._caps(scales)
        values = (self.design @ scales.centres - self._offsets(scales)) / caps
        squares = np.square(scales.sizes / caps)
        row = [*(_VALUES * values), *(_SQUARES * squares), *[0.0] * len(self.pairs), _COUNT, 0.0]
        total = repeats * episodes * np.array(row)
        return self.read(total, noise * math.sqrt(repeats), scales, repeats)

    def _offsets(self, scales: Scales) -> Array:
        return np.concatenate([scales.centres, np.zeros(len(self.pairs))])

    def _caps(self, scales: Scales) -> Array:
        """The value at which each quantity alone would fill the vector."""
        weights = np.where(np.arange(len(scales.sizes)) < self.policies, _ERROR_WEIGHT, 1.0)
        return np.asarray(HEADROOM * np.linalg.norm(weights) * (scales.sizes / weights))

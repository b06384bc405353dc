"""How a training round's update and its statistics share one release.

The vector is [update, unclipped, rows, score, scored, capped]. The parts are weighted so that
together they move it no further than the update alone could, so one noise multiplier and one charge
cover them all.
"""

import math
from dataclasses import dataclass

import numpy as np

from covey.core.values import Array
from covey.privacy.dp.plan import Plan

STATISTICS = 5
# Shares of the squared length. The score's applies where one unit both trains and scores.
_UNCLIPPED_SHARE, _ROWS_SHARE, _SCORE_SHARE = 0.1, 0.05, 0.2
_SIGNIFICANCE = 3.0  # standard deviations above zero, for the count of scored episodes


@dataclass(frozen=True)
class HeldOutScore:
    """The mean held-out loss, as a share of its cap."""

    mean: float
    noise: float
    capped: float  # the share of the episodes whose loss was above the cap
    capped_noise: float


@dataclass(frozen=True)
class DecodedSum:
    """What the server learns from a sum."""

    update: Array  # the robots' mean, in the weights' or the preconditioner's coordinates
    noise: float  # the standard deviation of the noise in each value of the update
    excess_unclipped: float  # the share of rows that needed no clipping, less the quantile
    filled: float  # the share of the planned rows that had examples, with noise; 1 if not counted
    filled_noise: float
    score: HeldOutScore | None  # None where the noise drowns it


@dataclass(frozen=True)
class UpdateLayout:
    plan: Plan

    @property
    def _unclipped_weight(self) -> float:
        return (
            self.plan.row_length * math.sqrt(_UNCLIPPED_SHARE) if self.plan.clip_quantile else 0.0
        )

    @property
    def _rows_weight(self) -> float:
        return self.plan.row_length * math.sqrt(_ROWS_SHARE) if self.plan.counts_rows else 0.0

    @property
    def _score_weight(self) -> float:
        """For each of a held-out episode's three values."""
        plan = self.plan
        if plan.clip == "episode" or not plan.held_out:
            return math.sqrt(1 / 3)
        return plan.row_length * math.sqrt(_SCORE_SHARE / 3) / plan.held_out

    @property
    def update_weight(self) -> float:
        plan = self.plan
        share = _SCORE_SHARE if plan.clip == "update" and plan.held_out else 0.0
        counts = self._unclipped_weight**2 + self._rows_weight**2
        return math.sqrt(plan.row_length**2 * (1 - share) - counts)

    @property
    def fewest_scored(self) -> int:
        """The held-out episodes in a cohort below which noise drowns a round's score."""
        noise = self.plan.sum_noise(self.plan.cohort)
        return math.ceil(_SIGNIFICANCE * noise / self._score_weight)

    def update_unit(self, clip_norm: float) -> float:
        """The change in the weights that a 1 in a robot's vector stands for."""
        plan = self.plan
        step = plan.local.learning_rate / plan.episodes if plan.clip == "episode" else 1.0
        return clip_norm * step / self.update_weight

    def statistics(self, lengths: Array, scores: Array) -> Array:
        """From rows' lengths over the clipping norm, and held-out losses over their cap."""
        lengths, scores, unclipped = lengths[lengths > 0], np.nan_to_num(scores, nan=np.inf), 0.0
        if quantile := self.plan.clip_quantile:
            unclipped = ((lengths <= 1) - quantile).sum() / max(quantile, 1 - quantile)
        counts = [self._unclipped_weight * unclipped, self._rows_weight * len(lengths)]
        scored = np.array([scores.clip(0, 1).sum(), len(scores), (scores > 1).sum()])
        return np.concatenate([counts, self._score_weight * scored])

    def read(self, total: Array, robots: int, clip_norm: float) -> DecodedSum:
        plan, noise = self.plan, self.plan.sum_noise(robots)
        unclipped, rows, losses, scored, capped = map(float, total[-STATISTICS:])
        excess, filled, filled_noise, score = 0.0, 1.0, 0.0, None
        if plan.clip_quantile:
            vote = self._unclipped_weight / max(plan.clip_quantile, 1 - plan.clip_quantile)
            excess = min(max(unclipped / vote / (robots * plan.rows), -1.0), 1.0)
        if plan.counts_rows:
            full = self._rows_weight * robots * plan.rows
            filled, filled_noise = rows / full, noise / full
        if plan.held_out and scored > _SIGNIFICANCE * noise:
            score = HeldOutScore(
                mean=losses / scored,
                noise=noise * math.hypot(1, losses / scored) / scored,
                capped=min(max(capped / scored, 0.0), 1.0),
                capped_noise=noise / scored,
            )
        unit = self.update_unit(clip_norm) / robots
        return DecodedSum(
            update=(total[:-STATISTICS] * unit).astype(np.float32, copy=False),
            noise=noise * unit * math.sqrt(plan.releases_a_round),
            excess_unclipped=excess,
            filled=filled,
            filled_noise=filled_noise,
            score=score,
        )

"""How an update, a clipping count and a score share one release.

The vector is [update, count, score, scored]. The parts are weighted so that together they move it
no further than the update alone could, so one noise multiplier and one charge cover them all.
"""

import math
from dataclasses import dataclass

import numpy as np

from covey.core.values import Array
from covey.privacy.plan import Plan

STATISTICS = 3
_COUNT_SHARE = 0.1  # of the squared length
_SCORE_SHARE = 0.2  # the same, where one unit both trains and scores


@dataclass(frozen=True)
class Reading:
    """What the server learns from a sum."""

    update: Array  # the robots' mean, in the weights' or the preconditioner's coordinates
    noise: float  # the standard deviation of the noise in each value of the update
    excess_unclipped: float  # the share of rows that needed no clipping, less the quantile
    score: float | None  # mean held-out loss over its cap; None where the noise drowns it
    score_noise: float | None


@dataclass(frozen=True)
class Layout:
    plan: Plan

    @property
    def _count_weight(self) -> float:
        return self.plan.row_length * math.sqrt(_COUNT_SHARE) if self.plan.clip_quantile else 0.0

    @property
    def _score_weight(self) -> float:
        """For each of a held-out episode's two values."""
        plan = self.plan
        if plan.clip == "episode" or not plan.held_out:
            return math.sqrt(0.5)
        return plan.row_length * math.sqrt(_SCORE_SHARE / 2) / plan.held_out

    @property
    def update_weight(self) -> float:
        plan = self.plan
        share = _SCORE_SHARE if plan.clip == "update" and plan.held_out else 0.0
        return math.sqrt(plan.row_length**2 * (1 - share) - self._count_weight**2)

    def update_unit(self, clip_norm: float) -> float:
        """The change in the weights that a 1 in a robot's vector stands for."""
        plan = self.plan
        step = plan.local.learning_rate / plan.episodes if plan.clip == "episode" else 1.0
        return clip_norm * step / self.update_weight

    def statistics(self, lengths: Array, scores: Array) -> Array:
        """From rows' lengths over the clipping norm, and held-out losses over their cap."""
        count = score = 0.0
        if quantile := self.plan.clip_quantile:
            count = ((lengths[lengths > 0] <= 1) - quantile).sum() / max(quantile, 1 - quantile)
        if len(scores):
            score = np.nan_to_num(scores, nan=1.0).clip(0, 1).sum()
        weight = self._score_weight
        return np.array([self._count_weight * count, weight * score, weight * len(scores)])

    def read(self, total: Array, robots: int, clip_norm: float) -> Reading:
        plan, noise = self.plan, self.plan.sum_noise(robots)
        count, score, scored = map(float, total[-STATISTICS:])
        excess = 0.0
        if plan.clip_quantile:
            vote = self._count_weight / max(plan.clip_quantile, 1 - plan.clip_quantile)
            excess = min(max(count / vote / (robots * plan.rows), -1.0), 1.0)
        unit, legible = self.update_unit(clip_norm) / robots, plan.held_out and scored > 3 * noise
        return Reading(
            update=(total[:-STATISTICS] * unit).astype(np.float32, copy=False),
            noise=noise * unit * math.sqrt(plan.releases_a_round),
            excess_unclipped=excess,
            score=score / scored if legible else None,
            score_noise=noise * math.hypot(1, score / scored) / scored if legible else None,
        )

"""The privacy plan: public values from which clipping, noise and accounting all follow.

Robot and server derive everything from the same plan, so they cannot disagree. In each release,
one unit can move the sum by a vector of length 1 at most.
"""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from covey.core.plugins import Choice
from covey.core.spend import Mode, Spend, Unit
from covey.core.values import Value
from covey.privacy.accounting import affordable_cost

# This share of delta is set aside for what the Gaussian formula leaves out: rounding, the
# sampler's cut tails, and the chance of a weak neighbour graph.
SPARE_DELTA = 1e-3
# Unless a robot's floor says otherwise. The cohort is that of a secure sum.
LARGEST_EPSILON, SMALLEST_COHORT = 8.0, 10
MAX_COHORT = 10_000
MAX_ROUNDS = 10_000
MAX_EPISODES = 10_000


class Guarantee(Value):
    epsilon: float = Field(ge=1e-3, le=1000)
    delta: float = Field(default=1e-5, ge=1e-12, le=0.01)
    mode: Mode = "distributed"
    unit: Unit = "episode"
    colluders: int = Field(default=2, ge=0, le=20)


class LocalWork(Value):
    """The robot's half of a strategy: steps of gradient descent on all its selected episodes."""

    steps: int = Field(default=1, ge=1, le=1000)
    learning_rate: PositiveFloat = 1.0
    proximal: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _does_not_overshoot(self) -> Self:
        if self.learning_rate * self.proximal > 1:
            raise ValueError("the local learning rate times the proximal weight must not exceed 1")
        return self


class Plan(Value):
    task: Choice
    guarantee: Guarantee | None
    cohort: int = Field(ge=1, le=MAX_COHORT)
    dropout_share: float = Field(default=1 / 3, ge=0, lt=0.5)
    episodes: int = Field(ge=1, le=MAX_EPISODES)  # that a robot trains on, at most
    held_out: int = Field(default=0, ge=0, le=MAX_EPISODES)  # that it scores on, at most
    examples: int = Field(default=64, ge=1, le=100_000)  # from one episode, at most
    rounds: int = Field(ge=1, le=MAX_ROUNDS)
    surveys: int = Field(default=0, ge=0, le=16)
    local: LocalWork = LocalWork()
    clip: Literal["episode", "update"] = "episode"
    clip_quantile: float | None = Field(default=None, gt=0, lt=1)

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        if self.guarantee is None or self.clip == "update":
            return self
        if self.guarantee.unit == "robot":
            raise ValueError(
                "clipping each episode does not bound what a whole robot adds; "
                'use clip = "update" with unit = "robot"'
            )
        if self.local.steps > 1 and self.guarantee.mode != "local":
            raise ValueError(
                f"in {self.guarantee.mode} mode a robot's weights after one local step lack the "
                "full noise, and would carry each episode into the next step's gradients; "
                'use clip = "update", one local step, or mode = "local"'
            )
        return self

    @property
    def mode(self) -> Mode | Literal["none"]:
        return self.guarantee.mode if self.guarantee else "none"

    @property
    def secure(self) -> bool:
        """Whether the server sees only sums."""
        return self.mode == "distributed"

    @property
    def survivors(self) -> int:
        """The fewest robots whose sum may be used."""
        return self.cohort - math.floor(self.cohort * self.dropout_share + 1e-9)

    @property
    def noise_sharers(self) -> int:
        """How many robots' noise is sure to be in a sum and unknown to the server."""
        if self.guarantee is None or not self.secure:
            return 1
        return max(1, self.survivors - self.guarantee.colluders)

    @property
    def sums(self) -> int:
        """Surveys, rounds, and one more to score the last round's result."""
        return self.surveys + self.rounds + (self.held_out > 0)

    @property
    def releases_a_round(self) -> int:
        return self.local.steps if self.clip == "episode" else 1

    @property
    def releases(self) -> int:
        return self.releases_from(0)

    def releases_from(self, first: int) -> int:
        """The most that the sums from this one on can make."""
        left = max(self.sums - first, 0)
        rounds = min(self.rounds, max(left - (self.held_out > 0), 0))
        return left + rounds * (self.releases_a_round - 1)

    @property
    def noise_multiplier(self) -> float:
        if self.guarantee is None:
            return 0.0
        delta = self.guarantee.delta * (1 - SPARE_DELTA)
        return math.sqrt(self.releases / affordable_cost(self.guarantee.epsilon, delta))

    @property
    def robot_noise(self) -> float:
        """The standard deviation of what one robot adds to each release."""
        if self.mode == "central":
            return 0.0
        return self.noise_multiplier / math.sqrt(self.noise_sharers)

    def sum_noise(self, robots: int) -> float:
        """The standard deviation of the noise in one release, summed over this many robots."""
        if self.mode == "central":
            return self.noise_multiplier
        return self.robot_noise * math.sqrt(robots)

    @property
    def row_length(self) -> float:
        """The length to which a row is clipped. One episode can turn a whole update around."""
        turned = self.guarantee and self.guarantee.unit == "episode" and self.clip == "update"
        return 0.5 if turned else 1.0

    @property
    def rows(self) -> int:
        """How many clipped rows one robot's update sums, at most."""
        return self.episodes if self.clip == "episode" else 1

    @property
    def robot_bound(self) -> float:
        """The longest that one robot's contribution to a release can be, before noise."""
        return self.episodes + self.held_out if self.clip == "episode" else self.row_length

    def training_share(self, episodes: int) -> int:
        """How many of a robot's episodes train. One that has too few keeps the proportions."""
        selected = min(episodes, self.episodes + self.held_out)
        return selected - selected * self.held_out // (self.episodes + self.held_out)

    def release_cost(self, unit: Unit) -> float:
        """What one release costs a unit of either kind, whichever the guarantee is for."""
        if self.guarantee is None:
            return math.inf
        if unit == "robot":
            moved = self.robot_bound
        else:
            moved = 1.0 if self.clip == "episode" else 2 * self.row_length
        return (moved / self.noise_multiplier) ** 2

    def spend(self) -> Spend | None:
        if self.guarantee is None:
            return None
        return Spend(
            **self.guarantee.model_dump(exclude={"colluders"}),
            noise_multiplier=self.noise_multiplier,
            releases=self.releases,
        )

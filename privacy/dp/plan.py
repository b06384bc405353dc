"""The privacy plan: public values from which clipping, noise and accounting all follow.

Robot and server derive everything from the same plan, so they cannot disagree. In each release,
one unit can move the sum by a vector of length 1 at most.
"""

import math
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from covey.core.data.filter import EVERY_EPISODE, EpisodeFilter
from covey.core.policy.spec import MAX_WINDOW, USUAL_WINDOW
from covey.core.policy.spend import Mode, Spend, Unit
from covey.core.protocol.consent import JOB_PURPOSES, Purpose
from covey.core.system.plugins import Choice
from covey.core.values import Value, optional
from covey.privacy.dp.accounting import affordable_cost, epsilon_for, rounded_up

# This share of delta is set aside for what the Gaussian formula leaves out: rounding, the
# sampler's cut tails, and the chance of a weak neighbour graph.
SPARE_DELTA = 1e-3
# Unless a robot's floor says otherwise. The cohort is that of a secure sum.
LARGEST_EPSILON, SMALLEST_COHORT = 8.0, 10
USUAL_DELTA = 1e-5
MAX_COHORT = 10_000
MAX_ROUNDS = 10_000
MAX_EPISODES = 10_000
# The noise on a whole run's mean gradient, over the clipping norm, past which little is learned.
_DROWNING_NOISE = 0.03


def epsilon_of(cost: float, delta: float = USUAL_DELTA) -> float:
    """The epsilon of the guarantee that has this cost. It is the inverse of `Guarantee.cost`."""
    return epsilon_for(max(cost, 0.0), delta * (1 - SPARE_DELTA))


class Guarantee(Value):
    epsilon: float = Field(ge=1e-3, le=1000)
    delta: float = Field(default=USUAL_DELTA, ge=1e-12, le=0.01)
    mode: Mode = "distributed"
    unit: Unit = "episode"
    colluders: int = Field(default=2, ge=0, le=20)

    @property
    def cost(self) -> float:
        """All that may be spent under it, as `privacy.dp.accounting` counts."""
        return affordable_cost(self.epsilon, self.delta * (1 - SPARE_DELTA))

    def divided(self, runs: int) -> Self:
        """The guarantee of each of so many runs, which together give this one."""
        if runs == 1:
            return self
        epsilon = epsilon_of(self.cost / runs, self.delta)
        return self.model_copy(update={"epsilon": max(math.floor(1000 * epsilon) / 1000, 1e-3)})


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
    """What a run asks of one cohort. Its sums come in this order: surveys, rounds, evaluations."""

    purpose: Purpose = Purpose.TRAIN  # the consent that it needs
    task: Choice | None = None  # of its rounds
    filter: EpisodeFilter = EVERY_EPISODE
    guarantee: Guarantee | None
    cohort: int = Field(ge=1, le=MAX_COHORT)
    dropout_share: float = Field(default=1 / 3, ge=0, lt=0.5)
    episodes: int = Field(ge=1, le=MAX_EPISODES)  # that a robot trains on, at most
    held_out: int = Field(default=0, ge=0, le=MAX_EPISODES)  # that it scores on, at most
    examples: int = Field(default=64, ge=1, le=100_000)  # from one episode, at most
    window: int = optional(USUAL_WINDOW, ge=1, le=MAX_WINDOW)  # steps, for a recurrent policy
    rounds: int = Field(ge=0, le=MAX_ROUNDS)  # of training
    surveys: int = Field(default=0, ge=0, le=MAX_ROUNDS)  # sums of a job, before any rounds
    evaluations: int = Field(default=0, ge=0, le=MAX_ROUNDS)  # sums of a job, after the rounds
    local: LocalWork = LocalWork()
    clip: Literal["episode", "update"] = "episode"
    clip_quantile: float | None = Field(default=None, gt=0, lt=1)
    counts_rows: bool = False  # each round also counts the episodes, or robots, that had examples

    @model_validator(mode="after")
    def _has_work_for_its_purpose(self) -> Self:
        if self.purpose not in JOB_PURPOSES:
            raise ValueError(f"a job's purpose is train or statistics, and not {self.purpose}")
        if self.rounds and (self.task is None or self.purpose != Purpose.TRAIN):
            raise ValueError("training needs a task, and the purpose train")
        if not self.sums:
            raise ValueError("a plan needs at least one sum")
        return self

    @model_validator(mode="after")
    def _clipping_covers_the_unit(self) -> Self:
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
    def unit(self) -> Unit | None:
        return self.guarantee.unit if self.guarantee else None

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
        return self.surveys + self.rounds + self.sums_after_rounds

    @property
    def sums_after_rounds(self) -> int:
        """One to score the last round's result, if episodes are held out, and the evaluations."""
        return self.evaluations + (1 if self.held_out else 0)

    @property
    def releases_a_round(self) -> int:
        return self.local.steps if self.clip == "episode" else 1

    @property
    def releases(self) -> int:
        return self.releases_from(0)

    def releases_from(self, first: int) -> int:
        """The most that the sums from this one on can make."""
        left = max(self.sums - first, 0)
        rounds = min(self.rounds, max(left - self.sums_after_rounds, 0))
        return left + rounds * (self.releases_a_round - 1)

    @property
    def noise_multiplier(self) -> float:
        if self.guarantee is None:
            return 0.0
        return math.sqrt(self.releases / self.guarantee.cost)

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
        return 0.5 if self.unit == "episode" and self.clip == "update" else 1.0

    @property
    def rows(self) -> int:
        """How many clipped rows one robot's update sums, at most."""
        return self.episodes if self.clip == "episode" else 1

    @property
    def robot_bound(self) -> float:
        """The longest that one robot's contribution to a release can be, before noise."""
        return self.episodes + self.held_out if self.clip == "episode" else self.row_length

    @property
    def episodes_for_a_gain(self) -> int:
        """The fewest episodes, or robots if whole updates are clipped, that outweigh the noise."""
        releases = max(self.rounds * self.releases_a_round, 1)
        noise = self.sum_noise(self.cohort) / math.sqrt(releases) / self.row_length
        return math.ceil(noise / _DROWNING_NOISE)

    def episode_weight(self, held_out: bool) -> float:
        """What a job's contribution is multiplied by, so that one unit moves a sum by 1 at most."""
        if self.clip == "episode":
            return 1.0
        return self.row_length / (self.held_out if held_out else self.episodes)

    def job_noise(self, robots: int, held_out: bool = False) -> float:
        """The deviation of the noise in a job's sum, in units of one episode's contribution."""
        return self.sum_noise(robots) / self.episode_weight(held_out)

    def training_share(self, episodes: int) -> int:
        """How many of a robot's episodes train. One that has too few keeps the proportions."""
        selected = min(episodes, self.episodes + self.held_out)
        return selected - selected * self.held_out // (self.episodes + self.held_out)

    def release_cost(self, unit: Unit) -> float:
        """What one release costs a unit of either kind, whichever the guarantee is for."""
        if self.guarantee is None:
            return math.inf
        if unit == "robot":
            sensitivity = self.robot_bound
        else:
            sensitivity = 1.0 if self.clip == "episode" else 2 * self.row_length
        return (sensitivity / self.noise_multiplier) ** 2

    def spend(self, sums: int | None = None) -> Spend | None:
        """What the first so many sums spend, or by default the whole plan."""
        if (guarantee := self.guarantee) is None:
            return None
        releases = self.releases - (0 if sums is None else self.releases_from(sums))
        epsilon = guarantee.epsilon
        if releases < self.releases:
            part = epsilon_of(guarantee.cost * releases / self.releases, guarantee.delta)
            epsilon = min(max(rounded_up(part), 1e-3), epsilon) if releases else 0.0
        return Spend(
            mode=guarantee.mode,
            unit=guarantee.unit,
            epsilon=epsilon,
            delta=guarantee.delta,
            noise_multiplier=self.noise_multiplier,
            releases=releases,
        )

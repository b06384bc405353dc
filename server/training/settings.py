"""What every federated run is told: which robots and episodes, and how much privacy."""

from typing import Any, Literal

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from covey.core.data.filter import EVERY_EPISODE, EpisodeFilter
from covey.core.errors import InputError
from covey.core.values import Value, describe
from covey.privacy.dp.noise import grid_steps
from covey.privacy.dp.plan import MAX_COHORT, MAX_EPISODES, MAX_ROUNDS, Guarantee, Plan
from covey.server.robots.selection import EVERYONE, Selection


class Cohorts(Value):
    size: int | None = Field(default=None, ge=1, le=MAX_COHORT)  # at least; or the whole fleet
    buffer: PositiveInt = 1  # cohorts' sums in one step
    dropout_share: float = Field(default=1 / 3, ge=0, lt=0.5)
    patience_s: PositiveFloat = 60.0  # for the others, once enough robots have answered
    deadline_s: float = Field(default=86_400.0, gt=0, le=7 * 86_400)


class RunSettings(Value):
    format: Literal[1] = 1
    retries: int = Field(default=0, ge=0, le=MAX_ROUNDS)  # of rounds that fail; each adds noise
    episodes: int = Field(default=48, ge=1, le=MAX_EPISODES)  # of one robot, at most
    privacy: Guarantee | Literal[False] = Guarantee(epsilon=8)
    cohorts: Cohorts = Cohorts()
    select: Selection = EVERYONE  # a simulation ignores it
    filter: EpisodeFilter = EVERY_EPISODE  # with no kinds, a real fleet takes the task's usual ones

    @field_validator("privacy", mode="wrap")
    @classmethod
    def _off_or_a_guarantee(cls, value: object, _: ValidatorFunctionWrapHandler) -> object:
        """Reports a fault in the table once, not once for each side of the union."""
        return value if value is False else Guarantee.model_validate(value)

    @property
    def guarantee(self) -> Guarantee | None:
        """What this one run gives."""
        return self.privacy or None

    def plan_with(self, cohort: int, **work: Any) -> Plan:
        """A plan for a cohort of this size. `work` has the plan's fields that a job decides."""
        guarantee = self.guarantee
        clip = "update" if guarantee and guarantee.unit == "robot" else "episode"
        fields = {
            "guarantee": guarantee,
            "cohort": cohort,
            "dropout_share": self.cohorts.dropout_share,
            "episodes": self.episodes,
            "filter": self.filter,
            "clip": clip,
            "rounds": 0,
        }
        try:
            plan = Plan.model_validate(fields | work)
        except ValidationError as error:
            raise InputError(describe(error)) from None
        if guarantee:
            grid_steps(plan)
        return plan

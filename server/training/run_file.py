"""The run file: all that an engineer chooses about a training run, simulated or real."""

from functools import cached_property
from typing import Any, Literal, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from covey.core import plugins
from covey.core.errors import InputError
from covey.core.plugins import Choice
from covey.core.task import Task
from covey.core.values import Value, describe
from covey.privacy.noise import grid_steps
from covey.privacy.plan import MAX_COHORT, MAX_EPISODES, MAX_ROUNDS, Guarantee, Plan
from covey.server.selection import EVERYONE, Selection
from covey.strategies.base import Strategy
from covey.strategies.loading import load_strategy


class Clipping(Value):
    per: Literal["episode", "update"] | None = None  # by default, the finest that is sound
    norm: float = Field(default=1.0, ge=1e-9, le=1e9)
    quantile: float | None = Field(default=None, gt=0, lt=1)  # for the norm to follow
    rate: float = Field(default=0.2, gt=0, le=5)  # at which it follows


class Cohorts(Value):
    size: int | None = Field(default=None, ge=1, le=MAX_COHORT)  # at least; or the whole fleet
    buffer: PositiveInt = 1  # cohorts' sums in one step
    dropout_share: float = Field(default=1 / 3, ge=0, lt=0.5)
    patience_s: PositiveFloat = 60.0  # for the others, once enough robots have answered
    deadline_s: float = Field(default=86_400.0, gt=0, le=7 * 86_400)


class RunFile(Value):
    format: Literal[1] = 1
    rounds: int = Field(default=20, ge=1, le=MAX_ROUNDS)
    retries: int = Field(default=0, ge=0, le=MAX_ROUNDS)  # of rounds that fail; each adds noise
    episodes: int = Field(default=48, ge=1, le=MAX_EPISODES)
    held_out: int = Field(default=0, ge=0, le=MAX_EPISODES)
    examples: int = Field(default=64, ge=1, le=100_000)
    score_cap: PositiveFloat = 2.0
    task: Choice = Choice(name="corrections")
    strategy: Choice = Choice(name="fedsgd")
    privacy: Guarantee | Literal[False] = Guarantee(epsilon=8)
    clipping: Clipping = Clipping()
    cohorts: Cohorts = Cohorts()
    select: Selection = EVERYONE  # a simulation ignores it
    simulation: Any = None  # a real fleet ignores it

    @field_validator("privacy", mode="wrap")
    @classmethod
    def _off_or_a_guarantee(cls, value: object, _: ValidatorFunctionWrapHandler) -> object:
        """Reports a fault in the table once, not once for each side of the union."""
        return value if value is False else Guarantee.model_validate(value)

    @model_validator(mode="after")
    def _is_sound(self) -> Self:
        try:
            _ = self.configured_task
            plan = self.plan(self.cohorts.size or 10)
            self.configured_strategy.check_run(self.strategy.name, plan, self.cohorts.buffer)
        except InputError as error:
            raise ValueError(str(error)) from None
        return self

    @cached_property
    def configured_task(self) -> Task:
        task: Task = plugins.configure("tasks", self.task)
        return task

    @cached_property
    def configured_strategy(self) -> Strategy:
        return load_strategy(self.strategy)

    def with_drift(self, drift: float | None) -> Self:
        """With a robot's own default for fedsgd, unless the run gives one."""
        if drift is None or self.strategy.name != "fedsgd":
            return self
        fields = {name: getattr(self, name) for name in self.model_fields_set}
        strategy = {"drift": drift} | self.strategy.model_dump()
        return self.model_validate(fields | {"strategy": strategy})

    def spelled_out(self) -> Self:
        """With every option of the task and the strategy, defaults included."""
        plug_ins = {"task": self.configured_task, "strategy": self.configured_strategy}
        choices = {
            key: Choice(
                name=getattr(self, key).name, **each.model_dump(mode="json", exclude_none=True)
            )
            for key, each in plug_ins.items()
        }
        return self.model_copy(update=choices)

    def plan(self, cohort: int, surveys: int = 0) -> Plan:
        guarantee = self.privacy or None
        try:
            local = self.configured_strategy.local
            noised_steps = local.steps == 1 or (guarantee and guarantee.mode == "local")
            finest = noised_steps and (guarantee is None or guarantee.unit == "episode")
            plan = Plan(
                task=self.task,
                guarantee=guarantee,
                cohort=cohort,
                dropout_share=self.cohorts.dropout_share,
                episodes=self.episodes,
                held_out=self.held_out,
                examples=self.examples,
                rounds=self.rounds + self.retries,
                surveys=surveys,
                local=local,
                clip=self.clipping.per or ("episode" if finest else "update"),
                clip_quantile=self.clipping.quantile,
            )
        except ValidationError as error:
            raise InputError(describe(error)) from None
        if guarantee:
            grid_steps(plan)
        return plan

"""The run file: all that an engineer chooses about a training run, simulated or real."""

from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from covey.core.errors import InputError
from covey.core.policy.spec import MAX_WINDOW, USUAL_WINDOW, Trainable
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.task import Task
from covey.core.values import Value, optional
from covey.privacy.dp.plan import MAX_EPISODES, MAX_ROUNDS, Guarantee, Plan
from covey.server.training.settings import RunSettings
from covey.strategies.base import Strategy
from covey.strategies.loading import load_strategy


class GradientClipping(Value):
    per: Literal["episode", "update"] | None = None  # by default, the finest that is private
    norm: float | None = Field(default=None, ge=1e-9, le=1e9)  # else from public episodes, or 1
    quantile: float | None = Field(default=None, gt=0, lt=1)  # for the norm to follow
    rate: float = Field(default=0.2, gt=0, le=5)  # at which it follows


class RunFile(RunSettings):
    rounds: int = Field(default=20, ge=1, le=MAX_ROUNDS)
    weeks: int = Field(default=1, ge=1, le=520)  # runs among which each episode's epsilon is split
    evaluations: int | None = Field(default=None, ge=0, le=100)  # sums that judge the result
    held_out: int = Field(default=0, ge=0, le=MAX_EPISODES)
    examples: int = Field(default=64, ge=1, le=100_000)
    window: int = optional(USUAL_WINDOW, ge=1, le=MAX_WINDOW)  # steps, for a recurrent policy
    trainable: Trainable = optional(Trainable())  # the weights of a user's graph
    score_cap: PositiveFloat | None = None  # at first; else from public episodes, or 2
    task: Choice = Choice(name="corrections")
    strategy: Choice = Choice(name="fedsgd")
    clipping: GradientClipping = GradientClipping()
    simulation: Any = None  # a real fleet ignores it

    @model_validator(mode="after")
    def _is_valid(self) -> Self:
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

    def with_task(self, task: Choice) -> Self:
        fields = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(fields | {"task": task})

    def spelled_out(self) -> Self:
        """With every option of the task and the strategy, defaults included."""
        plug_ins = {"task": self.configured_task, "strategy": self.configured_strategy}
        choices = {
            key: Choice(
                name=getattr(self, key).name, **choice.model_dump(mode="json", exclude_none=True)
            )
            for key, choice in plug_ins.items()
        }
        return self.model_copy(update=choices)

    @property
    def guarantee(self) -> Guarantee | None:
        return self.privacy.divided(self.weeks) if self.privacy else None

    @property
    def clip(self) -> Literal["episode", "update"]:
        """What is clipped: by default, the finest that keeps the guarantee."""
        privacy = self.privacy
        noised = self.configured_strategy.local.steps == 1 or (privacy and privacy.mode == "local")
        finest = noised and not (privacy and privacy.unit == "robot")
        return self.clipping.per or ("episode" if finest else "update")

    def plan(
        self, cohort: int, surveys: int = 0, *, evaluated: bool = True, counted: bool = False
    ) -> Plan:
        """With `counted`, a private run counts its episodes, whether or not its strategy asks."""
        return self.plan_with(
            cohort,
            task=self.task,
            held_out=self.held_out,
            examples=self.examples,
            window=self.window,
            rounds=self.rounds + self.retries,
            surveys=surveys,
            evaluations=(self.evaluations or 0) if evaluated else 0,
            local=self.configured_strategy.local,
            clip=self.clip,
            clip_quantile=self.clipping.quantile,
            counts_rows=self.configured_strategy.counts_rows or (counted and bool(self.privacy)),
        )

"""What a strategy is: options from the run file, and a rule for the next weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, PositiveFloat

from covey.core.episode import Episode
from covey.core.errors import InputError, RefusedError
from covey.core.model.blocks import layered_module
from covey.core.model.inputs import InputRows
from covey.core.model.whitening import Whitening
from covey.core.policy.spec import FactorySpec, GraphSpec, ModelSpec
from covey.core.task import Task
from covey.core.values import Array, Value
from covey.privacy.dp.plan import LocalWork, Plan
from covey.strategies.preconditioner import drift_share, preconditioner

_WIDE_INPUT = 4096  # values. A wider one holds pictures, of which only some are decoded
_MOST_VALUES, _PIECES, _LONGEST_PIECE = 2**25, 24, 64


@dataclass(frozen=True, kw_only=True)
class Round:
    """Public facts about the update that `Strategy.step` is given.

    Use them for a schedule, or to take smaller steps when the update is mostly noise.

        def step(self, update, state, round: Round):
            return update * (1 - round.number / (round.planned + 1))
    """

    number: int  # from 1
    planned: int
    noise: float  # the standard deviation of the noise in each value of the update
    clip_norm: float
    weights: Array | None = None  # the policy's, before this step
    model: ModelSpec | None = None
    robots: Sequence[str] = ()  # in the newest sum, in the order of their single updates
    rows: int = 1  # the episodes, or robots, that the update would average if no robot had too few
    filled: float = 1.0  # with `counts_rows`: the share of those that had examples, with noise
    filled_noise: float = 0.0  # the standard deviation of that noise
    drift_share: float = 1.0  # of the usual noise, that a preconditioned graph's actions can bear


@dataclass(frozen=True, kw_only=True)
class PublicData:
    """What a run may use at no cost in privacy."""

    observations: Array  # [steps, inputs], from a simulator or from public episodes
    lengths: Sequence[int] = ()  # of the unbroken episodes in those; with none, it is all one
    episodes: Sequence[Episode] = ()  # those in which the task finds examples
    examples: int = 64  # the most that a robot takes from one episode

    @classmethod
    def of_observations(cls, episodes: Sequence[Array]) -> Self:
        return cls(observations=np.concatenate(episodes), lengths=tuple(map(len, episodes)))

    @classmethod
    def of(cls, task: Task, episodes: Sequence[Episode], examples: int) -> Self:
        """Take at most so many examples from each episode, as a robot would."""
        seen = _observations(task, episodes)
        return cls(
            observations=np.concatenate(seen),
            lengths=tuple(map(len, seen)),
            episodes=[episode for episode in episodes if len(task.examples(episode).inputs)],
            examples=examples,
        )

    def can_guide(self, model: ModelSpec) -> bool:
        """Whether the model's layers are known, and these are its inputs, pictures included."""
        if isinstance(model, FactorySpec):
            return False
        return bool(layered_module(model).inputs == self.observations.shape[1])


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """What a strategy takes from public data, before its first step."""

    whitening: Whitening
    state: dict[str, Array] = field(default_factory=dict)
    drift_share: float = 1.0  # as in `Round`


class Strategy(Value, ABC):
    """Turns the robots' mean update into a change of the policy's weights.

    Subclass it, and install it under the entry point `covey.strategies`. Its fields are its options
    in a run file. It sees only what the robots released, so nothing that it does costs privacy.
    With a preconditioner, updates and steps are in its coordinates, unless `real_weights` is set.

        class Half(Strategy):
            def step(self, update, state, round):
                return 0.5 * update
    """

    local_steps: int = Field(default=1, ge=1, le=1000)
    local_learning_rate: PositiveFloat = 1.0
    decay: bool = False  # shrink the server's steps to zero, along a cosine
    precondition: bool = True  # where the run has public data

    single_updates: ClassVar[bool] = False
    """Set this to have `combine` called. A run that hides single updates is then refused."""

    real_weights: ClassVar[bool] = False
    """Set this to have `step` work on the weights themselves. Its result is then added as it is."""

    counts_rows: ClassVar[bool] = False
    """Set this to have `Round.filled` measured, which takes a twentieth of each round's privacy."""

    @property
    def local(self) -> LocalWork:
        return LocalWork(steps=self.local_steps, learning_rate=self.local_learning_rate)

    @property
    def fewest_robots(self) -> int:
        """How many robots' updates a round must have."""
        return 1

    def check_cohort(self, name: str, robots: int) -> None:
        """Raise `RefusedError` if a cohort is too small, before it spends any privacy."""
        if robots < self.fewest_robots:
            raise RefusedError(
                f"with these options {name} needs {self.fewest_robots} robots in a round, not "
                f"{robots}; use more robots, or change its options"
            )

    def check_run(self, name: str, plan: Plan, buffer: int) -> None:
        """Raise `InputError` if the strategy cannot work in such a run."""
        if self.single_updates:
            require_single_updates(name, plan)

    def guidance(
        self, model: ModelSpec, weights: Array, task: Task, public: PublicData | None
    ) -> Guidance | None:
        """The coordinates to train in. By default they are whitened by K-FAC."""
        if not (self.precondition and public and public.can_guide(model)):
            return None
        whitening = preconditioner(model, weights, public.observations, public.lengths)
        if not isinstance(model, GraphSpec):
            return Guidance(whitening=whitening)
        share = drift_share(model, weights, whitening, public.observations, public.lengths)
        return Guidance(whitening=whitening, drift_share=share)

    def combine(self, updates: Sequence[Array]) -> Array:
        """One update from each robot's."""
        return np.asarray(np.mean(updates, axis=0))

    @abstractmethod
    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        """The change to the weights, given the robots' mean change. `state` starts empty."""


def _observations(task: Task, episodes: Sequence[Episode]) -> list[Array]:
    """The policy's inputs in each episode, or with pictures in evenly spaced pieces of them."""
    width = sum(episodes[0].channels[name].shape[1] for name in task.inputs)
    if width <= _WIDE_INPUT:
        return [task.observe(episode) for episode in episodes]
    rows = max(_MOST_VALUES // width, 1)
    length, pieces = min(max(rows // _PIECES, 1), _LONGEST_PIECE), []
    for episode in episodes:
        channels = [episode.channels[name] for name in task.inputs]
        steps = np.arange(len(channels[0]))
        pieces += [InputRows(channels, steps[first : first + length]) for first in steps[::length]]
    return [piece[:] for piece in pieces[:: math.ceil(len(pieces) / (rows // length)) or 1]]


def shows_single_updates(plan: Plan) -> bool:
    """Whether each robot's own update counts as released, so that a strategy may read it."""
    return plan.mode not in ("distributed", "central")


def require_single_updates(name: str, plan: Plan) -> None:
    if shows_single_updates(plan):
        return
    if plan.secure:
        reason = "a secure sum hides them"
    else:
        reason = "central noise is sized for a sum, and does not cover another rule"
    raise InputError(
        f"{name} looks at single robots' updates, but {reason}; "
        'use mode = "local", or another strategy'
    )


def scheduled_step(
    strategy: Strategy, update: Array, state: dict[str, Array], round: Round
) -> Array:
    step = strategy.step(update, state, round)
    if not strategy.decay:
        return step
    return step * ((1 + math.cos(math.pi * (round.number - 1) / round.planned)) / 2)


def momentum(update: Array, state: dict[str, Array], kept: float) -> Array:
    state["momentum"] = kept * state.get("momentum", np.zeros_like(update)) + update
    return state["momentum"]

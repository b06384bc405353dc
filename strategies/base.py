"""What a strategy is: options from the run file, and a rule for the next weights."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from pydantic import Field, PositiveFloat

from covey.core.errors import InputError
from covey.core.policy import ModelSpec
from covey.core.values import Array, Value
from covey.privacy.plan import LocalWork, Plan


@dataclass(frozen=True, kw_only=True)
class Round:
    """Public facts about the update that a strategy is given."""

    number: int  # from 1
    planned: int
    noise: float  # the standard deviation of the noise in each value of the update
    clip_norm: float
    weights: Array | None = None  # the policy's, before this step
    model: ModelSpec | None = None
    robots: Sequence[str] = ()  # in the newest sum, in the order of their single updates


class Strategy(Value, ABC):
    """A strategy sees only what was released, so nothing that it does costs privacy.

    With a preconditioner, updates and steps are in its coordinates, unless `real_weights` is set.
    """

    local_steps: int = Field(default=1, ge=1, le=1000)
    local_learning_rate: PositiveFloat = 1.0
    decay: bool = False  # shrink the server's steps to zero, along a cosine
    precondition: bool = True  # where the run has public data

    single_updates: ClassVar[bool] = False
    """Set this to have `combine` called. A run that hides single updates is then refused."""

    real_weights: ClassVar[bool] = False
    """Set this to have `step` work on the weights themselves. Its result is then added as it is."""

    @property
    def local(self) -> LocalWork:
        return LocalWork(steps=self.local_steps, learning_rate=self.local_learning_rate)

    def check_run(self, name: str, plan: Plan, buffer: int) -> None:
        """Raise `InputError` if the strategy cannot work in such a run."""
        if self.single_updates:
            require_single_updates(name, plan)

    def combine(self, updates: Sequence[Array]) -> Array:
        """One update from each robot's."""
        return np.asarray(np.mean(updates, axis=0))

    @abstractmethod
    def step(self, update: Array, state: dict[str, Array], round: Round) -> Array:
        """The change to the weights, given the robots' mean change. `state` starts empty."""


def require_single_updates(name: str, plan: Plan) -> None:
    if plan.mode not in ("distributed", "central"):
        return
    if plan.secure:
        reason = "a secure sum hides them"
    else:
        reason = "central noise is sized for a sum, and does not cover another rule"
    raise InputError(
        f"{name} looks at single robots' updates, but {reason}; "
        'use mode = "local", or another strategy'
    )


def scheduled_step(strategy: Strategy, update: Array, state: dict[str, Array], now: Round) -> Array:
    step = strategy.step(update, state, now)
    if not strategy.decay:
        return step
    return step * ((1 + math.cos(math.pi * (now.number - 1) / now.planned)) / 2)


def momentum(update: Array, state: dict[str, Array], kept: float) -> Array:
    state["momentum"] = kept * state.get("momentum", np.zeros_like(update)) + update
    return state["momentum"]

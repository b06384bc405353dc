"""Tasks: what a robot learns from an episode, and by which loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, PositiveFloat, field_validator, model_validator
from torch import Tensor
from torch.nn.functional import cross_entropy

from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED, Episode, EpisodeKind
from covey.core.values import Array, Value


@dataclass(frozen=True)
class Examples:
    """The training examples that a `Task` takes from one episode.

    `inputs` and `targets` have one row for each example. There may be none.

        Examples(episode.channels["observation"], episode.channels[ACTION])
    """

    inputs: Array  # [examples, ...]
    targets: Array  # [examples, ...]

    def spread(self, most: int) -> "Examples":
        """At most this many, evenly spaced."""
        count = len(self.inputs)
        rows = np.linspace(0, count - 1, min(count, most)).round().astype(int)
        return Examples(self.inputs[rows], self.targets[rows])


class Task(Value, ABC):
    """Says what a robot learns from an episode, and by which loss.

    Subclass it, and install it under the entry point `covey.tasks`. Its fields are its options in a
    run file. It sees one episode at a time, and must keep no state between them.

        class Copy(Task):
            def examples(self, episode):
                return Examples(self.observe(episode), episode.channels[ACTION])
    """

    inputs: tuple[str, ...] = Field(default=(OBSERVATION,), min_length=1)  # channels, side by side

    usual_kinds: ClassVar[tuple[EpisodeKind, ...]] = ()
    """The kinds of episode that a fleet's run takes unless it names others. Empty means all."""

    @field_validator("inputs")
    @classmethod
    def _not_the_answer(cls, inputs: tuple[str, ...]) -> tuple[str, ...]:
        if ACTION in inputs:
            raise ValueError("the action is what the policy gives, and cannot be an input")
        return inputs

    @abstractmethod
    def examples(self, episode: Episode) -> Examples:
        """The policy's inputs, and what the loss compares its outputs with."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One loss for each example. Half the squared error, unless overridden."""
        return (outputs - targets).square().sum(dim=1) / 2

    def observe(self, episode: Episode) -> Array:
        """The policy's input at each step."""
        return np.concatenate([episode.channels[name] for name in self.inputs], axis=1)

    def outputs(self, actuators: int) -> int:
        """How many values the policy gives."""
        return actuators

    @property
    def discrete(self) -> bool:
        """Whether the outputs score a choice of actions, instead of being an action."""
        return False


class Corrections(Task):
    """Imitate the steps in which an operator had taken over."""

    def examples(self, episode: Episode) -> Examples:
        rows = np.flatnonzero(episode.channels[OPERATOR][:, 0])
        return Examples(self.observe(episode)[rows], episode.channels[ACTION][rows])


class Cloning(Task):
    """Imitate every step: the next `chunk` actions, or one of `classes` numbered from 0."""

    usual_kinds: ClassVar[tuple[EpisodeKind, ...]] = ("demonstration",)

    chunk: int = Field(default=1, ge=1, le=1000)
    classes: int | None = Field(default=None, ge=2, le=10_000)

    @model_validator(mode="after")
    def _one_kind_of_action(self) -> Self:
        if self.classes and self.chunk > 1:
            raise ValueError("discrete actions cannot be chunked")
        return self

    def examples(self, episode: Episode) -> Examples:
        actions = episode.channels[ACTION]
        steps = len(actions)
        ahead = np.minimum(np.arange(steps)[:, None] + np.arange(self.chunk), steps - 1)
        return Examples(self.observe(episode), actions[ahead].reshape(steps, -1))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.classes:
            return cross_entropy(outputs, targets[:, 0].long(), reduction="none")
        return super().loss(outputs, targets) / self.chunk

    def outputs(self, actuators: int) -> int:
        return self.classes or self.chunk * actuators

    @property
    def discrete(self) -> bool:
        return self.classes is not None


class AdvantageWeighted(Task):
    """Advantage-weighted regression (Peng et al. 2019), for operators who give no joint targets.

    The robot must explore: its action is what the policy proposed, plus noise of mean zero. It
    learns to repeat its own actions, less so those that came shortly before a takeover or a
    failure. The baseline is a return of zero, that of an episode without trouble: a learned one
    would let episodes reach each other, and an episode's own mean is biased by its actions.
    """

    usual_kinds: ClassVar[tuple[EpisodeKind, ...]] = ("takeover", "autonomous")

    discount: float = Field(default=0.95, gt=0, lt=1)
    temperature: PositiveFloat = 0.5

    def examples(self, episode: Episode) -> Examples:
        """A target is the action, then its exploration noise, then its weight."""
        channels = episode.channels
        helped = channels[OPERATOR][:, 0] > 0
        trouble = np.append(helped[1:] & ~helped[:-1], episode.header.succeeded is False)
        returns = np.zeros(len(helped) + 1)
        for step in reversed(range(len(helped))):
            returns[step] = -1.0 if trouble[step] else self.discount * returns[step + 1]
        rows = np.flatnonzero(~helped & trouble.any())
        actions, weights = channels[ACTION][rows], np.exp(returns[rows] / self.temperature)
        targets = [actions, actions - channels[PROPOSED][rows], weights]
        return Examples(self.observe(episode)[rows], np.column_stack(targets))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The second term has mean zero, and cancels most of the first's sampling noise."""
        actions, noise = targets[:, :-1].chunk(2, dim=1)
        return targets[:, -1] * super().loss(outputs, actions) + (noise * outputs).sum(dim=1)

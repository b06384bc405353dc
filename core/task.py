"""Tasks: what a robot learns from an episode, and by which loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self, cast

import numpy as np
from pydantic import Field, PositiveFloat, field_validator, model_validator
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from covey.core.episode import (
    ACTION,
    AFTER_GAP,
    OBSERVATION,
    OPERATOR,
    PROPOSED,
    Episode,
    EpisodeKind,
)
from covey.core.model.inputs import InputRows
from covey.core.values import Array, Value, optional

_LEROBOT_STATE = "observation.state"


@dataclass(frozen=True)
class Examples:
    """The training examples that a `Task` takes from one episode.

    Each array has one row for each example. There may be none. A policy with memory needs `steps`.

        Examples(episode.channels["observation"], episode.channels[ACTION])
    """

    inputs: Array  # [examples, ...]
    targets: Array  # [examples, ...]
    steps: Array | None = None  # [examples]: the row of the episode that each one is from
    mask: Array | None = None  # as `targets`: False where a value is padding, and has no loss

    def spread(self, most: int) -> "Examples":
        """At most this many, evenly spaced."""
        count = len(self.inputs)
        return self.take(np.linspace(0, count - 1, min(count, most)).round().astype(int))

    def take(self, rows: Array) -> "Examples":
        """Only these examples."""
        steps, mask = (
            None if part is None else np.asarray(part)[rows] for part in (self.steps, self.mask)
        )
        return Examples(self.inputs[rows], self.targets[rows], steps, mask)


@dataclass(frozen=True)
class ExampleTensors:
    """The examples that were chosen from one episode, as `Task.episode_loss` is given them.

    `inputs` and `targets` are float32. `mask` is boolean, or None if the task gave none.

        errors = module(examples.inputs) - examples.targets
    """

    inputs: Tensor
    targets: Tensor
    mask: Tensor | None = None

    def copy_of(self, rows: slice | Tensor) -> "ExampleTensors":
        """These rows, in memory of their own."""
        mask = None if self.mask is None else self.mask[rows].clone()
        return ExampleTensors(self.inputs[rows].clone(), self.targets[rows].clone(), mask)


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
        return tuple(OBSERVATION if name == _LEROBOT_STATE else name for name in inputs)

    @abstractmethod
    def examples(self, episode: Episode) -> Examples:
        """The policy's inputs, and what the loss compares its outputs with."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One loss for each example. Half the squared error, unless overridden."""
        return (outputs - targets).square().sum(dim=1) / 2

    def episode_loss(self, module: nn.Module, examples: ExampleTensors) -> Tensor:
        """One episode's loss, as a scalar. The mean of `loss`, unless overridden.

        Override it where the module needs more than the inputs, or gives a loss of its own. It may
        draw from torch's random numbers. An installed module is a copy that is then thrown away.
        """
        outputs = module(examples.inputs)
        if examples.mask is not None:
            outputs = outputs.where(examples.mask, examples.targets)
        return self.loss(outputs, examples.targets).mean()

    def observe(self, episode: Episode) -> Array:
        """The policy's input at each step. With cameras, `examples_at` takes far less memory."""
        channels = [np.asarray(episode.channels[name]) for name in self.inputs]
        return np.concatenate(channels, axis=1)

    def examples_at(
        self, episode: Episode, steps: Array, targets: Array, mask: Array | None = None
    ) -> Examples:
        """The examples of these steps. Only the pictures that are trained on get decoded."""
        channels = [episode.channels[name] for name in self.inputs]
        inputs = InputRows(channels, steps)
        is_decoded = all(isinstance(channel, np.ndarray) for channel in channels)
        return Examples(inputs[:] if is_decoded else cast(Array, inputs), targets, steps, mask)

    def outputs(self, actuators: int) -> int:
        """How many values the policy gives."""
        return actuators

    @property
    def discrete(self) -> bool:
        """Whether the outputs score a choice of actions, instead of being an action."""
        return False


class Imitation(Task):
    """Imitate some of an episode's steps: the next `chunk` actions, or one of `classes`.

    A class is that of the nearest action in `choices`. Without them, the logged action is its
    number, from 0. A fleet's run takes all three options from the policy.
    """

    chunk: int = optional(1, ge=1, le=1000)
    classes: int | None = optional(None, ge=2, le=10_000)
    choices: tuple[tuple[float, ...], ...] = optional(())

    @model_validator(mode="after")
    def _one_kind_of_action(self) -> Self:
        if self.classes and self.chunk > 1:
            raise ValueError("discrete actions cannot be chunked")
        if self.choices and len(self.choices) != self.classes:
            raise ValueError("choices needs one action for each of the classes")
        return self

    def imitate(self, episode: Episode, shown: Array) -> Examples:
        """The examples of the steps where `shown` is true. A chunk ends with them, or at a gap."""
        actions, steps = episode.channels[ACTION], np.flatnonzero(shown)
        if self.choices:
            choices = np.array(self.choices)
            distances = np.square(choices).sum(axis=1) - 2 * actions[steps] @ choices.T
            is_known = np.isfinite(distances).all(axis=1)
            return self.examples_at(
                episode, steps[is_known], distances[is_known].argmin(1)[:, None]
            )
        if self.chunk == 1:
            return self.examples_at(episode, steps, actions[steps])
        is_last = ~np.append(shown[1:], False)
        if AFTER_GAP in episode.channels:
            is_last[:-1] |= episode.channels[AFTER_GAP][1:, 0] > 0
        ends = np.flatnonzero(is_last)
        last, ahead = ends[ends.searchsorted(steps), None], steps[:, None] + np.arange(self.chunk)
        mask = np.repeat(ahead <= last, actions.shape[1], axis=1)
        targets = actions[np.minimum(ahead, last)].reshape(mask.shape)
        return self.examples_at(episode, steps, targets, mask)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.classes:
            return cross_entropy(outputs, targets[:, 0].long(), reduction="none")
        return super().loss(outputs, targets) / self.chunk

    def outputs(self, actuators: int) -> int:
        return self.classes or self.chunk * actuators

    @property
    def discrete(self) -> bool:
        return self.classes is not None


class Corrections(Imitation):
    """Imitate the steps in which an operator had taken over."""

    def examples(self, episode: Episode) -> Examples:
        return self.imitate(episode, episode.channels[OPERATOR][:, 0] != 0)


class Cloning(Imitation):
    """Imitate every step."""

    usual_kinds: ClassVar[tuple[EpisodeKind, ...]] = ("demonstration",)

    chunk: int = Field(default=1, ge=1, le=1000)

    def examples(self, episode: Episode) -> Examples:
        return self.imitate(episode, np.ones(len(episode.channels[ACTION]), dtype=bool))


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
        return self.examples_at(episode, rows, np.column_stack(targets))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The second term has mean zero, and cancels most of the first's sampling noise."""
        actions, noise = targets[:, :-1].chunk(2, dim=1)
        return targets[:, -1] * super().loss(outputs, actions) + (noise * outputs).sum(dim=1)

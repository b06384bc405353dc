"""Tasks: what a robot learns from an episode, and by which loss."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from covey.core.episode import ACTION, OBSERVATION, OPERATOR, Episode
from covey.core.values import Array, Value


@dataclass(frozen=True)
class Examples:
    """What one episode teaches. There may be no examples at all."""

    inputs: Array  # [examples, ...]
    targets: Array  # [examples, ...]

    def spread(self, most: int) -> "Examples":
        """At most this many, evenly spaced."""
        count = len(self.inputs)
        rows = np.linspace(0, count - 1, min(count, most)).round().astype(int)
        return Examples(self.inputs[rows], self.targets[rows])


class Task(Value, ABC):
    """A task's fields are its options in a run file. It sees one episode at a time."""

    @abstractmethod
    def examples(self, episode: Episode) -> Examples:
        """The policy's inputs, and what the loss compares its outputs with."""

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One loss for each example of an episode. Half the squared error, unless overridden."""
        return (outputs - targets).square().flatten(1).sum(dim=1) / 2


class Corrections(Task):
    """Imitate the steps in which an operator had taken over."""

    def examples(self, episode: Episode) -> Examples:
        rows = np.flatnonzero(episode.channels[OPERATOR][:, 0])
        return Examples(episode.channels[OBSERVATION][rows], episode.channels[ACTION][rows])


class Cloning(Task):
    """Imitate every step."""

    def examples(self, episode: Episode) -> Examples:
        return Examples(episode.channels[OBSERVATION], episode.channels[ACTION])

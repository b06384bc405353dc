"""What a simulation learns from, and how it is scored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from covey.core.data.dataset import cut
from covey.core.episode import Episode
from covey.core.errors import InputError
from covey.core.policy.spec import ModelSpec
from covey.core.task import Task
from covey.core.values import Array, Value
from covey.lab.simulate.settings import SimulatedRun, Simulation
from covey.server.training.normaliser import NewModelSpec
from covey.server.training.optimiser import InitialModel
from covey.simulation.evidence.verdicts import Success

_TRIED_STEPS = 32  # a whole episode of pictures may not fit in memory


class ActionErrors(Value):
    """On held-out episodes: mean squared action error, or for discrete actions the share wrong."""

    discrete: bool = Field(default=False, exclude_if=lambda discrete: not discrete)
    start: float | None = Field(default=None, exclude_if=lambda error: error is None)  # if given
    federated: float
    centralised: (
        float | None
    )  # the same policy, trained without privacy in one place; if not skipped
    mean_action: float  # or the commonest
    hold_position: float | None  # the action is the state; none where they differ in kind

    @property
    def trivial(self) -> float:
        """The best that can be done without learning."""
        return min(error for error in (self.mean_action, self.hold_position) if error is not None)


@dataclass
class Shards:
    """All that training needs."""

    shards: list[list[Episode]]  # one for each robot
    start: InitialModel | NewModelSpec


class Problem(Shards, ABC):
    test_episodes: int
    warnings: list[str]

    def complete(self, run: SimulatedRun) -> SimulatedRun:
        """Fill in the settings that follow from the data."""
        return run

    def better_run(self, run: SimulatedRun) -> SimulatedRun | None:
        """Other settings, where the defaults do not suit the data. The problem is loaded again."""
        return None

    @abstractmethod
    def export(self, model: ModelSpec, weights: Array) -> bytes:
        """One ONNX file."""

    @abstractmethod
    def score(self, onnx: bytes, warnings: list[str]) -> ActionErrors | Success:
        """Score that file, and add to the warnings."""


def try_task(name: str, task: Task, episode: Episode) -> int:
    """The number of the policy's inputs. A robot would hide a task's failure, and learn nothing."""
    try:
        task.examples(episode)
        return int(task.observe(cut([episode], _TRIED_STEPS)[0]).shape[1])
    except KeyError as error:
        raise InputError(
            f"the task {name} needs the channel {error}, and the episodes have "
            f"{', '.join(episode.channels)}; choose another task or other inputs"
        ) from None


def shares(total: int, settings: Simulation, rng: np.random.Generator) -> list[int]:
    """How many of `total` episodes each robot holds."""
    weights = np.exp(settings.unequal * rng.standard_normal(settings.robots))
    ends = np.rint(np.cumsum(weights) / weights.sum() * total).astype(int)
    counts: list[int] = np.diff(ends, prepend=0).tolist()
    return counts

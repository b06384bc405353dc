"""Find a normaliser for data that the server never sees, where no public data gives one."""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar

import numpy as np
from pydantic import PositiveInt

from covey.core.episode import Episode
from covey.core.protocol.consent import Purpose
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.task import Task
from covey.core.values import Array, Value
from covey.privacy.jobs.base import Job, Query, Sum
from covey.privacy.jobs.magnitudes import typical, vote

_OCTAVES = np.arange(-16, 17)
_VOTES = 3  # on the size of the inputs, of the targets, and of the targets less the inputs
_LEAST_SPREAD = 0.05  # of the mean, so that a column that barely moves is not blown up


class Normaliser(Value):
    centre: tuple[float, ...]  # of each input
    spread: tuple[float, ...]
    target_size: float | None  # the targets' root mean square; none if noise drowned it
    residual_size: float | None  # the same for the targets less the first inputs


class Survey(Job):
    """Three sums: the sizes of inputs and targets, the inputs' means, and then their spreads."""

    purpose: ClassVar[Purpose] = Purpose.TRAIN

    task: Choice
    inputs: PositiveInt
    examples: PositiveInt  # from one episode, at most
    episodes: PositiveInt  # on one robot, at most

    @property
    def sums(self) -> int:
        return 3

    def next_query(self, sums: Sequence[Sum]) -> Query:
        if not sums:
            return {"statistic": "magnitudes"}
        radius = 1.5 * (_sizes(sums[0])[0] or 1.0) * self.inputs**0.5
        if len(sums) == 1:
            return {"statistic": "mean", "centre": [0.0] * self.inputs, "radius": radius}
        total, noise = sums[1].total, sums[1].noise
        trust = max(0.0, 1 - noise**2 / max(np.square(total).mean(), 1e-300))  # James and Stein
        centre = trust * radius * total / self._count(sums[0])
        return {"statistic": "spread", "centre": centre.tolist(), "radius": radius}

    def size(self, query: Query) -> int:
        return _VOTES * len(_OCTAVES) if query["statistic"] == "magnitudes" else self.inputs

    def contribution(self, episode: Episode, query: Query) -> Array | None:
        examples = self._task.examples(episode).spread(self.examples)
        if not len(examples.inputs):
            return None
        inputs, targets = examples.inputs.astype(float), examples.targets.astype(float)
        if query["statistic"] == "magnitudes":
            width = targets.shape[1]
            residuals = targets - inputs[:, :width] if width <= inputs.shape[1] else targets
            sizes = [np.sqrt(np.square(part).mean()) for part in (inputs, targets, residuals)]
            return np.concatenate([vote(size, _OCTAVES) / _VOTES**0.5 for size in sizes])
        offsets = (inputs - query["centre"]) / query["radius"]
        if query["statistic"] == "mean":
            return np.asarray(offsets.mean(axis=0))
        return np.asarray(np.sqrt(np.square(offsets).mean(axis=0)))

    def result(self, sums: Sequence[Sum]) -> Normaliser:
        votes, _, spreads = sums
        episodes, (_, targets, residuals) = self._count(votes), _sizes(votes)
        floor = max(2 * spreads.noise, _LEAST_SPREAD * spreads.total.mean(), 1e-6 * episodes)
        spread = spreads.query["radius"] * np.maximum(spreads.total, floor) / episodes
        return Normaliser(
            centre=spreads.query["centre"],
            spread=spread.tolist(),
            target_size=targets,
            residual_size=residuals,
        )

    @cached_property
    def _task(self) -> Task:
        task: Task = plugins.configure("tasks", self.task)
        return task

    def _count(self, votes: Sum) -> float:
        """Robots may hold fewer episodes than planned. The votes count them, if noise allows."""
        counted, error = votes.total.sum() / _VOTES**0.5, votes.noise * len(_OCTAVES) ** 0.5
        return float(min(votes.robots * self.episodes, max(counted + 2 * error, 1.0)))


def _sizes(votes: Sum) -> list[float | None]:
    histograms = votes.total.reshape(_VOTES, -1)
    return [typical(histogram, votes.noise, _OCTAVES) for histogram in histograms]

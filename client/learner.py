"""Turn a robot's selected episodes into its contribution to one sum.

This is the only code that reads episodes for training. Each passes through the model alone, so
none can reach another's gradient, and one that fails counts as empty instead of stopping the robot.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from covey.core import plugins
from covey.core.episode import Episode
from covey.core.errors import RefusedError
from covey.core.model import Model, model_for
from covey.core.policy import Architecture, ModelSpec
from covey.core.task import Examples, Task
from covey.core.values import Array
from covey.core.whitening import Whitening
from covey.privacy import survey
from covey.privacy.clipping import clipped_sum
from covey.privacy.layout import STATISTICS, Layout
from covey.privacy.noise import grid_steps, noised
from covey.privacy.protocol import Invitation, Learn, Survey
from covey.privacy.randomness import Keystream

_BLOCK_VALUES = 2**22  # of gradients held at once
_Source = TypeVar("_Source")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Encoded:
    inputs: Tensor
    targets: Tensor


class Learner:
    def __init__(
        self,
        invitation: Invitation,
        training: Sequence[Callable[[], Episode]],
        held_out: Sequence[Callable[[], Episode]],
        stream: Keystream,
    ) -> None:
        self._plan, self._preconditioner = invitation.plan, invitation.preconditioner
        self._layout, self._stream = Layout(self._plan), stream
        self._task: Task = plugins.configure("tasks", self._plan.task)
        self._training, self._held_out = self._examples(training), self._examples(held_out)
        self._encoded: tuple[ModelSpec, list[_Encoded], list[_Encoded]] | None = None

    def survey(self, query: Survey) -> Array:
        size = survey.size(query)
        rows = _each(lambda each: survey.row(query, each).reshape(size), self._training)
        total, _ = clipped_sum(np.array(list(rows)).reshape(-1, size), 1.0)
        if self._plan.clip == "update":
            total *= self._plan.row_length / self._plan.episodes
        return self._release(total)

    def learn(self, query: Learn) -> Array:
        """The vector of `privacy.layout`, with this robot's noise in it."""
        model = model_for(query.model)
        if self._encoded is None or self._encoded[0] != query.model:
            training, held_out = (_encode(model, each) for each in (self._training, self._held_out))
            self._encoded = query.model, training, held_out
        _, training, held_out = self._encoded
        model.load(query.weights)
        with torch.no_grad():
            losses = list(_each(lambda each: float(self._loss(model, each)), held_out))
        scores = np.array(losses) / query.score_cap
        if not query.train:
            return self._release(self._layout.statistics(np.zeros(0), scores))
        if self._plan.clip == "episode":
            return self._clip_each_episode(query, model, training, scores)
        return self._clip_the_update(query, model, training, scores)

    def _clip_each_episode(
        self, query: Learn, model: Model, episodes: list[_Encoded], scores: Array
    ) -> Array:
        """DP-SGD. Each step is a release, and only released values move the weights."""
        local, layout, whiten = self._plan.local, self._layout, self._whitening(query.model)
        size = query.model.parameters
        block = max(1, _BLOCK_VALUES // size)

        def step(scores: Array) -> Array:
            vector, lengths = np.zeros(size + STATISTICS), [np.zeros(0)]
            for start in range(0, len(episodes), block):
                if rows := list(self._gradients(model, episodes[start : start + block])):
                    total, row_lengths = clipped_sum(whiten(np.stack(rows)), query.clip_norm)
                    vector[:size] -= np.multiply(total, layout.update_weight, out=total)
                    lengths.append(row_lengths)
            vector[size:] = layout.statistics(np.concatenate(lengths), scores)
            return self._release(vector)

        moved = step(scores)
        for _ in range(local.steps - 1):
            model.load(query.weights + whiten(moved[:size] * layout.update_unit(query.clip_norm)))
            moved[:size] *= 1 - local.learning_rate * local.proximal
            moved[:size] += step(np.zeros(0))[:size]
        return moved

    def _clip_the_update(
        self, query: Learn, model: Model, episodes: list[_Encoded], scores: Array
    ) -> Array:
        local, whiten = self._plan.local, self._whitening(query.model)
        moved = np.zeros(query.model.parameters, dtype=np.float32)
        with np.errstate(all="ignore"):  # an update that diverges counts as zero
            for done in range(local.steps if episodes else 0):
                if done:
                    model.load(query.weights + whiten(moved))
                gradient = sum(self._gradients(model, episodes), np.zeros_like(moved))
                moved -= local.learning_rate * (
                    whiten(gradient) / len(episodes) + local.proximal * moved
                )
        total, lengths = clipped_sum(moved[None], query.clip_norm)
        parts = self._layout.update_weight * total, self._layout.statistics(lengths, scores)
        return self._release(np.concatenate(parts))

    def _release(self, vector: Array) -> Array:
        if not (deviation := self._plan.robot_noise):
            return vector
        return noised(vector, deviation, self._plan, self._stream) / grid_steps(self._plan)

    def _gradients(self, model: Model, episodes: Sequence[_Encoded]) -> Iterator[Array]:
        return _each(lambda each: model.gradient(self._loss(model, each)), episodes)

    def _loss(self, model: Model, episode: _Encoded) -> Tensor:
        return self._task.loss(model(episode.inputs), episode.targets).mean() * model.loss_scale

    def _whitening(self, spec: ModelSpec) -> Callable[[Array], Array]:
        if not len(self._preconditioner):
            return lambda vectors: vectors
        if not isinstance(spec, Architecture):
            raise RefusedError("only a perceptron can be preconditioned")
        return Whitening.from_flat(spec, self._preconditioner)

    def _examples(self, episodes: Sequence[Callable[[], Episode]]) -> list[Examples]:
        found = _each(
            lambda read: self._task.examples(read()).spread(self._plan.examples), episodes
        )
        return [each for each in found if len(each.inputs)]


def _encode(model: Model, episodes: Sequence[Examples]) -> list[_Encoded]:
    def encode(each: Examples) -> _Encoded:
        return _Encoded(model.encode(each.inputs), torch.tensor(each.targets, dtype=torch.float32))

    return list(_each(encode, episodes))


def _each(work: Callable[[_Source], _Result], episodes: Sequence[_Source]) -> Iterator[_Result]:
    """A failure that the server could see would tell it something about an episode."""
    for episode in episodes:
        try:
            result = work(episode)
        except Exception as error:
            logging.getLogger(__name__).warning("an episode counts as empty: %r", error)
        else:
            yield result

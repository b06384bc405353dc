"""Turn a robot's selected episodes into its contribution to a round of training.

Each episode passes through the model alone, so none can reach another's gradient.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from covey.client.training.contributor import Reader, counted, isolated, with_noise
from covey.core.errors import RefusedError
from covey.core.model.trainable import Model, model_for
from covey.core.model.whitening import Unchanged, Whitening
from covey.core.policy.spec import MlpSpec, ModelSpec
from covey.core.system import plugins
from covey.core.task import Examples, Task
from covey.core.values import Array
from covey.privacy.dp.clipping import clipped_sum
from covey.privacy.dp.layout import STATISTICS, UpdateLayout
from covey.privacy.dp.messages import SessionInvitation, TrainingRequest
from covey.privacy.randomness import Keystream

_BLOCK_VALUES = 2**22  # of gradients held at once


@dataclass(frozen=True)
class _Encoded:
    inputs: Tensor
    targets: Tensor


class LocalUpdate:
    def __init__(
        self,
        invitation: SessionInvitation,
        training: Sequence[Reader],
        held_out: Sequence[Reader],
        stream: Keystream,
    ) -> None:
        self._invitation, self._plan = invitation, invitation.plan
        if self._plan.task is None:
            raise RefusedError("this session has no training")
        self._layout, self._stream = UpdateLayout(self._plan), stream
        self._task: Task = plugins.configure("tasks", self._plan.task)
        self._training, self._held_out = self._examples(training), self._examples(held_out)
        self._encoded: tuple[ModelSpec, list[_Encoded], list[_Encoded]] | None = None

    def learn(self, query: TrainingRequest) -> Array:
        """The vector of `privacy.dp.layout`, with this robot's noise in it."""
        model = model_for(query.model)
        if self._encoded is None or self._encoded[0] != query.model:
            training, held_out = _encode(model, self._training), _encode(model, self._held_out)
            self._encoded = query.model, training, held_out
        _, training, held_out = self._encoded
        model.load(query.weights)
        with torch.no_grad():
            losses = list(isolated(lambda examples: float(self._loss(model, examples)), held_out))
        scores = np.array(losses) / query.score_cap
        if not query.train:
            return self._release(self._layout.statistics(np.zeros(0), scores))
        if self._plan.clip == "episode":
            return self._clip_each_episode(query, model, training, scores)
        return self._clip_the_update(query, model, training, scores)

    def _clip_each_episode(
        self, query: TrainingRequest, model: Model, episodes: list[_Encoded], scores: Array
    ) -> Array:
        """DP-SGD. Each step is a release, and only released values move the weights."""
        local, layout, whitening = self._plan.local, self._layout, self._whitening(query.model)
        size, block = whitening.size, max(1, _BLOCK_VALUES // query.model.parameters)

        def step(scores: Array) -> Array:
            vector, lengths = np.zeros(size + STATISTICS), [np.zeros(0)]
            for start in range(0, len(episodes), block):
                if gradients := list(self._gradients(model, episodes[start : start + block])):
                    rows = whitening.to_coordinates(np.stack(gradients))
                    total, row_lengths = clipped_sum(rows, query.clip_norm)
                    vector[:size] -= np.multiply(total, layout.update_weight, out=total)
                    lengths.append(row_lengths)
            vector[size:] = layout.statistics(np.concatenate(lengths), scores)
            return self._release(vector)

        moved = step(scores)
        for _ in range(local.steps - 1):
            so_far = moved[:size] * layout.update_unit(query.clip_norm)
            model.load(query.weights + whitening.to_weights(so_far))
            moved[:size] *= 1 - local.learning_rate * local.proximal
            moved[:size] += step(np.zeros(0))[:size]
        return moved

    def _clip_the_update(
        self, query: TrainingRequest, model: Model, episodes: list[_Encoded], scores: Array
    ) -> Array:
        local, whitening = self._plan.local, self._whitening(query.model)
        moved = np.zeros(whitening.size, dtype=np.float32)
        with np.errstate(all="ignore"):  # an update that diverges counts as zero
            for done in range(local.steps if episodes else 0):
                if done:
                    model.load(query.weights + whitening.to_weights(moved))
                gradient = sum(self._gradients(model, episodes), np.zeros_like(query.weights))
                moved -= local.learning_rate * (
                    whitening.to_coordinates(gradient) / len(episodes) + local.proximal * moved
                )
        total, lengths = clipped_sum(moved[None], query.clip_norm)
        parts = self._layout.update_weight * total, self._layout.statistics(lengths, scores)
        return self._release(np.concatenate(parts))

    def _release(self, vector: Array) -> Array:
        return with_noise(vector, self._plan, self._stream)

    def _gradients(self, model: Model, episodes: Sequence[_Encoded]) -> Iterator[Array]:
        return isolated(lambda examples: model.gradient(self._loss(model, examples)), episodes)

    def _loss(self, model: Model, episode: _Encoded) -> Tensor:
        return self._task.loss(model(episode.inputs), episode.targets).mean() * model.loss_scale

    def _whitening(self, spec: ModelSpec) -> Whitening | Unchanged:
        if not self._invitation.ranks:
            return Unchanged(spec.parameters)
        if not isinstance(spec, MlpSpec):
            raise RefusedError("only a perceptron can be preconditioned")
        return Whitening.from_flat(spec, self._invitation.ranks, self._invitation.preconditioner)

    def _examples(self, readers: Sequence[Reader]) -> list[Examples]:
        by_episode = isolated(
            lambda episode: self._task.examples(episode).spread(self._plan.examples),
            counted(self._plan, readers),
        )
        return [examples for examples in by_episode if len(examples.inputs)]


def _encode(model: Model, episodes: Iterable[Examples]) -> list[_Encoded]:
    def encode(examples: Examples) -> _Encoded:
        targets = torch.tensor(examples.targets, dtype=torch.float32)
        return _Encoded(model.encode(examples.inputs), targets)

    return list(isolated(encode, episodes))

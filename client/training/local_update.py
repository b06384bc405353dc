"""Turn a robot's selected episodes into its contribution to a round of training.

Each episode passes through the model alone, so none can reach another's gradient.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from covey.client.training.contributor import Reader, counted, isolated, with_noise
from covey.core.errors import RefusedError
from covey.core.learning.objective import EncodedEpisode, Objective
from covey.core.model.whitening import Unchanged, Whitening, plain_coordinates
from covey.core.policy.spec import ModelSpec
from covey.core.system import plugins
from covey.core.task import Task
from covey.core.values import Array
from covey.privacy.dp.clipping import clipped_sum
from covey.privacy.dp.layout import STATISTICS, UpdateLayout
from covey.privacy.dp.messages import SessionInvitation, TrainingRequest
from covey.privacy.dp.plan import Plan
from covey.privacy.randomness import Keystream

KEPT_BYTES = 2**28  # of encoded examples. Episodes past that are read again in each round
_BLOCK_VALUES = 2**22  # of gradients held at once


class _Episodes:
    """A session's episodes, encoded for one model, of which it keeps as many as fit."""

    def __init__(self, objective: Objective, plan: Plan) -> None:
        self.objective, self._plan = objective, plan
        self._kept: dict[Reader, EncodedEpisode | None] = {}
        self._room_bytes = KEPT_BYTES

    def encoded(self, readers: Sequence[Reader]) -> Iterator[EncodedEpisode]:
        """Those that have examples."""
        return isolated(self._encoded, readers)

    def _encoded(self, reader: Reader) -> EncodedEpisode | None:
        if reader in self._kept:
            return self._kept[reader]
        encoded = next(isolated(self.objective.encode, counted(self._plan, [reader])), None)
        if (size := encoded.nbytes if encoded else 0) <= self._room_bytes:
            self._kept[reader] = encoded
            self._room_bytes -= size
        return encoded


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
        self._training, self._held_out = training, held_out
        self._episodes: tuple[ModelSpec, _Episodes] | None = None

    def learn(self, query: TrainingRequest) -> Array:
        """The vector of `privacy.dp.layout`, with this robot's noise in it."""
        episodes = self._episodes_for(query.model)
        episodes.objective.model.load(query.weights)
        losses = list(isolated(episodes.objective.score, episodes.encoded(self._held_out)))
        scores = np.array(losses) / query.score_cap
        if not query.train:
            return self._release(self._layout.statistics(np.zeros(0), scores))
        if self._plan.clip == "episode":
            return self._clip_each_episode(query, episodes, scores)
        return self._clip_the_update(query, episodes, scores)

    def _episodes_for(self, spec: ModelSpec) -> _Episodes:
        if self._episodes is None or self._episodes[0] != spec:
            plan, seed = self._plan, partial(_seed, self._stream)
            objective = Objective(spec, self._task, plan.examples, plan.window, seed)
            self._episodes = spec, _Episodes(objective, plan)
        return self._episodes[1]

    def _clip_each_episode(
        self, query: TrainingRequest, episodes: _Episodes, scores: Array
    ) -> Array:
        """DP-SGD. Each step is a release, and only released values move the weights."""
        local, layout, whitening = self._plan.local, self._layout, self._whitening(query.model)
        size, block = whitening.size, max(1, _BLOCK_VALUES // query.model.parameters)

        def step(scores: Array) -> Array:
            vector, lengths = np.zeros(size + STATISTICS), [np.zeros(0)]
            gradients = self._gradients(episodes)
            while some := list(islice(gradients, block)):
                rows = whitening.to_coordinates(np.stack(some) if block > 1 else some[0][None])
                total, row_lengths = clipped_sum(rows, query.clip_norm)
                vector[:size] -= np.multiply(total, layout.update_weight, out=total)
                lengths.append(row_lengths)
            vector[size:] = layout.statistics(np.concatenate(lengths), scores)
            return self._release(vector)

        moved = step(scores)
        for _ in range(local.steps - 1):
            so_far = moved[:size] * layout.update_unit(query.clip_norm)
            episodes.objective.model.load(query.weights + whitening.to_weights(so_far))
            moved[:size] *= 1 - local.learning_rate * local.proximal
            moved[:size] += step(np.zeros(0))[:size]
        return moved

    def _clip_the_update(self, query: TrainingRequest, episodes: _Episodes, scores: Array) -> Array:
        local, whitening = self._plan.local, self._whitening(query.model)
        moved = np.zeros(whitening.size, dtype=np.float32)
        with np.errstate(all="ignore"):  # an update that diverges counts as zero
            for done in range(local.steps):
                if done:
                    episodes.objective.model.load(query.weights + whitening.to_weights(moved))
                summed, count = np.zeros_like(query.weights), 0
                for gradient in self._gradients(episodes):
                    summed, count = summed + gradient, count + 1
                if not count:
                    break
                moved -= local.learning_rate * (
                    whitening.to_coordinates(summed) / count + local.proximal * moved
                )
        total, lengths = clipped_sum(moved[None], query.clip_norm)
        parts = self._layout.update_weight * total, self._layout.statistics(lengths, scores)
        return self._release(np.concatenate(parts))

    def _release(self, vector: Array) -> Array:
        return with_noise(vector, self._plan, self._stream)

    def _gradients(self, episodes: _Episodes) -> Iterator[Array]:
        return isolated(episodes.objective.gradient, episodes.encoded(self._training))

    def _whitening(self, spec: ModelSpec) -> Whitening | Unchanged:
        if not self._invitation.ranks:
            return plain_coordinates(spec)
        ranks, flat = self._invitation.ranks, self._invitation.preconditioner
        return Whitening.from_flat(spec, ranks, flat, self._invitation.compact)


def _seed(stream: Keystream) -> int:
    return int.from_bytes(stream.words(2).tobytes()[:8], "little")

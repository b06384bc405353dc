"""Measure a policy's gradients and losses on public episodes, at no cost in privacy."""

from collections.abc import Sequence

import numpy as np

from covey.core.episode import Episode
from covey.core.learning.objective import Objective
from covey.core.model.whitening import Unchanged, Whitening
from covey.core.values import Array
from covey.strategies.probing import affordable_episodes

_WIDER = 1.2  # the policy may have been fitted to those episodes, and others' gradients are longer
_MOST_EPISODES = 200


def public_norms(
    objective: Objective,
    weights: Array,
    episodes: Sequence[Episode],
    whitening: Whitening | Unchanged,
) -> tuple[float | None, float | None]:
    """A clipping norm and a typical loss: a little over the medians. None for one that is zero."""
    lengths, losses = [], []
    objective.model.load(weights)
    episodes = affordable_episodes(objective.model.module, episodes)
    for encoded in filter(
        None, map(objective.encode, episodes[:: len(episodes) // _MOST_EPISODES + 1])
    ):
        gradient = whitening.to_coordinates(objective.gradient(encoded))
        lengths.append(float(np.linalg.norm(gradient)))
        losses.append(objective.score(encoded))
    return _usable(lengths), _usable(losses)


def _usable(values: Sequence[float]) -> float | None:
    size = _WIDER * float(np.median(values)) if values else 0.0
    return size if 1e-9 < size < 1e9 else None

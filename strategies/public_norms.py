"""Measure a policy's gradients and losses on public episodes, at no cost in privacy."""

from collections.abc import Sequence

import numpy as np
import torch

from covey.core.model.trainable import model_for
from covey.core.model.whitening import Unchanged, Whitening
from covey.core.policy.spec import ModelSpec
from covey.core.task import Examples, Task
from covey.core.values import Array

_WIDER = 1.2  # the policy may have been fitted to those episodes, and others' gradients are longer
_MOST_EPISODES = 200


def public_norms(
    spec: ModelSpec,
    weights: Array,
    task: Task,
    examples: Sequence[Examples],
    whitening: Whitening | Unchanged,
) -> tuple[float | None, float | None]:
    """A clipping norm and a typical loss: a little over the medians. None for one that is zero."""
    model, lengths, losses = model_for(spec), [], []
    model.load(weights)
    for episode in examples[:: len(examples) // _MOST_EPISODES + 1]:
        targets = torch.tensor(episode.targets, dtype=torch.float32)
        loss = task.loss(model(model.encode(episode.inputs)), targets).mean() * model.loss_scale
        lengths.append(float(np.linalg.norm(whitening.to_coordinates(model.gradient(loss)))))
        losses.append(loss.item())
    return _usable(lengths), _usable(losses)


def _usable(values: Sequence[float]) -> float | None:
    size = _WIDER * float(np.median(values))
    return size if 1e-9 < size < 1e9 else None

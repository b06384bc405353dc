"""Run a policy on samples of public observations, and send random errors back through it.

The second moments of what comes back are those of a squared error's curvature. It needs no labels.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.episode import Episode
from covey.core.model.graph.module import GraphModule
from covey.core.model.mlp import Mlp
from covey.core.values import Array

Records: TypeAlias = list[list[tuple[Tensor, Tensor]]]  # of `recording`, for each dense layer
_SAMPLES, _FEWEST_SAMPLES, _FEWEST_EPISODES = 6000, 32, 5
_MOST_VALUES, _VALUES_AT_ONCE = 2**30, 2**26  # that the samples take on their way through a graph
_MOST_PRODUCTS = 2**34  # samples times trained weights
_WINDOW = 24  # steps of a recurrent policy. As many again come before them, to settle its state


@dataclass(frozen=True)
class Probe:
    """What one batch of samples did in a policy."""

    samples: int
    layers: list[tuple[Tensor, Tensor]]  # each dense one's inputs and errors, a row for each use
    gradient: Array  # [parameters], summed over the samples


def affordable_episodes(module: nn.Module, episodes: Sequence[Episode]) -> Sequence[Episode]:
    """All of them, or for a large graph some that are evenly spaced."""
    if (samples := _affordable_samples(module)) == _SAMPLES:
        return episodes
    most = max(samples // _FEWEST_SAMPLES, _FEWEST_EPISODES)
    return episodes[:: math.ceil(len(episodes) / most) or 1]


def _affordable_samples(module: nn.Module) -> int:
    """How many rows of public data are worth their time in this module."""
    if not isinstance(module, GraphModule):
        return _SAMPLES
    trained = sum(tensor.numel() for tensor in module.parameters())
    most = min(_MOST_VALUES // module.values_per_row, _MOST_PRODUCTS // trained)
    return min(max(most, _FEWEST_SAMPLES), _SAMPLES)


def probes(
    module: Mlp | GraphModule,
    observations: Array,
    lengths: Sequence[int],
    jitter: Array,
    fewest_batches: int = 1,
) -> Iterator[Probe]:
    """Half of the samples are moved by noise with the deviations `jitter`.

    `lengths` are those of the unbroken episodes in `observations`. With none, it is all one.
    """
    rng = np.random.default_rng(0)
    for batch in _batches(module, observations, lengths, jitter, fewest_batches, rng):
        yield _probe(module, batch, rng)


def sampled_outputs(
    module: GraphModule, observations: Array, lengths: Sequence[int], jitter: Array
) -> Array:
    """The outputs [samples, outputs] for the samples of `probes`, which are always the same."""
    outputs = []
    with torch.no_grad():
        for batch in _batches(module, observations, lengths, jitter, 1, np.random.default_rng(0)):
            steps = batch.transpose(0, 1) if module.has_memory else batch[None]
            sequence, _ = module.sequence(steps, module.initial_state(len(batch)))
            outputs.append(sequence[-_WINDOW:].flatten(0, 1))
    return torch.cat(outputs).double().numpy()


def _batches(
    module: Mlp | GraphModule,
    observations: Array,
    lengths: Sequence[int],
    jitter: Array,
    fewest_batches: int,
    rng: np.random.Generator,
) -> Iterator[Tensor]:
    count = _affordable_samples(module)
    if isinstance(module, GraphModule):
        fewest_batches = max(fewest_batches, count * module.values_per_row // _VALUES_AT_ONCE)
    if isinstance(module, GraphModule) and module.has_memory:
        rows = _windows(lengths or [len(observations)], module.stride, count, rng)
    else:
        rows = rng.integers(len(observations), size=count)
    samples = observations[rows]
    samples[::2] += jitter * rng.standard_normal(samples[::2].shape)
    for batch in np.array_split(samples, min(fewest_batches, len(samples))):
        yield torch.tensor(batch, dtype=torch.float32)


def layer_rows(tensors: Sequence[Tensor]) -> Tensor:
    """The inputs or the errors of a dense layer, with a row for each time that it was used."""
    return torch.cat([tensor.detach().reshape(-1, tensor.shape[-1]).float() for tensor in tensors])


def _windows(lengths: Sequence[int], stride: int, count: int, rng: np.random.Generator) -> Array:
    """Rows [windows, steps] that follow each other within one episode."""
    runs = math.ceil(np.median(lengths) / stride)
    steps = max(min(2 * _WINDOW, runs, count), 1)
    ends = np.cumsum(lengths)
    firsts = [
        np.arange(end - length, end - (steps - 1) * stride)
        for end, length in zip(ends, lengths, strict=True)
    ]
    chosen = rng.choice(np.concatenate(firsts), count // min(steps, _WINDOW))
    return np.asarray(chosen[:, None] + stride * np.arange(steps))


def _probe(module: Mlp | GraphModule, samples: Tensor, rng: np.random.Generator) -> Probe:
    recording: AbstractContextManager[Records] = module.recording()
    if isinstance(module, GraphModule) and module.has_memory:
        steps, state = samples.transpose(0, 1), module.initial_state(len(samples))
        with torch.no_grad():
            _, state = module.sequence(steps[:-_WINDOW], state)
        with recording as records:
            outputs = module.sequence(steps[-_WINDOW:], state)[0].flatten(0, 1)
    else:
        with recording as records:
            outputs = module(samples)
    # A task's loss is in units of the output scale, and is the mean over a chunk's actions.
    unit = module.output_scale * math.sqrt(module.chunk)
    errors = torch.tensor(rng.standard_normal(tuple(outputs.shape)) / unit, dtype=torch.float32)
    products = [product for pairs in records for _, product in pairs]
    wanted = [*products, *module.parameters()]
    gradients = iter(torch.autograd.grad(outputs, wanted, errors, materialize_grads=True))
    layers = [
        (layer_rows([inputs for inputs, _ in pairs]), layer_rows([next(gradients) for _ in pairs]))
        for pairs in records
    ]
    return Probe(len(outputs), layers, torch.cat([part.flatten() for part in gradients]).numpy())

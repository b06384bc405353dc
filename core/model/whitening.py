"""A change of coordinates in which a perceptron's gradients have about equal spread.

Clipping and noise treat all directions alike, so they waste least in these coordinates. There may
be fewer coordinates than weights. Training then keeps to a subspace, and takes in less noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from covey.core.errors import InputError
from covey.core.policy.spec import MlpSpec
from covey.core.values import Array


@dataclass(frozen=True)
class Whitening:
    architecture: MlpSpec
    factors: list[tuple[Array, Array]]  # for each layer: [in + 1, k] and [out, m]

    @classmethod
    def from_flat(
        cls, architecture: MlpSpec, ranks: Sequence[tuple[int, int]], flat: Array
    ) -> Self:
        sides = [side for size, out in architecture.layer_sizes for side in (size + 1, out)]
        columns = [rank for pair in ranks for rank in pair]
        fits = len(columns) == len(sides) and np.less_equal(columns, sides).all()
        if not fits or flat.shape != (np.dot(sides, columns),):
            raise InputError("the preconditioner does not fit the policy")
        parts = np.split(flat.astype(np.float32), np.cumsum(np.multiply(sides, columns))[:-1])
        shaped = [part.reshape(*shape) for part, *shape in zip(parts, sides, columns, strict=True)]
        return cls(architecture, list(zip(shaped[::2], shaped[1::2], strict=True)))

    @property
    def ranks(self) -> tuple[tuple[int, int], ...]:
        """How many directions each layer keeps, of its inputs and of its outputs."""
        return tuple((inputs.shape[1], outputs.shape[1]) for inputs, outputs in self.factors)

    @property
    def size(self) -> int:
        return sum(inputs * outputs for inputs, outputs in self.ranks)

    def flat(self) -> Array:
        return np.concatenate([factor.ravel() for pair in self.factors for factor in pair])

    def to_coordinates(self, gradients: Array) -> Array:
        """Map gradients [..., parameters] to [..., size]."""
        parts = []
        layers = self.architecture.split(gradients)
        for (weight, bias), (inputs, outputs) in zip(layers, self.factors, strict=True):
            joined = np.concatenate([weight, bias[..., None]], axis=-1, dtype=np.float32)
            mapped = _product(outputs.T, joined, inputs)
            parts.append(mapped.reshape(*gradients.shape[:-1], inputs.shape[1] * outputs.shape[1]))
        return np.concatenate(parts, axis=-1)

    def to_weights(self, step: Array) -> Array:
        """Map a step [size] to the change in the weights [parameters]."""
        change, start = np.empty(self.architecture.parameters, dtype=np.float32), 0
        layers = self.architecture.split(change)
        for (weight, bias), (inputs, outputs) in zip(layers, self.factors, strict=True):
            shape = outputs.shape[1], inputs.shape[1]
            part = step[start : start + shape[0] * shape[1]]
            start += len(part)
            mapped = _product(outputs, part.astype(np.float32).reshape(shape), inputs.T)
            weight[:], bias[:] = mapped[:, :-1], mapped[:, -1]
        return change


@dataclass(frozen=True)
class Unchanged:
    """The weights' own coordinates, for a run with no preconditioner."""

    size: int
    scales: Array | None = None  # [size]: the unit of each weight, or else one

    def to_coordinates(self, gradients: Array) -> Array:
        return gradients if self.scales is None else gradients * self.scales

    def to_weights(self, step: Array) -> Array:
        return step if self.scales is None else (step * self.scales).astype(np.float32)


def _product(left: Array, middle: Array, right: Array) -> Array:
    """In torch, because NumPy's BLAS threads would fight torch's for the cores."""
    return (torch.from_numpy(left) @ torch.from_numpy(middle) @ torch.from_numpy(right)).numpy()

"""A change of coordinates in which a perceptron's gradients have about equal spread.

Clipping and noise treat all directions alike, so they waste least in these coordinates. The map
is symmetric: it takes a gradient into them, and a step back out.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from covey.core.errors import InputError
from covey.core.policy import Architecture
from covey.core.values import Array


@dataclass(frozen=True)
class Whitening:
    architecture: Architecture
    factors: list[tuple[Array, Array]]  # for each layer: [in + 1, in + 1] and [out, out]

    @classmethod
    def from_flat(cls, architecture: Architecture, flat: Array) -> Self:
        sides = [side for size, out in architecture.layer_sizes for side in (size + 1, out)]
        ends = np.cumsum(np.square(sides))
        if flat.shape != (ends[-1],):
            raise InputError("the preconditioner does not fit the policy")
        parts = np.split(flat.astype(np.float32), ends[:-1])
        squares = [part.reshape(side, side) for part, side in zip(parts, sides, strict=True)]
        return cls(architecture, list(zip(squares[::2], squares[1::2], strict=True)))

    def flat(self) -> Array:
        return np.concatenate([factor.ravel() for pair in self.factors for factor in pair])

    def __call__(self, vectors: Array) -> Array:
        """Apply the map to [..., parameters]."""
        result = np.empty(vectors.shape, dtype=np.float32)
        layers = self.architecture.split(vectors), self.architecture.split(result)
        for (weight, bias), (new_weight, new_bias), pair in zip(*layers, self.factors, strict=True):
            joined = np.concatenate([weight, bias[..., None]], axis=-1, dtype=np.float32)
            # In torch, because NumPy's BLAS threads would fight torch's for the cores.
            inputs, outputs = map(torch.from_numpy, pair)
            mapped = (outputs @ torch.from_numpy(joined) @ inputs).numpy()
            new_weight[:], new_bias[:] = mapped[..., :-1], mapped[..., -1]
        return result

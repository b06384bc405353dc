"""A change of coordinates in which a model's gradients have about equal spread.

Clipping and noise treat all directions alike, so they waste least in these coordinates. There may
be fewer coordinates than weights. Training then keeps to a subspace, and takes in less noise.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from covey.core.errors import InputError
from covey.core.model.blocks import Block, blocks_of, layered_module
from covey.core.model.trainable import model_for
from covey.core.policy.spec import GraphSpec, ModelSpec
from covey.core.values import Array


@dataclass(frozen=True)
class MatrixFactor:
    """Maps one side of a block to as many coordinates as the matrix has columns."""

    matrix: Array  # float32 [side, rank]

    @property
    def coordinates(self) -> int:
        return int(self.matrix.shape[1])

    def flat(self) -> Array:
        return self.matrix.ravel()

    @property
    def transposed(self) -> Self:
        return replace(self, matrix=self.matrix.T)

    def times(self, values: Tensor) -> Tensor:
        """The product `factor @ values`."""
        return torch.from_numpy(self.matrix) @ values

    def after(self, values: Tensor) -> Tensor:
        """The product `values @ factor`."""
        return values @ torch.from_numpy(self.matrix)


@dataclass(frozen=True)
class CompactFactor:
    """`scale * (identity - matrix @ matrix.T)`, for a side too wide to send a square matrix of."""

    matrix: Array  # float32 [side, rank]
    scale: float

    @property
    def coordinates(self) -> int:
        return len(self.matrix)

    def flat(self) -> Array:
        return np.append(self.matrix, np.float32(self.scale))

    @property
    def transposed(self) -> Self:
        return self

    def times(self, values: Tensor) -> Tensor:
        return self.after(values.mT).mT

    def after(self, values: Tensor) -> Tensor:
        matrix = torch.from_numpy(self.matrix)
        return self.scale * (values - values @ matrix @ matrix.T)


Factor: TypeAlias = MatrixFactor | CompactFactor


@dataclass(frozen=True)
class Whitening:
    """It multiplies in torch, because NumPy's BLAS threads would fight torch's for the cores."""

    blocks: Sequence[Block]
    factors: Sequence[tuple[Factor, Factor]]  # for each block: of its columns, and of its rows
    gain: float  # from the model's loss to one in units of its output scale, which the factors suit

    @classmethod
    def of(cls, spec: ModelSpec, factors: Sequence[tuple[Factor, Factor]]) -> Self:
        """`factors` are those of the model's `blocks_of`."""
        module = layered_module(spec)
        return cls(blocks_of(module), factors, module.output_scale**-2 / model_for(spec).loss_scale)

    @classmethod
    def from_flat(
        cls,
        spec: ModelSpec,
        ranks: Sequence[tuple[int, int]],
        flat: Array,
        compact: Collection[int] = (),
    ) -> Self:
        """The inverse of `ranks`, `flat` and `compact`."""
        blocks = blocks_of(layered_module(spec))
        sides = [side for block in blocks for side in (block.columns, block.rows)]
        columns = [rank for pair in ranks for rank in pair]
        fits = len(columns) == len(sides) and np.less_equal(columns, sides).all()
        is_compact = np.isin(np.arange(len(sides)), list(compact))
        if not fits or flat.shape != (np.dot(sides, columns) + is_compact.sum(),):
            raise InputError("the preconditioner does not fit the policy")
        ends = np.cumsum(np.multiply(sides, columns) + is_compact)
        factors: list[Factor] = []
        for position, part in enumerate(np.split(flat.astype(np.float32), ends[:-1])):
            shape = sides[position], columns[position]
            if is_compact[position]:
                factors.append(CompactFactor(part[:-1].reshape(shape), float(part[-1])))
            else:
                factors.append(MatrixFactor(part.reshape(shape)))
        return cls.of(spec, list(zip(factors[::2], factors[1::2], strict=True)))

    @property
    def ranks(self) -> tuple[tuple[int, int], ...]:
        """How many directions each block's two factors hold."""
        return tuple((a.matrix.shape[1], b.matrix.shape[1]) for a, b in self.factors)

    @property
    def compact(self) -> tuple[int, ...]:
        """The positions of the compact factors, among all of them in a row."""
        factors = (factor for pair in self.factors for factor in pair)
        return tuple(i for i, factor in enumerate(factors) if isinstance(factor, CompactFactor))

    @property
    def size(self) -> int:
        return sum(inputs.coordinates * outputs.coordinates for inputs, outputs in self.factors)

    def flat(self) -> Array:
        return np.concatenate([factor.flat() for pair in self.factors for factor in pair])

    def to_coordinates(self, gradients: Array) -> Array:
        """Map gradients [..., parameters] to [..., size]."""
        parts = []
        for block, (inputs, outputs) in zip(self.blocks, self.factors, strict=True):
            matrices = torch.from_numpy(block.read(gradients))
            mapped = inputs.after(outputs.transposed.times(matrices))
            parts.append(mapped.mul_(self.gain).flatten(-2).numpy())
        return np.concatenate(parts, axis=-1)

    def to_weights(self, step: Array) -> Array:
        """Map a step [size] to the change in the weights [parameters]."""
        parameters = sum(block.rows * block.columns for block in self.blocks)
        change, start = np.empty(parameters, dtype=np.float32), 0
        for block, (inputs, outputs) in zip(self.blocks, self.factors, strict=True):
            shape = outputs.coordinates, inputs.coordinates
            part = step[start : start + shape[0] * shape[1]]
            start += len(part)
            matrix = torch.from_numpy(part.astype(np.float32).reshape(shape))
            block.write(change, inputs.transposed.after(outputs.times(matrix)).numpy())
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


def plain_coordinates(spec: ModelSpec) -> Unchanged:
    """Those of a run with no preconditioner. A graph's tensors each move in their own unit."""
    scales = model_for(spec).weight_scales if isinstance(spec, GraphSpec) else None
    return Unchanged(spec.parameters, scales)

"""A model's flat weights as matrices, for a preconditioner that works on one at a time."""

from dataclasses import dataclass
from itertools import accumulate
from math import prod

import numpy as np

from covey.core.errors import InputError
from covey.core.model.graph.module import GraphModule
from covey.core.model.mlp import Mlp
from covey.core.model.trainable import model_for
from covey.core.policy.spec import ModelSpec
from covey.core.values import Array


@dataclass(frozen=True)
class Block:
    """Some of the flat weights, as a matrix [rows, columns]. A bias is its last column."""

    start: int
    rows: int
    inputs: int  # the columns, without the bias
    bias_start: int | None = None
    inputs_first: bool = False  # it is stored as [inputs, rows]

    @property
    def columns(self) -> int:
        return self.inputs + (self.bias_start is not None)

    def read(self, flat: Array) -> Array:
        """The matrices [..., rows, columns] in values [..., parameters]."""
        return np.concatenate(self._views(flat), axis=-1, dtype=np.float32)

    def write(self, flat: Array, matrix: Array) -> None:
        for view, part in zip(self._views(flat), np.hsplit(matrix, [self.inputs]), strict=False):
            view[:] = part

    def _views(self, flat: Array) -> list[Array]:
        values, batch = (
            flat[..., self.start : self.start + self.rows * self.inputs],
            flat.shape[:-1],
        )
        if self.inputs_first:
            weight = values.reshape(*batch, self.inputs, self.rows).swapaxes(-1, -2)
        else:
            weight = values.reshape(*batch, self.rows, self.inputs)
        if self.bias_start is None:
            return [weight]
        return [weight, flat[..., self.bias_start : self.bias_start + self.rows, None]]


def layered_module(spec: ModelSpec) -> Mlp | GraphModule:
    """The module of `model_for`. Raises `InputError` for an installed one, which is opaque."""
    if not isinstance(module := model_for(spec).module, Mlp | GraphModule):
        raise InputError("an installed module cannot be preconditioned")
    return module


def blocks_of(module: Mlp | GraphModule) -> list[Block]:
    """One for each of the module's `dense_layers`, in order, and then one for each other tensor."""
    shapes = [tuple(tensor.shape) for tensor in module.parameters()]
    starts = [0, *accumulate(map(prod, shapes))]
    blocks, others = [], dict(enumerate(shapes))
    for layer in module.dense_layers:
        bias_start = None if layer.bias is None else starts[layer.bias]
        blocks.append(
            Block(starts[layer.weight], layer.outputs, layer.inputs, bias_start, layer.inputs_first)
        )
        del others[layer.weight]
        if layer.bias is not None:
            del others[layer.bias]
    for position, shape in others.items():
        rows = next((size for size in shape if size > 1), 1)
        blocks.append(Block(starts[position], rows, prod(shape) // rows))
    return blocks

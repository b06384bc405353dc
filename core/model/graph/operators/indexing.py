"""Operators that read or write values by their position."""

from math import prod

import torch
from torch import Tensor

from covey.core.model.graph.operators.tensors import Operators, bounded

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _from_start(indices: Tensor, size: int | Tensor) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _slice(
    x: Tensor,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Tensor:
    ranges = axes or range(len(starts)), starts, ends, steps or [1] * len(starts)
    for axis, start, end, step in zip(*ranges, strict=True):
        size = x.shape[axis]
        start, end, step = slice(max(start, -size), end, step).indices(size)
        if step > 0:
            x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, step),)]
        else:
            x = x.index_select(axis, torch.arange(start, min(start, end), step))
    return x


def _gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    chosen = x.index_select(axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return chosen.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


def _flat_positions(indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    strides = torch.tensor([prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return (_from_start(indices, torch.tensor(shape)) * strides).sum(-1)


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    end = batch_dims + indices.shape[-1]
    batch, indexed, rest = prod(x.shape[:batch_dims]), x.shape[batch_dims:end], x.shape[end:]
    bounded((*indices.shape[:-1], *rest))
    positions = _flat_positions(indices, indexed).reshape(batch, -1, 1)
    chosen = x.reshape(batch, prod(indexed), -1).gather(1, positions.expand(-1, -1, prod(rest)))
    return chosen.reshape((*indices.shape[:-1], *rest))


def _scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    positions = _from_start(indices, x.shape[axis])
    if reduction == "none":
        return x.scatter(axis, positions, updates)
    return x.scatter_reduce(axis, positions, updates, _REDUCTIONS[reduction])


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    indexed, width = x.shape[: indices.shape[-1]], prod(x.shape[indices.shape[-1] :])
    positions = _flat_positions(indices, indexed).reshape(-1, 1).expand(-1, width)
    rows, new_rows = x.reshape(-1, width), updates.reshape(-1, width)
    return _scatter_elements(rows, positions, new_rows, reduction=reduction).reshape(x.shape)


def _one_hot(
    indices: Tensor, depth: float | list[float], values: Tensor, *, axis: int = -1
) -> Tensor:
    size = int(depth[0] if isinstance(depth, list) else depth)
    bounded((*indices.shape, size))
    is_hot = _from_start(indices.long(), size)[..., None] == torch.arange(size)
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


OPERATORS: Operators = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "OneHot": _one_hot,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
}

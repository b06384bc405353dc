"""Operators that make tensors, or change their shape or type."""

from math import ceil, prod

import torch
from torch import Tensor
from torch.nn import functional

from covey.core.model.graph.operators.tensors import Operators, bounded, torch_type


def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` apply only to 8-bit floats, which `torch_type` refuses."""
    return x.to(torch_type(to))


def _cast_like(
    x: Tensor, *, dtype: torch.dtype, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    return x.to(dtype)


def _shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64)


def _constant_of_shape(shape: list[int], *, value: Tensor | None = None) -> Tensor:
    bounded(shape)
    return torch.zeros(shape) if value is None else value.reshape(()).expand(shape).clone()


def _range(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1) -> Tensor:
    count = bounded([max(0, ceil((limit.item() - start.item()) / delta.item()))])
    return start + delta * torch.arange(count, dtype=start.dtype)


def _reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    if not allowzero:
        shape = [size or x.shape[axis] for axis, size in enumerate(shape)]
    return x.reshape(shape)


def _flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


def _squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    if axes and any(x.shape[axis] != 1 for axis in axes):
        raise ValueError(f"the axes {axes} of {list(x.shape)} are not all of size one")
    return x.squeeze(axes) if axes else x.squeeze()


def _unsqueeze(x: Tensor, axes: list[int] | int) -> Tensor:
    listed = axes if isinstance(axes, list) else [axes]
    rank = x.ndim + len(listed)
    for axis in sorted(axis % rank for axis in listed):
        x = x.unsqueeze(axis)
    return x


def _transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


def _expand(x: Tensor, shape: list[int]) -> Tensor:
    sizes = [1] * (x.ndim - len(shape)) + shape
    own = [1] * (len(sizes) - x.ndim) + list(x.shape)
    sizes = [old if new == 1 else new for old, new in zip(own, sizes, strict=True)]
    bounded(sizes)
    return x.expand(sizes)


def _tile(x: Tensor, repeats: list[int]) -> Tensor:
    bounded(size * times for size, times in zip(x.shape, repeats, strict=True))
    return x.repeat(repeats) if repeats else x


def _split(
    x: Tensor, split: list[int] | None = None, *, outputs: int, axis: int = 0, num_outputs: int = 0
) -> tuple[Tensor, ...]:
    return tuple(torch.split(x, split or ceil(x.shape[axis] / (num_outputs or outputs)), axis))


def _pad(
    x: Tensor,
    pads: list[int],
    value: Tensor | float | None = None,
    axes: list[int] | None = None,
    *,
    mode: str = "constant",
) -> Tensor:
    count = len(pads) // 2
    for axis, before, after in zip(axes or range(x.ndim), pads[:count], pads[count:], strict=True):
        if not before and not after:
            continue
        x = x.movedim(axis, -1)
        size = x.shape[-1]
        bounded([*x.shape[:-1], before + size + after])
        positions = torch.arange(-before, size + after)
        if mode == "constant":
            fill = torch.as_tensor(0 if value is None else value, dtype=x.dtype).reshape(1)
            x = torch.cat([x, fill.expand(*x.shape[:-1], 1)], -1)
            positions = torch.where((positions < 0) | (positions >= size), size, positions)
        else:  # negative pads cut first
            first, end = max(-before, 0), size + min(after, 0)
            positions = first + _within(positions - first, end - first, mode)
        x = x.index_select(-1, positions)
        x = x.movedim(-1, axis)
    return x


def _within(positions: Tensor, size: int, mode: str) -> Tensor:
    match mode:
        case "edge":
            return positions.clamp(0, size - 1)
        case "wrap":
            return positions % size
        case "reflect":
            return size - 1 - (positions % max(2 * size - 2, 1) - size + 1).abs()
    raise ValueError(f"the mode {mode} is not implemented")


def _trilu(x: Tensor, k: int | list[int] = 0, *, upper: int = 1) -> Tensor:
    diagonal = k[0] if isinstance(k, list) else k
    return x.triu(diagonal) if upper else x.tril(diagonal)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    x = functional.pixel_unshuffle(x, blocksize)
    if mode == "DCR":
        x = torch.unflatten(x, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)
    return x


OPERATORS: Operators = {
    "Cast": _cast,
    "CastLike": _cast_like,
    "Concat": lambda *inputs, axis: torch.cat(inputs, axis),
    "ConstantOfShape": _constant_of_shape,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda x: torch.tensor(x.numel()),
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}

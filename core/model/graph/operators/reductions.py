"""Operators that combine values along axes."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from covey.core.model.graph.operators.tensors import Operators

_Reduce = Callable[[Tensor, list[int]], Tensor]


def _product(x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


_REDUCTIONS: dict[str, _Reduce] = {
    "L1": lambda x, axes: x.abs().sum(axes, keepdim=True),
    "L2": lambda x, axes: torch.linalg.vector_norm(x.float(), dim=axes, keepdim=True),
    "LogSum": lambda x, axes: x.sum(axes, keepdim=True).log(),
    "LogSumExp": lambda x, axes: x.logsumexp(axes, keepdim=True),
    "Max": lambda x, axes: x.amax(axes, keepdim=True),
    "Mean": lambda x, axes: x.float().mean(axes, keepdim=True),
    "Min": lambda x, axes: x.amin(axes, keepdim=True),
    "Prod": _product,
    "Sum": lambda x, axes: x.sum(axes, keepdim=True),
    "SumSquare": lambda x, axes: x.square().sum(axes, keepdim=True),
}


def _reduction(reduce: _Reduce) -> Callable[..., Tensor]:
    def operator(
        x: Tensor,
        axes: list[int] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        if not axes and (noop_with_empty_axes or not x.ndim):
            return reduce(x[None], [0])[0].type_as(x)
        axes = axes or list(range(x.ndim))
        result = reduce(x, axes).type_as(x)
        return result if keepdims else result.squeeze(axes)

    return operator


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def operator(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return operator


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def operator(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return operator


def _hardmax(x: Tensor, axis: int) -> Tensor:
    chosen = x.argmax(axis, keepdim=True).movedim(axis, -1) == torch.arange(x.shape[axis])
    return chosen.movedim(-1, axis).type_as(x)


def _cumulative_sum(
    x: Tensor, axis: int | list[int], *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    x = x.movedim(along := axis[0] if isinstance(axis, list) else axis, -1)
    sums = (x.flip(-1) if reverse else x).cumsum(-1, dtype=x.dtype)
    if exclusive:
        sums = functional.pad(sums[..., :-1], (1, 0))
    return (sums.flip(-1) if reverse else sums).movedim(-1, along)


def _top_k(
    x: Tensor, k: int | list[int], *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Tensor, Tensor]:
    """Always sorted, which is one of the orders that `sorted = 0` allows."""
    values, positions = x.sort(dim=axis, descending=bool(largest), stable=True)
    count = k[0] if isinstance(k, list) else k
    return values.narrow(axis, 0, count), positions.narrow(axis, 0, count)


OPERATORS: Operators = {
    **{f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()},
    "ArgMax": _position(torch.argmax),
    "ArgMin": _position(torch.argmin),
    "CumSum": _cumulative_sum,
    "Hardmax": _along_axis(_hardmax),
    "LogSoftmax": _along_axis(torch.log_softmax),
    "Softmax": _along_axis(torch.softmax),
    "TopK": _top_k,
}

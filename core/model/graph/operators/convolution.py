"""Convolution and pooling, over one to three spatial axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from covey.core.model.graph.operators.tensors import Operators, bounded

_Sizes = list[int] | None
_CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}
_TRANSPOSED = {1: torch.conv_transpose1d, 2: torch.conv_transpose2d, 3: torch.conv_transpose3d}
_MAX_POOLS = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}


@dataclass(frozen=True)
class _Window:
    """How a kernel slides along each spatial axis."""

    strides: list[int]
    dilations: list[int]
    spans: list[int]
    before: list[int]
    after: list[int]

    @classmethod
    def over(
        cls,
        x: Tensor,
        kernel: Sequence[int],
        auto_pad: str,
        dilations: _Sizes,
        pads: _Sizes,
        strides: _Sizes,
    ) -> Self:
        axes = len(kernel)
        strides, dilations, pads = (
            strides or [1] * axes,
            dilations or [1] * axes,
            pads or [0] * 2 * axes,
        )
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
        if auto_pad not in ("NOTSET", "VALID"):
            sizes = zip(x.shape[2:], strides, spans, strict=True)
            totals = [max(0, span - 1 - (size - 1) % stride) for size, stride, span in sizes]
            pads = _halved(totals, auto_pad)
        return cls(strides, dilations, spans, pads[:axes], pads[axes:])

    def overhang(self, x: Tensor, ceil_mode: int) -> list[int]:
        """The further padding for a last, partial window. None may begin in the padding."""
        extra = []
        axes = x.shape[2:], self.strides, self.spans, self.before, self.after
        for size, stride, span, before, after in zip(*axes, strict=True):
            missing = (span - before - size - after) % stride
            counts = ceil_mode and after + missing < span
            extra.append(missing if counts else 0)
        return extra


def _halved(totals: list[int], auto_pad: str) -> list[int]:
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    if auto_pad == "SAME_UPPER":
        return less + more
    if auto_pad in ("SAME_LOWER", "NOTSET"):
        return more + less
    raise ValueError(f"auto_pad = {auto_pad} is not implemented")


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0.0) -> Tensor:
    if not any(before) and not any(after):
        return x
    bounded([*x.shape[:2], *map(sum, zip(x.shape[2:], before, after, strict=True))])
    pairs = reversed(list(zip(before, after, strict=True)))
    return functional.pad(x, [size for pair in pairs for size in pair], value=value)


def _require_kernel(weight: Tensor, kernel_shape: _Sizes) -> None:
    if kernel_shape and kernel_shape != list(weight.shape[2:]):
        raise ValueError(
            f"kernel_shape is {kernel_shape}, and its weights are {list(weight.shape)}"
        )


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: _Sizes = None,
    group: int = 1,
    kernel_shape: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    _require_kernel(weight, kernel_shape)
    window = _Window.over(x, weight.shape[2:], auto_pad, dilations, pads, strides)
    padding = window.before
    if window.before != window.after:
        x, padding = _padded(x, window.before, window.after), [0] * len(padding)
    convolve = _CONVOLUTIONS[len(padding)]
    return convolve(x, weight, bias, window.strides, padding, window.dilations, group)


def _conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: _Sizes = None,
    group: int = 1,
    kernel_shape: _Sizes = None,
    output_padding: _Sizes = None,
    output_shape: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    _require_kernel(weight, kernel_shape)
    window, axes = _Window.over(x, weight.shape[2:], "NOTSET", dilations, pads, strides), x.ndim - 2
    sizes = list(zip(x.shape[2:], window.strides, window.spans, strict=True))
    whole = [(size - 1) * stride + span for size, stride, span in sizes]
    bounded([len(x), weight.shape[1] * group, *whole])
    extra, cuts = output_padding or [0] * axes, window.before + window.after
    if output_shape or auto_pad.startswith("SAME"):
        wanted = (output_shape or [size * stride for size, stride, _ in sizes])[-axes:]
        totals = [size + more - goal for size, more, goal in zip(whole, extra, wanted, strict=True)]
        cuts = _halved([max(total, 0) for total in totals], auto_pad)
        extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
    y = _TRANSPOSED[axes](x, weight, None, window.strides, 0, 0, group, window.dilations)
    after = [more - cut for more, cut in zip(extra, cuts[axes:], strict=True)]
    y = _padded(y, [-cut for cut in cuts[:axes]], after)
    return y if bias is None else y + bias.reshape(-1, *[1] * axes)


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    window = _Window.over(x, kernel_shape, auto_pad, dilations, pads, strides)
    after = list(map(sum, zip(window.after, window.overhang(x, ceil_mode), strict=True)))
    padded = _padded(x.float(), window.before, after, -inf)
    pool = _MAX_POOLS[len(kernel_shape)]
    pooled: Tensor = pool(padded, kernel_shape, window.strides, 0, window.dilations)
    return pooled.type_as(x)


def _average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: _Sizes = None,
    pads: _Sizes = None,
    strides: _Sizes = None,
) -> Tensor:
    window, axes = _Window.over(x, kernel_shape, auto_pad, dilations, pads, strides), x.ndim - 2
    overhang = window.overhang(x, ceil_mode)

    def sums(values: Tensor, padding: float) -> Tensor:
        values = _padded(
            _padded(values, window.before, window.after, padding), [0] * axes, overhang
        )
        for axis in range(axes):
            windows = values.unfold(axis + 2, window.spans[axis], window.strides[axis])
            values = windows[..., :: window.dilations[axis]].sum(-1)
        return values

    if not any(window.before + window.after + overhang):
        return sums(x, 0) / prod(kernel_shape)
    return sums(x, 0) / sums(torch.ones(1, 1, *x.shape[2:]), count_include_pad)


OPERATORS: Operators = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "MaxPool": _max_pool,
}

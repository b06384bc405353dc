"""Normalisation layers. All compute in float32, whatever `stash_type` asks for."""

import torch
from torch import Tensor
from torch.nn import functional

from covey.core.model.graph.operators.tensors import Operators


def _by_channel(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    shape = -1, *[1] * (x.ndim - 2)
    return torch.addcmul(bias.reshape(shape), x, scale.reshape(shape))


def _batch(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
) -> Tensor:
    """`momentum` applies only to the training mode, which is refused."""
    centred = x - mean.reshape(-1, *[1] * (x.ndim - 2))
    return _by_channel(centred, scale * torch.rsqrt(variance + epsilon), bias)


def _in_groups(x: Tensor, groups: int, epsilon: float) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    return functional.layer_norm(grouped, grouped.shape[-1:], eps=epsilon).reshape(x.shape)


def _instance(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return _by_channel(_in_groups(x, x.shape[1], epsilon), scale, bias)


def _group(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor:
    repeats = x.shape[1] // len(scale)  # before opset 21, a group has one scale
    scale, bias = scale.repeat_interleave(repeats), bias.repeat_interleave(repeats)
    return _by_channel(_in_groups(x, num_groups, epsilon), scale, bias)


def _layer(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    y = functional.layer_norm(x, x.shape[axis:], eps=epsilon) * scale
    if bias is not None:
        y = y + bias
    if outputs == 1:
        return y
    variance, mean = torch.var_mean(x, _axes_from(x, axis), correction=0, keepdim=True)
    return y, mean, torch.rsqrt(variance + epsilon)


def _rms(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return x * torch.rsqrt(x.square().mean(_axes_from(x, axis), keepdim=True) + epsilon) * scale


def _lp(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / torch.where(norm > 0, norm, 1)


def _axes_from(x: Tensor, axis: int) -> list[int]:
    return list(range(axis % x.ndim, x.ndim))


OPERATORS: Operators = {
    "BatchNormalization": _batch,
    "GroupNormalization": _group,
    "InstanceNormalization": _instance,
    "LayerNormalization": _layer,
    "LpNormalization": _lp,
    "RMSNormalization": _rms,
}

"""Arithmetic, comparisons and activations. `program` relies on each of them broadcasting."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from covey.core.model.graph.operators.tensors import Operators


def _unary(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: function(x)


def _folded(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    return lambda *inputs: reduce(function, inputs)


def _div(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return torch.fmod(a, b) if fmod else torch.remainder(a, b)


def _clip(
    x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None
) -> Tensor:
    if min is not None:
        x = x.clamp(min=torch.as_tensor(min, dtype=x.dtype))
    return x if max is None else x.clamp(max=torch.as_tensor(max, dtype=x.dtype))


def _is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


def _selu(
    x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return gamma * functional.elu(x, alpha)


def _shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    return torch.where(x.abs() > lambd, x - bias * x.sign(), 0).type_as(x)


def _dropout(
    x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0
) -> tuple[Tensor, Tensor]:
    if training_mode and ratio:
        raise ValueError("it drops values at random; export the policy in evaluation mode")
    return x, torch.ones_like(x, dtype=torch.bool)


_AS_IN_TORCH = """
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsNaN Log Neg Reciprocal
    Relu Round Sigmoid Sign Sin Sinh Sqrt Tan Tanh"""
_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH.split()},
    "HardSwish": functional.hardswish,
    "Mish": functional.mish,
    "Not": torch.logical_not,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "And": torch.logical_and,
    "Div": _div,
    "Equal": torch.eq,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Max": torch.maximum,
    "Min": torch.minimum,
    "Mul": torch.mul,
    "Or": torch.logical_or,
    "Sub": torch.sub,
    "Sum": torch.add,
    "Xor": torch.logical_xor,
}
OPERATORS: Operators = {
    **{name: _unary(function) for name, function in _UNARY.items()},
    **{name: _folded(function) for name, function in _BINARY.items()},
    "Celu": lambda x, *, alpha=1.0: functional.celu(x, alpha),
    "Clip": _clip,
    "Dropout": _dropout,
    "Elu": lambda x, *, alpha=1.0: functional.elu(x, alpha),
    "Gelu": lambda x, *, approximate="none": functional.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, *, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "IsInf": _is_inf,
    "LeakyRelu": lambda x, *, alpha=0.01: functional.leaky_relu(x, alpha),
    "Mean": lambda *inputs: reduce(torch.add, inputs) / len(inputs),
    "Mod": _mod,
    "PRelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "Pow": lambda x, exponent: torch.pow(x, exponent).type_as(x),
    "Selu": _selu,
    "Shrink": _shrink,
    "Swish": lambda x, *, alpha=1.0: x * torch.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, *, alpha=1.0: torch.where(x > alpha, x, 0),
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}

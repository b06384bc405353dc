"""The types in which the interpreter computes, and the largest tensor that it makes."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any, TypeAlias

import torch
from onnx import TensorProto, helper
from torch import Tensor

from covey.core.errors import InputError
from covey.core.model.graph.support import FLOATS
from covey.core.policy.signature import MAX_TENSOR_VALUES
from covey.core.values import Array

Operators: TypeAlias = dict[str, Callable[..., Any]]
_TYPES: dict[int, torch.dtype] = {
    **dict.fromkeys(FLOATS, torch.float32),
    TensorProto.BOOL: torch.bool,
    TensorProto.UINT8: torch.uint8,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
}


def torch_type(onnx_type: int) -> torch.dtype:
    """Every floating-point type is float32."""
    if onnx_type not in _TYPES:
        names = {number: name for name, number in TensorProto.DataType.items()}
        raise InputError(f"tensors of the type {names.get(onnx_type, onnx_type)} cannot train")
    return _TYPES[onnx_type]


def from_array(values: Array) -> Tensor:
    dtype = torch_type(helper.np_dtype_to_tensor_dtype(values.dtype))
    return torch.from_numpy(values.astype("float32" if dtype.is_floating_point else values.dtype))


def bounded(shape: Iterable[int]) -> int:
    """The number of values in a shape. Raises `InputError` if one robot may not have so many."""
    sizes = list(shape)
    if prod(max(size, 1) for size in sizes) > MAX_TENSOR_VALUES:
        raise InputError(
            f"it asks for a tensor of shape {sizes}, and the limit is {MAX_TENSOR_VALUES:,} values"
        )
    return prod(sizes)

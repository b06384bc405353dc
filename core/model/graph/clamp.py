"""The nodes that keep a released policy's actions within a range. They are never trained."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from covey.core.policy.manifest import Range
from covey.core.values import Array

_LOW, _HIGH = "action_range_low", "action_range_high"
_RAW = "action_unclamped"
_STEPS = "action_raised", "action_clamped", "action_zero_or_nan"


def _has_clamp(graph: onnx.GraphProto) -> bool:
    return any(list(node.input) == [_RAW, _LOW] for node in graph.node)


def unclamped(graph: onnx.GraphProto, action: str) -> str:
    """The name of the action before the clamp, if there is one."""
    return _RAW if _has_clamp(graph) else action


def stored_range(graph: onnx.GraphProto, actuators: int) -> Range | None:
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    if not _has_clamp(graph) or _LOW not in tensors or _HIGH not in tensors:
        return None
    low, high = (numpy_helper.to_array(tensors[name]).ravel()[:actuators] for name in (_LOW, _HIGH))
    return Range(low=low.tolist(), high=high.tolist())


def add_clamp(graph: onnx.GraphProto, action: str, action_range: Range, sample: Array) -> None:
    """Clamp the tensor `action`, of which `sample` is one robot's. It may hold a chunk.

    `x - x` is added to the result, so that a NaN or an infinity still gives a NaN.
    """
    _rename(graph, action, _RAW)
    low = _rounded(np.asarray(action_range.low, np.float32), sample.dtype, inwards=1)
    high = _rounded(np.asarray(action_range.high, np.float32), sample.dtype, inwards=-1)
    for name, values in (_LOW, np.minimum(low, high)), (_HIGH, high):
        if sample.shape[-1:] != values.shape:
            values = np.resize(values, sample.shape)
        graph.initializer.append(numpy_helper.from_array(values, name))
    raised, clamped, zero_or_nan = _STEPS
    graph.node.extend(
        [
            helper.make_node("Max", [_RAW, _LOW], [raised]),
            helper.make_node("Min", [raised, _HIGH], [clamped]),
            helper.make_node("Sub", [_RAW, _RAW], [zero_or_nan]),
            helper.make_node("Add", [clamped, zero_or_nan], [action]),
        ]
    )


def remove_clamp(graph: onnx.GraphProto, action: str) -> None:
    if not _has_clamp(graph):
        return
    for node in [node for node in graph.node if {action, *_STEPS}.intersection(node.output)]:
        graph.node.remove(node)
    for tensor in [tensor for tensor in graph.initializer if tensor.name in (_LOW, _HIGH)]:
        graph.initializer.remove(tensor)
    _rename(graph, _RAW, action)


def _rounded(bounds: Array, dtype: np.dtype, inwards: int) -> Array:
    """Bounds in the action's own type, rounded towards the inside of the range."""
    if dtype.kind in "iu":
        whole = inwards * np.ceil(inwards * bounds.astype(np.float64))
        return np.asarray(whole.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)
    with np.errstate(over="ignore"):
        nearest = bounds.astype(dtype)
    outside = inwards * nearest < inwards * bounds
    return np.where(outside, np.nextafter(nearest, dtype.type(inwards * np.inf)), nearest)


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for tensor in graph.initializer:
        if tensor.name == old:
            tensor.name = new
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        node.output[:] = [new if name == old else name for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, old, new)

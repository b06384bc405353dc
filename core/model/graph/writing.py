"""Write trained weights back into the file that they came from, each in its own type."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from covey.core.errors import InputError
from covey.core.model.graph.choice import TrainableGraph
from covey.core.policy.spec import GraphSpec
from covey.core.values import Array


def with_weights(spec: GraphSpec, weights: Array) -> bytes:
    """The spec's file with these flat weights, adapters merged. Unchanged ones keep its bytes."""
    graph = TrainableGraph(spec.require_file())
    adapters, changed = graph.adapters(spec), False
    for name, values in spec.by_name(weights).items():
        old = graph.graph.array(name)
        if adapter := adapters.get(name):
            projection = adapter.projection(spec.policy_sha256)
            values = adapter.merged(graph.values(name), values, projection)
        with np.errstate(over="ignore"):
            new = values.astype(old.dtype)
        if np.array_equal(new.astype(np.float32), graph.values(name), equal_nan=True):
            continue
        if np.isinf(new.astype(np.float32)).any() and np.isfinite(values).all():
            raise InputError(
                f"the trained {name} is too large for {old.dtype}; lower the learning rate"
            )
        _replace(graph.file.model.graph, name, new)
        changed = True
    return bytes(graph.file.model.SerializeToString()) if changed else spec.file


def _replace(graph: onnx.GraphProto, name: str, values: Array) -> None:
    tensor = numpy_helper.from_array(values, name)
    for initializer in graph.initializer:
        if initializer.name == name:
            initializer.CopyFrom(tensor)
    for node in graph.node:
        if node.op_type == "Constant" and name in node.output:
            node.attribute[0].CopyFrom(helper.make_attribute("value", tensor))

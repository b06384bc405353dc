"""A policy as one ONNX file, with its contract in the file's metadata.

The graph is written node by node: torch's exporter takes seconds and embeds source paths, so the
same weights would have different hashes on different machines.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from covey.core.errors import InputError, prefixed
from covey.core.policy.manifest import Range
from covey.core.policy.spec import Activation, MlpSpec, Policy
from covey.core.runtime import INPUT, METADATA_KEY, OUTPUT, PolicyHeader, PolicyRuntime
from covey.core.values import Array

OPERATORS: dict[Activation, str] = {
    "elu": "Elu",
    "relu": "Relu",
    "tanh": "Tanh",
    "selu": "Selu",
    "leaky_relu": "LeakyRelu",
}
OPSET = 17
_IR_VERSION = 8
_LOW, _HIGH = "action_range_low", "action_range_high"


def to_onnx(policy: Policy) -> bytes:
    architecture = policy.architecture
    nodes: list[onnx.NodeProto] = []
    constants: list[TensorProto] = []

    def constant(name: str, value: object, dtype: type = np.float32) -> str:
        constants.append(numpy_helper.from_array(np.asarray(value, dtype=dtype), name))
        return name

    def apply(operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"{operator.lower()}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    value = apply("Sub", INPUT, constant("input_offset", architecture.input_offset))
    value = apply("Mul", value, constant("input_scale", architecture.input_scale))
    for index, (weight, bias) in enumerate(architecture.split(policy.weights)):
        if index and architecture.activation == "silu":
            value = apply("Mul", value, apply("Sigmoid", value))
        elif index:
            value = apply(OPERATORS[architecture.activation], value)
        layer = constant(f"weight_{index}", weight), constant(f"bias_{index}", bias)
        value = apply("Gemm", value, *layer, transB=1)
    if architecture.squash:
        value = apply("Tanh", value)
    value = apply("Mul", value, constant("output_scale", architecture.output_scale))
    if architecture.residual:
        held = constant("held_columns", np.arange(architecture.outputs), np.int64)
        value = apply("Add", value, apply("Gather", INPUT, held, axis=1))
    if (limit := policy.contract.action_limit) is not None:
        apply("Clip", value, constant("lowest", -limit), constant("highest", limit))
    nodes[-1].output[0] = OUTPUT

    graph = helper.make_graph(
        nodes,
        "policy",
        [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", architecture.inputs])],
        [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", architecture.outputs])],
        constants,
    )
    model = helper.make_model(
        graph,
        producer_name="covey",
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    if policy.action_range:
        _clamp(model.graph, policy.action_range)
    return with_header(model, PolicyHeader(contract=policy.contract, architecture=architecture))


def with_header(model: onnx.ModelProto, header: PolicyHeader) -> bytes:
    """The model's file with this header. Its other metadata stays."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, metadata | {METADATA_KEY: header.model_dump_json()})
    return bytes(model.SerializeToString())


def with_action_range(data: bytes, action_range: Range) -> bytes:
    """Make any policy's ONNX file clamp its actions. One that does already is left as it is."""
    model = onnx.load_model_from_string(data)
    if any(tensor.name == _LOW for tensor in model.graph.initializer):
        return data
    _clamp(model.graph, action_range)
    return bytes(model.SerializeToString())


def from_onnx(data: bytes) -> Policy:
    """Read back a file that `to_onnx` wrote."""
    header = PolicyRuntime(data).header
    if not isinstance(header.architecture, MlpSpec):
        raise InputError("a policy from a factory cannot be read back; name the factory instead")
    graph = onnx.load_model_from_string(data).graph
    require_one_file(graph)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights, action_range = _weights(header.architecture, constants), None
    if _LOW in constants:
        action_range = Range(low=constants[_LOW].tolist(), high=constants[_HIGH].tolist())
    return Policy(header.contract, header.architecture, weights, action_range)


def require_one_file(graph: onnx.GraphProto) -> None:
    """Refuse weights that are kept elsewhere, which onnx would read from the working directory."""
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in attributes:
        require_one_file(attribute.g)
    tensors = *graph.initializer, *(attribute.t for attribute in attributes)
    if any(tensor.data_location == tensor.EXTERNAL for tensor in tensors):
        raise InputError(
            "its weights are in a second file; join the two with `covey policy import`"
        )


def read_policy(path: Path) -> Policy:
    with prefixed(path):
        return from_onnx(path.read_bytes())


def _clamp(graph: onnx.GraphProto, action_range: Range) -> None:
    """Add `x - x` to the clamped action, so that a NaN or an infinity still gives a NaN."""
    raw = "action_unclamped"
    for node in graph.node:
        node.input[:] = [raw if name == OUTPUT else name for name in node.input]
        node.output[:] = [raw if name == OUTPUT else name for name in node.output]
    for name, bounds in (_LOW, action_range.low), (_HIGH, action_range.high):
        graph.initializer.append(numpy_helper.from_array(np.asarray(bounds, np.float32), name))
    graph.node.extend(
        [
            helper.make_node("Max", [raw, _LOW], ["action_raised"]),
            helper.make_node("Min", ["action_raised", _HIGH], ["action_clamped"]),
            helper.make_node("Sub", [raw, raw], ["action_zero_or_nan"]),
            helper.make_node("Add", ["action_clamped", "action_zero_or_nan"], [OUTPUT]),
        ]
    )


def _weights(architecture: MlpSpec, constants: dict[str, Array]) -> Array:
    flat = np.empty(architecture.parameters, dtype=np.float32)
    for index, (weight, bias) in enumerate(architecture.split(flat)):
        weight[:], bias[:] = constants[f"weight_{index}"], constants[f"bias_{index}"]
    return flat

"""A policy as one ONNX file, with its contract in the file's metadata.

A perceptron's graph is written node by node: torch's exporter takes seconds and embeds source
paths, so the same weights would have different hashes on different machines.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from covey.core.errors import InputError, prefixed
from covey.core.model.graph import clamp
from covey.core.model.graph.choice import graph_spec
from covey.core.model.graph.structure import ParsedPolicy
from covey.core.model.graph.writing import with_weights
from covey.core.policy.formats import refuse_other_paths
from covey.core.policy.manifest import Range
from covey.core.policy.spec import Activation, FactorySpec, GraphSpec, MlpSpec, Policy, Trainable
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
EVERY_WEIGHT = Trainable()


def to_onnx(policy: Policy) -> bytes:
    """A policy's file. A user's graph gets its weights back, and stays as it was otherwise."""
    if isinstance(policy.architecture, GraphSpec):
        return _graph_file(policy, policy.architecture)
    if isinstance(policy.architecture, FactorySpec):
        return _factory_file(policy, policy.architecture)
    return _perceptron_file(policy, policy.architecture)


def _factory_file(policy: Policy, spec: FactorySpec) -> bytes:
    """A module that takes only the observation needs no signature."""
    from covey.core.model import factory  # it loads torch

    signature = policy.signature or factory.signature_of(spec, policy.contract)
    header = PolicyHeader(contract=policy.contract, architecture=spec)
    if policy.signature or spec.inputs != (INPUT,):
        header = header.model_copy(update={"format": 2, "signature": signature})
    model = factory.traced(spec, policy.weights, signature.inputs[0].shape[-1], OPSET)
    data = with_header(model, header)
    return with_action_range(data, policy.action_range) if policy.action_range else data


def _graph_file(policy: Policy, spec: GraphSpec) -> bytes:
    data = with_weights(spec, policy.weights)
    if (file := ParsedPolicy.parse(data)).contract != policy.contract:
        data = with_header(file.model, file.header.model_copy(update={"contract": policy.contract}))
    if policy.action_range == action_range_of(data):
        return data
    return with_action_range(data, policy.action_range)


def _perceptron_file(policy: Policy, architecture: MlpSpec) -> bytes:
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
    if (limit := policy.contract.action_limit) is not None and not policy.contract.choices:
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
        sample = np.zeros(architecture.outputs, np.float32)
        clamp.add_clamp(model.graph, OUTPUT, policy.action_range, sample)
    header = PolicyHeader(contract=policy.contract, architecture=architecture)
    if policy.signature:
        header = header.model_copy(update={"format": 2, "signature": policy.signature})
    return with_header(model, header)


def with_header(model: onnx.ModelProto, header: PolicyHeader) -> bytes:
    """The model's file with this header. Its other metadata stays."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, metadata | {METADATA_KEY: header.model_dump_json()})
    return bytes(model.SerializeToString())


def with_action_range(data: bytes, action_range: Range | None) -> bytes:
    """Make any policy's ONNX file clamp its actions to this range, in place of any that it had.

    The tensors keep their names. A policy that chooses between discrete actions is left as it is.
    """
    runtime, model = PolicyRuntime(data), onnx.load_model_from_string(data)
    contract, action = runtime.header.contract, runtime.signature.action
    if contract.choices:
        return data
    require_one_file(model.graph)
    before = clamp.stored_range(model.graph, len(contract.actuators))
    clamp.remove_clamp(model.graph, action)
    if action_range:
        if len(action_range.low) != len(contract.actuators):
            raise InputError("the action range needs one value for each actuator")
        clamp.add_clamp(model.graph, action, action_range, runtime.sample_output)
    if clamp.stored_range(model.graph, len(contract.actuators)) == before:
        return data
    return bytes(model.SerializeToString())


def action_range_of(data: bytes) -> Range | None:
    """The range to which `with_action_range` made a policy's file clamp its actions."""
    file = ParsedPolicy.parse(data)
    require_one_file(file.model.graph)
    return clamp.stored_range(file.model.graph, len(file.contract.actuators))


def from_onnx(data: bytes, trainable: Trainable = EVERY_WEIGHT) -> Policy:
    """A policy's file as something to train, with the weights that `trainable` chooses.

    Raises `InputError`, with the reason, if the graph cannot train. Such a policy can still be
    released, so use `PolicyRuntime` where only the contract is needed.
    """
    header, action_range = PolicyRuntime(data).header, action_range_of(data)
    if isinstance(spec := header.architecture, FactorySpec):
        from covey.core.model import factory  # it loads torch

        if trainable != EVERY_WEIGHT:
            raise InputError(
                f"{spec.factory.name} is an installed module, which trains the parameters that "
                "require gradients; leave out `trainable`"
            )
        weights = factory.weights_in(spec, onnx.load_model_from_string(data).graph)
        return Policy(header.contract, spec, weights, action_range, header.signature)
    if not isinstance(header.architecture, MlpSpec) or trainable != EVERY_WEIGHT:
        return Policy(header.contract, *graph_spec(data, trainable), action_range)
    graph = onnx.load_model_from_string(data).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    weights = _weights(header.architecture, constants)
    return Policy(header.contract, header.architecture, weights, action_range, header.signature)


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


def read_policy(path: Path, trainable: Trainable = EVERY_WEIGHT) -> Policy:
    with prefixed(path):
        refuse_other_paths(path)
        return from_onnx(path.read_bytes(), trainable)


def _weights(architecture: MlpSpec, constants: dict[str, Array]) -> Array:
    flat = np.empty(architecture.parameters, dtype=np.float32)
    for index, (weight, bias) in enumerate(architecture.split(flat)):
        weight[:], bias[:] = constants[f"weight_{index}"], constants[f"bias_{index}"]
    return flat

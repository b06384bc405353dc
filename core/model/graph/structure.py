"""A policy's ONNX file as a graph: its stored tensors, and the nodes that matter, in order."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any, Self

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError
from onnx import NodeProto, TensorProto, helper, numpy_helper

from covey.core.errors import InputError
from covey.core.model.graph.clamp import unclamped
from covey.core.policy.contract import PolicyContract
from covey.core.policy.signature import GraphInput, Signature
from covey.core.policy.spec import MlpSpec
from covey.core.runtime import INPUT, METADATA_KEY, OUTPUT, PolicyHeader
from covey.core.system.files import parse
from covey.core.values import Array

STANDARD_DOMAINS = "", "ai.onnx"
# Operators that keep the values of their first input, and their order.
RESHAPES = frozenset({"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
# Operators that only select, repeat or rearrange values.
MOVES = RESHAPES | {"Concat", "Expand", "Gather", "Slice", "Split", "Tile", "Transpose"}
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})
_LITERALS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class PrunedGraph:
    """The part of a model that computes `outputs` from `inputs`. It reads no other file."""

    def __init__(
        self, model: onnx.ModelProto, inputs: Collection[str], outputs: Collection[str]
    ) -> None:
        self.model, self.inputs, self.outputs = model, list(inputs), list(outputs)
        versions = (use.version for use in model.opset_import if use.domain in STANDARD_DOMAINS)
        self.opset = max(versions, default=0)
        self.stored = stored_tensors(model.graph)
        for name in inputs:
            self.stored.pop(name, None)
        self.nodes = ordered(model.graph.node, {*inputs, *self.stored}, outputs)
        self.producers = {name: node for node in self.nodes for name in node.output if name}
        self.varying = set(inputs)  # the values that depend on what the robot sees
        for node in self.nodes:
            if self.varying.intersection(values_read(node)):
                self.varying.update(filter(None, node.output))

    def array(self, name: str) -> Array:
        return to_array(self.stored[name])


@dataclass(frozen=True)
class ParsedPolicy:
    """A parsed policy. Editing `model` does not change the bytes that it came from."""

    model: onnx.ModelProto
    header: PolicyHeader

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            model = onnx.load_model_from_string(data)
            if model.functions:
                model = onnx.inliner.inline_local_functions(model)
        except (DecodeError, RuntimeError, onnx.checker.ValidationError) as error:
            raise InputError(f"the policy is not a valid ONNX file: {error}") from None
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if METADATA_KEY not in metadata:
            raise InputError(
                "the ONNX file has no policy contract; convert it with `covey policy import`"
            )
        return cls(model, parse(PolicyHeader, metadata[METADATA_KEY], "the ONNX file's metadata"))

    @property
    def contract(self) -> PolicyContract:
        return self.header.contract

    @cached_property
    def signature(self) -> Signature:
        if self.header.signature:
            return self.header.signature
        tensors = [tensor for tensor in self.model.graph.input if tensor.name == INPUT]
        widths = [dim.dim_value for tensor in tensors for dim in tensor.type.tensor_type.shape.dim]
        width = widths[-1] if widths and widths[-1] > 0 else self.contract.observation_size
        inputs = (GraphInput(name=INPUT, shape=(1, width)),)
        return Signature(inputs=inputs, action=OUTPUT, scaled=False, batched=True)

    def graph(self) -> PrunedGraph:
        """What trains. Its outputs are the action, or the scores for it, and then the state."""
        state = self.signature.state
        inputs = [tensor.name for tensor in self.signature.inputs] + [part.input for part in state]
        return PrunedGraph(
            self.model, inputs, [self._trained_output(), *(part.output for part in state)]
        )

    def _trained_output(self) -> str:
        producers = {name: node for node in self.model.graph.node for name in node.output}

        def before(name: str, operators: Collection[str]) -> str:
            passed = set()
            while name in producers and name not in passed:
                passed.add(name)
                if producers[name].op_type in operators and producers[name].input:
                    name = producers[name].input[0]
            return name

        action = unclamped(self.model.graph, self.signature.action)
        if isinstance(self.header.architecture, MlpSpec):
            return before(action, {"Clip"})  # the action limit
        index = before(action, RESHAPES)
        if (scores := before(index, {"ArgMax"})) != index and self.contract.choices:
            return before(scores, {"Softmax"})  # a loss takes logits, which rank alike
        return action


def stored_tensors(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    """The initializers and the values of Constant nodes."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1:
            attribute = node.attribute[0]
            if attribute.name == "value":
                stored[node.output[0]] = attribute.t
            elif attribute.name in _LITERALS:
                literal = np.array(helper.get_attribute_value(attribute), _LITERALS[attribute.name])
                stored[node.output[0]] = numpy_helper.from_array(literal)
    return stored


def to_array(tensor: TensorProto) -> Array:
    if tensor.data_location == TensorProto.EXTERNAL:
        raise InputError(
            "its weights are in a second file; join the two with `covey policy import`"
        )
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"its tensor {tensor.name} is damaged: {error}") from None


def ordered(
    nodes: Iterable[NodeProto], known: Collection[str], outputs: Iterable[str]
) -> list[NodeProto]:
    """The nodes that `outputs` need, each after those that it reads."""
    listed = list(nodes)
    positions = {name: index for index, node in enumerate(listed) for name in node.output}

    def makers(names: Iterable[str]) -> list[int]:
        wanted = [name for name in names if name not in known]
        if missing := [name for name in wanted if name not in positions]:
            raise InputError(f"nothing in its graph gives the tensor {missing[0]}")
        return [positions[name] for name in wanted]

    needs: dict[int, list[int]] = {}
    waiting = makers(outputs)
    while waiting:
        if (index := waiting.pop()) not in needs:
            needs[index] = makers(names_read(listed[index]))
            waiting += needs[index]
    if all(other < index for index, others in needs.items() for other in others):
        return [listed[index] for index in sorted(needs)]
    try:
        return [listed[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise InputError("its graph has a cycle; export it again") from None


def branches(node: NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_read(node: NodeProto) -> Iterator[str]:
    """A node's inputs, and what its branches take from the graph around them."""
    yield from filter(None, node.input)
    for branch in branches(node):
        own = {name for inner in branch.node for name in inner.output}
        own |= {tensor.name for tensor in branch.initializer}
        own |= {tensor.name for tensor in branch.input}
        for inner in branch.node:
            yield from (name for name in names_read(inner) if name not in own)


def values_read(node: NodeProto) -> list[str]:
    """The inputs whose values matter, and not just their shape or type."""
    if node.op_type in ("Shape", "Size"):
        return []
    return list(node.input[:1] if node.op_type == "CastLike" else names_read(node))


def attributes(node: NodeProto) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(part) for part in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {field.name: plain(helper.get_attribute_value(field)) for field in node.attribute}


def describe(node: NodeProto) -> str:
    return f"the {node.op_type} node {node.name or ', '.join(node.output)}"

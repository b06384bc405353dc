"""Find what makes a graph give other numbers on another run, or on another processor."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import ModelProto, NodeProto, TensorProto

from covey.core.policy.signature import Signature

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
    "Sampling",
}
_QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"}
_HALF = TensorProto.FLOAT16, TensorProto.BFLOAT16


def random_operators(file: bytes, signature: Signature) -> list[str]:
    """The random operators that the action or state depends on. Other outputs may be samples."""
    model = onnx.load_model_from_string(file)
    producers = {name: node for node in model.graph.node for name in node.output if name}
    needed, names = [signature.action, *(state.output for state in signature.state)], set()
    while needed:
        if node := producers.pop(needed.pop(), None):
            for inner in _with_inner_nodes(model, [node]):
                needed += [*inner.input, *(out.name for a in inner.attribute for out in a.g.output)]
                if inner.op_type in _RANDOM:
                    names.add(inner.op_type)
                elif inner.op_type == "Dropout" and not _is_off(inner, model, inner is node):
                    names.add("Dropout in training mode")
    return sorted(names)


def has_low_precision(file: bytes) -> bool:
    """Whether any of it is computed in half precision, or quantised."""
    model = onnx.load_model_from_string(file)
    nodes = list(_with_inner_nodes(model, model.graph.node))
    types = [tensor.type.tensor_type.elem_type for tensor in model.graph.input]
    for node in nodes:
        if node.op_type == "Cast":
            types += [attribute.i for attribute in node.attribute if attribute.name == "to"]
    return any(kind in _HALF for kind in types) or any(n.op_type in _QUANTISING for n in nodes)


def _with_inner_nodes(model: ModelProto, nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """These nodes, and those of their branches, loops and functions."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _with_inner_nodes(model, attribute.g.node)
        for function in model.functions:
            if (function.domain, function.name) == (node.domain, node.op_type):
                yield from _with_inner_nodes(model, function.node)


def _is_off(dropout: NodeProto, model: ModelProto, is_top_level: bool) -> bool:
    """Whether its training mode is absent, or is a constant of the main graph that is false."""
    if len(dropout.input) < 3 or not (mode := dropout.input[2]):
        return True
    inputs = {tensor.name for tensor in model.graph.input}
    stored = [tensor for tensor in model.graph.initializer if tensor.name == mode]
    for node in model.graph.node:
        if node.op_type == "Constant" and mode in node.output:
            stored += [attribute.t for attribute in node.attribute]
    if not (is_top_level and stored) or mode in inputs:
        return False
    return not any(any(tensor.raw_data) or any(tensor.int32_data) for tensor in stored)

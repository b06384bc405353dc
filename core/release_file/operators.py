"""Find what makes a graph give other numbers on another run, or on another processor."""

from collections.abc import Collection, Iterable, Iterator

import onnx
from onnx import ModelProto, NodeProto, TensorProto

_RANDOM = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_QUANTISING = {"QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeLSTM"}
_HALF = TensorProto.FLOAT16, TensorProto.BFLOAT16


def random_operators(file: bytes, outputs: Collection[str]) -> list[str]:
    """The random operators that these outputs depend on. Other outputs may be samples."""
    model, needed, names = onnx.load_model_from_string(file), set(outputs), set()
    for node in reversed(model.graph.node):  # ONNX lists each node after those that it reads
        if needed.intersection(node.output):
            for inner in _with_inner_nodes(model, [node]):
                needed.update(filter(None, inner.input))
                names.add(inner.op_type)
    return sorted(names & _RANDOM)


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

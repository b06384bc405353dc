"""The trained dense layers of a graph, for a preconditioner that works layer by layer."""

from dataclasses import dataclass

from covey.core.model.graph.choice import TrainableGraph, Weight
from covey.core.model.graph.structure import attributes
from covey.core.policy.spec import GraphSpec


@dataclass(frozen=True)
class DenseLayer:
    """A Gemm or MatMul whose matrix trains. With a rank, it stands for the layer's adapter."""

    weight: int  # its position in `GraphSpec.tensors`, and in the module's parameters
    bias: int | None
    inputs: int
    outputs: int
    inputs_first: bool  # the matrix is stored as [inputs, outputs], and not [outputs, inputs]
    product: str  # the name of the node's output


def dense_layers(graph: TrainableGraph, spec: GraphSpec) -> list[DenseLayer]:
    """Those whose matrix and bias are whole tensors, which no other layer shares."""
    biases = {}
    weights = [graph.weights[tensor.name] for tensor in spec.tensors]
    for position, weight in enumerate(weights):
        if weight.role == "bias" and _is_whole(weight):
            use = weight.uses[0]
            biases[(use.follows or use.layer).output[0]] = position
    layers = []
    for position, weight in enumerate(weights):
        use, shape = weight.uses[0], spec.tensors[position].shape
        node, settings = use.layer, attributes(use.layer)
        is_dense = node.op_type in ("Gemm", "MatMul") and use.path[0][1] == 1
        is_plain = settings.get("alpha", 1) == settings.get("beta", 1) == 1
        if not (is_dense and is_plain and _is_whole(weight) and len(weight.shape) == 2):
            continue
        if settings.get("transA") or node.input[0] not in graph.graph.varying:
            continue
        inputs_first = use.is_stored_inputs_first and not spec.rank
        inputs, outputs = shape if inputs_first else shape[::-1]
        bias = biases.get(node.output[0])
        if bias is not None and weights[bias].shape not in ((outputs,), (1, outputs)):
            bias = None
        layers.append(DenseLayer(position, bias, inputs, outputs, inputs_first, node.output[0]))
    return layers


def _is_whole(weight: Weight) -> bool:
    between = weight.uses[0].path[1:]
    is_direct = all(node.op_type in ("Cast", "Identity", "Transpose") for node, _ in between)
    return is_direct and len(weight.uses) == 1

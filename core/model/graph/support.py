"""Which graphs the interpreter can run, known without torch. A test holds `operators` to this."""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import NodeProto, TensorProto

from covey.core.model.graph.structure import (
    MOVES,
    RECURRENT,
    STANDARD_DOMAINS,
    PrunedGraph,
    attributes,
    branches,
)

OLDEST_OPSET = 9
FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE
_REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
REDUCTIONS = frozenset(f"Reduce{kind}" for kind in _REDUCTIONS.split())
NORMALISATIONS = frozenset(
    f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer", "RMS")
)
LAYERS = RECURRENT | {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"}
_WITHOUT_GRADIENT = """
    And ArgMax ArgMin Ceil ConstantOfShape Equal Floor Greater GreaterOrEqual Hardmax IsInf IsNaN
    Less LessOrEqual Not OneHot Or Range Round Shape Sign Size Xor"""
WITHOUT_GRADIENT = frozenset(_WITHOUT_GRADIENT.split())
_OTHERS = """
    Abs Acos Acosh Add Asin Asinh Atan Atanh Attention AveragePool Celu Clip Cos Cosh CumSum
    DepthToSpace Div Dropout Elu Erf Exp GatherElements GatherND Gelu GlobalAveragePool
    GlobalMaxPool HardSigmoid HardSwish If LeakyRelu Log LogSoftmax LpNormalization Max MaxPool Mean
    Min Mish Mod Mul Neg PRelu Pad Pow Reciprocal Relu Resize RotaryEmbedding ScatterElements
    ScatterND Selu Shrink Sigmoid Sin Sinh Softmax Softplus Softsign SpaceToDepth Sqrt Sub Sum Swish
    Tan Tanh ThresholdedRelu TopK Trilu Where"""
SUPPORTED = MOVES.union(REDUCTIONS, NORMALISATIONS, LAYERS, WITHOUT_GRADIENT, _OTHERS.split())

# The inputs that set a shape or a mode, by position. They may not depend on the observation.
SETTINGS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(REDUCTIONS, (1,)),
    **dict.fromkeys(["CumSum", "Expand", "OneHot", "Reshape", "Split", "Squeeze"], (1,)),
    **dict.fromkeys(["Tile", "TopK", "Trilu", "Unsqueeze"], (1,)),
    **dict.fromkeys(RECURRENT, (4,)),
    "ConstantOfShape": (0,),
    "Dropout": (1, 2),
    "If": (0,),
    "Pad": (1, 3),
    "Resize": (1, 2, 3),
    "Slice": (1, 2, 3, 4),
}
# Attributes of which only these values are implemented. One with a single value is no argument.
LIMITED: dict[str, dict[str, tuple[Any, ...]]] = {
    **{operator: {"layout": (0,)} for operator in RECURRENT},
    "Attention": {"left_window_size": (-1,), "right_window_size": (-1,)},
    "BatchNormalization": {"training_mode": (0,)},
    "MaxPool": {"storage_order": (0,)},
    "Pad": {"mode": ("constant", "edge", "reflect", "wrap")},
    "Resize": {
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
        "coordinate_transformation_mode": (
            *("align_corners", "asymmetric", "half_pixel", "half_pixel_symmetric"),
            *("pytorch_half_pixel", "tf_half_pixel_for_nn"),
        ),
    },
    **{
        operator: {"reduction": ("none", "add", "mul", "max", "min")}
        for operator in ("ScatterElements", "ScatterND")
    },
}
# The activations that a recurrent layer may name, and the arguments that each takes from its lists.
ACTIVATIONS = {
    **dict.fromkeys(["Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


def obstacles(graph: PrunedGraph) -> list[str]:
    """All that keeps the interpreter from running a graph, each as a noun phrase."""
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= graph.opset <= newest:
        return [f"opset {graph.opset} (those from {OLDEST_OPSET} to {newest} train)"]
    return sorted({fault for node in graph.nodes for fault in _faults(node, graph)})


def _faults(node: NodeProto, graph: PrunedGraph) -> Iterator[str]:
    operator = node.op_type
    if node.domain not in STANDARD_DOMAINS:
        yield f"the operator {node.domain}.{operator}"
        return
    if operator not in SUPPORTED or not onnx.defs.has(operator, graph.opset):
        yield f"the operator {operator}"
        return
    schema = onnx.defs.get_schema(operator, graph.opset)
    if not schema.min_input <= len(node.input) <= schema.max_input or not node.output:
        yield f"{operator} with {len(node.input)} inputs and {len(node.output)} outputs"
    for name, value in attributes(node).items():
        if name not in schema.attributes or value not in LIMITED.get(operator, {}).get(
            name, [value]
        ):
            yield f"{operator} with {name} = {value}"
    for name in attributes(node).get("activations", ()):
        if name.lower() not in map(str.lower, ACTIVATIONS):
            yield f"{operator} with the activation {name}"
    if operator in ("BatchNormalization", "MaxPool") and any(node.output[1:]):
        yield f"{operator} with more than one output"
    if operator == "Attention" and any(node.input[6:]):
        yield "Attention with nonpad_kv_seqlen"
    if operator == "Resize" and graph.opset < 11:
        yield "Resize before opset 11"
    fixed = SETTINGS.get(operator, ()) + ((1, 2, 3, 7) if operator in RECURRENT else ())
    for position, name in enumerate(node.input):
        if position in fixed and name in graph.varying:
            yield f"{operator} whose {schema.inputs[position].name} depends on the observation"
    for branch in branches(node):
        for inner in branch.node:
            if inner.op_type in LAYERS | NORMALISATIONS:
                yield f"{inner.op_type} inside {operator}"
            elif inner.op_type != "Constant":
                yield from _faults(inner, graph)

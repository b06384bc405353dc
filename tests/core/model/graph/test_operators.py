import inspect
import warnings
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from covey.core.errors import InputError
from covey.core.inference.session import open_session
from covey.core.model.graph import support
from covey.core.model.graph.interpreter import Interpreter, keyword
from covey.core.model.graph.operators.table import OPERATORS
from covey.core.model.graph.operators.tensors import from_array
from covey.core.model.graph.program import Program
from covey.core.model.graph.structure import RECURRENT, PrunedGraph


def interpreted(model, feeds):
    """The second of two rows. Shapes, modes and recurrent weights become constants."""
    fixed = set()
    for node in model.graph.node:
        weights = (1, 2, 3, 7) if node.op_type in RECURRENT else ()
        positions = support.SETTINGS.get(node.op_type, ()) + weights
        fixed |= {
            name for i, name in enumerate(node.input) if i in positions or node.op_type == "Range"
        }
    model = onnx.ModelProto.FromString(model.SerializeToString())
    stored = [numpy_helper.from_array(np.asarray(feeds[name]), name) for name in fixed & set(feeds)]
    model.graph.initializer.extend(stored)
    samples = {name: from_array(np.asarray(x)) for name, x in feeds.items() if name not in fixed}
    graph = PrunedGraph(model, samples, [output.name for output in model.graph.output])
    if faults := support.obstacles(graph):
        raise InputError(", ".join(faults))
    interpreter = Interpreter(graph, samples, {})
    rows = {
        name: torch.stack([torch.zeros_like(x) if x.is_floating_point() else x, x])
        for name, x in samples.items()
    }
    outputs = Program(interpreter, rows, graph.outputs)(rows, interpreter.constants, 2)
    return [outputs[name][1].numpy() for name in graph.outputs]


def one_node(operator, inputs, outputs=1, opset=19, **attributes):
    feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, **attributes)],
        "test",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results],
    )
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def assert_as_onnxruntime(*arguments, **attributes):
    model, feeds = one_node(*arguments, **attributes)
    expected = open_session(model.SerializeToString()).run(None, feeds)
    for ours, theirs in zip(interpreted(model, feeds), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 2e-5, err_msg=str(attributes), strict=True)


@pytest.fixture(params=range(12))
def rng(request):
    return np.random.default_rng(request.param)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def pick(rng, *options):
    return options[rng.integers(len(options))]


def window(rng, axes):
    """A kernel, and attributes for how it slides."""
    kernel = rng.integers(2, 4, axes).tolist()
    attributes = {"strides": rng.integers(1, 3, axes).tolist(), "kernel_shape": kernel}
    if rng.random() < 0.4:
        return kernel, attributes | {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")}
    pads, dilations = rng.integers(0, 2, 2 * axes).tolist(), rng.integers(1, 3, axes).tolist()
    return kernel, attributes | {"pads": pads, "dilations": dilations}


def test_convolutions_agree_with_onnxruntime(rng):
    for axes in 1, 2, 3:
        (kernel, attributes), group = window(rng, axes), pick(rng, 1, 2, 4)
        x = normal(rng, 2, 4, *rng.integers(6, 9, axes))
        inputs = [x, normal(rng, 4, 4 // group, *kernel), normal(rng, 4)]
        assert_as_onnxruntime("Conv", inputs, group=group, **attributes)
        assert_as_onnxruntime("ConvTranspose", inputs, group=group, **attributes)


def test_pooling_agrees_with_onnxruntime(rng):
    for axes in 1, 2, 3:
        _, attributes = window(rng, axes)
        x = normal(rng, 2, 3, *rng.integers(6, 10, axes))
        if "pads" in attributes:
            attributes["ceil_mode"] = pick(rng, 0, 1)
        assert_as_onnxruntime("MaxPool", [x], **attributes)
        assert_as_onnxruntime("AveragePool", [x], count_include_pad=pick(rng, 0, 1), **attributes)


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_recurrent_layers_agree_with_onnxruntime(rng, operator, gates):
    direction = pick(rng, "forward", "reverse", "bidirectional")
    ways, is_lstm = 1 + (direction == "bidirectional"), operator == "LSTM"
    inputs = [normal(rng, 5, 2, 3), *(normal(rng, ways, 4 * gates, size) / 2 for size in (3, 4))]
    inputs += [pick(rng, normal(rng, ways, 8 * gates), None), pick(rng, None, np.int32([5, 5]))]
    inputs += [pick(rng, normal(rng, ways, 2, 4), None) for _ in range(1 + is_lstm)]
    names = ["HardSigmoid", "Softsign", "Tanh"][: gates - 1 or 1] * ways
    unusual = {
        "activations": names,
        "activation_alpha": [0.3] * ways,
        "activation_beta": [0.4] * ways,
    }
    attributes = pick(rng, {}, {}, {"clip": 0.7}, unusual if gates > 1 else {})
    if is_lstm:
        inputs.append(pick(rng, None, None, normal(rng, ways, 12)))
        attributes["input_forget"] = pick(rng, 0, 0, 1)
    if operator == "GRU":
        attributes["linear_before_reset"] = pick(rng, 0, 1)
    assert_as_onnxruntime(
        operator, inputs, 2 + is_lstm, direction=direction, hidden_size=4, **attributes
    )


def test_slices_and_pads_agree_with_onnxruntime(rng):
    x = normal(rng, 4, 5, 6)
    for _ in range(5):
        starts, ends = rng.choice([-(2**62), -9, -3, -1, 0, 2, 4, 9, 2**62], (2, 2))
        assert_as_onnxruntime("Slice", [x, starts, ends, [-1, 0], rng.choice([-2, -1, 1, 3], 2)])
    mode = pick(rng, "constant", "edge", "reflect", "wrap")
    assert_as_onnxruntime("Pad", [x, rng.integers(0, 3, 6), np.float32(2)], mode=mode)


def test_resizing_agrees_with_onnxruntime(rng):
    x, scales = normal(rng, 1, 2, 6, 7), np.float32([1, 1, *rng.choice([0.5, 1.5, 2], 2)])
    for mode in "nearest", "linear", "cubic":
        assert_as_onnxruntime(
            "Resize",
            pick(rng, [x, None, scales], [x, None, None, [1, 2, 9, 4]]),
            mode=mode,
            coordinate_transformation_mode=pick(rng, "half_pixel", "asymmetric", "align_corners"),
        )


@pytest.mark.parametrize("opset", [11, 13, 18])
def test_attributes_that_became_inputs_mean_the_same(opset):
    x = normal(np.random.default_rng(0), 2, 1, 6)

    def check(operator, name, value, since, outputs=1, **attributes):
        inputs, attributes = (
            ([x, value], attributes) if opset >= since else ([x], attributes | {name: value})
        )
        assert_as_onnxruntime(operator, inputs, outputs, opset, **attributes)

    check("Squeeze", "axes", [-2], since=13)
    check("Unsqueeze", "axes", [-1, 0], since=13)
    check("Split", "split", [2, 4], since=13, outputs=2, axis=-1)
    check("ReduceSum", "axes", [0, -1], since=13, keepdims=0)
    check("ReduceMean", "axes", [-1], since=18)
    assert_as_onnxruntime("Softmax", [x], opset=opset, axis=0)
    assert_as_onnxruntime("LogSoftmax", [x], opset=opset)


def test_a_cast_takes_its_type_from_another_tensor():
    assert_as_onnxruntime("CastLike", [np.float32([-1.7, 2.9]), np.int32([0])])


def test_every_attribute_of_every_version_is_implemented_or_refused():
    assert set(OPERATORS) | {"If"} == support.SUPPORTED
    cell_options = {"LSTM": {"input_forget"}, "GRU": {"linear_before_reset"}}
    missing = set()
    for operator, function in OPERATORS.items():
        taken = set(inspect.signature(function).parameters) | cell_options.get(operator, set())
        for opset in range(support.OLDEST_OPSET, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(operator, opset):
                names = set(onnx.defs.get_schema(operator, opset).attributes)
                names -= set(support.LIMITED.get(operator, ()))
                missing |= {(operator, name) for name in names if keyword(name) not in taken}
    assert not missing


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Relu", [np.float32([1])], {"slope": 2}, "Relu with slope = 2"),
        (
            "MaxPool",
            [np.ones((1, 1, 4), "f")],
            {"kernel_shape": [2], "storage_order": 1},
            "storage",
        ),
        ("Pad", [np.ones(3, "f"), [1, 1]], {"mode": "mirror"}, "mirror"),
        ("Dropout", [np.ones(3, "f"), np.float32(0.5), True], {}, "evaluation mode"),
        ("ConstantOfShape", [[2**20, 2**20]], {}, "the limit is"),
        ("Expand", [np.ones(1, "f"), [2**40]], {}, "the limit is"),
        ("Tile", [np.ones(9, "f"), [2**40]], {}, "the limit is"),
        ("Range", [0, 2**40, 1], {}, "the limit is"),
        ("Pad", [np.ones(3, "f"), [0, 2**40]], {}, "the limit is"),
        ("Add", [np.ones((2**17, 1), "f"), np.ones(2**17, "f")], {}, "the limit is"),
        ("MatMul", [np.ones((2**17, 1), "f"), np.ones((1, 2**17), "f")], {}, "the limit is"),
        ("Einsum", [np.ones(2**17, "f")] * 4, {"equation": "i,j,i,j->"}, "the limit is"),
        ("Conv", [np.ones((1, 1, 1), "f")] * 2, {"pads": [2**40] * 2}, "the limit is"),
        ("Attention", [np.ones((1, 1, 2**17, 1), "f")] * 3, {}, "the limit is"),
    ],
)
def test_what_is_not_implemented_or_too_large_is_an_error(operator, inputs, attributes, message):
    with pytest.raises(InputError, match=message):
        interpreted(*one_node(operator, inputs, opset=23, **attributes))


@pytest.mark.full_size
def test_onnxs_own_cases_pass_or_are_refused():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    passed, wrong = [], []
    for case in cases:
        graph, (inputs, expected) = case.model.graph, case.data_sets[0]
        if not all(isinstance(x, np.ndarray | np.generic) for x in (*inputs, *expected)):
            continue
        if graph.node[0].op_type in ("And", "Not", "Or", "Xor"):  # unchanged since opset 7
            case.model.opset_import[0].version = support.OLDEST_OPSET
        feeds = {tensor.name: x for tensor, x in zip(graph.input, inputs, strict=True)}
        try:
            outputs = interpreted(case.model, feeds)
        except InputError:
            continue
        if case.name.startswith("test_averagepool_3d_dilations_large"):
            # onnx's reference counts a last window's overhang, and what robots run does not.
            case.model.ir_version, case.model.opset_import[0].version = 10, 19
            expected = open_session(case.model.SerializeToString()).run(None, feeds)
        for ours, theirs in zip(outputs, expected, strict=True):
            tolerance = 2e-2 if theirs.dtype.itemsize == 2 else 1e-4
            close = partial(np.allclose, rtol=10 * tolerance, atol=tolerance, equal_nan=True)
            if ours.shape != theirs.shape or not close(ours.astype(float), theirs.astype(float)):
                wrong.append(case.name)
        passed += [node.op_type for node in graph.node]
    assert not wrong
    assert set(passed) >= set(OPERATORS)

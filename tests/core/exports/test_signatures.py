import numpy as np
import onnx
import pytest
import torch
from onnx import parser

from covey.core.errors import InputError
from covey.core.exports.graph import ExportedGraph
from covey.core.exports.options import SignatureOptions
from covey.core.exports.signatures import infer_signature, placeholder_contract
from tests.graphs import Recurrent, exported, plain_contract

TERMS = [{"name": "state", "size": 6}, {"name": "gyro", "size": 3}, {"name": "command", "size": 3}]
ROBOT = plain_contract(12, 2, observation=TERMS)
CAMERAS = [{"name": name, "height": 4, "width": 5} for name in ("top", "wrist")]
TYPES = {"f": onnx.TensorProto.FLOAT, "u": onnx.TensorProto.UINT8, "i": onnx.TensorProto.INT64}


def graph_with(inputs, outputs):
    """A graph with these shapes, whose outputs all depend on its first input."""

    def tensor(name, shape):
        kind, shape = (shape[0], shape[1:]) if shape[0] in TYPES else ("f", shape)
        return onnx.helper.make_tensor_value_info(name, TYPES[kind], shape)

    make, constants = onnx.helper.make_node, []
    nodes = [make("Cast", [next(iter(inputs))], ["_float"], to=TYPES["f"])]
    nodes.append(make("ReduceSum", ["_float"], ["_sum"], keepdims=0))
    for name, shape in outputs.items():
        declared = tensor(name, shape).type.tensor_type
        ones = np.ones([size.dim_value for size in declared.shape.dim], np.float32)
        constants.append(onnx.numpy_helper.from_array(ones, f"_ones_{name}"))
        nodes.append(make("Mul", ["_sum", f"_ones_{name}"], [f"_{name}"]))
        nodes.append(make("Cast", [f"_{name}"], [name], to=declared.elem_type))
    tensors = ([tensor(*item) for item in side.items()] for side in (inputs, outputs))
    graph = onnx.helper.make_graph(nodes, "policy", *tensors, constants)
    opsets = [onnx.helper.make_opsetid("", 17)]
    return ExportedGraph(onnx.helper.make_model(graph, ir_version=8, opset_imports=opsets))


def written(text):
    return ExportedGraph(parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {text}'))


def inferred(graph, contract=ROBOT, **options):
    return infer_signature(graph, contract, SignatureOptions(**options))


@pytest.mark.parametrize(
    "pairs",
    [
        {"h_in": "h_out", "c_in": "c_out"},
        {"hidden": "next_hidden", "cell": "next_cell"},
        {"out_state.1": "out_state", "hidden_state.1": "hidden_state"},
        {"state_in_0": "state_out_0", "state_in_1": "state_out_1"},
        {"h0": "hn", "c0": "cn"},
        {"rnn_states": "new_rnn_states"},
        {"state.1": "state"},
        {"memory": "87"},
    ],
)
def test_state_is_paired_whatever_the_order_of_the_outputs(pairs):
    inputs = {"obs": [1, 12]} | {name: [1, "batch", 8] for name in pairs}
    outputs = {name: [1, 1, 8] for name in reversed(pairs.values())} | {"y": [1, 2]}
    signature = inferred(graph_with(inputs, outputs))
    assert {state.input: state.output for state in signature.state} == pairs
    assert signature.action == "y"


def test_nameless_state_is_paired_through_its_lstm():
    sample = {"0a": torch.zeros(1, 12), "x": torch.zeros(1, 1, 8), "y": torch.zeros(1, 1, 8)}
    model = onnx.load_model_from_string(exported(Recurrent(12, 2), sample, ["p", "q", "r"]))
    model.graph.output.reverse()
    state = inferred(ExportedGraph(model)).state
    assert [(pair.input, pair.output) for pair in state] == [("x", "q"), ("y", "r")]


@pytest.mark.parametrize(
    ("inputs", "reads"),
    [
        ({"state": [1, 12]}, [("observation",)]),
        ({"x": ["n", "width"]}, [("observation",)]),
        ({"obs": [1, 12], "time_step": [1, 1]}, [("observation",), ("episode_step",)]),
        ({"command": [1, 3], "obs": [1, 9]}, [("command",), ("state", "gyro")]),
        ({"observation.state": [1, 6], "rest": [1, 6]}, [("state",), ("gyro", "command")]),
    ],
)
def test_inputs_are_matched_by_name_and_then_by_size(inputs, reads):
    signature = inferred(graph_with(inputs, {"y": [1, 2]}))
    assert [tensor.reads for tensor in signature.inputs] == reads


def test_pictures_get_their_camera_layout_and_range():
    contract = plain_contract(12, 2, cameras=CAMERAS)
    inputs = {
        "observation.state": [1, 12],
        "observation.images.wrist": [1, 3, "height", "width"],
        "pixels": ["u", 1, 4, 5, 3],
    }
    _, wrist, top = inferred(graph_with(inputs, {"y": [1, 2]}), contract).inputs
    assert (wrist.reads, wrist.layout, wrist.white) == (("wrist",), "chw", 1)
    assert (top.reads, top.layout, top.white) == (("top",), "hwc", 255)
    dividing = written("""(float[1,3,4,5] top) => (float[1,1] y) {
        white = Constant <value = float {255}> ()
        unit = Div(top, white)
        flat = Flatten(unit)
        y = ReduceMean <axes = [1]> (flat) }""")
    assert inferred(dividing, plain_contract(1, 1, cameras=CAMERAS)).inputs[0].white == 255


@pytest.mark.parametrize(
    ("outputs", "action"),
    [
        ({"log_std": [1, 2], "mu": [1, 2], "value": [1, 1]}, "mu"),
        ({"joint_pos": [1, 2], "actions": [1, 2], "body_pos_w": [1, 4, 3]}, "actions"),
        ({"version": [1], "continuous_actions": [1, 2]}, "continuous_actions"),
        (
            {"continuous_actions": [1, 2], "deterministic_continuous_actions": [1, 2]},
            "deterministic_continuous_actions",
        ),
        ({"53": [1, 2], "24": [1, 1], "51": [1]}, "53"),
        ({"latent": [1, 7], "plan": [1, 5, 2]}, "plan"),
    ],
)
def test_the_action_is_found_among_other_outputs(outputs, action):
    assert inferred(graph_with({"obs": [1, 12]}, outputs)).action == action


def test_a_mean_is_preferred_to_a_sample():
    graph = written("""(float[1,2] obs) => (float[1,2] actions, float[1,2] mu) {
        mu = Tanh(obs)
        noise = RandomNormalLike(mu)
        actions = Add(mu, noise) }""")
    assert inferred(graph, plain_contract(2, 2)).action == "mu"


@pytest.mark.parametrize(
    ("inputs", "outputs", "doubt", "options"),
    [
        ({}, {"a": [1, 2], "b": [1, 2]}, "a, b could be the action; set action", {"action": "b"}),
        ({}, {"y": [1, 4]}, "export only the mean.*set chunk = 2", {"chunk": 2}),
        ({}, {"y": [5, 2]}, "a batch or a chunk", {"chunk": 5}),
        (
            {"a": [1, 8], "b": [1, 8]},
            {"action": [1, 2], "p": [1, 8], "q": [1, 8]},
            "state.NAME",
            {"state": {"a": "q", "b": "p"}},
        ),
        (
            {"obs": [1, 6], "b": [1, 6]},
            {"y": [1, 2]},
            "inputs.NAME.reads",
            {"inputs": {"b": {"reads": ["state"]}}},
        ),
        (
            {"obs": [1, 6]},
            {"y": [1, 2]},
            "takes 6 values, and the contract's observation has 12",
            {"inputs": {"obs": {"reads": ["state"]}}},
        ),
        (
            {"pixels": [1, 3, 4, 5]},
            {"y": [1, 2]},
            "which camera",
            {"inputs": {"pixels": {"reads": ["top"]}}},
        ),
    ],
)
def test_a_doubt_stops_it_until_an_option_settles_it(inputs, outputs, doubt, options):
    graph = graph_with({"obs": [1, 12]} | inputs, outputs)
    contract = plain_contract(12, 2, observation=TERMS, cameras=CAMERAS)
    with pytest.raises(InputError, match=f"{doubt}.*--signature"):
        inferred(graph, contract)
    inferred(graph, contract, **options).require_fit(contract)


def test_frames_of_several_terms_are_not_taken_for_a_stack_of_observations():
    graph = graph_with({"obs": [1, 5, 12]}, {"y": [1, 2]})
    terms = [term | {"history": 5} for term in TERMS]
    with pytest.raises(InputError, match="keeps each term's frames together"):
        inferred(graph, plain_contract(12, 2, observation=terms))
    assert inferred(graph, plain_contract(12, 2, observation=[terms[0] | {"size": 12}]))


@pytest.mark.parametrize(
    ("batch", "body", "batched"),
    [("n", "Tanh(x)", True), ("1", "Tanh(x)", False), ("n", "Softmax <axis = 0> (x)", False)],
)
def test_robots_share_a_batch_only_if_that_changes_nothing(batch, body, batched):
    graph = written(f"(float[{batch},2] x) => (float[{batch},2] y) {{ y = {body} }}")
    assert inferred(graph, plain_contract(2, 2)).batched == batched


def test_an_index_needs_choices():
    graph = written("(float[1,12] x) => (int64[1,1] y) { s = Tanh(x) y = ArgMax <axis = 1> (s) }")
    with pytest.raises(InputError, match="the contract has no choices"):
        inferred(graph, plain_contract(12, 1))
    assert len(placeholder_contract(graph, SignatureOptions(), 50)[0].choices) == 12


def test_an_input_that_may_be_a_term_or_state_is_a_doubt():
    graph = graph_with({"state": [1, 6], "rest": [1, 6]}, {"action": [1, 2], "next_state": [1, 6]})
    with pytest.raises(InputError, match="may read the term state"):
        inferred(graph)
    assert not inferred(graph, inputs={"state": {"reads": ["state"]}}).state
    graph = graph_with({"state": [1, 6], "obs": [1, 12]}, {"action": [1, 2], "next_state": [1, 6]})
    assert inferred(graph).state[0].output == "next_state"


@pytest.mark.parametrize(
    ("operator", "constant", "white"),
    [
        ("Sub", "float {127.5}", 255),
        ("Sub", "float[3,1,1] {123.7, 116.3, 103.5}", 255),
        ("Mul", "float {0.0078}", 255),
        ("Sub", "float[3,1,1] {0.485, 0.456, 0.406}", 1),
        ("Mul", "float {255}", 1),
    ],
)
def test_a_pictures_range_follows_from_the_first_arithmetic_on_it(operator, constant, white):
    graph = written(f"""(float[1,3,4,5] top) => (float[1,1] y) {{
        constant = Constant <value = {constant}> ()
        pooled = AveragePool <kernel_shape = [2, 2]> (top)
        centred = {operator}(pooled, constant)
        flat = Flatten(centred)
        y = ReduceMean <axes = [1]> (flat) }}""")
    assert inferred(graph, plain_contract(1, 1, cameras=CAMERAS)).inputs[0].white == white


def test_a_camera_cannot_take_the_place_of_another_channel():
    for name, clipped in ("observation", []), ("action", []), ("top", [{"name": "top"}]):
        with pytest.raises(ValueError, match="give the camera another name"):
            plain_contract(1, 1, cameras=[CAMERAS[0] | {"name": name}], clip_channels=clipped)
    graph = graph_with({"observation": [1, 3, 4, 5]}, {"y": [1, 2]})
    contract, options = placeholder_contract(graph, SignatureOptions(), 50)
    assert infer_signature(graph, contract, options).reads == ["camera"]
    assert inferred(graph, contract).reads == ["camera"]

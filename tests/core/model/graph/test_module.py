import numpy as np
import onnx
import pytest
import torch
from onnx import helper
from torch import nn

from covey.core.errors import InputError
from covey.core.model.graph import module as graph_module
from covey.core.model.graph.module import GraphModule
from covey.core.model.graph.parity import max_error
from covey.core.model.onnx_file import from_onnx
from covey.core.model.trainable import Model, model_for
from covey.core.policy.signature import GraphInput, Signature
from covey.core.policy.spec import Trainable
from tests.core.model.graph import networks
from tests.core.model.graph.networks import Layers, assert_trains_like, flat_gradient, policy_of
from tests.graphs import exported, plain_contract, with_signature

RECURRENT = networks.FUSED | networks.STEPWISE


@pytest.mark.parametrize("folded", [True, False])
@pytest.mark.parametrize("build", networks.MEMORYLESS)
def test_a_graph_trains_as_its_torch_module_does(build, folded):
    original, opset = build(), 20 if folded else 14
    folded &= build is not networks.weight_norm  # which would fold into other weights
    assert_trains_like(
        original, policy_of(original, do_constant_folding=folded, opset_version=opset)
    )


def test_an_export_of_opset_11_with_a_free_batch_trains_too():
    original, axes = networks.layer_norms(), {"obs": {0: "batch"}}
    assert_trains_like(original, policy_of(original, opset_version=11, dynamic_axes=axes))


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_graph_trains_as_its_torch_module_does(name):
    original, state = RECURRENT[name]()
    data = policy_of(original, state)
    assert GraphModule(from_onnx(data).architecture).is_fused == (name in networks.FUSED)
    assert max_error(data) < 1e-5
    assert_trains_like(original, data, state)


@pytest.mark.parametrize("name", networks.FUSED)
def test_the_fused_and_the_stepwise_paths_agree(name):
    spec = from_onnx(policy_of(*RECURRENT[name]())).architecture
    fused, stepwise, inputs = (
        GraphModule(spec),
        GraphModule(spec, fuse=False),
        torch.randn(9, 3, 12),
    )
    start = tuple(torch.randn_like(part) for part in fused.initial_state(3))
    first, middle = fused.sequence(inputs[:4], start)
    second, end = fused.sequence(inputs[4:], middle)
    outputs, state = stepwise.sequence(inputs, start)
    assert not stepwise.is_fused
    torch.testing.assert_close((torch.cat([first, second]), end), (outputs, state))
    ours = flat_gradient(first.sum() + second.sum() + end[-1].sum(), fused)
    theirs = flat_gradient(outputs.sum() + state[-1].sum(), stepwise)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_graph_that_mixes_its_rows_sees_one_robot_at_a_time():
    original = Layers(lambda m, x: m.head(x + x.sum(0) + x.softmax(0)), head=nn.Linear(12, 4))
    data, inputs = policy_of(original, dynamic_axes={"obs": {0: "batch"}}), torch.randn(5, 12)
    alone = torch.cat([original(row[None]) for row in inputs])
    torch.testing.assert_close(GraphModule(from_onnx(data).architecture)(inputs), alone)


def test_a_branch_on_a_shape_is_followed():
    original = Layers(
        lambda m, x: m.head(x[:, None]).transpose(0, 1).squeeze(0), head=nn.Linear(12, 4)
    )
    data = policy_of(original, opset_version=11, dynamic_axes={"obs": {0: "batch"}})
    model = onnx.load_model_from_string(data)
    nodes = [helper.make_node(kind, ["inner"], [kind]) for kind in ("Identity", "Neg")]
    then, otherwise = (
        helper.make_graph([n], "b", [], [onnx.ValueInfoProto(name=n.op_type)]) for n in nodes
    )
    model.graph.node[-1].output[0] = "inner"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64(12), "twelve"))
    model.graph.node.extend(
        [
            helper.make_node("Size", ["obs"], ["size"]),
            helper.make_node("Equal", ["size", "twelve"], ["is_one"]),
            helper.make_node(
                "If", ["is_one"], ["actions"], then_branch=then, else_branch=otherwise
            ),
        ]
    )
    assert_trains_like(original, model.SerializeToString())


def camera_policy(layout="chw", white=1.0, dtype=torch.float32):
    def run(m, picture, joints, step):
        picture = picture.float() / white
        features = m.backbone(picture if layout == "chw" else picture.permute(0, 3, 1, 2))
        return m.head(torch.cat([features, joints, (step / 3).sin()], 1)).reshape(1, 2, 4)

    backbone = nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.ReLU(), nn.Flatten())
    original = Layers(run, backbone=backbone, head=nn.Linear(12 + 5 + 1, 8))
    shape = (1, 3, 6, 8) if layout == "chw" else (1, 6, 8, 3)
    samples = {
        "top": torch.zeros(shape, dtype=dtype),
        "x": torch.zeros(1, 5),
        "t": torch.zeros(1, 1),
    }
    terms = [
        {"name": "arm", "size": 3, "offset": 1.0, "scale": [2, -1, 4], "clip": 0.4},
        {"name": "unused", "size": 4},
        {"name": "hand", "size": 1, "history": 2, "scale": 0.1},
    ]
    cameras = [{"name": name, "height": 6, "width": 8} for name in ("side", "top")]
    contract = plain_contract(0, 4, observation=terms, cameras=cameras)
    inputs = [
        GraphInput(name="top", shape=shape, reads=["top"], layout=layout, white=white),
        GraphInput(name="x", shape=(1, 5), reads=["hand", "arm"]),
        GraphInput(name="t", shape=(1, 1), reads=["episode_step"]),
    ]
    file = exported(original, samples, ["chunk"])
    return with_signature(file, contract, Signature(inputs=inputs, action="chunk"))


@pytest.mark.parametrize("options", [(), ("hwc", 255.0, torch.uint8)])
@pytest.mark.parametrize("weights", ["*", "head.*"])
def test_terms_pictures_and_the_step_reach_the_graph_as_on_a_robot(options, weights):
    data = camera_policy(*options)
    assert max_error(data) < 1e-5
    module = GraphModule(from_onnx(data, Trainable(weights=[weights])).architecture)
    whole, inputs = GraphModule(from_onnx(data).architecture), torch.rand(5, 2, 9 + 144)
    first, state = module.sequence(inputs[:2], module.initial_state(2))
    second, state = module.sequence(inputs[2:], state)
    expected, _ = whole.sequence(inputs, whole.initial_state(2))
    torch.testing.assert_close(torch.cat([first, second]), expected)
    assert (module.outputs, module.stride, state[-1].tolist()) == (8, 1, [5, 5])
    with pytest.raises(InputError, match="has memory"):
        module(inputs[0])


def test_the_frozen_front_runs_when_an_example_is_encoded():
    original, inputs = networks.normalised(), torch.randn(70, 12)
    policy = from_onnx(policy_of(original), Trainable(weights=["actor.2.*"]))
    model = model_for(policy.architecture)
    model.load(policy.weights)
    encoded = model.encode(inputs.numpy())
    assert encoded.shape == (70, 8)
    torch.testing.assert_close(model(encoded), original(inputs))
    assert model.gradient(model(model.encode(inputs[:0].numpy())).sum()).tolist() == [0] * 36


def test_a_module_that_changes_its_input_leaves_the_encoded_examples_alone():
    model = Model(Layers(lambda m, x: m.head(x.div_(10)), head=nn.Linear(12, 4)))
    encoded = model.encode(np.ones((3, 12)))
    torch.testing.assert_close(model(encoded), model(encoded))


@pytest.mark.full_size
def test_rows_that_do_not_fit_in_memory_together_give_the_same_gradient(monkeypatch):
    spec, inputs = (
        from_onnx(policy_of(*RECURRENT["stacked_lstm"]())).architecture,
        torch.randn(7, 2, 12),
    )
    gradients = []
    for values in 2**28, 500:
        monkeypatch.setattr(graph_module, "VALUES_AT_ONCE", values)
        module = GraphModule(spec)
        gradients.append(
            flat_gradient(module.sequence(inputs, module.initial_state(2))[0].sum(), module)
        )
    np.testing.assert_allclose(*gradients, atol=1e-5)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize("name", ["stacked_lstm", "cell", "transformer"])
def test_a_dense_layers_records_give_its_gradient(name, rank):
    built = RECURRENT[name]() if name in RECURRENT else [networks.transformer()]
    module = GraphModule(from_onnx(policy_of(*built), Trainable(rank=rank)).architecture)
    with module.recording() as records:
        loss = module.sequence(torch.randn(4, 2, 12), module.initial_state(2))[0].square().sum()
    parameters = list(module.parameters())
    assert len(module.dense_layers) == {"stacked_lstm": 2, "cell": 3, "transformer": 10}[name]
    for layer, pairs in zip(module.dense_layers, records, strict=True):
        inputs, outputs = zip(*pairs, strict=True)
        slopes = torch.cat(torch.autograd.grad(loss, outputs, retain_graph=True)).flatten(0, -2)
        product = slopes.T @ torch.cat(inputs).flatten(0, -2)
        expected = {layer.weight: product.T if layer.inputs_first else product}
        assert product.shape == (layer.outputs, layer.inputs)
        assert (layer.bias is None) == bool(rank)
        if not rank:
            expected[layer.bias] = slopes.sum(0)
        for index, value in expected.items():
            (gradient,) = torch.autograd.grad(loss, parameters[index], retain_graph=True)
            torch.testing.assert_close(gradient, value, atol=1e-4, rtol=1e-4)


def test_a_discrete_policy_trains_on_its_scores():
    original = Layers(lambda m, x: m.head(x).softmax(1).argmax(1).int(), head=nn.Linear(12, 3))
    choices = [{"name": f"move_{index}", "action": [index]} for index in range(3)]
    data, inputs = (
        policy_of(original, contract=plain_contract(12, 1, choices=choices)),
        torch.randn(5, 12),
    )
    torch.testing.assert_close(
        GraphModule(from_onnx(data).architecture)(inputs), original.head(inputs)
    )
    assert max_error(data) < 1e-5

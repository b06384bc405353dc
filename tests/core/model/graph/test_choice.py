import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from covey.core.errors import InputError
from covey.core.model.graph import choice
from covey.core.model.graph.choice import trainable_weights, why_untrainable
from covey.core.model.graph.module import GraphModule
from covey.core.model.graph.parity import max_error
from covey.core.model.onnx_file import from_onnx
from covey.core.policy.spec import Trainable, TrainedTensor
from tests.core.model.graph import networks
from tests.core.model.graph.handmade import handmade
from tests.core.model.graph.networks import Layers, policy_of

node = helper.make_node


def names(data, *patterns):
    spec = from_onnx(data, Trainable(weights=patterns or ["*"])).architecture
    return [tensor.name for tensor in spec.tensors]


def test_normalisers_around_the_network_never_train():
    original = nn.Sequential(nn.BatchNorm1d(12), networks.normalised())
    data = policy_of(original)
    assert names(data) == [name for name, _ in original.named_parameters() if "actor" in name]
    with pytest.raises(
        InputError, match=r"matches \*mean; there are 1.actor.0.weight, 1.actor.0.b"
    ):
        names(data, "*.bias", "*mean")


def test_patterns_find_weights_whose_names_the_exporter_lost():
    original = networks.transformer()
    data = policy_of(original)
    assert any(name.startswith("onnx::MatMul") for name in names(data))
    spec = from_onnx(data, Trainable(weights=["encoder.layers.1.*"])).architecture
    assert spec.parameters == sum(part.numel() for part in original.encoder.layers[1].parameters())
    assert len(names(data, "/embed/MatMul")) == len(names(data, "embed.weight")) == 1


def test_too_many_parameters_is_an_error_that_names_the_remedies(monkeypatch):
    monkeypatch.setattr(choice, "MAX_PARAMETERS", 100)
    data = policy_of(networks.normalised())
    with pytest.raises(InputError, match=r"140 parameters .* patterns .* `rank`"):
        from_onnx(data)
    assert from_onnx(data, Trainable(rank=2)).architecture.parameters == 2 * (8 + 4)


def test_weights_are_found_behind_whatever_moves_them():
    nodes = [
        node("Constant", [], ["top"], value=numpy_helper.from_array(np.eye(2, 12, dtype="f2"))),
        node("Cast", ["top"], ["wide"], to=onnx.TensorProto.FLOAT),
        node("Slice", ["bottom", "zero", "two"], ["part"]),
        node("Concat", ["wide", "part"], ["joined"], axis=0),
        node("Transpose", ["joined"], ["turned"]),
        node("Identity", ["turned"], ["matrix"]),
        node("MatMul", ["obs", "matrix"], ["product"]),
        node("Constant", [], ["bias"], value_floats=[1.0, 2.0, 3.0, 4.0]),
        node("Add", ["bias", "product"], ["sum"]),
        node("Add", ["sum", "pose"], ["actions"]),
        node("NonZero", ["obs"], ["unused"]),
    ]
    data = handmade(nodes[::-1], bottom=(3, 12), pose=(4,), zero=[0], two=[2])
    assert names(data) == ["top", "bottom", "bias"]
    assert max_error(data) < 1e-5


def test_an_offset_after_a_layer_without_a_bias_stays_frozen():
    head, offset = nn.Linear(12, 4, bias=False), torch.randn(4)
    data = policy_of(Layers(lambda m, x: m.head(x) + m.action_mean, head=head, action_mean=offset))
    assert from_onnx(data).architecture.parameters == 48


@pytest.mark.parametrize(
    "layer_norm",
    [
        [
            node("Expand", ["one", "rows"], ["ones"]),
            node("Reshape", ["mean", "rows"], ["means"]),
            node("Reshape", ["variance", "rows"], ["variances"]),
            node(
                "BatchNormalization", ["column", "ones", "ones", "means", "variances"], ["normal"]
            ),
            node("Mul", ["normal", "gamma"], ["scaled"]),
            node("Add", ["scaled", "beta"], ["y"]),
        ],
        [
            node("Add", ["variance", "one"], ["padded"]),
            node("Sqrt", ["padded"], ["spread"]),
            node("Reciprocal", ["spread"], ["inverse"]),
            node("Mul", ["inverse", "gamma"], ["factor"]),
            node("Mul", ["column", "factor"], ["scaled"]),
            node("Mul", ["mean", "factor"], ["moved"]),
            node("Sub", ["beta", "moved"], ["shift"]),
            node("Add", ["scaled", "shift"], ["y"]),
        ],
    ],
)
def test_layer_norms_train_in_the_forms_that_tf2onnx_writes(layer_norm):
    nodes = [
        node("MatMul", ["obs", "w0"], ["x"]),
        node("Unsqueeze", ["x", "rows"], ["column"]),
        node("ReduceMean", ["x"], ["mean"]),
        node("Sub", ["x", "mean"], ["centred"]),
        node("ReduceSumSquare", ["centred"], ["variance"]),
        *layer_norm,
        node("MatMul", ["y", "w1"], ["actions"]),
    ]
    weights = {"w0": (12, 8), "gamma": (8,), "beta": (8,), "w1": (8, 4)}
    data = handmade(nodes, one=np.float32(1), rows=[1], **weights)
    assert names(data) == list(weights)
    assert max_error(data) < 1e-5


def test_a_mask_on_pruned_weights_stays_frozen():
    nodes = [node("Mul", ["w", "mask"], ["pruned"]), node("Gemm", ["obs", "pruned"], ["actions"])]
    assert names(handmade(nodes, w=(12, 4), mask=np.eye(12, 4, dtype="f"))) == ["w"]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (
            [node("RandomNormalLike", ["y"], ["z"]), node("Det", ["z"], ["actions"])],
            "Det, the operator RandomNormalLike",
        ),
        ([node("Gelu", ["y"], ["actions"], domain="com.microsoft")], "com.microsoft.Gelu"),
        ([node("Sign", ["y"], ["actions"])], "no gradient"),
        ([node("Reshape", ["y", "obs"], ["actions"])], "shape depends on the observation"),
        ([node("Add", ["y", "actions"], ["actions"])], "cycle"),
        ([node("Add", ["y", "nowhere"], ["actions"])], "gives the tensor nowhere"),
        ([node("Add", ["y"], ["actions"])], "Add with 1 inputs"),
        ([node("Cast", ["q"], ["v"], to=1), node("MatMul", ["y", "v"], ["actions"])], "quantised"),
    ],
)
def test_a_graph_that_cannot_train_says_why(nodes, reason):
    first = node("MatMul", ["obs", "w"], ["y"])
    data = handmade([first, *nodes], w=(12, 4), q=np.arange(16, dtype="i1").reshape(4, 4))
    assert reason in why_untrainable(data)


def test_weights_in_another_file_are_never_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(4 * 48))
    model = onnx.load_model_from_string(
        handmade([node("MatMul", ["obs", "w"], ["actions"])], w=(12, 4))
    )
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin")
    model.graph.initializer[0].ClearField("raw_data")
    assert "second file" in why_untrainable(model.SerializeToString())


def test_a_spec_cannot_name_a_normaliser():
    spec = from_onnx(policy_of(networks.normalised())).architecture
    with pytest.raises(InputError, match="no weight mean"):
        GraphModule(spec.model_copy(update={"tensors": [TrainedTensor(name="mean", shape=[12])]}))


def test_weights_are_listed_without_torch():
    data = policy_of(Layers(lambda m, x: m.head(x), head=nn.Linear(12, 4)))
    assert [(w.name, w.shape, w.role) for w in trainable_weights(data)] == [
        ("head.weight", torch.Size([4, 12]), "weight"),
        ("head.bias", torch.Size([4]), "bias"),
    ]
    program = """
import sys
from covey.core.model.graph.choice import why_untrainable
assert why_untrainable(sys.stdin.buffer.read()) is None and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], input=data, check=True)

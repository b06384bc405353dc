from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

from covey.core.errors import InputError
from covey.core.inference.session import open_session
from covey.core.model.onnx_file import action_range_of, from_onnx, to_onnx, with_action_range
from covey.core.model.trainable import network_of
from covey.core.policy.manifest import Range
from covey.core.policy.spec import MlpSpec, Policy, Trainable
from covey.core.runtime import PolicyRuntime
from tests.core.model.graph import networks
from tests.core.model.graph.handmade import handmade
from tests.core.model.graph.networks import policy_of
from tests.graphs import lstm_policy, plain_contract

node = helper.make_node
OBSERVATIONS = np.random.default_rng(0).normal(size=(8, 12)).astype(np.float32)
NARROW = Range(low=[-0.1, -0.2, -0.3, 0.0], high=[0.1, 0.2, 0.3, 0.01])


def played(data):
    return PolicyRuntime(data).play({"observation": OBSERVATIONS})


def trained_outputs(policy):
    module = network_of(policy.architecture, policy.weights)
    outputs, _ = module.sequence(torch.tensor(OBSERVATIONS[:, None]), module.initial_state(1))
    return outputs[:, 0].detach().numpy()


def moved(policy):
    change = np.random.default_rng(1).normal(0, 0.1, len(policy.weights)).astype(np.float32)
    return replace(policy, weights=policy.weights + change)


def dense(dtype=TensorProto.FLOAT, outputs=4):
    return handmade(
        [node("Gemm", ["obs", "w", "b"], ["actions"])], dtype, w=(12, outputs), b=(outputs,)
    )


@pytest.mark.parametrize("build", [networks.convolutions, networks.transformer, networks.history])
def test_adapters_start_at_zero_and_are_merged_into_the_file(build):
    data = policy_of(build())
    start = from_onnx(data, Trainable(rank=2))
    assert to_onnx(start) == data
    np.testing.assert_allclose(trained_outputs(start), played(data), atol=1e-5)
    written = to_onnx(policy := moved(start))
    np.testing.assert_allclose(played(written), trained_outputs(policy), atol=1e-5)
    assert np.abs(played(written) - played(data)).max() > 1e-3
    before, after = from_onnx(data), from_onnx(written)
    changes = before.architecture.by_name(after.weights - before.weights)
    adapted = {tensor.name for tensor in start.architecture.tensors}
    assert {name for name, change in changes.items() if change.any()} == adapted
    assert all(np.linalg.matrix_rank(c, tol=1e-5) <= 2 for c in changes.values() if c.ndim == 2)


def test_the_mean_of_adapters_is_the_mean_of_the_weights():
    start = from_onnx(dense(), Trainable(rank=3))
    first, second = np.random.default_rng(0).normal(size=(2, 12)).astype(np.float32)
    files = [to_onnx(replace(start, weights=w)) for w in (first, second, (first + second) / 2)]
    one, other, mean = (from_onnx(file).weights for file in files)
    np.testing.assert_allclose((one + other) / 2, mean, atol=1e-6)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT16, TensorProto.DOUBLE])
def test_weights_go_back_in_their_own_type(dtype):
    start = from_onnx(data := dense(dtype))
    assert to_onnx(start) == data
    written = to_onnx(policy := moved(start))
    assert {t.data_type for t in onnx.load_model_from_string(written).graph.initializer} == {dtype}
    np.testing.assert_allclose(played(written), trained_outputs(policy), atol=4e-3)


def test_weights_too_large_for_half_precision_are_refused():
    policy = from_onnx(dense(TensorProto.FLOAT16))
    with pytest.raises(InputError, match="too large for float16"):
        to_onnx(replace(policy, weights=policy.weights * 1e7))


def test_a_merged_tensor_is_separated_from_the_normaliser_and_from_other_outputs():
    nodes = [
        node("Constant", [], ["zeros"], value_floats=[0.0] * 12),
        node("Unsqueeze", ["zeros", "first"], ["row"]),
        node("Sub", ["obs", "row"], ["centred"]),
        node("Gemm", ["centred", "w0", "row"], ["h0"]),
        node("Gemm", ["h0", "w1", "row"], ["h1"]),
        node("Gemm", ["h1", "w2"], ["actions"]),
        node("Add", ["centred", "zeros"], ["other"]),
    ]
    weights = {"w0": (12, 12), "w1": (12, 12), "w2": (12, 4)}
    start = from_onnx(handmade(nodes, outputs=["actions", "other"], first=[0], **weights))
    assert start.architecture.parameters == 2 * (144 + 12) + 48
    written = to_onnx(policy := moved(start))
    onnx.checker.check_graph(_with_shapes(written))
    np.testing.assert_allclose(played(written), trained_outputs(policy), atol=1e-5)
    (other,) = open_session(written).run(["other"], {"obs": OBSERVATIONS[:1]})
    np.testing.assert_array_equal(other, OBSERVATIONS[:1])


def _with_shapes(data):
    return onnx.shape_inference.infer_shapes(data).graph


@pytest.mark.parametrize(
    "build",
    [
        lambda: lstm_policy(plain_contract(12, 4)),
        lambda: dense(TensorProto.FLOAT16),
        lambda: dense(outputs=8),  # a flat chunk of two actions
    ],
)
def test_a_range_clamps_any_graph_is_replaced_and_does_not_train(build):
    data = build()
    wide = with_action_range(data, Range(low=[-9] * 4, high=[9] * 4))
    clamped = with_action_range(wide, NARROW)
    assert clamped == with_action_range(data, NARROW) == with_action_range(clamped, NARROW)
    actions = played(clamped)
    np.testing.assert_allclose(actions, played(data).clip(NARROW.low, NARROW.high), atol=3e-4)
    assert (actions >= np.float32(NARROW.low)).all() and (actions <= np.float32(NARROW.high)).all()
    policy = from_onnx(clamped)
    np.testing.assert_array_equal(trained_outputs(policy), trained_outputs(from_onnx(data)))
    assert to_onnx(policy) == clamped
    assert action_range_of(to_onnx(moved(policy))) == policy.action_range
    assert to_onnx(replace(policy, action_range=None)) == data


def test_part_of_coveys_own_perceptron_can_train_and_it_stays_a_perceptron():
    contract = plain_contract(12, 4, action_limit=0.05)
    spec = MlpSpec.for_contract(contract, (8,))
    whole = moved(Policy(contract, spec, np.zeros(spec.parameters, np.float32), NARROW))
    part = moved(from_onnx(to_onnx(whole), Trainable(weights=["*_1"])))
    after = from_onnx(to_onnx(part))
    np.testing.assert_array_equal(after.weights, np.r_[whole.weights[:-36], part.weights])
    unlimited = network_of(after.architecture, after.weights)(torch.tensor(OBSERVATIONS))
    np.testing.assert_allclose(trained_outputs(part), unlimited.detach(), atol=1e-6)

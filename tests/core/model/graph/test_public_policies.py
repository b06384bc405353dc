import time

import onnx
import pytest
import torch

from covey.core.model.graph.parity import max_error
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.model.trainable import network_of
from covey.core.policy.signature import GraphInput, RecurrentState, Signature
from tests.core.model.graph.networks import flat_gradient
from tests.graphs import plain_contract, with_signature

pytestmark = pytest.mark.real_data


def policy_at(path):
    def shape(tensor):
        return [dim.dim_value for dim in tensor.type.tensor_type.shape.dim]

    graph = onnx.load(path).graph
    (observation, *before), (action, *after) = graph.input, graph.output
    pairs = zip(before, after, strict=True)
    signature = Signature(
        inputs=[GraphInput(name=observation.name, shape=shape(observation))],
        state=[RecurrentState(input=a.name, output=b.name, shape=shape(a)) for a, b in pairs],
        action=action.name,
    )
    contract = plain_contract(shape(observation)[1], shape(action)[1])
    return with_signature(path.read_bytes(), contract, signature)


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("unitree/g1_lstm/policy.onnx", 31_404),
        ("unitree/g1_mlp/policy.onnx", 414_237),
        ("onnx/mujoco_playground/g1_policy.onnx", 224_954),
        ("onnx/mujoco_playground/go1_policy.onnx", 192_408),
    ],
)
def test_the_interpreter_agrees_with_onnxruntime(data, path, parameters):
    policy = from_onnx(file := policy_at(data / path))
    assert max_error(file) < 1e-4
    assert policy.architecture.parameters == parameters
    assert to_onnx(policy) == file


def test_the_gradient_of_250_recurrent_steps_takes_under_15_ms(data):
    policy = from_onnx(policy_at(data / "unitree/g1_lstm/policy.onnx"))
    module, inputs = network_of(policy.architecture, policy.weights), torch.randn(250, 1, 47)
    times_s = []
    for _ in range(10):
        start = time.thread_time()
        flat_gradient(module.sequence(inputs, module.initial_state(1))[0].sum(), module)
        times_s.append(time.thread_time() - start)
    assert min(times_s) < 0.015

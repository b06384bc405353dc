import numpy as np
import pytest
import torch
from torch import nn

from covey.core.errors import InputError
from covey.core.policy.signature import GraphInput, Signature
from covey.core.runtime import PolicyRuntime
from tests.graphs import Recurrent, exported, lstm_policy, plain_contract, with_signature


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def runtime_of(function, contract, inputs=None, **signature):
    inputs = inputs or [GraphInput(name="obs", shape=(1, contract.observation_size))]
    samples = {tensor.name: torch.zeros(tensor.shape) for tensor in inputs}
    axes = {name: {0: "batch"} for name in samples} if signature.get("batched") else None
    file = exported(Function(function), samples, ["out"], dynamic_axes=axes)
    signature = Signature(inputs=inputs, action="out", **signature)
    return PolicyRuntime(with_signature(file, contract, signature))


def counting(obs):
    """A chunk of three actions: the observation, plus 0, 10 and 20."""
    return obs[:, None, :] + torch.tensor([[0.0], [10.0], [20.0]])


def test_each_robot_carries_its_own_state_until_it_is_reset():
    module, contract = Recurrent(3, 2), plain_contract(3, 2)
    runtime = PolicyRuntime(lstm_policy(contract, module))
    seen = np.random.default_rng(0).normal(size=(8, 2, 3)).astype("f4")

    def in_torch(rows):
        return module.actor(module.rnn(torch.tensor(rows))[0]).detach().numpy()

    actor = runtime.actor(2)
    actions = [actor.act(rows) for rows in seen[:5]]
    actor.reset(np.array([1]))
    actions = np.array(actions + [actor.act(rows) for rows in seen[5:]])
    np.testing.assert_allclose(actions[:, 0], in_torch(seen[:, 0]), atol=1e-6)
    np.testing.assert_allclose(actions[5:, 1], in_torch(seen[5:, 1]), atol=1e-6)
    np.testing.assert_array_equal(runtime.play({"observation": seen[:, 0]}), actions[:, 0])
    with pytest.raises(InputError, match="has memory"):
        runtime(seen[0])


@pytest.mark.parametrize("batched", [False, True])
def test_a_graph_sees_each_frame_shifted_then_clipped_then_scaled(batched):
    term = {"name": "q", "offset": [1, 2], "scale": [2, -3], "clip": 1, "history": 2}
    contract = plain_contract(4, 4, observation=[term], action_limit=2.5)
    runtime = runtime_of(lambda obs: obs * 1, contract, batched=batched)
    seen = np.array([[1.5, 2.5, 9, -9], [1, 2, 0.5, 2]])
    for actions in runtime.actor(2).act(seen), runtime(seen):
        assert actions.tolist() == [[1, -1.5, 2, 2.5], [0, 0, -1, 0]]


@pytest.mark.parametrize(
    ("execute", "expected"),
    [(None, [0, 10, 20, 3, 13]), (2, [0, 10, 2, 12, 4]), (1, [0, 1, 2, 3, 4])],
)
def test_a_chunk_is_executed_before_the_next_is_asked_for(execute, expected):
    runtime = runtime_of(counting, plain_contract(1, 1), execute=execute)
    assert runtime.play({"observation": np.arange(5.0)[:, None]})[:, 0].tolist() == expected


@pytest.mark.parametrize("batched", [False, True])
def test_a_reset_drops_the_rest_of_that_robots_chunk(batched):
    actor = runtime_of(counting, plain_contract(1, 1), batched=batched).actor(2)
    actor.act(np.zeros((2, 1)))
    actor.reset(np.array([False, True]))
    assert actor.act(np.ones((2, 1))).tolist() == [[10], [1]]


def test_ensembling_weighs_older_chunks_more():
    actor = runtime_of(counting, plain_contract(1, 1), ensemble=0.5).actor()
    for _ in range(2):
        actions = [actor.act(np.array([[step]], "f4")).item() for step in range(4)]
        actor.reset()
        proposals = [0], [10, 1], [20, 11, 2], [21, 12, 3]
        means = [np.average(row, weights=np.exp(-0.5 * np.arange(len(row)))) for row in proposals]
        assert actions == pytest.approx(means)


@pytest.mark.parametrize("function", [lambda obs: obs * 1, lambda obs: obs.argmax(1)])
def test_a_discrete_policy_gives_the_action_of_its_choice(function):
    choices = [{"name": "left", "action": [-1, 1]}, {"name": "right", "action": [1, -1]}]
    actor = runtime_of(function, plain_contract(2, 2, choices=choices)).actor(2)
    assert actor.act(np.array([[0.0, 1], [3, 2]])).tolist() == [[1, -1], [-1, 1]]


@pytest.mark.parametrize(
    ("layout", "shape", "white"), [("chw", (1, 3, 2, 4), 1), ("hwc", (1, 2, 4, 3), 255)]
)
def test_a_picture_reaches_its_input_in_that_inputs_layout(layout, shape, white):
    contract = plain_contract(1, 1, cameras=[{"name": "top", "height": 2, "width": 4}])
    inputs = [GraphInput(name="image", shape=shape, reads=["top"], layout=layout, white=white)]
    green = (0, 1, 1, 3) if layout == "chw" else (0, 1, 3, 1)
    runtime = runtime_of(lambda image: image[green].reshape(1, 1), contract, inputs)
    picture = np.arange(24, dtype=np.uint8).reshape(1, 2, 4, 3)
    expected = pytest.approx(22 / 255 * white)
    assert runtime.actor().act(np.zeros((1, 1)), {"top": picture}).item() == expected
    channel = picture.transpose(0, 3, 1, 2).reshape(1, -1) / 255
    assert runtime.play({"observation": np.zeros((1, 1)), "top": channel}).item() == expected
    with pytest.raises(InputError, match="needs a picture from the camera top"):
        runtime.actor().act(np.zeros((1, 1)))
    with pytest.raises(InputError, match=r"is uint8 .* not float64"):
        runtime.actor().act(np.zeros((1, 1)), {"top": picture / 255})


def test_an_output_that_holds_no_whole_action_is_refused():
    with pytest.raises(InputError, match="gives 3 values, and the contract has 2 actuators"):
        runtime_of(lambda obs: obs * 1, plain_contract(3, 2)).actor()

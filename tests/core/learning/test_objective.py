from dataclasses import replace

import numpy as np
import pytest
import torch
from covey_examples.latent_actions import LatentActions, LatentCloning
from torch import nn

from covey.client.training import local_update
from covey.core.data.episode_builder import episodes
from covey.core.episode import ACTION, OBSERVATION, OPERATOR
from covey.core.learning import objective as objective_module
from covey.core.learning.objective import Objective
from covey.core.learning.windows import choose_windows
from covey.core.model.graph.parity import max_error
from covey.core.model.onnx_file import from_onnx
from covey.core.policy.signature import Signature
from covey.core.runtime import PolicyRuntime
from covey.core.task import Cloning, Corrections
from tests.client.training.test_session import invitation, learn, learner
from tests.core.data.test_episode_builder import CONTRACT as ONE_JOINT
from tests.core.data.test_episode_builder import write
from tests.graphs import exported, lstm_policy, with_signature
from tests.support import CONTRACT, LINEAR, TRUTH, episode

LSTM = lstm_policy(CONTRACT)


def objective_of(spec, weights, task, examples=64, **options):
    objective = Objective(spec, task, examples, **options)
    objective.model.load(weights)
    return objective


def test_windows_end_with_an_example_and_do_not_overlap():
    windows = choose_windows(np.array([3, 40, 41, 42, 99]), length=10, examples=64)
    assert [(window.start, window.stop) for window in windows] == [(0, 4), (33, 43), (90, 100)]
    assert len(choose_windows(np.arange(1000), length=32, examples=64)) in (2, 3)
    assert choose_windows(np.zeros(0, int), length=32, examples=64) == []


def test_a_window_has_the_state_that_the_robot_would_have_had():
    policy, recorded = from_onnx(LSTM), episode(0, steps=60, takeover=slice(20, 55))
    objective = objective_of(policy.architecture, policy.weights, Corrections(), 8, window=4)
    encoded = objective.encode(recorded)
    steps = encoded.sequences.steps
    errors = (PolicyRuntime(LSTM).play(recorded.channels) - recorded.channels[ACTION])[steps]
    expected = np.square(errors).sum(axis=1).mean() / 2 * objective.model.loss_scale
    assert (len(steps), steps.min() >= 20) == (8, True)
    assert objective.score(encoded) == pytest.approx(expected, rel=1e-4)


class Clocked(nn.Module):
    """It has a state, reads the step, and gives chunks of three."""

    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(8, 4), nn.Linear(4, 6)

    def forward(self, obs, step, h_in):
        hidden = self.cell(torch.cat([obs, step / 10, h_in], 1)).tanh()
        return self.head(hidden), hidden


def test_a_policy_with_state_and_chunks_trains_on_the_step_that_a_robot_gives_it():
    samples = {"obs": torch.zeros(1, 3), "step": torch.zeros(1, 1), "h_in": torch.zeros(1, 4)}
    inputs = [
        {"name": "obs", "shape": (1, 3)},
        {"name": "step", "shape": (1, 1), "reads": ["episode_step"]},
    ]
    state = [{"input": "h_in", "output": "h_out", "shape": (1, 4)}]
    signature = Signature(inputs=inputs, state=state, action="chunk")
    file = with_signature(exported(Clocked(), samples, ["chunk", "h_out"]), CONTRACT, signature)
    policy, recorded = from_onnx(file), episode(0, steps=30, takeover=slice(0, 0))
    objective = objective_of(policy.architecture, policy.weights, Cloning(chunk=3), window=4)
    errors = PolicyRuntime(file).play(recorded.channels) - recorded.channels[ACTION]
    expected = np.square(errors).sum(axis=1).mean() / 2 * objective.model.loss_scale
    assert objective.score(objective.encode(recorded)) == pytest.approx(expected, rel=1e-4)
    assert max_error(file) < 1e-5


@pytest.mark.parametrize("factor", [-1, 1e3, 1e30, np.nan])
def test_one_episode_moves_a_recurrent_policys_sum_by_at_most_the_clipping_norm(factor):
    """Central mode leaves the noise out, and a release is in units of the norm."""
    invited = invitation(guarantee={"epsilon": 8, "mode": "central"}, window=8, examples=16)
    policy = from_onnx(LSTM)
    query = learn(invited, model=policy.architecture, weights=policy.weights)
    first, odd, last = (episode(number, steps=24) for number in range(3))
    odd = replace(odd, channels=odd.channels | {OBSERVATION: factor * odd.channels[OBSERVATION]})
    together, without, alone = (
        learner(invited, held).learn(query) for held in ([first, odd, last], [first, last], [odd])
    )
    assert np.linalg.norm(together - without) <= 1 + 1e-6 < np.linalg.norm(without) * 2
    np.testing.assert_allclose(together - without, alone, atol=1e-6)


def test_a_chunk_has_no_loss_past_the_end_of_its_takeover():
    recorded = episode(0, steps=6, takeover=slice(1, 3))
    recorded.channels[OPERATOR][5] = 1
    examples = Corrections(chunk=2).examples(recorded)
    assert examples.steps.tolist() == [1, 2, 5]
    assert examples.mask.sum(axis=1).tolist() == [4, 2, 2]
    chunked = LINEAR.model_copy(update={"outputs": 4})
    objective = objective_of(chunked, np.zeros(chunked.parameters), Corrections(chunk=2))
    squares = np.square(recorded.channels[ACTION][[1, 2, 2, 5]]).sum()
    assert objective.score(objective.encode(recorded)) == pytest.approx(squares / 2 / 2 / 3)


def test_a_chunk_ends_where_the_log_lacks_steps(tmp_path):
    time_s, values = np.arange(5) / 10, np.array([1, 2, np.nan, 4, 5])
    package = write(tmp_path, dict.fromkeys((OBSERVATION, ACTION), (time_s, values)))
    [(_, _, built)] = episodes(package, ONE_JOINT)
    assert Cloning(chunk=2).examples(built).mask[:, 1].tolist() == [True, False, True, False]


def test_the_class_of_a_step_is_its_nearest_choice():
    recorded = episode(0)
    task = Cloning(classes=2, choices=[(-1, 0), (1, 0)])
    classes = task.examples(recorded).targets[:, 0]
    np.testing.assert_equal(classes, recorded.channels[ACTION][:, 0] > 0)


class CountingCamera:
    shape = 50, 12

    def __init__(self):
        self.decoded = 0

    def __getitem__(self, rows):
        self.decoded += len(rows)
        return np.ones((len(rows), 12), np.float32)


def test_only_the_chosen_pictures_are_decoded_and_they_pass_in_batches(monkeypatch):
    camera, spec = (
        CountingCamera(),
        LINEAR.model_copy(update={"input_offset": (0,) * 15, "input_scale": (1,) * 15}),
    )
    recorded = replace(episode(0), channels=episode(0).channels | {"front": camera})
    task = Cloning(inputs=(OBSERVATION, "front"))
    objective = objective_of(spec, np.ones(spec.parameters), task, examples=7)
    encoded = objective.encode(recorded)
    whole = objective.gradient(encoded)
    monkeypatch.setattr(objective_module, "_BATCH_VALUES", 30)
    np.testing.assert_allclose(objective.gradient(encoded), whole, rtol=1e-5)
    assert camera.decoded == 7


def test_episodes_past_the_memory_budget_are_read_again_with_the_same_result(monkeypatch):
    invited, reads = invitation(guarantee=None), []
    expected = learner(invited, map(episode, range(3))).learn(learn(invited, weights=-TRUTH))
    monkeypatch.setattr(local_update, "KEPT_BYTES", 1500)  # one episode's examples take 1,000
    readers = [lambda seed=seed: reads.append(seed) or episode(seed) for seed in range(3)]
    update = local_update.LocalUpdate(invited, readers, [], None)
    for _ in range(2):
        np.testing.assert_equal(update.learn(learn(invited, weights=-TRUTH)), expected)
    assert reads == [0, 1, 2, 1, 2]


class Forgetful(nn.Module):
    """It changes its input, a buffer, an attribute and a weight."""

    def __init__(self):
        super().__init__()
        self.norm, self.head, self.seen = nn.BatchNorm1d(3), nn.Linear(3, 2), []

    def forward(self, inputs):
        inputs /= 10
        self.norm.train()(inputs)
        self.seen.append(inputs.mean())
        with torch.no_grad():
            self.head.bias.add_(inputs.mean())
        return self.head(inputs - self.norm.running_mean + sum(self.seen))


def test_a_module_carries_nothing_from_one_episode_to_the_next(install):
    objective = objective_of(*install("forgetful", Forgetful), Cloning())
    first, second = objective.encode(episode(0)), objective.encode(episode(1))
    before = objective.gradient(first)
    objective.gradient(second)
    np.testing.assert_equal(objective.gradient(first), before)


def test_a_task_owns_its_loss_with_random_numbers_of_each_episodes_own(install):
    spec, weights = install("latent", lambda: LatentActions(inputs=3, outputs=2))
    objective = objective_of(spec, weights, LatentCloning(), seed=lambda: 1)
    first, shorter = objective.encode(episode(0)), objective.encode(episode(1, steps=9))
    state, before = torch.get_rng_state(), objective.gradient(first)
    objective.gradient(shorter)
    np.testing.assert_equal(objective.gradient(first), before)
    assert torch.equal(torch.get_rng_state(), state)
    assert before[:10].any()  # of the encoder, which only the task's loss reaches
    unseeded = objective_of(spec, weights, LatentCloning())
    assert unseeded.score(first) != unseeded.score(first)

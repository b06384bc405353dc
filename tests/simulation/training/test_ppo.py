from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from covey.core.errors import InputError
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.spec import Trainable
from covey.core.runtime import PolicyRuntime
from covey.simulation.backends.choice import MUJOCO
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.loading import load_robot
from covey.simulation.training import ppo
from covey.simulation.training.action_units import action_units
from covey.simulation.training.learner import Learner, require_refinable
from covey.simulation.training.refinement import ClipCurriculum, ClipScenario, Refining, refine
from tests.graphs import Recurrent, lstm_policy
from tests.simulation.turntable import GOAL, policy_of, turntable


@pytest.fixture
def robot(tmp_path):
    return turntable(tmp_path)


@pytest.fixture
def scenario(robot):
    """A clip of six steps. It resumes at the fifth, and an operator gave -1 in the last two."""
    seen = np.linspace(0.4, 0.8, 6, dtype=np.float32)[:, None]
    return ClipScenario(
        conditions={},
        weight=1.0,
        starts=(np.zeros((1, 3)), seen[4:5]),
        corrections=(seen[4:], np.full((2, 1), -1.0)),
        on_map=None,
        observations=seen,
        start_rows=np.array([4]),
        corrected_rows=np.array([4, 5]),
    )


def mean_reward(robot, file):
    world, slots = robot.world(16, np.random.default_rng(1)), np.arange(16)
    world.place(slots, {})
    actor, rewards = PolicyRuntime(file).actor(16), []
    for _ in range(10):
        world.step(actor.act(world.observe()), slots >= 0)
        rewards.append(world.reward())
    return np.mean(rewards)


@pytest.mark.full_size
def test_recurrent_ppo_raises_the_reward_and_writes_the_users_own_file(robot, tmp_path):
    text = (tmp_path / "description.toml").read_text()
    (tmp_path / "description.toml").write_text(text.replace("at_most = 0.2", "at_most = 2"))
    robot, file = load_robot(tmp_path), lstm_policy(robot.contract)
    config = ppo.PpoConfig(iterations=20, models=8, horizon=12, minibatch=192, step_size=3e-3)
    trained = to_onnx(ppo.train(robot, from_onnx(file), config, 0))
    assert mean_reward(robot, trained) > 1.3 * mean_reward(robot, file)
    rng = np.random.default_rng(0)
    assert run_episodes(robot, PolicyRuntime(trained), [{}] * 20, rng).succeeded.mean() >= 0.7
    before, after = (onnx.load_model_from_string(data).graph for data in (file, trained))
    assert (after.input, after.output, after.node) == (before.input, before.output, before.node)


def test_the_first_update_sees_a_ratio_of_one_across_episodes_and_resumed_clips(
    robot, scenario, monkeypatch
):
    log_ratios, resets, log_ratio = [], [], ppo._Trainer._log_ratio

    def watched(trainer, batch, rows):
        resets.append(int(batch.starts[1:].sum()))
        log_ratios.append((result := log_ratio(trainer, batch, rows)).abs().max().item())
        return result

    monkeypatch.setattr(ppo._Trainer, "_log_ratio", watched)
    start = from_onnx(lstm_policy(robot.contract))
    refine(robot, start, [scenario], Refining(iterations=2, models=4))
    assert min(resets) >= 16 and len(log_ratios) == 8
    assert max(log_ratios[0], log_ratios[4]) < 1e-4 < log_ratios[1]


def test_an_episode_starts_with_no_memory_or_with_that_of_its_clip(robot, scenario):
    module = Recurrent(1, 1)
    actor = Learner(from_onnx(lstm_policy(robot.contract, module)))
    curriculum = ClipCurriculum(
        robot, [scenario], Refining(models=2, resumed_share=1), None, MUJOCO
    )
    curriculum.place(np.arange(4), 0.25, 0)
    curriculum.place(np.arange(4, 8), 0.75, 0)
    curriculum.state = tuple(part + 1 for part in actor.initial_state(8))
    curriculum.follow(actor, 1)
    curriculum.restart(np.array([0, 4]))
    _, expected = module.rnn(torch.tensor((scenario.observations[:4] - 0.6) * 5))
    for part, warmed in zip(curriculum.state, expected, strict=True):
        assert not part[0].any() and part[1].eq(1).all()
        torch.testing.assert_close(part[4, 0], warmed.detach())


@pytest.mark.parametrize("trainable", [Trainable(weights=("actor.*",)), Trainable(rank=2)])
def test_chosen_weights_of_a_recurrent_policy_follow_the_labels(robot, scenario, trainable):
    start = from_onnx(file := lstm_policy(robot.contract), trainable)
    settings = Refining(iterations=3, models=2, corrections=100, teleoperator=100)
    refined = refine(robot, start, [scenario], settings, teleoperator=lambda seen: 0 * seen - 1)
    before, after = (
        PolicyRuntime(data).play({"observation": scenario.observations})[4:]
        for data in (file, to_onnx(refined))
    )
    assert (after < before).all()


def test_exploration_follows_the_units_of_the_actions(tmp_path):
    def units(scale, *contract, gain=1.0):
        robot = turntable(tmp_path, GOAL, *contract, actuator=f", scale = {scale}")
        policy = from_onnx(lstm_policy(robot.contract))
        return action_units(robot, replace(policy, weights=gain * policy.weights))[0]

    assert units(0.25) == 1 and units(np.pi / 180) == pytest.approx(14.3, abs=0.1)
    assert units(0.01, "action_limit = 2") == 2
    assert units(1, gain=30) > 1


def test_what_ppo_cannot_refine_is_refused_with_the_reason(tmp_path):
    camera = 'cameras = [{ name = "wrist", height = 1, width = 1 }]'
    choices = 'choices = [{ name = "stay", action = [0] }, { name = "go", action = [1] }]'
    for line, reads, size, reason in (
        ("", "observation", 1, "chunks of 2 actions"),
        (choices, "observation", 1, "discrete actions"),
        (camera, "wrist", 3, "the camera wrist"),
    ):
        robot = turntable(tmp_path, GOAL, line)
        file = policy_of(robot, lambda values: values[:, :1].repeat(1, 2), reads, size)
        with pytest.raises(InputError, match=f"cannot be refined.*{reason}"):
            require_refinable(PolicyRuntime(file))

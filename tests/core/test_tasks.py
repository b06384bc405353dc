from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED
from covey.core.errors import InputError
from covey.core.model import factory, trainable
from covey.core.model.onnx_file import to_onnx
from covey.core.policy.spec import Policy
from covey.core.runtime import PolicyRuntime
from covey.core.task import AdvantageWeighted, Cloning
from covey.server.training.optimiser import InitialModel
from tests.support import CONTRACT, episode, toy_problem, toy_run, train


def test_a_chunk_is_the_next_actions_and_repeats_the_last():
    three = episode(0, steps=3)
    first, second, third = three.channels[ACTION]
    targets = Cloning(chunk=2).examples(three).targets
    np.testing.assert_equal(targets, [[*first, *second], [*second, *third], [*third, *third]])


def exploring(seed):
    """The policy proposes zero. An operator takes over after the left joint goes too far left."""
    rng, whole = np.random.default_rng(seed), episode(seed)
    actions = rng.standard_normal((50, 2))
    helped = np.append(False, actions[:-1, 0] > 1.2)
    actions[helped] = np.nan  # a joystick gives no joint targets
    changes = {ACTION: actions, PROPOSED: np.zeros((50, 2)), OPERATOR: helped[:, None] * 1.0}
    return replace(whole, channels=whole.channels | changes)


def test_awr_moves_away_from_what_led_to_takeovers_without_the_operators_actions():
    run = toy_run(privacy=False, episodes=20, task={"name": "awr", "discount": 0.3})
    problem = toy_problem(run)
    problem.shards = [[exploring([robot, n]) for n in range(20)] for robot in range(6)]
    left, right = train(run, problem=problem).weights[-2:]
    assert left < -0.15 < -0.05 < right < 0.05


def test_awr_learns_nothing_from_an_episode_without_trouble():
    explored = exploring(0)
    calm = replace(explored, channels=explored.channels | {OPERATOR: np.zeros((50, 1))})
    assert len(AdvantageWeighted().examples(calm).inputs) == 0


def with_batch_norm():
    encoder = nn.Sequential(nn.Linear(3, 16), nn.Dropout()).requires_grad_(False)
    return nn.Sequential(encoder, nn.BatchNorm1d(16), nn.Linear(16, 2))


def test_a_module_trains_with_its_frozen_parts_and_buffers_untouched(install):
    spec, weights = install("normed", with_batch_norm)
    assert spec.parameters == 2 * 16 + 17 * 2
    problem = toy_problem(run := toy_run(privacy=False, rounds=40))
    problem.start = InitialModel(model=spec, weights=weights)
    trained, test = train(run, problem=problem).weights, episode(99).channels
    assert factory.frozen_sha256(trainable.model_for(spec).module) == spec.frozen_sha256
    policy = PolicyRuntime(to_onnx(Policy(CONTRACT, spec, trained)))
    np.testing.assert_allclose(policy(test[OBSERVATION]), test[ACTION], atol=0.1)


def test_a_factory_whose_frozen_weights_differ_between_machines_is_refused(install):
    def unrepeatable():
        torch.manual_seed(np.random.default_rng().integers(2**31))
        return with_batch_norm()

    with pytest.raises(InputError, match="other frozen weights"):
        trainable.model_for(install("unrepeatable", unrepeatable)[0])

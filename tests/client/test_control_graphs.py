"""`Controller` with policies that have state, chunks, choices or cameras."""

import numpy as np
import pytest

from covey.client.control import Controller, NoActionError
from covey.client.directory import RobotDirectory
from covey.client.settings import RobotSettings
from covey.client.updates.slots import Slots
from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from tests.policy_kinds import KINDS, failing_policy, put_in_slot, steps_for


@pytest.fixture
def directory(tmp_path):
    return RobotDirectory.create(tmp_path, RobotSettings(name="robot", hardware="toy"))


def running(directory, onnx, version=1):
    put_in_slot(directory, onnx, version)
    (controller := Controller(directory.path)).begin_episode()
    return controller


@pytest.mark.parametrize("kind", KINDS)
def test_each_episode_gives_the_actions_that_playing_its_log_gives(directory, kind):
    contract = put_in_slot(directory, onnx := KINDS[kind](), 2, shadow=True).contract
    controller, steps = running(directory, onnx), list(steps_for(contract))
    observations, pictures, taken_over = zip(*steps, strict=True)
    channels = {"observation": np.array(observations), "operator": np.array(taken_over)[:, None]}
    for name in pictures[0]:
        channels[name] = np.array([row[name].transpose(2, 0, 1).ravel() for row in pictures]) / 255
    played = PolicyRuntime(onnx).play(channels)
    for _ in range(2):
        for (observation, seen, helped), expected in zip(steps, played, strict=True):
            proposal = controller.shadow_action(observation, seen, taken_over=helped)
            if np.isnan(expected).all():
                assert proposal is None
                with pytest.raises(NoActionError, match="observation is not finite"):
                    controller(observation, seen, taken_over=helped)
            else:
                action = controller(observation, seen, taken_over=helped)
                np.testing.assert_allclose([action, proposal], [expected] * 2, atol=1e-6)
        controller.begin_episode()


@pytest.mark.parametrize("kind", ["chunks", "ensemble"])
def test_no_action_that_was_planned_before_a_takeover_or_a_gap_is_used_after_it(directory, kind):
    controller = running(directory, KINDS[kind]())
    controller([0, 0, 0])
    assert controller([1, 1, 1], taken_over=True)[0] > 5
    assert controller([2, 2, 2]).tolist() == [2, 2]
    with pytest.raises(NoActionError):
        controller([np.inf, 0, 0])
    assert controller([3, 3, 3]).tolist() == [3, 3]


def test_an_observation_that_is_not_finite_leaves_the_state_as_it_was(directory):
    controller = running(directory, KINDS["recurrent"]())
    first, second = controller([1, 0, 0]), controller([1, 0, 0])
    controller.begin_episode()
    controller([1, 0, 0])
    with pytest.raises(NoActionError):
        controller([np.nan, 0, 0])
    assert controller([1, 0, 0]).tolist() == second.tolist() != first.tolist()


def test_a_graph_that_fails_while_it_runs_is_given_up(directory):
    put_in_slot(directory, KINDS["chunks"]())
    put_in_slot(directory, failing_policy(), 3, shadow=True)
    controller = running(directory, failing_policy(), 2)
    assert controller.shadow_action([99, 0, 0]) is None
    with pytest.raises(NoActionError, match="does not run"):
        controller([99, 0, 0])
    assert controller.begin_episode().version == 1
    assert Slots(directory.policies).reverted[0].cause == "fault"


def test_wrong_pictures_are_the_callers_fault(directory):
    put_in_slot(directory, KINDS["chunks"]())
    put_in_slot(directory, KINDS["pictures"](), 3, shadow=True)
    controller, good = running(directory, KINDS["pictures"](), 2), np.zeros((4, 6, 3), np.uint8)
    for pictures, cause in (
        (None, "needs a picture from the camera top"),
        ({"top": good}, "needs a picture from the camera wrist"),
        ({"top": good, "wrist": good[:2]}, r"not uint8 \(2, 6, 3\)"),
        ({"top": good / 255, "wrist": good}, "not float64"),
        (good, "by their cameras' names"),
    ):
        with pytest.raises(InputError, match=cause):
            controller([0, 0, 0], pictures)
    assert controller.shadow_action([0, 0, 0]) is None
    assert controller([0, 0, 0], {"top": good, "wrist": good}).tolist() == [0, 0]
    assert controller.begin_episode().version == 2

import errno
import subprocess
import sys

import numpy as np
import pytest

from covey.client import control
from covey.client.control import Controller, NoActionError
from covey.client.updates import probation, slot_state, slots
from covey.core.errors import InputError
from covey.core.protocol.gateway import CheckIn
from covey.server import releases
from covey.simulation.evidence.verdicts import Certified
from tests.releasing import assign, holds, install, sign, verdict
from tests.support import toy_policy


@pytest.fixture
def robot(embedded):
    return embedded.add_robot()


@pytest.fixture
def controller(robot):
    return Controller(robot.directory.path)


def run(controller, *outcomes):
    """The release of each episode."""
    versions = []
    for outcome in outcomes:
        versions.append(controller.begin_episode().version)
        controller.end_episode(outcome)
    return versions


def causes(robot):
    return [(reversion.version, reversion.cause) for reversion in robot.slots.reverted]


def test_the_policy_changes_between_episodes_and_never_within_one(embedded, robot, controller):
    controller.begin_episode()
    install(embedded, robot)
    first = controller([1, 0, 0])
    controller.end_episode("succeeded")
    with pytest.raises(NoActionError, match="begin_episode"):
        controller([1, 0, 0])
    assert controller.begin_episode().version == 2
    second, third = controller([1, 0, 0]), controller(np.array([2.0, 0, 0]))
    np.testing.assert_allclose([first, second, third], [[0, 0], [0.5, 0.2], [1, 0.4]])


def test_observations_outside_the_certified_range_are_flagged(embedded, robot, controller):
    certified = Certified(low=(-1, -2, 0.1), high=(1, 2, 0.1))
    onnx = toy_policy(1)
    releases.create(embedded.fleet, onnx, verdict(onnx, certified=certified))
    install(embedded, robot, 2)
    controller.begin_episode()
    for seen, outside in (
        ([1, -2, 0.1], 0),
        ([1.01, 0, 0.1], 1),
        ([0, -2.1, 0.1], 1),
        ([0, 0, 0.1], 0),
    ):
        assert np.isfinite(controller(seen)).all()
        assert (controller.outside, controller.outside_terms()) == (outside, ["state"] * outside)


def test_a_bad_observation_gives_no_action_and_is_not_the_policys_fault(
    embedded, robot, controller
):
    install(embedded, robot)
    controller.begin_episode()
    with pytest.raises(NoActionError, match="observation is not finite"):
        controller([np.nan, 0, 0])
    with pytest.raises(InputError, match="shape"):
        controller([1])
    assert controller.outside and controller.begin_episode().version == 2


def test_an_action_that_is_not_finite_is_withheld_and_ends_the_trial(embedded, robot, controller):
    install(embedded, robot, sign(embedded, 1e30))
    controller.begin_episode()
    with pytest.raises(NoActionError, match="release 2 gave no finite action"):
        controller([1e30, 0, 0])
    assert (causes(robot), controller.begin_episode().version) == ([(2, "fault")], 1)


def test_a_shadow_proposes_beside_the_policy(embedded, robot, controller):
    install(embedded, robot, shadow=True)
    assert (controller.begin_episode().version, controller.shadow.version) == (1, 2)
    assert controller.shadow_action([1, 0, 0]).tolist() == pytest.approx([0.5, 0.2])
    assert controller([1, 0, 0]).tolist() == [0, 0]


@pytest.mark.parametrize(("outcome", "cause"), [("fell", "falls"), ("failed", "failures")])
def test_a_bad_trial_reverts_with_no_network_and_for_good(
    embedded, robot, controller, outcome, cause
):
    run(controller, *["succeeded"] * 30)
    install(embedded, robot)
    assert run(controller, *[outcome] * 5) == [2, 2, 2, 1, 1]
    assert causes(robot) == [(2, cause)] and "gave up release 2" in robot.slots.notices()[0]
    for version in 1, 2:
        install(embedded, robot, version)
    assert holds(robot) == (1, None)
    install(embedded, robot, sign(embedded, 2))
    assert holds(robot) == (3, 1)
    install(embedded, robot, 2)  # the fleet rolls back to the one that this robot gave up
    assert holds(robot) == (1, None)


def test_a_robot_at_a_hard_site_keeps_a_policy_that_is_no_worse(embedded, robot, controller):
    run(controller, *["fell", "fell", "failed", "succeeded"] * 5)
    install(embedded, robot)
    assert run(controller, *["fell", "fell", "failed", "succeeded"] * 5) == [2] * 20
    assert not robot.slots.index.on_trial
    assert run(controller, *["fell"] * 30) == [2] * 30  # from here on, the rollout judges it


def test_power_lost_in_the_first_episodes_is_noticed(embedded, robot):
    """meta-mender-community #454: a power loss during the first boot went undetected."""
    install(embedded, robot)
    boots = [Controller(robot.directory.path).begin_episode().version for _ in range(4)]
    assert (boots, causes(robot)) == ([2, 2, 2, 1], [(2, "crashes")])


def test_the_service_judges_a_controller_that_only_writes_outcomes(embedded, robot):
    install(embedded, robot)
    digest = robot.slots.active.policy_sha256
    lines = f"{digest} began\r\n{digest} failed\r\n".encode() * 10
    (robot.directory.policies / "outcomes.log").write_bytes(b"\xff\0torn\n" + lines)
    robot.slots.tend(idle=False)
    assert causes(robot) == [(2, "failures")]


def test_a_release_that_the_control_loop_cannot_load_is_given_up(embedded, robot, monkeypatch):
    install(embedded, robot)
    load = control.RealtimePolicy
    monkeypatch.setattr(
        control,
        "RealtimePolicy",
        lambda given, onnx: load(given, onnx if given.version == 1 else b""),
    )
    assert Controller(robot.directory.path).begin_episode().version == 1
    assert causes(robot) == [(2, "fault")]


def test_a_full_disk_or_a_torn_index_stops_no_episode(embedded, robot, controller, monkeypatch):
    install(embedded, robot)
    robot.slots.report(robot.slots.active.policy_sha256, "faulted")

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    for name in "write_atomically", "append_line":
        monkeypatch.setattr(slots, name, full)
    assert run(controller, "succeeded", "failed") == [1, 1]
    (robot.directory.policies / "slots.json").write_bytes(b"{")
    assert run(controller, "succeeded") == [1]


def test_the_outcomes_stay_few(robot):
    digest, log = robot.slots.active.policy_sha256, robot.directory.policies / "outcomes.log"
    log.write_text(f"{digest} succeeded\n" * 2000)
    robot.slots.tend(idle=False)
    assert log.read_text() == f"{digest} succeeded\n" * probation.HISTORY


def test_a_revoked_policy_finishes_its_episode_and_begins_no_other(embedded, robot, controller):
    controller.begin_episode()
    releases.revoke(embedded.fleet, [1], "test", stop_robots=True)
    embedded.sync()
    assert controller([1, 0, 0]).tolist() == [0, 0]
    with pytest.raises(NoActionError, match="no policy can run"):
        controller.begin_episode()
    assert robot.slots.notices() == ["it has no policy that is not revoked"]
    assign(embedded, robot)
    embedded.sync()
    assert controller.begin_episode().version == 2


def test_revoking_both_newer_releases_leaves_the_oldest(embedded, robot):
    install(embedded, robot)
    assign(embedded, robot, sign(embedded, 2))
    robot.install(gateway := embedded.gateway(robot), gateway.check_in(CheckIn()))
    assert slot_state.revoke(robot.slots.index, [2]).held.keys() == {3}
    assert slot_state.revoke(robot.slots.index, [2, 3]).active.version == 1


def reverted_share(before, after, trials=300):
    rng, count = np.random.default_rng(0), 0
    for _ in range(trials):
        past, tried = (
            ["succeeded" if draw < rate else "fell" for draw in rng.random(length)]
            for rate, length in ((before, probation.HISTORY), (after, probation.EPISODES))
        )
        count += any(probation.judge(tried[:seen], past) for seen in range(1, len(tried) + 1))
    return count / trials


def test_a_trial_spares_an_equal_policy_and_catches_a_far_worse_one():
    assert max(reverted_share(rate, rate) for rate in (0.5, 0.85)) <= 0.02
    assert reverted_share(0.85, 0.2) >= 0.95


def test_the_control_loop_loads_no_heavy_library_and_telemetry_is_off():
    script = (
        "import os, sys, covey.client.recorder, covey.client.control;"
        "print({'torch', 'flwr'} & set(sys.modules), os.environ['ORT_DISABLE_TELEMETRY']);"
        "from flwr.supercore import telemetry; print(telemetry.FLWR_TELEMETRY_ENABLED)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set() 1\n0\n"

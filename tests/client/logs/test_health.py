from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from covey.client import door
from covey.client.logs import health
from covey.client.recorder import Recorder
from covey.core.episode import PROPOSED
from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import FailureCount, HealthReport, Incident, ShadowReport
from covey.core.runtime import PolicyRuntime
from covey.core.signals import JOINT_TORQUE, JOINT_VELOCITY
from tests.policy_kinds import KINDS
from tests.support import CONTRACT, MORNING, episode, over_the_wire, toy_policy

HASH = "0" * 64


def told(robot, kind):
    return [line["content"] for line in door.sent(robot.directory.path) if line["kind"] == kind]


def test_a_day_is_summed_up(embedded):
    robot = embedded.add_robot(Purpose.RECORD, Purpose.MONITORING)
    policy = robot.slots.active.policy_sha256
    smooth = episode(0, takeover=None, policy=policy)
    joints = {JOINT_TORQUE: np.full((50, 2), [2, -3]), JOINT_VELOCITY: np.full((50, 2), 2)}
    embedded.record(
        robot,
        replace(smooth, channels=smooth.channels | joints),
        episode(1, takeover=[3, 4, 30], policy=policy),
        episode(2, takeover=None, fall_at=20, policy=policy),
    )
    embedded.next_day()
    (report,) = told(robot, "HealthReport")
    counts = [report[name] for name in ("episodes", "successes", "falls", "interventions")]
    assert (counts, report["energy_j"], report["shadow"]) == ([3, 1, 1, 2], 49, None)
    kinds = {failure["kind"]: failure["episodes"] for failure in report["failures"]}
    assert kinds.items() >= {"fall": 1, "intervention": 1, "task_failure": 1}.items()


def test_an_episode_that_came_from_no_package_is_kept_and_counted(embedded):
    """The first release's `covey sim walk` stored such episodes."""
    robot = embedded.add_robot(*Purpose)
    robot.episodes.record(episode(0, fall_at=20, policy=robot.slots.active.policy_sha256))
    embedded.next_day()
    (report,) = told(robot, "HealthReport")
    assert (report["episodes"], report["falls"], len(robot.episodes.usable_logs())) == (1, 1, 1)


def test_an_incident_waits_for_no_night_no_network_and_no_allowance(embedded):
    limits = {"night": "01:00-02:00", "daily_mb": 1e-6}
    robots = [
        embedded.add_robot(Purpose.RECORD, *more, **limits) for more in ([Purpose.MONITORING], [])
    ]
    for robot in robots:
        embedded.work(robot, 3, fall_at=20)
        robot.flush(embedded.gateway(robot), lambda: False)
    assert [[incident["kind"] for incident in told(robot, "Incident")] for robot in robots] == [
        ["fall"],
        [],
    ]


def test_a_package_gives_its_incident_at_once_and_its_episodes_energy_and_events(embedded):
    robot = embedded.add_robot(Purpose.RECORD, Purpose.MONITORING)
    policy, zero_s = robot.slots.active.policy_sha256, MORNING.timestamp() + 60
    with Recorder(robot.directory.path) as recorder:
        recorder.begin_episode(policy, time_s=zero_s)
        for step in range(50):
            seen, push_n = np.full(3, step), [100.0 * (step > 20), step / 99, 0, 0, 0, 0]
            recorder.step(
                seen, seen[:2], time_s=zero_s + step / 10, upright=1, power_w=20, wrench=push_n
            )
        recorder.end_episode(True, time_s=zero_s + 5)
    embedded.clock.sleep(120)
    embedded.sync()
    assert told(robot, "Incident") == [
        {"day": f"{MORNING.date()}", "policy_sha256": policy, "kind": "collision"}
    ]
    embedded.next_day()
    (report,) = told(robot, "HealthReport")
    assert (report["energy_j"], report["failures"]) == (98, [{"kind": "collision", "episodes": 1}])
    assert told(robot, "Clip") == []


@pytest.mark.parametrize(
    ("scale", "counts"),
    [
        (1, {"steps": 40, "agreed": 40, "closer": 1}),
        (-1, {"steps": 40, "agreed": 0, "further": 1}),
        (3e38, {"faults": 1}),
    ],
)
def test_a_shadow_is_compared_with_the_running_policy_and_with_the_operator(scale, counts):
    log = episode(0, takeover=slice(10))
    proposed = log.channels["action"].copy()
    proposed[:10] = 0
    channels = log.channels | {PROPOSED: proposed}
    channels["observation"] = channels["observation"] * (1e3 if scale > 1 else 1)
    shadow = PolicyRuntime(toy_policy(scale))
    found = health.shadowing(shadow, replace(log, channels=channels))
    assert dict(found).items() >= counts.items()
    assert found.faults + found.closer + found.further == 1


@pytest.mark.parametrize("kind", ["recurrent", "chunks", "ensemble"])
def test_a_shadow_keeps_its_state_and_its_chunk_through_an_episode(kind):
    shadow, log = PolicyRuntime(KINDS[kind]()), episode(0, takeover=None)
    actor = shadow.actor()
    actions = np.concatenate([actor.act(row[None]) for row in log.channels["observation"]])
    report = health.shadowing(shadow, replace(log, channels=log.channels | {"action": actions}))
    assert (report.steps, report.agreed, report.faults) == (50, 50, 0)


def test_an_episode_without_the_shadows_pictures_is_no_evidence():
    sums = health.DaySums(CONTRACT, PolicyRuntime(KINDS["pictures"]()))
    sums.add(log := episode(0, takeover=None))
    assert sums.report(MORNING.date(), HASH).shadow is None
    black = dict.fromkeys(("top", "wrist"), np.zeros((50, 72), np.float32))
    one_camera = replace(log, channels=log.channels | {"top": black["top"]})
    blind = health.shadowing(PolicyRuntime(KINDS["pictures"]()), one_camera)
    assert (blind.steps, blind.agreed, blind.faults) == (0, 0, 0)
    sums.add(replace(log, channels=log.channels | black))
    report = sums.report(MORNING.date(), HASH)
    assert (report.episodes, report.shadow.episodes, report.shadow.steps) == (2, 1, 50)


def test_reports_cross_the_wire_whole():
    day = {"day": MORNING.date(), "policy_sha256": HASH}
    bare = HealthReport(**day, episodes=3, successes=1, falls=1)
    more = {
        "energy_j": 1.5,
        "failures": (FailureCount(kind="fall", episodes=1),),
        "shadow": ShadowReport(policy_sha256=HASH, episodes=3, steps=9, agreed=2),
    }
    for value in bare, bare.model_copy(update=more), Incident(**day, kind="reverted"):
        assert over_the_wire(value) == value


@pytest.mark.parametrize(
    "wrong",
    [
        {"successes": 3},
        {"energy_j": float("inf")},
        {"failures": [{"kind": "fall", "episodes": 4}]},
        {"failures": [{"kind": "fall", "episodes": 1}] * 2},
        {"failures": [{"kind": "in the kitchen", "episodes": 1}]},
        {"shadow": {"policy_sha256": HASH, "episodes": 1, "agreed": 1}},
    ],
)
def test_a_report_that_cannot_be_true_is_refused(wrong):
    fields = {
        "day": MORNING.date(),
        "policy_sha256": HASH,
        "episodes": 3,
        "successes": 1,
        "falls": 1,
    }
    with pytest.raises(ValidationError):
        HealthReport.model_validate(fields | wrong)

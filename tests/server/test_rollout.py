from datetime import timedelta

import pytest

from covey.core.consent import Purpose
from covey.core.errors import RefusedError
from covey.core.values import sha256
from covey.server import releases, rollout
from covey.server.judge import Counts, Stage, Verdict, Witness, judge
from covey.simulation.verdicts import Gate, Validation
from tests.support import CONTRACT, toy_policy

DAY = timedelta(hours=24)
GOOD, BAD, FALLING = Counts(40, 38, 0), Counts(40, 10, 0), Counts(40, 0, 20)


@pytest.mark.parametrize(
    ("pairs", "elapsed", "verdict"),
    [
        ([(GOOD, GOOD)] * 2, DAY, Verdict.PROMOTE),
        ([(GOOD, GOOD)] * 2, DAY / 2, Verdict.WAIT),
        ([(GOOD, BAD)] * 2, DAY / 2, Verdict.ROLL_BACK),
        ([(Counts(40, 0, 0), FALLING)] * 2, DAY, Verdict.ROLL_BACK),
        ([(GOOD, GOOD), (GOOD, Counts())], DAY, Verdict.WAIT),
        ([(GOOD, Counts(1, 1, 0))], DAY, Verdict.WAIT),
        ([], DAY, Verdict.WAIT),
        ([], 7 * DAY, Verdict.ROLL_BACK),
        # The easy site works less under the new policy, which pooling would call a loss.
        (
            [(Counts(400, 400, 0), Counts(20, 20, 0)), (Counts(20, 0, 0), Counts(400, 0, 0))],
            DAY,
            Verdict.PROMOTE,
        ),
    ],
)
def test_the_judge(pairs, elapsed, verdict):
    witnesses = [Witness(before, after, silent=not after.episodes) for before, after in pairs]
    assert judge(Stage.CANARY, witnesses, elapsed)[0] is verdict


def validation(candidate, current=None, passed=True):
    return Validation(
        candidate_sha256=sha256(candidate),
        current_sha256=sha256(current or toy_policy()),
        comparisons=(),
        gates=(Gate(name="only", passed=passed, detail=""),),
    )


@pytest.mark.parametrize(
    "evidence",
    [
        None,
        validation(toy_policy(1), passed=False),
        validation(toy_policy(2)),
        validation(toy_policy(1), current=toy_policy(3)),
        validation(toy_policy(1)).model_copy(update={"gates": ()}),
    ],
)
def test_only_the_very_file_that_passed_is_released(world, evidence):
    with pytest.raises(RefusedError, match="has not passed"):
        releases.create(world.fleet, toy_policy(1), evidence)
    assert releases.create(world.fleet, toy_policy(1), evidence, override="drill").overridden


def test_no_override_releases_a_policy_with_another_contract(world):
    other = toy_policy(contract=CONTRACT.model_copy(update={"control_hz": 99.0}))
    with pytest.raises(RefusedError, match="contract"):
        releases.create(world.fleet, other, None, override="drill")


@pytest.fixture
def canaries(world):
    for robot in world.add_robots(4):
        world.work(robot)
    world.add_robot(Purpose.RECORD)
    world.add_robots(1)  # it has no past
    world.next_day()
    releases.create(world.fleet, toy_policy(1), validation(toy_policy(1)))
    rollout.start(world.fleet, 2)
    world.sync()
    return [robot for robot in world.robots if robot.slots.active.version == 2]


def test_a_good_release_reaches_every_robot(world, canaries):
    assert len(canaries) == 2
    assert set(canaries) <= set(world.robots[:4])
    for stage in Stage.BETA, Stage.PRODUCTION:
        for robot in canaries:
            world.work(robot)
        world.next_day()
        assert rollout.advance(world.fleet).stage is stage
    world.sync()
    assert {robot.slots.active.version for robot in world.robots} == {2}
    assert releases.policy(world.fleet, releases.production_version(world.fleet)) == toy_policy(1)


def test_a_bad_release_is_rolled_back_on_the_robots_reports(world, canaries):
    for robot in canaries:
        world.work(robot, fall_at=10)
    world.next_day()
    step = rollout.advance(world.fleet)
    world.sync()
    assert step.reason == "worse than before: unaided success 100% to 0%, falls 0% to 100%"
    assert {robot.slots.active.version for robot in world.robots} == {1}


def test_a_robot_that_goes_silent_blocks_promotion(world, canaries):
    for robot in canaries:
        world.work(robot)
    world.next_day(canaries[:1])
    assert rollout.advance(world.fleet).stage is Stage.CANARY
    with pytest.raises(RefusedError, match="still in canary"):
        rollout.start(world.fleet, 2)


def test_a_stages_robots_span_the_fleets_easy_and_hard_sites():
    order = rollout.spread({str(rate): rate for rate in range(100)}, version=2)
    assert (order[:3], len(order)) == (["74", "49", "24"], 100)
    assert (rollout.spread({}, 2), rollout.spread({"a": 1}, 2)) == ([], ["a"])

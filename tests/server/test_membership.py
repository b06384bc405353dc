from datetime import timedelta

import pytest

from covey.core.errors import InputError, RefusedError
from covey.core.protocol import tls
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn
from covey.server import erasures, membership, overview, releases, rollout, subjects
from covey.server.clips import data_engine
from covey.server.storage.authority import Peer
from tests.server.rollout.test_rollout import validation
from tests.support import episode, owner, sent, toy_policy


def hand_over(world, robot, *names):
    membership.move(world.fleet, robot.name, subjects=names, keep_data=True)
    world.clock.sleep(1)


def test_a_robot_has_only_the_consent_that_all_its_subjects_give(world):
    robot = world.add_robot(*Purpose)
    hand_over(world, robot, owner(robot), "lodger")
    subjects.grant(world.fleet, "lodger", [Purpose.RECORD])
    world.sync()
    assert robot.directory.state.consent == {Purpose.RECORD}


@pytest.fixture
def sold(world):
    """Three logs and a clip of the first owner's, and two logs and a clip of the buyer's."""
    world.work(robot := world.add_robot(*Purpose), 3, fall_at=30)
    world.next_day()
    hand_over(world, robot, "buyer")
    subjects.grant(world.fleet, "buyer", list(Purpose))
    world.next_day()
    world.work(robot, 2, fall_at=30)
    world.sync()
    return robot


def days(world):
    return [clip.day.day for clip in data_engine.usable_clips(world.fleet)]


def test_a_buyers_consent_does_not_cover_the_sellers_data(world, sold):
    assert (len(sold.episodes.logs()), len(sold.episodes.usable_logs()), days(world)) == (
        5,
        2,
        [7, 9],
    )
    world.withdraw(sold, Purpose.CLIPS)
    assert days(world) == [9]


@pytest.mark.parametrize(("subject", "logs", "left"), [("owner-0", 2, [9]), ("buyer", 3, [7])])
def test_erasure_takes_only_the_subjects_own_period(world, sold, subject, logs, left):
    erasures.request(world.fleet, subject)
    world.sync()
    assert erasures.run(world.fleet)[0].completed
    assert (len(sold.episodes.logs()), days(world)) == (logs, left)
    assert len(world.fleet.store.keys(f"clips/{sold.name}")) == 1


def test_an_isolated_robot_gets_no_release_until_it_is_let_back(world):
    robot, *_ = world.add_robots(3)
    membership.isolate(world.fleet, robot.name)
    releases.create(world.fleet, toy_policy(1), validation(toy_policy(1)))
    rollout.start(world.fleet, 2)
    world.work(robot, fall_at=30)
    world.next_day()
    assert [robot.slots.active.version for robot in world.robots] == [1, 2, 2]
    assert (days(world), robot.outbox.backlog().items) == ([], 3)
    membership.isolate(world.fleet, robot.name, lift=True)
    world.sync()
    assert days(world) == [7]


def test_erasure_withdraws_an_unused_invitation(world):
    membership.invite(world.fleet, "new", subjects=["someone"], hardware="toy")
    assert [row.state for row in overview.listed(world.fleet)[0]] == ["invited"]
    erasures.request(world.fleet, "someone")
    assert erasures.run(world.fleet)[0].completed
    assert overview.listed(world.fleet)[0] == []


@pytest.mark.parametrize(
    ("robot", "options", "message"),
    [
        ("../x", {}, "robot: use up to 64 ASCII"),
        ("robot-0", {}, "already enrolled"),
        ("new", {"again": True}, "no robot is named"),
        ("new", {"subjects": []}, "--subject"),
        ("new", {"subjects": ["a\nb"]}, "one line"),
        ("new", {"subjects": ["\udcff"]}, "subjects"),
        ("new", {"hardware": "arm"}, "toy, toy-2"),
        ("new", {"hours": float("nan")}, "hours"),
    ],
)
def test_a_bad_invitation_is_named(world, robot, options, message):
    world.add_robot()
    with pytest.raises(InputError, match=message):
        membership.invite(
            world.fleet, robot, **{"subjects": ["Zoë O'Neil"], "hardware": "toy"} | options
        )


def test_a_misspelt_subject_does_not_pass_for_a_withdrawal(world):
    world.add_robot(*Purpose)
    with pytest.raises(InputError, match="not a subject"):
        subjects.withdraw(world.fleet, "onwer-0", [Purpose.TRAIN])


def test_a_fast_clock_does_not_pass_the_sellers_log_to_the_buyer(world):
    robot = world.add_robot(*Purpose)
    robot.episodes.record(episode(0, started=world.clock.now() + timedelta(hours=2)))
    hand_over(world, robot, "buyer")
    world.sync()
    assert (len(robot.episodes.logs()), robot.episodes.usable_logs()) == (1, [])
    erasures.request(world.fleet, owner(robot))
    world.sync()
    assert robot.episodes.logs() == []


@pytest.mark.both_stores
def test_erasing_an_owner_who_came_back_spares_the_one_between(world, sold):
    world.next_day()
    hand_over(world, sold, owner(sold))
    world.next_day()
    world.work(sold, 4)
    erasures.request(world.fleet, owner(sold))
    world.sync()
    assert len(sold.episodes.logs()) == 2
    assert [entry["time"][8:10] for entry in sent(sold) if entry["kind"] == "Clip"] == ["09"]


@pytest.mark.both_stores
def test_a_request_that_waits_for_a_robot_leaves_the_buyer_and_the_ledger_alone(world, sold):
    erasures.request(world.fleet, owner(sold))
    erasures.run(world.fleet)
    entries = world.fleet.verify_ledger().entries
    world.gateway(sold).check_in(CheckIn(ready=True))
    erasures.run(world.fleet)
    assert (overview.listed(world.fleet)[0][0].state, world.fleet.verify_ledger().entries) == (
        "ready",
        entries,
    )


def test_a_move_voids_a_token_that_would_undo_it(world):
    robot = world.add_robot()
    token = membership.invite(world.fleet, robot.name, again=True)
    hand_over(world, robot, "buyer")
    peer = Peer.of(tls.certificate_pem(token.certificate))
    with pytest.raises(RefusedError, match="withdrawn"):
        membership.redeem(world.fleet, peer, robot.directory.identity, robot.directory.tls_key)


@pytest.mark.both_stores
def test_a_canary_stays_one_when_it_is_let_back(world):
    robot, _ = world.add_robots(2)
    rollout.start(
        world.fleet, releases.create(world.fleet, toy_policy(1), None, override="test").version
    )
    for lift in False, True:
        membership.isolate(world.fleet, robot.name, lift=lift)
    world.sync()
    assert robot.slots.active.version == 2

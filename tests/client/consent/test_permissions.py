import json
from datetime import timedelta

import pytest

from covey.client import withdrawal
from covey.client.consent import permissions as local
from covey.client.robot import Robot
from covey.compliance.consent import decisions
from covey.compliance.consent.decisions import Terms
from covey.core.errors import RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn
from covey.core.protocol.grants import Withdrawal
from covey.core.protocol.identity import sign
from covey.lab import in_process
from covey.privacy.dp.messages import ReadinessProbe
from covey.server import membership, subjects
from covey.server.runs import execution
from tests.support import MORNING, sent, toy_run

ALL, RECORD, CLIPS, TRAIN = set(Purpose), Purpose.RECORD, Purpose.CLIPS, Purpose.TRAIN


@pytest.fixture
def robot(embedded):
    """It has a clip in its outbox."""
    made = embedded.add_robot(*Purpose)
    embedded.work(made, 1, fall_at=30)
    assert waiting_clips(made) == 1
    return made


def waiting_clips(robot):
    return len(list(robot.directory.outbox.glob("*.clip")))


def on_server(world, subject="owner-0", at=None):
    return set(subjects.standing(world.fleet, subject, at).purposes)


def test_a_withdrawal_works_offline_and_survives_restarts_and_stale_orders(embedded, robot):
    world, gateway = embedded, embedded.gateway(robot)
    stale = gateway.check_in(CheckIn())
    world.clock.sleep(60)
    withdrawn = world.clock.now()
    withdrawal.withdraw(robot.directory, world.clock, ALL)
    robot = Robot(robot.directory.path, world.clock)
    robot.obey(gateway, stale)
    world.work(robot, 1)
    assert (robot.outbox.backlog().items, len(robot.episodes.logs())) == (0, 1)
    assert json.loads((robot.directory.path / "state.json").read_text())["consent"] == []
    with pytest.raises(RefusedError):
        robot.session.answer(ReadinessProbe())
    assert on_server(world) == ALL

    world.clock.sleep(3600)
    for _ in range(3):
        in_process.sync(robot, gateway)
    assert [line["kind"] for line in sent(robot)].count("Withdrawal") == 1
    then = [on_server(world, at=withdrawn + timedelta(seconds=s)) for s in (-1, 0)]
    assert (then, on_server(world)) == ([ALL, set()], set())
    robot.obey(gateway, stale)
    assert robot.directory.state.consent == set()

    world.grant(robot, RECORD)
    in_process.sync(robot, gateway)
    assert robot.directory.state.consent == {RECORD}
    assert len(subjects.standing(world.fleet, "owner-0").history) == 2 * len(Purpose) + 1
    world.fleet.verify_ledger()


@pytest.mark.parametrize("wrong_s", [0, -1e9, 1e9])
def test_no_wrong_clock_or_unknowing_renewal_defeats_a_withdrawal(embedded, robot, wrong_s):
    embedded.clock.sleep(60 + wrong_s)
    withdrawal.withdraw(robot.directory, embedded.clock, [TRAIN])
    embedded.clock.sleep(60 - wrong_s)
    embedded.grant(robot, TRAIN)
    assert waiting_clips(robot) == 1
    embedded.sync()
    embedded.sync()
    assert robot.directory.state.consent == on_server(embedded) == ALL - {TRAIN}
    assert on_server(embedded, at=MORNING) == ALL


def test_a_sellers_withdrawal_is_not_the_buyers(embedded, robot):
    withdrawal.withdraw(robot.directory, embedded.clock, ALL)
    embedded.clock.sleep(86_400)
    membership.move(embedded.fleet, robot.name, subjects=["buyer"])
    subjects.grant(embedded.fleet, "buyer", [RECORD])
    embedded.sync()
    embedded.sync()
    assert (on_server(embedded), robot.directory.state.consent) == (set(), {RECORD})


def test_only_the_robots_own_signature_withdraws(embedded, robot):
    other, plain = embedded.add_robot(), Withdrawal(id="a", purposes=(TRAIN,))
    for signer, purposes in (other, (TRAIN,)), (robot, (CLIPS,)):
        signature = sign(signer.directory.signing_key, "withdrawal", plain.statement(robot.name))
        forged = plain.model_copy(update={"signature": signature, "purposes": purposes})
        with pytest.raises(RefusedError, match="does not verify"):
            embedded.gateway(robot).withdraw_consent(forged)
    assert on_server(embedded) == ALL


def test_an_isolated_robot_is_still_heard(embedded, robot):
    membership.isolate(embedded.fleet, robot.name)
    withdrawal.withdraw(robot.directory, embedded.clock, [CLIPS])
    embedded.sync()
    assert on_server(embedded) == ALL - {CLIPS}


def test_consent_runs_out_on_a_robot_that_is_offline(embedded, robot):
    terms = Terms(until=MORNING + timedelta(hours=1))
    subjects.grant(embedded.fleet, "owner-0", [RECORD, CLIPS], terms)
    robot.obey(gateway := embedded.gateway(robot), gateway.check_in(CheckIn()))
    embedded.clock.sleep((terms.until - embedded.clock.now()).total_seconds() - 12)
    embedded.work(robot, 1)
    embedded.clock.sleep(1)
    assert embedded.clock.now() == terms.until
    embedded.work(robot, 1)
    assert len(robot.episodes.logs()) == 2
    local.lapse(robot.directory, robot.outbox)
    embedded.clock.sleep(-600)
    assert (robot.directory.state.consent, waiting_clips(robot)) == (
        ALL - {RECORD, CLIPS},
        0,
    )


def test_a_restricted_robot_keeps_everything_and_sends_it_afterwards(embedded, robot):
    def clips_sent():
        return [line["kind"] for line in sent(robot)].count("Clip")

    embedded.clock.sleep(60)
    embedded.work(robot, 2)
    with embedded.fleet.transaction() as ledger:
        decisions.restrict(ledger, "owner-0", "hold:1")
    embedded.next_day()
    state = robot.directory.state
    assert (state.consent, state.restricted, state.reviewed, clips_sent()) == (set(), True, 0, 0)
    assert (waiting_clips(robot), len(robot.episodes.logs())) == (1, 3)
    with embedded.fleet.transaction() as ledger:
        decisions.lift(ledger, "owner-0", "hold:1")
    embedded.sync()
    assert robot.directory.state.allowed_from_s(CLIPS) == MORNING.timestamp()
    assert (clips_sent(), "HealthReport" in {line["kind"] for line in sent(robot)}) == (1, True)


@pytest.mark.parametrize("place", ["robot", "server"])
def test_a_withdrawal_takes_a_robot_out_of_a_secure_sum_that_has_begun(
    embedded, monkeypatch, place
):
    first, asked = embedded.add_robots(10)[0], []

    def answer(content, answer=first.answer):
        reply = answer(content)
        asked.append(content["covey"]["kind"])
        if asked.count("Roster") == 1 and asked[-1] == "Roster":  # it has dealt its shares
            if place == "robot":
                withdrawal.withdraw(first.directory, embedded.clock, [TRAIN])
            else:
                embedded.withdraw(first, TRAIN)
        return reply

    monkeypatch.setattr(first, "answer", answer)
    run = execution.submit(embedded.fleet, toy_run(rounds=2, evaluations=0))
    _, training = in_process.train(embedded.fleet, embedded.robots, run)
    assert [record.robots for record in training.history if not record.failure] == [9, 9]
    assert "Boxes" in (kinds := {line["kind"] for line in sent(first)})
    assert not kinds & {"Masked", "Revealed"}


@pytest.mark.parametrize(
    ("purpose", "trained", "clips", "counted"),
    [(RECORD, 2, 0, 2), (TRAIN, 2, 3, 3), (CLIPS, 3, 0, 3), (Purpose.MONITORING, 3, 3, 2)],
)
def test_a_robot_that_was_offline_learns_of_a_gap(embedded, purpose, trained, clips, counted):
    """It falls before, in and after the gap. The gap empties the outbox of all three clips."""
    world, robot = embedded, embedded.add_robot(*Purpose, a_day=3)
    for decide in world.withdraw, world.grant:
        world.work(robot, 1, fall_at=30)
        world.clock.sleep(60)
        decide(robot, purpose)
    world.work(robot, 1, fall_at=30)
    world.next_day()
    left = sent(robot)
    assert len(robot.episodes.usable_logs()) == trained
    assert [line["kind"] for line in left].count("Clip") == clips
    assert [line["content"]["falls"] for line in left if line["kind"] == "HealthReport"] == [
        counted
    ]


def test_the_first_grant_of_statistics_reaches_back_and_a_gap_stays_a_gap(embedded):
    robot = embedded.add_robot(RECORD, TRAIN)
    for decide in embedded.grant, embedded.withdraw, embedded.grant:
        embedded.work(robot, 1)
        embedded.clock.sleep(60)
        decide(robot, Purpose.STATISTICS)
        embedded.clock.sleep(60)
    embedded.sync()
    assert [log.number for log in robot.episodes.usable_logs(Purpose.STATISTICS)] == [1, 2]
    assert len(robot.episodes.usable_logs(TRAIN)) == 3


def test_a_first_grant_at_noon_does_not_send_the_morning(embedded):
    robot = embedded.add_robot(RECORD)
    embedded.work(robot, 1, fall_at=30)
    embedded.clock.sleep(4 * 3600)
    embedded.grant(robot, *Purpose)
    embedded.next_day()
    assert not {line["kind"] for line in sent(robot)} & {"Clip", "HealthReport", "Incident"}
    assert len(robot.episodes.usable_logs()) == 1

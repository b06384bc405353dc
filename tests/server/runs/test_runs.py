"""Runs on a fleet directory: checkpoints, forecasts, customers' own policies and the schedule."""

from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.settings.floor import Floor
from covey.core.errors import InputError, RefusedError
from covey.core.model.onnx_file import from_onnx
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn
from covey.core.system.clock import SimulatedClock
from covey.lab import in_process
from covey.lab.grid import VirtualGrid
from covey.privacy.dp.messages import ReadinessProbe, Ready
from covey.server import candidates, dossiers, forecast, membership, releases, rollout, runs
from covey.server.alerts import notifications
from covey.server.clips import data_engine
from covey.server.fleet import Fleet
from covey.server.robots.selection import Selection
from covey.server.runs import RunState, execution
from covey.server.service import scheduler
from covey.server.settings import Schedule
from covey.server.staging import production
from covey.server.training.exchange import Broadcast, MessageDispatcher
from covey.server.training.quorum import Attendance, next_step
from covey.server.training.run_file import RunFile
from tests.server.rollout.test_rollout import validation
from tests.support import MORNING, toy_run

LOCAL = {"epsilon": 8, "mode": "local"}


def busy(world, count, **options):
    robots = [world.add_robot(*Purpose, **options) for _ in range(count)]
    for robot in robots:
        world.work(robot, 4, takeover=slice(None))
        world.clock.sleep(1)
    return robots


def crash_once(monkeypatch, hook, at):
    """Before the checkpoint is written, in `summed`; after it, in `asking`."""
    calls, real = iter(range(999)), getattr(execution.CheckpointCallback, hook)

    def crashing(self, training):
        due = next(calls) == at
        if hook == "asking" or not due:
            real(self, training)
        if due:
            raise KeyboardInterrupt

    monkeypatch.setattr(execution.CheckpointCallback, hook, crashing)


@pytest.mark.parametrize(
    ("hook", "at"), [("asking", 0), ("asking", 3), ("summed", 0), ("summed", 4)]
)
def test_a_crashed_run_with_a_retry_ends_at_the_very_same_weights(world, monkeypatch, hook, at):
    robots = busy(world, 2, floor=Floor(modes=("none",)))
    run = toy_run(
        evaluations=0,
        rounds=5,
        retries=1,
        privacy=False,
        strategy={"name": "fedadam"},
        clipping={"quantile": 0.5},
    )
    whole, _ = in_process.train(world.fleet, robots, execution.submit(world.fleet, run))
    crash_once(monkeypatch, hook, at)
    with pytest.raises(KeyboardInterrupt):
        in_process.train(world.fleet, robots, crashed := execution.submit(world.fleet, run))
    assert runs.find(world.fleet, crashed.id).checkpoint.rounds == at
    resumed, training = in_process.train(world.fleet, robots, crashed)
    np.testing.assert_equal(from_onnx(resumed).weights, from_onnx(whole).weights)
    assert [record.failure for record in training.history if record.failure] == ["it was cut short"]


@pytest.mark.parametrize("held_out", [0, 1])
def test_a_round_that_is_cut_short_stays_spent_and_the_budget_still_lasts(
    world, monkeypatch, held_out
):
    robots = busy(world, 10)
    run = execution.submit(
        world.fleet, toy_run(rounds=4, episodes=3, held_out=held_out, evaluations=1)
    )
    crash_once(monkeypatch, "summed", 1)
    with pytest.raises(KeyboardInterrupt):
        in_process.train(world.fleet, robots, run)
    _, training = in_process.train(world.fleet, robots, run)
    assert [record.robots for record in training.history] == [10, 0, 10, 10] + [10] * (held_out + 1)
    assert training.steps == 3
    whole = training.plan.releases * training.plan.release_cost("episode")
    costs = list(robots[0].session.budget.account().episodes.values())
    assert costs == pytest.approx([whole] * (3 + held_out))


ROBOTS = st.sets(st.sampled_from("abcdef"))
CONNECTIONS = st.dictionaries(st.sampled_from("abcdef"), st.integers(1, 2))


@given(CONNECTIONS, ROBOTS, ROBOTS, ROBOTS, CONNECTIONS, st.integers(1, 4))
def test_no_sum_is_asked_without_a_quorum_that_holds_the_session(
    invited, members, declined, allowed, present, quorum
):
    past = Attendance(invited, members & invited.keys(), declined & invited.keys())
    found = next_step(past, allowed, present, quorum)
    assert set(found.robots) <= allowed
    assert (len(found.robots) >= quorum) == (found.action in ("sum", "open"))
    if found.action == "sum":
        assert all(
            robot in members - declined and present[robot] == invited[robot]
            for robot in found.robots
        )


@pytest.mark.parametrize(
    ("present", "action"),
    [
        ({"a": 1, "b": 1}, "sum"),
        ({"a": 1}, "wait"),
        ({"a": 1, "b": 2}, "open"),
        ({"a": 1, "b": 1, "c": 1}, "open"),
    ],
)
def test_robots_that_return_or_come_late_get_a_new_session(present, action):
    assert next_step(Attendance({"a": 1, "b": 1}, {"a", "b"}), "abc", present, 2).action == action


@pytest.mark.parametrize(("present", "waited_s"), [("a", 60), ("ab", 3600)])
def test_an_exchange_whose_quorum_has_left_does_not_wait_for_the_deadline(present, waited_s):
    clock, nodes = SimulatedClock(MORNING), {"a": 2, "b": 3, "c": 4}
    grid = VirtualGrid(None, nodes.values(), clock, lambda node, now: None)
    dispatcher = MessageDispatcher(
        grid=grid,
        nodes=lambda: nodes,
        clock=clock,
        patience_s=60,
        deadline_s=3600,
        present=lambda: present,
    )
    dispatcher.run([iter([Broadcast(dict.fromkeys(nodes, ReadinessProbe()), Ready, 2)])])
    assert (clock.now() - MORNING).total_seconds() == pytest.approx(waited_s + 5, abs=5)


def test_the_forecast_warns_of_spent_budgets_and_of_floors(embedded):
    robots = busy(embedded, 2)
    assert forecast.forecast(embedded.fleet, RunFile(privacy=LOCAL)).warnings == ()
    few = forecast.forecast(embedded.fleet, RunFile(privacy=LOCAL, episodes=4, held_out=2))
    assert [warning.split(";")[0] for warning in few.warnings] == [
        "the noise would drown its 8 episodes",
        "the noise would drown each round's score",
        "the noise would drown its evaluation, and it would fail its gates",
    ]
    in_process.train(
        embedded.fleet, robots, execution.submit(embedded.fleet, RunFile(rounds=1, privacy=LOCAL))
    )
    floor, spent = forecast.forecast(embedded.fleet, RunFile(privacy={"epsilon": 20})).warnings
    assert ("declines" in floor, "on 2 of these robots" in spent) == (True, True)


def test_the_forecast_shows_who_is_eligible_and_when_they_overlap(world):
    robots = busy(world, 5)
    world.withdraw(robots[3], Purpose.TRAIN)
    membership.isolate(world.fleet, robots[4].name)
    world.add_robot(*Purpose, site="elsewhere")
    for _ in range(48):
        for robot, hours in zip(robots, [(22, 23), (23, 0), (3,), (23,), (23,)], strict=True):
            world.gateway(robot).check_in(CheckIn(ready=world.clock.now().hour in hours))
        world.clock.sleep(3600)
    run = RunFile(rounds=90, evaluations=0, privacy=LOCAL, select=Selection(sites=("home",)))
    found = forecast.forecast(world.fleet, run)
    assert found.eligible == ("robot-0", "robot-1", "robot-2")
    assert found.left_out == {"not selected": 1, "isolated": 1, "without consent to train": 1}
    assert {at: count for at, count in enumerate(found.ready_by_hour) if count} == {
        0: 1,
        3: 1,
        22: 1,
        23: 2,
    }
    assert (found.expected_hours, found.too_small, found.privacy.releases) == (15 + 24.5, None, 90)
    assert (
        forecast.forecast(world.fleet, RunFile(privacy=LOCAL, cohorts={"size": 3})).expected_hours
        is None
    )
    with pytest.raises(RefusedError, match="too small: 4 robots may train"):
        forecast.start(world.fleet, RunFile())
    with pytest.raises(InputError, match="no site 'Hone'; it has: elsewhere, home"):
        forecast.forecast(world.fleet, RunFile(select=Selection(sites=("Hone",))))


def through_rollout(world):
    world.clock.sleep(60)
    world.sync()
    for _ in range(2):
        for robot in world.robots:
            world.work(robot, 40)
        rollout.approve(world.fleet, "a toy fleet", waive=["evidence"])
        world.next_day()
        scheduler.judge_rollout(world.fleet)
        world.sync()
    return [robot.slots.active.version for robot in world.robots]


def test_a_customer_gets_a_policy_of_their_own_and_keeps_it(world):
    robots = [*busy(world, 2, site="acme"), *busy(world, 2)]
    for robot in robots:
        world.work(robot, 40)

    def ship(**select):
        run = execution.submit(
            world.fleet, toy_run(rounds=1, privacy={"epsilon": 1, "mode": "local"}, select=select)
        )
        _, training = in_process.train(world.fleet, robots, run)
        candidates.validate(world.fleet, run.id)
        with pytest.raises(RefusedError, match="has not passed"):
            candidates.release(world.fleet, run.id)
        rollout.start(world.fleet, candidates.release(world.fleet, run.id, override="test").version)
        return run.parent, len(training.participants), through_rollout(world)

    assert ship(sites=["acme"]) == (1, 2, [2, 2, 1, 1])
    assert ship(hardware=["toy"]) == (1, 4, [2, 2, 3, 3])
    assert production.production_version(world.fleet, Selection(sites=("acme",))) == 2
    assert world.add_robot(site="acme").slots.active.version == 2
    membership.move(world.fleet, robots[0].name, site="home")
    world.sync()
    assert robots[0].slots.active.version == 3


@pytest.mark.parametrize("delegated", [False, True])
@pytest.mark.both_stores
def test_the_schedule_trains_and_then_waits_for_a_signature_or_signs(world, monkeypatch, delegated):
    robots, replayed = busy(world, 2), []
    for robot in robots:
        world.work(robot, 40)
    (world.fleet.path / "weekly.toml").write_text(
        'rounds = 1\nprivacy = {epsilon = 1, mode = "local"}'
    )
    server = Fleet(world.fleet.path, world.clock)
    changes = {"schedule": Schedule(run="weekly.toml"), "simulated_as": "quadruped"}
    server.settings = server.settings.model_copy(update=changes)
    monkeypatch.setattr(data_engine, "fit_new_clips", lambda fleet, _: replayed.append(fleet))
    monkeypatch.setattr(
        dossiers, "validate", lambda at, onnx, *_, **__: dossiers.keep(at, onnx, validation(onnx))
    )
    if delegated:
        releases.delegate(world.fleet)
    safe = (server.path / "offline-keys").rename(server.path.parent / "safe")

    def turn():
        scheduler.follow_schedule(server)
        return [run.state for run in runs.listed(server)]

    assert (turn(), turn(), replayed) == ([RunState.QUEUED], [RunState.QUEUED], [server])
    in_process.train(world.fleet, robots, runs.find(server, 1))
    candidates.validate(server, 1)
    if not delegated:
        world.clock.sleep(timedelta(days=3).total_seconds())
        assert turn() == turn() == [RunState.AWAITING]
        with server.reading() as connection:
            (told,) = notifications.listed(connection)
        assert (told.kind, "covey release create 1" in told.text) == ("schedule.waiting", True)
        with pytest.raises(InputError, match="--keys"):
            candidates.release(server, 1)
        safe.rename(server.path / "offline-keys")
        candidates.release(world.fleet, 1)
    assert turn() == [RunState.FINISHED]
    assert (through_rollout(world), turn()) == ([2, 2], [RunState.FINISHED])
    world.clock.sleep(timedelta(days=5).total_seconds())
    assert turn() == [RunState.FINISHED, RunState.QUEUED]
    server.database.close()


def test_the_server_examines_new_clips_unasked(embedded):
    (robot,) = embedded.add_robots(1)
    embedded.work(robot, 1, fall_at=30)
    embedded.sync()
    assert [clip.finding for clip in data_engine.usable_clips(embedded.fleet)] == [None]
    for task in scheduler.ALL:
        task(embedded.fleet)
    assert "failure" in data_engine.usable_clips(embedded.fleet)[0].finding.tags


def test_a_clip_that_may_not_be_examined_makes_no_tick_read_the_findings(embedded, monkeypatch):
    first, isolated = embedded.add_robots(2)
    for robot in first, isolated:
        embedded.work(robot, 1, fall_at=30)
    embedded.sync()
    membership.isolate(embedded.fleet, isolated.name)
    scheduler.examine_clips(embedded.fleet)
    read, get = [], embedded.fleet.store.get
    monkeypatch.setattr(embedded.fleet.store, "get", lambda name: read.append(name) or get(name))
    scheduler.examine_clips(embedded.fleet)
    assert read == []
    membership.isolate(embedded.fleet, isolated.name, lift=True)
    scheduler.examine_clips(embedded.fleet)
    assert [name for name in read if first.name in name] == []
    assert all(clip.finding for clip in data_engine.usable_clips(embedded.fleet))

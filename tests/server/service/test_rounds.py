"""Real rounds between real processes, and what they survive."""

import json
import random
import signal
import time

import numpy as np
import pytest

from covey.core.model.onnx_file import from_onnx
from covey.privacy.dp.accounting import epsilon_for
from covey.server import membership, runs
from covey.server.runs import RunState
from tests.commands import covey_here
from tests.live import Live, eventually, is_gone
from tests.support import TRUTH, covey, sent

FLOOR = {"smallest_cohort": 3, "colluders": 0, "epsilon": 1000}
SECURE = {
    "evaluations": 0,
    "privacy": {"epsilon": 100, "colluders": 0},
    "cohorts": {"size": 3, "patience_s": 10},
    "strategy": {"name": "fedsgd", "learning_rate": 0.5},
}


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    with Live(tmp_path_factory.mktemp("live")) as made:
        made.serve()
        made.cables = [made.cable() for _ in range(3)]
        for cable in made.cables:
            robot = made.add_robot(episodes=4, floor=FLOOR, server=cable.address)
            made.run_robot(robot, OMP_NUM_THREADS="2")  # which its executor must not inherit
        yield made


def spent(robot):
    return max(robot.session.budget.account().episodes.values(), default=0)


def check_the_books(live, run, before):
    """No robot paid more than the plan, or less than what it sent."""
    plan = run.checkpoint.cohorts[0].plan
    for robot, (cost, lines) in zip(live.robots, before, strict=True):
        vectors = sum(line["kind"] == "Masked" for line in sent(robot)[lines:])
        paid = spent(robot) - cost
        assert vectors * plan.release_cost("episode") <= paid + 1e-9
        assert epsilon_for(paid, plan.guarantee.delta) <= plan.guarantee.epsilon
    good = [record for record in run.checkpoint.history if not record.failure]
    assert [record.steps for record in good] == list(range(run.settings["rounds"]))
    assert len(run.checkpoint.history) == run.checkpoint.cohorts[0].asked
    live.fleet.verify_ledger()


def books(live):
    return [(spent(robot), len(sent(robot))) for robot in live.robots]


@pytest.mark.full_size
def test_a_run_waits_for_chargers_stops_resumes_and_learns(live):
    first, second, _ = live.robots
    before, service = books(live), live.services[first.name]
    number = live.train(rounds=24, retries=4, **SECURE)
    eventually(lambda: live.rounds(number) >= 2)
    executor = service.part("training")
    assert (executor.nice(), executor.environ()["OMP_NUM_THREADS"]) == (19, "1")

    live.set_conditions(first, charging=False)
    live.set_conditions(second, temperature_c=70)
    eventually(lambda: is_gone(executor))
    live.says(second, "above 45 degrees")
    shown = covey("robot", "status", "--dir", first.directory.path).stdout
    assert "because   it is not charging" in shown
    done, cost = live.rounds(number), spent(live.robots[2])
    assert runs.stop(live.fleet, number).state is RunState.STOPPING
    assert live.finished(number).state is RunState.STOPPED
    live.set_conditions(first)
    runs.resume(live.fleet, number)
    eventually(lambda: live.rounds(number) > done)  # with two of the three
    live.set_conditions(second)

    run = live.finished(number)
    assert (run.state, spent(live.robots[2]) > cost) == (RunState.FINISHED, True)  # validated
    check_the_books(live, run, before)
    weights = from_onnx(runs.candidate(live.fleet, run)).weights
    assert np.linalg.norm(weights - TRUTH) < 0.6 * np.linalg.norm(TRUTH)
    eventually(lambda: not service.part("training"))
    live.says(first, "no run wants it now")


def restart(service):
    service.end(signal.SIGKILL)
    service.start()


FAULTS = {
    "server": lambda live, _: restart(live.server),
    "coordinator": lambda live, _: live.server.part("coordinator").kill(),
    "gateway": lambda live, _: live.server.part("gateway").kill(),
    "two robots": lambda live, _: [restart(live.services[robot.name]) for robot in live.robots[:2]],
    "cables": lambda live, rng: [
        setattr(cable, "cut_after", cable.sent + rng.randrange(4000)) for cable in live.cables
    ],
}


@pytest.mark.full_size
def test_a_run_survives_kills_and_cuts_at_any_point(live):
    rng, before, faults = random.Random(1), books(live), list(FAULTS.values())
    number = live.train(rounds=4 * len(faults) + 2, retries=len(faults) + 2, **SECURE)
    for fault in rng.sample(faults, len(faults)):
        done = live.rounds(number)
        eventually(lambda done=done: live.rounds(number) > done)
        time.sleep(rng.uniform(0, 0.4))  # somewhere in the next round
        run, costs = live.run(number), list(map(spent, live.robots))
        assert run.state is RunState.RUNNING
        fault(live, rng)
        history = run.checkpoint.history
        eventually(lambda run=run: live.rounds(number) > run.checkpoint.rounds)
        assert live.run(number).checkpoint.history[: len(history)] == history
        assert all(spent(robot) >= cost for robot, cost in zip(live.robots, costs, strict=True))
    check_the_books(live, live.finished(number), before)


@pytest.mark.full_size
def test_a_run_that_robots_decline_fails_says_why_and_costs_nothing(live):
    before = list(map(spent, live.robots))
    run = live.finished(live.train(privacy=False))
    assert (run.state, "declined: below its floor" in run.note) == (RunState.FAILED, True)
    assert list(map(spent, live.robots)) == before


@pytest.mark.full_size
def test_isolation_takes_a_robot_out_of_a_running_run_and_a_second_run_queues(live):
    number, later = live.train(rounds=8, **SECURE), live.train(rounds=1, **SECURE)
    eventually(lambda: live.rounds(number) >= 1)
    assert live.run(later).note == f"waiting for run {number}, which has some of its robots"
    runs.stop(live.fleet, later)
    membership.isolate(live.fleet, live.robots[0].name)
    live.says(live.robots[0], "isolated")
    assert live.finished(number).checkpoint.history[-1].robots == 2
    membership.isolate(live.fleet, live.robots[0].name, lift=True)


@pytest.mark.services
def test_a_run_and_a_question_outlive_a_kill_on_postgresql_and_s3(tmp_path, real_services):
    with Live(tmp_path, **real_services()) as live:
        live.serve().run_robot(live.add_robot(episodes=4, floor=FLOOR))
        local = {"epsilon": 100, "mode": "local"}
        number = live.train(rounds=12, retries=2, evaluations=2, privacy=local)
        eventually(lambda: live.rounds(number) >= 1)
        live.server.part("coordinator").kill()
        run = live.finished(number)
        assert (run.checkpoint.rounds, run.findings is not None) == (12, True), run.note
        options = "--mode", "local", "--epsilon", 100, "--fleet", live.fleet.path, "--json"
        count = json.loads(covey_here("ask", "count", *options).stdout)["count"]
        assert count["value"] == pytest.approx(4, abs=0.6)

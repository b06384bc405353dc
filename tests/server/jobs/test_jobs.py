"""Evaluations and questions on a fleet, through the commands that start and show them."""

import json

import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.cli.training import jobs as commands
from covey.client.settings.floor import Floor
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.lab import in_process
from covey.privacy.dp.accounting import epsilon_for
from covey.server import forecast, runs
from covey.server.api.operations.training import RunReport
from covey.server.fleet import Fleet
from covey.server.training.run_file import RunFile
from tests.server.runs.test_runs import crash_once
from tests.support import TRUTH, demonstration, episode, sent, toy_policy

EXACT = Floor(modes=("none", "local"))


@pytest.fixture
def covey(embedded, monkeypatch):
    """A command that waits for its run has the robots answer it."""

    def followed(desk, number):
        return RunReport.of(
            desk.fleet,
            in_process.carry_out(embedded.fleet, embedded.robots, runs.find(desk.fleet, number)),
        )

    def run(*arguments):
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        return json.loads(done.stdout) if "--json" in arguments else done.stdout

    monkeypatch.setenv("COVEY_FLEET", str(embedded.fleet.path))
    monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: embedded.clock)
    monkeypatch.setattr(Fleet, "is_served", True)
    monkeypatch.setattr(commands, "followed", followed)
    return run


def stocked(world, robots, episodes=4, purposes=tuple(Purpose), **options):
    made = [world.add_robot(*purposes, **options) for _ in range(robots)]
    for robot in made:
        seeds = [[world.robots.index(robot), number] for number in range(episodes)]
        robot.episodes.record(*(episode(seed, started=world.clock.now()) for seed in seeds))
    return made


def test_a_question_needs_consent_to_statistics_and_not_to_train(embedded, covey):
    (asked,) = stocked(embedded, 1, purposes=(Purpose.RECORD, Purpose.STATISTICS), floor=EXACT)
    (other,) = stocked(embedded, 1, purposes=(Purpose.RECORD, Purpose.TRAIN), floor=EXACT)
    asked.episodes.record(demonstration(9, started=embedded.clock.now()))
    found = covey("ask", "count", "--kind", "takeover", "--no-privacy", "--json")
    assert (found["count"]["value"], found["robots"], found["privacy"]) == (4, 1, None)
    assert {entry["purpose"] for entry in sent(asked)} == {"statistics"}
    assert sent(other) == []
    text = covey("ask", "histogram", "duration_s", "--range", 0, 10, "--bins", 2, "--no-privacy")
    assert "5 to 10  5 (5 to 5)" in text
    own = covey("ask", "joint-use", "--option", "joints=2", "--no-privacy", "--json")
    assert (own["episodes"], own["shares"]) == (pytest.approx(5), [1, 1])


def test_a_question_is_charged_and_training_then_spends_what_is_left(embedded, covey):
    robots = stocked(embedded, 10)
    found = covey("ask", "count", "--epsilon", 2, "--json")
    assert (found["privacy"]["mode"], found["privacy"]["releases"]) == ("distributed", 1)
    assert abs(found["count"]["value"] - 40) < 15
    run = forecast.start(embedded.fleet, RunFile(rounds=1, evaluations=0))
    assert 7 < in_process.train(embedded.fleet, robots, run)[1].spend.epsilon < 8
    costs = robots[0].session.budget.account().episodes.values()
    assert [epsilon_for(cost, 1e-5) for cost in costs] == pytest.approx([8] * 4, abs=0.02)


def test_an_evaluation_is_forecast_resumed_and_gives_the_gates_their_evidence(
    embedded, covey, monkeypatch, tmp_path
):
    robots = stocked(embedded, 2, episodes=8, floor=EXACT)
    (file := tmp_path / "better.onnx").write_bytes(toy_policy(0.5))
    ahead = covey("evaluate", file, "--mode", "local", "--epsilon", 8, "--dry-run", "--json")
    assert ahead["precision"][-1]["episodes"] == 96
    assert ahead["precision"][-1]["error_share"] < ahead["precision"][0]["error_share"]
    with pytest.raises(RefusedError, match="its noise would drown the 96 episodes"):
        covey("evaluate", file, "--mode", "local", "--epsilon", 0.2)
    assert runs.listed(embedded.fleet) == []

    crash_once(monkeypatch, "summed", 1)
    covey("evaluate", file, "--no-privacy", "--by-joint", "--no-wait")
    with pytest.raises(KeyboardInterrupt):
        in_process.carry_out(embedded.fleet, robots, runs.find(embedded.fleet, 1))
    run = in_process.carry_out(embedded.fleet, robots, runs.find(embedded.fleet, 1))
    better, current = (its["error"]["value"] for its in run.findings.overall["policies"])
    assert (current, better / current) == pytest.approx((TRUTH @ TRUTH / 2, 0.25), rel=0.1)
    assert "ERRORS BY JOINT" in covey("train", "show", 1).upper()
    gates = {gate["name"]: gate["passed"] for gate in covey("validate", file, "--json")["gates"]}
    assert gates["Private score"]
    covey("evaluate", file, "--no-privacy", "--kind", "demonstration", "--json")
    assert "in run 1" in covey("validate", file)  # one that shows nothing displaces no evidence
    (other := tmp_path / "other.onnx").write_bytes(toy_policy(0.6))
    covey("evaluate", other, "--no-privacy", "--episodes", 3)
    assert "nothing compares it" in covey("validate", other)  # nor may a few picked episodes prove
    with pytest.raises(InputError, match="makes no policy"):
        covey("release", "create", 1)


def test_training_leaves_room_for_a_question_that_is_still_queued(embedded, covey):
    stocked(embedded, 10, episodes=0)
    covey("ask", "count", "--epsilon", 2, "--no-wait")
    assert 7 < forecast.forecast(embedded.fleet, RunFile()).privacy.epsilon < 7.7


def test_episodes_that_were_trained_on_without_privacy_prove_nothing(embedded, covey):
    robots = stocked(embedded, 2, floor=EXACT)
    run = RunFile(rounds=3, privacy=False, strategy={"name": "fedavg"}, episodes=4)
    in_process.train(embedded.fleet, robots, forecast.start(embedded.fleet, run))
    covey("evaluate", 1, "--no-privacy", "--episodes", 100)
    assert "those episodes prove nothing" in covey("validate", 1)


def test_a_site_has_figures_only_where_it_fills_a_cohort(embedded, covey):
    for site, robots in {"large": 3, "small": 2, "tiny": 1}.items():
        stocked(embedded, robots, site=site, floor=EXACT)
    found = covey("ask", "count", "--by-site", "--cohort", 3, "--no-privacy", "--json")
    assert found["count"]["value"] == 24
    assert {site: its["count"]["value"] for site, its in found["sites"].items()} == {"large": 12}


def test_splitting_the_budget_lets_an_episode_take_part_in_that_many_runs(embedded):
    (robot,) = stocked(embedded, 1)
    run = RunFile(rounds=1, evaluations=0, weeks=3, privacy={"epsilon": 8, "mode": "local"})
    weekly = forecast.forecast(embedded.fleet, run).training.weekly
    assert [row.weeks for row in weekly] == [1, 2, 3, 4]
    assert weekly[0].new_episodes > weekly[-1].new_episodes
    left = []
    for _ in range(3):
        in_process.train(embedded.fleet, [robot], forecast.start(embedded.fleet, run))
        left.append(robot.budget_tenths())
    assert left == [7, 3, 0]


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (("ask", "median", "success"), "not among the installed jobs"),
        (("ask", "count", "takeovers"), "takes no quantity"),
        (("ask", "mean", "duration_s"), "give the range"),
        (("ask", "count", "--kind", "fall"), "filter.kinds"),
        (("ask", "count", "--option", "a b"), "KEY=VALUE"),
        (("ask", "count", "--site", "nowhere"), "no site"),
        (("evaluate", "production"), "only one policy"),
        (("evaluate", "release:9"), "release 9"),
        (("evaluate", 9), "no run 9"),
    ],
)
def test_a_bad_request_names_its_cause(covey, arguments, fault):
    with pytest.raises(InputError, match=fault):
        covey(*arguments)

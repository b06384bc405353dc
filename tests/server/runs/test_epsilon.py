"""The server's figures are what was really spent, and no run makes a policy from noise alone."""

import json
import tempfile
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from covey.cli.main import app
from covey.client.settings.floor import Floor
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes
from covey.lab import in_process
from covey.privacy.dp.accounting import epsilon_for
from covey.privacy.dp.composition import compose, of_manifest
from covey.privacy.dp.plan import Plan
from covey.server import erasures, forecast, releases, runs
from covey.server.api.caller import Caller
from covey.server.api.operations import releases as release_operations
from covey.server.api.operations import training
from covey.server.api.paging import PageParams
from covey.server.jobs import launch
from covey.server.rights import certificates, profile, signed
from covey.server.runs import RunState, execution
from covey.server.runs.job_settings import JobRun
from covey.server.training.checkpoint import SumRecord
from covey.server.training.run_file import RunFile
from covey.server.training.turnout import Affordability, require_episodes
from tests.server.backup.test_backup import restored
from tests.support import MORNING, World, back_up, owner

LAX = Floor(epsilon=1000, modes=("local", "none"))


def working(world, count, episodes=2, purposes=tuple(Purpose), floor=None):
    for _ in range(count):
        world.work(world.add_robot(*purposes, floor=floor), episodes, takeover=slice(None))
    return world.robots


def local(epsilon, unit="episode"):
    return {"epsilon": epsilon, "mode": "local", "unit": unit}


def run_file(privacy, **fields):
    usual = {"rounds": 1, "episodes": 2, "evaluations": 0, "privacy": privacy}
    return RunFile.model_validate(usual | fields)


def train(world, privacy, start=None, **fields):
    run = execution.submit(world.fleet, run_file(privacy, **fields), start=start)
    in_process.train(world.fleet, world.robots, run)
    return runs.find(world.fleet, run.id)


@contextmanager
def cut_short(sums):
    """The server dies when the robots have answered this many sums, before it records the last."""
    summed, count = execution.CheckpointCallback.summed, iter(range(1, 999))

    def dying(keeper, run):
        if next(count) == sums:
            raise KeyboardInterrupt
        summed(keeper, run)

    with patch.object(execution.CheckpointCallback, "summed", dying), suppress(KeyboardInterrupt):
        yield


def paid(robot):
    return max(robot.session.budget.account().episodes.values(), default=0)


def shown(world, robot):
    return profile.of(world.fleet, owner(robot)).models.composed_privacy


STEP = st.fixed_dictionaries(
    {
        "work": st.sampled_from(["fedsgd", "fedavg", "ask"]),
        "privacy": st.builds(local, st.floats(0.1, 3), st.sampled_from(["episode", "robot"])),
        "retries": st.integers(0, 1),
        "held_out": st.integers(0, 1),
        "cut_at": st.sampled_from([None, 1, 2]),
        "new_episodes": st.booleans(),
    }
)
WHOLE = {"work": "fedsgd", "retries": 0, "held_out": 0, "cut_at": None, "new_episodes": False}


@settings(max_examples=5)
@example([WHOLE | {"privacy": local(2, "robot")}, WHOLE | {"privacy": local(1, "robot")}])
@example([WHOLE | {"privacy": local(1), "work": "ask"}, WHOLE | {"privacy": local(3), "cut_at": 1}])
@given(st.lists(STEP, min_size=1, max_size=4))
def test_the_server_never_shows_less_than_a_robots_own_account(steps):
    with tempfile.TemporaryDirectory() as folder, scratch_writes():
        world = World(Path(folder, "fleet"))
        with closing(world.fleet.database):
            (robot,) = working(world, 1, 3, floor=LAX)
            for step in steps:
                if step["new_episodes"]:
                    world.clock.sleep(60)
                    world.work(robot, 1, takeover=slice(None))
                with cut_short(step["cut_at"]), suppress(RefusedError):
                    carry_out(world, step)
                total, account = shown(world, robot), robot.session.budget.account()
                assert total.episode_epsilon >= epsilon_for(paid(robot), total.delta) > 0
                if total.unit == "robot":
                    assert total.epsilon >= epsilon_for(account.robot, total.delta)
            if not any(step["new_episodes"] or step["work"] == "fedavg" for step in steps):
                exact = epsilon_for(paid(robot), total.delta)
                assert total.episode_epsilon == pytest.approx(exact, abs=0.03)


def carry_out(world, step):
    privacy, retries = step["privacy"], step["retries"]
    if step["work"] == "ask":
        job = {"name": "statistic", "statistic": "count"}
        asked = JobRun(job=job, privacy=privacy, retries=retries, episodes=3)
        in_process.carry_out(world.fleet, world.robots, launch.start_job(world.fleet, asked))
        return
    fields = {"strategy": {"name": step["work"]}, "held_out": step["held_out"], "retries": retries}
    train(world, privacy, rounds=2, episodes=3 - step["held_out"], **fields)


def test_a_certificate_composes_runs_of_different_units(embedded):
    (robot,) = working(embedded, 1)
    last = train(embedded, local(1), train(embedded, local(3, "robot")).id)
    releases.create(embedded.fleet, runs.candidate(embedded.fleet, last), None, override="a test")
    request = erasures.request(embedded.fleet, owner(robot))
    certificate = certificates.issue(embedded.fleet, request.id)
    (reached,) = certificate.models.releases
    assert (reached.unit, reached.epsilon) == ("episode", pytest.approx(6.845, abs=0.01))
    assert 0 <= reached.epsilon - epsilon_for(paid(robot), reached.delta) < 0.01
    assert f"epsilon {reached.epsilon:g}" in signed.as_html(embedded.fleet, certificate).decode()


def released(world, run):
    policy = runs.candidate(world.fleet, run)
    manifest = releases.create(world.fleet, policy, None, override="a test")
    return release_operations.list_releases(Caller(world.fleet), PageParams()).items[
        0
    ], of_manifest(manifest)


def test_a_release_a_run_and_a_forecast_compose_their_ancestors(embedded):
    working(embedded, 1)
    run = train(embedded, local(3))
    for _ in range(3):
        run = train(embedded, local(3), run.id)
    asked = training.RunRequest(run=run_file(local(3)), start=run.id)
    foreseen = training.forecast_run(Caller(embedded.fleet), asked)
    report = training.RunReport.of(embedded.fleet, run := train(embedded, local(3), run.id))
    listed, verified = released(embedded, run)
    assert foreseen.privacy.epsilon == report.privacy.epsilon == listed.privacy.epsilon == 3
    assert (
        foreseen.composed_privacy == report.composed_privacy == listed.composed_privacy == verified
    )
    assert (verified.runs, verified.epsilon) == (5, pytest.approx(7.66, abs=0.01))


def test_training_without_privacy_shows_on_the_release_and_on_its_descendants(embedded):
    working(embedded, 1, floor=LAX)
    bare = train(embedded, False)
    embedded.work(embedded.robots[0], 40, takeover=slice(None))
    for run in bare, train(embedded, local(500), bare.id, episodes=40):
        listed, verified = released(embedded, run)
        for total in listed.composed_privacy, verified:
            assert (total.epsilon, total.without_privacy) == (None, True)
            assert "without privacy" in str(total)


def test_one_run_composes_to_itself_and_clips_are_named():
    spend = run_file(local(8)).plan(1).spend()
    assert str(compose([spend], refined_by_clips=True)) == (
        "epsilon 8, delta 1e-05 for each episode; refined on clips, which no epsilon covers"
    )


def test_a_run_that_stops_early_shows_what_it_spent(embedded):
    (robot,) = working(embedded, 1)
    with cut_short(1):
        train(embedded, local(8), rounds=20)
    spend = runs.find(embedded.fleet, 1).privacy
    assert (spend.releases, spend.epsilon) == (1, pytest.approx(1.44, abs=0.01))
    assert spend.epsilon == pytest.approx(epsilon_for(paid(robot), spend.delta), abs=0.002)


@pytest.mark.both_stores
def test_a_restore_forgets_no_sum_and_no_run(world, stores, tmp_path):
    (robot,) = working(world, 1)
    with cut_short(2):
        train(world, local(3), rounds=6)
    back_up(world.fleet, file := tmp_path / "backup")
    with cut_short(3):
        in_process.train(world.fleet, world.robots, runs.find(world.fleet, 1))
    train(world, local(1))
    before, cost = shown(world, robot), paid(robot)

    gaps = " ".join(restored(world, file, **stores()))
    assert "run 1 is stopped" in gaps and "run 2 is failed" in gaps
    assert shown(world, robot) == before
    in_process.train(world.fleet, world.robots, runs.resume(world.fleet, 1))
    run = runs.find(world.fleet, 1)
    assert (run.privacy.epsilon, run.checkpoint.rounds) == (3, 2)
    assert paid(robot) - cost == pytest.approx(run.checkpoint.cohorts[0].plan.guarantee.cost / 6)
    assert execution.submit(world.fleet, run_file(local(1))).id == 3


def test_a_run_is_refused_when_the_robots_tell_that_no_episode_can_pay(embedded):
    robots = working(embedded, 2)
    train(embedded, local(8))
    queued = execution.submit(embedded.fleet, again := run_file(local(8)))
    embedded.sync()
    with pytest.raises(RefusedError, match="none of its episodes can pay for epsilon 8"):
        forecast.start(embedded.fleet, again)
    with pytest.raises(RefusedError, match="none of its episodes can pay"):
        in_process.train(embedded.fleet, robots, queued)
    embedded.clock.sleep(60)
    for robot in robots:
        embedded.work(robot, 2, takeover=slice(None))
    embedded.sync()
    found = forecast.forecast(embedded.fleet, again)
    assert found.too_small is None and not any("pay again" in text for text in found.warnings)


def test_without_monitoring_the_sums_show_that_no_episode_paid(embedded, monkeypatch):
    robots = working(embedded, 2, 20, (Purpose.RECORD, Purpose.TRAIN))
    for robot in robots:
        monkeypatch.setattr(
            robot.session._stream, "normal", np.random.default_rng(0).standard_normal
        )
    train(embedded, local(8), episodes=20)
    embedded.sync()
    assert forecast.forecast(embedded.fleet, run_file(local(8))).too_small is None
    with pytest.raises(RefusedError, match=r"only noise.*run 1 of 2030-01-07 spent epsilon 8"):
        train(embedded, local(8), episodes=20)
    assert runs.find(embedded.fleet, 2).policy_sha256 is None
    embedded.clock.sleep(60)
    for robot in robots:
        embedded.work(robot, 20, takeover=slice(None))
    assert train(embedded, local(8), episodes=20).state is RunState.VALIDATING


@pytest.mark.parametrize(
    ("robots", "rows", "fails"), [(30, 5.0, True), (30, 13.0, False), (2, -3.0, False)]
)
def test_a_first_run_fails_only_if_a_sharp_count_shows_no_episodes(robots, rows, fails):
    plan = Plan(
        guarantee=local(8), task={"name": "corrections"}, cohort=robots, episodes=48, rounds=1
    )
    record = SumRecord(time=MORNING, cohort=0, steps=0, robots=robots, rows=rows, rows_noise=4)
    with pytest.raises(RefusedError, match="finds examples") if fails else nullcontext():
        require_episodes(plan, [record], Affordability())


def test_an_empty_run_file_starts_nothing_and_no_file_keeps_the_default(embedded, tmp_path):
    working(embedded, 1)
    (empty := tmp_path / "run.toml").write_text("# to do\n")
    start = ["train", "start", "--fleet", str(embedded.fleet.path)]
    with pytest.raises(InputError, match="whole budget"):
        CliRunner().invoke(app, [*start, str(empty)], catch_exceptions=False)
    assert runs.listed(embedded.fleet) == []
    foreseen = json.loads(CliRunner().invoke(app, [*start, "--dry-run", "--json"]).stdout)
    assert foreseen["privacy"]["epsilon"] == foreseen["composed_privacy"]["epsilon"] == 8

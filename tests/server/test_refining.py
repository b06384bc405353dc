import json
from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest
import typer
from typer.testing import CliRunner

from covey.cli.training import refine as command
from covey.core.errors import InputError, RefusedError
from covey.core.model.onnx_file import from_onnx
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes
from covey.lab import in_process
from covey.lab.demo.virtual_fleet import VirtualFleet
from covey.server import candidates, erasures, lineage, refinement, runs, subjects
from covey.server.clips import data_engine
from covey.server.clips.curation import catalogue
from covey.server.runs import RunState, execution
from covey.server.service import scheduler
from covey.server.settings import Schedule
from covey.server.training.run_file import RunFile
from covey.simulation.backends import parallel
from covey.simulation.training.refinement import Refining
from tests.server.rollout.test_rollout import validation

BRIEF = Refining(iterations=2, models=2)
PRIVATE = {"rounds": 1, "episodes": 2, "privacy": {"epsilon": 1, "mode": "local"}}


@pytest.fixture
def icy(tmp_path):
    """One robot, on ice, that has sent a clip."""
    with scratch_writes():
        fleet = VirtualFleet(tmp_path / "fleet", 1, world=0, seed=0, episodes=1)
        fleet.grant(fleet.robots[0], Purpose.TRAIN, Purpose.CLIPS)
        fleet.sync()
        fleet.work_a_day(3)
        yield fleet
    fleet.server.database.close()


def lineage_of(fleet, run):
    with fleet.reading() as connection:
        return lineage.of(connection, runs.find(fleet, run).policy_sha256)


def test_refinement_and_federated_runs_continue_each_other_and_keep_their_lineage(icy):
    fleet, (robot,) = icy.server, icy.robots

    def federate(start=None):
        run = execution.submit(fleet, RunFile(**PRIVATE), start=start)
        with pytest.raises(InputError, match="no policy to start from"):
            refinement.refine(fleet, BRIEF, start=run.id)
        return in_process.train(fleet, [robot], run)[1].spend

    spent = federate()
    refined = refinement.refine(fleet, BRIEF, start=1).run
    assert (refined.id, refined.parent, refined.privacy) == (2, 1, spent)
    assert fleet.store.keys("cold/clips")
    federate(start=2)
    assert not lineage_of(fleet, 1).refined_by_clips
    found = lineage_of(fleet, 3)
    assert found.policies[:3] == tuple(run.policy_sha256 for run in reversed(runs.listed(fleet)))
    assert [(ancestor.run, ancestor.privacy) for ancestor in found.federated] == [
        (3, spent),
        (1, spent),
    ]
    assert [clip.robot for clip in found.clips] == [robot.name]
    manifest = candidates.release(fleet, 2, override="a test")
    assert (manifest.privacy, manifest.refined_by_clips) == (spent, True)

    erasures.request(fleet, icy.owners[robot.name])
    erasures.run(fleet)
    assert lineage_of(fleet, 3) == found
    with pytest.raises(RefusedError, match="no usable clip"):
        refinement.refine(fleet, BRIEF)


def test_a_withdrawal_during_refinement_leaves_no_candidate(icy):
    def withdraw(label, done, total):
        if label == "Refining":
            subjects.withdraw(icy.server, "owner-01", [Purpose.CLIPS])

    with pytest.raises(RefusedError, match="lost its consent"):
        refinement.refine(icy.server, BRIEF, progress=withdraw)
    assert runs.listed(icy.server) == icy.server.store.keys("policies") == []


@pytest.mark.full_size
def test_a_clip_that_replay_cannot_match_is_flagged_and_teaches_nothing(icy):
    (robot,) = icy.robots
    data_engine.fit_new_clips(icy.server)
    reproduced = refinement.clip_scenarios(icy.server).keys()
    assert {clip.ground for clip in reproduced} == {("low friction",)}
    icy.sites[robot.name] = replace(icy.sites[robot.name], conditions={"weak_leg_strength": 0.05})
    icy.work_a_day(1)
    assert data_engine.fit_new_clips(icy.server)
    assert {clip.flag for clip in catalogue.listed(icy.server).clips} == {None, "unmatched"}
    assert {clip.id for clip in refinement.clip_scenarios(icy.server)} == {
        clip.id for clip in reproduced
    }


@pytest.mark.parametrize("passes", [True, pytest.param(False, marks=pytest.mark.full_size)])
def test_the_schedule_refines_a_runs_candidate_and_keeps_the_one_that_passes(
    icy, monkeypatch, passes
):
    fleet = icy.server
    (fleet.path / "run.toml").write_text('rounds = 1\nprivacy = {epsilon = 1, mode = "local"}')
    schedule = Schedule(run="run.toml", refine=True)
    fleet.settings = fleet.settings.model_copy(update={"schedule": schedule})
    monkeypatch.setattr(refinement, "refine", partial(refinement.refine, settings=BRIEF))

    def turn():
        scheduler.follow_schedule(fleet)
        return [run.state for run in runs.listed(fleet)]

    def judge(run, state):
        verdict = validation(b"", passed=state is RunState.AWAITING).model_dump(mode="json")
        with fleet.transaction() as ledger:
            runs.update(ledger.connection, run, state=state, validation=verdict)

    assert turn() == [RunState.QUEUED]
    in_process.train(fleet, icy.robots, runs.find(fleet, 1))
    assert turn() == [RunState.VALIDATING]
    judge(1, RunState.AWAITING)
    assert turn() == turn() == [RunState.AWAITING, RunState.VALIDATING]
    judge(2, RunState.AWAITING if passes else RunState.FINISHED)
    icy.clock.sleep(timedelta(days=8).total_seconds())
    expected = [RunState.FINISHED, RunState.AWAITING]
    assert turn() == turn() == (expected if passes else expected[::-1])


def test_the_command_refines_the_policy_in_production(icy, tmp_path):
    (app := typer.Typer()).command()(command.refine)
    (settings := tmp_path / "brief.toml").write_text("models = 2\niterations = 50")
    words = [settings, "--iterations", 1, "--teleoperator", "--no-validate", "--json"]
    words += ["--out", tmp_path / "refined.onnx", "--fleet", icy.server.path]
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    found = json.loads(done.stdout)
    assert (found["kind"], found["privacy"], found["settings"]["iterations"]) == (
        "refinement",
        None,
        1,
    )
    assert found["clips"] > 0
    assert runs.resume(icy.server, found["id"]).state is RunState.VALIDATING
    assert from_onnx((tmp_path / "refined.onnx").read_bytes()).contract == icy.server.contract


def test_a_schedule_without_a_run_refines_the_policy_in_production_once_a_period(icy, monkeypatch):
    fleet = icy.server
    fleet.settings = fleet.settings.model_copy(update={"schedule": Schedule(refine=True)})
    monkeypatch.setattr(refinement, "refine", partial(refinement.refine, settings=BRIEF))
    scheduler.follow_schedule(fleet)
    with fleet.transaction() as ledger:
        assert runs.update(ledger.connection, 1, RunState.VALIDATING, state=RunState.FINISHED)
    for days, count in (6, 1), (2, 2):
        icy.clock.sleep(timedelta(days=days).total_seconds())
        scheduler.follow_schedule(fleet)
        assert [run.origin for run in runs.listed(fleet)] == ["release 1"] * count


@pytest.mark.full_size
def test_replay_over_ray_finds_what_it_finds_here(icy):
    def found(map_):
        assert data_engine.fit_new_clips(icy.server, map_=map_, again=True)
        return [clip.finding for clip in data_engine.usable_clips(icy.server)]

    with parallel.over("local") as on_ray:
        pairs = list(zip(found(on_ray), found(parallel.here), strict=True))
    for there, here in pairs:  # Ray gives BLAS one thread, which moves a fit's last digits
        assert (there.tags, there.flag, there.ground) == (here.tags, here.flag, here.ground)
        assert there.features == pytest.approx(here.features, abs=1e-4)
        assert there.fit.conditions == pytest.approx(here.fit.conditions, abs=1e-4)

"""Validation with no simulator: the fleet's private score, and shadow running."""

import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.core.episode import ACTION, OPERATOR, PROPOSED
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.health import ShadowReport
from covey.core.system.files import scratch_writes, write_toml
from covey.core.values import sha256
from covey.lab import in_process
from covey.privacy.jobs.comparison import ErrorComparison, PairedDifference, PolicyError
from covey.privacy.jobs.estimates import Estimate
from covey.server import candidates, erasures, releases, rollout, runs
from covey.server.alerts import notifications
from covey.server.robots.selection import Selection
from covey.server.runs import execution
from covey.server.service import weekly_loop
from covey.server.settings import Schedule
from covey.server.settings.rollout import Stage
from covey.server.signing import catalogue
from covey.server.staging import record
from covey.server.training.run_file import RunFile
from covey.simulation.evidence.fleet import CAVEAT, judged
from covey.simulation.evidence.open_loop import OpenLoop
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.verdicts import Gate
from tests import support
from tests.support import CONTRACT, World, episode, owner, toy_policy

CURRENT = 0.7  # of the right action
HASH = "0" * 64
RUN = {
    "rounds": 2,
    "episodes": 20,
    "held_out": 40,
    "evaluations": 6,
    "strategy": {"name": "fedsgd", "learning_rate": 0.2},
    "privacy": {"epsilon": 8, "mode": "local"},
}


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.setattr(support, "toy_policy", lambda: toy_policy(CURRENT))
    monkeypatch.setenv("COVEY_FLEET", str(tmp_path / "fleet"))
    with scratch_writes():
        made = World(tmp_path / "fleet")
        monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: made.clock)
        made.add_robots(5)
        yield made


def work(world, episodes):
    """An operator takes over for the last fifth of each episode, and does the right thing."""
    now = world.clock.now()
    for at, robot in enumerate(world.robots):
        made = []
        for number in range(episodes):
            seed, policy = [int(now.timestamp()), at, number], robot.slots.active.policy_sha256
            one = episode(seed, takeover=slice(40, None), started=now, policy=policy)
            right = one.channels[ACTION]
            done = np.where(one.channels[OPERATOR], right, CURRENT * right)
            changes = {ACTION: done, PROPOSED: CURRENT * right}
            made.append(replace(one, channels=dict(one.channels) | changes))
        robot.episodes.record(*made)


def covey(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def validate(policy, *options):
    done = covey("validate", policy, *options, "--json")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["basis"], found["success"]) == (
        not found["passed"],
        "fleet",
        None,
    )
    return {gate["name"]: gate["detail"] for gate in found["gates"] if not gate["passed"]}


def train(world, **changes):
    run = execution.submit(world.fleet, RunFile.model_validate(RUN | changes))
    in_process.train(world.fleet, world.robots, run)
    candidates.validate(world.fleet, run.id)
    return runs.find(world.fleet, run.id)


def shadow(world, policy):
    signed = json.loads(covey("release", "create", policy, "--shadow-only", "--json").stdout)
    covey("rollout", "start", signed["version"])
    world.sync()
    work(world, 20)
    world.next_day()
    assert rollout.advance(world.fleet).stage is Stage.SHADOWED


def test_a_better_policy_goes_from_its_run_through_shadow_to_canary(world, tmp_path):
    work(world, 60)
    world.next_day()
    run = train(world)
    assert "covey release create 1 --shadow-only" in run.note
    assert list(validate(1)) == ["Enough shadow running"]
    with pytest.raises(RefusedError, match="it failed Enough shadow running"):
        covey("release", "create", 1)

    shadow(world, 1)
    out = tmp_path / "evidence"
    assert validate(1, "--out", out) == {}
    stored, page = (out / "dossier.json").read_bytes(), (out / "dossier.html").read_text()
    assert json.loads(stored)["closed_loop"] is False
    assert CAVEAT.partition(":")[0] in page
    assert not any(word in stored.decode() + page for word in ("robot-", "owner-", '"home"'))

    manifest = json.loads(covey("release", "create", 1, "--json").stdout)
    evidence = manifest["evidence"]
    assert (manifest["version"], manifest["overridden"], evidence["basis"]) == (3, False, "fleet")
    assert evidence["commitment"] == sha256((out / "dossier.salt").read_bytes() + stored)
    assert (evidence["fleet"]["shadow_robots"], evidence["fleet"]["shadow_episodes"]) == (5, 100)
    covey("release", "export", 3, "--out", file := tmp_path / "3.release")
    assert "no closed-loop test" in covey("release", "verify", file).stdout
    rows = covey("release", "list").stdout.splitlines()
    assert ("shadow only" in rows[2], "passed, no closed loop" in rows[3]) == (True, True)
    step = rollout.start(world.fleet, 3)
    assert (step.stage, "no closed-loop test" in step.reason) == (Stage.CANARY, True)

    erasures.request(world.fleet, owner(world.robots[0]))
    erasures.run(world.fleet)
    assert "4 robots;" in validate(1)["Enough shadow running"]
    covey("dossier", "export", 3, "--out", again := tmp_path / "again")
    assert (again / "dossier.json").read_bytes() == stored


def test_the_schedule_trains_shadows_validates_and_rolls_out_by_itself(world):
    fleet = world.fleet
    work(world, 60)
    world.next_day()
    write_toml(fleet.path / "weekly.toml", RunFile.model_validate(RUN))
    fleet.settings = fleet.settings.model_copy(update={"schedule": Schedule(run="weekly.toml")})
    weekly_loop.follow(fleet)
    in_process.train(fleet, world.robots, runs.find(fleet, 1))
    candidates.validate(fleet, 1)
    weekly_loop.follow(fleet)
    with fleet.reading() as connection:
        assert "create 1 --shadow-only" in notifications.listed(connection)[0].text

    releases.delegate(fleet)
    weekly_loop.follow(fleet)
    world.sync()
    work(world, 20)
    world.next_day()
    assert rollout.advance(fleet).stage is Stage.SHADOWED
    weekly_loop.follow(fleet)
    weekly_loop.follow(fleet)
    with fleet.reading() as connection:
        step, manifest = record.current(connection), catalogue.listed(connection)[-1]
    assert (step.version, step.stage, manifest.standing) == (3, "canary", "passed, no closed loop")


def test_a_worse_policy_is_stopped_by_its_score_and_by_the_shadow(world):
    work(world, 60)
    world.next_day()
    run = train(world, strategy={"name": "fedsgd", "learning_rate": 6})
    assert run.findings.overall["pairs"][0]["wins"]["high"] < 0.5
    assert (run.state, run.note.startswith("failed its gates")) == ("finished", True)
    shadow(world, 1)
    assert list(validate(1)) == ["Private score", "Agrees in ordinary work", "Nearer the operator"]
    with pytest.raises(RefusedError, match="has not passed"):
        covey("release", "create", 1)


def test_a_policy_with_no_score_of_these_robots_against_theirs_fails(world, tmp_path):
    work(world, 4)
    small = {"rounds": 1, "privacy": {"epsilon": 1, "mode": "local"}}
    assert (
        "nothing compares it" in validate(train(world, **small, evaluations=0).id)["Private score"]
    )
    assert "too few episodes" in validate(train(world, **small).id)["Private score"]
    own = train(world, **small, select=Selection(sites=("home",)))
    runs.export(world.fleet, own, file := tmp_path / "policy.onnx")
    assert "nothing compares it" in validate(file)["Private score"]

    other = toy_policy(contract=CONTRACT.model_copy(update={"control_hz": 99.0}))
    for data, options, fault in [
        (toy_policy(1), ("--episodes", 5), "no simulator"),
        (toy_policy(1), ("--backend", "mujoco"), "no simulator"),
        (other, (), "policy.onnx: its contract"),
        (b"", (), "policy.onnx: "),
    ]:
        file.write_bytes(data)
        with pytest.raises(InputError, match=fault):
            covey("validate", file, *options)
    with pytest.raises(InputError, match="no run 9"):
        covey("validate", 9)


def errors(after=0.2, half=0.02, wins=0.8, hold=0.5, source="stored", **facts):
    policies = {"new": ("1" * 64, after), "old": (HASH, 0.3), "hold": (None, hold)}
    comparison = ErrorComparison(
        policies=[
            PolicyError(name=name, sha256=sha, error=Estimate.around(error, 0.1))
            for name, (sha, error) in policies.items()
        ],
        pairs=[
            PairedDifference(
                first=rival,
                second="new",
                difference=Estimate.around(policies[rival][1] - after, half),
                wins=Estimate.around(1 - wins, 0.1),
            )
            for rival in ("old", "hold")
        ],
    )
    return OpenLoop(source=source, task="any", comparison=comparison, **facts)


def dossier(robots=5, sources=({},), task="corrections", rules=(), **counts):
    counts = {"episodes": 20, "steps": 1000, "agreed": 900, "closer": 3} | counts
    sums = [ShadowReport(policy_sha256=HASH, **counts)] * robots
    quick = Gate(name="Inference time", passed=True, detail="")
    found = [errors(**source) for source in sources]
    return judged("1" * 64, HASH, ValidationSettings(**dict(rules)), task, found, sums, quick)


NO_WORSE, BOTH = {"must_improve": False}, ["Private score", "Public test set"]


@pytest.mark.parametrize(
    ("changes", "failed"),
    [
        ({}, []),
        ({"sources": []}, ["Private score"]),
        ({"sources": [{"half": 0.12}]}, []),
        ({"sources": [{"half": 0.12, "wins": 0.55}]}, ["Private score"]),
        ({"sources": [{"half": 0.14}]}, ["Private score"]),
        ({"sources": [{"after": 0.3}]}, ["Private score"]),
        ({"sources": [{"after": 0.3}], "rules": NO_WORSE}, []),
        ({"sources": [{"after": 0.32}], "rules": NO_WORSE}, ["Private score"]),
        ({"sources": [{"may_be_overfitted": True}]}, ["Private score"]),
        ({"sources": [{"source": "fitted"}]}, ["Private score"]),
        ({"sources": [{"half": 1}, {"source": "test"}]}, []),
        ({"sources": [{"half": 1}, {"source": "test", "half": 1}]}, BOTH),
        ({"sources": [{}, {"source": "test", "after": 0.4}]}, ["Public test set"]),
        ({"sources": [{}, {"source": "test", "after": 0.4, "half": 1}]}, ["Public test set"]),
        ({"sources": [{"hold": 0.1}], "task": "cloning"}, ["Beats holding position"]),
        ({"sources": [{"hold": 0.1}], "task": "cloning", "rules": {"beat_holding": False}}, []),
        ({"robots": 0}, ["Enough shadow running"]),
        ({"robots": 0, "task": "cloning"}, []),
        ({"episodes": 19}, ["Enough shadow running"]),
        ({"faults": 1}, ["No faults"]),
        ({"agreed": 499}, ["Agrees in ordinary work"]),
        ({"steps": 0, "agreed": 0}, ["Agrees in ordinary work"]),
        ({"steps": 0, "agreed": 0, "task": "cloning"}, []),
        ({"closer": 0}, ["Nearer the operator"]),
        ({"closer": 0, "task": "cloning"}, []),
        ({"further": 4, "rules": NO_WORSE}, ["Nearer the operator"]),
        (  # however many episodes, three robots are three witnesses
            {"robots": 3, "episodes": 9000, "closer": 9000, "rules": {"shadow_robots": 3}},
            ["Nearer the operator"],
        ),
    ],
)
def test_each_gate_fails_on_harm_and_on_too_little_evidence(changes, failed):
    assert dossier(**changes).verdict().failed == failed


def test_the_sums_of_a_few_robots_are_not_kept():
    few = dossier(robots=1, episodes=7654)
    assert b"7654" not in few.to_json() + few.verdict().to_json()
    assert b"38270" in dossier(episodes=7654).to_json()

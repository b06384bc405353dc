import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.core.episode import Episode
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.runtime import PolicyRuntime
from covey.core.values import sha256
from covey.server import dossiers, erasures
from covey.server import policies as policy_store
from covey.server.clips import encrypted_objects
from covey.server.robots.selection import Selection
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.verdicts import Gate, Validation
from covey.simulation.robot import BASE_FILE
from tests import support
from tests.simulation import policies
from tests.support import World, clip_at, episode, owner, toy_policy, whole_chunk

# Few episodes can rule out only large losses.
LOOSE = ValidationSettings(
    episodes=12,
    edge_episodes=1,
    home_margin=0.5,
    site_margin=0.6,
    edge_margin=0.6,
    intervention_margin=70,
    search_episodes=0,
    failures=0,
)


def covey(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return done.exit_code, json.loads(done.stdout)


@pytest.fixture
def walkers(quadruped, tmp_path, monkeypatch):
    """A fleet of one quadruped, which has sent a clip from ice."""
    base = (quadruped.policies / BASE_FILE).read_bytes()
    monkeypatch.setattr(support, "toy_policy", lambda: base)
    monkeypatch.setattr(type(quadruped), "sites", quadruped.sites[:1])
    monkeypatch.setenv("COVEY_FLEET", str(tmp_path / "fleet"))
    world = World(tmp_path / "fleet", simulated_as="quadruped", validation=LOOSE)
    driver, rng = PolicyRuntime(policies.teleoperator(quadruped)), np.random.default_rng(1)
    (log,) = run_episodes(quadruped, driver, [{"friction": 0.05}], rng, record=True).logs
    clip = clip_at(Episode(episode(0).header, log), 2, quadruped.contract)
    world.gateway(world.add_robot(*Purpose)).upload_clip(whole_chunk(clip.to_bytes()))
    return world


def test_a_validated_file_is_released_and_its_dossier_goes_with_its_clip(
    walkers, quadruped, tmp_path
):
    fleet, (robot,), better = walkers.fleet, walkers.robots, tmp_path / "better.onnx"
    better.write_bytes(policies.teleoperator(quadruped))
    with pytest.raises(RefusedError, match="gates"):
        covey("release", "create", better)

    status, found = covey("validate", better, "--out", tmp_path / "first")
    assert [gate for gate in found["gates"] if not gate["passed"]] == []
    assert (status, found["passed"]) == (0, True)
    whole = Path(found["dossier"]).with_suffix(".json").read_bytes()
    assert sha256((tmp_path / "first/dossier.salt").read_bytes() + whole) == found["commitment"]
    from_clips = json.loads(whole)["from_clips"]
    assert from_clips["result"]["conditions"][0]["friction"] == pytest.approx(0.05, abs=0.02)
    assert [replayed["candidate_falls"] for replayed in from_clips["replayed"]] == [0]
    assert covey("release", "create", better)[1]["policy_sha256"] == sha256(better.read_bytes())
    assert [validation["id"] for validation in covey("dossier", "list")[1]["validations"]] == [
        found["id"]
    ]

    with fleet.transaction() as ledger:
        assert {"clip.used", "clip.viewed"} <= {kind for _, kind, _ in ledger.about(owner(robot))}

    def exported(name):
        answer = covey("dossier", "export", found["id"], "--out", tmp_path / name)[1]
        assert answer["whole"] == (tmp_path / name / "dossier.salt").exists()
        return json.loads((tmp_path / name / "dossier.json").read_bytes())

    assert exported("again") == json.loads(whole)
    walkers.withdraw(robot, Purpose.CLIPS)
    assert exported("withdrawn") == json.loads(whole) | {"from_clips": None}
    erasures.request(fleet, owner(robot))
    erasures.run(fleet)
    with pytest.raises(RefusedError, match="erased"):
        encrypted_objects.read(fleet, f"dossiers/{found['commitment']}")
    assert exported("erased") == json.loads(whole) | {"from_clips": None}
    assert covey("release", "export", 2, "--out", tmp_path / "two")[0] == 0
    assert covey("release", "verify", tmp_path / "two")[0] == 0
    fleet.verify_ledger()


def test_a_failed_gate_gives_status_one_and_no_release(walkers, quadruped, tmp_path):
    (still := tmp_path / "still.onnx").write_bytes(policies.scaled(quadruped, 0))
    (door := tmp_path / "door.toml").write_text(
        'seed = 1\n[[scenario]]\nname = "door"\ngroup = "required"'
    )
    status, found = covey("validate", still, "--episodes", 1, "--scenarios", door)
    assert (status, found["passed"], found["success"]["episodes"]) == (1, False, 1)
    assert {gate["name"]: gate["passed"] for gate in found["gates"]}["Required scenarios"] is False
    with pytest.raises(RefusedError, match="gates"):
        covey("release", "create", still)


def test_an_added_scenario_cannot_take_a_site_out_of_the_gates(walkers, quadruped, tmp_path):
    (easy := tmp_path / "easy.toml").write_text('seed = 1\n[[scenario]]\nname = "ice"')
    with pytest.raises(InputError, match="'ice' is one of the fleet's"):
        covey("validate", quadruped.policies / BASE_FILE, "--scenarios", easy)


@pytest.mark.both_stores
def test_the_newest_verdict_counts_for_the_robots_that_it_was_for(world):
    onnx, north = toy_policy(1), Selection(sites=("north",))

    def keep(passed, **options):
        gates = (Gate(name="only", passed=passed, detail=""),)
        hashes = {"candidate_sha256": sha256(onnx), "current_sha256": sha256(toy_policy())}
        return dossiers.keep(world.fleet, onnx, Validation(gates=gates, **hashes), **options).id

    ids = keep(True), keep(False), keep(True, selection=north)
    with world.fleet.reading() as connection:
        assert not dossiers.latest(connection, sha256(onnx)).passed
        assert dossiers.latest(connection, sha256(onnx), north).passed
        assert dossiers.latest(connection, sha256(b"another")) is None
        assert [dossiers.find(connection, n).validation.passed for n in ids] == [True, False, True]
        with pytest.raises(InputError, match="no validation 9"):
            dossiers.find(connection, 9)
    assert policy_store.read(world.fleet, sha256(onnx)) == onnx
    with pytest.raises(InputError, match="no simulator"):
        dossiers.validate(world.fleet, onnx, episodes=5)

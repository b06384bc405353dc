import base64
import io
import json
import queue
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import onnx
import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.client import door
from covey.core.errors import RefusedError
from covey.core.protocol.consent import Purpose
from covey.lab.demo import serving as demo_serving
from covey.lab.demo import story
from covey.lab.demo.virtual_fleet import VirtualFleet
from covey.server import forecast, rollout, runs
from covey.server.clips import inventory
from covey.server.fleet import Fleet
from covey.server.staging import record
from covey.server.training import rounds
from covey.server.training.run_file import RunFile
from tests.live import eventually
from tests.support import covey


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """One of the published runs."""
    out = tmp_path_factory.mktemp("demo") / "a fleet"
    done = covey("demo", "--seed", 7, "--out", out, "--json")
    assert done.returncode == 0, done.stderr
    return out, json.loads(done.stdout)


@pytest.mark.full_size
def test_the_demo_ships_a_better_policy_and_rolls_a_bad_one_back(demo):
    out, result = demo
    assert result["success"]["after"] >= max(0.85, result["success"]["before"] + 0.12)
    assert result["success"]["flat_after"] >= 0.98
    assert result["allowance"] == {"cohort": 27, "dropouts": 9, "colluders": 2}
    assert result["release"] == {"version": 2, "stage": "production"}
    assert result["bad_release"] == {"version": 3, "stage": "rolled back"}
    assert result["rollout"][-1]["reason"].startswith("worse than before")
    slots = [json.loads(path.read_text()) for path in out.glob("robots/*/policies/slots.json")]
    assert [slot["active"]["version"] for slot in slots] == [2] * 28
    assert slots[0]["active"]["privacy"] == result["privacy"]


@pytest.mark.full_size
def test_in_the_demo_one_robot_sends_nothing_and_one_is_erased(demo):
    out, result = demo
    robots = sorted(out.glob("robots/*"))
    kinds = [{entry["kind"] for entry in door.sent(robot)} for robot in robots]
    assert [kind == {"CheckIn", "Download"} for kind in kinds] == [False] * 27 + [True]
    (erased,) = [robot.name for robot in robots if not any(robot.glob("logs/*"))]
    assert result["erasure"]["subject"] == erased.replace("robot", "owner")
    assert result["erasure"]["status"] == "completed"
    assert not any(out.glob(f"**/clips/{erased}/*"))


@pytest.mark.full_size
def test_the_report_is_one_file_with_every_plot(demo):
    page = (demo[0] / "report.html").read_text()
    assert page.count("<svg") == 5
    assert "This fleet is simulated" in page
    assert not re.search(r"<script|<link|<img|(src|href)=\"[^#]", page)


@pytest.mark.full_size
def test_the_demos_ledger_verifies_until_it_is_changed(demo, tmp_path):
    out, result = demo
    export = tmp_path / "ledger.jsonl"
    assert covey("ledger", "export", "--fleet", out, "--out", export).returncode == 0
    verified = json.loads(covey("ledger", "verify", export, "--fleet", out, "--json").stdout)
    assert verified["entries"] == result["ledger"]["entries"] + 1  # the export itself
    assert verified["kinds"]["training.joined"] == 27
    export.write_text(export.read_text().replace("rolled back", "production"))
    assert covey("ledger", "verify", export, "--fleet", out).returncode == 1


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, data):
    """A demo with footage, on too few episodes to learn from."""
    out, footage = tmp_path_factory.mktemp("tiny"), next(data.glob("video/assist_iot/**/*.mp4"))
    arguments = ["demo", "--quick", "--seed=0", f"--out={out}", f"--footage={footage}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(story, "QUICK", story.Size(robots=11, episodes=1, validation=1))
        return out, CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.real_data
def test_a_candidate_that_fails_its_gates_ships_nothing(tiny):
    out, done = tiny
    assert (done.exit_code, "The candidate failed its gates" in done.stdout) == (1, True)
    with Fleet(out).reading() as connection:
        assert len(record.timeline(connection)) == 1
    assert len(list(out.glob("repository/*"))) == 1
    assert "Nothing shipped" in (out / "report.html").read_text()


@pytest.mark.real_data
def test_footage_goes_through_the_loop_and_shows_masked_in_the_report(tiny):
    out, _ = tiny
    report = (out / "report.html").read_text()
    shown = base64.b64decode(re.search(r'data:video/mp4;base64,([^"]+)', report)[1])
    (stored,) = out.glob("clips/robot-with-camera/*")
    assert inventory.read(Fleet(out), "robot-with-camera", stored.name).videos[0] == shown
    assert "Layers that ran: people" in report
    with av.open(io.BytesIO(shown)) as video:
        assert [stream.type for stream in video.streams] == ["video"]
        assert sum(1 for _ in video.decode()) > 50


@pytest.fixture(scope="module")
def g1(tmp_path_factory, data):
    """Unitree's files, and the robot that `sim new` makes of them."""
    files, robot = data / "unitree/g1_lstm", tmp_path_factory.mktemp("g1") / "robot"
    model, config = files / "g1_12dof_no_meshes.xml", files / "g1.yaml"
    assert covey("sim", "new", robot, "--model", model, "--from", config).returncode == 0
    return files, robot


@pytest.mark.real_data
def test_the_demo_takes_unitrees_lstm_through_the_loop(g1, tmp_path):
    files, robot = g1
    options = "--robot", robot, "--policy", files / "policy.onnx", "--out", tmp_path
    done = covey("demo", *options, "--quick", "--seed", 0, "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["task"], result["privacy"]["epsilon"]) == ("awr", 8)
    assert result["success"]["before"] > 0.5
    assert not result["passed"]
    assert result["release"] == {"version": 1, "stage": "production"}
    assert result["installed"] == result["robots"] == 11
    assert result["erasure"]["status"] == "completed"
    assert "Candidate refused" in (tmp_path / "report.html").read_text()
    installed = tmp_path / "robots/robot-01/policies/1.onnx"
    theirs, running, trained = (
        onnx.load(file).graph
        for file in (files / "policy.onnx", installed, tmp_path / "candidate.onnx")
    )
    assert running == theirs
    assert (trained.node, trained.input) == (theirs.node, theirs.input)
    assert trained.initializer != theirs.initializer


@pytest.mark.real_data
def test_the_demo_goes_on_when_training_gives_no_candidate(g1, tmp_path, monkeypatch):
    def too_few(*_):
        raise RefusedError("it learned only noise")

    files, robot = g1
    monkeypatch.setattr(story, "OWN_QUICK", story.Size(robots=11, episodes=1, validation=1))
    monkeypatch.setattr(rounds, "require_episodes", too_few)
    result = story.demo(tmp_path, 0, quick=True, robot=str(robot), policy=files / "policy.onnx")
    assert (result.passed, result.no_candidate) == (False, "it learned only noise")
    assert result.success.before == result.success.after
    assert (result.installed, result.erasure.status) == (11, "completed")
    assert not (tmp_path / "candidate.onnx").exists()
    assert "No candidate" in result.report.read_text()


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("file", "cause"), [("motion.pt", "TorchScript"), ("../g1_mlp/policy.onnx", "480")]
)
def test_the_demo_refuses_a_policy_that_it_cannot_use_and_leaves_nothing(g1, tmp_path, file, cause):
    files, robot = g1
    done = covey("demo", "--robot", robot, "--policy", files / file, "--out", tmp_path / "demo")
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "demo").exists()


@pytest.mark.full_size
def test_the_served_demo_trains_what_is_asked_and_rolls_it_out(tmp_path):
    fleet = VirtualFleet(tmp_path, 4, 0, 0, 1)
    for robot in fleet.robots:
        fleet.grant(robot, Purpose.TRAIN, Purpose.MONITORING)
    stop, links, server = threading.Event(), queue.Queue(), fleet.server
    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(demo_serving.serve, fleet, stop, links.put)
        try:
            assert "as <b>demo</b>" in httpx.get(links.get(timeout=120), trust_env=False).text
            run = RunFile(rounds=2, episodes=2, privacy={"epsilon": 8, "mode": "local"})
            number = forecast.start(server, run).id
            eventually(lambda: serving.done() or "release 2" in runs.find(server, number).note)
            rollout.start(server, 2, approval="four robots")

            def stages():
                with server.reading() as connection:
                    return record.timeline(connection)

            eventually(lambda: serving.done() or len(stages()) > 2)
        finally:
            stop.set()
        serving.result()
    assert "on 2 robots" in stages()[2].reason

import json
import re
import subprocess
import sys

import pytest

from covey.client import door
from covey.client.directory import RobotDirectory
from covey.core.runtime import PolicyRuntime
from tests.support import covey, write_dataset


def test_help_loads_nothing_heavy():
    script = "import sys, covey.cli.main; print({'numpy', 'torch', 'pydantic'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo --out .", "already in use"),
        ("ledger verify", "not a fleet directory"),
        ("ledger verify lost.jsonl", "lost.jsonl: No such file"),
        ("simulate --epsilon 1 --no-privacy", "not both"),
        ("simulate --dataset nowhere", "no such folder"),
        ("simulate --epsilon nan", "privacy.epsilon"),
        ("simulate --strategy best", "fedadam, fedavg"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(tmp_path, arguments, message):
    (tmp_path / "mine").touch()
    done = covey(*arguments.split(), "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.full_size
def test_simulate_prints_one_object_and_writes_the_policy_that_it_scored(tmp_path):
    write_dataset(tmp_path / "data", total_frames=1)
    done = covey(
        "simulate", "--dataset", "data", "--robots", 3, "--no-privacy", "--json", cwd=tmp_path
    )
    result = json.loads(done.stdout)
    assert (result["privacy"], result["episodes"]) == (None, {"train": 8, "test": 2})
    assert result["error"]["federated"] < result["error"]["hold_position"] / 100
    assert "warning: info.json gives 1 frames" in done.stderr
    policy = PolicyRuntime((tmp_path / "covey-simulation" / "policy.onnx").read_bytes())
    assert policy([[3, 3.5, 2.5]]).tolist() == [pytest.approx([2.6, 3.0, 2.2], abs=0.02)]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    out = tmp_path_factory.mktemp("demo") / "a fleet"
    done = covey("demo", "--quick", "--seed", 4, "--out", out, "--json")
    assert done.returncode == 0, done.stderr
    return out, json.loads(done.stdout)


def test_the_demo_ships_a_better_policy_and_rolls_a_bad_one_back(demo):
    out, result = demo
    assert result["success"]["after"] > result["success"]["before"] + 0.05
    assert result["release"] == {"version": 2, "stage": "production"}
    assert result["rollout"][-1]["reason"].startswith("worse than before")
    slots = [json.loads(path.read_text()) for path in out.glob("robots/*/policies/slots.json")]
    assert [slot["active"]["version"] for slot in slots] == [2] * 15
    assert slots[0]["active"]["privacy"] == result["privacy"]


def test_in_the_demo_one_robot_sends_nothing_and_one_is_erased(demo):
    out, result = demo
    robots = sorted(out.glob("robots/*"))
    kinds = [{entry["kind"] for entry in door.sent(RobotDirectory(robot))} for robot in robots]
    assert [kind == {"CheckIn", "Download"} for kind in kinds] == [False] * 14 + [True]
    (erased,) = [robot.name for robot in robots if not any(robot.glob("logs/*"))]
    assert result["erasure"]["subject"] == erased.replace("robot", "owner")
    assert result["erasure"]["status"] == "completed"
    assert not any(out.glob(f"**/clips/{erased}/*"))


def test_the_report_is_one_file_with_every_plot(demo):
    page = (demo[0] / "report.html").read_text()
    assert page.count("<svg") == 5
    assert "This fleet is simulated" in page
    assert not re.search(r"<script|<link|<img|(src|href)=\"[^#]", page)


def test_the_demos_ledger_verifies_until_it_is_changed(demo, tmp_path):
    out, result = demo
    export = tmp_path / "ledger.jsonl"
    assert covey("ledger", "export", "--fleet", out, "--out", export).returncode == 0
    verified = json.loads(covey("ledger", "verify", export, "--fleet", out, "--json").stdout)
    assert verified["entries"] == result["ledger"]["entries"] + 1  # the export itself
    assert verified["kinds"]["training.joined"] == 14
    export.write_text(export.read_text().replace("rolled back", "production"))
    assert covey("ledger", "verify", export, "--fleet", out).returncode == 1


def test_help_has_no_stray_backslash():
    assert "  [default: 24]" in covey("fleet", "invite", "--help").stdout

import json
import subprocess
import sys

import pytest

from covey.core.runtime import PolicyRuntime
from tests.commands import covey_here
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
    done = covey_here(*arguments.split(), "--json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def test_the_installed_command_ends_in_the_same_way(tmp_path):
    done = covey("ledger", "verify", cwd=tmp_path)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)
    assert "not a fleet directory" in done.stderr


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


def test_help_has_no_stray_backslash():
    assert "  [default: 24]" in covey("fleet", "invite", "--help").stdout

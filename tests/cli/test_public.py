import json

import numpy as np
import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.core.errors import InputError
from covey.core.onnx_import import import_policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.server import releases
from covey.server.fleet import Fleet
from covey.server.releases.preparation import for_fleet
from covey.server.rights import profile
from covey.server.staging import production
from tests.server.test_fleet_policy import export
from tests.support import write_dataset


def dataset(folder, joints="abc", **info):
    features = {key: {"names": list(joints)} for key in ("observation.state", "action")}
    return write_dataset(folder, 8, 20, **{"robot_type": "arm", "features": features} | info)


def run(line):
    result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset(tmp_path / "data")
    with scratch_writes():
        yield tmp_path


def test_a_dataset_founds_a_fleet_which_then_takes_others(folder):
    founded = run("init fleet --dataset data --episodes 0-2,4 --subject ada --json")
    fleet = Fleet(folder / "fleet")
    assert (founded["public_episodes"], fleet.settings.simulated_as) == (4, None)
    assert [actuator.name for actuator in fleet.contract.actuators] == ["a", "b", "c"]
    assert (fleet.contract.control_hz, production.production_version(fleet)) == (30, 1)
    policy, seen = PolicyRuntime(releases.policy(fleet, 1)), np.full((1, 3), 3.0)
    np.testing.assert_allclose(policy(seen), 2.6, atol=0.1)
    assert policy(seen + 50).max() < 10

    added = run("public add data --episodes 6-7 --test --name exam --fleet fleet --json")
    assert (added["episodes"], added["steps"], added["test"]) == (2, 40, True)
    assert "no erasure request will find" in added["warnings"][-1]
    listed = run("public list --fleet fleet --json")["datasets"]
    assert [(row["name"], row["subjects"]) for row in listed] == [("data", ["ada"]), ("exam", [])]
    assert run("public list --fleet fleet").splitlines()[2].split()[:3] == ["exam", "test", "2"]
    assert run("public refit --out again.onnx --fleet fleet --json")["episodes"] == 4
    assert run("public remove data --fleet fleet --json") == {"name": "data", "episodes": 4}

    dataset(folder / "slow", fps=10)
    dataset(folder / "other", joints="xyz")
    for line, fault in {
        "add slow": "10 frames a second",
        "add other": "has the joints x, y, z",
        "add data --episodes 7-8": "no episode 8",
        "add data --episodes 3 --name exam": "give another --name",
        "remove data": "no public dataset 'data'",
        "refit --out none.onnx": "no public episodes that may be fitted to",
    }.items():
        with pytest.raises(InputError, match=fault):
            run(f"public {line} --fleet fleet")


def test_an_adopted_policy_takes_its_contract_limits_and_lineage_from_its_dataset(folder):
    raw = export(folder / "raw.onnx", [0, 0, 0], 0.8 * np.eye(3), [0.2] * 3)
    import_policy(raw, folder / "imported")
    adopted = run(
        "policy adopt imported/policy.onnx --dataset data --dataset-episodes 0-4 --subject ada "
        "--fleet fleet --json"
    )
    fleet = Fleet(folder / "fleet")
    onnx = releases.policy(fleet, 1)
    assert (adopted["public_episodes"], adopted["policy_sha256"]) == (5, sha256(onnx))
    assert (fleet.contract.hardware, fleet.contract.control_hz) == ("arm", 30)
    ordinary, extreme = PolicyRuntime(onnx)(np.array([[3] * 3, [50] * 3]))
    assert ordinary == pytest.approx(2.6) and extreme.max() < 10
    assert for_fleet(fleet, raw.read_bytes(), "it") == onnx
    (first,) = profile.of(fleet, "ada").models.releases
    assert (first.version, "fitted" in first.by_public_episodes) == (1, True)


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("init fleet --subject ada", "go with --dataset"),
        ("init fleet --dataset data --simulated-as arm", "--dataset or --simulated-as"),
        ("init fleet --dataset data --episodes 4-2", "rising ranges"),
        ("init fleet --dataset missing", "missing"),
        ("policy adopt any.onnx --fleet fleet --subject ada", "go with --dataset"),
    ],
)
def test_bad_options_leave_no_fleet(folder, line, fault):
    with pytest.raises(InputError, match=fault):
        run(line)
    assert not (folder / "fleet").exists()

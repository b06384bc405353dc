"""The commands of docs/your-robot.md, on a policy that was trained elsewhere."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from covey.client.directory import RobotDirectory
from covey.client.updates.slots import Slots
from covey.core.inference.session import open_session
from covey.core.runtime import PolicyRuntime
from covey.server import releases, runs
from covey.server.fleet import Fleet
from covey.server.runs import public_data
from tests.live import in_namespace, raise_loopback, run_page


@pytest.mark.real_data
def test_an_outside_policy_goes_from_import_to_rollout(request, data, tmp_path):
    if not in_namespace(request):
        return
    raise_loopback()
    root = request.config.rootpath
    shutil.copytree(root / "examples" / "go1", tmp_path / "go1")
    original = shutil.copy(data / "onnx" / "mujoco_playground" / "go1_policy.onnx", tmp_path)
    g1 = {"g1_12dof_no_meshes.xml": "g1_12dof.xml", "g1.yaml": "", "policy.onnx": "g1_policy.onnx"}
    for name, copy in g1.items():
        shutil.copy(data / "unitree" / "g1_lstm" / name, tmp_path / copy)
    assert "100% of 20 episodes" in run_page("your-robot.md", tmp_path)
    assert (tmp_path / "g1.mp4").is_file()

    fleet = Fleet(tmp_path / "fleet")
    first, second = (releases.policy(fleet, version) for version in (1, 2))
    seen = np.concatenate(public_data.observations(fleet, first))[::200]
    theirs = open_session(Path(original).read_bytes())
    expected = [theirs.run(None, {theirs.get_inputs()[0].name: row[None]})[0][0] for row in seen]
    assert PolicyRuntime(first)(seen) == pytest.approx(np.array(expected), abs=1e-5)

    run = runs.find(fleet, 1)
    assert (run.privacy.epsilon, run.privacy.mode) == (8, "local")
    assert second == runs.candidate(fleet, run) != first
    compared = {comparison.name: comparison for comparison in run.validation.comparisons}
    assert compared["home"].before == 4 and "baseline: friction" in compared
    assert not run.validation.passed
    slots = [Slots(RobotDirectory(tmp_path / f"robot-{n}").policies) for n in (1, 2)]
    canary = next(slot for slot in slots if slot.active.version == 2)
    assert canary.active.overridden and canary.runtime().sha256 == run.policy_sha256

"""A checkpoint of the real lerobot, from its export to a robot that executes its chunks."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from covey.client.control import Controller
from covey.client.settings.floor import Floor
from covey.core.errors import InputError
from covey.core.importing.lerobot.act import export_checkpoint
from covey.core.importing.lerobot.demonstrations import read_demonstrations
from covey.core.onnx_import import import_policy
from covey.core.protocol.consent import Purpose
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import scratch_writes
from covey.lab import in_process
from covey.server import candidates, rollout, runs
from covey.server.public import datasets
from covey.server.runs import execution
from covey.server.training.run_file import RunFile
from tests.client.test_demonstrations import imported
from tests.services import CACHE
from tests.support import World, covey
from tests.videos import CAMERA

PYTHON = CACHE / "lerobot" / "bin" / "python"
RUN = {
    "rounds": 3,
    "episodes": 3,
    "examples": 8,
    "evaluations": 1,
    "privacy": {"epsilon": 8},
    "trainable": {"weights": ["model.action_head.*"]},
}


def weights(file):
    graph = onnx.load_model_from_string(file).graph
    return {tensor.name: tensor.raw_data for tensor in graph.initializer}


@pytest.mark.full_size
def test_act_is_exported_trained_privately_on_video_and_run_by_a_robot(tmp_path):
    if not PYTHON.exists():
        pytest.skip(f"{PYTHON} is missing; run make lerobot")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    script = Path(__file__).with_name("make_checkpoint.py")
    subprocess.run([PYTHON, "-I", script, tmp_path], env=offline, check=True)
    dataset, file = tmp_path / "dataset", tmp_path / "act.onnx"
    options = "--python", PYTHON, "--dataset", dataset, "--out", file, "--json"
    export = covey("policy", "from-lerobot", tmp_path / "run/checkpoints/last", *options)
    assert export.returncode == 0, export.stderr
    assert json.loads(export.stdout)["signature"]["execute"] == 4

    before = PolicyRuntime(original := file.read_bytes())
    contract, lerobot = before.header.contract, np.load(tmp_path / "last_episode.npz")
    assert [actuator.name for actuator in contract.actuators] == ["shoulder", "elbow"]
    unseen = read_demonstrations(dataset, contract).episodes[19].channels
    np.testing.assert_allclose(unseen[CAMERA], lerobot["pictures"].reshape(16, -1), atol=0.02)
    seen = {**unseen, CAMERA: lerobot["pictures"].reshape(16, -1)}
    ensembled = import_policy(file, tmp_path / "ensembled", ensemble=0.1).policy.read_bytes()
    assert np.abs(before.play(seen) - lerobot["chunked"]).max() < 1e-3
    assert np.abs(PolicyRuntime(ensembled).play(seen) - lerobot["ensembled"]).max() < 1e-3
    assert np.abs(lerobot["chunked"] - lerobot["ensembled"]).max() > 1e-2

    with scratch_writes():
        world = World(tmp_path / "fleet", original, hardware=("reacher",))
        datasets.add(world.fleet, dataset, episodes="0-3", subjects=["demonstrator"])
        for first in range(4, 19, 3):
            robot = world.add_robot(*Purpose, hardware="reacher", floor=Floor(smallest_cohort=5))
            assert imported(world, robot, dataset, episodes=f"{first}-{first + 2}").trainable == 3
        run = execution.submit(world.fleet, RunFile.model_validate(RUN))
        run = in_process.carry_out(world.fleet, world.robots, run)
        assert (run.privacy.mode, run.privacy.epsilon) == ("distributed", pytest.approx(8))
        release = candidates.release(world.fleet, run.id, override="15 episodes prove nothing")
        rollout.start(world.fleet, release.version)
        world.sync()

    trained = runs.candidate(world.fleet, run)
    old, new = weights(original), weights(trained)
    changed = {name for name in old if new[name] != old[name]}
    assert changed == {"model.action_head.weight", "model.action_head.bias"}
    after = PolicyRuntime(trained)
    assert after.signature == before.signature
    canary = next(robot for robot in world.robots if robot.slots.active.version == release.version)
    controller = Controller(canary.directory.path)
    assert controller.begin_episode().policy_sha256 == after.sha256
    pictures = contract.cameras[0].pictures(unseen[CAMERA][:])
    pictures[np.arange(16) % 4 > 0] = 0  # in the middle of a chunk, the policy does not look
    steps = zip(unseen["observation"], pictures, strict=True)
    actions = [controller(state, {CAMERA: picture}) for state, picture in steps]
    np.testing.assert_allclose(actions, after.play(unseen), atol=1e-6)
    assert np.abs(actions - after.play({**unseen, CAMERA: 0 * unseen[CAMERA]})).max() > 1e-4


STEPS = {"steps": [{"registry_name": "normalizer_processor"}]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": None}, "not a LeRobot checkpoint"),
        ({"config.json": {"type": "diffusion"}}, "of type diffusion, and only act"),
        ({"model.safetensors": None}, "no model.safetensors"),
        ({"policy_preprocessor.json": None}, "migrate_policy_normalization"),
        ({"policy_postprocessor.json": {"steps": [{"class": "mine.Step"}]}}, "class of its own"),
        ({}, "No module named 'lerobot'"),
    ],
)
def test_what_cannot_be_exported_is_refused_with_the_reason(tmp_path, changes, message):
    files = {"config.json": {"type": "act"}, "model.safetensors": {}}
    files |= {f"policy_{side}processor.json": STEPS for side in ("pre", "post")}
    for name, content in (files | changes).items():
        if content is not None:
            (tmp_path / name).write_text(json.dumps(content))
    with pytest.raises(InputError, match=message):
        export_checkpoint(tmp_path, tmp_path / "act.onnx", Path(sys.executable), control_hz=30)
    assert not (tmp_path / "act.onnx").exists()

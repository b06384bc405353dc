import json
import pickle
import re
import runpy
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from covey.core.errors import InputError
from covey.core.onnx_import import for_contract, import_policy
from covey.core.release_file.bundle import read_policy
from covey.core.runtime import PolicyRuntime
from tests.graphs import plain_contract

pytestmark = pytest.mark.filterwarnings("ignore")
MANUAL = Path(__file__).parents[3] / "docs" / "policies.md"


def stable_baselines(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data", "{}")
        archive.writestr("policy.pth", b"weights/data.pkl")


def safetensors(path):
    header = json.dumps({"bias": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))


@pytest.mark.parametrize(
    ("write", "kind"),
    [
        (lambda path: torch.jit.script(torch.nn.Linear(1, 1)).save(path), "TorchScript"),
        (lambda path: torch.save({"bias": torch.ones(1)}, path), "a torch checkpoint"),
        (lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "a pickle"),
        (lambda path: path.write_bytes(pickle.dumps({"bias": 1})), "a pickle"),
        (lambda path: path.write_bytes(pickle.dumps({"bias": 1}, protocol=0)), "a pickle"),
        (stable_baselines, "a Stable-Baselines3 model"),
        (safetensors, "a safetensors file"),
    ],
)
def test_another_format_is_known_by_its_bytes_and_answered(tmp_path, write, kind):
    write(path := tmp_path / "policy.onnx")
    for take in (
        lambda: import_policy(path, tmp_path / "out"),
        lambda: read_policy(path),
        lambda: for_contract(plain_contract(1, 1), path.read_bytes(), "upload"),
        lambda: PolicyRuntime(path.read_bytes()),
    ):
        with pytest.raises(InputError, match=f"it is {kind}.*torch.onnx.export"):
            take()


def test_a_lerobot_checkpoint_is_known_by_its_files(tmp_path):
    (folder := tmp_path / "pretrained_model").mkdir()
    with pytest.raises(InputError, match="it is a folder"):
        read_policy(tmp_path)
    (folder / "config.json").write_text("{}")
    safetensors(folder / "model.safetensors")
    for path in tmp_path, folder:
        with pytest.raises(InputError, match=r"LeRobot checkpoint.*docs/lerobot\.md"):
            read_policy(path)


@pytest.mark.real_data
def test_the_manuals_recipe_exports_unitrees_torchscript_with_its_memory(
    data, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("motion.pt").symlink_to(data / "unitree" / "g1_lstm" / "motion.pt")
    with pytest.raises(InputError, match="it is TorchScript"):
        read_policy(Path("motion.pt"))
    recipe = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[-1]
    Path("recipe.py").write_text(recipe)
    runpy.run_path("recipe.py")
    policy = for_contract(plain_contract(47, 12), Path("policy.onnx").read_bytes(), "policy.onnx")
    actor, original = PolicyRuntime(policy).actor(), torch.jit.load("motion.pt")
    original.reset_memory()
    for observation in np.random.default_rng(0).normal(0, 0.5, (30, 1, 47)).astype(np.float32):
        expected = original(torch.from_numpy(observation)).detach()
        np.testing.assert_allclose(actor.act(observation), expected, atol=1e-4)

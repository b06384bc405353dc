import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from typer.testing import CliRunner

from covey.cli.main import app
from covey.core.errors import InputError
from covey.core.learning.first_file import build_policy
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import write_toml
from covey.core.system.plugins import Choice
from covey.server import releases
from covey.server.adoption import adopt
from covey.server.fleet import Fleet
from tests.release.test_stored_policies import opened, stored
from tests.support import CONTRACT


def two_layers(outputs=2):
    return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, outputs))


@pytest.fixture(autouse=True)
def installed(add_plugin):
    add_plugin("policies", "two-layers", two_layers)


def test_a_module_with_the_users_weights_founds_a_fleet(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_toml(tmp_path / "contract.toml", CONTRACT)
    save_file({"1.weight": torch.zeros(4, 4), "1.bias": torch.arange(4.0)}, "head.safetensors")
    command = "policy build two-layers --option outputs=4 --weights head.safetensors --out a.onnx"
    result = CliRunner().invoke(app, f"{command} --contract contract.toml --json")
    assert json.loads(result.stdout)["chunk"] == 2
    adopt(tmp_path / "a.onnx", tmp_path / "fleet", contract=tmp_path / "contract.toml")
    released = releases.policy(Fleet(tmp_path / "fleet"), 1)
    actions = PolicyRuntime(released).play({"observation": np.ones((2, 3))})
    assert actions.tolist() == [[0, 1], [2, 3]]
    assert from_onnx(released).weights[-4:].tolist() == [0, 1, 2, 3]


HEAD = {"1.weight": torch.zeros(2, 4), "1.bias": torch.zeros(2)}


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"1.weight": torch.zeros(2, 4)}, r"lack 1\.bias"),
        (HEAD | {"1.bias": torch.zeros(3)}, "size mismatch"),
        (HEAD | {"0.bias": torch.zeros(4)}, "make the factory load those"),
        (None, "loads no pickle"),
    ],
)
def test_weights_that_robots_could_not_train_from_are_refused(tmp_path, state, message):
    file = tmp_path / "weights"
    save_file(state, file) if state else torch.save(HEAD, file)
    with pytest.raises(InputError, match=message):
        build_policy(Choice(name="two-layers"), CONTRACT, tmp_path / "a.onnx", weights=file)


def test_a_file_of_the_first_release_is_adopted_and_gives_back_its_weights(tmp_path, add_plugin):
    (file := tmp_path / "old.onnx").write_bytes(stored("factory.onnx"))
    write_toml(contract := tmp_path / "contract.toml", opened("factory")[0].header.contract)
    adopt(file, tmp_path / "fleet", contract=contract)  # without the package
    layers = nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2)
    add_plugin("policies", "normed_3", lambda: nn.Sequential(*layers))
    _, inputs, outputs = opened("factory")
    again = to_onnx(from_onnx(releases.policy(Fleet(tmp_path / "fleet"), 1)))
    np.testing.assert_allclose(PolicyRuntime(again)(inputs), outputs, atol=1e-5)

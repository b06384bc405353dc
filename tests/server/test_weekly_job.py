"""Exports as they are, through the commands, a server and the console."""

import json
import shutil
import tomllib
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import tomli_w
import torch
from torch import nn

from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.contract import Actuator, PolicyContract
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.server import adoption, candidates, dossiers, founding, releases
from covey.server.access.roles import Scope
from covey.server.clips import data_engine
from covey.server.fleet import Fleet
from covey.simulation.loading import load_robot
from tests.graphs import Recurrent, exported, lstm_export, plain_contract
from tests.server.console.support import Site
from tests.server.console.test_remote import covey, reach  # noqa: F401
from tests.server.test_adoption import DESCRIPTION, imported, robot  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore")


class Turner(nn.Module):
    """Turns the turntable to its goal, which it sees as (goal - 0.9) * 10."""

    def __init__(self, finish):
        super().__init__()
        self.finish = finish

    def forward(self, obs):
        return self.finish(obs / 10 + 0.9)


def turner(finish):
    return exported(Turner(finish), {"obs": torch.zeros(1, 1)}, ["y"])


def saved(path, data):
    path.write_bytes(data)
    return path


def contract_file(path, contract):
    return saved(path, tomli_w.dumps(contract.model_dump(exclude_none=True)).encode())


@pytest.fixture(autouse=True)
def quick_writes():
    with scratch_writes():
        yield


def test_an_lstm_follows_a_perceptron_and_is_exported_until_it_is_revoked(
    world, covey, reach, tmp_path
):
    fleet = world.fleet
    file, out = saved(tmp_path / "lstm.onnx", lstm_export(Recurrent(3, 2))), tmp_path / "back.onnx"
    with reach(fleet):
        status, output, _ = covey("validate --json", file)
        assert status == 1  # nothing has shadowed it
        assert covey("evaluate --dry-run", file)[0] != 2
        manifest = candidates.release_run_or_file(fleet, str(file), override="a test")
        assert manifest.policy_sha256 == json.loads(output)["candidate_sha256"]
        status, _, errors = covey("policy export 2 --out", out)
        assert status == 0 and "did not pass its gates" in errors
        assert covey("policy export 2 --out", out)[0] == covey("policy export 9 --out x")[0] == 2
    assert sha256(out.read_bytes()) == manifest.policy_sha256

    with reach(fleet, Scope.TRAINING_READ):
        assert "training:write" in covey("policy export 1 --out", tmp_path / "first.onnx")[2]
    releases.revoke(fleet, [2], "it trips")
    status, _, errors = covey("policy export 2 --out", tmp_path / "no.onnx", "--fleet", fleet.path)
    assert status == 1 and "is revoked" in errors and not (tmp_path / "no.onnx").exists()


def test_the_console_validates_an_upload_and_gives_a_releases_policy(world):
    site = Site(world.fleet)
    engineer, officer = site.user("engineer"), site.user("officer")
    assert "/dossiers/upload" in engineer.get("/dossiers").text
    export = {"file": ("lstm.onnx", lstm_export(Recurrent(3, 2)))}
    verdict = engineer.submit("/dossiers/upload", files=export).json()["go"]
    assert "Dossier 1" in engineer.get(verdict).text
    pickled = engineer.submit("/dossiers/upload", files={"file": ("model.pt", b"\x80\x04N.")})
    assert "it is a pickle" in pickled.json()["error"]

    assert "/releases/policy" in engineer.get("/releases").text
    assert engineer.submit("/releases/policy", version=1).content == releases.policy(world.fleet, 1)
    assert officer.submit("/releases/policy", version=1).status_code == 403
    assert officer.submit("/dossiers/upload", files=export).status_code == 403


@pytest.mark.parametrize("simulated", [True, False], ids=["simulator", "none"])
@pytest.mark.parametrize("kind", ["chunked", "discrete", "untrainable"])
def test_any_kind_of_export_founds_a_fleet_and_is_validated(robot, tmp_path, kind, simulated):
    goals = torch.tensor([0.83, 0.9, 0.97])
    export = {
        "chunked": lambda goal: goal.unsqueeze(1).repeat(1, 3, 1),
        "discrete": lambda goal: (goal - goals).abs().argmin(dim=1),
        "untrainable": lambda goal: torch.linalg.det(goal.unsqueeze(1)).unsqueeze(1),
    }[kind]
    description = DESCRIPTION
    if kind == "discrete":
        for number, goal in enumerate(goals.tolist()):
            description += f'[[contract.choices]]\nname = "{number}"\naction = [{goal}]\n'
    (robot / "description.toml").write_text(description)
    file = saved(tmp_path / "policy.onnx", turner(export))
    if simulated:
        adopted = adoption.adopt(file, tmp_path / "fleet", simulated_as=str(robot), episodes=2)
        assert adopted.baseline["home"] == 1
    else:
        contract = PolicyContract.model_validate(tomllib.loads(description)["contract"])
        contract = contract_file(tmp_path / "contract.toml", contract)
        adopted = adoption.adopt(file, tmp_path / "fleet", contract=contract)
    episodes = 2 if simulated else None
    verdict = dossiers.validate(adopted.fleet, file.read_bytes(), episodes=episodes).validation
    assert verdict.candidate_sha256 == verdict.current_sha256 == adopted.policy_sha256


def test_a_fleet_without_gains_matches_its_robot_and_keeps_its_contract(robot, tmp_path):
    described = load_robot(str(robot)).contract
    without_gains = described.model_copy(update={"actuators": (Actuator(name="turn"),)})
    contract = contract_file(tmp_path / "contract.toml", without_gains)
    adoption.adopt(imported(tmp_path / "a.onnx"), tmp_path / "fleet", contract=contract)
    pinned = tmp_path / "pinned"
    shutil.copytree(robot, pinned)
    gains = '"turn", stiffness = 20, damping = 3 }'
    (pinned / "description.toml").write_text(DESCRIPTION.replace('"turn" }', gains))
    settings = tmp_path / "fleet" / "fleet.toml"
    settings.write_text(f'simulated_as = "{pinned}"\n{settings.read_text()}')
    fleet = Fleet(settings.parent)
    assert data_engine.simulated(fleet).contract.actuators[0].stiffness == 20
    file = saved(tmp_path / "b.onnx", turner(lambda goal: goal))
    assert (
        dossiers.validate(fleet, file.read_bytes(), episodes=2).validation.success.flat_after == 1
    )
    manifest = candidates.release_run_or_file(fleet, str(file), override="a test")
    assert manifest.contract == PolicyRuntime(releases.policy(fleet, 2)).header.contract
    assert manifest.contract == fleet.contract and fleet.contract.actuators[0].stiffness is None


def test_init_takes_an_export_with_or_without_a_robot(robot, tmp_path):
    export = turner(lambda goal: goal)
    alone = founding.init(tmp_path / "alone", policy=export)
    assert alone.contract.hardware == "unknown"
    file = saved(tmp_path / "policy.onnx", export)
    fleet = founding.init(tmp_path / "fleet", policy=file, simulated_as=str(robot))
    action = PolicyRuntime(releases.policy(fleet, 1)).actor().act(np.array([[0.85]]))
    assert action.item() == pytest.approx(0.85)


def test_trained_weights_come_back_in_the_users_own_graph_and_scaling(tmp_path, covey):
    terms = [{"name": "joints", "offset": [1, 2, 3], "scale": [2, 0.5, -1], "clip": 1.5}]
    contract = contract_file(tmp_path / "contract.toml", plain_contract(3, 2, observation=terms))
    module = Recurrent(3, 2)
    file = saved(tmp_path / "lstm.onnx", lstm_export(module))
    fleet = adoption.adopt(file, tmp_path / "fleet", contract=contract).fleet
    policy = from_onnx(releases.policy(fleet, 1))
    trained = to_onnx(replace(policy, weights=1.5 * policy.weights))
    releases.create(fleet, trained, None, override="a test")
    assert covey("policy export 2 --out", tmp_path / "out.onnx", "--fleet", fleet.path)[0] == 0

    for parameter in module.parameters():
        parameter.data *= 1.5
    session, state = onnxruntime.InferenceSession(tmp_path / "out.onnx"), torch.zeros(2, 1, 1, 8)
    feed, actor = (
        {"h_in": state[0].numpy(), "c_in": state[1].numpy()},
        PolicyRuntime(trained).actor(),
    )
    for raw in np.random.default_rng(0).normal(2, 1, (10, 1, 3)):
        scaled = np.float32(np.clip(raw - [1, 2, 3], -1.5, 1.5) * [2, 0.5, -1])
        expected, *state = module(torch.from_numpy(scaled), *state)
        actions, feed["h_in"], feed["c_in"] = session.run(
            ["actions", "h_out", "c_out"], feed | {"obs": scaled}
        )
        np.testing.assert_allclose(actions, expected.detach(), atol=1e-5)
        np.testing.assert_allclose(actions, actor.act(raw), atol=1e-5)

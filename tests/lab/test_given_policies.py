"""Simulations of policies with memory, chunks, choices or cameras, and the release of each."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from covey.core.errors import InputError
from covey.core.importing.importer import import_log
from covey.core.importing.lerobot.demonstrations import read_demonstrations
from covey.core.runtime import PolicyRuntime
from covey.lab.simulate.settings import read_run
from covey.lab.simulate.simulation import simulate
from covey.server import releases
from covey.server.adoption import adopt
from tests.graphs import Recurrent, exported, lstm_export
from tests.support import write_dataset
from tests.videos import CAMERA, filmed


class Seeing(nn.Module):
    def __init__(self):
        super().__init__()
        self.eye, self.head = nn.Conv2d(3, 2, (8, 12)), nn.Linear(5, 12)

    def forward(self, state, image):
        return self.head(torch.cat([state, self.eye(image).flatten(1)], 1)).reshape(-1, 4, 3)


def seeing_export():
    torch.manual_seed(0)
    inputs = {"state": torch.zeros(1, 3), "image": torch.zeros(1, 3, 8, 12)}
    return exported(Seeing(), inputs, ["actions"])


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return filmed(write_dataset(tmp_path_factory.mktemp("data"), episodes=5, frames=12))


def run_on(dataset, out, export=None, simulation=(), **changes):
    table = {"dataset": dataset, "robots": 2, "seed": 0} | dict(simulation)
    if export:
        table["policy"] = out.with_name("export.onnx")
        table["policy"].write_bytes(export)
    usual = {"rounds": 6, "privacy": False, "simulation": table}
    return simulate(read_run(None, usual | changes), out)


def played_error(file, dataset):
    policy = PolicyRuntime(file.read_bytes())
    channels = read_demonstrations(dataset, policy.header.contract).episodes[4].channels
    return np.square(policy.play(channels) - channels["action"]).mean()


def adopted(file, folder, **options):
    return PolicyRuntime(releases.policy(adopt(file, folder / "fleet", **options).fleet, 1))


@pytest.mark.parametrize(
    ("export", "trainable"),
    [(lstm_export(Recurrent(3, 3)), {"rank": 2}), (seeing_export(), {"weights": ["head.*"]})],
    ids=["recurrent", "camera"],
)
def test_an_export_trains_and_is_scored_as_it_would_run(dataset, tmp_path, export, trainable):
    result = run_on(dataset, tmp_path / "out", export, trainable=trainable)
    assert max(result.error.federated, result.error.centralised) < result.error.start
    assert result.error.federated == pytest.approx(played_error(result.policy, dataset), rel=1e-4)
    again = simulate(read_run(tmp_path / "out/run.toml"), tmp_path / "again")
    assert again.policy.read_bytes() == result.policy.read_bytes()


def test_a_new_policy_with_a_camera_and_chunks_is_released_and_goes_on(dataset, tmp_path):
    task = {"name": "cloning", "inputs": ["observation.state", CAMERA], "chunk": 3}
    result = run_on(dataset, tmp_path / "out", None, {"image_size": [8, 10]}, task=task)
    assert result.error.federated == pytest.approx(played_error(result.policy, dataset), rel=1e-4)
    release = adopted(result.policy, tmp_path, dataset=dataset)
    assert (release.chunk, release.cameras[0].width, release.header.format) == (3, 10, 2)
    import_log(dataset, package := tmp_path / "package")
    more = run_on(package, tmp_path / "more", result.policy.read_bytes(), {"centralised": False})
    assert more.error.start == pytest.approx(result.error.federated, rel=0.2)
    assert more.error.centralised is None


def test_an_export_with_a_camera_is_adopted_on_its_dataset(dataset, tmp_path):
    (file := tmp_path / "export.onnx").write_bytes(seeing_export())
    [camera] = adopted(file, tmp_path, dataset=dataset).cameras
    assert (camera.name, camera.height, camera.width) == (CAMERA, 8, 12)


def test_a_discrete_policy_is_released_with_its_choices_and_goes_on(tmp_path):
    rows = [f"{row % 7},{'left' if row % 7 < 3 else 'right'}" for row in range(250)]
    (table := tmp_path / "log.csv").write_text("\n".join(["x,action", *rows]))
    result = run_on(table, tmp_path / "out", None, {"classes": ["right", "left"]}, rounds=20)
    release = adopted(result.policy, tmp_path)
    assert release.actor(2).act(np.array([[0.0], [6.0]])).tolist() == [[1], [0]]
    more = run_on(table, tmp_path / "more", result.policy.read_bytes(), rounds=1)
    assert more.error.start == result.error.federated < result.error.mean_action


def test_the_policy_is_there_if_the_baseline_is_interrupted(dataset, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("covey.lab.simulate.recorded.train_centralised", interrupt)
    with pytest.raises(KeyboardInterrupt):
        run_on(dataset, tmp_path / "out", rounds=1)
    assert PolicyRuntime((tmp_path / "out/policy.onnx").read_bytes()).chunk == 1


def test_what_cannot_work_is_refused_before_training(dataset, tmp_path):
    with pytest.raises(InputError, match=r"trainable chooses weights of simulation\.policy"):
        run_on(dataset, tmp_path / "out", trainable={"rank": 2})
    with pytest.raises(InputError, match="the dataset has no camera"):
        run_on(write_dataset(tmp_path / "blind"), tmp_path / "out", seeing_export())
    with pytest.raises(InputError, match=r"export\.onnx"):
        run_on(dataset, tmp_path / "out", lstm_export(Recurrent(4, 3)))


@pytest.mark.full_size
def test_a_recurrent_export_trains_on_a_simulated_robot(quadruped, tmp_path):
    sizes = quadruped.contract.observation_size, len(quadruped.contract.actuators)
    (file := tmp_path / "export.onnx").write_bytes(lstm_export(Recurrent(*sizes)))
    changes = {
        "rounds": 2,
        "episodes": 1,
        "privacy": False,
        "trainable": {"weights": ["actor.2.*"]},
        "simulation": {"policy": file, "robots": 2, "test_episodes": 1, "seed": 0},
    }
    result = simulate(read_run(None, changes), tmp_path / "out")
    before, after = (onnx.load(path).graph.initializer for path in (file, result.policy))
    changed = [old.name for old, new in zip(before, after, strict=True) if old != new]
    assert (changed, result.steps) == (["actor.2.weight", "actor.2.bias"], 2)
    assert result.success is not None

import tomllib

import av
import numpy as np
import pytest
import tomli_w
import torch
from PIL import Image

from covey.core.errors import InputError
from covey.core.onnx_import import for_contract, import_policy
from covey.core.runtime import PolicyRuntime
from covey.simulation.deployments.new_robot import new_robot
from covey.simulation.described.description import FILE
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.loading import load_robot
from covey.simulation.play import play
from tests import graphs
from tests.simulation import walker

UNITREE = {"g1_lstm": "g1.yaml", "g1_mlp": "deploy.yaml"}


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    """A policy that does nothing, and a robot that stays up under it."""
    folder = tmp_path_factory.mktemp("walker")
    (folder / "walker.xml").write_text(walker.MODEL)
    configuration = walker.write_yaml(folder / "deploy.yaml", walker.RL_LAB)
    new_robot(folder / "robot", folder / "walker.xml", configuration)
    return walker.write_idle_policy(folder / "idle.onnx", 28), load_robot(folder / "robot")


def test_standing_still_is_no_success_and_no_fall(standing):
    result = play(*standing, episodes=3)
    assert (result.success, result.falls, result.site) == (0, 0, "home")
    assert result.distance_m < 0.05


def test_an_export_from_mjlab_plays_on_the_robot_that_it_describes(standing, tmp_path):
    policy = walker.write_idle_policy(tmp_path / "policy.onnx", 212, walker.MJLAB)
    new_robot(tmp_path / "robot", standing[1].folder / "walker.xml", policy)
    assert play(policy, load_robot(tmp_path / "robot"), episodes=1).falls == 0


def test_a_video_shows_the_robot_for_the_whole_episode(standing, tmp_path):
    play(*standing, episodes=1, site="loaded", video_file=tmp_path / "a.mp4")
    with av.open(tmp_path / "a.mp4") as container:
        frames = list(container.decode(video=0))
    red, _, blue = frames[80].to_ndarray(format="rgb24").astype(int).transpose(2, 0, 1)
    rows, columns = np.nonzero(blue - red > 60)
    assert frames[-1].time == pytest.approx(7, abs=0.1) and len(rows) > 2000
    assert (rows.mean(), columns.mean()) == pytest.approx((200, 320), abs=40)


@pytest.mark.full_size
def test_a_walking_robot_covers_ground_and_may_be_a_gif(quadruped, tmp_path):
    result = play(
        quadruped.policies / "base.onnx", quadruped, episodes=2, video_file=tmp_path / "a.gif"
    )
    with Image.open(tmp_path / "a.gif") as picture:
        assert picture.n_frames > 50
    assert result.success == 1 and result.distance_m > 0.5


def test_bad_options_are_refused_before_anything_runs(standing, tmp_path):
    with pytest.raises(InputError, match="no site moon; name one of home, slippery"):
        play(*standing, episodes=1, site="moon")
    with pytest.raises(InputError, match=r"must end in \.mp4 or \.gif"):
        play(*standing, episodes=1, video_file=tmp_path / "a.avi")
    with pytest.raises(InputError, match=r"wide.onnx on \w+: .*30"):
        play(walker.write_idle_policy(tmp_path / "wide.onnx", 30), standing[1], episodes=1)


class WithoutState(graphs.Recurrent):
    def forward(self, obs):
        return self.actor(self.rnn(obs.reshape(-1, 1, self.rnn.input_size))[0][-1])


def test_an_lstm_that_was_exported_without_its_state_is_pointed_out(standing, tmp_path):
    sample = {"obs": torch.zeros(1, 28)}
    files = {
        "forgetful": graphs.exported(WithoutState(28, 4), sample, ["actions"]),
        "over_frames": graphs.exported(WithoutState(14, 4), sample, ["actions"]),
        "with_state": graphs.lstm_export(graphs.Recurrent(28, 4)),
    }
    for name, data in files.items():
        (file := tmp_path / f"{name}.onnx").write_bytes(data)
        warnings = play(file, standing[1], episodes=1).warnings
        assert ("its LSTM forgets" in "".join(warnings)) == (name == "forgetful")
        assert import_policy(file, tmp_path / name).warnings == warnings


def unitree(data, name, folder):
    source = data / "unitree" / name
    new_robot(folder, next(source.glob("*.xml")), source / UNITREE[name])
    return source / "policy.onnx", load_robot(folder)


def successes(robot, script):
    return run_episodes(robot, script, [{}] * 4, np.random.default_rng(0)).succeeded.sum()


@pytest.mark.real_data
@pytest.mark.parametrize("name", UNITREE)
def test_unitrees_policies_walk_as_exported_and_only_so(data, tmp_path, name):
    policy, robot = unitree(data, name, tmp_path)
    text = (tmp_path / FILE).read_text()
    result = play(policy, robot, episodes=10)
    assert result.success >= 0.9 and not result.falls and result.distance_m > 1.5
    assert len(text.splitlines()) < 70
    assert not successes(robot, lambda seen: np.zeros((4, len(robot.contract.actuators))))

    fields = tomllib.loads(text)
    actuators = fields["contract"]["actuators"]
    actuators[0], actuators[3] = actuators[3], actuators[0]
    (tmp_path / FILE).write_text(tomli_w.dumps(fields))
    assert play(policy, load_robot(tmp_path), episodes=4).success == 0


@pytest.mark.real_data
def test_unitrees_lstm_needs_its_memory(data, tmp_path):
    policy, robot = unitree(data, "g1_lstm", tmp_path)
    actor = PolicyRuntime(for_contract(robot.contract, policy.read_bytes(), policy)).actor(4)

    def forgetful(observation):
        actor.reset()
        return actor.act(observation)

    assert not successes(robot, forgetful)

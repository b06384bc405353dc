"""A recurrent policy, as it was exported, through the whole loop between real processes."""

import json
from datetime import UTC, datetime

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from covey.client.control import Controller
from covey.core.inference.session import open_session
from covey.core.onnx_import import for_contract
from covey.core.policy.contract import Actuator, Term
from tests.commands import covey_here
from tests.graphs import Recurrent, lstm_export
from tests.live import Live, eventually
from tests.support import CONTRACT, demonstration, sent

SCALE = 0.5
ROBOT = CONTRACT.model_copy(
    update={
        "observation": (Term(name="state", offset=(0, 0, 0), scale=SCALE),),
        "actuators": tuple(Actuator(name=x, stiffness=40, damping=1) for x in ("left", "right")),
    }
)
FLOOR = {"smallest_cohort": 3, "colluders": 0, "epsilon": 1000}
RUN = """
task = { name = "cloning" }
rounds = 3
episodes = 12
held_out = 12
privacy = { epsilon = 100, colluders = 0 }
cohorts = { size = 3 }
strategy = { name = "fedsgd", learning_rate = 0.3 }
"""


def weights_of(file):
    tensors = onnx.load_model_from_string(file).graph.initializer
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in tensors}


def by_hand(file, observations):
    """As the controller that the export was made for runs it."""
    session, actions = open_session(file), []
    state = dict.fromkeys(("h_in", "c_in"), np.zeros((1, 1, 8), np.float32))
    for observation in observations:
        feed = {"obs": SCALE * observation[None]} | state
        action, state["h_in"], state["c_in"] = session.run(["actions", "h_out", "c_out"], feed)
        actions.append(action[0])
    return np.array(actions)


@pytest.mark.full_size
def test_it_is_trained_in_private_validated_signed_and_run_on_a_canary(tmp_path):
    export = lstm_export(Recurrent(3, 2))
    with Live(tmp_path, policy=for_contract(ROBOT, export, "the export")) as live:

        def covey(*arguments):
            done = covey_here(*arguments, "--fleet", live.fleet.path, "--json")
            assert done.returncode == 0, done.stdout + done.stderr
            return json.loads(done.stdout)

        live.serve()
        for index in range(3):
            robot, now = live.add_robot(floor=FLOOR), datetime.now(UTC)
            robot.episodes.record(*(demonstration([index, n], started=now) for n in range(24)))
            live.run_robot(robot)
        eventually(lambda: all(robot.slots.active for robot in live.robots))

        (tmp_path / "run.toml").write_text(RUN)
        covey("train", "start", tmp_path / "run.toml")
        run = live.finished(1)
        assert (live.rounds(1), run.privacy.mode) == (3, "distributed"), run.summary()
        assert all("Masked" in {line["kind"] for line in sent(robot)} for robot in live.robots)

        assert covey("validate", 1)["passed"]
        release = covey("release", "create", 1)
        assert (release["version"], release["overridden"]) == (2, False)
        covey("rollout", "start", 2, "--anyway")
        canary = eventually(lambda: [x for x in live.robots if x.slots.active.version == 2])[0]

        covey("policy", "export", 2, "--out", tmp_path / "trained.onnx")
        trained = (tmp_path / "trained.onnx").read_bytes()
        before, after = weights_of(export), weights_of(trained)
        assert list(after) == list(before)
        assert not any(np.array_equal(before[name], after[name]) for name in before)

        controller = Controller(canary.directory.path)
        observations = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
        expected = by_hand(trained, observations)
        assert not np.allclose(expected, by_hand(export, observations), atol=1e-3)
        assert not np.allclose(expected[1], by_hand(trained, observations[1:])[0], atol=1e-4)
        for _ in range(2):
            manifest = controller.begin_episode()
            assert (manifest.version, manifest.contract.actuators[0].stiffness) == (2, 40)
            actions = [controller(observation) for observation in observations]
            np.testing.assert_allclose(actions, expected, atol=1e-6)
            controller.end_episode("succeeded")
        live.fleet.verify_ledger()

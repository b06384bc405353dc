import shutil
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import tomli_w

from covey.core.data.columns import UNKNOWN_HARDWARE
from covey.core.episode import OBSERVATION, pack
from covey.core.errors import InputError, RefusedError
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.contract import Actuator, PolicyContract, Term
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.runtime import PolicyRuntime
from covey.core.values import Value
from covey.server import adoption, dossiers, releases
from covey.server.fleet import Fleet
from covey.server.runs import public_data

TURNTABLE = """<robot name="turntable"><link name="stand"/>
<link name="plate"><inertial><mass value="1"/>
 <inertia ixx=".1" iyy=".1" izz=".2" ixy="0" ixz="0" iyz="0"/></inertial></link>
<joint name="turn" type="continuous"><parent link="stand"/><child link="plate"/><axis xyz="0 0 1"/>
</joint></robot>"""
DESCRIPTION = """
model = "turntable.urdf"
base = "fixed"
timestep_s = 0.02
motors = [{ stiffness = 20, damping = 3 }]
conditions.damping.range = [0, 20]
commands = { goal = [[0.8, 1.0]] }
success = [{ channel = "joint_position_rad", near = { channel = "goal" }, at_most = 0.05 }]
[contract]
hardware = "turntable"
control_hz = 10
episode_steps = 8
actuators = [{ name = "turn" }]
observation = [{ name = "goal", size = 1, offset = 0.9, scale = 10 }]
"""


def imported(path, gain=0.1, inputs=1, **changes):
    """It expects the goal as its controller scales it."""
    contract = PolicyContract(
        hardware=UNKNOWN_HARDWARE,
        control_hz=50,
        observation=(Term(name="observation", offset=(0,) * inputs),),
        actuators=(Actuator(name="0"),),
    )
    network = MlpSpec(input_offset=(1,) * inputs, input_scale=(2,) * inputs, hidden=(), outputs=1)
    weights = np.array([*[gain / 2] * inputs, 10 * gain], np.float32)
    path.write_bytes(to_onnx(Policy(contract.model_copy(update=changes), network, weights)))
    return path


class FirstHeader(Value):
    format: int = 1


@pytest.fixture
def robot(tmp_path):
    (folder := tmp_path / "turntable").mkdir()
    (folder / "turntable.urdf").write_text(TURNTABLE)
    (folder / "description.toml").write_text(DESCRIPTION)
    return folder


def test_an_adopted_policy_is_release_one_and_guards_where_it_works(robot, tmp_path):
    file = imported(tmp_path / "policy.onnx")
    adopted = adoption.adopt(file, tmp_path / "new", simulated_as=str(robot), episodes=8)
    assert min(adopted.baseline.values()) == 1 and adopted.public_observations == 24 * 8

    shutil.rmtree(robot)
    fleet = Fleet(shutil.move(tmp_path / "new", tmp_path / "moved"))
    first = releases.policy(fleet, 1)
    assert PolicyRuntime(first)(np.array([[0.8], [1.0]]))[:, 0] == pytest.approx([0.8, 1.0])
    assert fleet.settings.hardware == ("turntable",)
    seen = np.concatenate(public_data.observations(fleet, b"the file is used, not a policy"))
    assert 0.8 <= seen.min() < seen.max() <= 1

    baseline = tomllib.loads((fleet.path / "scenarios" / "baseline.toml").read_text())
    ranges = {scenario["name"]: scenario["ranges"] for scenario in baseline["scenario"]}
    assert 0 < ranges["baseline: damping"]["damping"][1] < 5  # past it, the plate is late
    policy = from_onnx(first)
    short = to_onnx(replace(policy, weights=0.9 * policy.weights))
    verdict = dossiers.validate(fleet, short).validation
    lost = {comparison.name: comparison.lost for comparison in verdict.comparisons}
    assert lost["baseline: damping"] == 32 and "No worse at home" in verdict.failed

    assert [len(episode) for episode in public_data.observations(fleet, first)] == [8] * 24
    (fleet.path / public_data.FILE).write_bytes(pack(FirstHeader(), {OBSERVATION: seen}))
    np.testing.assert_array_equal(public_data.observations(fleet, first), [seen])
    (fleet.path / public_data.FILE).write_bytes(public_data.to_bytes([np.zeros((5, 3))]))
    with pytest.raises(InputError, match="does not hold this fleet's observations"):
        public_data.observations(fleet, first)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"gain": -0.1}, RefusedError, "succeeds in 0% of 4 nominal episodes"),
        ({"inputs": 2}, InputError, "takes 2 values and gives 1, and the contract has 1 and 1"),
        ({"action_limit": 3.0}, InputError, "set the contract's action_limit to 3"),
        ({"hardware": "crane"}, InputError, "its contract is not that of turntable"),
    ],
)
def test_a_policy_that_does_not_fit_makes_no_fleet(robot, tmp_path, changes, error, message):
    file = imported(tmp_path / "policy.onnx", **changes)
    with pytest.raises(error, match=message):
        adoption.adopt(file, tmp_path / "fleet", simulated_as=str(robot), episodes=4)
    assert not (tmp_path / "fleet").exists()


def test_a_robot_with_no_simulator_needs_only_a_contract(tmp_path):
    contract = tmp_path / "contract.toml"
    contract.write_text(tomli_w.dumps(tomllib.loads(DESCRIPTION)["contract"]))
    adopted = adoption.adopt(imported(tmp_path / "policy.onnx"), tmp_path / "f", contract=contract)
    assert adopted.fleet.contract.control_hz == 10 and adopted.fleet.settings.simulated_as is None
    assert not adopted.baseline and public_data.observations(adopted.fleet, b"") == []


def test_a_few_episodes_still_leave_gates_that_can_pass(robot, tmp_path):
    file = imported(tmp_path / "policy.onnx")
    adopted = adoption.adopt(file, tmp_path / "fleet", simulated_as=str(robot), episodes=2)
    assert "validations will run 32 in each scenario" in adopted.warnings[-1]
    assert "baseline: damping" in adopted.baseline  # it fails at both of the first scan's steps
    unchanged = dossiers.validate(adopted.fleet, file.read_bytes(), must_improve=False).validation
    assert unchanged.failed == []


def test_a_condition_that_the_baseline_leaves_out_is_named(robot, tmp_path):
    (robot / "description.toml").write_text(DESCRIPTION.replace("[0, 20]", "[0, 20000]"))
    file = imported(tmp_path / "policy.onnx")
    adopted = adoption.adopt(file, tmp_path / "fleet", simulated_as=str(robot), episodes=4)
    assert "baseline: damping" not in adopted.baseline
    assert "smallest change of damping" in adopted.warnings[0]

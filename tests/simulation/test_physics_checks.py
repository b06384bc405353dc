import numpy as np
import pytest

from covey.core.model.onnx_file import to_onnx
from covey.core.policy.spec import MlpSpec, Policy
from covey.simulation.checkup import check_robot
from covey.simulation.described.description import FILE
from covey.simulation.loading import load_robot

SERVO = '<position joint="hip" kp="20" kv=".5"/>'
MODEL = """<mujoco><compiler angle="radian"/><option timestep=".005"/><worldbody>
<body name="foot">{base}<geom type="box" size="{foot} {foot} .02" mass="1"/>
 <body name="leg" pos="0 0 {gap}"><joint name="hip" axis="0 1 0" armature=".01"/>
  <geom type="box" size=".02 .02 .15" pos=".03 0 .15" mass="2"/></body></body></worldbody>
<actuator>{motor}</actuator></mujoco>"""
DESCRIPTION = """
model = "robot.xml"
start = {{ spread = 0.01 {start} }}
success = [{{ channel = "joint_position_rad", at_least = 0.2 }}]
[contract]
hardware = "leg"
control_hz = 50
episode_steps = 30
fall_limits = [{limits}]
actuators = [{{ name = "hip" {actuator} }}]
observation = [{{ name = "joint_position_rad", size = 1 {term} }}]
"""
FLOATS, UPRIGHT = {"base": "<freejoint/>"}, '{ channel = "upright", floor = 0.5 }'
NARROW = FLOATS | {"foot": 0.01}


def robot_folder(folder, **changes):
    parts = dict.fromkeys(["base", "start", "limits", "actuator", "term"], "")
    parts |= {"foot": 0.2, "gap": 0.05, "motor": SERVO} | changes
    (folder / "robot.xml").write_text(MODEL.format(**parts))
    (folder / FILE).write_text(DESCRIPTION.format(**parts))
    return str(folder)


@pytest.mark.parametrize(
    ("changes", "name", "verdict", "message"),
    [
        (
            {"motor": '<position joint="hip" kp="20" kv="60" forcerange="-9 9"/>'},
            *("motors", "failed", "chatter from one physics step to the next: hip"),
        ),
        (
            {
                "motor": '<motor joint="hip" ctrlrange="-9 9"/>',
                "actuator": ", stiffness = 20, damping = 60",
            },
            *("motors", "ok", "none chatters"),
        ),
        (
            {"motor": '<position joint="hip" kp="90" forcerange="-.1 9"/>'},
            *("motors", "failed", "stay at their torque limits: hip"),
        ),
        ({"gap": 0.018}, "contacts", "failed", '<exclude body1="foot" body2="leg"/>'),
        (FLOATS | {"start": ", height_m = 0.005"}, "contacts", "failed", "floor and foot overlap"),
        (FLOATS, "rest", "ok", "stays up"),
        (NARROW, "rest", "failed", "it has no fall_limits"),
        (NARROW | {"limits": UPRIGHT.replace("0.5", "-2")}, "rest", "failed", "miss that"),
        (NARROW | {"limits": UPRIGHT}, "rest", "ok", "its policy must balance it"),
        ({"term": ", clip = [2, 3]"}, "observation", "failed", "never lies within its clip"),
        ({"actuator": ", offset = 2.5, clip = 1"}, "targets", "failed", "outside its clip"),
    ],
)
def test_the_check_finds_what_would_make_results_wrong(tmp_path, changes, name, verdict, message):
    results = {result.name: result for result in check_robot(robot_folder(tmp_path, **changes))}
    assert (results[name].verdict, message in results[name].detail) == (verdict, True), results[
        name
    ]


@pytest.mark.parametrize(
    ("action", "motor", "verdict", "message"),
    [
        (0.5, SERVO, "ok", "succeeds in 8 of 8"),
        (-0.5, SERVO, "failed", "too few to adopt it"),
        (-50, SERVO.replace("/>", ' forcerange="-1 1"/>'), "failed", "torque limits: hip"),
    ],
)
def test_the_check_tries_a_policy_of_the_users(tmp_path, action, motor, verdict, message):
    folder = robot_folder(tmp_path, motor=motor)
    contract = load_robot(folder).contract
    network = MlpSpec.for_contract(contract, (2,))
    weights = np.zeros(network.parameters, np.float32)
    weights[-1] = action
    (tmp_path / "own.onnx").write_bytes(to_onnx(Policy(contract, network, weights)))
    result = check_robot(folder, tmp_path / "own.onnx")[-1]
    assert (result.verdict, message in result.detail) == (verdict, True), result

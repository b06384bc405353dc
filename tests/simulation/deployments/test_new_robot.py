import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from covey.core.errors import InputError
from covey.core.onnx_import import for_contract
from covey.core.system.files import scratch_writes
from covey.simulation.deployments.new_robot import new_robot
from covey.simulation.described.description import FILE
from covey.simulation.loading import load_robot
from tests.simulation import walker
from tests.simulation.walker import MJLAB, RL_GYM, RL_LAB, changed

GO1 = Path(__file__).parents[3] / "examples" / "go1" / "go1.urdf"
TETRAHEDRON = "v 0 0 0\nv .1 0 0\nv 0 .1 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
# The name, offset, stiffness and damping that each configuration gives each joint.
MOTORS = {("a", -0.1, 10, 0.1), ("b", -0.2, 20, 0.2), ("c", 0.1, 30, 0.3), ("d", 0.2, 40, 0.4)}


@pytest.fixture
def make(tmp_path):
    (default_model := tmp_path / "walker.xml").write_text(walker.MODEL)

    def make(fields, model=default_model, inputs=212, **options):
        if isinstance(fields, str):
            (configuration := tmp_path / "deploy.yaml").write_text(fields)
        elif "joint_names" in fields:
            configuration = walker.write_idle_policy(tmp_path / "policy.onnx", inputs, fields)
        else:
            configuration = walker.write_yaml(tmp_path / "deploy.yaml", fields)
        with scratch_writes():
            result = new_robot(tmp_path / "robot", model, configuration, **options)
        return load_robot(tmp_path / "robot"), " ".join(result.assumed)

    return make


def names(entries):
    return [entry.name for entry in entries]


@pytest.mark.parametrize(("fields", "order"), [(RL_GYM, "abcd"), (RL_LAB, "dbca"), (MJLAB, "abcd")])
def test_each_joint_gets_its_own_pose_and_gains_in_the_policys_order(make, fields, order):
    robot, _ = make(fields)
    actuators = robot.contract.actuators
    assert names(actuators) == list(order) and robot.contract.control_hz == 50
    assert {
        (motor.name, motor.offset, motor.stiffness, motor.damping) for motor in actuators
    } == MOTORS


def test_what_was_assumed_is_in_the_file_too(make):
    robot, assumed = make(RL_GYM)
    lines = (robot.folder / FILE).read_text().splitlines()
    comments = " ".join(line.lstrip("# -") for line in lines[1:] if line.startswith("#"))
    assert comments == assumed and "armature" in assumed and "0.8 s" in assumed


@pytest.mark.parametrize(
    ("size", "first", "last"),
    [
        (21, "base_ang_vel", "last_action"),
        (23, "base_ang_vel", "gait_phase"),
        (24, "base_lin_vel", "last_action"),
    ],
)
def test_the_number_of_observations_tells_unitree_rl_gyms_layout(make, size, first, last):
    contract = make(RL_GYM | {"num_obs": size})[0].contract
    terms = names(contract.observation)
    assert (terms[0], terms[-1], contract.observation_size) == (first, last, size)
    assert contract.observation_scale[contract.columns("velocity_commands")].tolist() == [
        2,
        2,
        0.25,
    ]


def test_joints_that_the_real_controller_holds_stay_where_it_holds_them(make):
    legs = {"kps": [9, 9], "kds": [1, 1], "default_angles": [0, 0], "num_actions": 2, "num_obs": 17}
    arms = {"joint2motor_idx": [2, 3], "kps": [50, 50], "kds": [1, 1], "target": [0.3, 0.4]}
    real = {"control_dt": 0.01, "leg_joint2motor_idx": [1, 0], "max_cmd": [0.8, 0.5, 1.5]}
    robot, _ = make(RL_GYM | legs | real | {f"arm_waist_{key}": arms[key] for key in arms})
    assert names(robot.contract.actuators) == ["a", "b"] and robot.contract.control_hz == 100
    assert robot.description.commands["velocity_command"].ranges[2] == (-1.5, 1.5)
    world = robot.world(1, np.random.default_rng(0))
    world.place(np.arange(1), {})
    for _ in range(50):
        world.step(np.zeros((1, 2)), np.ones(1, bool))
    assert world.channels()["passive_joint_position_rad"][0] == pytest.approx([0.4, 0.3], abs=0.03)


def test_a_unitree_quadruped_is_numbered_as_its_sdk_does_whatever_its_models_order(make, tmp_path):
    swapped = re.sub(
        r"\b([FR])([LR])_", lambda leg: leg[1] + {"L": "R_", "R": "L_"}[leg[2]], GO1.read_text()
    )
    (model := tmp_path / "swapped.urdf").write_text(swapped)
    legs = {"kps": 30, "kds": 1, "default_angles": [0, 0.9, -1.8] * 4, "num_actions": 12}
    order = {"leg_joint2motor_idx": [3, 4, 5, 0, 1, 2, 9, 10, 11, 6, 7, 8], "num_obs": 45}
    robot, assumed = make(RL_GYM | legs | order, model)
    assert [name[:2] for name in names(robot.contract.actuators)[::3]] == ["FL", "FR", "RL", "RR"]
    assert "SDK" in assumed


def test_the_user_may_say_in_which_order_the_motors_are_numbered(make):
    robot, assumed = make(RL_LAB, joints=list("abcd"))
    assert names(robot.contract.actuators) == list("cadb") and "--joints" in assumed


def test_motor_numbers_may_have_gaps(make):
    gains = {"stiffness": [20, 10, 0, 40, 0, 30], "damping": [0.2, 0.1, 0, 0.4, 0, 0.3]}
    actuators = make(RL_LAB | gains | {"joint_ids_map": [3, 0, 5, 1]})[0].contract.actuators
    assert {
        (motor.name, motor.offset, motor.stiffness, motor.damping) for motor in actuators
    } == MOTORS


def test_gym_history_has_the_same_values_frame_by_frame(make, tmp_path):
    seen = []
    for interleaved in False, True:
        robot, _ = make(changed(RL_LAB, {"observations.use_gym_history": interleaved}))
        world = robot.world(1, np.random.default_rng(0))
        world.place(np.arange(1), {})
        for step in range(3):
            world.step(np.full((1, 4), 0.1 * step), np.ones(1, bool))
        seen.append(world.observe()[0] * robot.contract.observation_scale)
        shutil.rmtree(tmp_path / "robot")
    by_term = [term.reshape(2, -1) for term in np.split(seen[0], [6, 12, 20])]
    assert seen[1].tolist() == np.hstack(by_term).ravel().tolist()


def test_unitree_rl_labs_other_terms_clips_and_actions(make):
    legs = {"joint_ids": [0, 1], "scale": 0.5, "offset": [0, 0], "clip": [[-1, 1], [-0.5, 2]]}
    wheels = {"joint_ids": [2, 3], "scale": [5, 5], "offset": [0, 0]}
    observations = {
        "scale_first": True,
        "base_ang_vel": {"params": {}, "scale": [0.25] * 3, "clip": [-1, 2]},
        "joint_pos_rel": {"params": {"asset_cfg": {"joint_ids": [1, 0]}}},
        "gait_phase": {"params": {"period": 0.5}},
        "height_scan": {"params": {}, "clip": [-1, 1], "scale": [1.0] * 187},
    }
    actions = {"JointPositionAction": legs, "JointVelocityAction": wheels}
    changes = {"actions": actions, "observations": observations, "stiffness": [20, 0, 40, 0]}
    robot, _ = make(RL_LAB | changes)
    actuators, (gyro, joints, _, scan) = robot.contract.actuators, robot.contract.observation
    assert [motor.control for motor in actuators] == ["position"] * 2 + ["velocity"] * 2
    assert [motor.clip for motor in actuators] == [(-1, 1), (-0.5, 2), None, None]
    assert gyro.clip == (-4, 8) and robot.description.clocks["gait_phase"].hz == 2
    assert (joints.offset, joints.source.columns) == ((-0.2, 0.2), (1, 0))
    assert set(scan.offset) == {0.5} and robot.description.start.joints["d"] == 0.2


@pytest.mark.parametrize("fields", [RL_GYM | {"policy_path": "motion.pt"}, RL_LAB])
def test_a_key_that_someone_added_is_not_ignored_in_silence(make, fields):
    assert "does not read them: clip_actions." in make(fields | {"clip_actions": 1})[1]


def test_a_deploy_yaml_that_was_edited_by_hand(make):
    changes = {
        "commands": {"twist": RL_LAB["commands"]["base_velocity"]},
        "observations.velocity_commands.params": {"command_name": "twist"},
        "observations.height_scan": None,
        "actions.JointPositionAction.clip": [-1, 2],
        "actions.JointPositionAction.offset": ...,
    }
    robot, assumed = make(changed(RL_LAB, changes))
    assert robot.description.commands["velocity_command"].ranges[0] == (0.5, 1)
    assert {motor.clip for motor in robot.contract.actuators} == {(-1, 2)}
    assert robot.contract.observation_size == 28 and "Targets count from 0" in assumed


def test_mjlabs_lists_within_lists_and_its_missing_period(make, tmp_path):
    robot, assumed = make(MJLAB)
    _, sensor, joints, _, _, scan = robot.contract.observation
    assert (sensor.scale, sensor.clip, joints.history) == ((1, 2, 3), (-5, 9), 3)
    assert (scan.scale, set(scan.offset)) == (0.2, {0}) and "50 Hz" in assumed
    assert for_contract(robot.contract, (tmp_path / "policy.onnx").read_bytes(), "its own export")
    shutil.rmtree(tmp_path / "robot")
    robot, assumed = make(MJLAB, control_hz=25)
    assert robot.contract.control_hz == 25 and "Hz" not in assumed


def test_a_model_is_copied_with_what_it_includes_and_nothing_else(make, tmp_path):
    files = {
        "scenes/flat.xml": '<mujoco><include file="parts/robot.xml"/></mujoco>',
        "scenes/parts/robot.xml": walker.MODEL.replace(
            '<compiler angle="radian"/>',
            '<compiler angle="radian" meshdir="../meshes"/><asset><mesh file="cap.obj"/></asset>',
        ).replace("<site", '<geom type="mesh" mesh="cap"/><site'),
        "meshes/cap.obj": TETRAHEDRON,
    }
    for name, text in (files | {"meshes/unused.obj": ""}).items():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "source" / name).write_text(text)
    robot, _ = make(RL_GYM, tmp_path / "source/scenes/flat.xml")
    shutil.rmtree(tmp_path / "source")
    copied = {str(path.relative_to(robot.folder)) for path in robot.folder.rglob("*.*")}
    assert copied == {*files, FILE} and load_robot(robot.folder).model({}).nmesh == 1


def test_a_urdfs_meshes_are_found_in_its_package(make, tmp_path):
    mesh = '<collision><geometry><mesh filename="package://go1/meshes/cap.obj"/></geometry></collision>'
    urdf = GO1.read_text().replace("<collision>", mesh + "<collision>", 1)
    for name, text in {"urdf/go1.urdf": urdf, "meshes/cap.obj": TETRAHEDRON}.items():
        (tmp_path / "go1" / name).parent.mkdir(parents=True)
        (tmp_path / "go1" / name).write_text(text)
    legs = {"kps": 30, "kds": 1, "default_angles": [0, 0.9, -1.8] * 4, "num_actions": 12}
    robot, _ = make(RL_GYM | legs | {"num_obs": 48}, tmp_path / "go1/urdf/go1.urdf")
    assert robot.description.model == "urdf/go1.urdf" and robot.model({}).nmesh == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (RL_GYM | {"num_obs": 50}, "num_obs is 50, but 4 joints give 21"),
        (RL_GYM | {"num_obs": 115}, "5 frames, set it to 23"),
        (RL_GYM | {"kps": [1, 2, 3]}, "kps has 3 values for 4 actions"),
        (RL_GYM | {"kds": [1, 2, 3, float("nan")]}, "kds"),
        (RL_GYM | {"default_angles": [0, 0, 0, 2]}, "d would rest at 2.*--joints"),
        (RL_GYM | {"action_scale": 0}, "actuators.a: a scale cannot be zero"),
        (changed(RL_GYM, {"simulation_dt": ...}), "no control period"),
        (RL_LAB | {"joint_ids_map": [0, 1, 4]}, "has motor 4"),
        (RL_LAB | {"joint_ids_map": [0, 1, 1, 2]}, "names a motor twice"),
        (RL_LAB | {"step_dt": 20}, "would run at 0.05 Hz"),
        (RL_LAB | {"stiffness": [1, 2]}, "stiffness has 2 values"),
        (changed(RL_LAB, {"observations.lidar": {"params": {}}}), "term lidar is not among"),
        (changed(RL_LAB, {"observations.last_action.scale": [1]}), "last_action: scale has 1"),
        (changed(RL_LAB, {"observations.gait_phase": {"params": {}}}), "has no period"),
        (changed(RL_LAB, {"observations.height_scan": {"scale": [1] * 9}}), "usual grid has 187"),
        (changed(RL_LAB, {"actions.Gripper": {}}), "action term Gripper"),
        (MJLAB | {"joint_names": "a,b,c,e"}, "the model has no e"),
        (MJLAB | {"observation_terms_history_length": "0,0,0,0,0,0"}, "make 204 .* takes 212"),
        (MJLAB | {"joint_damping": "1,2,x,4"}, "joint_damping is not a list of numbers"),
        (MJLAB | {"anchor_body_name": "trunk"}, "tracks a reference motion"),
        ("kps: !!python/object/apply:os.getcwd []", "not plain YAML"),
        ("kps: [1]\nkps: [2]", "line 2: found duplicate key"),
        ("- a list", "neither joint_ids_map nor kps"),
    ],
)
def test_what_it_would_have_to_guess_stops_it_and_leaves_nothing(make, tmp_path, fields, message):
    with pytest.raises(InputError, match=message) as error:
        make(fields)
    assert str(error.value).startswith(str(tmp_path)) and not (tmp_path / "robot").exists()


def test_a_folder_in_use_is_left_alone(make):
    make(RL_GYM)
    with pytest.raises(InputError, match="already in use"):
        make(RL_LAB)

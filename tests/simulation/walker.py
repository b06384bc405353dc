"""A small robot that stands on four legs, and configurations for it in each project's format."""

import copy

import onnx
import yaml
from onnx import TensorProto, helper

_LEG = """<body name="{0}" pos="{1} {2} 0"><joint name="{0}" axis="0 1 0" range="-1 1"/>
<geom type="capsule" size=".02" fromto="0 0 0 0 0 -.2"/></body>"""
_LEGS = ("a", 0.2, 0.1), ("b", 0.2, -0.1), ("c", -0.2, 0.1), ("d", -0.2, -0.1)
# Its motors are in another order than its joints.
MODEL = f"""<mujoco model="walker"><compiler angle="radian"/><option timestep=".005"/><worldbody>
<body name="trunk" pos="0 0 .3"><freejoint/><geom type="box" size=".15 .05 .02"/><site name="imu"/>
{"".join(_LEG.format(*leg) for leg in _LEGS)}</body></worldbody>
<actuator>{"".join(f'<motor joint="{name}" ctrlrange="-9 9"/>' for name in "badc")}</actuator>
<sensor><accelerometer name="imu_lin_acc" site="imu"/></sensor></mujoco>"""

RL_GYM = {
    "simulation_dt": 0.005,
    "control_decimation": 4,
    "kps": [10, 20, 30, 40],
    "kds": [0.1, 0.2, 0.3, 0.4],
    "default_angles": [-0.1, -0.2, 0.1, 0.2],
    "ang_vel_scale": 0.25,
    "dof_pos_scale": 1.0,
    "dof_vel_scale": 0.05,
    "action_scale": 0.25,
    "cmd_scale": [2.0, 2.0, 0.25],
    "num_actions": 4,
    "num_obs": 23,
}
_RANGES = {"lin_vel_x": [0.5, 1.0], "lin_vel_y": [-0.2, 0.2], "ang_vel_z": [-0.4, 0.4]}
RL_LAB = {
    "joint_ids_map": [2, 0, 3, 1],  # d, b, c, a
    "step_dt": 0.02,
    "stiffness": [20, 10, 40, 30],
    "damping": [0.2, 0.1, 0.4, 0.3],
    "default_joint_pos": [0.2, -0.2, 0.1, -0.1],
    "commands": {"base_velocity": {"ranges": _RANGES | {"heading": (-3.14, 3.14)}}},
    "actions": {
        "JointPositionAction": {
            "clip": None,
            "scale": [0.25] * 4,
            "offset": [0.2, -0.2, 0.1, -0.1],
            "joint_ids": slice(None),
        }
    },
    "observations": {
        name: {"params": {}, "clip": None, "scale": [scale] * size, "history_length": 2}
        for name, size, scale in (
            ("base_ang_vel", 3, 0.2),
            ("velocity_commands", 3, 1.0),
            ("joint_pos_rel", 4, 1.0),
            ("last_action", 4, 1.0),
        )
    },
}
MJLAB = {
    "joint_names": "a,b,c,d",
    "joint_stiffness": "10.000,20.000,30.000,40.000",
    "joint_damping": "0.100,0.200,0.300,0.400",
    "default_joint_pos": "-0.100,-0.200,0.100,0.200",
    "command_names": "twist",
    "observation_names": "base_lin_vel,imu_lin_acc,joint_pos,actions,command,height_scan",
    "observation_terms_scale": "1.000,1.000;2.000;3.000,1.000,1.000,1.000,0.200",
    "observation_terms_clip": "-inf;inf,-5.000;9.000,-inf;inf,-inf;inf,-inf;inf,-inf;inf",
    "observation_terms_history_length": "0.000,0.000,3.000,0.000,0.000,0.000",
    "action_scale": "0.5",
}


def changed(fields, changes):
    """A copy with values at dotted paths. `...` removes a key."""
    fields = copy.deepcopy(fields)
    for path, value in changes.items():
        *parents, last = path.split(".")
        table = fields
        for key in parents:
            table = table[key]
        if value is ...:
            del table[last]
        else:
            table[last] = value
    return fields


def write_yaml(path, fields):
    path.write_text(
        yaml.dump(fields, sort_keys=False)
    )  # with Python's tags, as unitree_rl_lab does
    return path


def write_idle_policy(path, inputs, metadata=None):
    """An export whose four actions are always zero."""
    weights = helper.make_tensor("w", TensorProto.FLOAT, [inputs, 4], [0.0] * inputs * 4)
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["obs", "w"], ["actions"])],
        "idle",
        [helper.make_tensor_value_info("obs", TensorProto.FLOAT, [1, inputs])],
        [helper.make_tensor_value_info("actions", TensorProto.FLOAT, [1, 4])],
        [weights],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path

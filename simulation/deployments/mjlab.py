"""Read the metadata that mjlab attaches to an exported policy.

Each value is a list with commas, and a list inside it has semicolons. It has no control period.
"""

import math
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from covey.core import signals
from covey.core.errors import InputError
from covey.core.system.files import read_limited
from covey.simulation.deployments.deployment import DeploymentConfig, one_each
from covey.simulation.deployments.joints import ModelJoints
from covey.simulation.deployments.terms import TermSettings, add_term

CONTROL_HZ = 50.0  # of mjlab's own velocity tasks
_GAIT_PERIOD_S = 0.6  # of unitree_rl_mjlab's
_MAX_BYTES = 2**30
_NEEDED = (
    *("joint_names", "joint_stiffness", "joint_damping", "default_joint_pos"),
    *("observation_names", "action_scale"),
)
_KINDS = {
    "joint_pos": "joint_pos_rel",
    "actions": "last_action",
    "command": "velocity_commands",
    "phase": "gait_phase",
}
_SENSORS = {"base_lin_vel": "imu_lin_vel", "base_ang_vel": "imu_ang_vel"}


def read(path: Path, model: ModelJoints, control_hz: float | None) -> DeploymentConfig:
    metadata, inputs = _open(path)
    deployment = DeploymentConfig("mjlab", control_hz or CONTROL_HZ)
    if control_hz is None:
        deployment.assumed.append(
            f"The policy runs at {CONTROL_HZ:g} Hz, as in mjlab's own tasks; see --control-hz."
        )
    joints = list(model.given) or _names(metadata["joint_names"])
    if unknown := [joint for joint in joints if joint not in model.names]:
        raise InputError(
            f"joint_names: the model has no {unknown[0]}; use the model that the policy was "
            "trained on, or give the model's names in the same order with --joints"
        )
    keys = {
        "offset": "default_joint_pos",
        "scale": "action_scale",
        "stiffness": "joint_stiffness",
        "damping": "joint_damping",
    }
    columns = {field: _for_joints(metadata, key, len(joints)) for field, key in keys.items()}
    for index, joint in enumerate(joints):
        values = {field: column[index] for field, column in columns.items()}
        deployment.actuators.append({"name": joint} | values)
        deployment.default_pose[joint] = values["offset"]
    deployment.assumed.append("Each action is a position target, counted from the default pose.")
    for term in _terms(metadata, model, deployment):
        add_term(deployment, model, term)
    size = sum(term["size"] * term.get("history", 1) for term in deployment.observation)
    if inputs and size not in inputs:
        raise InputError(
            f"its terms ({metadata['observation_names']}) make {size} values here, and the graph "
            f"takes {inputs[0]}; one differs from mjlab's own, so write description.toml by hand"
        )
    return deployment


def _open(path: Path) -> tuple[dict[str, str], list[int]]:
    """The metadata, and the width of each input that states one."""
    try:
        policy = onnx.load_model_from_string(read_limited(path, _MAX_BYTES))
    except DecodeError:
        raise InputError("not an ONNX file; give the policy that mjlab exported") from None
    metadata = {entry.key: entry.value for entry in policy.metadata_props}
    if missing := [key for key in _NEEDED if key not in metadata]:
        raise InputError(
            f"it lacks mjlab's metadata ({', '.join(missing)}); "
            "give the YAML file that the policy is deployed with"
        )
    if "anchor_body_name" in metadata:
        raise InputError(
            "this policy tracks a reference motion, which a description cannot play; "
            "subclass DescribedRobot to add it"
        )
    shapes = [tensor.type.tensor_type.shape.dim for tensor in policy.graph.input]
    return metadata, [shape[-1].dim_value for shape in shapes if shape and shape[-1].dim_value]


def _terms(
    metadata: dict[str, str], model: ModelJoints, deployment: DeploymentConfig
) -> list[TermSettings]:
    names = _names(metadata["observation_names"])
    defaults = {"scale": "1", "clip": "-inf;inf", "history_length": "0"}
    if absent := [key for key in defaults if f"observation_terms_{key}" not in metadata]:
        deployment.assumed.append(f"No term has a {' or '.join(absent)}: the file gives none.")
    columns = []
    for key, default in defaults.items():
        key = f"observation_terms_{key}"
        entries = metadata.get(key, ",".join([default] * len(names))).split(",")
        entries = one_each(entries, len(names), key, "terms")
        columns.append([_numbers(entry.split(";"), key) for entry in entries])
    terms = []
    for name, scale, clip, history in zip(names, *columns, strict=True):
        if len(clip) != 2 or len(history) != 1 or not history[0].is_integer():
            raise InputError(f"{name} needs two bounds and a whole history_length; export it again")
        kind = _SENSORS[name] if _SENSORS.get(name) in model.sensors else _KINDS.get(name, name)
        _add_channel(metadata, deployment, name, kind)
        terms.append(
            TermSettings(
                name=name,
                kind=kind,
                scale=scale if len(scale) > 1 else scale[0],
                clip=(clip[0], clip[1]),
                history=int(history[0]) or 1,
            )
        )
    return terms


def _add_channel(
    metadata: dict[str, str], deployment: DeploymentConfig, name: str, kind: str
) -> None:
    """Add the command or the clock that a term reads."""
    if kind == "velocity_commands":
        commands = _names(metadata.get("command_names", "twist"))
        if not {"twist", "base_velocity", "velocity"} & set(commands):
            raise InputError(
                f"{name} reads {', '.join(commands)}, which is not mjlab's velocity command, "
                "twist; write description.toml by hand"
            )
        deployment.assume_command()
    elif kind == "gait_phase":
        clock = {"hz": 1 / _GAIT_PERIOD_S, "zero_without": signals.VELOCITY_COMMAND}
        deployment.clocks[name] = clock
        deployment.assumed.append(
            f"{name} is unitree_rl_mjlab's clock: {_GAIT_PERIOD_S} s, and zero with no command."
        )


def _for_joints(metadata: dict[str, str], key: str, count: int) -> list[float]:
    values = _numbers(metadata[key].split(","), key)
    if key == "action_scale" and len(values) == 1:
        return values * count
    return one_each(values, count, key, "joints, each with an actuator")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _numbers(texts: list[str], key: str) -> list[float]:
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        numbers = [math.nan]
    if any(map(math.isnan, numbers)):
        raise InputError(f"{key} is not a list of numbers; export the policy again")
    return numbers

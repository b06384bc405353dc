"""`covey sim new`: a robot's folder from its model and its policy's configuration."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import mujoco
import numpy as np

from covey.core import signals
from covey.core.errors import InputError
from covey.core.system.files import claim_folder, write_atomically
from covey.core.system.temporary import temporary_folder
from covey.simulation.deployments.configuration import read_configuration
from covey.simulation.deployments.deployment import DeploymentConfig, Table
from covey.simulation.deployments.joints import REORDER, ModelJoints
from covey.simulation.deployments.model_files import copy_model
from covey.simulation.deployments.writing import to_toml
from covey.simulation.described import assembly
from covey.simulation.described.description import FILE, Description
from covey.simulation.described.layout import CLEARANCE, UPRIGHT
from covey.simulation.described.robot import DescribedRobot

_EPISODE_S, _COMMAND_S, _SETTLING_S = 6.0, 3.0, 1.0
# Policies learn to stand still under commands of about 0.2 m/s or less, as legged_gym teaches them.
_SPEED_ERROR_M_S, _TURN_ERROR_RAD_S, _ERROR_SHARE = 0.2, 0.15, 0.2
_ARMATURE = 0.01  # kg m^2, which Unitree trains with
_RANGE_MARGIN_RAD = 0.05


@dataclass(frozen=True)
class NewRobot:
    project: str  # whose configuration it was
    actuators: int
    observation: int
    control_hz: float
    assumed: list[str]


def new_robot(
    folder: Path,
    model: Path,
    configuration: Path,
    *,
    control_hz: float | None = None,
    joints: Sequence[str] = (),
) -> NewRobot:
    """Write a robot that walks on command to a new or empty folder, once it is known to load.

    `control_hz` is for a configuration that has none. `joints` are the model's joints in the order
    in which the configuration counts them. Raises `InputError` for what it would have to guess.
    """
    claim_folder(folder, create=False)
    with temporary_folder() as partial:
        try:
            name = copy_model(model, partial)
            compiled = _compile(partial, name)
            deployment = read_configuration(
                configuration, ModelJoints.of(compiled, joints), control_hz
            )
            if not 1 <= deployment.control_hz <= 10_000:
                raise InputError(
                    f"{configuration}: it would run at {deployment.control_hz:g} Hz; "
                    "give a control period from 0.0001 to 1, in seconds"
                )
            _check_pose(compiled, deployment, configuration)
            fields = _fields(name, compiled, deployment)
            _write(partial, fields, [])
            robot = DescribedRobot(partial)
            fields = _with_fall_limits(fields, robot, deployment)
            deployment.assumed += _of_the_model(robot)
            heading = f"Made from {configuration.name}, of {deployment.project}. It assumes:"
            _write(partial, fields, [heading, *(f"- {text}" for text in deployment.assumed)])
            contract = DescribedRobot(partial).contract
        except InputError as error:  # the user has no such file to correct
            error.cause = error.cause.replace(str(partial / FILE), f"{configuration} with {model}")
            error.cause = error.cause.replace(f"{partial}/", "")
            raise
        files = [file for file in partial.rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: file.name == FILE):  # the description last
            write_atomically(folder / file.relative_to(partial), file.read_bytes())
    sizes = len(contract.actuators), contract.observation_size
    return NewRobot(deployment.project, *sizes, contract.control_hz, deployment.assumed)


def _compile(folder: Path, name: str) -> mujoco.MjModel:
    so_far = Description.model_construct(model=name, base="floating")  # type: ignore[call-arg]
    try:
        return assembly.read_model(folder, so_far).compile()
    except ValueError as error:
        cause = " ".join(str(error).split())[:400]
        remedy = "correct the model"
        if "Error opening file" in cause:
            remedy = "give the model where it lies in its package, with its meshes"
        raise InputError(f"{name}: MuJoCo cannot read it ({cause}); {remedy}") from None


def _write(folder: Path, fields: Table, comments: Sequence[str]) -> None:
    write_atomically(folder / FILE, to_toml(fields, comments).encode(errors="replace"))


def _check_pose(model: mujoco.MjModel, deployment: DeploymentConfig, configuration: Path) -> None:
    """A default angle that a joint cannot reach shows that the joints are in another order."""
    for name, position in deployment.default_pose.items():
        (low, high), limited = model.joint(name).range, model.joint(name).limited[0]
        if limited and not low - _RANGE_MARGIN_RAD <= position <= high + _RANGE_MARGIN_RAD:
            raise InputError(
                f"{configuration}: {name} would rest at {position:g}, outside its range of "
                f"{low:.3g} to {high:.3g}, so the joints seem to be in another order",
                REORDER,
            )


def _fields(name: str, model: mujoco.MjModel, deployment: DeploymentConfig) -> Table:
    """All of the description that does not depend on the robot's size."""
    motors, placed = [], {*deployment.joints, *(joint["name"] for joint in deployment.held)}
    if not any(model.joint(joint).armature[0] for joint in deployment.joints):
        motors.append({"armature": _ARMATURE})
        deployment.assumed.append(f"Each motor has an armature of {_ARMATURE}: the model has none.")
    if others := [joint for joint in ModelJoints.of(model).names if joint not in placed]:
        deployment.assumed.append(f"The policy does not move {', '.join(others)}.")
    offsets = {actuator["name"]: actuator["offset"] for actuator in deployment.actuators}
    pose = {
        joint: position
        for joint, position in deployment.default_pose.items()
        if position != offsets.get(joint, 0)
    }
    commands = {}
    if deployment.command:
        commands[signals.VELOCITY_COMMAND] = {"ranges": deployment.command, "every_s": _COMMAND_S}
    return {
        "model": name,
        "base": "floating",
        "timestep_s": deployment.timestep_s,
        "motors": motors,
        "held": deployment.held,
        "start": {"joints": pose} if pose else None,
        "success": _success(deployment),
        "watch": [{"channel": UPRIGHT, "at_least": 0.9}],
        "commands": commands,
        "clocks": deployment.clocks,
        "height_scans": deployment.height_scans,
        "contract": {
            "hardware": re.sub(r"[^A-Za-z0-9_.-]+", "_", _model_name(model) or Path(name).stem),
            "control_hz": deployment.control_hz,
            "episode_steps": round(_EPISODE_S * deployment.control_hz),
            "fall_limits": None,
            "observation": deployment.observation,
            "actuators": deployment.actuators,
        },
    }


def _model_name(model: mujoco.MjModel) -> str:
    name: str = model.names.partition(b"\0")[0].decode(errors="replace")
    return "" if name == "MuJoCo Model" else name.removesuffix(" scene")


def _success(deployment: DeploymentConfig) -> list[Table]:
    if not deployment.command:
        deployment.assumed.append("Success is staying upright: the policy reads no command.")
        return [{"channel": UPRIGHT, "at_least": 0.9, "over": "always"}]
    top_speed_m_s = np.linalg.norm(np.abs(deployment.command[:2]).max(axis=1))
    error_m_s = round(float(np.clip(_ERROR_SHARE * top_speed_m_s, 0.05, _SPEED_ERROR_M_S)), 2)
    deployment.assumed.append(
        f"Success is following each command to within {_ERROR_SHARE:.0%}, plus "
        f"{error_m_s} m/s and {_TURN_ERROR_RAD_S} rad/s, on average after its first second."
    )
    speed = {"channel": signals.LINEAR_VELOCITY, "transform": "body_frame", "take": [0, 1]}
    turn = {"channel": signals.ANGULAR_VELOCITY, "columns": [2]}
    return [
        source
        | {"near": {"channel": signals.VELOCITY_COMMAND, "columns": columns}, "at_most": error}
        | {"plus_share": _ERROR_SHARE, "over": "mean", "after_s": _SETTLING_S}
        for source, columns, error in (
            (speed, [0, 1], error_m_s),
            (turn, [2], _TURN_ERROR_RAD_S),
        )
    ]


def _with_fall_limits(fields: Table, robot: DescribedRobot, deployment: DeploymentConfig) -> Table:
    """They follow from the height at which the robot stands."""
    standing_m = robot.height_m - robot.ground_m
    limits: list[Table] = [{"channel": UPRIGHT, "floor": 0.5}]
    limits.append({"channel": CLEARANCE, "floor": round(standing_m / 2, 2)})
    deployment.assumed.append(
        f"It starts in its default pose, {standing_m:.2f} m high, and has fallen at half that "
        "or at 60 degrees."
    )
    return fields | {"contract": fields["contract"] | {"fall_limits": limits}}


def _of_the_model(robot: DescribedRobot) -> list[str]:
    """What the simulator assumes where the model is silent."""
    assumed = [f"In the model: {'; '.join(robot.changes)}."] if robot.changes else []
    if unlimited := int(np.isinf(robot.drives.torque_range(robot.template({}))[1]).sum()):
        assumed.append(f"{unlimited} motors have no torque limit; give torque_limit under motors.")
    return assumed

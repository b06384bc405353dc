"""From an MJCF or URDF to a model with a floor, and position motors in the contract's order."""

import math
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.simulation.described.description import Description
from covey.simulation.terrain import HeightField

FLOOR = "floor"
MAX_MODEL_BYTES = 16 * 2**20
_EVERY_GROUP = 2**31 - 1
_COMMENT, _ROOT = re.compile(rb"<!--.*?-->", re.DOTALL), re.compile(rb"<(robot|mujoco)\b")
_Joint, _Geom = mujoco.mjtJoint, mujoco.mjtGeom


def read_model(folder: Path, description: Description) -> mujoco.MjSpec:
    path = folder / description.model
    if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"model: {description.model} is not a file in this folder; put it there")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise InputError(f"{description.model}: larger than {MAX_MODEL_BYTES:,} bytes")
    try:
        spec = mujoco.MjSpec.from_file(str(path.absolute()))
    except ValueError as error:
        raise _unreadable(description, error) from None
    if (tag := _ROOT.search(_COMMENT.sub(b"", path.read_bytes()))) and tag[1] == b"robot":
        if description.base is None:
            raise InputError(
                'a URDF does not say whether its base moves; set base = "floating" or "fixed"'
            )
        spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST
        spec.compiler.fusestatic = False  # so that each link can be named
        _find_meshes(spec, folder)
    if (root := spec.worldbody.first_body()) is None:
        raise InputError(f"{description.model}: has no body")
    if description.base == "floating" and not any(j.type == _Joint.mjJNT_FREE for j in spec.joints):
        root.add_freejoint()
    return spec


def assemble(
    spec: mujoco.MjSpec, description: Description, field: HeightField | None
) -> mujoco.MjModel:
    """Add the motors and the floor to `spec`, and compile it."""
    for key in list(spec.keys):
        spec.delete(key)
    original = _compile(spec, description)
    if (original.jnt_type == _Joint.mjJNT_BALL).any():
        raise InputError(f"{description.model}: has a ball joint; use three hinges")
    joints = [_joint(original, actuator.name) for actuator in description.contract.actuators]
    if len(set(joints)) < len(joints):
        raise InputError("contract.actuators names one joint twice")
    _replace_motors(spec, original, joints, description)
    floats = base_of(original, joints[0]) is not None
    if floats and description.base == "fixed":
        raise InputError(f'base is "fixed", and {description.model} has a free joint; remove one')
    if not floats and description.base == "floating":
        raise InputError(f'base is "floating"; give the robot a free joint in {description.model}')
    if floats:
        _add_floor(spec, field)
    period_s = 1 / description.contract.control_hz
    substeps = math.ceil(period_s / (description.timestep_s or spec.option.timestep) - 1e-6)
    spec.option.timestep = period_s / substeps
    return _compile(spec, description)


def base_of(model: mujoco.MjModel, joint: int) -> int | None:
    """The free joint under which this joint hangs."""
    first = int(model.body_jntadr[model.body_rootid[model.jnt_bodyid[joint]]])
    return first if first >= 0 and model.jnt_type[first] == _Joint.mjJNT_FREE else None


def _compile(spec: mujoco.MjSpec, description: Description) -> mujoco.MjModel:
    try:
        return spec.compile()
    except ValueError as error:
        raise _unreadable(description, error) from None


def _unreadable(description: Description, error: ValueError) -> InputError:
    cause = " ".join(str(error).split())[:400]
    return InputError(f"{description.model}: MuJoCo cannot read it ({cause}); correct the model")


def _find_meshes(spec: mujoco.MjSpec, folder: Path) -> None:
    """A URDF names its meshes by ROS package. Take the file whose path ends most like that."""
    files = [file for file in folder.absolute().rglob("*") if file.is_file()]
    for mesh in spec.meshes:
        parts = Path(mesh.file).parts
        for start in range(len(parts)):
            ending = parts[start:]
            if matches := [file for file in files if file.parts[-len(ending) :] == ending]:
                mesh.file = str(min(matches))
                break
    spec.compiler.meshdir, spec.strippath = "", False


def _joint(model: mujoco.MjModel, name: str) -> int:
    """By its own name, or that of its actuator."""
    joint = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, name)
    motor = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_ACTUATOR, name)
    if joint < 0 <= motor and model.actuator_trntype[motor] == mujoco.mjtTrn.mjTRN_JOINT:
        joint = model.actuator_trnid[motor, 0]
    if joint < 0 or model.jnt_type[joint] == _Joint.mjJNT_FREE:
        names = (model.joint(i).name for i in np.flatnonzero(model.jnt_type != _Joint.mjJNT_FREE))
        raise InputError(
            f"contract.actuators: {name} is not among the model's joints: {', '.join(names)}"
        )
    return int(joint)


def _replace_motors(
    spec: mujoco.MjSpec, original: mujoco.MjModel, joints: list[int], description: Description
) -> None:
    names = [original.joint(joint).name for joint in joints]
    for motor in description.motors:
        if not any(fnmatchcase(name, motor.joints) for name in names):
            raise InputError(f"motors: {motor.joints} matches none of {', '.join(names)}")
    for actuator in list(spec.actuators):
        spec.delete(actuator)
    for joint, name, stated in zip(joints, names, description.contract.actuators, strict=True):
        modelled, given = _modelled_motor(original, joint), {}
        for motor in description.motors:
            if fnmatchcase(name, motor.joints):
                given |= motor.model_dump(exclude_none=True)
        for gain, value in stated.model_dump(include={"stiffness", "damping"}).items():
            if given.setdefault(gain, value) != value:
                raise InputError(f"{name}: the contract and [[motors]] differ in its {gain}")
        values = modelled | given
        if "stiffness" not in values:
            raise InputError(f"{name} has no position actuator; give its stiffness in [[motors]]")
        if (
            "stiffness" not in modelled
            and spec.option.integrator == mujoco.mjtIntegrator.mjINT_EULER
        ):
            spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST  # or damping chatters
        limit, element = values.get("torque_limit"), spec.joint(name)
        element.armature = values.get("armature", element.armature)
        element.actfrclimited = mujoco.mjtLimited.mjLIMITED_FALSE  # the actuator has the limit
        added = spec.add_actuator(
            name=values.get("name", ""), target=name, trntype=mujoco.mjtTrn.mjTRN_JOINT
        )
        added.set_to_position(kp=values["stiffness"], kv=values.get("damping", 0.0))
        added.gear[0], added.dyntype = 1.0, mujoco.mjtDyn.mjDYN_NONE
        added.forcerange, added.forcelimited = [-(limit or 0), limit or 0], int(bool(limit))
        added.ctrlrange, added.ctrllimited = values.get("range", [0, 0]), int("range" in values)


def _modelled_motor(model: mujoco.MjModel, joint: int) -> dict[str, Any]:
    """What the model says of a joint's motor, in the joint's units."""
    values: dict[str, Any] = {}
    limits = [model.jnt_actfrcrange[joint, 1]] if model.jnt_actfrclimited[joint] else []
    on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    for motor in np.flatnonzero(on_joints & (model.actuator_trnid[:, 0] == joint))[:1]:
        gear, gain = abs(model.actuator_gear[motor, 0]), model.actuator_gainprm[motor, 0]
        bias, values["name"] = model.actuator_biasprm[motor], model.actuator(motor).name
        if model.actuator_forcelimited[motor]:
            limits.append(gear * model.actuator_forcerange[motor, 1])
        if gain > 0 and bias[1] == -gain and model.actuator_biastype[motor]:
            values |= {"stiffness": gain * gear**2, "damping": -bias[2] * gear**2}
            if model.actuator_ctrllimited[motor]:
                bounds = model.actuator_ctrlrange[motor] / model.actuator_gear[motor, 0]
                values["range"] = sorted(bounds)
        elif model.actuator_ctrllimited[motor] and not model.actuator_biastype[motor]:
            limits.append(gear * gain * model.actuator_ctrlrange[motor, 1])  # a torque motor
    return values | ({"torque_limit": min(limits)} if limits else {})


def _add_floor(spec: mujoco.MjSpec, field: HeightField | None) -> None:
    planes = [geom for geom in spec.worldbody.geoms if geom.type == _Geom.mjGEOM_PLANE]
    if planes:
        floor = planes[0]
    else:
        floor = spec.worldbody.add_geom(type=_Geom.mjGEOM_PLANE, size=[0, 0, 1])
        floor.contype = floor.conaffinity = _EVERY_GROUP
    floor.name = floor.name or FLOOR
    if field:
        field.add_to(spec, floor)

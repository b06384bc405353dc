"""From an MJCF or URDF to a model with a floor, and position motors in the contract's order."""

import math
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.simulation.described.description import Description

FLOOR = "floor"
MAX_MODEL_BYTES = 16 * 2**20
_EVERY_GROUP = 2**31 - 1
_COMMENT, _ROOT = re.compile(rb"<!--.*?-->", re.DOTALL), re.compile(rb"<(robot|mujoco)\b")
_Joint, _Geom = mujoco.mjtJoint, mujoco.mjtGeom


class Field(NamedTuple):
    """The size of a height field."""

    points: int = 101  # a side
    half_width_m: float = 6.0
    height_m: float = 1.0


def read_model(folder: Path, description: Description) -> mujoco.MjSpec:
    path = folder / description.model
    if not path.is_file() or not path.resolve().is_relative_to(folder.resolve()):
        raise InputError(f"model: {description.model} is not a file in this folder; put it there")
    if path.stat().st_size > MAX_MODEL_BYTES:
        raise InputError(f"{description.model}: larger than {MAX_MODEL_BYTES:,} bytes")
    try:
        spec = mujoco.MjSpec.from_file(str(path.absolute()))
    except ValueError as error:
        raise _refused(description, error) from None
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


def assemble(spec: mujoco.MjSpec, description: Description, field: Field | None) -> mujoco.MjModel:
    """It changes `spec`."""
    for key in list(spec.keys):
        spec.delete(key)
    given = _compile(spec, description)
    if (given.jnt_type == _Joint.mjJNT_BALL).any():
        raise InputError(f"{description.model}: has a ball joint; use three hinges")
    joints = [_joint(given, actuator.name) for actuator in description.contract.actuators]
    if len(set(joints)) < len(joints):
        raise InputError("contract.actuators names one joint twice")
    _fit_motors(spec, given, joints, description)
    floats = base_of(given, joints[0]) is not None
    if floats and description.base == "fixed":
        raise InputError(f'base is "fixed", and {description.model} has a free joint; remove one')
    if not floats and description.base == "floating":
        raise InputError(f'base is "floating"; give the robot a free joint in {description.model}')
    if floats:
        _lay_floor(spec, field)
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
        raise _refused(description, error) from None


def _refused(description: Description, error: ValueError) -> InputError:
    cause = " ".join(str(error).split())[:400]
    return InputError(f"{description.model}: MuJoCo cannot read it ({cause}); correct the model")


def _find_meshes(spec: mujoco.MjSpec, folder: Path) -> None:
    """A URDF names its meshes by ROS package. Take the file whose path ends most like that."""
    files = [file for file in folder.absolute().rglob("*") if file.is_file()]
    for mesh in spec.meshes:
        parts = Path(mesh.file).parts
        for start in range(len(parts)):
            if found := [
                file for file in files if file.parts[start - len(parts) :] == parts[start:]
            ]:
                mesh.file = str(min(found))
                break
    spec.compiler.meshdir, spec.strippath = "", False


def _joint(model: mujoco.MjModel, name: str) -> int:
    """By its own name, or that of its actuator."""
    joint = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_JOINT, name)
    motor = mujoco.mj_name2id(model, mujoco.mjtObj.mjOBJ_ACTUATOR, name)
    if joint < 0 <= motor and model.actuator_trntype[motor] == mujoco.mjtTrn.mjTRN_JOINT:
        joint = model.actuator_trnid[motor, 0]
    if joint < 0 or model.jnt_type[joint] == _Joint.mjJNT_FREE:
        names = (model.joint(at).name for at in np.flatnonzero(model.jnt_type != _Joint.mjJNT_FREE))
        raise InputError(
            f"contract.actuators: {name} is not among the model's joints: {', '.join(names)}"
        )
    return int(joint)


def _fit_motors(
    spec: mujoco.MjSpec, given: mujoco.MjModel, joints: list[int], description: Description
) -> None:
    names = [given.joint(joint_name).name for joint_name in joints]
    for motor in description.motors:
        if not any(fnmatchcase(name, motor.joints) for name in names):
            raise InputError(f"motors: {motor.joints} matches none of {', '.join(names)}")
    for actuator in list(spec.actuators):
        spec.delete(actuator)
    for joint, name in zip(joints, names, strict=True):
        values = _own_motor(given, joint)
        for motor in description.motors:
            if fnmatchcase(name, motor.joints):
                values |= motor.model_dump(exclude_none=True)
        if "stiffness" not in values:
            raise InputError(f"{name} has no position actuator; give its stiffness in [[motors]]")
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


def _own_motor(model: mujoco.MjModel, joint: int) -> dict[str, Any]:
    """What the model says of a joint's motor, in the joint's units."""
    values: dict[str, Any] = {}
    limits = [model.jnt_actfrcrange[joint, 1]] if model.jnt_actfrclimited[joint] else []
    on_joints = model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT
    for at in np.flatnonzero(on_joints & (model.actuator_trnid[:, 0] == joint))[:1]:
        gear, gain = abs(model.actuator_gear[at, 0]), model.actuator_gainprm[at, 0]
        bias, values["name"] = model.actuator_biasprm[at], model.actuator(at).name
        if model.actuator_forcelimited[at]:
            limits.append(gear * model.actuator_forcerange[at, 1])
        if gain > 0 and bias[1] == -gain and model.actuator_biastype[at]:
            values |= {"stiffness": gain * gear**2, "damping": -bias[2] * gear**2}
            if model.actuator_ctrllimited[at]:
                values["range"] = sorted(model.actuator_ctrlrange[at] / model.actuator_gear[at, 0])
        elif model.actuator_ctrllimited[at] and not model.actuator_biastype[at]:
            limits.append(gear * gain * model.actuator_ctrlrange[at, 1])  # a torque motor
    return values | ({"torque_limit": min(limits)} if limits else {})


def _lay_floor(spec: mujoco.MjSpec, field: Field | None) -> None:
    planes = [geom for geom in spec.worldbody.geoms if geom.type == _Geom.mjGEOM_PLANE]
    floor = (
        planes[0] if planes else spec.worldbody.add_geom(type=_Geom.mjGEOM_PLANE, size=[0, 0, 1])
    )
    if not planes:
        floor.contype = floor.conaffinity = _EVERY_GROUP
    floor.name = floor.name or FLOOR
    if field:
        spec.add_hfield(
            name="terrain",
            nrow=field.points,
            ncol=field.points,
            size=[field.half_width_m, field.half_width_m, field.height_m, 0.5],
            userdata=np.zeros(field.points**2),
        )
        floor.type, floor.hfieldname = _Geom.mjGEOM_HFIELD, "terrain"

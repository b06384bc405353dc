"""From an MJCF or URDF to the model that is simulated, with as few changes as will serve."""

import math
import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import mujoco

from covey.core.errors import InputError
from covey.simulation.described.description import Description
from covey.simulation.described.floor import provide_floor
from covey.simulation.described.motors import fitting
from covey.simulation.terrain import HeightField

MAX_MODEL_BYTES = 16 * 2**20
_SHORTEST_STEP_S = 1e-6
_COMMENT, _ROOT = re.compile(rb"<!--.*?-->", re.DOTALL), re.compile(rb"<(robot|mujoco)\b")
_Joint = mujoco.mjtJoint


@dataclass(frozen=True)
class Assembly:
    model: mujoco.MjModel
    drivers: tuple[int, ...]  # the model's actuator for each of the contract's
    changes: tuple[str, ...]  # what differs from the model's file, in words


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
        if description.base == "fixed":
            _exclude_fixed_parents(spec)
    if (root := spec.worldbody.first_body()) is None:
        raise InputError(f"{description.model}: has no body")
    if description.base == "floating" and not any(j.type == _Joint.mjJNT_FREE for j in spec.joints):
        root.add_freejoint()
    return spec


def assemble(spec: mujoco.MjSpec, description: Description, field: HeightField | None) -> Assembly:
    """Give `spec` the motors and the floor that it lacks, and compile it."""
    for key in list(spec.keys):  # they move nothing, and no longer fit if a joint or motor is added
        spec.delete(key)
    model = _compile(spec, description)
    if (model.jnt_type == _Joint.mjJNT_BALL).any():
        raise InputError(f"{description.model}: has a ball joint; use three hinges")
    if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_SLEEP:
        raise InputError(
            f"{description.model}: a state cannot say which bodies sleep; "
            'remove <flag sleep="enable"/>'
        )
    requests = fitting.requests_of(model, description)
    base = base_of(model, next(iter(requests[0].axis.joints(model))))
    if base is not None and description.base == "fixed":
        raise InputError(f'base is "fixed", and {description.model} has a free joint; remove one')
    if base is None and description.base == "floating":
        raise InputError(f'base is "floating"; give the robot a free joint in {description.model}')

    changes, period_s = [], 1 / description.contract.control_hz
    if not (asked_s := description.timestep_s or spec.option.timestep) >= _SHORTEST_STEP_S:
        raise InputError(f"{description.model}: its timestep is too short; set timestep_s")
    spec.option.timestep = period_s / max(math.ceil(period_s / asked_s - 1e-6), 1)
    if not math.isclose(spec.option.timestep, asked_s, rel_tol=1e-5):
        changes.append(f"the step of {1000 * asked_s:g} ms is shortened to divide the period")
    fitting.set_armatures(spec, requests)
    model = _compile(spec, description)
    motors = fitting.fit_motors(spec, model, requests)
    if base is not None and provide_floor(spec, model, int(model.jnt_bodyid[base]), field):
        changes.append("a floor is added")
    drivers = motors.drivers[: len(description.contract.actuators)]
    return Assembly(_compile(spec, description), drivers, (*motors.changes, *changes))


def drop_textures(spec: mujoco.MjSpec) -> None:
    """Each episode has its own copy of the model, and textures can be most of its bytes."""
    for material in spec.materials:
        material.textures = [""] * len(material.textures)
    for light in spec.lights:
        light.texture = ""
    for texture in list(spec.textures):
        spec.delete(texture)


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


def _exclude_fixed_parents(spec: mujoco.MjSpec) -> None:
    """MuJoCo lets no link collide with its parent, unless that is fixed to the world.

    A URDF's base is a link like any other, and its hull often overlaps the first that moves.
    """

    def rigid_part(body: mujoco.MjsBody) -> list[mujoco.MjsBody]:
        children = [child for child in body.bodies if not child.joints]
        return [body, *(part for child in children for part in rigid_part(child))]

    fixed = rigid_part(spec.worldbody)
    first_links = [child for body in fixed for child in body.bodies if child.joints]
    for link in first_links:
        if link.joints[0].type != _Joint.mjJNT_FREE:
            for body, part in product(fixed, rigid_part(link)):
                if body.geoms and part.geoms:
                    spec.add_exclude(bodyname1=body.name, bodyname2=part.name)

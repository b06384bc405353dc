"""Describe a MuJoCo model to the worker, or say what Isaac Lab cannot carry.

The layout is what the models of one scene share. The parameters may differ from slot to slot.
"""

import hashlib
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.core.values import Array

_PARAMETERS = (
    *("body_mass", "body_subtreemass", "body_inertia", "body_ipos", "body_iquat"),
    *("body_invweight0", "body_gravcomp", "qpos0", "qpos_spring"),
    *("jnt_range", "jnt_actfrcrange", "jnt_stiffness", "jnt_margin", "jnt_solref", "jnt_solimp"),
    *("dof_damping", "dof_armature", "dof_frictionloss", "dof_invweight0"),
    *("dof_solref", "dof_solimp", "geom_friction", "geom_solref", "geom_solimp"),
    *("actuator_gainprm", "actuator_biasprm", "actuator_gear"),
    *("actuator_forcerange", "actuator_ctrlrange"),
)
_SHARED = (
    *("geom_priority", "geom_condim", "jnt_actfrclimited", "jnt_actgravcomp"),
    *("actuator_forcelimited", "actuator_ctrllimited", "actuator_biastype"),
)
_STRUCTURE = (
    *_SHARED,
    *("body_parentid", "body_pos", "body_quat", "body_jntnum", "exclude_signature"),
    *("jnt_type", "jnt_pos", "jnt_axis", "jnt_limited", "actuator_trntype", "actuator_trnid"),
    *("geom_type", "geom_bodyid", "geom_contype", "geom_conaffinity", "geom_margin", "geom_gap"),
    *("actuator_gaintype", "actuator_dyntype", "hfield_nrow", "hfield_ncol", "mesh_vert"),
)
_OPTIONS = "timestep", "integrator", "cone", "solver", "iterations", "ls_iterations", "impratio"
_COUNTS = {
    "ntendon": "tendons",
    "neq": "equality constraints",
    "npair": "explicit contact pairs",
    "nflex": "flexes",
    "nplugin": "plugins",
    "na": "actuators with a state",
    "nhistory": "delayed actuators or sensors",
}
_UNSET = (
    *("noslip_iterations", "density", "viscosity"),
    *("disableflags", "enableflags", "disableactuator"),
)
_MIXING = "fricmix", "solmix"
_UNUSED = (
    *("jnt_stiffnesspoly", "jnt_springyield", "dof_dampingpoly", "geom_adhesion"),
    *("geom_surfacevel", "actuator_damping", "actuator_dampingpoly", "actuator_armature"),
)
_SHAPES = "plane", "hfield", "sphere", "capsule", "cylinder", "box", "mesh"
_HFIELD = mujoco.mjtGeom.mjGEOM_HFIELD


def structure(model: mujoco.MjModel) -> bytes:
    """Models with the same digest have the same layout."""
    solid = model.geom_type != _HFIELD
    parts = [getattr(model, name) for name in _STRUCTURE]
    parts += [model.geom_size[solid], model.geom_pos[solid], model.geom_quat[solid]]
    numbers = [getattr(model.opt, name) for name in (*_OPTIONS, *_UNSET)]
    parts.append(np.array(numbers + [getattr(model, name, 0) for name in _COUNTS], dtype=float))
    return hashlib.sha256(b"|".join(part.tobytes() for part in parts)).digest()


def layout(model: mujoco.MjModel) -> dict[str, Any]:
    if faults := list(dict.fromkeys(_unsupported(model))):
        raise InputError(
            f"the Isaac Lab back end cannot carry {', '.join(faults)}; "
            "change the model, or use the MuJoCo back end"
        )
    mujoco.mj_kinematics(model, data := mujoco.MjData(model))
    pairs, option = _pairs(model), model.opt
    colliders: dict[int, list[dict[str, Any]]] = {}
    for geom in sorted({geom for pair in pairs for geom in pair}):
        body = _moving(model, model.geom_bodyid[geom])
        colliders.setdefault(body, []).append(_collider(model, data, geom, body))
    trees: dict[int, list[dict[str, Any]]] = {}
    for body in range(model.nbody):
        if _moving(model, body):
            link = _link(model, data, body) | {"geoms": colliders.get(body, [])}
            trees.setdefault(model.body_treeid[body], []).append(link)
    contacts = min(8 * len(pairs) + 8, 128)
    return {
        "timestep_s": option.timestep,
        "solver": {
            "integrator": _enum_name(mujoco.mjtIntegrator, option.integrator),
            "cone": _enum_name(mujoco.mjtCone, option.cone),
            "solver": _enum_name(mujoco.mjtSolver, option.solver),
            "iterations": option.iterations,
            "ls_iterations": option.ls_iterations,
            "impratio": option.impratio,
            "enable_multiccd": True,
            "nconmax": contacts,
            "njmax": 4 * contacts + 2 * model.nv,
        },
        "ground": colliders.get(0, []),
        "trees": list(trees.values()),
        "pairs": pairs,
        "shared": {name: getattr(model, name).tolist() for name in _SHARED},
    }


def parameters(model: mujoco.MjModel) -> dict[str, Array]:
    arrays = {name: getattr(model, name) for name in _PARAMETERS}
    arrays |= {"gravity": model.opt.gravity, "meaninertia": np.array(model.stat.meaninertia)}
    for geom in np.flatnonzero(model.geom_type == _HFIELD):
        field = model.hfield(model.geom_dataid[geom])
        mujoco.mju_quat2Mat(rotation := np.zeros(9), model.geom_quat[geom])
        shape = field.nrow[0], field.ncol[0]
        arrays |= {
            "terrain_heights": model.hfield_data[field.adr[0] :][: np.prod(shape)].reshape(shape),
            "terrain_extent": field.size,
            "terrain_xpos": model.geom_pos[geom],
            "terrain_xmat": rotation,
        }
        for name in "size", "rbound", "aabb", "pos", "quat":
            arrays[f"terrain_{name}"] = getattr(model, f"geom_{name}")[geom]
    return arrays


def _unsupported(model: mujoco.MjModel) -> Iterator[str]:
    yield from (words for count, words in _COUNTS.items() if getattr(model, count, 0))
    yield from (f"the option {name}" for name in _UNSET if getattr(model.opt, name))
    name = _enum_name(mujoco.mjtIntegrator, model.opt.integrator)
    if name not in ("euler", "implicitfast"):
        yield f"the integrator {name}"
    if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:
        yield "the solver PGS"
    for body in np.flatnonzero(model.body_jntnum > 1):
        yield f"several joints in the body {model.body(body).name or body}"
    for joint in np.flatnonzero(model.jnt_type == mujoco.mjtJoint.mjJNT_BALL):
        yield f"the ball joint {model.joint(joint).name or joint}"
    yield from (name for name in _UNUSED if np.any(getattr(model, name, 0)))
    yield from (f"the option {name}" for name in _MIXING if getattr(model.opt, name, 0))
    joints = model.actuator_trnid[:, 0]
    for motor, joint in enumerate(joints):
        if (
            model.actuator_trntype[motor] != mujoco.mjtTrn.mjTRN_JOINT
            or model.jnt_type[joint] == mujoco.mjtJoint.mjJNT_FREE
            or model.actuator_gaintype[motor] != mujoco.mjtGain.mjGAIN_FIXED
            or model.actuator_biastype[motor] > mujoco.mjtBias.mjBIAS_AFFINE.value
            or joint in joints[:motor]
        ):
            name = model.actuator(motor).name or str(motor)
            yield f"the actuator {name} (each hinge or slide may have one linear actuator)"
    for geom in sorted({geom for pair in _pairs(model) for geom in pair}):
        kind = _enum_name(mujoco.mjtGeom, model.geom_type[geom])
        name = model.geom(geom).name or str(geom)
        if kind not in _SHAPES:
            yield f"the {kind} geom {name}"
        if model.geom_margin[geom] or model.geom_gap[geom]:
            yield f"the margin of the geom {name}"
    terrain = model.geom_type == _HFIELD
    if terrain.sum() > 1 or model.geom_bodyid[terrain].any():
        yield "height fields other than one in the world body"


def _enum_name(kind: Any, value: int) -> str:
    return str(kind(value).name.partition("_")[2].lower())


def _moving(model: mujoco.MjModel, body: int) -> int:
    """The body, or 0 if it is fixed to the world."""
    return int(body) if model.body_treeid[body] >= 0 else 0


def _pairs(model: mujoco.MjModel) -> list[tuple[int, int]]:
    """The geoms that may touch, by MuJoCo's rules."""
    kind, affinity, bodies = model.geom_contype, model.geom_conaffinity, model.geom_bodyid
    weld = [_moving(model, welded) for welded in model.body_weldid]
    excluded, pairs = set(model.exclude_signature.tolist()), []
    for one, other in combinations(np.flatnonzero(kind | affinity).tolist(), 2):
        low, high = sorted(bodies[[one, other]].tolist())
        first, second = sorted((weld[low], weld[high]))
        adjacent = first == second or (first and weld[model.body_parentid[second]] == first)
        masked = not (kind[one] & affinity[other] or kind[other] & affinity[one])
        if not (adjacent or masked or (low << 16) + high in excluded):
            pairs.append((one, other))
    return pairs


def _collider(model: mujoco.MjModel, data: mujoco.MjData, geom: int, body: int) -> dict[str, Any]:
    mujoco.mju_mat2Quat(rotation := np.zeros(4), data.geom_xmat[geom])
    kind = _enum_name(mujoco.mjtGeom, model.geom_type[geom])
    pose = _seen_from(data, body, data.geom_xpos[geom], rotation)
    collider = {"id": geom, "kind": kind, "size": model.geom_size[geom].tolist(), "pose": pose}
    if kind == "mesh":
        mesh = model.mesh(model.geom_dataid[geom])
        collider["vertices"] = model.mesh_vert[mesh.vertadr[0] :][: mesh.vertnum[0]].tolist()
        collider["faces"] = model.mesh_face[mesh.faceadr[0] :][: mesh.facenum[0]].tolist()
    return collider


def _link(model: mujoco.MjModel, data: mujoco.MjData, body: int) -> dict[str, Any]:
    """`position` and `velocity` are columns of the state."""
    parent, joint = _moving(model, model.body_parentid[body]), int(model.body_jntadr[body])
    anchor, rotation = data.xpos[body], data.xquat[body].copy()
    link: dict[str, Any] = {"joint": "fixed", "limited": False, "actuator": None, "dof": 0}
    if joint >= 0:
        anchor, motors = data.xanchor[joint], np.flatnonzero(model.actuator_trnid[:, 0] == joint)
        mujoco.mju_quatZ2Vec(z_to_axis := np.zeros(4), data.xaxis[joint])
        mujoco.mju_mulQuat(rotation, z_to_axis, np.array([1, 0, -1, 0]) / np.sqrt(2))  # x to z
        link = {
            "joint": _enum_name(mujoco.mjtJoint, model.jnt_type[joint]),
            "joint_id": joint,
            "limited": bool(model.jnt_limited[joint]),
            "actuator": int(motors[0]) if len(motors) else None,
            "dof": int(model.jnt_dofadr[joint]),
            "position": 1 + int(model.jnt_qposadr[joint]),
            "velocity": 1 + model.nq + int(model.jnt_dofadr[joint]),
        }
    return link | {
        "id": body,
        "parent": parent,
        "pose": _seen_from(data, 0, data.xpos[body], data.xquat[body]),
        "in_parent": _seen_from(data, parent, anchor, rotation),
        "in_child": _seen_from(data, body, anchor, rotation),
    }


def _seen_from(data: mujoco.MjData, body: int, position: Array, rotation: Array) -> list[float]:
    inverse, pose = np.zeros((2, 7))
    mujoco.mju_negPose(inverse[:3], inverse[3:], data.xpos[body], data.xquat[body])
    mujoco.mju_mulPose(pose[:3], pose[3:], inverse[:3], inverse[3:], position, rotation)
    return [float(coordinate) for coordinate in pose]

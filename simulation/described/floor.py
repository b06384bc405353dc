"""The ground under a floating base: the model's own, or else a plane that is added."""

import copy
from dataclasses import dataclass

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.core.values import Array
from covey.simulation.terrain import HeightField, ray_distance

FLOOR = "floor"
STEADY_TIPPING = 0.3  # a quadruped has about 0.4, and a humanoid 0.1
_EVERY_GROUP = 2**31 - 1
_HIGH_M, _STRIDE_M, _MOST_STRIDES = 100.0, 0.02, 500
_SOLE_M = 0.015  # what lies within this of the ground bears the robot
_Geom = mujoco.mjtGeom


@dataclass(frozen=True)
class Stance:
    """How a floating base stands in its start pose."""

    height_m: float  # of the base, where the robot just touches the ground
    ground_m: float  # the ground's own height there
    tipping: float  # the tangent of the tilt at which it would tip over, the easiest way

    @property
    def is_steady(self) -> bool:
        return self.tipping >= STEADY_TIPPING


def provide_floor(
    spec: mujoco.MjSpec, model: mujoco.MjModel, base: int, field: HeightField | None
) -> bool:
    """Add a plane if the robot has nothing to stand on, and say whether one was added.

    `model` is the compiled `spec`. With `field`, the plane becomes a height field.
    """
    own = _own_ground(model, base)
    if own:
        floor = next(geom for geom in spec.geoms if geom.id == own[0])
    else:
        floor = spec.worldbody.add_geom(type=_Geom.mjGEOM_PLANE, size=[0, 0, 1], pos=[0, 0, 0])
        floor.contype = floor.conaffinity = _EVERY_GROUP
    floor.name = floor.name or (f"added {FLOOR}" if spec.geom(FLOOR) else FLOOR)
    if field:
        field.add_to(spec, floor)
    return not own


def is_one_plane(model: mujoco.MjModel, base: int) -> bool:
    """Whether the ground is a level plane and nothing else, so that it can be made rough."""
    first, *others = _own_ground(model, base) or [0, 0]
    if others or model.geom_type[first] != _Geom.mjGEOM_PLANE:
        return False
    mujoco.mj_kinematics(model, data := mujoco.MjData(model))
    return bool(data.geom_xmat[first, 8] > 1 - 1e-9)


def stance_of(model: mujoco.MjModel, base: int, positions: Array) -> Stance:
    """`positions` is the start pose, at any height."""
    model = copy.copy(model)
    model.opt.disableflags = 0
    data, column = mujoco.MjData(model), model.jnt_qposadr[model.body_jntadr[base]] + 2
    data.qpos[:] = positions
    mujoco.mj_kinematics(model, data)
    levels_m = _levels_m(model, data, _own_ground(model, base), data.xpos[base])
    ground_m = max(levels_m.values(), default=0.0)

    def touching(height_m: float) -> Array:
        data.qpos[column] = height_m
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        bodies = model.geom_bodyid[data.contact.geom]
        fixed, own = model.body_treeid[bodies] < 0, model.body_rootid[bodies] == base
        return np.asarray(data.contact.pos[(fixed & own[:, ::-1]).any(1) & (data.contact.dist < 0)])

    sunk = len(touching(ground_m)) > 0
    strides_m = ground_m + (_STRIDE_M if sunk else -_STRIDE_M) * np.arange(_MOST_STRIDES)
    end_m = next((level for level in strides_m if bool(len(touching(level))) != sunk), None)
    if end_m is None:
        raise InputError(
            "no part of the robot collides with the ground, so it cannot stand; give it collisions"
        )
    low_m, high_m = (end_m - _STRIDE_M, end_m) if sunk else (end_m, end_m + _STRIDE_M)
    while high_m - low_m > 1e-8:
        middle_m = (low_m + high_m) / 2
        low_m, high_m = (middle_m, high_m) if len(touching(middle_m)) else (low_m, middle_m)
    soles = touching(high_m - _SOLE_M)
    mujoco.mj_comPos(model, data)
    headings = np.linspace(0, np.pi, 16, endpoint=False)
    spans_m = soles[:, :2] @ np.array([np.cos(headings), np.sin(headings)])
    half_width_m = np.ptp(spans_m, axis=0).min() / 2 if len(soles) else 0.0
    tipping = half_width_m / max(data.subtree_com[base, 2] - ground_m, _SOLE_M)
    return Stance(round(float(high_m), 4), round(ground_m, 4), float(tipping))


def _own_ground(model: mujoco.MjModel, base: int) -> list[int]:
    """The planes and height fields that the robot can touch, or else what is fixed beneath it."""
    own = model.body_rootid[model.geom_bodyid] == base
    kinds, affinities = (
        np.bitwise_or.reduce(masks[own]) for masks in (model.geom_contype, model.geom_conaffinity)
    )
    solid = (model.geom_contype & affinities | model.geom_conaffinity & kinds) != 0
    for first, second in (model.pair_geom1, model.pair_geom2), (model.pair_geom2, model.pair_geom1):
        solid[first[own[second]]] = True
    fixed = np.flatnonzero(solid & (model.body_treeid[model.geom_bodyid] < 0))
    wide = np.isin(model.geom_type[fixed], [int(_Geom.mjGEOM_PLANE), int(_Geom.mjGEOM_HFIELD)])
    mujoco.mj_kinematics(model, data := mujoco.MjData(model))
    beneath = _levels_m(model, data, fixed[~wide].tolist(), data.xpos[base])
    return [*fixed[wide].tolist(), *beneath]


def _levels_m(
    model: mujoco.MjModel, data: mujoco.MjData, geoms: list[int], base_m: Array
) -> dict[int, float]:
    """The height of each geom that lies under this point. One that hangs above it has none."""
    levels_m, down = {}, np.array([0.0, 0.0, -1.0])
    for geom in geoms:
        is_plane = model.geom_type[geom] == _Geom.mjGEOM_PLANE
        normal, centre_m = data.geom_xmat[geom, 2::3], data.geom_xpos[geom]
        if is_plane and normal[2] > 0.1:  # it has no edges, whatever size it is drawn with
            levels_m[geom] = float(base_m[2] + normal @ (centre_m - base_m) / normal[2])
        elif model.geom_type[geom] == _Geom.mjGEOM_HFIELD or centre_m[2] <= base_m[2]:
            distance_m = ray_distance(model, data, geom, base_m - _HIGH_M * down, down)
            if distance_m >= 0:
                levels_m[geom] = float(base_m[2] + _HIGH_M - distance_m)
    return levels_m

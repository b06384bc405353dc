"""The quadruped's MuJoCo model, and how conditions change it.

Dimensions, gains and torque limits are those of a Go1-class robot. Only the feet collide.
"""

import copy
from functools import lru_cache

import mujoco
import numpy as np

from covey.core.values import Array
from covey.simulation.scenarios import Conditions
from covey.simulation.terrain import Ground, HeightField, tilt_gravity

LEGS = {"FR": (1, -1), "FL": (1, 1), "RR": (-1, -1), "RL": (-1, 1)}  # signs of x and y
TORQUE_LIMITS_NM = {"abduction": 23.7, "hip": 23.7, "knee": 35.5}
STANCE_RAD = np.tile([0.0, 0.9, -1.8], len(LEGS))
STANDING_HEIGHT_M = 0.29
FOOT_RADIUS_M = 0.022
STIFFNESS_NM_PER_RAD = 35.0
GRAVITY_M_S2 = 9.81
TERRAIN = HeightField()
TIMESTEP_S = 0.004

NOMINAL = {
    "friction": 0.8,
    "damping": 0.0,  # added to each joint's, in N m s/rad
    "roughness_m": 0.0,
    "terrain_seed": 0.0,
    "slope_deg": 0.0,
    "uphill_rad": 0.0,
    "load_kg": 0.0,
    "load_x_m": 0.0,
    "motor_strength": 1.0,
    "weak_leg": 0.0,  # the whole part is the leg's index
    "weak_leg_strength": 1.0,
    "push_m_s": 0.0,
}

_LINK_M = 0.213
_LOAD_HEIGHT_M = 0.08
_Geom = mujoco.mjtGeom


def build(
    conditions: Conditions, timestep_s: float = TIMESTEP_S, ground: Ground | None = None
) -> mujoco.MjModel:
    """A clip's `ground` takes the place of the conditions' own terrain."""
    if unknown := conditions.keys() - NOMINAL.keys():
        raise ValueError(f"the quadruped has no condition named {sorted(unknown)}")
    values = {**NOMINAL, **conditions}
    if ground:
        model = copy.copy(_template(ground.height_field))
        ground.write_to(model, "floor")
    elif values["roughness_m"] > 0:
        model = copy.copy(_template(TERRAIN))
        heights = np.random.default_rng(int(values["terrain_seed"])).random(TERRAIN.points**2)
        model.hfield_data[:] = heights * values["roughness_m"]
    else:
        model = copy.copy(_template(None))
    model.opt.timestep = timestep_s
    model.geom("floor").friction[0] = values["friction"]
    model.dof_damping[6:] += values["damping"]
    if values["load_kg"]:
        _add_load(model, values["load_kg"], values["load_x_m"])

    strength = joint_strength(values)
    model.actuator_gainprm[:, 0] *= strength
    model.actuator_biasprm[:, 1] *= strength
    model.actuator_forcerange[:] *= strength[:, None]
    tilt_gravity(model, values["slope_deg"], values["uphill_rad"])
    return model


def joint_strength(values: Conditions) -> Array:
    legs = np.full(len(LEGS), values["motor_strength"])
    legs[int(values["weak_leg"]) % len(LEGS)] *= values["weak_leg_strength"]
    return np.repeat(legs, len(TORQUE_LIMITS_NM))


def _add_load(model: mujoco.MjModel, load_kg: float, load_x_m: float) -> None:
    trunk = model.body("trunk")
    share = load_kg / trunk.mass[0]
    trunk.ipos[:] = np.array([load_x_m, 0, _LOAD_HEIGHT_M]) * share / (1 + share)
    trunk.inertia[:] *= 1 + share / 2
    trunk.mass[0] += load_kg
    # These shortcuts assume a centre of mass at the body's origin.
    trunk.sameframe[:] = trunk.simple[:] = model.geom("trunk").sameframe[:] = 0
    mujoco.mj_setConst(model, mujoco.MjData(model))


@lru_cache(maxsize=8)
def _template(field: HeightField | None) -> mujoco.MjModel:
    """The nominal robot, on a height field or else on a plane."""
    spec = mujoco.MjSpec()
    spec.modelname = "quadruped"
    spec.compiler.degree = False
    spec.memory = 256 * 1024
    # With only a few solver iterations the robot falls on ice for no physical reason.
    spec.option.iterations = spec.option.ls_iterations = 50
    spec.default.geom.contype = spec.default.geom.conaffinity = 0
    spec.default.joint.armature = 0.01

    floor = spec.worldbody.add_geom(name="floor", conaffinity=1, priority=1)
    if field:
        field.add_to(spec, floor)
    else:
        floor.type, floor.size = _Geom.mjGEOM_PLANE, [0, 0, 1]

    trunk = spec.worldbody.add_body(name="trunk", pos=[0, 0, STANDING_HEIGHT_M])
    trunk.add_freejoint()
    trunk.add_geom(name="trunk", type=_Geom.mjGEOM_BOX, size=[0.15, 0.06, 0.055], mass=5)
    for leg in LEGS:
        _add_leg(spec, trunk, leg)
    for sensor in (mujoco.mjtSensor.mjSENS_FRAMEPOS, mujoco.mjtSensor.mjSENS_TOUCH):
        for leg in LEGS:
            spec.add_sensor(type=sensor, objtype=mujoco.mjtObj.mjOBJ_SITE, objname=leg)
    model = spec.compile()
    model.dof_damping[6:] = 0.5
    return model


def _add_leg(spec: mujoco.MjSpec, trunk: mujoco.MjsBody, leg: str) -> None:
    front, left = LEGS[leg]
    down = [0, 0, -_LINK_M]

    def rod(
        body: mujoco.MjsBody, shape: int, radius_m: float, ends: list[float], kg: float
    ) -> None:
        body.add_geom(type=shape, size=[radius_m, 0, 0], fromto=ends, mass=kg)

    shoulder = trunk.add_body(pos=[0.188 * front, 0.047 * left, 0])
    shoulder.add_joint(name=f"{leg}_abduction", axis=[1, 0, 0], range=[-0.86, 0.86])
    rod(shoulder, _Geom.mjGEOM_CYLINDER, 0.045, [0, -0.02, 0, 0, 0.02, 0], 0.6)

    thigh = shoulder.add_body(pos=[0, 0.08 * left, 0])
    thigh.add_joint(name=f"{leg}_hip", axis=[0, 1, 0], range=[-0.68, 3.5])
    rod(thigh, _Geom.mjGEOM_CYLINDER, 0.045, [0, -0.04 * left, 0, 0, 0, 0], 0.7)
    rod(thigh, _Geom.mjGEOM_CAPSULE, 0.016, [0, 0, 0, *down], 0.25)

    calf = thigh.add_body(pos=down)
    calf.add_joint(name=f"{leg}_knee", axis=[0, 1, 0], range=[-2.8, -0.89])
    rod(calf, _Geom.mjGEOM_CAPSULE, 0.01, [0, 0, 0, *down], 0.14)
    calf.add_geom(size=[FOOT_RADIUS_M, 0, 0], pos=down, mass=0.06, contype=1)
    calf.add_site(name=leg, pos=down, size=[0.03] * 3)

    for joint, limit_nm in TORQUE_LIMITS_NM.items():
        motor = spec.add_actuator(
            target=f"{leg}_{joint}",
            trntype=mujoco.mjtTrn.mjTRN_JOINT,
            forcerange=[-limit_nm, limit_nm],
        )
        motor.set_to_position(kp=STIFFNESS_NM_PER_RAD)

"""The standard conditions: their bounds for a given model, and how they change it."""

from collections.abc import Mapping

import mujoco
import numpy as np

from covey.simulation.described.description import Ranges
from covey.simulation.robot import Parameter
from covey.simulation.scenarios import Conditions

# They shape another condition, so a search for failures has no reason to vary them.
DETAILS = {"terrain_seed": 0.0, "uphill_rad": 0.0}


def standard(model: mujoco.MjModel, base: int | None, height_m: float) -> dict[str, Parameter]:
    """A fixed base has no ground to be rough, and cannot be pushed."""
    solid = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    ranked = zip(model.geom_priority[solid], model.geom_friction[solid, 0], strict=True)
    friction = float(max(ranked, default=(0, 1.0))[1])  # as MuJoCo mixes two geoms' values
    moved = model.jnt_bodyid[model.actuator_trnid[:, 0]].min() if base is None else base
    mass_kg, stiffness = model.body_subtreemass[moved], np.median(model.actuator_gainprm[:, 0])
    found = [
        Parameter("friction", friction, min(0.03, friction), max(1.2, friction)),
        Parameter("load_kg", 0.0, 0.0, _rounded(1.5 * mass_kg)),
        Parameter("motor_strength", 1.0, 0.3, 1.3),
        Parameter("damping", 0.0, 0.0, _rounded(0.15 * stiffness)),
        Parameter("slope_deg", 0.0, 0.0, 35.0),
    ]
    if base is not None:
        found.append(Parameter("push_m_s", 0.0, 0.0, 3.0))
        found.append(Parameter("roughness_m", 0.0, 0.0, min(_rounded(0.8 * height_m), 1.0)))
    return {each.name: each for each in found}


def default_home(parameters: Mapping[str, Parameter]) -> Ranges:
    friction = parameters["friction"]
    return {"friction": (_rounded(max(0.8 * friction.nominal, friction.low)), friction.nominal)}


def default_sites(parameters: Mapping[str, Parameter]) -> dict[str, Ranges]:
    """Each standard condition alone, part of the way from its nominal value to its harsh bound."""

    def part(name: str, near: float, far: float) -> Ranges:
        each = parameters[name]
        harsh = each.low if name in ("friction", "motor_strength") else each.high
        low, high = sorted(each.nominal + (harsh - each.nominal) * np.array([near, far]))
        return {name: (_rounded(low), _rounded(high))}

    sites = {
        "slippery": part("friction", 0.8, 0.95),
        "loaded": part("load_kg", 0.2, 0.4),
        "weak": part("motor_strength", 0.3, 0.6),
        "stiff": part("damping", 0.2, 0.4),
    }
    if "push_m_s" in parameters:
        sites["sloping"] = part("slope_deg", 0.25, 0.45) | {"uphill_rad": (-3.14, 3.14)}
        sites["pushed"] = part("push_m_s", 0.3, 0.5)
        sites["rough"] = part("roughness_m", 0.2, 0.4) | {"terrain_seed": (0, 2**30)}
    return sites


def apply(model: mujoco.MjModel, given: Conditions, nominal: Conditions, carrier: int) -> None:
    """`friction` replaces that of every surface, and the load sits at the carrier's centre."""
    if given["friction"] != nominal["friction"]:
        model.geom_friction[:, 0] = model.pair_friction[:, :2] = given["friction"]
    model.dof_damping[model.jnt_dofadr[model.actuator_trnid[:, 0]]] += given["damping"]
    model.actuator_gainprm[:, 0] *= given["motor_strength"]
    model.actuator_biasprm[:, 1:3] *= given["motor_strength"]
    model.actuator_forcerange[:] *= given["motor_strength"]
    if given.get("roughness_m"):
        terrain = model.hfield("terrain").data
        heights = np.random.default_rng(abs(int(given["terrain_seed"]))).random(terrain.shape)
        terrain[:] = heights * given["roughness_m"]
    if given["load_kg"]:
        model.body_inertia[carrier] *= 1 + given["load_kg"] / model.body_mass[carrier] / 2
        model.body_mass[carrier] += given["load_kg"]
        mujoco.mj_setConst(model, mujoco.MjData(model))
    # A slope is a level floor under tilted gravity.
    slope, uphill = np.radians(given["slope_deg"]), given["uphill_rad"]
    up = [np.sin(slope) * np.cos(uphill), np.sin(slope) * np.sin(uphill), np.cos(slope)]
    model.opt.gravity[:] = -np.linalg.norm(model.opt.gravity) * np.array(up)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")

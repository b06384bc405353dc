"""A described robot's conditions: their bounds, its scenarios, and how they change its model."""

from collections.abc import Mapping

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.simulation.described.description import Description, Ranges
from covey.simulation.robot import Parameter
from covey.simulation.scenarios import Conditions, Scenario
from covey.simulation.terrain import tilt_gravity

# They shape another condition, so a search for failures has no reason to vary them.
_DETAILS = {"terrain_seed": 0.0, "uphill_rad": 0.0}


def standard(model: mujoco.MjModel, base: int | None, height_m: float) -> dict[str, Parameter]:
    """A fixed base has no ground to be rough, and cannot be pushed."""
    solid = np.flatnonzero(model.geom_contype | model.geom_conaffinity)
    ranked = zip(model.geom_priority[solid], model.geom_friction[solid, 0], strict=True)
    friction = float(max(ranked, default=(0, 1.0))[1])  # as MuJoCo mixes two geoms' values
    moved = model.jnt_bodyid[model.actuator_trnid[:, 0]].min() if base is None else base
    mass_kg, stiffness = model.body_subtreemass[moved], np.median(model.actuator_gainprm[:, 0])
    parameters = [
        Parameter("friction", friction, min(0.03, friction), max(1.2, friction)),
        Parameter("load_kg", 0.0, 0.0, _rounded(1.5 * mass_kg)),
        Parameter("motor_strength", 1.0, 0.3, 1.3),
        Parameter("damping", 0.0, 0.0, _rounded(0.15 * stiffness)),
        Parameter("slope_deg", 0.0, 0.0, 35.0),
    ]
    if base is not None:
        parameters.append(Parameter("push_m_s", 0.0, 0.0, 3.0))
        parameters.append(Parameter("roughness_m", 0.0, 0.0, min(_rounded(0.8 * height_m), 1.0)))
    return {parameter.name: parameter for parameter in parameters}


def resolve(
    description: Description, defaults: Mapping[str, Parameter], own: Conditions
) -> tuple[dict[str, float], dict[str, Parameter]]:
    """Every condition's nominal value, and those that have bounds, as the description has them."""
    nominal = {**{name: bounds.nominal for name, bounds in defaults.items()}, **_DETAILS, **own}
    ranges = {name: (bounds.low, bounds.high) for name, bounds in defaults.items()}
    require_known(description.conditions, nominal, "conditions")
    for name, setting in description.conditions.items():
        if setting.nominal is not None:
            nominal[name] = setting.nominal
        if setting.range:
            ranges[name] = setting.range
    for name, (low, high) in ranges.items():
        if not (0 <= low <= nominal[name] <= high and low < high):
            raise InputError(
                f"conditions.{name}: the range must hold the nominal {nominal[name]:g}, "
                "be wider than one value, and not go below zero"
            )
    if unknown := set(description.fitted) - ranges.keys():
        raise InputError(f"fitted: {min(unknown)} is not among {', '.join(ranges)}")
    return nominal, {name: Parameter(name, nominal[name], *ranges[name]) for name in ranges}


def scenarios(
    description: Description, nominal: Conditions, bounded: Mapping[str, Parameter]
) -> list[Scenario]:
    """The nominal scenario, which the description calls `home`, and then the sites."""
    first = _default_nominal(bounded) if description.home is None else description.home
    by_name = {"home": first} | (description.sites or _default_sites(bounded))
    for name, ranges in by_name.items():
        require_known(ranges, nominal, name)
        for key, (low, high) in ranges.items():
            if (bounds := bounded.get(key)) and not bounds.low <= low <= high <= bounds.high:
                raise InputError(
                    f"{name}: {key} must lie from {bounds.low:g} to {bounds.high:g}; "
                    f"narrow it, or widen conditions.{key}.range"
                )
    return [Scenario(name=name, ranges=ranges) for name, ranges in by_name.items()]


def require_known(names: Mapping[str, object], nominal: Conditions, where: str) -> None:
    if unknown := names.keys() - nominal.keys():
        raise InputError(
            f"{where}: {min(unknown)} is not among this robot's conditions, "
            f"which are {', '.join(nominal)}"
        )


def _default_nominal(parameters: Mapping[str, Parameter]) -> Ranges:
    friction = parameters["friction"]
    return {"friction": (max(round(0.8 * friction.nominal, 6), friction.low), friction.nominal)}


def _default_sites(parameters: Mapping[str, Parameter]) -> dict[str, Ranges]:
    """Each standard condition alone, part of the way from its nominal value to its harsh bound."""

    def part(name: str, near: float, far: float) -> Ranges:
        bounds = parameters[name]
        harsh = bounds.low if name in ("friction", "motor_strength") else bounds.high
        low, high = sorted(bounds.nominal + (harsh - bounds.nominal) * np.array([near, far]))
        return {name: (max(_rounded(low), bounds.low), min(_rounded(high), bounds.high))}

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


def apply(model: mujoco.MjModel, values: Conditions, nominal: Conditions, carrier: int) -> None:
    """`friction` replaces that of every surface, and the load sits at the carrier's centre."""
    if values["friction"] != nominal["friction"]:
        model.geom_friction[:, 0] = model.pair_friction[:, :2] = values["friction"]
    model.dof_damping[model.jnt_dofadr[model.actuator_trnid[:, 0]]] += values["damping"]
    model.actuator_gainprm[:, 0] *= values["motor_strength"]
    model.actuator_biasprm[:, 1:3] *= values["motor_strength"]
    model.actuator_forcerange[:] *= values["motor_strength"]
    if values.get("roughness_m"):
        terrain = model.hfield("terrain").data
        heights = np.random.default_rng(abs(int(values["terrain_seed"]))).random(terrain.shape)
        terrain[:] = heights * values["roughness_m"]
    if values["load_kg"]:
        model.body_inertia[carrier] *= 1 + values["load_kg"] / model.body_mass[carrier] / 2
        model.body_mass[carrier] += values["load_kg"]
        mujoco.mj_setConst(model, mujoco.MjData(model))
    tilt_gravity(model, values["slope_deg"], values["uphill_rad"])


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")

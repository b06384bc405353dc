"""A described robot's conditions: their bounds, its scenarios, and how they change its model."""

import math
from collections.abc import Mapping
from dataclasses import replace

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.simulation.described.description import Description, Ranges
from covey.simulation.described.floor import STEADY_TIPPING, Stance
from covey.simulation.described.motors import reading
from covey.simulation.described.motors.drives import Drives
from covey.simulation.robot import Parameter
from covey.simulation.scenarios import Conditions, Scenario
from covey.simulation.terrain import HeightField, tilt_gravity

# They shape another condition, so a search for failures has no reason to vary them.
_DETAILS = {"terrain_seed": 0.0, "uphill_rad": 0.0}
_LEAST_GRIP = 0.03
_WALK_M_S, _WIDEST_M = 1.5, 30.0
_SLOWING_PER_S = 20.0  # with no stiffness to go by, the most damping is this times the inertia
_LEAST_STEADINESS = 0.3  # of a robot that stands on a point or a line
_HARSH_WHEN_LOW = "friction", "motor_strength"
# The power of the steadiness by which each range shrinks. With these, two published policies for
# Unitree's G1 begin to fail within each default site.
_SENSITIVITY = {
    "friction": 0.15,
    "load_kg": 0.3,
    "motor_strength": 0.3,
    "slope_deg": 1.0,
    "push_m_s": 0.65,
    "roughness_m": 1.65,
}
_SCALED_GAINS = [int(mujoco.mjtGain.mjGAIN_FIXED), int(mujoco.mjtGain.mjGAIN_AFFINE)]


def standard(
    model: mujoco.MjModel, drives: Drives, stance: Stance | None, *, can_be_rough: bool
) -> dict[str, Parameter]:
    """The widest bounds that mean something. A fixed base has no stance, and cannot be pushed."""
    friction, moved = _friction(model), model.jnt_bodyid[drives.joints].min()
    mass_kg = model.body_subtreemass[model.body_rootid[moved] if stance else moved]
    stiffness = np.array([motor.stiffness for motor in drives.with_gains(model)])
    if drives.follows_position.any():
        damping = 0.15 * np.median(stiffness[drives.follows_position])
    else:
        damping = _SLOWING_PER_S / np.median(model.dof_invweight0[model.jnt_dofadr[drives.joints]])
    parameters = [
        Parameter("friction", friction, min(_LEAST_GRIP, friction), max(1.2, friction)),
        Parameter("load_kg", 0.0, 0.0, _rounded(1.5 * mass_kg)),
        Parameter("motor_strength", 1.0, 0.3, 1.3),
        Parameter("damping", 0.0, 0.0, _rounded(damping)),
        Parameter("slope_deg", 0.0, 0.0, 35.0),
    ]
    if stance:
        parameters.append(Parameter("push_m_s", 0.0, 0.0, 3.0))
    if stance and can_be_rough:
        height_m = max(stance.height_m - stance.ground_m, 0.01)
        parameters.append(Parameter("roughness_m", 0.0, 0.0, min(_rounded(0.8 * height_m), 1.0)))
    return {parameter.name: parameter for parameter in parameters}


def within_reach(
    bounded: Mapping[str, Parameter], description: Description, stance: Stance | None
) -> dict[str, Parameter]:
    """Narrow the default ranges for a robot that tips over easily, as a humanoid does.

    What a description states itself stays: a range, and every range if it names its own sites.
    """
    if stance is None or description.sites is not None or stance.is_steady:
        return dict(bounded)
    steadiness = max(stance.tipping / STEADY_TIPPING, _LEAST_STEADINESS)
    narrowed = dict(bounded)
    for name in narrowed.keys() & _SENSITIVITY.keys():
        bounds, stated = narrowed[name], description.conditions.get(name)
        if stated is None or stated.range is None:
            share = steadiness ** _SENSITIVITY[name]
            end = _rounded(bounds.nominal + share * (_harsh_end(bounds) - bounds.nominal))
            if bounds.low < end < bounds.nominal:
                narrowed[name] = replace(bounds, low=end)
            elif bounds.nominal < end < bounds.high:
                narrowed[name] = replace(bounds, high=end)
    return narrowed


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
    description: Description,
    nominal: Conditions,
    bounded: Mapping[str, Parameter],
    reachable: Mapping[str, Parameter],
) -> list[Scenario]:
    """The nominal scenario, which the description calls `home`, and then the sites."""
    first = _default_nominal(bounded) if description.home is None else description.home
    by_name = {"home": first} | (description.sites or _default_sites(reachable))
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


def _harsh_end(bounds: Parameter) -> float:
    return bounds.low if bounds.name in _HARSH_WHEN_LOW else bounds.high


def _default_nominal(parameters: Mapping[str, Parameter]) -> Ranges:
    friction = parameters["friction"]
    return {"friction": (max(round(0.8 * friction.nominal, 6), friction.low), friction.nominal)}


def _default_sites(parameters: Mapping[str, Parameter]) -> dict[str, Ranges]:
    """Each standard condition alone, part of the way from its nominal value to its harsh bound."""

    def part(name: str, near: float, far: float) -> Ranges:
        bounds = parameters[name]
        reach = _harsh_end(bounds) - bounds.nominal
        low, high = sorted(bounds.nominal + reach * np.array([near, far]))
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
    if "roughness_m" in parameters:
        sites["rough"] = part("roughness_m", 0.2, 0.4) | {"terrain_seed": (0, 2**30)}
    return sites


def apply(
    model: mujoco.MjModel, values: Conditions, modelled: Conditions, drives: Drives, carrier: int
) -> None:
    """At the values of the model's own file, `modelled`, nothing changes."""
    if values["friction"] != modelled["friction"]:
        surfaces = model.geom_friction[:, 0], model.pair_friction[:, :2], model.opt.o_friction[:2]
        for friction in surfaces:
            friction[:] = friction / modelled["friction"] * values["friction"]
    model.dof_damping[model.jnt_dofadr[drives.joints[drives.on_joint]]] += values["damping"]
    tendons = [axis.id for axis in drives.axes if axis.kind == "tendon"]
    model.tendon_damping[tendons] += values["damping"]
    if values["motor_strength"] != 1:
        _scale_motors(model, values["motor_strength"])
    if values.get("roughness_m"):
        terrain, side = model.hfield("terrain").data, HeightField().points
        tile = np.random.default_rng(abs(int(values["terrain_seed"]))).random((side, side))
        repeated = (np.arange(len(terrain)) - (len(terrain) - side) // 2) % side
        terrain[:] = tile[np.ix_(repeated, repeated)] * values["roughness_m"]
    if values["load_kg"]:
        share = values["load_kg"] / model.body_mass[carrier]
        model.body_inertia[carrier] *= 1 + share / 2
        model.body_gravcomp[carrier] /= 1 + share  # a controller does not know of the load
        model.body_mass[carrier] += values["load_kg"]
        mujoco.mj_setConst(model, mujoco.MjData(model))
    tilt_gravity(model, values["slope_deg"], values["uphill_rad"])


def rough_field(description: Description) -> HeightField:
    """Rough ground that is wide enough for a brisk walk to last the episode."""
    usual, contract = HeightField(), description.contract
    walk_m = min(_WALK_M_S * (contract.episode_steps or 0) / contract.control_hz, _WIDEST_M)
    tiles = max(math.ceil(walk_m / usual.half_width_m - 1e-9), 1)
    return usual._replace(
        points=tiles * (usual.points - 1) + 1, half_width_m=tiles * usual.half_width_m
    )


def _friction(model: mujoco.MjModel) -> float:
    """The greatest of what wins when MuJoCo mixes two geoms' values. A caster's does not count."""
    if model.opt.enableflags & mujoco.mjtEnableBit.mjENBL_OVERRIDE:
        return float(model.opt.o_friction[0])
    solid = (model.geom_contype | model.geom_conaffinity) != 0
    ranked = [*zip(model.geom_priority[solid], model.geom_friction[solid, 0], strict=True)]
    fixed = model.body_treeid[model.geom_bodyid] < 0
    on_ground = fixed[model.pair_geom1] | fixed[model.pair_geom2]
    ranked += [(math.inf, friction) for friction in model.pair_friction[on_ground, 0]]
    return float(max((pair for pair in ranked if pair[1] >= _LEAST_GRIP), default=(0, 1.0))[1])


def _scale_motors(model: mujoco.MjModel, strength: float) -> None:
    """Every linear actuator gives this share of its force, whether or not the contract names it."""
    for actuator in range(model.nactuator):
        is_linear = model.actuator_gaintype[actuator] in _SCALED_GAINS
        if is_linear or reading.controls_offered(model, actuator):
            model.actuator_gainprm[actuator, : 3 if is_linear else 1] *= strength
            model.actuator_biasprm[actuator, :3] *= strength
            model.actuator_forcerange[actuator] *= strength
    model.jnt_actfrcrange[:] *= strength
    model.tendon_actfrcrange[:] *= strength


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")

"""Make a model's actuators what the contract asks for, and leave them alone where they are.

Each actuator of the contract gets one of the model's to drive. That one is kept as it is, or has
its gains set, or is converted to another kind of control. A joint that has none is given one.
"""

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.core.policy.contract import Actuator
from covey.core.values import Array
from covey.simulation.described.description import Description, Motor
from covey.simulation.described.motors import reading
from covey.simulation.described.motors.reading import Axis, Control

_SAME_GAIN = 1e-5  # relative; a contract pins six digits
_STABLE = 1.0  # explicit damping is unstable past 2, and the bound tries only a few poses
_POSES = 8
_Integrator, _Obj = mujoco.mjtIntegrator, mujoco.mjtObj
_EXPLICIT = {int(_Integrator.mjINT_EULER): "Euler", int(_Integrator.mjINT_RK4): "RK4"}


@dataclass(frozen=True)
class MotorRequest:
    """All that the description says of one joint's motor, or one tendon's."""

    name: str
    control: Control
    axis: Axis
    named: int | None  # the model's actuator, if the contract names it and not its joint
    stated: Motor


@dataclass(frozen=True)
class FittedMotors:
    drivers: tuple[int, ...]  # the model's actuator for each request
    changes: tuple[str, ...]  # what differs from the model's file, in words


def requests_of(model: mujoco.MjModel, description: Description) -> list[MotorRequest]:
    """One for each of the contract's actuators, and then one for each held joint."""
    actuators = description.contract.actuators
    located = [_locate(model, actuator.name) for actuator in actuators]
    if len({axis for axis, _ in located}) < len(located):
        raise InputError("contract.actuators names one joint twice")
    names = [axis.name(model) for axis, _ in located]
    for motor in description.motors:
        if not any(fnmatchcase(name, motor.joints) for name in names):
            raise InputError(f"motors: {motor.joints} matches none of {', '.join(names)}")
    requests = [
        MotorRequest(name, actuator.control, axis, named, _stated(name, actuator, description))
        for name, actuator, (axis, named) in zip(names, actuators, located, strict=True)
    ]
    for held in description.held:
        axis = Axis("joint", int(mujoco.mj_name2id(model, _Obj.mjOBJ_JOINT, held.name)))
        taken = any(request.axis == axis for request in requests)
        if axis.id < 0 or taken or model.jnt_type[axis.id] == mujoco.mjtJoint.mjJNT_FREE:
            raise InputError(f"held: {held.name} must be a joint that is not in contract.actuators")
        stated = Motor(stiffness=held.stiffness, damping=held.damping)
        requests.append(MotorRequest(held.name, "position", axis, None, stated))
    return requests


def set_armatures(spec: mujoco.MjSpec, requests: list[MotorRequest]) -> None:
    for request in requests:
        if request.stated.armature is not None:
            _element(spec, request).armature = request.stated.armature


def fit_motors(
    spec: mujoco.MjSpec, model: mujoco.MjModel, requests: list[MotorRequest]
) -> FittedMotors:
    """Change `spec`, of which `model` is the compiled form, to serve the requests."""
    if model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_ACTUATION:
        raise InputError('the model disables its actuators; remove <flag actuation="disable"/>')
    kept = [_suitable(model, request) for request in requests]
    wanted = [_gains(model, *pair) for pair in zip(requests, kept, strict=True)]
    changed = np.array(
        [
            driver is None or gains != _modelled_gains(model, request)
            for request, driver, gains in zip(requests, kept, wanted, strict=True)
        ]
    )
    too_stiff = changed & (_damping_per_step(model, requests, wanted) > _STABLE)
    drivers, changes = [], dict[str, list[str]]()
    for index, (request, driver) in enumerate(zip(requests, kept, strict=True)):
        if driver is None:
            driver = _convert(spec, model, request, wanted[index], stiff=too_stiff[index])
            changes.setdefault(f"{request.control} motors made for", []).append(request.name)
        else:
            if changed[index]:
                _set_gains(spec, model, request, driver, wanted[index])
                changes.setdefault("gains set for", []).append(request.name)
            if limit := request.stated.torque_limit:
                _limit_kept(spec, model, request, driver, limit, stiff=too_stiff[index])
        drivers.append(driver)
    notes = [f"{change} {_listed(names)}" for change, names in changes.items()]
    if too_stiff.any() and (explicit := _EXPLICIT.get(int(spec.option.integrator))):
        spec.option.integrator = _Integrator.mjINT_IMPLICITFAST
        notes.append(f"the integrator is implicitfast, since these gains chatter with {explicit}")
    return FittedMotors(tuple(drivers), tuple(notes))


def _locate(model: mujoco.MjModel, name: str) -> tuple[Axis, int | None]:
    """By the name of a joint, or else of an actuator, or else of a tendon."""
    joint, actuator, tendon = (
        int(mujoco.mj_name2id(model, kind, name))
        for kind in (_Obj.mjOBJ_JOINT, _Obj.mjOBJ_ACTUATOR, _Obj.mjOBJ_TENDON)
    )
    if joint >= 0 and model.jnt_type[joint] != mujoco.mjtJoint.mjJNT_FREE:
        return Axis("joint", joint), None
    if actuator < 0 and tendon < 0:
        movable = np.flatnonzero(model.jnt_type != mujoco.mjtJoint.mjJNT_FREE)
        names = ", ".join(model.joint(joint).name for joint in movable)
        raise InputError(f"contract.actuators: {name} is not among the model's joints: {names}")
    axis = reading.axis_of(model, actuator) if actuator >= 0 else Axis("tendon", tendon)
    if axis is None or not axis.joints(model):
        raise InputError(
            f"contract.actuators: {name} acts through a site, a body, a free joint or a spatial "
            "tendon, so no joint position belongs to it; drive a hinge, a slide or a fixed tendon"
        )
    if actuator >= 0 and actuator not in reading.actuators_on(model, axis):
        raise InputError(
            f"contract.actuators: {name} is in a group that actuatorgroupdisable turns off; "
            "enable the group, or name another actuator"
        )
    if not axis.name(model):
        raise InputError(f"contract.actuators: the {axis.kind} of {name} has no name; name it")
    return axis, actuator if actuator >= 0 else None


def _stated(name: str, actuator: Actuator, description: Description) -> Motor:
    values: dict[str, Any] = {}
    for motor in description.motors:
        if fnmatchcase(name, motor.joints):
            values |= motor.model_dump(exclude_none=True)
    for gain, value in ("stiffness", actuator.stiffness), ("damping", actuator.damping):
        if value is not None and values.setdefault(gain, value) != value:
            raise InputError(
                f"{name} has the {gain} {value:g} in the contract and {values[gain]:g} in "
                "[[motors]]; state it in one place"
            )
    return Motor(**values)


def _candidates(model: mujoco.MjModel, request: MotorRequest) -> list[int]:
    if request.named is not None:
        return [request.named]
    actuators = reading.actuators_on(model, request.axis)
    return sorted(actuators, key=lambda actuator: model.actuator(actuator).name != request.name)


def _suitable(model: mujoco.MjModel, request: MotorRequest) -> int | None:
    """The model's actuator that already takes this kind of target."""
    for actuator in _candidates(model, request):
        unwanted = _integrates(model, actuator) and request.stated.stiffness == 0
        if request.control in reading.controls_offered(model, actuator) and not unwanted:
            return actuator
    return None


def _modelled_gains(model: mujoco.MjModel, request: MotorRequest) -> tuple[float, float]:
    return reading.gains(model, reading.actuators_on(model, request.axis))


def _gains(model: mujoco.MjModel, request: MotorRequest, kept: int | None) -> tuple[float, float]:
    """The stiffness and damping to simulate: as stated, or else as the model has them."""
    name, control, stated = request.name, request.control, request.stated
    modelled = _modelled_gains(model, request)
    if kept is None and control != "position":
        modelled = 0.0, 0.0
    elif kept is None:
        modelled = 0.0, modelled[1]
    stiffness, damping = (
        own if value is None or math.isclose(value, own, rel_tol=_SAME_GAIN) else value
        for value, own in zip((stated.stiffness, stated.damping), modelled, strict=True)
    )
    integrates = kept is not None and _integrates(model, kept)
    if control == "position" or integrates:
        needed, gain = "stiffness", stiffness
    elif stiffness not in (0, modelled[0]):
        raise InputError(f"{name} is under {control} control, which has no stiffness; set it to 0")
    elif control == "velocity":
        needed, gain = "damping", damping
    else:
        return stiffness, damping
    if gain <= 0:
        offered = {
            other
            for actuator in _candidates(model, request)
            for other in reading.controls_offered(model, actuator)
            if other != control
        }
        keep = f', or keep its own motor with control = "{min(offered)}"' if offered else ""
        raise InputError(
            f"{name} has no {control} actuator with a {needed} above zero; "
            f"give its {needed} in contract.actuators or [[motors]]{keep}"
        )
    return stiffness, damping


def _damping_per_step(
    model: mujoco.MjModel, requests: list[MotorRequest], gains: list[tuple[float, float]]
) -> Array:
    """For each motor, a bound on the share of a velocity that explicit damping removes in a step.

    These are the Gershgorin radii of `timestep * inverse inertia * damping`, at their worst pose.
    """
    step_s, data, rng = model.opt.timestep, mujoco.MjData(model), np.random.default_rng(0)
    moments = np.zeros((len(requests), model.nv))
    for row, request, (stiffness, damping) in zip(moments, requests, gains, strict=True):
        for joint, weight in request.axis.joints(model).items():
            row[model.jnt_dofadr[joint]] = weight * max(damping + step_s * stiffness / 2, 0) ** 0.5
    hinges = model.jnt_type == mujoco.mjtJoint.mjJNT_HINGE
    ranges = np.where(model.jnt_limited[hinges, None], model.jnt_range[hinges], [-np.pi, np.pi])
    radii, solved = np.zeros(len(requests)), np.zeros_like(moments)
    for _ in range(_POSES):
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
        mujoco.mj_tendon(model, data)
        mujoco.mj_makeM(model, data)
        mujoco.mj_factorM(model, data)
        mujoco.mj_solveM(model, data, solved, moments)
        radii = np.fmax(radii, step_s * np.abs(solved @ moments.T).sum(axis=1))
        data.qpos[model.jnt_qposadr[hinges]] = rng.uniform(*ranges.T)
    return radii


def _set_gains(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    request: MotorRequest,
    driver: int,
    gains: tuple[float, float],
) -> None:
    """The driver takes over each gain that changes. Its control keeps its meaning."""
    element, squared_gear = spec.actuators[driver], reading.gear(model, driver) ** 2
    before = reading.bias(model, driver)
    after, modelled = before.copy(), _modelled_gains(model, request)
    for term in 1, 2:
        if gains[term - 1] != modelled[term - 1]:
            _clear_others(spec, model, request, driver, term)
            after[term] = -gains[term - 1] / squared_gear
    element.biastype, element.biasprm[:3] = mujoco.mjtBias.mjBIAS_AFFINE, after
    if request.control != "torque" and element.gaintype == mujoco.mjtGain.mjGAIN_FIXED:
        term = 1 if before[1] else 2
        element.gainprm[0] = model.actuator_gainprm[driver, 0] / before[term] * after[term]


def _clear_others(
    spec: mujoco.MjSpec, model: mujoco.MjModel, request: MotorRequest, driver: int, term: int
) -> None:
    """Take the stiffness (term 1) or the damping (term 2) from the axis's other actuators."""
    for actuator in reading.actuators_on(model, request.axis):
        if actuator != driver and reading.bias(model, actuator)[term]:
            spec.actuators[actuator].biasprm[term] = 0


def _convert(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    request: MotorRequest,
    gains: tuple[float, float],
    *,
    stiff: bool,
) -> int:
    """Turn an actuator of another kind into the one that is asked for, or add one."""
    driver, limits = _convertible(model, request), reading.UNLIMITED
    if driver is None:
        group = next(group for group in range(32) if reading.is_enabled(model, group))
        kind = "JOINT" if request.axis.kind == "joint" else "TENDON"
        transmission = getattr(mujoco.mjtTrn, f"mjTRN_{kind}")
        element = spec.add_actuator(target=request.name, trntype=transmission, group=group)
        element.gear[0], element.dyntype = 1.0, mujoco.mjtDyn.mjDYN_NONE
        element.damping[:] = element.armature = element.nsample = element.delay = 0
        driver = len(spec.actuators) - 1
    else:
        element, limits = spec.actuators[driver], reading.force_range(model, driver)
    for term in 1, 2:
        _clear_others(spec, model, request, driver, term)
    stiffness, damping = np.array(gains) / element.gear[0] ** 2
    gain = {"position": stiffness, "velocity": damping, "torque": 1.0}[request.control]
    if int(element.dyntype) not in reading.FILTERS:
        element.dyntype = mujoco.mjtDyn.mjDYN_NONE
    element.type, element.ctrlspec, element.actdim = mujoco.mjtActuator.mjACTUATOR_GENERAL, 0, -1
    element.gaintype, element.biastype = mujoco.mjtGain.mjGAIN_FIXED, mujoco.mjtBias.mjBIAS_AFFINE
    element.gainprm[:3], element.biasprm[:3] = [gain, 0, 0], [0, -stiffness, -damping]
    element.inheritrange, element.ctrlrange, element.actrange = 0, [0, 0], [0, 0]
    element.ctrllimited = element.actlimited = mujoco.mjtLimited.mjLIMITED_FALSE
    limits = reading.ordered(np.clip(limits, *request.axis.force_range(model)))
    if limit := request.stated.torque_limit:
        limits = -limit, limit
        _limit_axis(spec, request, limits)
    _limit(spec, request, element, limits, stiff=stiff)
    return driver


def _convertible(model: mujoco.MjModel, request: MotorRequest) -> int | None:
    """The actuator to convert, or None to add one. Raises if that would lose how it behaves."""
    candidates, name = _candidates(model, request), request.name
    linear = [actuator for actuator in candidates if reading.controls_offered(model, actuator)]
    if candidates and not linear:
        raise InputError(
            f"the actuator {reading.label(model, candidates[0])} on {name} is no linear motor or "
            f"servo, so it takes no {request.control} target; replace it in the model with a "
            "motor, position or velocity actuator"
        )
    if not linear:
        _refuse_tendon_servos(model, request)
        return None
    offered = reading.controls_offered(model, linear[0])
    if "torque" in offered and model.actuator_dyntype[linear[0]] in reading.FILTERS:
        raise InputError(
            f"the actuator {reading.label(model, linear[0])} filters its torque, which a "
            f'{request.control} servo on {name} cannot do; set control = "torque", or remove its '
            "dyntype"
        )
    return linear[0]


def _refuse_tendon_servos(model: mujoco.MjModel, request: MotorRequest) -> None:
    for actuator in range(model.nactuator):
        axis = reading.axis_of(model, actuator)
        if axis is None or request.axis.kind != "joint" or not reading.bias(model, actuator)[1]:
            continue
        if request.axis.id in axis.joints(model) and actuator in reading.actuators_on(model, axis):
            raise InputError(
                f"the actuator {reading.label(model, actuator)} moves {request.name} through "
                "a tendon, and would fight a motor on the joint; name that actuator in "
                "contract.actuators, or remove it from the model"
            )


def _limit_kept(
    spec: mujoco.MjSpec,
    model: mujoco.MjModel,
    request: MotorRequest,
    driver: int,
    limit: float,
    *,
    stiff: bool,
) -> None:
    element = spec.actuators[driver]
    if request.control == "torque":  # its range of controls is a limit too
        element.ctrllimited, element.ctrlrange = mujoco.mjtLimited.mjLIMITED_FALSE, [0, 0]
    _limit_axis(spec, request, (-limit, limit))
    _limit(spec, request, element, (-limit, limit), stiff=stiff)


def _limit(
    spec: mujoco.MjSpec,
    request: MotorRequest,
    element: mujoco.MjsActuator,
    limits: tuple[float, float],
    *,
    stiff: bool,
) -> None:
    """MuJoCo's implicit integrators drop an actuator's damping while it is at its `forcerange`.

    That is exact, but a stiff servo that gets there chatters from one limit to the other for good.
    Its limit therefore goes on the joint, where the damping stays implicit.
    """
    limited = bool(np.isfinite(limits).all())
    element.forcelimited = int(limited and not stiff)
    element.forcerange = [0, 0]
    if limited and stiff:
        _limit_axis(spec, request, limits)
    elif limited:
        element.forcerange = reading.ordered(np.array(limits) / element.gear[0])


def _limit_axis(spec: mujoco.MjSpec, request: MotorRequest, limits: tuple[float, float]) -> None:
    element = _element(spec, request)
    element.actfrclimited, element.actfrcrange = mujoco.mjtLimited.mjLIMITED_TRUE, limits


def _element(spec: mujoco.MjSpec, request: MotorRequest) -> mujoco.MjsJoint | mujoco.MjsTendon:
    return getattr(spec, request.axis.kind)(request.name)


def _integrates(model: mujoco.MjModel, actuator: int) -> bool:
    return bool(model.actuator_dyntype[actuator] == mujoco.mjtDyn.mjDYN_INTEGRATOR)


def _listed(names: list[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{len(names)} joints"

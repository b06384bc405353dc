"""The checks of `covey sim check` that look for a model whose results would be wrong.

Each returns what it found, or raises `Caution` for a warning and `InputError` for a failure.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import mujoco
import numpy as np

from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError
from covey.core.system.checkup import Caution
from covey.core.values import Array
from covey.simulation.backends.physics import FULL_STATE
from covey.simulation.described.assembly import base_of
from covey.simulation.described.floor import Stance, stance_of
from covey.simulation.described.motors import reading
from covey.simulation.described.motors.drives import Drives
from covey.simulation.described.robot import DescribedRobot
from covey.simulation.episodes import faults
from covey.simulation.episodes.closed_loop import Outcomes
from covey.simulation.episodes.effort import EffortMeter
from covey.simulation.robot import RobotKind
from covey.simulation.scenarios import Conditions

_BLOWN_UP = 100.0  # in rad/s or m/s, for a robot that is given no action
_REST_S = 5.0
_TIPPED, _COLLAPSED = 0.5, 0.4  # the cosine of a tilt, and a share of the standing height
_TOUCHING_M, _OVERLAPPING_M = 0.0005, 0.005
_MOMENTS, _PROBE_STEPS = 12, 16  # of each episode; and physics steps from each
_REVERSALS, _SHAKING = 0.4, 0.02  # a share of those steps; and rad/s or m/s from one to the next
_OFTEN, _MOSTLY = 0.25, 0.75  # shares of the moments


@dataclass(frozen=True)
class MotorLoad:
    """The share of an episode's moments in which each motor chatters, or is at its limit."""

    names: tuple[str, ...]
    chattering: Array
    saturated: Array

    def require_smooth(self, when: str) -> None:
        if names := self._past(self.chattering, _OFTEN):
            raise InputError(
                f"{when}, motors chatter from one physics step to the next: {names}; shorten "
                'timestep_s, give them armature, or set <option integrator="implicitfast"/>'
            )

    def always_saturated(self) -> str:
        """The motors that are at a torque limit most of the time, listed."""
        return self._past(self.saturated, _MOSTLY)

    def _past(self, shares: Array, most: float) -> str:
        names = [name for name, share in zip(self.names, shares, strict=True) if share > most]
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        return ", ".join(names[:4]) + more


def motor_load(robot: RobotKind, outcomes: Outcomes, conditions: Sequence[Conditions]) -> MotorLoad:
    """Step on from moments of recorded and filmed episodes.

    Chatter turns at every physics step, so the rows of a log, a few steps apart, may not show it.
    """
    assert outcomes.states is not None
    contract, drives, meter = robot.contract, _drives(robot), EffortMeter(robot, 1)
    limit, chattering, saturated = contract.action_limit or np.inf, [], []
    for given, log, states in zip(conditions, outcomes.logs, outcomes.states, strict=True):
        model = robot.model(faults.physical(given))
        data, rows = mujoco.MjData(model), np.linspace(0, len(log[ACTION]) - 1, _MOMENTS + 2)
        for row in rows[1:-1].astype(int):
            if not np.isfinite([*states[row], *log[ACTION][row]]).all():
                continue
            mujoco.mj_setState(model, data, states[row], FULL_STATE)
            data.ctrl[:] = robot.controls(contract.targets(log[ACTION][row].clip(-limit, limit)))
            probed, torques = np.empty((_PROBE_STEPS, states.shape[1])), []
            for state in probed:
                mujoco.mj_step(model, data)
                mujoco.mj_getState(model, data, state, FULL_STATE)
                torques.append(drives.torques(model, data))
            changes = np.diff(drives.motion(probed)[1], axis=0)
            reverses = (changes[1:] * changes[:-1] < 0).mean(axis=0) >= _REVERSALS
            chattering.append(reverses & (np.median(np.abs(changes), axis=0) > _SHAKING))
            saturated.append(meter.saturated(np.array(torques)).mean(axis=0) > 0.5)
    names = tuple(actuator.name for actuator in contract.actuators)
    if not chattering:
        return MotorLoad(names, *np.zeros((2, len(names))))
    return MotorLoad(names, np.mean(chattering, axis=0), np.mean(saturated, axis=0))


def targets(robot: RobotKind) -> str:
    """Can each actuator's offset be reached, within its clip, its ctrlrange and its joint?"""
    model, drives, cautions = robot.model({}), _drives(robot), []
    controllable = drives.target_range(model).T
    for actuator, axis, bounds in zip(
        robot.contract.actuators, drives.axes, controllable, strict=True
    ):
        ranges = {"its clip": actuator.clip or reading.UNLIMITED, "its ctrlrange": bounds}
        if actuator.control == "position" and axis.kind == "joint" and model.jnt_limited[axis.id]:
            ranges["its range"] = model.jnt_range[axis.id]
        for what, (low, high) in ranges.items():
            if low <= actuator.offset <= high:
                continue
            text = (
                f"{actuator.name} has the offset {actuator.offset:g}, outside {what} of "
                f"{low:.3g} to {high:.3g}; check the joints' order, signs and units"
            )
            if max(low - actuator.offset, actuator.offset - high) > abs(actuator.scale):
                raise InputError(text)  # not even an action of one gets there
            cautions.append(text)
    if cautions:
        raise Caution(cautions[0])
    return "each actuator's offset is within its joint's range"


def contacts(robot: RobotKind) -> str:
    """Does anything overlap in the start pose? It would be thrown apart, or jam a joint."""
    model = robot.model({})
    mujoco.mj_setState(model, data := mujoco.MjData(model), _start_state(robot), FULL_STATE)
    mujoco.mj_forward(model, data)
    cautions = []
    for contact in sorted(data.contact, key=lambda contact: contact.dist):
        if -contact.dist < _TOUCHING_M or min(contact.geom) < 0:
            continue
        geom, other = sorted(contact.geom, key=lambda geom: _depth(model, geom))
        first, second = model.geom_bodyid[[geom, other]]
        link, names = model.body_weldid[second], [_part(model, geom), _part(model, other)]
        is_free = model.jnt_type[model.body_jntadr[link]] == mujoco.mjtJoint.mjJNT_FREE
        is_fixed = model.body_treeid[first] < 0
        on_base = is_fixed and not is_free and model.body_treeid[model.body_parentid[link]] < 0
        if is_fixed and not on_base:
            remedy = "correct the start pose, its height_m, or where the model puts them"
        else:
            bodies = [model.body(body).name for body in (first, second)]
            exclusion = '<exclude body1="{}" body2="{}"/>'.format(*bodies)
            remedy = f"change the start pose or their shapes, or in an MJCF add {exclusion}"
        text = f"{' and '.join(names)} overlap by {-1000 * contact.dist:.1f} mm at the start"
        if on_base or -contact.dist > _OVERLAPPING_M:
            raise InputError(f"{text}; {remedy}")
        if not is_fixed:  # soft ground gives that much
            cautions.append(f"{text}; {remedy}")
    if cautions:
        raise Caution(cautions[0])
    return "nothing overlaps at the start"


def rest(robot: RobotKind) -> str:
    """With no action, does it stay up? If not, do the fall limits see that?"""
    world, contract, model = (
        robot.world(1, np.random.default_rng(0)),
        robot.contract,
        robot.model({}),
    )
    world.place(np.arange(1), {})
    if world.fallen().any():
        raise InputError("it starts past a fall limit; correct the start pose or the limits")
    drives, down_s = _drives(robot), None
    base, start = base_of(model, drives.joints[0]), _start_state(robot)
    stance = (
        None if base is None else stance_of(model, model.jnt_bodyid[base], start[1:][: model.nq])
    )
    for step in range(1, round(_REST_S * contract.control_hz) + 1):
        world.step(np.zeros((1, len(contract.actuators)), np.float32), np.ones(1, dtype=bool))
        time_s = step / contract.control_hz
        if not (np.abs(world.joints().velocity) < _BLOWN_UP).all():
            raise InputError(
                f"the simulation blows up after {time_s:.2g} s; "
                "shorten timestep_s, or give the motors armature or less stiffness"
            )
        if world.fallen().any():
            return _judge_fall(time_s, stance, drives)
        if stance and base is not None and down_s is None:
            pose, first = (
                state[1 + model.jnt_qposadr[base] :] for state in (world.states()[0], start)
            )
            if _is_down(pose, first if contract.fall_limits else None, stance):
                down_s = time_s
    if down_s is not None:
        limits = "its fall_limits miss that" if contract.fall_limits else "it has no fall_limits"
        raise InputError(
            f"it is down after {down_s:.2g} s with no action, and {limits}, so lying on the ground "
            'counts as no fall; add fall_limits on "upright" and "clearance_m"'
        )
    return "it stays up with no action"


def observations(robot: RobotKind, outcomes: Outcomes) -> str:
    """Do the values that the simulator gives fit each term's offset and clip?"""
    contract = robot.contract
    seen = np.concatenate([log[OBSERVATION] for log in outcomes.logs]) - contract.observation_offset
    low, high = contract.observation_clip
    for term in contract.observation:
        columns = contract.columns(term.name)
        values = seen[:, columns]
        if not np.isfinite(values[0]).all():
            raise InputError(f"the term {term.name} is not finite at the start; check its source")
        if term.clip and not ((low[columns] <= values) & (values <= high[columns])).any():
            raise InputError(
                f"the term {term.name} never lies within its clip of {term.clip[0]:g} to "
                f"{term.clip[1]:g}, so a policy sees nothing of it; the clip bounds the value "
                f"less its offset, which here is {np.nanmin(values):.3g} to {np.nanmax(values):.3g}"
            )
    return "each term is finite, and reaches into its clip"


def _judge_fall(time_s: float, stance: Stance | None, drives: Drives) -> str:
    text = f"it falls after {time_s:.2g} s with no action"
    if stance and not stance.is_steady:
        return f"{text}, as a robot on so narrow a stance does; its policy must balance it"
    if not drives.follows_position.any():
        return f"{text}, as it must with no position servo to hold it"
    raise Caution(f"{text}; check the motors' stiffness and the start pose")


def _is_down(pose: Array, first: Array | None, stance: Stance) -> bool:
    """Whether a base has sunk, or has tilted: from its `first` pose, or else from upright."""
    up, first_up = np.zeros(9), np.eye(3).ravel()
    mujoco.mju_quat2Mat(up, pose[3:7])
    if first is not None:
        mujoco.mju_quat2Mat(first_up, first[3:7])
    standing_m = stance.height_m - stance.ground_m
    sunk = standing_m > 0.05 and pose[2] - stance.ground_m < _COLLAPSED * standing_m
    return bool(sunk or up[6:] @ first_up[6:] < _TIPPED)


def _drives(robot: RobotKind) -> Drives:
    if isinstance(robot, DescribedRobot):
        return robot.drives
    model, actuators = robot.model({}), robot.contract.actuators
    return Drives(model, actuators, range(len(actuators)))


def _start_state(robot: RobotKind) -> Array:
    """Without the random spread, where the robot can say."""
    if isinstance(robot, DescribedRobot):
        return robot.start_state(robot.model({}))
    world = robot.world(1, np.random.default_rng(0))
    world.place(np.arange(1), {})
    return np.asarray(world.states()[0])


def _depth(model: mujoco.MjModel, geom: int) -> tuple[bool, int]:
    """What is fixed to the world sorts first, and then parents before their children."""
    body = int(model.geom_bodyid[geom])
    return bool(model.body_treeid[body] >= 0), body


def _part(model: mujoco.MjModel, geom: int) -> str:
    body = model.geom_bodyid[geom]
    name = model.body(body).name if body else ""
    return str(name or model.geom(geom).name or f"geom {geom}")

"""The physics state in which a described robot's episodes begin."""

from collections.abc import Mapping, Sequence

import mujoco
import numpy as np

from covey.core.policy.contract import Actuator
from covey.core.values import Array
from covey.simulation.backends.physics import FULL_STATE
from covey.simulation.described.motors import reading
from covey.simulation.described.motors.drives import Drives


class StartPose:
    """Joints under position control start at their offsets, and `placed` ones where it says.

    A passive joint that an equality ties to another, as a URDF's mimic does, starts where that
    puts it. An actuator with a state starts with the one that holds its joint still.
    """

    def __init__(
        self,
        model: mujoco.MjModel,
        drives: Drives,
        actuators: Sequence[Actuator],
        placed: Mapping[int, float],
    ) -> None:
        self.positions: dict[int, float] = {}  # by their column of the state
        for axis, actuator in zip(drives.axes, actuators, strict=True):
            if actuator.control == "position" and axis.kind == "tendon":
                self.positions |= _tendon_at(model, axis, actuator.offset)
        for axis, actuator in zip(drives.axes, actuators, strict=True):
            if actuator.control == "position" and axis.kind == "joint":
                self.positions[_column(model, axis.id)] = actuator.offset
        self.positions |= {_column(model, joint): value for joint, value in placed.items()}
        hinges = model.jnt_type[drives.joints] == mujoco.mjtJoint.mjJNT_HINGE
        scales = [actuator.scale for actuator in actuators]
        self.per_spread = np.where(drives.follows_position, scales, hinges) * drives.on_joint
        driven = {*drives.joints[drives.on_joint].tolist(), *placed}
        self._ties = _ties(model, driven)
        self._activations = _activations(model)
        mujoco.mj_getState(model, mujoco.MjData(model), rest := _empty(model), FULL_STATE)
        self._rest = rest

    def state(self, model: mujoco.MjModel) -> Array:
        """For a model that may differ from the first in where its loose bodies lie."""
        state = self._rest.copy()
        state[1 : 1 + model.nq] = model.qpos0
        state[list(self.positions)] = list(self.positions.values())
        self.settle(state[None])
        return state

    def settle(self, states: Array) -> None:
        """Bring the tied joints and the activations of states [n, state] in line with the rest."""
        rest = self._rest
        for follower, leader, polynomial in self._ties:
            moved = states[:, leader] - rest[leader]
            states[:, follower] = rest[follower] + np.polyval(polynomial, moved)
        self.activate(states)

    def activate(self, states: Array) -> None:
        """Give each servo that has a state the one that asks for its joint's present position."""
        for column, positions, weights in self._activations:
            states[:, column] = states[:, positions] @ weights


def _empty(model: mujoco.MjModel) -> Array:
    return np.empty(mujoco.mj_stateSize(model, FULL_STATE))


def _column(model: mujoco.MjModel, joint: int) -> int:
    return 1 + int(model.jnt_qposadr[joint])


def _tendon_at(model: mujoco.MjModel, axis: reading.Axis, length: float) -> dict[int, float]:
    """The least move of its joints that gives a fixed tendon this length."""
    joints = axis.joints(model)
    columns, weights = [_column(model, joint) for joint in joints], np.array([*joints.values()])
    rest = model.qpos0[np.array(columns) - 1]
    moved = rest + np.linalg.pinv(weights[None])[:, 0] * (length - weights @ rest)
    return dict(zip(columns, moved.tolist(), strict=True))


def _ties(model: mujoco.MjModel, driven: set[int]) -> list[tuple[int, int, Array]]:
    """Each follower's column, its leader's and their polynomial, with leaders first."""
    active = (model.eq_type == mujoco.mjtEq.mjEQ_JOINT) & model.eq_active0.astype(bool)
    off = mujoco.mjtDisableBit.mjDSBL_EQUALITY | mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
    if model.opt.disableflags & off:
        return []
    waiting, placed, ties = np.flatnonzero(active & (model.eq_obj2id >= 0)).tolist(), {*driven}, []
    for _ in range(len(waiting)):
        for equality in waiting:
            first, second = int(model.eq_obj1id[equality]), int(model.eq_obj2id[equality])
            offset, slope, *curved = model.eq_data[equality, :5]
            if second in placed and first not in placed:
                follower, leader, polynomial = first, second, [*curved[::-1], slope, offset]
            elif first in placed and second not in placed and slope and not any(curved):
                follower, leader, polynomial = second, first, [1 / slope, -offset / slope]
            else:
                continue
            placed.add(follower)
            ties.append((_column(model, follower), _column(model, leader), np.array(polynomial)))
    return ties


def _activations(model: mujoco.MjModel) -> list[tuple[int, Array, Array]]:
    """For each servo whose state is a position: that state's column, as a sum of others."""
    activations = []
    for actuator in np.flatnonzero(model.actuator_actnum == 1).tolist():
        axis, is_servo = reading.axis_of(model, actuator), reading.bias(model, actuator)[1] < 0
        is_fixed = model.actuator_gaintype[actuator] == mujoco.mjtGain.mjGAIN_FIXED
        if axis and is_servo and is_fixed and reading.controls_offered(model, actuator):
            joints = axis.joints(model)
            per_position = reading.control_per_target(model, actuator, "position")
            activations.append(
                (
                    1 + model.nq + model.nv + int(model.actuator_actadr[actuator]),
                    np.array([_column(model, joint) for joint in joints], dtype=int),
                    per_position * np.array([*joints.values()]),
                )
            )
    return activations

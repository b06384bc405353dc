"""The contract's actuators in a compiled model: their controls, gains, limits and torques."""

from collections.abc import Sequence

import mujoco
import numpy as np

from covey.core.policy.contract import Actuator
from covey.core.values import Array
from covey.simulation.described.motors import reading


class Drives:
    """Each array that it takes or gives has a column for each of the contract's actuators.

    `drivers` are the model's actuators that follow the targets. The others get a control of zero,
    as in plain MuJoCo, unless `hold` gives them another.
    """

    def __init__(
        self, model: mujoco.MjModel, actuators: Sequence[Actuator], drivers: Sequence[int]
    ) -> None:
        self.drivers = np.array(drivers)
        self.axes = [axis for driver in drivers if (axis := reading.axis_of(model, driver))]
        self._actuators = tuple(actuators)
        self._groups = [reading.actuators_on(model, axis) for axis in self.axes]
        self._controls, self._idle = model.actuator_ctrladr[self.drivers], np.zeros(model.nu)
        self._per_target = np.array(
            [
                reading.control_per_target(model, driver, actuator.control)
                for driver, actuator in zip(drivers, actuators, strict=True)
            ]
        )
        self.follows_position = np.array([motor.control == "position" for motor in actuators])
        self.on_joint = np.array([axis.kind == "joint" for axis in self.axes])
        self.joints = np.array([next(iter(axis.joints(model))) for axis in self.axes])  # the first
        self._nq = model.nq
        self._tendons = {
            index: _tendon_terms(model, axis)
            for index, axis in enumerate(self.axes)
            if axis.kind == "tendon"
        }
        self._positions, self._dofs = model.jnt_qposadr[self.joints], model.jnt_dofadr[self.joints]
        self.has_formula = self._is_plain(model)

    def hold(self, model: mujoco.MjModel, joint: int, position: float) -> None:
        """Let the position servos that the contract does not name keep this joint there."""
        axis = reading.Axis("joint", joint)
        for actuator in reading.actuators_on(model, axis) if axis not in self.axes else ():
            if "position" in reading.controls_offered(model, actuator):
                per_target = reading.control_per_target(model, actuator, "position")
                self._idle[model.actuator_ctrladr[actuator]] = per_target * position

    def controls(self, targets: Array) -> Array:
        """MuJoCo's controls [..., nu] for targets [..., actuators]."""
        controls = np.empty((*targets.shape[:-1], len(self._idle)))
        controls[...] = self._idle
        controls[..., self._controls] = targets * self._per_target
        return controls

    def motion(self, states: Array) -> tuple[Array, Array]:
        """The positions and velocities in physics states [n, state]. A tendon's is its length."""
        positions, velocities = states[:, 1:], states[:, 1 + self._nq :]
        position, velocity = positions[:, self._positions], velocities[:, self._dofs]
        for index, (columns, dofs, weights) in self._tendons.items():
            position[:, index] = positions[:, columns] @ weights
            velocity[:, index] = velocities[:, dofs] @ weights
        return position, velocity

    def with_gains(self, model: mujoco.MjModel) -> tuple[Actuator, ...]:
        """The contract's actuators, each stating the gains that this model simulates."""
        pinned = []
        for actuator, group in zip(self._actuators, self._groups, strict=True):
            gains = zip(("stiffness", "damping"), reading.gains(model, group), strict=True)
            unstated = {
                gain: max(0.0, float(f"{value:.6g}"))
                for gain, value in gains
                if getattr(actuator, gain) is None
            }
            pinned.append(actuator.model_copy(update=unstated))
        return tuple(pinned)

    def target_range(self, model: mujoco.MjModel) -> Array:
        """[2, actuators]: the targets beyond which MuJoCo clamps the control."""
        ranges = np.array([reading.control_range(model, driver) for driver in self.drivers])
        return np.sort(ranges.T / self._per_target, axis=0)

    def torque_range(self, model: mujoco.MjModel) -> Array:
        """[2, actuators]: the least and the most that each joint's actuators give together."""
        ranges = []
        for axis, driver, group in zip(self.axes, self.drivers, self._groups, strict=True):
            working = [
                other for other in group if other == driver or reading.bias(model, other).any()
            ]
            total = np.sum([reading.force_range(model, actuator) for actuator in working], axis=0)
            ranges.append(np.clip(total, *axis.force_range(model)))
        return np.array(ranges).T

    def coefficients(self, model: mujoco.MjModel) -> Array:
        """[7, actuators]: what `formula` needs to know about this model."""
        drivers, joints = self.drivers, self.joints
        gear = model.actuator_gear[drivers, 0]
        biased = model.actuator_biastype[drivers] == mujoco.mjtBias.mjBIAS_AFFINE
        stiffness, damping = -model.actuator_biasprm[drivers, 1:3].T * biased * gear**2
        per_target = model.actuator_gainprm[drivers, 0] * self._per_target * gear
        targets = _ranges(model.actuator_ctrllimited, model.actuator_ctrlrange, drivers)
        forces = _ranges(model.actuator_forcelimited, model.actuator_forcerange, drivers)
        torques = np.sort(forces * gear, axis=0)
        torques = torques.clip(*_ranges(model.jnt_actfrclimited, model.jnt_actfrcrange, joints))
        targets = np.sort(targets / self._per_target, axis=0)
        return np.vstack([stiffness, damping, per_target, targets, torques])

    def formula(
        self, coefficients: Array, targets: Array, position: Array, velocity: Array
    ) -> Array:
        """The torques that `torques` would give, for many slots at once. Needs `has_formula`."""
        stiffness, damping, per_target, lowest, highest, least, most = coefficients
        targets = np.clip(targets, lowest, highest)
        pull = np.where(
            self.follows_position, stiffness * (targets - position), per_target * targets
        )
        return np.asarray(np.clip(pull - damping * velocity, least, most))

    def torques(self, model: mujoco.MjModel, data: mujoco.MjData) -> Array:
        """What all the actuators give each joint or tendon, after `mj_forward`."""
        torques: Array = data.qfrc_actuator[self._dofs]
        for index in self._tendons:
            outputs = model.actuator_outadr[self._groups[index]]
            torques[index] = data.actuator_force[outputs] @ model.actuator_gear[outputs, 0]
        return torques

    def _is_plain(self, model: mujoco.MjModel) -> bool:
        """Whether each joint has one linear actuator with no state, and nothing else moves it."""
        drivers = self.drivers
        if not self.on_joint.all() or any(len(group) > 1 for group in self._groups):
            return False
        return bool(
            (model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT).all()
            and (model.actuator_ctrlnum == 1).all()
            and (model.actuator_gaintype[drivers] == mujoco.mjtGain.mjGAIN_FIXED).all()
            and not any(reading.bias(model, driver)[0] for driver in drivers)
            and not (model.na or model.nhistory or model.jnt_actgravcomp.any())
            and not model.opt.disableflags & mujoco.mjtDisableBit.mjDSBL_CLAMPCTRL
        )


def _tendon_terms(model: mujoco.MjModel, axis: reading.Axis) -> tuple[Array, Array, Array]:
    """The positions and the velocities that it sums, and their weights."""
    weights = axis.joints(model)
    joints = list(weights)
    return model.jnt_qposadr[joints], model.jnt_dofadr[joints], np.array(list(weights.values()))


def _ranges(limited: Array, ranges: Array, rows: Array) -> Array:
    return np.where(limited[rows, None], ranges[rows], reading.UNLIMITED).T

"""How hard a policy works the motors, sampled at the end of each control step."""

from dataclasses import dataclass

import numpy as np

from covey.core.values import Array
from covey.simulation.robot import Joints, RobotKind

SATURATED = 0.95  # of a motor's torque limit


@dataclass(frozen=True)
class Effort:
    """One value for each episode, over the steps before it fell."""

    power_w: Array  # the mean of |torque x velocity|, summed over the joints
    jerk: Array  # root mean square of the second difference of the joint targets
    torque_nm: Array  # root mean square, of the joint that has the most
    saturation: Array  # the share of steps with a motor at its limit


class EffortMeter:
    def __init__(self, robot: RobotKind, slots: int) -> None:
        contract, limits = robot.contract, robot.torque_range()
        # A motor that pulls only one way is not at its limit when it rests.
        self._limits_nm = np.where(limits == 0, [[-np.inf], [np.inf]], SATURATED * limits)
        self._targets = contract.targets
        self._action_limit = contract.action_limit or np.inf
        self._rows: list[tuple[Array, Array, Array, Array]] = []
        self._slots = slots

    def add(self, action: Array, joints: Joints, active: Array) -> None:
        self._rows.append((action, joints.torque, joints.velocity, active.copy()))

    def saturated(self, torque: Array) -> Array:
        """Which of these torques [..., actuators] are at a limit."""
        least, most = self._limits_nm
        return np.asarray((torque <= least) | (torque >= most))

    def read(self) -> Effort:
        if not self._rows:
            return Effort(*np.zeros((4, self._slots)))
        action, torque, velocity, active = map(np.stack, zip(*self._rows, strict=True))
        active &= np.isfinite(torque * velocity * action).all(axis=2)
        targets = self._targets(action.clip(-self._action_limit, self._action_limit))
        saturated = np.asarray(self.saturated(torque).any(axis=2, keepdims=True))
        return Effort(
            power_w=_mean(np.abs(torque * velocity), active).sum(axis=1),
            jerk=np.sqrt(_mean(np.diff(targets, 2, axis=0) ** 2, active[2:]).mean(axis=1)),
            torque_nm=np.sqrt(_mean(torque**2, active).max(axis=1)),
            saturation=_mean(saturated, active)[:, 0],
        )


def _mean(values: Array, active: Array) -> Array:
    """[slots, columns] from values [steps, slots, columns], over each slot's active steps."""
    total = values.sum(axis=0, where=active[..., None], dtype=float)
    return np.asarray(total / np.maximum(active.sum(axis=0), 1)[:, None])

"""A model's joints, and the orders in which configurations count them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import mujoco
import numpy as np

from covey.core.errors import InputError, give

_LEGS = "FR", "FL", "RR", "RL"
_ARM = "shoulder_pitch", "shoulder_roll", "shoulder_yaw", "elbow"
# The motors of Unitree's SDK, for the robots whose models list their joints in another order.
_SDK_ORDERS = {
    "Unitree's quadrupeds": [
        *(f"{leg}_{part}_joint" for leg in _LEGS for part in ("hip", "thigh", "calf")),
        *(f"{leg}_foot_joint" for leg in _LEGS),
    ],
    "Unitree's quadrupeds on wheels": [
        *(f"{leg}_{part}_joint" for leg in _LEGS for part in ("hip", "thigh", "calf")),
        *(f"{leg}_wheel_joint" for leg in _LEGS),
    ],
    "Unitree's H1": [
        f"{name}_joint"
        for name in (
            *("right_hip_roll", "right_hip_pitch", "right_knee"),
            *("left_hip_roll", "left_hip_pitch", "left_knee"),
            *("torso", "left_hip_yaw", "right_hip_yaw", "not_use", "left_ankle", "right_ankle"),
            *(f"{side}_{part}" for side in ("right", "left") for part in _ARM),
        )
    ],
}
REORDER = give("use the model that the policy was trained on, or list its joints with {}", "joints")


@dataclass(frozen=True)
class ModelJoints:
    names: list[str]  # hinges and slides, in the model's order
    motors: list[str]  # in the order of their actuators; all of them if the model has none
    sensors: dict[str, int]  # each one's width
    given: Sequence[str] = ()  # the order that the user says the configuration counts in

    @classmethod
    def of(cls, model: mujoco.MjModel, given: Sequence[str] = ()) -> Self:
        movable = np.flatnonzero(model.jnt_type != mujoco.mjtJoint.mjJNT_FREE)
        names = [model.joint(joint).name for joint in movable]
        if "" in names:
            raise InputError("a joint of the model has no name; name it")
        for name, count in Counter(given).items():
            if name not in names or count > 1:
                raise InputError(f"--joints: {name} must be once among {', '.join(names)}")
        driven = model.actuator_trnid[model.actuator_trntype == mujoco.mjtTrn.mjTRN_JOINT, 0]
        motors = list(dict.fromkeys(model.joint(joint).name for joint in driven))
        sensors = map(model.sensor, range(model.nsensor))
        widths = {sensor.name: int(sensor.dim[0]) for sensor in sensors}
        return cls(names, motors or names, widths, given)

    def in_sdk_order(self, numbers: Sequence[int], key: str) -> tuple[list[str], str]:
        """The joints that have these motor numbers in Unitree's SDK, and what that assumes."""
        if len(set(numbers)) < len(numbers):
            raise InputError(f"{key} names a motor twice; correct it")
        order, assumed = self._sdk_order(numbers)
        for number in numbers:
            if order.get(number) not in self.names:
                raise InputError(
                    f"{key} has motor {number}, and the model's {len(self.motors)} motors "
                    "do not include it",
                    REORDER,
                )
        return [order[number] for number in numbers], assumed

    def _sdk_order(self, numbers: Sequence[int]) -> tuple[dict[int, str], str]:
        for robots, order in _SDK_ORDERS.items():
            if not self.given and set(self.motors) <= set(order):
                return dict(enumerate(order)), f"Motors are numbered as in the SDK of {robots}."
        motors = self.given or self.motors
        source = "--joints" if self.given else "the model"
        assumed = f"Motors are numbered as in {source}, from {motors[0]} to {motors[-1]}"
        if len(numbers) == len(motors) <= max(numbers):  # as on the G1 with 23 joints
            gaps = ", skipping the numbers that the file does not use."
            return dict(zip(sorted(numbers), motors, strict=True)), assumed + gaps
        return dict(enumerate(motors)), assumed + "."

"""Logged signals: the names that Covey knows, and how a log of any length is read."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from covey.core.values import Array

ORIENTATION = "orientation"  # a quaternion, w first
ANGULAR_VELOCITY = "angular_velocity_rad_s"  # of the base, as an IMU reads it
ACCELERATION = "acceleration_m_s2"  # as an IMU reads it, with gravity
JOINT_POSITION = "joint_position_rad"  # measured, one value for each joint
JOINT_VELOCITY = "joint_velocity_rad_s"  # measured, in the same order
JOINT_TORQUE = "joint_torque_nm"  # that each motor gives
JOINT_TARGET = "joint_target_rad"  # the position that each joint was commanded to take
CONTACT_FORCE = "contact_force_n"  # one value for each foot or pad
WRENCH = "wrench"  # force in newtons, then torque in newton metres
ODOMETRY = "odometry_m"  # the base's x and y
LINEAR_VELOCITY = "linear_velocity_m_s"  # of the base, in the world's frame
VELOCITY_COMMAND = "velocity_command"  # forward, sideways and turning
PLACE = "place_deg"  # latitude and longitude


@dataclass(frozen=True)
class Signal:
    """Consecutive rows of one channel."""

    time_s: Array  # float64 [rows], rising; since 1970 in UTC, or from any start if undated
    values: Array  # float32 [rows, width]; NaN where a value is missing


@dataclass(frozen=True)
class Extent:
    rows: int
    width: int
    start_s: float
    end_s: float


class Signals(Protocol):
    @property
    def channels(self) -> Mapping[str, Extent]: ...

    def blocks(
        self, channel: str, start_s: float = -math.inf, end_s: float = math.inf
    ) -> Iterator[Signal]:
        """The rows with `start_s <= time < end_s`, in blocks of bounded size. None is empty."""


def read(log: Signals, channel: str, start_s: float = -math.inf, end_s: float = math.inf) -> Signal:
    """A stretch that fits in memory."""
    blocks = list(log.blocks(channel, start_s, end_s))
    nothing = np.zeros((0, log.channels[channel].width), np.float32)
    return Signal(
        np.concatenate([np.zeros(0), *(block.time_s for block in blocks)]),
        np.concatenate([nothing, *(block.values for block in blocks)]),
    )

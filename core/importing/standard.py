"""What the standard ROS 2 messages mean."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from covey.core import signals
from covey.core.episode import task_label
from covey.core.importing.decoding import UndecodableError, pick
from covey.core.importing.mapping import channel_name
from covey.core.importing.storage import Topic
from covey.core.package.records import EPISODE_END, EPISODE_START, Command, Marker
from covey.core.policy.rotations import to_world

OURS = "/covey/"  # under it, a topic's last part is its channel or its marker's kind
HEIGHT = "height_m"

Rows: TypeAlias = dict[str, list[float]]

_NUMBERS = "Bool", "Float32", "Float64", *(f"{u}Int{b}" for u in ("", "U") for b in (8, 16, 32, 64))
# Messages that become a channel named after their topic, with the fields that it holds.
_PLAIN = {
    **{f"std_msgs/msg/{kind}{many}": "data" for kind in _NUMBERS for many in ("", "MultiArray")},
    "geometry_msgs/msg/PoseStamped": "pose",
    "geometry_msgs/msg/Vector3Stamped": "vector",
    "sensor_msgs/msg/BatteryState": "voltage current percentage",
    "sensor_msgs/msg/FluidPressure": "fluid_pressure",
    "sensor_msgs/msg/Illuminance": "illuminance",
    "sensor_msgs/msg/Joy": "axes buttons",
    "sensor_msgs/msg/LaserScan": "ranges",
    "sensor_msgs/msg/MagneticField": "magnetic_field",
    "sensor_msgs/msg/Range": "range",
    "sensor_msgs/msg/Temperature": "temperature",
}
_OUTCOMES = {"succeeded": True, "success": True, "true": True}
_OUTCOMES |= {"failed": False, "failure": False, "false": False}


def reader_for(topic: Topic, joints: Sequence[str]) -> Callable[[Any], Rows] | None:
    """A function from one of this topic's messages to a row for each of its channels."""
    commands = any(word in topic.name.lower() for word in ("cmd", "command", "target"))
    name = own_name(topic.name)
    if fields := _PLAIN.get(topic.kind, "").split():
        return lambda message: {name: [value for field in fields for value in pick(message, field)]}
    twist = _command if commands else lambda message: {name: _six(message.linear, message.angular)}
    readers: dict[str, Callable[[Any], Rows]] = {
        "geometry_msgs/msg/Twist": twist,
        "geometry_msgs/msg/TwistStamped": lambda message: twist(message.twist),
        "geometry_msgs/msg/Wrench": _wrench,
        "geometry_msgs/msg/WrenchStamped": lambda message: _wrench(message.wrench),
        "nav_msgs/msg/Odometry": _odometry,
        "sensor_msgs/msg/Imu": _imu,
        "sensor_msgs/msg/JointState": _Joints(joints, commands),
        "sensor_msgs/msg/NavSatFix": _place,
    }
    return readers.get(topic.kind)


def own_name(topic: str) -> str:
    return channel_name(topic.rpartition(OURS)[2].replace("/", "."))


def from_text(topic: str, time_s: float, text: str) -> Marker | Command:
    if OURS not in topic:
        return Command(time_s, "autonomy", text)
    kind, word = own_name(topic), text.strip().lower()
    if kind == "teleoperation":
        return Command(time_s, "teleoperation", text)
    if kind == EPISODE_START and len(word) == 64 and not word.strip("0123456789abcdef"):
        return Marker(time_s, kind, policy_sha256=word)
    if kind == EPISODE_START and word.partition(":")[0].strip() == "demonstration":
        return Marker(time_s, kind, demonstration=True, task=task_label(text.partition(":")[2]))
    if kind == EPISODE_END and word in _OUTCOMES:
        return Marker(time_s, kind, succeeded=_OUTCOMES[word])
    return Marker(time_s, kind, text)


class _Joints:
    """ROS promises no order of joints, so the map or the first message fixes one."""

    def __init__(self, order: Sequence[str], commands: bool) -> None:
        self._order, self._commands = list(order), commands

    def __call__(self, message: Any) -> Rows:
        self._order = self._order or list(message.name)
        parts = {
            signals.JOINT_POSITION: message.position,
            signals.JOINT_VELOCITY: message.velocity,
            signals.JOINT_TORQUE: message.effort,
        }
        parts = {signals.JOINT_TARGET: message.position} if self._commands else parts
        rows: Rows = {name: values.tolist() for name, values in parts.items() if len(values)}
        if message.name == self._order or not message.name:
            return rows
        if set(message.name).isdisjoint(self._order):
            raise UndecodableError('they name other joints; list all as "joints" in the map')
        named = {name: dict(zip(message.name, row, strict=False)) for name, row in rows.items()}
        return {
            name: [row.get(joint, math.nan) for joint in self._order] for name, row in named.items()
        }


def _imu(message: Any) -> Rows:
    """A covariance that starts with -1 marks a part that the sensor does not give."""
    rows: Rows = {}
    if message.orientation_covariance[0] != -1 and any(quaternion := _wxyz(message.orientation)):
        rows[signals.ORIENTATION] = quaternion
    if message.angular_velocity_covariance[0] != -1:
        rows[signals.ANGULAR_VELOCITY] = _xyz(message.angular_velocity)
    if message.linear_acceleration_covariance[0] != -1:
        rows[signals.ACCELERATION] = _xyz(message.linear_acceleration)
    return rows


def _odometry(message: Any) -> Rows:
    """ROS gives the velocity in the body's frame, and Covey keeps it in the world's."""
    pose, velocity = message.pose.pose, _xyz(message.twist.twist.linear)
    (in_world,) = to_world(np.array([_wxyz(pose.orientation)]), np.array([velocity]))
    return {
        signals.ODOMETRY: _xyz(pose.position)[:2],
        HEIGHT: [pose.position.z],
        signals.LINEAR_VELOCITY: in_world.tolist(),
    }


def _command(twist: Any) -> Rows:
    return {signals.VELOCITY_COMMAND: [twist.linear.x, twist.linear.y, twist.angular.z]}


def _wrench(wrench: Any) -> Rows:
    return {signals.WRENCH: _six(wrench.force, wrench.torque)}


def _place(fix: Any) -> Rows:
    return {signals.PLACE: [fix.latitude, fix.longitude]} if fix.status.status >= 0 else {}


def _six(first: Any, second: Any) -> list[float]:
    return _xyz(first) + _xyz(second)


def _xyz(vector: Any) -> list[float]:
    return [vector.x, vector.y, vector.z]


def _wxyz(quaternion: Any) -> list[float]:
    return [quaternion.w, quaternion.x, quaternion.y, quaternion.z]

"""A ROS 2 node that acts on each observation, and publishes what Covey learns from.

It hears /covey/observation, /covey/camera/NAME, /operator_action and /covey/episode_end
("succeeded" or "failed"). Your driver follows /covey/action, and calls a person while
/covey/outside is true.
"""

from __future__ import annotations

import math
import re
import sys
import time
from functools import partial
from typing import Any

import numpy as np
import rclpy
from rclpy.node import Node
from rclpy.qos import qos_profile_sensor_data
from sensor_msgs.msg import Image
from std_msgs.msg import Bool, Float32MultiArray, String

from policy_slot import Policy, PolicyFaultError, SlotError, active, report

TAKEOVER_S = 0.2  # how long an operator's action stays in force
PICTURE_S = 0.5  # an older picture counts as missing


class PolicyNode(Node):
    def __init__(self, robot_directory: str) -> None:
        super().__init__("covey_policy")
        self._directory, self._policy = robot_directory, active(robot_directory)
        self._operator_action, self._operator_s = Float32MultiArray(), -math.inf
        self._proposed = self.create_publisher(Float32MultiArray, "/covey/proposed", 10)
        self._action = self.create_publisher(Float32MultiArray, "/covey/action", 10)
        self._operator = self.create_publisher(Bool, "/covey/operator", 10)
        self._outside = self.create_publisher(Bool, "/covey/outside", 10)
        self._started = self.create_publisher(String, "/covey/episode_start", 10)
        self.create_subscription(Float32MultiArray, "/covey/observation", self._act, 1)
        self.create_subscription(Float32MultiArray, "/operator_action", self._take_over, 1)
        self.create_subscription(String, "/covey/episode_end", self._end, 10)
        self._in_episode = self._helped = False
        self._pictures: dict[str, tuple[Any, float]] = {}  # each camera's latest, with its time
        self._watched: set[str] = set()
        if self._policy is not None:
            self._watch_cameras(self._policy)

    def _act(self, observation: Float32MultiArray) -> None:
        if not self._in_episode:
            self._begin()
        if self._policy is None:
            return
        taken_over = time.monotonic() - self._operator_s < TAKEOVER_S
        self._helped |= taken_over
        action = self._propose(self._policy, observation.data, taken_over)
        outside = action is None or self._policy.is_outside(observation.data)
        self._outside.publish(Bool(data=outside))
        nothing = [math.nan] * len(self._policy.contract["actuators"])
        proposed = Float32MultiArray(data=nothing if action is None else action.tolist())
        if taken_over or action is not None:
            self._action.publish(self._operator_action if taken_over else proposed)
        self._proposed.publish(proposed)
        self._operator.publish(Bool(data=taken_over))

    def _propose(self, policy: Policy, observation: Any, taken_over: bool) -> Any:
        now_s = time.monotonic()
        pictures = {
            name: picture
            for name, (picture, seen_s) in self._pictures.items()
            if now_s - seen_s < PICTURE_S
        }
        try:
            return policy(observation, pictures, taken_over)
        except PolicyFaultError as error:
            self.get_logger().error(str(error))
            self._finish("faulted")
        except ValueError as error:  # a camera is silent, or a message has the wrong size
            self.get_logger().error(str(error), throttle_duration_sec=10)
            policy.skip()
        return None

    def _see(self, camera: str, image: Image) -> None:
        if image.encoding not in ("rgb8", "bgr8"):
            self.get_logger().error(f"{camera}: send rgb8 or bgr8", throttle_duration_sec=10)
            return
        rows = np.asarray(image.data, np.uint8).reshape(image.height, image.step)
        picture = rows[:, : 3 * image.width].reshape(image.height, image.width, 3)
        in_rgb = picture if image.encoding == "rgb8" else picture[..., ::-1]
        self._pictures[camera] = in_rgb, time.monotonic()

    def _take_over(self, action: Float32MultiArray) -> None:
        self._operator_action, self._operator_s = action, time.monotonic()

    def _begin(self) -> None:
        try:
            self._policy = active(self._directory, self._policy)
        except SlotError as error:
            self.get_logger().error(str(error), throttle_duration_sec=10)
        if self._policy is not None:
            self._policy.reset()
            self._watch_cameras(self._policy)
            self._started.publish(String(data=self._policy.sha256))
            report(self._directory, self._policy, "began")
            self._in_episode, self._helped = True, False

    def _watch_cameras(self, policy: Policy) -> None:
        for name in {camera["name"] for camera in policy.contract.get("cameras", ())}:
            if name not in self._watched:
                topic = "/covey/camera/" + re.sub(r"\W", "_", name)
                see = partial(self._see, name)
                self.create_subscription(Image, topic, see, qos_profile_sensor_data)
                self._watched.add(name)

    def _end(self, outcome: String) -> None:
        self._finish("succeeded" if outcome.data == "succeeded" and not self._helped else "failed")

    def _finish(self, word: str) -> None:
        if self._in_episode and self._policy is not None:
            report(self._directory, self._policy, word)
        self._in_episode = False


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: policy_node.py ROBOT_DIRECTORY")
    rclpy.init()
    rclpy.spin(PolicyNode(sys.argv[1]))

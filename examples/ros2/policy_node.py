"""A ROS 2 node that acts on each observation, and publishes what Covey learns from.

It hears /covey/observation, /operator_action and /covey/episode_end ("succeeded" or "failed").
Your driver follows /covey/action, and calls a person while /covey/outside is true.
"""

from __future__ import annotations

import math
import sys
import time

import rclpy
from rclpy.node import Node
from std_msgs.msg import Bool, Float32MultiArray, String

from policy_slot import SlotError, active, report

TAKEOVER_S = 0.2  # how long an operator's action stays in force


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

    def _act(self, observation: Float32MultiArray) -> None:
        if not self._in_episode:
            self._begin()
        if self._policy is None:
            return
        action = self._policy(observation.data).tolist()
        finite = all(map(math.isfinite, action))
        self._outside.publish(Bool(data=not finite or self._policy.is_outside(observation.data)))
        if not finite and all(map(math.isfinite, observation.data)):
            self._finish("faulted")
        proposed = Float32MultiArray(data=action)
        taken_over = time.monotonic() - self._operator_s < TAKEOVER_S
        self._helped |= taken_over
        if taken_over or finite:
            self._action.publish(self._operator_action if taken_over else proposed)
        self._proposed.publish(proposed)
        self._operator.publish(Bool(data=taken_over))

    def _take_over(self, action: Float32MultiArray) -> None:
        self._operator_action, self._operator_s = action, time.monotonic()

    def _begin(self) -> None:
        try:
            self._policy = active(self._directory, self._policy)
        except SlotError as error:
            self.get_logger().error(str(error), throttle_duration_sec=10)
        if self._policy is not None:
            self._started.publish(String(data=self._policy.sha256))
            report(self._directory, self._policy, "began")
            self._in_episode, self._helped = True, False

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

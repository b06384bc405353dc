"""The robot and the policy that a demo starts from: the bundled ones, or a user's own."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from covey.core.errors import RefusedError, prefixed
from covey.core.model.onnx_file import from_onnx
from covey.core.runtime import PolicyRuntime
from covey.core.system.plugins import Choice
from covey.server.founding import first_release
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.evidence.baseline import MIN_NOMINAL_SUCCESS
from covey.simulation.loading import load_robot
from covey.simulation.robot import RobotKind
from covey.simulation.training import teaching

BUNDLED = "quadruped"
_EXPLORATION = 0.15  # in units of action
_TRIAL_EPISODES = 8


@dataclass(frozen=True)
class StartingPoint:
    name: str  # of an installed robot, or its folder
    robot: RobotKind
    onnx: bytes
    is_bundled: bool

    @classmethod
    def of(cls, name: str | None = None, policy: Path | None = None) -> Self:
        """Without a `policy`, that which comes with the robot.

        Raises `InputError` for a policy that does not fit or cannot train, and `RefusedError` for
        one that mostly fails in the nominal scenario.
        """
        name = name or BUNDLED
        robot = load_robot(name)
        file = policy or teaching.base_policy(robot)
        onnx = first_release(file, robot.contract, None)
        start = cls(name, robot, onnx, is_bundled=name == BUNDLED and policy is None)
        if not start.is_bundled:
            with prefixed(file):
                from_onnx(onnx)
                start._require_success()
        return start

    @property
    def has_teleoperator(self) -> bool:
        return teaching.operator(self.robot) is not None

    @property
    def task(self) -> Choice:
        """Where nobody corrects the robots, they learn from their own exploring."""
        return Choice(name="corrections" if self.has_teleoperator else "awr")

    @property
    def exploration(self) -> float:
        """The noise on the actions of the episodes that the robots train on."""
        return 0.0 if self.has_teleoperator else _EXPLORATION

    def _require_success(self) -> None:
        rng = np.random.default_rng(0)
        conditions = self.robot.nominal_scenario.spread(_TRIAL_EPISODES, rng)
        outcomes = run_episodes(self.robot, PolicyRuntime(self.onnx), conditions, rng)
        if (successes := int(outcomes.succeeded.sum())) < MIN_NOMINAL_SUCCESS * _TRIAL_EPISODES:
            raise RefusedError(
                f"it succeeds in {successes} of {_TRIAL_EPISODES} episodes of the nominal "
                f"scenario; watch it with `covey sim play POLICY --robot {self.name} --video FILE`"
            )

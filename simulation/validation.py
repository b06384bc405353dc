"""Run a candidate's ONNX file and the current one in closed loop, on the same episodes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from covey.core.errors import InputError
from covey.core.progress import Progress, silent
from covey.core.runtime import PolicyRuntime
from covey.core.values import Array
from covey.simulation.episodes import run_episodes
from covey.simulation.robot import RobotKind
from covey.simulation.scenarios import Conditions
from covey.simulation.verdicts import Comparison, Validation, gates

EPISODES_A_CLIP = 4
_STREAM = 2**31  # keeps these episodes apart from any that the same seed gives elsewhere


class Trial:
    """`episodes` at home and at each site, and a few in each of the conditions from the `field`.

    The current policy runs them once, however many candidates are compared with it.
    """

    def __init__(
        self,
        robot: RobotKind,
        current: bytes,
        field: Sequence[Conditions],
        seed: int,
        episodes: int,
    ) -> None:
        self._robot, self._current, self._seed = robot, PolicyRuntime(current), seed
        rng = np.random.default_rng([_STREAM, seed])
        self._suites: list[tuple[str, Literal["home", "site", "field"], list[Conditions]]] = [
            (
                each.name,
                "home" if each is robot.home else "site",
                [each.draw(rng) for _ in range(episodes)],
            )
            for each in (robot.home, *robot.sites)
        ]
        if field:
            self._suites.append(("from clips", "field", list(field) * EPISODES_A_CLIP))
        self._before: dict[int, Array] = {}

    def validate(self, candidate: bytes, progress: Progress = silent) -> Validation:
        old, new = self._current, PolicyRuntime(candidate)
        if not old.header.contract == new.header.contract == self._robot.contract:
            raise InputError("the candidate, the current policy and the robot need one contract")
        comparisons = []
        for number, (name, group, conditions) in enumerate(self._suites, start=1):
            if number not in self._before:
                self._before[number] = self._successes(old, conditions, number)
            before, after = self._before[number], self._successes(new, conditions, number)
            comparisons.append(
                Comparison(
                    name=name,
                    group=group,
                    episodes=len(conditions),
                    before=int(before.sum()),
                    won=int((after & ~before).sum()),
                    lost=int((before & ~after).sum()),
                )
            )
            progress("Validating", number, len(self._suites))
        return Validation(
            candidate_sha256=new.sha256,
            current_sha256=old.sha256,
            comparisons=tuple(comparisons),
            gates=gates(comparisons),
        )

    def _successes(self, policy: PolicyRuntime, conditions: list[Conditions], suite: int) -> Array:
        rng = np.random.default_rng([_STREAM, self._seed, suite])
        return run_episodes(self._robot, policy, conditions, rng).succeeded

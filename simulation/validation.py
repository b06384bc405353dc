"""Run a candidate's ONNX file and the current one in closed loop, on the same episodes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from covey.core.errors import InputError
from covey.core.progress import Progress, silent
from covey.core.runtime import PolicyRuntime
from covey.simulation.episodes import run_episodes
from covey.simulation.robot import RobotKind
from covey.simulation.scenarios import Conditions
from covey.simulation.verdicts import Comparison, Validation, gates

EPISODES_A_CLIP = 4
_STREAM = 2**31  # keeps these episodes apart from any that the same seed gives elsewhere


def validate(
    robot: RobotKind,
    candidate: bytes,
    current: bytes,
    field: Sequence[Conditions],
    seed: int,
    episodes: int,
    progress: Progress = silent,
) -> Validation:
    """`episodes` at home and at each site, and a few in each of the conditions from the `field`."""
    old, new = PolicyRuntime(current), PolicyRuntime(candidate)
    if not old.header.contract == new.header.contract == robot.contract:
        raise InputError("the candidate, the current policy and the robot need the same contract")
    rng = np.random.default_rng([_STREAM, seed])
    suites: list[tuple[str, Literal["home", "site", "field"], list[Conditions]]] = [
        (
            each.name,
            "home" if each is robot.home else "site",
            [each.draw(rng) for _ in range(episodes)],
        )
        for each in (robot.home, *robot.sites)
    ]
    if field:
        suites.append(("from clips", "field", list(field) * EPISODES_A_CLIP))
    comparisons = []
    for number, (name, group, conditions) in enumerate(suites):
        before, after = (
            run_episodes(
                robot, policy, conditions, np.random.default_rng([_STREAM, seed, number + 1])
            )
            for policy in (old, new)
        )
        comparisons.append(
            Comparison(
                name=name,
                group=group,
                episodes=len(conditions),
                before=int(before.succeeded.sum()),
                won=int((after.succeeded & ~before.succeeded).sum()),
                lost=int((before.succeeded & ~after.succeeded).sum()),
            )
        )
        progress("Validating", number + 1, len(suites))
    return Validation(
        candidate_sha256=new.sha256,
        current_sha256=old.sha256,
        comparisons=tuple(comparisons),
        gates=gates(comparisons),
    )

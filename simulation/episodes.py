"""Run episodes in closed loop, with or without an operator watching."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED
from covey.core.values import Array
from covey.simulation.backend import MUJOCO, Backend
from covey.simulation.robot import Controller, RobotKind
from covey.simulation.scenarios import Conditions

TAKEOVER_S = 0.8


@dataclass(frozen=True)
class Outcomes:
    """One value or one log for each episode. `logs` is empty unless they were asked for."""

    succeeded: Array
    fell: Array
    logs: list[dict[str, Array]]


def run_episodes(
    robot: RobotKind,
    policy: Controller,
    conditions: Sequence[Conditions],
    rng: np.random.Generator,
    *,
    repeats: int = 1,
    operator: Controller | None = None,
    exploration: float = 0.0,
    record: bool = False,
    backend: Backend = MUJOCO,
) -> Outcomes:
    """Run `repeats` episodes in a row under each of the conditions, all side by side.

    The operator takes over for `TAKEOVER_S` at a time, for as long as the robot struggles.
    `exploration` is the standard deviation of noise on the policy's actions.
    """
    steps, count = robot.contract.episode_steps, len(conditions) * repeats
    if steps is None:
        raise ValueError("a simulated robot's contract must give episode_steps")
    world = robot.world(count, rng, backend=backend)
    for slots, each in zip(np.arange(count).reshape(-1, repeats), conditions, strict=True):
        world.place(slots, each)

    takeover_steps = round(TAKEOVER_S * robot.contract.control_hz)
    standing, lengths = np.ones(count, dtype=bool), np.zeros(count, dtype=int)
    takeover_left = np.zeros(count, dtype=int)
    rows: dict[str, list[Array]] = defaultdict(list)
    for _ in range(steps):
        lengths += standing  # a log ends with the row that shows the fall
        standing &= ~world.fallen()
        observation = world.observe()
        action = proposed = policy(observation)
        if exploration:
            action = proposed + rng.normal(0, exploration, proposed.shape)
        if operator is not None:
            takeover_left = np.maximum(takeover_left - 1, 0)
            takeover_left[(takeover_left == 0) & world.struggling()] = takeover_steps
        corrected = standing & (takeover_left > 0)
        if operator is not None and corrected.any():
            action = action.copy()
            action[corrected] = operator(observation[corrected])
        if record:
            row = {OBSERVATION: observation, ACTION: action, PROPOSED: proposed}
            for name, values in (row | {OPERATOR: corrected[:, None]} | world.signals()).items():
                rows[name].append(values.astype(np.float32))
        if not standing.any():
            break
        world.step(action, standing)

    stacked = {name: np.stack(values, axis=1) for name, values in rows.items()}
    logs = [
        {name: values[slot, : lengths[slot]] for name, values in stacked.items()}
        for slot in range(count if record else 0)
    ]
    return Outcomes(succeeded=standing & world.on_task(), fell=~standing, logs=logs)

"""Run episodes in closed loop, with or without an operator watching."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED
from covey.core.values import Array
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.episodes.driver import Driver
from covey.simulation.episodes.effort import Effort, EffortMeter
from covey.simulation.episodes.faults import FaultInjector
from covey.simulation.robot import Controller, RobotKind
from covey.simulation.scenarios import Conditions

TAKEOVER_S = 0.8
_BUILDING = threading.Lock()  # a robot need not be able to make models on two threads at once


@dataclass(frozen=True)
class Outcomes:
    """One value or one log for each episode. The last four must be asked for."""

    succeeded: Array
    fell: Array
    steps: Array  # that it took before it fell or its time was up
    struggled: Array  # the operator took over; or with `measure`, one who watched would have
    not_finite: Array  # an action or the physics gave NaN or infinity; it counts as a fall too
    logs: list[dict[str, Array]]
    effort: Effort | None
    extremes: Array | None  # [2, episodes, observation]: the least and the greatest seen
    states: Array | None  # [episodes, steps, state]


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
    measure: bool = False,
    film: bool = False,
    backend: Backend = MUJOCO,
) -> Outcomes:
    """Run `repeats` episodes in a row under each of the conditions, all side by side.

    `policy` is a `PolicyRuntime` or a script, and starts each episode with no memory. The operator
    watches every step, and takes over for `TAKEOVER_S` at a time while the robot struggles.
    `exploration` is the standard deviation of noise on the policy's actions. `record` keeps logs,
    `measure` the effort and extremes, and `film` the true states. Conditions may include
    `faults.FAULTS`. Raises `InputError` for a policy that reads a camera.
    """
    steps, count = robot.contract.episode_steps, len(conditions) * repeats
    if steps is None:
        raise ValueError("a simulated robot's contract must give episode_steps")
    driver = Driver(policy, count)
    watcher = None if operator is None else Driver(operator, count)
    with _BUILDING:
        world = robot.world(count, rng, backend=backend)
        injector = FaultInjector(world, robot.contract, rng)
        for index, slots in enumerate(np.arange(count).reshape(-1, repeats)):
            injector.place(slots, conditions[index])
        meter = EffortMeter(robot, count) if measure else None

    takeover_steps = round(TAKEOVER_S * robot.contract.control_hz)
    standing = np.ones(count, dtype=bool)
    struggled, corrected, not_finite = np.zeros((3, count), dtype=bool)
    lengths, steps_taken, takeover_left = np.zeros((3, count), dtype=int)
    rows: dict[str, list[Array]] = defaultdict(list)
    states = []
    least = np.full((count, robot.contract.observation_size), np.inf)
    most = -least
    finished = np.zeros(count, dtype=bool)
    for step in range(steps + 1):
        if step == steps:  # only those that fell on their last step have one more row
            finished = standing & ~world.fallen()
            standing &= ~finished
            if not standing.any():
                break
        lengths += standing  # a log ends with the row that shows the fall
        observation = injector.observe()
        if not np.isfinite(observation).all():
            not_finite |= standing & ~np.isfinite(observation).all(axis=1)
        standing &= ~(world.fallen() | not_finite)
        if measure:
            np.minimum(least, observation, out=least)
            np.maximum(most, observation, out=most)
        if meter or watcher:
            struggling = world.struggling()
            struggled |= standing & struggling
        if watcher:
            takeover_left = np.maximum(takeover_left - 1, 0)
            takeover_left[(takeover_left == 0) & struggling] = takeover_steps
            driver.hand_back(np.flatnonzero(corrected & (takeover_left == 0)))
            corrected = standing & (takeover_left > 0)
        action = proposed = driver.act(observation)
        if exploration:
            action = proposed + rng.normal(0, exploration, proposed.shape)
        if watcher and (corrections := watcher.watch(observation, corrected)) is not None:
            action = action.copy()
            action[corrected] = corrections
        if record:
            row = {OBSERVATION: observation, ACTION: action, PROPOSED: proposed}
            for name, values in (row | {OPERATOR: corrected[:, None]} | world.signals()).items():
                rows[name].append(values.astype(np.float32))
        if film:
            states.append(world.states())
        if not np.isfinite(action).all():
            not_finite |= standing & ~np.isfinite(action).all(axis=1)
        if not standing.any():
            break
        injector.step(action, standing)
        steps_taken += standing
        if meter:
            meter.add(action, world.joints(), standing)

    not_finite |= ~np.isfinite(world.states()).all(axis=1)  # an observation need not show it
    standing = finished & ~not_finite
    stacked = {name: np.stack(values, axis=1) for name, values in rows.items()}
    return Outcomes(
        succeeded=standing & world.on_task(),
        fell=~standing,
        steps=steps_taken,
        struggled=struggled,
        not_finite=not_finite,
        logs=[
            {name: values[slot, : lengths[slot]] for name, values in stacked.items()}
            for slot in range(count if record else 0)
        ],
        effort=meter.read() if meter else None,
        extremes=np.stack([least, most]) if measure else None,
        states=np.stack(states, axis=1) if film else None,
    )

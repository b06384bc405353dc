"""Would another policy have fallen here? It takes over from the log, shortly before the event."""

import numpy as np

from covey.core.data.clip import Clip
from covey.core.episode import OBSERVATION
from covey.core.values import Value
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.episodes import faults
from covey.simulation.episodes.driver import Driver
from covey.simulation.replay.fitting import Fit, Replay
from covey.simulation.robot import Controller, RobotKind

LEAD_S, AFTER_S = 1.0, 1.0  # around the event


class Counterfactual(Value):
    """The runs differ in their sensors' noise."""

    runs: int
    falls: int
    logged_fall: bool  # whether the clip's own event was a fall
    from_s: float  # in the clip
    seconds: float

    @property
    def would_fall(self) -> bool:
        return 2 * self.falls >= self.runs


def why_unanswerable(robot: RobotKind, clip: Clip, fit: Fit) -> str | None:
    """The reason why no counterfactual can be run, or None if one can."""
    if not robot.contract.fall_limits:
        return "the contract has no fall_limits, so no policy can fall; use `covey validate`"
    if not fit.matches:
        return "the replay does not match"
    if OBSERVATION not in clip.channels:
        return f"the contract's clip_channels lack {OBSERVATION!r}"
    return None


def counterfactual(
    robot: RobotKind,
    clip: Clip,
    fit: Fit,
    policy: Controller,
    *,
    runs: int = 8,
    seed: int = 0,
    backend: Backend = MUJOCO,
) -> Counterfactual | None:
    """Run `policy` from shortly before the clip's event. None if `why_unanswerable` says why.

    A policy with memory first sees the clip's observations up to there. What came before the clip
    is lost to it.
    """
    driver = Driver(policy, runs)
    if why_unanswerable(robot, clip, fit):
        return None
    hz, rng, slots = robot.contract.control_hz, np.random.default_rng(seed), np.arange(runs)
    first = max(clip.header.event_row - round(LEAD_S * hz), 0)
    steps = clip.header.event_row + round(AFTER_S * hz) - first
    world = robot.world(runs, rng, backend=backend)
    injector = faults.FaultInjector(world, robot.contract, rng)
    injector.place(slots, fit.conditions)
    replay = Replay(robot, clip)
    model = replay.model(fit.conditions | fit.map_errors)
    world.resume(slots, model, replay.states[first], clip.channels[OBSERVATION][first])
    driver.warm_up(clip.channels[OBSERVATION][:first])

    standing = ~world.fallen()
    for _ in range(steps):
        if not standing.any():
            break
        injector.step(driver.act(injector.observe()), standing)
        standing &= ~world.fallen() & np.isfinite(world.states()).all(axis=1)
    return Counterfactual(
        runs=runs,
        falls=int((~standing).sum()),
        logged_fall="fall" in (clip.header.kind, *clip.header.also),
        from_s=first / hz,
        seconds=steps / hz,
    )

"""`covey sim play`: run a policy on a simulated robot, and film it."""

from dataclasses import dataclass
from pathlib import Path

import mujoco
import numpy as np

from covey.core.errors import InputError
from covey.core.onnx_import import export_warnings, for_contract
from covey.core.release_file.bundle import read_policy
from covey.core.runtime import PolicyRuntime
from covey.core.signals import VELOCITY_COMMAND
from covey.core.system.progress import Progress, silent
from covey.core.values import Array
from covey.simulation.episodes.closed_loop import Outcomes, run_episodes
from covey.simulation.evidence import drawing, video
from covey.simulation.robot import RobotKind
from covey.simulation.scenarios import Conditions, Scenario

_SIDE_BY_SIDE = 20


@dataclass(frozen=True)
class PlayResult:
    site: str
    episodes: int
    success: float  # a share
    falls: int
    distance_m: float | None  # the mean length of the base's path; None if the base is fixed
    video: Path | None
    warnings: tuple[str, ...]


def play(
    policy: Path,
    robot: RobotKind,
    *,
    episodes: int,
    seed: int = 0,
    site: str | None = None,
    video_file: Path | None = None,
    progress: Progress = silent,
) -> PlayResult:
    """Run an ONNX file, as exported, in the nominal scenario or at a site, with no operator.

    `video_file` gets the first episode, however it went. Raises `InputError` if the policy does
    not fit the robot's contract.
    """
    scenario, rng = _scenario(robot, site), np.random.default_rng(seed)
    if video_file:
        video.check_destination(video_file)
    name = f"{policy} on {robot.contract.hardware}"
    onnx = for_contract(robot.contract, read_policy(policy), name)
    runtime = PolicyRuntime(onnx)
    conditions, model = scenario.spread(episodes, rng), robot.model({})
    successes, falls, distances_m = 0, 0, list[float]()
    for first in range(0, episodes, _SIDE_BY_SIDE):
        progress("Playing", first, episodes)
        batch, filmed = conditions[first : first + _SIDE_BY_SIDE], video_file and not first
        outcomes = run_episodes(robot, runtime, batch, rng, record=bool(filmed), film=True)
        assert outcomes.states is not None
        successes += int(outcomes.succeeded.sum())
        falls += int(outcomes.fell.sum())
        distances_m += _distances_m(model, outcomes.states, robot.contract.control_hz)
        if video_file and filmed:
            _film_first(video_file, robot, batch[0], outcomes)
    progress("Playing", episodes, episodes)
    distance_m = round(float(np.mean(distances_m)), 3) if distances_m else None
    success, warnings = successes / episodes, export_warnings(onnx)
    return PlayResult(scenario.name, episodes, success, falls, distance_m, video_file, warnings)


def _scenario(robot: RobotKind, site: str | None) -> Scenario:
    scenarios = {scenario.name: scenario for scenario in robot.all_scenarios}
    if site and site not in scenarios:
        raise InputError(f"this robot has no site {site}; name one of {', '.join(scenarios)}")
    return scenarios[site] if site else robot.nominal_scenario


def _distances_m(model: mujoco.MjModel, states: Array, control_hz: float) -> list[float]:
    """Measured between points a second apart, so that swaying on the spot adds little."""
    base, floats = drawing.main_body(model)
    if not floats:
        return []
    column, last = 1 + model.jnt_qposadr[model.body_jntadr[base]], states.shape[1] - 1
    places = states[:, [*range(0, last, round(control_hz)), last], column : column + 2]
    return list(np.nansum(np.linalg.norm(np.diff(places, axis=1), axis=2), axis=1))


def _film_first(out: Path, robot: RobotKind, conditions: Conditions, outcomes: Outcomes) -> None:
    assert outcomes.states is not None
    log, hz = outcomes.logs[0], robot.contract.control_hz
    states = outcomes.states[0, : outcomes.steps[0] + 1]
    captions = [f"{step / hz:.1f} s" for step in range(len(states))]
    for step, command in enumerate(log.get(VELOCITY_COMMAND, [])[: len(states)]):
        captions[step] += "   command " + " ".join(f"{value:+.2f}" for value in command)
    if outcomes.fell[0]:
        captions[-1] += "   fell"
    else:
        captions[-1] += "   succeeded" if outcomes.succeeded[0] else "   failed"
    video.write_episode(out, robot.model(conditions), states, hz, captions)

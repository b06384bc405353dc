"""Physics steps a second: a whole validation with the default settings, and bare mujoco.rollout.

The peer runs no policy. It plays the base policy's logged targets in one call over every core, from
a logged state every fifth of a second, so that the robots stay on their feet. It does so on flat
ground and on a height field, and its rate is that for the validation's own mix of the two.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import mujoco
import numpy as np
from mujoco.rollout import Rollout

from covey.core.episode import ACTION
from covey.core.runtime import PolicyRuntime
from covey.core.values import Array
from covey.simulation import validation
from covey.simulation.backends.choice import Backend
from covey.simulation.backends.physics import core_count
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.loading import load_robot
from covey.simulation.robot import BASE_FILE, RobotKind

WINDOW = 10  # control steps
_steps: dict[bool, list[int]] = {False: [], True: []}  # by whether the ground is rough


class _Counting(Backend):
    def physics(self, template: mujoco.MjModel) -> Any:
        return _Counted(super().physics(template), template)


class _Counted:
    def __init__(self, physics: Any, template: mujoco.MjModel) -> None:
        self._physics, self._timestep_s = physics, template.opt.timestep
        self._steps = _steps[template.nhfield > 0]

    def run(self, models: Sequence[Any], state: Array, targets: Array, control_hz: float) -> Any:
        substeps = round(1 / (control_hz * self._timestep_s))
        self._steps.append(len(targets) * targets.shape[1] * substeps)
        return self._physics.run(models, state, targets, control_hz)


def compare(*, quick: bool) -> dict[str, Any]:
    robot = load_robot("quadruped")
    base, settings = (robot.policies / BASE_FILE).read_bytes(), ValidationSettings()
    if quick:
        settings = ValidationSettings(episodes=1, edge_episodes=1, search_episodes=0, failures=0)
    started_s, gated = time.perf_counter(), list[float]()

    def watch(label: str, done: int, total: int) -> None:
        if (label, done) == ("Validating", total):
            gated[:] = time.perf_counter() - started_s, sum(_steps[False]), sum(_steps[True])

    ours_s = _timed(
        lambda: validation.validate(
            robot, base, base, settings=settings, backend=_Counting(), progress=watch
        )
    )
    flat, rough = (sum(_steps[on_rough]) for on_rough in (False, True))
    flat_s, rough_s = (
        _bare_s(robot, base, scenario, 1 if quick else 200) for scenario in ("flat", "gravel")
    )
    peer_s = flat * flat_s + rough * rough_s
    return {
        "ours": (flat + rough) / ours_s[0],
        "peer": (flat + rough) / peer_s[0],
        "unit": "physics steps/s",
        "ratio": peer_s[0] / ours_s[0],
        "ratio_by_cpu_time": peer_s[1] / ours_s[1],
        "ratio_before_the_search": (gated[1] * flat_s[0] + gated[2] * rough_s[0]) / gated[0],
        "steps": {"flat": flat, "rough": rough},
        "cores": core_count(),
    }


def _bare_s(robot: RobotKind, base: bytes, site: str, episodes: int) -> Array:
    """The seconds of one step."""
    rng = np.random.default_rng(0)
    (scenario,) = (scenario for scenario in robot.all_scenarios if scenario.name == site)
    conditions = [scenario.draw(rng) for _ in range(episodes)]
    ran = run_episodes(robot, PolicyRuntime(base), conditions, rng, record=True, film=True)
    assert ran.states is not None
    models, starts, targets = [], [], []
    for drawn, log, states in zip(conditions, ran.logs, ran.states, strict=True):
        model = robot.model(drawn)
        for at in range(0, len(log[ACTION]) - WINDOW + 1, WINDOW):
            models.append(model)
            starts.append(states[at])
            targets.append(robot.contract.targets(log[ACTION][at : at + WINDOW]))
    substeps = round(1 / (robot.contract.control_hz * model.opt.timestep))
    initial, controls = np.array(starts), np.repeat(targets, substeps, axis=1)
    scratch = [mujoco.MjData(model) for _ in range(core_count())]
    with Rollout(nthread=len(scratch)) as pool:
        seconds = _timed(lambda: pool.rollout(models, scratch, initial, controls))
    return np.asarray(seconds / (len(models) * WINDOW * substeps))


def _timed(work: Callable[[], object]) -> Array:
    """Seconds of the clock, and of CPU time."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return np.array([time.perf_counter() - wall, time.process_time() - cpu])

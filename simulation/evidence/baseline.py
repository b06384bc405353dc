"""Find where a policy works today, so that no later one may do worse there."""

import numpy as np

from covey.core.errors import RefusedError
from covey.core.system.progress import Progress, silent
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.evidence.suites import ScenarioEntry, ScenarioFile
from covey.simulation.robot import Controller, Parameter, RobotKind
from covey.simulation.scenarios import Conditions

_STREAM = 2**31 - 1  # apart from the episodes that the file itself gives
_RETREAT = 0.75  # of the way from the nominal value to the scan's last success
_MIN_NOMINAL_SUCCESS = 0.5


def baseline(
    robot: RobotKind, policy: Controller, episodes: int, seed: int, progress: Progress = silent
) -> tuple[ScenarioFile, dict[str, float]]:
    """The scenarios, and the policy's success in each, on episodes that did not choose it.

    Each parameter is scanned in `episodes` steps either way from its nominal value, up to the
    first failure.
    """
    rng, nominal = np.random.default_rng([_STREAM, seed]), robot.nominal_scenario

    def succeeded(conditions: list[Conditions]) -> list[bool]:
        return list(run_episodes(robot, policy, conditions, rng).succeeded.tolist())

    def reach(parameter: Parameter, end: float) -> float:
        if end == parameter.nominal:
            return end
        grid = np.linspace(parameter.nominal, end, episodes + 1)
        values = grid[1:].tolist()
        scan = succeeded([{**nominal.draw(rng), parameter.name: value} for value in values])
        last = grid[[*scan, False].index(False)]
        value = float(f"{parameter.nominal + _RETREAT * (last - parameter.nominal):.3g}")
        return min(max(value, parameter.low), parameter.high)

    success = {nominal.name: float(np.mean(succeeded(nominal.spread(episodes, rng))))}
    if (share := success[nominal.name]) < _MIN_NOMINAL_SUCCESS:
        raise RefusedError(
            f"the policy succeeds in {share:.0%} of {episodes} nominal episodes, so "
            "this simulator could not judge its successors. Compare the contract with the code "
            "that runs the policy: the order of terms and joints, offsets, scales, rate and gains"
        )
    entries = [ScenarioEntry(name=nominal.name, group="home", ranges=nominal.ranges)]
    for done, parameter in enumerate(robot.parameters, start=1):
        low, high = reach(parameter, parameter.low), reach(parameter, parameter.high)
        if low < high:
            ranges = nominal.ranges | {parameter.name: (low, high)}
            entry = ScenarioEntry(name=f"baseline: {parameter.name}", group="home", ranges=ranges)
            entries.append(entry)
            success[entry.name] = float(np.mean(succeeded(entry.spread(episodes, rng))))
        progress("Finding where the policy works", done, len(robot.parameters))
    return ScenarioFile(seed=seed, scenario=tuple(entries)), success

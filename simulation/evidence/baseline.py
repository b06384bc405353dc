"""Find where a policy works today, so that no later one may do worse there."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from covey.core.errors import RefusedError
from covey.core.system.progress import Progress, silent
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.evidence.intervals import paired_difference
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.suites import ScenarioEntry, ScenarioFile
from covey.simulation.robot import Controller, Parameter, RobotKind
from covey.simulation.scenarios import Conditions

_STREAM = 2**31 - 1  # apart from the episodes that the file itself gives
_RETREAT = 0.75  # of the way from the nominal value to the scan's last success
MIN_NOMINAL_SUCCESS = 0.5
_FINEST_STEP = 1 / 200  # of the way from the nominal value to a bound
_EDGE_CASES = 5  # that every robot has, and that one gate judges together


@dataclass(frozen=True)
class Baseline:
    scenarios: ScenarioFile
    success: dict[str, float]  # in each scenario, on episodes that did not choose it
    left_out: tuple[str, ...]  # conditions that the policy bears no change of


def baseline(
    robot: RobotKind, policy: Controller, episodes: int, seed: int, progress: Progress = silent
) -> Baseline:
    """The nominal scenario, and the range of each condition in which the policy works.

    Each parameter is scanned in `episodes` steps either way from its nominal value, up to the
    first failure. If that is the first step, the scan is repeated within that step.
    """
    rng, nominal = np.random.default_rng([_STREAM, seed]), robot.nominal_scenario

    def succeeded(conditions: list[Conditions]) -> list[bool]:
        return list(run_episodes(robot, policy, conditions, rng).succeeded.tolist())

    def reach(parameter: Parameter, end: float) -> float:
        if end == parameter.nominal:
            return end
        last, step, steps = parameter.nominal, end - parameter.nominal, max(episodes, 2)
        while last == parameter.nominal and step / (end - parameter.nominal) > _FINEST_STEP:
            grid = np.linspace(parameter.nominal, parameter.nominal + step, steps + 1)
            values = np.clip(grid[1:], parameter.low, parameter.high).tolist()
            scan = succeeded([{**nominal.draw(rng), parameter.name: value} for value in values])
            last = grid[[*scan, False].index(False)]
            step /= steps
        value = float(f"{parameter.nominal + _RETREAT * (last - parameter.nominal):.3g}")
        return min(max(value, parameter.low), parameter.high)

    success = {nominal.name: float(np.mean(succeeded(nominal.spread(episodes, rng))))}
    if (share := success[nominal.name]) < MIN_NOMINAL_SUCCESS:
        raise RefusedError(
            f"the policy succeeds in {share:.0%} of {episodes} nominal episodes, so "
            "this simulator could not judge its successors. Compare the contract with the code "
            "that runs the policy: the order of terms and joints, offsets, scales, rate and gains"
        )
    entries = [ScenarioEntry(name=nominal.name, group="home", ranges=nominal.ranges)]
    left_out = []
    for done, parameter in enumerate(robot.parameters, start=1):
        low, high = reach(parameter, parameter.low), reach(parameter, parameter.high)
        if low < high:
            ranges = nominal.ranges | {parameter.name: (low, high)}
            entry = ScenarioEntry(name=f"baseline: {parameter.name}", group="home", ranges=ranges)
            entries.append(entry)
            success[entry.name] = float(np.mean(succeeded(entry.spread(episodes, rng))))
        else:
            left_out.append(parameter.name)
        progress("Finding where the policy works", done, len(robot.parameters))
    return Baseline(ScenarioFile(seed=seed, scenario=tuple(entries)), success, tuple(left_out))


def passable_settings(episodes: int) -> ValidationSettings:
    """Settings with this many episodes in a scenario, or with the fewest that the gates need."""
    usual = ValidationSettings()
    fewest_in_an_edge_case = -(-_fewest_pairs(usual.edge_margin) // _EDGE_CASES)
    return ValidationSettings(
        episodes=max(episodes, _fewest_pairs(usual.home_margin)),
        edge_episodes=max(min(episodes, usual.edge_episodes), fewest_in_an_edge_case),
        search_episodes=min(episodes, usual.search_episodes),
    )


def _fewest_pairs(margin: float) -> int:
    """That rule out a loss of `margin`, when both policies do alike in every one of them."""
    return next(pairs for pairs in count(1) if paired_difference(0, 0, pairs).low > -margin)

"""Look for where a policy fails: certify a range of each parameter, and shrink failures."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import numpy as np

from covey.core.runtime import PolicyRuntime
from covey.core.values import Value
from covey.simulation.backends.parallel import ParallelMap
from covey.simulation.episodes.closed_loop import Outcomes
from covey.simulation.evidence import intervals, suites
from covey.simulation.evidence.runs import ScenarioResult, SuiteRunner
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.suites import STREAM, ScenarioEntry, ScenarioFile, Suite
from covey.simulation.robot import Parameter
from covey.simulation.scenarios import Conditions

_RETREATS = 1.0, 0.75, 0.5  # of the way from the nominal value to the scan's last success
_SEEDS = 8  # that are tried, to make a failure happen in an episode of its own
_HALVINGS = 4


class CertifiedRange(Value):
    """With the others nominal, the policy succeeds at `low` and at `high` often enough.

    Both are None if it was not shown to do so even at the nominal value.
    """

    name: str
    nominal: float
    searched: tuple[float, float]
    low: float | None
    high: float | None
    scan: tuple[tuple[float, bool], ...]  # values, and whether the one episode at each succeeded


class FailureCase(Value):
    """One episode. Without any one of its conditions the candidate succeeds."""

    source: str
    found: dict[str, float]  # the conditions before they were shrunk
    file: ScenarioFile
    fell_at_s: float | None  # None if it stayed up and missed its task
    current_succeeds: bool


@dataclass(frozen=True)
class FailedScenario:
    """The conditions of a scenario's failed episodes, worst first."""

    source: str
    conditions: Sequence[Conditions]


def certify(
    runner: SuiteRunner,
    candidate: bytes,
    settings: ValidationSettings,
    seed: int,
    map_: ParallelMap,
) -> list[CertifiedRange]:
    """Scan outwards from the nominal value to the first failure, then test that end afresh."""
    count, parameters = settings.search_episodes, runner.robot.parameters
    if not (count and parameters):
        return []

    def succeeded(stage: int, groups: Sequence[Sequence[Conditions]]) -> list[list[bool]]:
        flat = [drawn for group in groups for drawn in group]
        suite = Suite("search", "edge", flat, (STREAM + 2 + stage, seed, 1))
        (measured,) = runner.measure([(candidate, suite)], map_)
        results = iter(measured.runs.succeeded)
        return [list(islice(results, len(group))) for group in groups]

    def holds(results: Sequence[bool]) -> bool:
        bound = intervals.share(sum(results), count, intervals.ALPHA / len(_RETREATS)).low
        return bound >= settings.certified_success

    sides = [
        (parameter, end) for parameter in parameters for end in (parameter.low, parameter.high)
    ]
    steps = max(count // 2, 6)
    grids = {
        (parameter, end): [_toward(parameter, end, (i + 1) / steps) for i in range(steps)]
        for parameter, end in sides
        if end != parameter.nominal
    }
    groups = [[{parameter.name: value} for value in grid] for (parameter, _), grid in grids.items()]
    *scanned, nominal = succeeded(0, [*groups, [{}] * count])
    scans = dict(zip(grids, scanned, strict=True))

    ends = {side: side[0].nominal if holds(nominal) else None for side in sides}
    reached = {side: [*scan, False].index(False) for side, scan in scans.items()}
    open_sides = [side for side in grids if reached[side] and holds(nominal)]
    for stage, retreat in enumerate(_RETREATS, start=1):
        if not open_sides:
            break
        tried = {side: _toward(*side, retreat * reached[side] / steps) for side in open_sides}
        groups = [[{parameter.name: value}] * count for (parameter, _), value in tried.items()]
        for side, results in zip(tried, succeeded(stage, groups), strict=True):
            if holds(results):
                ends[side] = tried[side]
                open_sides.remove(side)
    return [
        CertifiedRange(
            name=parameter.name,
            nominal=parameter.nominal,
            searched=(parameter.low, parameter.high),
            low=ends[parameter, parameter.low],
            high=ends[parameter, parameter.high],
            scan=tuple(
                point
                for side in grids
                if side[0] is parameter
                for point in zip(grids[side], scans[side], strict=True)
            ),
        )
        for parameter in parameters
    ]


def failed_scenarios(
    results: Sequence[ScenarioResult], ranges: Sequence[CertifiedRange]
) -> list[FailedScenario]:
    """Scenarios in which the candidate lost episodes come first, and then early falls."""
    ranked = []
    for result in results:
        failed = sorted(
            (not result.before.succeeded[i], result.after.steps[i], i)
            for i, succeeded in enumerate(result.after.succeeded)
            if not succeeded
        )
        if failed:
            conditions = [result.conditions[i] for *_, i in failed]
            ranked.append((failed[0], FailedScenario(result.name, conditions)))
    scenarios = [scenario for _, scenario in sorted(ranked, key=lambda pair: pair[0])]
    for span in ranges:
        if values := [value for value, succeeded in span.scan if not succeeded]:
            values.sort(key=lambda value: -abs(value - span.nominal))
            conditions = [{span.name: value} for value in values]
            scenarios.append(FailedScenario(f"search: {span.name}", conditions))
    return scenarios


def shrink(
    runner: SuiteRunner,
    candidate: bytes,
    current: bytes,
    scenarios: Sequence[FailedScenario],
    seed: int,
    map_: ParallelMap,
) -> list[FailureCase]:
    """Find the least conditions under which each scenario still fails, if it fails again at all."""
    failures = map_(partial(_shrink, runner, candidate, current, seed), scenarios)
    return [failure for failure in failures if failure]


def _shrink(
    runner: SuiteRunner, candidate: bytes, current: bytes, first_seed: int, scenario: FailedScenario
) -> FailureCase | None:
    policy, parameters = PolicyRuntime(candidate), suites.known(runner.robot)
    cache: dict[tuple[object, ...], Outcomes] = {}

    def file_of(conditions: Conditions, seed: int) -> ScenarioFile:
        ranges = {name: (value, value) for name, value in conditions.items()}
        name = f"failure in {scenario.source}"[:200].rstrip()
        entry = ScenarioEntry(name=name, group="required", episodes=1, ranges=ranges)
        return ScenarioFile(seed=seed % 2**32, scenario=(entry,))

    def outcome(conditions: Conditions, seed: int) -> Outcomes:
        if (key := (seed, *conditions.items())) not in cache:
            cache[key] = runner.play(policy, *suites.drawn([file_of(conditions, seed)]))
        return cache[key]

    def fails(conditions: Conditions, seed: int) -> bool:
        return not outcome(conditions, seed).succeeded[0]

    tries = zip(cycle(scenario.conditions), range(first_seed, first_seed + _SEEDS))
    if not (failing := next((attempt for attempt in tries if fails(*attempt)), None)):
        return None
    original, seed = failing

    def needed(conditions: Conditions) -> Conditions:
        for name in conditions:
            if fails(fewer := {k: v for k, v in conditions.items() if k != name}, seed):
                return needed(fewer)
        return conditions

    minimal = needed(original)
    # A joint's index is no quantity, so there is no nearer one to try.
    for name in [name for name in minimal if name in parameters and not name.endswith("_joint")]:
        safe = parameters[name].nominal
        for _ in range(_HALVINGS):
            if fails(nearer := {**minimal, name: _rounded((safe + minimal[name]) / 2)}, seed):
                minimal = nearer
            else:
                safe = nearer[name]
    file, after = file_of(minimal := needed(minimal), seed), outcome(minimal, seed)
    before = runner.play(PolicyRuntime(current), *suites.drawn([file]))
    return FailureCase(
        source=scenario.source,
        found=dict(original),
        file=file,
        fell_at_s=after.steps[0] / runner.robot.contract.control_hz if after.fell[0] else None,
        current_succeeds=bool(before.succeeded[0]),
    )


def _toward(parameter: Parameter, end: float, part: float) -> float:
    value = _rounded(parameter.nominal + part * (end - parameter.nominal))
    return float(np.clip(value, parameter.low, parameter.high))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")

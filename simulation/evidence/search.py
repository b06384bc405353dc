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
class Lead:
    """The conditions of a scenario's failed episodes, worst first."""

    source: str
    conditions: Sequence[Conditions]


def certify(
    rig: SuiteRunner, candidate: bytes, settings: ValidationSettings, seed: int, map_: ParallelMap
) -> list[CertifiedRange]:
    """Scan outwards from the nominal value to the first failure, then test that end afresh."""
    count, parameters = settings.search_episodes, rig.robot.parameters
    if not (count and parameters):
        return []

    def succeeded(stage: int, groups: Sequence[Sequence[Conditions]]) -> list[list[bool]]:
        flat = [drawn for group in groups for drawn in group]
        suite = Suite("search", "edge", flat, (STREAM + 2 + stage, seed, 1))
        (ran,) = rig.measure([(candidate, suite)], map_)
        results = iter(ran.runs.succeeded)
        return [list(islice(results, len(group))) for group in groups]

    def holds(results: Sequence[bool]) -> bool:
        bound = intervals.share(sum(results), count, intervals.ALPHA / len(_RETREATS)).low
        return bound >= settings.certified_success

    sides = [
        (parameter, end) for parameter in parameters for end in (parameter.low, parameter.high)
    ]
    steps = max(count // 2, 6)
    grids = {
        (parameter, end): [_toward(parameter, end, (at + 1) / steps) for at in range(steps)]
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


def leads(results: Sequence[ScenarioResult], ranges: Sequence[CertifiedRange]) -> list[Lead]:
    """Scenarios in which the candidate lost episodes come first, and then early falls."""
    ranked = []
    for result in results:
        failed = sorted(
            (not result.before.succeeded[at], result.after.steps[at], at)
            for at, succeeded in enumerate(result.after.succeeded)
            if not succeeded
        )
        if failed:
            ranked.append(
                (failed[0], Lead(result.name, [result.conditions[at] for *_, at in failed]))
            )
    found = [lead for _, lead in sorted(ranked, key=lambda pair: pair[0])]
    for span in ranges:
        if values := [value for value, succeeded in span.scan if not succeeded]:
            values.sort(key=lambda value: -abs(value - span.nominal))
            found.append(Lead(f"search: {span.name}", [{span.name: value} for value in values]))
    return found


def shrink(
    rig: SuiteRunner,
    candidate: bytes,
    current: bytes,
    found: Sequence[Lead],
    seed: int,
    map_: ParallelMap,
) -> list[FailureCase]:
    """A lead is left out if it fails under none of the seeds that are tried."""
    return [
        failure
        for failure in map_(partial(_shrink, rig, candidate, current, seed), found)
        if failure
    ]


def _shrink(
    rig: SuiteRunner, candidate: bytes, current: bytes, first: int, lead: Lead
) -> FailureCase | None:
    policy, parameters = PolicyRuntime(candidate), suites.known(rig.robot)
    seen: dict[tuple[object, ...], Outcomes] = {}

    def file_of(conditions: Conditions, seed: int) -> ScenarioFile:
        ranges = {name: (value, value) for name, value in conditions.items()}
        name = f"failure in {lead.source}"[:200].rstrip()
        entry = ScenarioEntry(name=name, group="required", episodes=1, ranges=ranges)
        return ScenarioFile(seed=seed % 2**32, scenario=(entry,))

    def outcome(conditions: Conditions, seed: int) -> Outcomes:
        if (key := (seed, *conditions.items())) not in seen:
            seen[key] = rig.play(policy, *suites.drawn([file_of(conditions, seed)]))
        return seen[key]

    def fails(conditions: Conditions, seed: int) -> bool:
        return not outcome(conditions, seed).succeeded[0]

    tries = zip(cycle(lead.conditions), range(first, first + _SEEDS))
    if not (failing := next((attempt for attempt in tries if fails(*attempt)), None)):
        return None
    found, seed = failing

    def needed(conditions: Conditions) -> Conditions:
        for name in conditions:
            if fails(fewer := {k: v for k, v in conditions.items() if k != name}, seed):
                return needed(fewer)
        return conditions

    least = needed(found)
    # A joint's index is no quantity, so there is no nearer one to try.
    for name in [name for name in least if name in parameters and not name.endswith("_joint")]:
        safe = parameters[name].nominal
        for _ in range(_HALVINGS):
            if fails(nearer := {**least, name: _rounded((safe + least[name]) / 2)}, seed):
                least = nearer
            else:
                safe = nearer[name]
    file, after = file_of(least := needed(least), seed), outcome(least, seed)
    before = rig.play(PolicyRuntime(current), *suites.drawn([file]))
    return FailureCase(
        source=lead.source,
        found=dict(found),
        file=file,
        fell_at_s=after.steps[0] / rig.robot.contract.control_hz if after.fell[0] else None,
        current_succeeds=bool(before.succeeded[0]),
    )


def _toward(parameter: Parameter, end: float, part: float) -> float:
    value = _rounded(parameter.nominal + part * (end - parameter.nominal))
    return float(np.clip(value, parameter.low, parameter.high))


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")

"""The gates. Each passes only on evidence, so one with too few episodes fails.

- No worse: a loss as large as the margin is ruled out, and no scenario is shown to be worse.
- Better: by the sign test, in the field's conditions, or at the sites if those leave no room.
- A limit: the upper end of the interval keeps to it.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from covey.core.values import Array
from covey.simulation.evidence import intervals
from covey.simulation.evidence.intervals import ALPHA, Interval, sign_test
from covey.simulation.evidence.runs import ScenarioResult
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.verdicts import MAIN_GROUPS, Gate, Group, SuccessComparison, pooled

FEWEST_PAIRS = 10  # for an interval of effort
_MIN_FAILURES = 5  # with fewer failures to mend, no sign test reaches ALPHA


def judge(results: Sequence[ScenarioResult], settings: ValidationSettings) -> list[Gate]:
    """The gates on the nominal scenarios, the sites and the conditions fitted to clips."""
    tallies = [result.compared() for result in results]
    main = [result for result in results if result.group in MAIN_GROUPS]
    gates = [_finite(results), _no_worse("No worse at home", tallies, "home", settings.home_margin)]
    if _in_group(tallies, "site"):
        gates.append(_no_worse("No site worse", tallies, "site", settings.site_margin))
    return [
        *gates,
        *_improvement(tallies, settings),
        _risk(main, settings),
        _effort("Energy", main, "power_w", settings.power_w, settings.power_ratio),
        _effort("Smoothness", main, "jerk", settings.jerk, settings.jerk_ratio),
        _effort("Torque", main, "torque_nm", settings.torque_nm, settings.torque_ratio),
    ]


def edges(results: Sequence[ScenarioResult], settings: ValidationSettings) -> Iterator[Gate]:
    """Edge cases are many and short, so their margin is for all of them together."""
    tallies = [result.compared() for result in results]
    whole, worse = pooled(tallies, "edge"), _shown_worse(_in_group(tallies, "edge"))
    faults = worse or _not_ruled_out([whole], settings.edge_margin)
    yield Gate(name="No worse in edge cases", passed=not faults, detail=faults or _summary(whole))
    if required := _in_group(tallies, "required"):
        failed = ", ".join(result.name for result in required if result.after < result.episodes)
        detail = f"an episode failed in: {failed}" if failed else "every episode succeeded"
        yield Gate(name="Required scenarios", passed=not failed, detail=detail)


def saturation(results: Sequence[ScenarioResult], settings: ValidationSettings) -> Gate:
    name, margin = "Time at the torque limit", settings.saturation_margin
    main = [result for result in results if result.group in MAIN_GROUPS]
    before, after = pairs(main, "saturation")
    if len(after) < FEWEST_PAIRS:
        return _too_few(name, len(after))
    change = intervals.mean(after - before)
    detail = f"{before.mean():.1%} to {after.mean():.1%} of steps, {points(change)}"
    detail += f"; the margin is {100 * margin:g}"
    return Gate(name=name, passed=change.high <= margin, detail=detail)


def inference(measured_ms: float, limit_ms: float) -> Gate:
    """The detail leaves the measurement out, since it differs from run to run."""
    passed = measured_ms <= limit_ms
    detail = f"95% of steps are {'' if passed else 'not '}shown to take {limit_ms:g} ms or less"
    return Gate(name="Inference time", passed=passed, detail=detail)


def change(tally: SuccessComparison) -> Interval:
    return intervals.paired_difference(tally.won, tally.lost, tally.episodes)


def points(interval: Interval) -> str:
    estimate, low, high = (100 * bound for bound in interval)
    return f"{estimate:+.1f} points ({low:+.1f} to {high:+.1f})"


def pairs(results: Sequence[ScenarioResult], field: str) -> tuple[Array, Array]:
    """The current policy's effort and the candidate's, in the episodes where both succeeded."""
    rows = [
        (getattr(result.before, field)[episode], getattr(result.after, field)[episode])
        for result in results
        for episode in range(len(result.conditions))
        if result.before.succeeded[episode] and result.after.succeeded[episode]
    ]
    before, after = np.array(rows).reshape(-1, 2).T
    return before, after


def _finite(results: Sequence[ScenarioResult]) -> Gate:
    broken = sum(sum(result.after.not_finite) for result in results)
    total = sum(len(result.conditions) for result in results)
    detail = f"an action or the physics was NaN or infinite in {broken} of {total} episodes"
    return Gate(name="No NaN", passed=total > 0 and not broken, detail=detail)


def _no_worse(name: str, tallies: Sequence[SuccessComparison], group: Group, margin: float) -> Gate:
    own = _in_group(tallies, group) or [pooled(tallies, group)]
    if faults := _shown_worse(own) or _not_ruled_out(own, margin):
        return Gate(name=name, passed=False, detail=faults)
    least = min(own, key=lambda result: change(result).low)
    closest = "closest to the margin is " if len(own) > 1 else ""
    return Gate(name=name, passed=True, detail=f"{closest}{least.name}: {_summary(least)}")


def _improvement(
    tallies: Sequence[SuccessComparison], settings: ValidationSettings
) -> Iterator[Gate]:
    field = pooled(tallies, "field")
    if settings.must_improve and field.episodes - field.before >= _MIN_FAILURES:
        yield _better("Better in conditions fitted to clips", field)
        return
    if field.episodes:
        name = "No worse in conditions fitted to clips"
        yield _no_worse(name, tallies, "field", settings.site_margin)
    if settings.must_improve and _in_group(tallies, "site"):
        yield _better("Better over all sites", pooled(tallies, "site"))
    elif settings.must_improve:
        yield _better("Better at home", pooled(tallies, "home"))


def _better(name: str, tally: SuccessComparison) -> Gate:
    p = sign_test(tally.won, tally.lost)
    return Gate(name=name, passed=p < ALPHA, detail=f"{_summary(tally)}; sign test p = {p:.2g}")


def _risk(results: Sequence[ScenarioResult], settings: ValidationSettings) -> Gate:
    """Interventions in 100 tasks: within a site's own budget, or else near the current rate."""
    over, margin = [], settings.intervention_margin
    tallies = [result.compared("intervened") for result in results]
    for tally in tallies:
        if (budget := settings.interventions_per_100.get(tally.name)) is not None:
            if (most := 100 * intervals.share(tally.after, tally.episodes).high) > budget:
                over.append(f"{tally.name}: up to {most:.1f}, and its budget is {budget:g}")
        elif (most := 100 * change(tally).high) > margin:
            over.append(f"{tally.name}: up to {most:.1f} more, and the margin is {margin:g}")
    tasks = max(sum(tally.episodes for tally in tallies), 1)
    before = 100 * sum(tally.before for tally in tallies) / tasks
    after = 100 * sum(tally.after for tally in tallies) / tasks
    detail = "; ".join([f"{before:.0f} to {after:.0f} interventions in 100 tasks", *over])
    return Gate(name="Risk budget", passed=bool(tallies) and not over, detail=detail)


def _effort(
    name: str, results: Sequence[ScenarioResult], field: str, limit: float | None, most: float
) -> Gate:
    """Only episodes that succeeded count, for a robot that stands still spends little."""

    def measured(some: Sequence[ScenarioResult]) -> tuple[int, Interval | None]:
        if limit is None:
            before, after = pairs(some, field)
            count = len(after)
            return count, intervals.ratio(after, before) if count >= FEWEST_PAIRS else None
        own = [np.compress(result.after.succeeded, getattr(result.after, field)) for result in some]
        after = np.concatenate([[], *own])
        return len(after), intervals.mean(after) if len(after) >= FEWEST_PAIRS else None

    (count, whole), bound = measured(results), limit or most
    if whole is None:
        return _too_few(name, count)
    by_name = {result.name: measured([result])[1] for result in results}
    over = [name for name, interval in by_name.items() if interval and interval.low > bound]
    detail = f"{whole.estimate:.3g} ({whole.low:.3g} to {whole.high:.3g})"
    detail = f"{field} is {detail}" if limit else f"{detail} times the current policy's"
    detail += f"; the limit is {bound:g}"
    if over:
        detail += f", and it is exceeded in {', '.join(over)}"
    return Gate(name=name, passed=whole.high <= bound and not over, detail=detail)


def _too_few(name: str, count: int) -> Gate:
    detail = (
        f"too little evidence: {count} successful episodes to judge by, of {FEWEST_PAIRS} needed"
    )
    return Gate(name=name, passed=False, detail=detail)


def _shown_worse(tallies: Sequence[SuccessComparison]) -> str:
    worse = [tally for tally in tallies if sign_test(tally.lost, tally.won) < ALPHA / len(tallies)]
    return "; ".join(f"shown to be worse in {result.name}: {_summary(result)}" for result in worse)


def _not_ruled_out(tallies: Sequence[SuccessComparison], margin: float) -> str:
    doubts = "; ".join(
        f"{tally.name}: {_summary(tally)}" for tally in tallies if not change(tally).low > -margin
    )
    if not doubts:
        return ""
    return f"too little evidence to rule out a loss of {100 * margin:g} points; {doubts}"


def _in_group(tallies: Sequence[SuccessComparison], group: Group) -> list[SuccessComparison]:
    return [tally for tally in tallies if tally.group == group]


def _summary(comparison: SuccessComparison) -> str:
    successes = f"{comparison.before} to {comparison.after} of {comparison.episodes}"
    return f"{successes}, {points(change(comparison))}"

"""The interim analysis of a stage's reports. It has no I/O.

A stage has one analysis for each of its days. Each level of error is divided among them, so it
holds however many are run (Bonferroni). Later analyses seek only harm, and share one more part.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import scipy  # which loads its parts on first use

from covey.core.protocol.health import ShadowReport
from covey.core.values import Array, Value
from covey.server.settings.rollout import Beta, Canary, Rules, Stage
from covey.server.staging.contrast import Contrast, Rate, ratio

PASSES_WRONGLY = 0.01  # a policy that loses just the margin, in one stage
FAILS_WRONGLY = 0.02  # an equally good policy, in one stage, on each of success and falls
_CONCERN = 0.002  # for each other sign
LEAST_CONTROLS = 2


@dataclass(frozen=True, kw_only=True)
class Tally:
    """Sums of daily reports, with one value for each robot."""

    days: Array
    episodes: Array
    successes: Array
    falls: Array
    interventions: Array | None = None
    energy_j: Array | None = None  # for an episode, or 0 if it is not known
    failures: Mapping[str, Array] = field(default_factory=dict)  # episodes, by kind

    def rate(self, good: Array, robots: Array) -> Rate:
        return Rate(good[robots], self.episodes[robots], self.days[robots])


@dataclass(frozen=True)
class StageEvidence:
    """The stage's robots and its controls. `before` is under the old policy for both."""

    before: Tally
    after: Tally
    trying: Array  # bool

    @property
    def reported(self) -> Array:
        return np.asarray(self.after.episodes > 0)

    def contrast(self, before: Array, after: Array) -> Contrast:
        reported = self.reported
        return Contrast(
            self.before.rate(before, reported),
            self.after.rate(after, reported),
            self.trying[reported],
        )

    def success(self) -> Contrast:
        return self.contrast(self.before.successes, self.after.successes)

    def no_falls(self) -> Contrast | None:
        """Episodes without a fall, if there was any fall."""
        before, after = self.before, self.after
        if not (before.falls.any() or after.falls.any()):
            return None
        return self.contrast(before.episodes - before.falls, after.episodes - after.falls)


class MetricChange(Value):
    """Means over the stage's robots: as the old policy would have done, and as the new did."""

    expected: float
    observed: float

    def __str__(self) -> str:
        return f"{self.expected:.0%} to {self.observed:.0%}"


class InterimResult(Value):
    format: Literal[1] = 1
    robots: int = 0  # of the stage, that reported
    controls: int = 0
    worse: bool = False
    no_worse: bool = False
    summary: str
    concerns: tuple[str, ...] = ()  # that a person must see before it goes on
    success: MetricChange | None = None
    error: float | None = None  # the standard error of the change in success
    falls: MetricChange | None = None
    interventions: MetricChange | None = None  # for an episode; against the robots' own past alone
    energy_factor: float | None = None
    days_needed: int | None = None  # more, at this loss; none if the stage's days will not do


def analyse_stage(
    rules: Rules, stage: Stage, evidence: StageEvidence, number: int
) -> InterimResult:
    """Test a canary or beta stage for harm and for non-inferiority, after `number` days."""
    stage_rules, before, after = rules.judged(stage), evidence.before, evidence.after
    reporting = evidence.trying & evidence.reported
    if not reporting.any():
        return InterimResult(summary="no robot has reported on the new policy")
    success, no_falls = evidence.success(), evidence.no_falls()
    extra = max(number - stage_rules.days, 0)
    level = FAILS_WRONGLY / (stage_rules.days + 1) / max(extra * (extra + 1), 1)
    worse = any(
        contrast.exceeds(0) > contrast.quantile(level)
        for contrast in (success, no_falls)
        if contrast
    )
    controls = int((~evidence.trying & (before.episodes > 0)).sum())
    controlled = success.controls >= max(LEAST_CONTROLS, controls / 2)
    no_worse = controlled and _excess(success, stage_rules.margin, stage_rules.days) > 0
    measured = _measured(success, no_falls, int(reporting.sum()))
    summary = f"{measured.summary} beside {success.controls} controls"
    if new := int((reporting & (before.episodes == 0)).sum()):
        summary += f"; {new} with no past, for which the fleet's stands in"
    if controls and not controlled:
        summary += f"; it takes {max(LEAST_CONTROLS, math.ceil(controls / 2))} controls with a past"
    energy = None
    if before.energy_j is not None and after.energy_j is not None:
        energy_level = _CONCERN / stage_rules.days
        energy = ratio(before.energy_j, after.energy_j, evidence.trying, energy_level)
    concerns = [*_concerns(rules, stage, evidence, success)]
    if energy and energy[1] > 1 + rules.energy_margin:
        concerns.append(f"an episode takes {energy[0]:.2f} times the energy")
    undecided = controlled and not (worse or no_worse)
    changes = {
        "controls": success.controls,
        "worse": worse,
        "no_worse": no_worse and not worse,
        "summary": summary,
        "concerns": tuple(concerns),
        "interventions": _interventions(evidence),
        "energy_factor": energy and energy[0],
        "days_needed": _days_needed(stage_rules, number, success) if undecided else None,
    }
    return measured.model_copy(update=changes)


def chance(rules: Rules, stage: Stage, before: Tally, trying: Array, days: int) -> float:
    """The probability that an equally good policy passes in `days`, if robots work as they have."""
    stage_rules, known = rules.judged(stage), before.episodes > 0
    if (known & ~trying).sum() < LEAST_CONTROLS or not (known & trying).any():
        return 0.0
    after = _scaled(before, days / np.maximum(before.days, 1))
    success = StageEvidence(before, after, trying).success()
    error = success.error(success.local_margin(stage_rules.margin))
    room = _excess(success, stage_rules.margin, stage_rules.days, 0.0) * error
    return float(scipy.special.ndtr(room / success.error(0)))


def analyse_shadow(rules: Rules, reports: Sequence[ShadowReport]) -> InterimResult:
    """One sum for each robot. A shadow moves nothing, so it can show faults and not success."""
    if not reports:
        return InterimResult(summary="no robot has reported on the shadow")
    total = ShadowReport.total(reports)
    concerns = []
    if total.agreement is not None and total.agreement < rules.shadow.agreement:
        concerns.append(f"it agrees in under {rules.shadow.agreement:.0%} of steps")
    return InterimResult(
        robots=len(reports),
        worse=total.faults > 0,
        no_worse=not total.faults,
        summary=f"{total}, on {len(reports)} robots",
        concerns=tuple(concerns),
    )


def analyse_production(rules: Rules, evidence: StageEvidence) -> InterimResult:
    """Every robot is `trying`. Those without a past have nothing to be compared with."""
    known = evidence.before.episodes > 0
    if not (robots := int((known & evidence.reported).sum())):
        return InterimResult(summary="no robot has reports to compare")
    evidence = StageEvidence(evidence.before, _scaled(evidence.after, known), evidence.trying)
    success, no_falls = evidence.success(), evidence.no_falls()

    def lost(margin: float, level: float) -> bool:
        return any(
            contrast.loss > margin and contrast.exceeds(0) > contrast.quantile(level)
            for contrast in (success, no_falls)
            if contrast
        )

    concerns = ("worse than its robots' past",) if lost(rules.beta.margin, FAILS_WRONGLY) else ()
    changes = {"worse": lost(rules.production.margin, _CONCERN), "concerns": concerns}
    return _measured(success, no_falls, robots).model_copy(update=changes)


def _measured(success: Contrast, no_falls: Contrast | None, robots: int) -> InterimResult:
    rates = MetricChange(expected=success.expected, observed=success.observed)
    falls = None
    if no_falls:
        falls = MetricChange(expected=1 - no_falls.expected, observed=1 - no_falls.observed)
    return InterimResult(
        robots=robots,
        summary=f"unaided success {rates}, falls {falls or 'none'}, on {robots} robots",
        success=rates,
        error=success.error(success.loss),
        falls=falls,
    )


def _excess(success: Contrast, margin: float, analyses: int, loss: float | None = None) -> float:
    return success.rules_out(margin, loss) - success.quantile(PASSES_WRONGLY / analyses)


def _concerns(
    rules: Rules, stage: Stage, evidence: StageEvidence, success: Contrast
) -> Iterator[str]:
    stage_rules, before, after = rules.judged(stage), evidence.before, evidence.after
    level = _CONCERN / stage_rules.days
    if success.loss > stage_rules.margin:
        yield f"the loss looks greater than the margin of {100 * stage_rules.margin:.0f} points"
    outliers = success.each_exceeds(rules.canary.margin)
    if harmed := int((outliers > success.quantile(level / len(outliers))).sum()):
        yield f"{harmed} of the robots lost more than {100 * rules.canary.margin:.0f} points"
    for kind, counts in sorted(after.failures.items()):
        earlier = before.failures.get(kind, 0 * counts)
        if not counts[evidence.trying].any():
            continue
        if not earlier.any() and not counts[~evidence.trying].any():
            yield f"a new kind of failure: {kind}"
            continue
        without_kind = evidence.contrast(before.episodes - earlier, after.episodes - counts)
        if without_kind.exceeds(0) > without_kind.quantile(level / len(after.failures)):
            shares = MetricChange(
                expected=1 - without_kind.expected, observed=1 - without_kind.observed
            )
            yield f"more episodes with {kind}: {shares}"


def _interventions(evidence: StageEvidence) -> MetricChange | None:
    before, after = evidence.before, evidence.after
    robots = evidence.trying & evidence.reported & (before.episodes > 0)
    if before.interventions is None or after.interventions is None or not robots.any():
        return None
    return MetricChange(
        expected=float(np.mean(before.interventions[robots] / before.episodes[robots])),
        observed=float(np.mean(after.interventions[robots] / after.episodes[robots])),
    )


def _days_needed(stage_rules: Canary | Beta, number: int, success: Contrast) -> int | None:
    local = success.local_margin(stage_rules.margin)
    least = success.quantile(PASSES_WRONGLY / stage_rules.days)
    for days in range(number + 1, stage_rules.days + 1):
        if local - success.loss > least * success.error(local, longer=days / number):
            return days - number
    return None


def _scaled(tally: Tally, factor: Array) -> Tally:
    names = "days", "episodes", "successes", "falls"
    return Tally(**{name: getattr(tally, name) * factor for name in names})

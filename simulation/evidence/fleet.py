"""The dossier of a robot with no simulator: a run's private score, and shadow running.

Neither lets the candidate move a robot. It has no I/O, and holds totals and no robot's own figures.
"""

import math
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from scipy.special import ndtri

from covey.core.health import Shadowing
from covey.core.manifest import FleetTotals
from covey.core.spend import Spend
from covey.core.values import Digest, Value
from covey.simulation.evidence import intervals
from covey.simulation.evidence.intervals import ALPHA, Interval
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.verdicts import Gate, Validation

CAVEAT = (
    "This is no closed-loop test. The candidate has moved no robot, real or simulated: it was only "
    "asked what it would have done on the current policy's observations. Errors that build up "
    "under its own control cannot show here, so the canary is its first real trial."
)


class Score(Value):
    """The mean held-out loss in one sum."""

    mean: float
    noise: float  # the standard deviation of the privacy noise in it
    robots: int


class Scores(Value):
    run: int
    task: str
    privacy: Spend | None
    cap: float  # of an episode's loss
    before: Score
    after: Score
    unshared: int  # the most robots that can have been in only one of the two sums

    @property
    def change(self) -> Interval:
        """A robot's mean lies between 0 and the cap, which bounds what an unshared one adds."""
        before, after = self.before, self.after
        means = np.clip([before.mean, after.mean], 0, self.cap)
        spread = float((means * (self.cap - means)).max())  # Bhatia and Davis's bound
        turnover = self.unshared * spread / min(before.robots, after.robots) ** 2
        half = float(ndtri(1 - ALPHA)) * math.sqrt(before.noise**2 + after.noise**2 + turnover)
        change = after.mean - before.mean
        return Interval(change, change - half, change + half)


class Shadowed(Value):
    """Over all robots. The robot is the unit of each test."""

    total: Shadowing
    agreement: float | None  # the robots' mean; None unless two had steps without an operator
    least_agreement: float | None
    robots_closer: int  # on which it was nearer to the operator in most episodes with one
    robots_further: int

    @classmethod
    def of(cls, robots: Sequence[Shadowing]) -> Self:
        shares = np.array([each.agreement for each in robots if each.steps], dtype=float)
        agreement = intervals.mean(shares) if len(shares) > 1 else None
        return cls(
            total=Shadowing.total(robots),
            agreement=agreement and agreement.estimate,
            least_agreement=agreement and max(agreement.low, 0),
            robots_closer=sum(each.closer > each.further for each in robots),
            robots_further=sum(each.closer < each.further for each in robots),
        )


class FleetDossier(Value):
    format: Literal[1] = 1
    basis: Literal["fleet"] = "fleet"
    closed_loop: Literal[False] = False
    caveat: str = CAVEAT
    candidate_sha256: Digest
    current_sha256: Digest
    settings: ValidationSettings
    gates: tuple[Gate, ...]
    scores: Scores | None
    robots: int  # that reported it as their shadow
    shadow: Shadowed | None  # None for too few robots, whose sums would be their own figures

    @property
    def from_clips(self) -> None:
        """No clip takes part."""

    def verdict(self, inference_ms: float | None = None) -> Validation:
        return Validation(
            basis="fleet",
            candidate_sha256=self.candidate_sha256,
            current_sha256=self.current_sha256,
            gates=self.gates,
            inference_ms=inference_ms,
            fleet=FleetTotals(
                score_before=self.scores and self.scores.before.mean,
                score_after=self.scores and self.scores.after.mean,
                shadow_robots=self.robots,
                shadow_episodes=self.shadow and self.shadow.total.episodes,
            ),
        )


def judged(
    candidate_sha256: str,
    current_sha256: str,
    settings: ValidationSettings,
    scores: Scores | str,
    robots: Sequence[Shadowing],
    inference: Gate,
) -> FleetDossier:
    """`scores` may be the reason why there are none. `robots` has one sum for each."""
    shadow = Shadowed.of(robots) if len(robots) >= settings.shadow_robots else None
    known = scores if isinstance(scores, Scores) else None
    gates = [_score(scores, settings), _enough(len(robots), shadow, settings)]
    if shadow:
        faults = shadow.total.faults
        detail = f"an error or a NaN in {faults} of {shadow.total.episodes} episodes"
        gates += [Gate(name="No faults", passed=not faults, detail=detail)]
        gates += [_agreement(shadow, settings)]
        if shadow.total.closer or shadow.total.further or not known or known.task == "corrections":
            gates += [_operator(shadow, settings)]
    return FleetDossier(
        candidate_sha256=candidate_sha256,
        current_sha256=current_sha256,
        settings=settings,
        gates=(*gates, inference),
        scores=known,
        robots=len(robots),
        shadow=shadow,
    )


def _score(scores: Scores | str, settings: ValidationSettings) -> Gate:
    if isinstance(scores, str):
        return Gate(name="Private score", passed=False, detail=scores)
    change, before = scores.change, scores.before.mean
    limit = 0.0 if settings.must_improve else settings.score_margin * max(before, 0)
    detail = (
        f"held-out loss {before:.3g} to {scores.after.mean:.3g} in run {scores.run}; the change "
        f"({change.low:+.3g} to {change.high:+.3g}) must lie under {limit:.3g}"
    )
    if change.low < limit <= change.high:
        detail += "; a larger held_out or more robots would narrow it"
    return Gate(name="Private score", passed=change.high < limit, detail=detail)


def _enough(robots: int, shadow: Shadowed | None, settings: ValidationSettings) -> Gate:
    passed = shadow is not None and shadow.total.episodes >= settings.shadow_episodes
    seen = f"{robots} robots" + (f" and {shadow.total.episodes} episodes" if shadow else "")
    detail = f"{seen}; it takes {settings.shadow_robots} and {settings.shadow_episodes} episodes"
    if not passed:
        detail += "; sign it with `covey release create --shadow-only`, and roll that out"
    return Gate(name="Enough shadow running", passed=passed, detail=detail)


def _agreement(shadow: Shadowed, settings: ValidationSettings) -> Gate:
    least, wanted = shadow.least_agreement, settings.shadow_agreement
    detail = "too few robots had steps without an operator"
    if least is not None:
        detail = (
            f"it agrees with the current policy in {shadow.agreement:.0%} of unaided steps "
            f"(at least {least:.0%}), and must in {wanted:.0%}"
        )
    passed = least is not None and least >= wanted
    return Gate(name="Agrees in ordinary work", passed=passed, detail=detail)


def _operator(shadow: Shadowed, settings: ValidationSettings) -> Gate:
    closer, further = shadow.robots_closer, shadow.robots_further
    detail = f"nearer than the current policy on {closer} robots, and further on {further}"
    if settings.must_improve:
        passed = intervals.chance(closer, further) <= ALPHA
    else:
        passed = bool(shadow.total.closer) and intervals.chance(further, closer) > ALPHA
    if not (passed or further):
        detail += "; it takes more robots with takeovers, whose logs hold the policy's proposals"
    return Gate(name="Nearer the operator", passed=passed, detail=detail)

"""The dossier of a robot with no simulator: open-loop errors, and shadow running.

Neither lets the candidate move a robot. It has no I/O, and holds totals and no robot's own figures.
"""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
from pydantic import Field

from covey.core.policy.manifest import FleetTotals
from covey.core.policy.spend import Spend
from covey.core.protocol.health import ShadowReport
from covey.core.values import Digest, Value
from covey.simulation.evidence import intervals, open_loop
from covey.simulation.evidence.intervals import ALPHA
from covey.simulation.evidence.open_loop import OpenLoop
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.verdicts import Gate, Validation

CAVEAT = (
    "This is no closed-loop test. The candidate has moved no robot, real or simulated: it was only "
    "asked what it would have done on recorded observations, in open loop. Errors that build up "
    "under its own control cannot show here, so the canary is its first real trial."
)
ENOUGH_SHADOW = "Enough shadow running"


class LossScore(Value):
    """The mean held-out loss in one sum."""

    mean: float
    noise: float  # the standard deviation of the privacy noise in it
    robots: int


class Scores(Value):
    """What a dossier of format 1 has in place of `errors`: a run's first and last scores."""

    run: int
    task: str
    privacy: Spend | None
    cap: float  # of an episode's loss
    before: LossScore
    after: LossScore
    unshared: int  # the most robots that can have been in only one of the two sums


class Shadowed(Value):
    """Over all robots. The robot is the unit of each test."""

    total: ShadowReport
    agreement: float | None  # the robots' mean; None unless two had steps without an operator
    least_agreement: float | None
    robots_closer: int  # on which it was nearer to the operator in most episodes with one
    robots_further: int

    @classmethod
    def of(cls, robots: Sequence[ShadowReport]) -> Self:
        shares = np.array([robot.agreement for robot in robots if robot.steps], dtype=float)
        agreement = intervals.mean(shares) if len(shares) > 1 else None
        return cls(
            total=ShadowReport.total(robots),
            agreement=agreement and agreement.estimate,
            least_agreement=agreement and max(agreement.low, 0),
            robots_closer=sum(robot.closer > robot.further for robot in robots),
            robots_further=sum(robot.closer < robot.further for robot in robots),
        )


class FleetDossier(Value):
    format: Literal[1, 2] = 2
    basis: Literal["fleet"] = "fleet"
    closed_loop: Literal[False] = False
    caveat: str = CAVEAT
    candidate_sha256: Digest
    current_sha256: Digest
    settings: ValidationSettings
    gates: tuple[Gate, ...]
    errors: tuple[OpenLoop, ...] = ()
    scores: Scores | None = Field(default=None, exclude_if=lambda scores: scores is None)
    robots: int  # that reported it as their shadow
    shadow: Shadowed | None  # None for too few robots, whose sums would be their own figures

    @property
    def from_clips(self) -> None:
        """No clip takes part."""

    def verdict(self, inference_ms: float | None = None) -> Validation:
        before, after = self._headline()
        return Validation(
            basis="fleet",
            candidate_sha256=self.candidate_sha256,
            current_sha256=self.current_sha256,
            gates=self.gates,
            inference_ms=inference_ms,
            fleet=FleetTotals(
                score_before=before,
                score_after=after,
                shadow_robots=self.robots,
                shadow_episodes=self.shadow and self.shadow.total.episodes,
            ),
        )

    def _headline(self) -> tuple[float | None, float | None]:
        """The current policy's error and the candidate's, from the first source that can judge."""
        if self.scores:
            return self.scores.before.mean, self.scores.after.mean
        for source in self.errors:
            paired = open_loop.paired_errors(source, self.candidate_sha256, self.current_sha256)
            if paired and source.can_prove:
                return paired.before.value, paired.after.value
        return None, None


def judged(
    candidate_sha256: str,
    current_sha256: str,
    settings: ValidationSettings,
    task: str,
    errors: Sequence[OpenLoop],
    robots: Sequence[ShadowReport],
    inference: Gate,
) -> FleetDossier:
    """`robots` has one sum for each robot that shadowed the candidate.

    Cloning is judged on every step of its episodes, and so needs no shadow. Another task's examples
    leave out the robots' ordinary work, which only a shadow shows.
    """
    shadow = Shadowed.of(robots) if len(robots) >= settings.shadow_robots else None
    gates = open_loop.against_current(errors, candidate_sha256, current_sha256, settings)
    cloning = task == "cloning"
    if cloning and settings.beat_holding:
        gates += open_loop.against_holding(errors, candidate_sha256)
    if not cloning:
        gates.append(_enough(len(robots), shadow, settings))
    if shadow:
        total = shadow.total
        detail = f"an error or a NaN in {total.faults} of {total.episodes} episodes"
        gates.append(Gate(name="No faults", passed=not total.faults, detail=detail))
        if shadow.agreement is not None or not cloning:
            gates.append(_agreement(shadow, settings))
        if total.closer or total.further or task == "corrections":
            gates.append(_operator(shadow, settings))
    return FleetDossier(
        candidate_sha256=candidate_sha256,
        current_sha256=current_sha256,
        settings=settings,
        gates=(*gates, inference),
        errors=tuple(errors),
        robots=len(robots),
        shadow=shadow,
    )


def _enough(robots: int, shadow: Shadowed | None, settings: ValidationSettings) -> Gate:
    passed = shadow is not None and shadow.total.episodes >= settings.shadow_episodes
    seen = f"{robots} robots" + (f" and {shadow.total.episodes} episodes" if shadow else "")
    detail = f"{seen}; it takes {settings.shadow_robots} and {settings.shadow_episodes} episodes"
    if not passed:
        detail += "; sign it with `covey release create --shadow-only`, and roll that out"
    return Gate(name=ENOUGH_SHADOW, passed=passed, detail=detail)


def _agreement(shadow: Shadowed, settings: ValidationSettings) -> Gate:
    least, required = shadow.least_agreement, settings.shadow_agreement
    detail = "too few robots had steps without an operator"
    if least is not None:
        detail = (
            f"it agrees with the current policy in {shadow.agreement:.0%} of unaided steps "
            f"(at least {least:.0%}), and must in {required:.0%}"
        )
    passed = least is not None and least >= required
    return Gate(name="Agrees in ordinary work", passed=passed, detail=detail)


def _operator(shadow: Shadowed, settings: ValidationSettings) -> Gate:
    closer, further = shadow.robots_closer, shadow.robots_further
    detail = f"nearer than the current policy on {closer} robots, and further on {further}"
    if settings.must_improve:
        passed = intervals.sign_test(closer, further) <= ALPHA
    else:
        passed = bool(shadow.total.closer) and intervals.sign_test(further, closer) > ALPHA
    if not (passed or further):
        detail += "; it takes more robots with takeovers, whose logs hold the policy's proposals"
    return Gate(name="Nearer the operator", passed=passed, detail=detail)

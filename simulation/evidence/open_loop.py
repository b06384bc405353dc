"""The gates on a policy's open-loop error, for a fleet with no simulator. The rules:

- A source shows a policy to be no worse if a rise in the mean error of `score_margin` is ruled out.
- It shows it to be better if also the mean is lower, and it wins over half of the episodes.
- One source must show what is asked, and none may show the policy to be worse. On a test set, a
  mean that rises by more than the margin counts as that.
- Episodes that a policy was fitted to can only count against it, unless privacy limited the fit.

The intervals are two-sided at 95%, which leaves each source half of a 5% chance of error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from covey.core.policy.spend import Spend
from covey.core.values import Value
from covey.privacy.dp.plan import LARGEST_EPSILON
from covey.privacy.jobs.comparison import ErrorComparison, PairedDifference
from covey.privacy.jobs.estimates import Estimate
from covey.simulation.evidence.settings import ValidationSettings
from covey.simulation.evidence.verdicts import Gate

_GATES = {"stored": "Private score", "test": "Public test set"}
_NO_EVIDENCE = (
    "nothing compares it with the current policy; run `covey evaluate` on it, or add a test set "
    "with `covey public add --test`"
)


class OpenLoop(Value):
    """Errors on one set of episodes: the robots' stored ones, or public ones."""

    source: Literal["stored", "test", "fitted"]
    task: str
    comparison: ErrorComparison
    run: int | None = None  # that evaluated it on the robots
    privacy: Spend | None = None  # of that run
    trained_on: bool = False  # the candidate may have trained on these episodes
    may_be_overfitted: bool = False  # it did so with too little privacy to limit the fit

    @property
    def where(self) -> str:
        if self.source == "stored":
            episodes = (
                "episodes that it may have trained on" if self.trained_on else "stored episodes"
            )
            return f"{episodes}, in run {self.run}"
        return "the public test set" if self.source == "test" else "the public training episodes"

    @property
    def can_prove(self) -> bool:
        return self.source != "fitted" and not self.may_be_overfitted


@dataclass(frozen=True)
class PairedErrors:
    """The candidate against one other policy, on one source."""

    source: OpenLoop
    before: Estimate  # the other policy's error
    after: Estimate
    change: Estimate
    wins: Estimate

    def __str__(self) -> str:
        episodes, capped = self.source.comparison.episodes, self.source.comparison.capped
        text = (
            f"open-loop error {self.before.value:.3g} to {self.after.value:.3g} on "
            f"{self.source.where}; the change is {self.change:+.2g}, and it is lower in "
            f"{self.wins:.0%} of {f'about {episodes.value:.0f} ' if episodes else ''}episodes"
        )
        if capped and capped.high >= 0.005:
            text += f"; larger errors could hide above the cap in up to {capped.high:.0%} of them"
        return text


def paired_errors(source: OpenLoop, candidate: str, other: str | None) -> PairedErrors | None:
    """Policies are named by their hashes, and holding position by None. None without estimates."""
    ours, theirs = source.comparison.of(candidate), source.comparison.of(other)
    if not (ours and theirs and ours.error and theirs.error):
        return None
    pair = source.comparison.between(ours, theirs) or _tie(ours.name)
    if not (pair.difference and pair.wins):
        return None
    return PairedErrors(source, theirs.error, ours.error, pair.difference, pair.wins)


def against_current(
    sources: Sequence[OpenLoop], candidate: str, current: str, settings: ValidationSettings
) -> list[Gate]:
    gated = [source for source in sources if source.source in _GATES]
    judged = [(source, paired_errors(source, candidate, current)) for source in gated]
    if not judged:
        return [Gate(name=_GATES["stored"], passed=False, detail=_NO_EVIDENCE)]
    proven = any(pair and _proves(pair, settings) for _, pair in judged)
    gates = []
    for source, pair in judged:
        worse = pair is not None and _shows_worse(pair, settings)
        detail = str(pair) if pair else f"no error on {source.where}: {source.comparison.problem}"
        if not (proven or worse):
            detail += f"; {_remedy(source, settings)}"
        gates.append(Gate(name=_GATES[source.source], passed=proven and not worse, detail=detail))
    return gates


def against_holding(sources: Sequence[OpenLoop], candidate: str) -> list[Gate]:
    """A policy that imitates must beat one that does nothing.

    On the first source that can prove it, its mean must be lower, or it must win most episodes.
    """
    pairs = [pair for source in sources if (pair := paired_errors(source, candidate, None))]
    worse = next((pair for pair in pairs if pair.change.low > 0), None)
    pairs = [pair for pair in pairs if pair.source.can_prove]
    if not (worse or pairs):
        return []
    passed = not worse and (pairs[0].change.value < 0 or pairs[0].wins.low > 0.5)
    return [Gate(name="Beats holding position", passed=passed, detail=str(worse or pairs[0]))]


def _proves(pair: PairedErrors, settings: ValidationSettings) -> bool:
    no_worse = pair.change.high <= settings.score_margin * abs(pair.before.value)
    better = pair.change.high < 0 or (pair.change.value < 0 and pair.wins.low > 0.5)
    return pair.source.can_prove and no_worse and (better or not settings.must_improve)


def _shows_worse(pair: PairedErrors, settings: ValidationSettings) -> bool:
    """A test set has no cap, so it alone shows rare large errors, which also widen its interval."""
    margin = settings.score_margin * abs(pair.before.value)
    if pair.source.source == "test" and pair.change.value > margin:
        return True
    allowed = 0.0 if settings.must_improve else margin
    return pair.change.low > allowed


def _remedy(source: OpenLoop, settings: ValidationSettings) -> str:
    if not source.can_prove:
        return (
            f"without privacy at epsilon {LARGEST_EPSILON:g} or less, those episodes prove "
            "nothing. Set held_out in the run file, or add a public test set"
        )
    goal = "better" if settings.must_improve else "no worse"
    return f"that does not show it to be {goal}. More episodes would narrow the intervals"


def _tie(name: str) -> PairedDifference:
    """The candidate is the current policy."""
    zero, half = Estimate.around(0, 0), Estimate.around(0.5, 0)
    return PairedDifference(first=name, second=name, difference=zero, wins=half)

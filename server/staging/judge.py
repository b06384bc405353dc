"""Decide a rollout's stage. It has no I/O, and keeps these rules:

- A safety event, or a policy that is shown to be worse, ends the rollout at once, paused or not.
- Promotion takes time, a report from every robot in the stage, and proof that it is no worse.
- A person may waive the proof, the missing robots or the concerns, each by name. Nobody can waive
  the time, or that at least one robot has worked under the new policy.
- A stage that is still undecided days after its last analysis is rolled back, unless it is paused.
"""

from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum

from covey.core.values import Value
from covey.server.settings.rollout import Rules, Stage
from covey.server.staging.interim_analysis import InterimResult


class Verdict(StrEnum):
    PROMOTE = "promote"
    WAIT = "not enough evidence"
    ROLL_BACK = "roll back"


class Waiver(StrEnum):
    EVIDENCE = "evidence"
    MISSING = "missing"
    CONCERNS = "concerns"


@dataclass(frozen=True, kw_only=True)
class Situation:
    stage: Stage
    elapsed: timedelta
    finding: InterimResult | None  # of the latest analysis
    analyses: int  # so far
    missing: int = 0  # of the stage's robots: silent, erased, isolated, or without consent
    incident: str | None = None
    paused: bool = False
    resumed: timedelta = timedelta()  # when, from the stage's start
    approved: bool = False
    waived: frozenset[Waiver] = frozenset()


class StageDecision(Value):
    verdict: Verdict
    reason: str
    needs: tuple[str, ...] = ()  # before it can be promoted
    needs_person: bool = False  # waiting will not do


def judge(rules: Rules, situation: Situation) -> StageDecision:
    """Decide whether to promote, wait or roll back. Silence is never success."""
    stage_rules, finding = rules.of(situation.stage), situation.finding
    if situation.incident:
        return StageDecision(
            verdict=Verdict.ROLL_BACK, reason=f"a safety event: {situation.incident}"
        )
    if finding and finding.worse:
        reason = f"worse than before: {finding.summary}"
        return StageDecision(verdict=Verdict.ROLL_BACK, reason=reason)
    summary = finding.summary if finding else "no day has been reported yet"
    lacking = _lacking(rules, situation)
    needs = [*lacking]
    unapproved = stage_rules.approval and not situation.approved
    if unapproved:
        needs.append("an approval")
    if (hours := stage_rules.hours - situation.elapsed / timedelta(hours=1)) > 0:
        needs.append(f"{hours:.1f} more hours")
    if situation.paused:
        needs.append("to be resumed")
    if not needs:
        proved = finding and finding.no_worse and not (situation.missing or finding.concerns)
        reason = f"{'no worse' if proved else 'approved'} in {situation.stage}: {summary}"
        return StageDecision(verdict=Verdict.PROMOTE, reason=reason)
    deadline = max(
        timedelta(days=stage_rules.days + 1), timedelta(hours=stage_rules.hours), situation.resumed
    )
    if not situation.paused and situation.elapsed > deadline + timedelta(days=rules.patience_days):
        reason = f"undecided for too long, for it lacked {'; '.join(needs)}"
        return StageDecision(verdict=Verdict.ROLL_BACK, reason=reason)
    stuck = situation.analyses >= stage_rules.days if lacking else unapproved
    return StageDecision(
        verdict=Verdict.WAIT, reason=summary, needs=tuple(needs), needs_person=stuck
    )


def _lacking(rules: Rules, situation: Situation) -> list[str]:
    finding, lacking = situation.finding, []
    if situation.missing and Waiver.MISSING not in situation.waived:
        lacking.append(f"reports from {situation.missing} of its robots")
    if not (finding and finding.robots):
        return [*lacking, "a day's work under the new policy"]
    if not finding.no_worse and Waiver.EVIDENCE not in situation.waived:
        proof = f"proof that it loses under {100 * rules.judged(situation.stage).margin:.0f} points"
        days = finding.days_needed
        unit = "day" if days == 1 else "days"
        when = f"about {days} more {unit}" if days else "unlikely within its days"
        lacking.append(f"{proof} ({when})")
    if Waiver.CONCERNS not in situation.waived:
        lacking += [f"a person's view, since {concern}" for concern in finding.concerns]
    return lacking

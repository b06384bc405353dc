"""Decide a rollout stage from robots' own reports. It has no I/O, and keeps these rules:

- Each robot is compared with its own past, since sites differ more than policies do.
- A policy that is shown to be worse goes at once.
- Promotion takes time, a report from every robot in the stage, and proof that it is no worse.
- A stage that cannot show that within a week is rolled back.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum


class Stage(StrEnum):
    CANARY = "canary"
    BETA = "beta"
    PRODUCTION = "production"
    ROLLED_BACK = "rolled back"


class Verdict(StrEnum):
    PROMOTE = "promote"
    WAIT = "wait"
    ROLL_BACK = "roll back"


SHORTEST = timedelta(hours=24)
LONGEST = timedelta(days=7)
MARGINS = {Stage.CANARY: 0.30, Stage.BETA: 0.10}  # the loss that a stage must rule out
_NO_WORSE_Z, _WORSE_Z = 1.645, 2.326  # one-sided 95% and 99%


@dataclass(frozen=True)
class Counts:
    episodes: int = 0
    successes: int = 0
    falls: int = 0


@dataclass(frozen=True)
class Witness:
    """One robot, under the policy in production and under the new one."""

    before: Counts
    after: Counts
    silent: bool  # in this stage


def judge(stage: Stage, witnesses: Sequence[Witness], elapsed: timedelta) -> tuple[Verdict, str]:
    """Silence is never success."""
    heard = [each for each in witnesses if each.before.episodes and each.after.episodes]
    lacking = "no robot has reported on both policies"
    if heard:
        success = _gain(heard, lambda counts: counts.successes)
        standing = _gain(heard, lambda counts: counts.episodes - counts.falls)
        seen = _describe(heard)
        if any(gain + _WORSE_Z * error < 0 for gain, error in (success, standing)):
            return Verdict.ROLL_BACK, f"worse than before: {seen}"
        if silent := sum(each.silent for each in witnesses):
            lacking = f"silent robots: {silent} of {len(witnesses)}"
        elif any(
            gain - _NO_WORSE_Z * error < -MARGINS[stage] for gain, error in (success, standing)
        ):
            lacking = f"not yet shown to be no worse: {seen}"
        elif elapsed < SHORTEST:
            lacking = "the stage lasts 24 hours"
        else:
            return Verdict.PROMOTE, f"no worse in {stage}: {seen}"
    return (Verdict.WAIT if elapsed < LONGEST else Verdict.ROLL_BACK), lacking


def _gain(witnesses: Sequence[Witness], good: Callable[[Counts], int]) -> tuple[float, float]:
    """The robots' mean change in a rate, and its standard error (Agresti and Caffo 2000)."""
    gain = variance = 0.0
    for each in witnesses:
        for sign, counts in (-1, each.before), (1, each.after):
            trials = counts.episodes + 2
            rate = (good(counts) + 1) / trials
            gain += sign * good(counts) / counts.episodes
            variance += rate * (1 - rate) / trials
    return gain / len(witnesses), math.sqrt(variance) / len(witnesses)


def _describe(witnesses: Sequence[Witness]) -> str:
    def change(field: str) -> str:
        sides = [each.before for each in witnesses], [each.after for each in witnesses]
        before, after = (
            sum(getattr(counts, field) / counts.episodes for counts in side) / len(side)
            for side in sides
        )
        return f"{before:.0%} to {after:.0%}"

    return f"unaided success {change('successes')}, falls {change('falls')}"

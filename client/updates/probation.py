"""Whether a new policy keeps its place on this robot. It needs no server and no clock.

A robot at a hard site fails often under any policy, so a trial is compared with its own past.
"""

from collections.abc import Sequence
from math import comb
from typing import Literal, TypeAlias

Outcome: TypeAlias = Literal["succeeded", "failed", "fell", "faulted", "unfinished"]
Cause: TypeAlias = Literal["fault", "crashes", "falls", "failures", "contract"]

EPISODES = 20  # that a trial lasts
HISTORY = 100  # episodes of the earlier policy that it is compared with
LEAST_HISTORY = 10
CRASHES = 3  # in a row
LEVEL = 0.001  # for each of the two tests, after each episode


def judge(trial: Sequence[Outcome], past: Sequence[Outcome]) -> Cause | None:
    """Why to go back, if there is a reason."""
    if "faulted" in trial:
        return "fault"
    if list(trial[-CRASHES:]) == ["unfinished"] * CRASHES:
        return "crashes"
    trial, past = finished(trial), finished(past)[-HISTORY:]
    if len(past) < LEAST_HISTORY:
        return "failures" if len(trial) >= LEAST_HISTORY and "succeeded" not in trial else None
    if _chance(trial, past, {"fell"}) < LEVEL:
        return "falls"
    return "failures" if _chance(trial, past, {"fell", "failed"}) < LEVEL else None


def finished(outcomes: Sequence[Outcome]) -> list[Outcome]:
    return [outcome for outcome in outcomes if outcome != "unfinished"]


def _chance(trial: Sequence[Outcome], past: Sequence[Outcome], bad: set[Outcome]) -> float:
    """Fisher's exact test: that an equal policy would have had this many of the bad episodes."""
    seen = sum(outcome in bad for outcome in trial)
    total = seen + sum(outcome in bad for outcome in past)
    ways = (comb(len(trial), k) * comb(len(past), total - k) for k in range(seen, total + 1))
    return sum(ways) / comb(len(trial) + len(past), total)

"""Decide when a cohort of robots can sum. Robots come and go with their chargers.

A robot that connects anew has lost its session, so the cohort opens another for the sums that are
left. Waiting costs no privacy, and a sum that fails does, so none is asked without a quorum.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

Present: TypeAlias = Mapping[str, int]
"""The robots that are ready now, each with the number of its connection."""

_NEWCOMERS = 0.1  # the share for which it is worth opening a session again
_SHIFT_GAP_S = 1800.0  # answers to the readiness probe that are further apart are of two shifts


@dataclass
class Attendance:
    invited: dict[str, int] = field(default_factory=dict)  # each robot's connection, when it was
    members: Collection[str] = ()  # of the open session
    declined: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Quorum:
    action: Literal["sum", "open", "wait", "give up"]
    robots: list[str]  # that are ready and willing


def next_step(past: Attendance, allowed: Collection[str], present: Present, quorum: int) -> Quorum:
    """Whether a cohort can ask its next sum, needs a new session, must wait, or cannot go on."""
    refusing = {robot for robot in past.declined if present.get(robot) == past.invited[robot]}
    willing = [robot for robot in allowed if robot not in refusing]
    here = [robot for robot in willing if robot in present]
    staying = [
        robot for robot in here if robot in past.members and present[robot] == past.invited[robot]
    ]
    newcomers = [robot for robot in here if present[robot] != past.invited.get(robot)]
    if len(willing) < quorum:
        return Quorum("give up", willing)
    if len(staying) >= quorum and len(newcomers) < _NEWCOMERS * len(staying):
        return Quorum("sum", staying)
    return Quorum("open" if len(here) >= quorum else "wait", list(dict.fromkeys([*staying, *here])))


def cohorts_by_shift(answered_s: Mapping[str, float], size: int, fewest: int) -> list[list[str]]:
    """Divide robots into cohorts of at least `size`, by when each answered the readiness probe.

    No cohort spans two shifts, for its robots would never be ready together. A shift that is too
    small is left out. Only where that gives fewer than `fewest` cohorts are shifts ignored.
    """
    cohorts = [cohort for shift in _shifts(answered_s) for cohort in _divided(shift, size)]
    return cohorts if len(cohorts) >= fewest else _divided(list(answered_s), size)


def may_add_a_cohort(
    answered_s: Mapping[str, float], silent: int, now_s: float, size: int, fewest: int
) -> bool:
    """Whether it is worth waiting for the robots that have yet to answer the readiness probe."""
    shifts = _shifts(answered_s)
    if sum(len(shift) // size for shift in shifts) < fewest:
        return True
    is_open = now_s - answered_s[shifts[-1][-1]] <= _SHIFT_GAP_S
    spare = len(shifts[-1]) % size if is_open else 0
    return spare + silent >= size


def _shifts(answered_s: Mapping[str, float]) -> list[list[str]]:
    """`answered_s` is in the order of the answers."""
    shifts: list[list[str]] = []
    for robot, time_s in answered_s.items():
        if not shifts or time_s - answered_s[shifts[-1][-1]] > _SHIFT_GAP_S:
            shifts.append([])
        shifts[-1].append(robot)
    return shifts


def _divided(robots: Sequence[str], size: int) -> list[list[str]]:
    count = len(robots) // size
    return [part.tolist() for part in np.array_split(robots, count)] if count else []

"""Decide when a cohort of real robots can sum. Robots come and go with their chargers.

A robot that connects anew has lost its session, so the cohort opens another for the sums that are
left. Waiting costs no privacy, and a sum that fails does, so none is asked without a quorum.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Present: TypeAlias = Mapping[str, int]
"""The robots that are ready now, each with the number of its connection."""

_NEWCOMERS = 0.1  # the share for which it is worth opening a session again


@dataclass
class Attendance:
    invited: dict[str, int] = field(default_factory=dict)  # each robot's connection, when it was
    members: Collection[str] = ()  # of the open session
    declined: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Muster:
    action: Literal["sum", "open", "wait", "give up"]
    robots: list[str]  # that are ready and willing


def muster(past: Attendance, allowed: Collection[str], present: Present, quorum: int) -> Muster:
    refusing = {each for each in past.declined if present.get(each) == past.invited[each]}
    willing = [each for each in allowed if each not in refusing]
    here = [each for each in willing if each in present]
    staying = [
        each for each in here if each in past.members and present[each] == past.invited[each]
    ]
    newcomers = [each for each in here if present[each] != past.invited.get(each)]
    if len(willing) < quorum:
        return Muster("give up", willing)
    if len(staying) >= quorum and len(newcomers) < _NEWCOMERS * len(staying):
        return Muster("sum", staying)
    return Muster("open" if len(here) >= quorum else "wait", list(dict.fromkeys([*staying, *here])))

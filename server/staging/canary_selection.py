"""Which robots try a release. It has no I/O, and the same fleet and seed give the same choice."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from covey.core.text.names import among
from covey.core.values import sha256
from covey.server.settings.rollout import Rules, Stage


@dataclass(frozen=True)
class CanaryCandidate:
    name: str
    site: str
    success: float | None  # in the recent past, if it has one


def pick(
    rules: Rules,
    stage: Stage,
    candidates: Sequence[CanaryCandidate],
    audience: int,
    seed: str,
    already: Collection[str] = (),
) -> list[str]:
    """The stage's robots. The other candidates are its controls, and half are left for that.

    Those that have the release `already` stay, and robots with past reports come first.
    Canaries are drawn from the half of the fleet whose success is nearest its mean: one that always
    fails cannot show a loss, and one that never does has an easy site.
    """
    allowed = rules.canary.sites if stage is Stage.CANARY else ()
    chosen = [candidate for candidate in candidates if candidate.name in already]
    eligible = [
        candidate
        for candidate in candidates
        if candidate.name not in already
        and not among(candidate.site, rules.spared_sites)
        and (not allowed or among(candidate.site, allowed))
    ]
    eligible.sort(key=lambda robot: sha256(f"{seed} {robot.name}".encode()))
    rates = {robot.name: robot.success for robot in eligible if robot.success is not None}
    typical = set(rates)
    if stage is Stage.CANARY and rates:
        mean = sum(rates.values()) / len(rates)
        nearest_first = sorted(rates, key=lambda name: abs(rates[name] - mean))
        typical = set(nearest_first[: math.ceil(len(rates) / 2)])
    wanted = rules.of(stage).size(audience)
    if stage is not Stage.SHADOW:
        wanted = min(wanted, max(len(candidates) // 2, rules.of(stage).robots))
    sizes = Counter(candidate.site for candidate in candidates)
    for tier in (
        typical,
        set(rates) - typical,
        {candidate.name for candidate in eligible} - set(rates),
    ):
        pool = [candidate for candidate in eligible if candidate.name in tier]
        chosen += _over_sites(pool, wanted - len(chosen), chosen, sizes)
    return [candidate.name for candidate in chosen]


def _over_sites(
    pool: Sequence[CanaryCandidate],
    count: int,
    chosen: Sequence[CanaryCandidate],
    sizes: Counter[str],
) -> list[CanaryCandidate]:
    """One for each site, and then in proportion to their sizes (Adams's apportionment)."""
    taken, queues = Counter(candidate.site for candidate in chosen), defaultdict(list)
    for position, robot in reversed(list(enumerate(pool))):
        queues[robot.site].append(position)
    heap = [(taken[site] / sizes[site], queue.pop()) for site, queue in queues.items()]
    heapq.heapify(heap)
    picked: list[CanaryCandidate] = []
    while heap and len(picked) < count:
        picked.append(pool[heapq.heappop(heap)[1]])
        site = picked[-1].site
        taken[site] += 1
        if queue := queues[site]:
            heapq.heappush(heap, (taken[site] / sizes[site], queue.pop()))
    return picked

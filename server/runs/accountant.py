"""What the fleet's runs have really spent: for a policy, for a run, and for robots' next run.

The server does not know which episodes a run selected, so it takes each to have been in every run
that its robot was asked in. It therefore never shows less than a robot's own account.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Row, select

from covey.core.policy.spend import Composed, Spend
from covey.core.protocol.consent import Purpose
from covey.privacy.dp.composition import compose, cost
from covey.privacy.dp.plan import LARGEST_EPSILON, USUAL_DELTA, Guarantee, Plan, epsilon_of
from covey.server import runs
from covey.server.fleet import Fleet
from covey.server.lineage import Ancestry
from covey.server.robots import presence
from covey.server.robots.selection import Selection
from covey.server.runs import Run
from covey.server.staging import reports
from covey.server.storage.tables.runs import participants
from covey.server.training.turnout import Affordability

_ROUNDING = 1 + 1e-6


def of_policy(ancestry: Ancestry, policy_sha256: str, *further: Spend | None) -> Composed:
    """Compose all the runs that a policy descends from, and any `further` ones that build on it."""
    lineage = ancestry.of(policy_sha256)
    spends = [*further, *(spent.privacy for spent in lineage.federated)]
    return compose(spends, refined_by_clips=lineage.refined_by_clips)


def of_run(ancestry: Ancestry, run: Run) -> Composed:
    """Compose what a run has spent so far with all that its policy descends from."""
    own = [run.privacy] if run.checkpoint else []
    if not run.makes_policy:
        return compose(own)
    if run.policy_sha256:
        return of_policy(ancestry, run.policy_sha256)
    return of_policy(ancestry, ancestry.starting_policy(run.start, run.parent), *own)


def epsilon_left(fleet: Fleet, selection: Selection) -> float | None:
    """What the default floor leaves to an episode that was in every job since the last training.

    A run at more than this would leave such episodes out. None if nothing is left.
    """
    spent = 0.0
    for run in reversed(runs.listed(fleet)):
        overlaps = run.selection.covers(selection) or selection.covers(run.selection)
        if run.privacy and overlaps and run.kind == "federated":
            break
        if overlaps and not run.makes_policy:
            spent += _most_cost(run)
    if not spent:
        return LARGEST_EPSILON
    return math.floor(100 * epsilon_of(_cost_of(LARGEST_EPSILON) - spent)) / 100 or None


def affordability(
    fleet: Fleet, plan: Plan, robots: Collection[str], *, apart_from: int | None = None
) -> Affordability:
    """Judge a plan by what monitored robots report, and by the runs other than `apart_from`."""
    if (spend := plan.spend()) is None or not robots:
        return Affordability()
    needed, wanted = cost(spend), set(robots)
    robots_by_run: dict[int, set[str]] = defaultdict(set)
    with fleet.reading() as connection:
        check_ins = presence.latest(connection)
        monitored = reports.monitored(connection, fleet.clock.now())
        for number, robot in connection.execute(select(participants.c.run, participants.c.robot)):
            if robot in wanted and number != apart_from:
                robots_by_run[number].add(robot)
    reported = {
        name: check_ins[name]
        for name in wanted & check_ins.keys() & monitored
        if check_ins[name].epsilon_left is not None and plan.purpose is Purpose.TRAIN
    }
    most = max((row.epsilon_left for row in reported.values()), default=0.0)
    if len(reported) == len(wanted) and _cost_of(most) * _ROUNDING < needed:
        lower = ", or ask for a smaller epsilon" if most else ""
        return Affordability(
            refusal=f"none of its episodes can pay for epsilon {spend.epsilon:g}. At their last "
            f"check-in, its robots had none with more than {most:g} left. Wait until they have "
            f"recorded new episodes{lower}"
        )
    newest_first = reversed(runs.listed(fleet))
    earlier = [(run, robots_by_run[run.id]) for run in newest_first if run.id in robots_by_run]
    if 2 * _count_able_to_pay(reported, earlier, needed) >= len(wanted):
        return Affordability()
    return Affordability(doubt=_doubt(earlier, needed))


def _count_able_to_pay(
    reported: Mapping[str, Row[Any]], earlier: Sequence[tuple[Run, set[str]]], needed: float
) -> int:
    """How many robots have reported an episode that can pay, even after the runs since then."""
    left = {robot: _cost_of(row.epsilon_left) for robot, row in reported.items()}
    for run, robots in earlier:
        for robot in robots & reported.keys():
            if _last_sum(run) >= reported[robot].time:
                left[robot] -= cost(run.privacy)
    return sum(needed <= amount * _ROUNDING for amount in left.values())


def _doubt(earlier: Sequence[tuple[Run, set[str]]], needed: float) -> str | None:
    """Name the newest run whose episodes cannot pay again under the default floor."""
    spent: dict[str, float] = defaultdict(float)
    for run, robots in earlier:
        for robot in robots:
            spent[robot] += cost(run.privacy)
        if max(spent[robot] for robot in robots) + needed > _cost_of(LARGEST_EPSILON) * _ROUNDING:
            amount = f"epsilon {run.privacy.epsilon:g}" if run.privacy else "all privacy"
            return (
                f"run {run.id} of {run.created:%F} spent {amount} on {len(robots)} of these "
                "robots. Episodes from then may be unable to pay again, and are then left out"
            )
    return None


def _most_cost(run: Run) -> float:
    """A job that is still under way will go on to spend all that it asked for."""
    if run.state in runs.ACTIVE and run.settings["privacy"]:
        return Guarantee.model_validate(run.settings["privacy"]).cost
    return cost(run.privacy) if run.privacy else 0.0


def _last_sum(run: Run) -> datetime:
    records = run.checkpoint.history if run.checkpoint else ()
    return max((record.time for record in records), default=run.created)


def _cost_of(epsilon: float) -> float:
    return Guarantee(epsilon=min(epsilon, 1000), delta=USUAL_DELTA).cost if epsilon else 0.0

"""Compose what several runs spent into one guarantee. Every total that Covey shows comes from here.

Costs add up exactly (see `privacy.dp.accounting`). A total is an upper bound: it is what a unit
paid if it took part in every sum of every run.
"""

import math
from collections.abc import Iterable

from covey.core.policy.manifest import Manifest
from covey.core.policy.spend import Composed, Spend, Unit
from covey.privacy.dp.accounting import affordable_cost, epsilon_for, rounded_up
from covey.privacy.dp.plan import SPARE_DELTA

# Taking one episode away can turn a robot's whole clipped update around, and so move it twice as
# far as taking the robot away. A cost is the square of that distance.
_EPISODE_IN_A_ROBOT = 4.0


def cost(spend: Spend | None, unit: Unit = "episode") -> float:
    """What a run cost one unit. It is infinite where the run gives that unit no guarantee."""
    if spend is None or (spend.unit, unit) == ("episode", "robot"):
        return math.inf
    if not spend.releases:
        return 0.0
    run_cost = affordable_cost(spend.epsilon, spend.delta * (1 - SPARE_DELTA))
    return run_cost if spend.unit == unit else _EPISODE_IN_A_ROBOT * run_cost


def compose(spends: Iterable[Spend | None], *, refined_by_clips: bool = False) -> Composed:
    """The guarantee of these runs together. None stands for a run without privacy."""
    runs = list(spends)
    private = [spend for spend in runs if spend]
    unbounded = Composed(
        runs=len(runs),
        without_privacy=len(private) < len(runs),
        refined_by_clips=refined_by_clips,
    )
    if unbounded.without_privacy or not private:
        return unbounded
    spare = SPARE_DELTA * sum(spend.delta for spend in private)  # each run sets its own aside
    delta = max(min(spend.delta for spend in private), 2 * spare)

    def epsilon(unit: Unit) -> float:
        return rounded_up(epsilon_for(sum(cost(spend, unit) for spend in private), delta - spare))

    unit: Unit = "robot" if all(spend.unit == "robot" for spend in private) else "episode"
    bound = {"epsilon": epsilon(unit), "episode_epsilon": epsilon("episode")}
    return unbounded.model_copy(update=bound | {"delta": delta, "unit": unit})


def of_manifest(manifest: Manifest) -> Composed:
    """What a release's manifest shows alone, with no server.

    A manifest without its own `privacy` may be of a run without privacy, so it has no bound.
    """
    runs = len(manifest.ancestors_privacy) + (1 if manifest.privacy else 0)
    spends = [manifest.privacy, *manifest.ancestors_privacy] if runs else []
    composed = compose(spends, refined_by_clips=manifest.refined_by_clips)
    return composed.model_copy(update={"runs": runs})

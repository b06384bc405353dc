"""Decide from a run's noised counts whether episodes took part, or whether it learned only noise.

A robot whose episodes cannot pay sends noise in the usual form, so that only the sums can tell.
The counts travel inside the rounds' vectors, under the run's epsilon.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from covey.core.errors import RefusedError
from covey.privacy.dp.plan import Plan
from covey.server.training.checkpoint import SumRecord

_SHOWN = 3.0  # standard deviations above zero, at which a count shows that episodes took part
# A count is sharp if it would be this many standard deviations with two episodes on each robot.
_SHARP, _FEW_EPISODES = 5.0, 2


@dataclass(frozen=True)
class Affordability:
    """Whether robots' episodes can pay for a plan, as far as the server knows beforehand."""

    refusal: str | None = None  # if every robot has told that none can
    doubt: str | None = None  # if earlier runs may have left them too little


def require_episodes(plan: Plan, history: Sequence[SumRecord], expected: Affordability) -> None:
    """Raise `RefusedError` if the counts show no episodes, and that is more than chance.

    In a very small fleet the noise hides any count. Such a run fails only if there was already a
    reason to think that its episodes could not pay.
    """
    counted = [record for record in history if record.rows_noise]
    if not counted:
        return
    rows = sum(record.rows or 0.0 for record in counted)
    noise = math.hypot(*(record.rows_noise or 0.0 for record in counted))
    few = min(_FEW_EPISODES, plan.rows) * sum(record.robots for record in counted)
    reason = expected.refusal or expected.doubt
    if rows > _SHOWN * noise or not (reason or few >= _SHARP * noise):
        return
    what = "episodes" if plan.clip == "episode" else "robots"
    cause = reason or (
        "the robots have no episodes that can pay for it, or none in which the task finds "
        "examples. See `covey robot status` on one of them"
    )
    raise RefusedError(
        f"it learned only noise, and so made no policy: its rounds counted "
        f"{max(rows, 0) / len(counted):.0f} ± {2 * noise / len(counted):.0f} {what} with examples. "
        f"The likely cause: {cause}"
    )

"""What a training run can be expected to learn and to show, from its plan alone."""

import math
from collections.abc import Iterator

from covey.core.values import Value
from covey.privacy.dp.layout import UpdateLayout
from covey.privacy.dp.plan import Plan
from covey.privacy.jobs.comparison import fewest_episodes
from covey.server.training.run_file import RunFile

_WEEKS = 1, 2, 3, 4  # by default a robot keeps an episode for 30 days


class Weekly(Value):
    """One way to spend each episode's epsilon: in equal parts, over this many weekly runs."""

    weeks: int
    epsilon: float  # of each run
    episodes: int  # that a run needs for a gain
    new_episodes: int  # a week, over the whole fleet, that keep so many in use


class TrainingPower(Value):
    strategy: str
    rounds: int
    evaluations: int  # sums at its end, on which the gates rest
    for_a_gain: int | None  # the fewest episodes, or robots if those are the unit, to beat noise
    for_a_verdict: int | None  # the fewest episodes for which its evaluation gives errors
    weekly: tuple[Weekly, ...]


def analyse(run: RunFile, plan: Plan) -> TrainingPower:
    weekly = []
    if run.privacy and plan.clip == "episode":
        for weeks in sorted({*_WEEKS, run.weeks}):
            guarantee = run.privacy.divided(weeks)
            needed = plan.model_copy(update={"guarantee": guarantee}).episodes_for_a_gain
            new = math.ceil(needed / weeks)
            weekly.append(
                Weekly(weeks=weeks, epsilon=guarantee.epsilon, episodes=needed, new_episodes=new)
            )
    return TrainingPower(
        strategy=run.strategy.name,
        rounds=run.rounds,
        evaluations=plan.evaluations,
        for_a_gain=plan.episodes_for_a_gain if plan.guarantee else None,
        for_a_verdict=_for_a_verdict(plan),
        weekly=tuple(weekly),
    )


def warnings(plan: Plan, robots: int) -> Iterator[str]:
    """Where noise would drown even the most episodes that the run may take from these robots."""
    rows, unit = robots * plan.rows, "episodes" if plan.clip == "episode" else "robots"
    if plan.guarantee and rows < plan.episodes_for_a_gain:
        yield f"the noise would drown its {rows} {unit}; a gain takes {plan.episodes_for_a_gain}"
    if plan.held_out and plan.cohort * plan.held_out < (needed := UpdateLayout(plan).fewest_scored):
        yield (
            f"the noise would drown each round's score; that takes {needed} held-out episodes in a "
            f"cohort, and there can be {plan.cohort * plan.held_out}"
        )
    judged = robots * (plan.held_out or plan.episodes)
    if judged < (needed := _for_a_verdict(plan) or 0):
        advice = ". Hold out more, or none" if plan.held_out else ""
        yield (
            f"the noise would drown its evaluation, and it would fail its gates; that takes "
            f"{needed} episodes, and there can be {judged}{advice}"
        )


def _for_a_verdict(plan: Plan) -> int | None:
    if not plan.evaluations:
        return None
    noise = plan.job_noise(plan.cohort, plan.held_out > 0)
    return fewest_episodes(noise, plan.evaluations)

"""Print what a run would involve."""

from itertools import groupby
from typing import TYPE_CHECKING

import typer

from covey.cli.shared.output import show, table, tell

if TYPE_CHECKING:
    from covey.server.forecast import Forecast
    from covey.server.jobs.launch import JobForecast
    from covey.server.training.power import TrainingPower


def tell_of(found: "Forecast") -> None:
    """Say what a person should know even if they do not ask for the forecast."""
    from covey.server.robots.versions import LEFT_OUT

    for warning in found.warnings:
        tell("warning", warning)
    if outdated := found.left_out.get(LEFT_OUT):
        tell("warning", f"it leaves out {outdated} {LEFT_OUT}")


def show_forecast(found: "Forecast", as_json: bool) -> None:
    from covey.server.jobs.launch import JobForecast

    if as_json:
        print(found.model_dump_json())
    else:
        show(_rows(found))
        if found.training:
            _show_weeks(found.training)
        if isinstance(found, JobForecast):
            show_precision(found)
        print("\nRobots that are usually ready, by the hour in UTC")
        most = max(*found.ready_by_hour, 1)
        for count, group in groupby(enumerate(found.ready_by_hour), key=lambda pair: pair[1]):
            span = [hour for hour, _ in group]
            print(f"{span[0]:02d}-{span[-1] + 1:02d} {count:5d} {'#' * round(40 * count / most)}")
    if found.too_small:
        tell("refused", f"the fleet is too small: {found.too_small}")
        raise typer.Exit(1)


def show_precision(found: "JobForecast") -> None:
    if found.fewest_episodes is None:
        print(f"\nThe noise on a count would be ±{found.count_noise:.0f}, at 95%")
        return
    print(f"\nExpected 95% intervals. With under {found.fewest_episodes} episodes there are none")
    table(
        ("EPISODES", "AN ERROR", "THE FIRST PAIR'S DIFFERENCE", "ITS WINS"),
        (
            (
                row.episodes,
                f"±{row.error_share:.0%}",
                row.difference and f"±{row.difference:.2g}",
                f"±{100 * row.wins:.0f} points",
            )
            for row in found.precision
        ),
    )


def _rows(found: "Forecast") -> list[tuple[str, object]]:
    names = ", ".join(found.eligible[:12]) + ", ..." * (len(found.eligible) > 12)
    basis = "as in the last run" if found.round_measured else "assumed"
    duration = f"unknown: lately, {found.to_begin} robots were never ready in the same hour"
    if (hours := found.expected_hours) is not None:
        length = f"{hours:.1f} hours" if hours >= 1.5 else f"{max(60 * hours, 1):.0f} min"
        duration = f"about {length}, at {found.round_s:.3g} s a round ({basis})"
    budget = "unknown: no robot with episodes tells it"
    if found.budget_left is not None:
        budget = f"{found.budget_left:.0%} of the episodes', on {found.budgets_known} robots"
    rows: list[tuple[str, object]] = [("Task", found.task)] if found.task else []
    if plan := found.training:
        rows.append(("Strategy", f"{plan.strategy}, for {plan.rounds} rounds"))
        if plan.evaluations:
            needs = f"{plan.for_a_verdict} episodes or more"
            rows.append(("Evaluation", f"{plan.evaluations} more sums, which need {needs}"))
    return [
        *rows,
        ("Episodes", found.episodes),
        ("Eligible", f"{len(found.eligible)}{': ' * bool(names)}{names}"),
        *(("Left out", f"{count} {reason}") for reason, count in found.left_out.items()),
        ("Ready now", found.ready_now),
        ("It takes", f"{found.to_begin} at once to begin, and {found.quorum} for a round"),
        ("Privacy", found.privacy or "none"),
        *[("With ancestors", found.composed_privacy)] * bool(found.training),
        ("Budget left", budget),
        ("Duration", duration),
    ]


def _show_weeks(plan: "TrainingPower") -> None:
    if plan.weekly:
        print("\nWhat a gain takes, if `weeks` in the run file splits each episode's epsilon")
        table(
            ("WEEKS", "EPSILON A RUN", "EPISODES A RUN", "NEW EPISODES A WEEK"),
            ((row.weeks, row.epsilon, row.episodes, row.new_episodes) for row in plan.weekly),
        )
    elif plan.for_a_gain:
        print(f"\nA gain takes about {plan.for_a_gain} robots")

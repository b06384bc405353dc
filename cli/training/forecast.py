"""Print what a run would involve."""

from itertools import groupby

import typer

from covey.cli.shared.output import Rows, notify, print_json, show, table, warn
from covey.server.forecast import Forecast
from covey.server.jobs.launch import JobForecast
from covey.server.robots.versions import LEFT_OUT
from covey.server.training.power import TrainingPower


def warn_of(forecast: Forecast) -> None:
    """Say what a person should know even if they do not ask for the forecast."""
    warn(*forecast.warnings)
    if outdated := forecast.left_out.get(LEFT_OUT):
        warn(f"it leaves out {outdated} {LEFT_OUT}")


def show_forecast(forecast: Forecast, as_json: bool) -> None:
    if as_json:
        print_json(forecast)
    else:
        show(_rows(forecast))
        if forecast.training:
            _show_weeks(forecast.training)
        if isinstance(forecast, JobForecast):
            _show_precision(forecast)
        print("\nRobots that are usually ready, by the hour in UTC")
        most = max(*forecast.ready_by_hour, 1)
        for count, group in groupby(enumerate(forecast.ready_by_hour), key=lambda pair: pair[1]):
            span = [hour for hour, _ in group]
            print(f"{span[0]:02d}-{span[-1] + 1:02d} {count:5d} {'#' * round(40 * count / most)}")
    if forecast.too_small:
        notify("refused", f"the fleet is too small: {forecast.too_small}")
        raise typer.Exit(1)


def _show_precision(forecast: JobForecast) -> None:
    if forecast.fewest_episodes is None:
        print(f"\nThe noise on a count would be ±{forecast.count_noise:.0f}, at 95%")
        return
    print(
        f"\nExpected 95% intervals. With under {forecast.fewest_episodes} episodes there are none"
    )
    rows = []
    for row in forecast.precision:
        difference = row.difference and f"±{row.difference:.2g}"
        wins = f"±{100 * row.wins:.0f} points"
        rows.append((row.episodes, f"±{row.error_share:.0%}", difference, wins))
    table(("EPISODES", "AN ERROR", "THE FIRST PAIR'S DIFFERENCE", "ITS WINS"), rows)


def _rows(forecast: Forecast) -> Rows:
    names = ", ".join(forecast.eligible[:12]) + (", ..." if forecast.eligible[12:] else "")
    basis = "as in the last run" if forecast.round_measured else "assumed"
    duration = f"unknown: lately, {forecast.to_begin} robots were never ready in the same hour"
    if (hours := forecast.expected_hours) is not None:
        length = f"{hours:.1f} hours" if hours >= 1.5 else f"{max(60 * hours, 1):.0f} min"
        duration = f"about {length}, at {forecast.round_s:.3g} s a round ({basis})"
    budget = "unknown: no robot with episodes reports it"
    if forecast.budget_left is not None:
        budget = f"{forecast.budget_left:.0%} of the episodes', on {forecast.budgets_known} robots"
    rows: Rows = [("Task", forecast.task)] if forecast.task else []
    if forecast.trains:
        rows.append(("Trains", forecast.trains))
    if plan := forecast.training:
        rows.append(("Strategy", f"{plan.strategy}, for {plan.rounds} rounds"))
        if plan.evaluations:
            needs = f"{plan.for_a_verdict} episodes or more"
            rows.append(("Evaluation", f"{plan.evaluations} more sums, which need {needs}"))
    rows += [
        ("Episodes", forecast.episodes),
        ("Eligible", f"{len(forecast.eligible)}: {names}" if names else 0),
        *(("Left out", f"{count} {reason}") for reason, count in forecast.left_out.items()),
        ("Ready now", forecast.ready_now),
        ("It takes", f"{forecast.to_begin} at once to begin, and {forecast.quorum} for a round"),
        ("Privacy", forecast.privacy or "none"),
    ]
    if forecast.training:
        rows.append(("With ancestors", forecast.composed_privacy))
    return [*rows, ("Budget left", budget), ("Duration", duration)]


def _show_weeks(plan: TrainingPower) -> None:
    if plan.weekly:
        print("\nWhat a gain takes, if `weeks` in the run file splits each episode's epsilon")
        table(
            ("WEEKS", "EPSILON A RUN", "EPISODES A RUN", "NEW EPISODES A WEEK"),
            ((row.weeks, row.epsilon, row.episodes, row.new_episodes) for row in plan.weekly),
        )
    elif plan.for_a_gain:
        print(f"\nA gain takes about {plan.for_a_gain} robots")

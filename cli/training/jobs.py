"""covey evaluate and covey ask."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.options import plugin_options
from covey.cli.shared.output import notify, print_json, show, warn
from covey.cli.training.forecast import show_forecast, warn_of
from covey.cli.training.train import followed, report_queued, show_findings, state_in_words
from covey.core.errors import RefusedError
from covey.core.release_file.bundle import read_policy
from covey.core.values import Value, without_none
from covey.server.api.operations import jobs
from covey.server.api.operations.training import RunReport
from covey.server.api.parameters import Option
from covey.server.jobs.launch import JobForecast


class JobOptions(Value):
    """The options that the two commands share."""

    mode: Annotated[
        str | None, Option("Who adds the noise: distributed, local or central.", "NAME")
    ] = None
    unit: Annotated[str | None, Option("Protect each episode or robot.", "NAME")] = None
    no_privacy: Annotated[bool, Option("Add no noise, if the robots' floors allow that.")] = False
    by_site: Annotated[bool, Option("Also each site that fills a cohort.")] = False
    kind: Annotated[
        tuple[str, ...] | None,
        Option("Only demonstration, takeover or autonomous episodes.", "NAME"),
    ] = None
    succeeded: Annotated[
        bool | None, Option("Only episodes with this outcome.", flag="--succeeded/--failed")
    ] = None
    doing: Annotated[
        tuple[str, ...] | None, Option("Only episodes recorded with this task.", "TASK")
    ] = None
    episodes: Annotated[int | None, Option("The newest so many of a robot.", "N")] = None
    site: Annotated[tuple[str, ...] | None, Option("Only these.", "NAME")] = None
    hardware: Annotated[tuple[str, ...] | None, Option("Only these.", "MODEL")] = None
    cohort: Annotated[int | None, Option("The fewest robots in one sum.", "N")] = None
    dry_run: Annotated[bool, Option("Show the robots, cost and precision, and ask nobody.")] = False
    no_wait: Annotated[bool, Option("Queue it, for `covey train show`.")] = False

    def run(self, epsilon: float) -> dict[str, Any]:
        """The settings of the run."""
        privacy = without_none(epsilon=epsilon, mode=self.mode, unit=self.unit)
        return without_none(
            privacy=False if self.no_privacy else privacy,
            filter=without_none(kinds=self.kind, succeeded=self.succeeded, tasks=self.doing),
            select=without_none(sites=self.site, hardware=self.hardware),
            cohorts=without_none(size=self.cohort),
            episodes=self.episodes,
            by_site=self.by_site,
        )


@fleet_command
def evaluate(
    client: ApiClient,
    policies: Annotated[
        list[str],
        typer.Argument(
            metavar="POLICY...",
            help="ONNX files, runs' numbers, release:VERSION, or production. "
            "One alone is compared with production.",
        ),
    ],
    epsilon: Annotated[float, typer.Option(metavar="E")] = 3.0,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose examples. [default: the last run's]")
    ] = None,
    by_joint: Annotated[bool, typer.Option("--by-joint", help="Also each joint's error.")] = False,
    *,
    options: JobOptions,
) -> None:
    """Compare policies on the robots' stored episodes, privately and in open loop."""
    run = options.run(epsilon) | without_none(task=task and {"name": task}, by_joint=by_joint)
    request = {"policies": list(map(_source, policies)), "run": run}
    estimate = client(jobs.forecast_evaluation, **request)
    if _goes_ahead(client, estimate, options):
        _report(client, client(jobs.start_evaluation, **request), estimate, options.no_wait)


@fleet_command
def ask(
    client: ApiClient,
    statistic: Annotated[
        str, typer.Argument(metavar="STATISTIC", help="count, mean, histogram or your own job.")
    ],
    quantity: Annotated[
        str | None,
        typer.Argument(
            metavar="[QUANTITY]",
            help="duration_s, energy_j, success, takeovers or operator_share.",
        ),
    ] = None,
    bounds: Annotated[
        tuple[float, float] | None,
        typer.Option("--range", metavar="LOW HIGH", help="That the quantity lies in."),
    ] = None,
    bins: Annotated[int | None, typer.Option(metavar="N", help="[default: 10]")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For your own job, as in TOML.")
    ] = None,
    epsilon: Annotated[float, typer.Option(metavar="E")] = 1.0,
    *,
    options: JobOptions,
) -> None:
    """Give a private count, mean or histogram over the robots' stored episodes."""
    job = plugin_options(option or []) | without_none(quantity=quantity, range=bounds, bins=bins)
    if statistic in ("count", "mean", "histogram"):
        job |= {"name": "statistic", "statistic": statistic}
    else:
        job["name"] = statistic
    request = options.run(epsilon) | {"job": job}
    estimate = client(jobs.forecast_job, **request)
    if _goes_ahead(client, estimate, options):
        _report(client, client(jobs.start_job, **request), estimate, options.no_wait)


def _goes_ahead(client: ApiClient, estimate: JobForecast, options: JobOptions) -> bool:
    warn_of(estimate)
    if options.dry_run:
        show_forecast(estimate, client.as_json)
        return False
    estimate.require_enough()
    if client.fleet and not client.fleet.is_served and not options.no_wait:
        raise RefusedError(
            "`covey serve` is not running here, so no robot can answer; start it, or give --no-wait"
        )
    if estimate.precision and not client.as_json:
        cases = (f"±{row.error_share:.0%} if {row.episodes}" for row in estimate.precision)
        notify("note", f"expect each error to {', '.join(cases)} episodes have the budget for it")
    return True


def _report(client: ApiClient, run: RunReport, estimate: JobForecast, no_wait: bool) -> None:
    if no_wait:
        report_queued(run, client.as_json)
        return
    run = followed(client, run.id)
    if run.findings is None:
        raise RefusedError(f"run {run.id} is {state_in_words(run)}")
    if client.as_json:
        facts = run.model_dump(mode="json", include={"id", "privacy", "robots"})
        print_json(run.findings.overall | {"sites": run.findings.sites} | facts)
    else:
        show([("Run", f"{run.id}, with {run.robots} robots"), ("Privacy", run.privacy or "none")])
        show_findings(run)
    if run.robots < len(estimate.eligible):
        warn(f"only {run.robots} of the {len(estimate.eligible)} eligible robots took part")
    if run.settings["by_site"] and not run.findings.sites:
        warn("no site had enough robots to fill a cohort, so none has figures of its own")
    if run.findings.overall.get("problem"):
        raise typer.Exit(1)


def _source(policy: str) -> dict[str, object]:
    if match := re.fullmatch(r"(?:(run|release):)?([0-9]{1,9})", policy):
        return {match[1] or "run": int(match[2])}
    return {} if policy == "production" else {"name": policy, "onnx": read_policy(Path(policy))}

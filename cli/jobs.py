"""covey evaluate and covey ask."""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli import findings
from covey.cli.console import FleetFolder, Json, answer, show, tell
from covey.cli.desk import ApiClient, Server
from covey.cli.forecast import show_forecast, tell_of
from covey.cli.train import followed
from covey.cli.validate import read_onnx
from covey.core.errors import InputError, RefusedError

if TYPE_CHECKING:
    from covey.server.api.training import RunReport
    from covey.server.jobs.launch import JobForecast

Mode = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Who adds the noise: distributed, local or central."),
]
Unit = Annotated[str | None, typer.Option(metavar="NAME", help="Protect each episode or robot.")]
NoPrivacy = Annotated[
    bool, typer.Option("--no-privacy", help="Add no noise, if the robots' floors allow that.")
]
CohortSize = Annotated[
    int | None, typer.Option("--cohort", metavar="N", help="The fewest robots in one sum.")
]
Episodes = Annotated[int | None, typer.Option(metavar="N", help="The newest so many of a robot.")]
Sites = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these.")]
Hardware = Annotated[list[str] | None, typer.Option(metavar="MODEL", help="Only these.")]
Kinds = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Only demonstration, takeover or autonomous episodes."),
]
Succeeded = Annotated[
    bool | None, typer.Option("--succeeded/--failed", help="Only episodes with this outcome.")
]
Doing = Annotated[
    list[str] | None, typer.Option(metavar="TASK", help="Only episodes recorded with this task.")
]
BySite = Annotated[bool, typer.Option("--by-site", help="Also each site that fills a cohort.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the robots, cost and precision, and ask nobody.")
]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Queue it, for `covey train show`.")]


def evaluate(
    context: typer.Context,
    policies: Annotated[
        list[str],
        typer.Argument(
            metavar="POLICY...",
            help="ONNX files, runs' numbers, release:VERSION, or production. One alone meets that.",
        ),
    ],
    epsilon: Annotated[float, typer.Option(metavar="E")] = 3.0,
    mode: Mode = None,
    unit: Unit = None,
    no_privacy: NoPrivacy = False,
    task: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose examples. [default: the last run's]")
    ] = None,
    by_joint: Annotated[bool, typer.Option("--by-joint", help="Also each joint's error.")] = False,
    by_site: BySite = False,
    kind: Kinds = None,
    succeeded: Succeeded = None,
    doing: Doing = None,
    episodes: Episodes = None,
    site: Sites = None,
    hardware: Hardware = None,
    cohort: CohortSize = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Compare policies on the robots' stored episodes, privately and in open loop."""
    from covey.server.api import jobs

    run = _given(
        privacy=not no_privacy and _given(epsilon=epsilon, mode=mode, unit=unit),
        filter=_given(kinds=kind, succeeded=succeeded, tasks=doing),
        select=_given(sites=site, hardware=hardware),
        cohorts=_given(size=cohort),
        episodes=episodes,
        task=task and {"name": task},
        by_joint=by_joint,
        by_site=by_site,
    )
    desk, asked = (
        ApiClient(context, fleet, server),
        {"policies": list(map(_source, policies)), "run": run},
    )
    found = desk(jobs.forecast_evaluation, **asked)
    if _goes_ahead(desk, found, dry_run, no_wait, as_json):
        _report(desk, desk(jobs.start_evaluation, **asked), found, no_wait, as_json)


def ask(
    context: typer.Context,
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
    mode: Mode = None,
    unit: Unit = None,
    no_privacy: NoPrivacy = False,
    by_site: BySite = False,
    kind: Kinds = None,
    succeeded: Succeeded = None,
    doing: Doing = None,
    episodes: Episodes = None,
    site: Sites = None,
    hardware: Hardware = None,
    cohort: CohortSize = None,
    dry_run: DryRun = False,
    no_wait: NoWait = False,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Give a private count, mean or histogram over the robots' stored episodes."""
    from covey.server.api import jobs

    job = _options(option or ()) | _given(quantity=quantity, range=bounds, bins=bins)
    if statistic in ("count", "mean", "histogram"):
        job |= {"name": "statistic", "statistic": statistic}
    else:
        job["name"] = statistic
    asked = _given(
        job=job,
        privacy=not no_privacy and _given(epsilon=epsilon, mode=mode, unit=unit),
        filter=_given(kinds=kind, succeeded=succeeded, tasks=doing),
        select=_given(sites=site, hardware=hardware),
        cohorts=_given(size=cohort),
        episodes=episodes,
        by_site=by_site,
    )
    desk = ApiClient(context, fleet, server)
    found = desk(jobs.forecast_job, **asked)
    if _goes_ahead(desk, found, dry_run, no_wait, as_json):
        _report(desk, desk(jobs.start_job, **asked), found, no_wait, as_json)


def _goes_ahead(
    desk: ApiClient, found: "JobForecast", dry_run: bool, no_wait: bool, as_json: bool
) -> bool:
    tell_of(found)
    if dry_run:
        show_forecast(found, as_json)
        return False
    found.require_enough()
    if desk.fleet and not desk.fleet.is_served and not no_wait:
        raise RefusedError(
            "`covey serve` is not running here, so no robot can answer; start it, or give --no-wait"
        )
    if found.precision and not as_json:
        cases = (f"±{row.error_share:.0%} if {row.episodes}" for row in found.precision)
        tell("note", f"expect each error to {', '.join(cases)} episodes have the budget for it")
    return True


def _report(
    desk: ApiClient, run: "RunReport", found: "JobForecast", no_wait: bool, as_json: bool
) -> None:
    if no_wait:
        text = f"Run {run.id} is {run.state}. See: covey train show {run.id}"
        answer(as_json, run.model_dump(mode="json"), text)
        return
    run = followed(desk, run.id)
    if run.findings is None:
        raise RefusedError(f"run {run.id} is {run.state}" + f": {run.note}" * bool(run.note))
    if as_json:
        facts = run.model_dump(mode="json", include={"id", "privacy", "robots"})
        print(json.dumps(run.findings.overall | {"sites": run.findings.sites} | facts))
    else:
        show([("Run", f"{run.id}, with {run.robots} robots"), ("Privacy", run.privacy or "none")])
        findings.show(run)
    if run.robots < len(found.eligible):
        tell("warning", f"only {run.robots} of the {len(found.eligible)} eligible robots took part")
    if run.settings["by_site"] and not run.findings.sites:
        tell(
            "warning", "no site had enough robots to fill a cohort, so none has figures of its own"
        )
    if run.findings.overall.get("problem"):
        raise typer.Exit(1)


def _source(policy: str) -> dict[str, object]:
    if found := re.fullmatch(r"(?:(run|release):)?([0-9]{1,9})", policy):
        return {found[1] or "run": int(found[2])}
    return {} if policy == "production" else {"name": policy, "onnx": read_onnx(Path(policy))}


def _options(pairs: "list[str] | tuple[()]") -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads("\n".join(pairs))
    except (ValueError, RecursionError) as error:
        raise InputError(f"--option takes KEY=VALUE, with text in quotes: {error}") from None


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}

"""covey train."""

import json
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli import console, findings
from covey.cli.console import FleetFolder, Json, answer, progress_bars, table, tell
from covey.cli.desk import ApiClient, Server
from covey.cli.forecast import show_forecast, tell_of

if TYPE_CHECKING:
    from covey.server.api.training import RunReport

app = typer.Typer(help="Train on the real fleet.", no_args_is_help=True)

Number = Annotated[int, typer.Argument(metavar="RUN")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Follow it to its end. Ctrl-C leaves it running.")
]


@app.command()
def start(
    context: typer.Context,
    run_file: Annotated[
        Path | None,
        typer.Argument(metavar="[RUN.toml]", help="Else every setting has its default."),
    ] = None,
    site: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these.")] = None,
    hardware: Annotated[list[str] | None, typer.Option(metavar="MODEL", help="Only these.")] = None,
    earlier: Annotated[
        int | None, typer.Option("--from", metavar="RUN", help="Start from this run's candidate.")
    ] = None,
    without: Annotated[
        str | None,
        typer.Option(metavar="SUBJECT", help="Go back to before their data, and leave it out."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the robots, cost and duration, and ask nobody.")
    ] = False,
    wait: Wait = False,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Start a run from the policy in production."""
    from covey.server import forecast
    from covey.server.api import training

    if run_file:
        forecast.require_stated(run_file)
    desk, run = (
        ApiClient(context, fleet, server),
        forecast.read_run(run_file, site or (), hardware or ()),
    )
    launch = {"run": run, "start": earlier, "without": without}
    tell_of(found := desk(training.forecast_run, **launch))
    if found.without and as_json:
        tell("note", found.without)
    elif found.without:
        print(found.without)
    if dry_run:
        show_forecast(found, as_json)
    else:
        if "privacy" not in run.model_fields_set and not found.too_small:
            tell("note", f"no run file sets [privacy], so the run may spend {found.privacy}")
        more = found.model_dump(mode="json", include={"without"})
        _launched(desk, desk(training.start_run, **launch), wait, as_json, **more)


@app.command("list")
def list_runs(
    context: typer.Context,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Show every run."""
    from covey.server.api import training

    found = ApiClient(context, fleet, server).every(training.list_runs).items[::-1]
    if as_json:
        print(json.dumps({"runs": [run.model_dump(mode="json") for run in found]}))
        return
    rows = ((run.id, run.state, run.progress, run.selection, run.note) for run in found)
    table(("RUN", "STATE", "ROUNDS", "FOR", "NOTE"), rows)


@app.command()
def show(
    context: typer.Context,
    run: Number,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write its policy here.")] = None,
    wait: Wait = False,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Show one run, round by round."""
    from covey.core.system.files import refuse_existing, write_atomically
    from covey.server.api import training

    desk = ApiClient(context, fleet, server)
    found = followed(desk, run) if wait else desk(training.show_run, id=run)
    if out:
        refuse_existing(out)
        write_atomically(out, desk(training.candidate, id=run).onnx)
    _show_run(found, as_json)


@app.command()
def stop(
    context: typer.Context,
    run: Number,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Stop a run after its round, or set aside a policy that awaits a signature."""
    from covey.server.api import training

    found = ApiClient(context, fleet, server)(training.stop_run, id=run)
    answer(as_json, found.model_dump(mode="json"), f"Run {run} is {found.state}")


@app.command()
def resume(
    context: typer.Context,
    run: Number,
    wait: Wait = False,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Go on with a run that stopped or failed, from its last round."""
    from covey.server.api import training

    desk = ApiClient(context, fleet, server)
    _launched(desk, desk(training.resume_run, id=run), wait, as_json)


@app.command()
def export(
    number: Number,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write a run's policy as ONNX. The file is neither signed nor encrypted."""
    from covey.server import runs
    from covey.server.fleet import Fleet

    opened = Fleet(fleet)
    runs.export(opened, runs.find(opened, number), out)
    answer(as_json, {"run": number, "out": out}, f"The policy of run {number} is in {out}")


def _launched(desk: ApiClient, run: "RunReport", wait: bool, as_json: bool, **more: object) -> None:
    if desk.fleet and not desk.fleet.is_served:
        tell("warning", "`covey serve` is not running here, and the run waits for it")
    if wait:
        _show_run(run := followed(desk, run.id), as_json, **more)
        raise typer.Exit((run.policy_sha256 if run.makes_policy else run.findings) is None)
    text = f"Run {run.id} is {run.state}. See: covey train show {run.id}"
    answer(as_json, run.model_dump(mode="json") | more, text)


def followed(desk: ApiClient, number: int) -> "RunReport":
    from covey.server.api import training

    note = ""
    with progress_bars() as progress:
        while (run := desk(training.show_run, id=number)).is_active:
            if run.note not in (note, ""):
                tell("note", note := run.note)
            if run.sums and run.makes_policy:
                progress("Training", run.rounds_done, run.rounds)
            elif run.sums:
                progress("Asking the robots", len(run.sums), run.planned_sums)
            time.sleep(0.5)
    return run


def _show_run(run: "RunReport", as_json: bool, **more: object) -> None:
    if as_json:
        print(json.dumps(run.model_dump(mode="json") | more))
        return
    rows: list[tuple[str, object]] = [
        (f"Run {run.id}", run.state + f": {run.note}" * bool(run.note)),
        ("For", f"{run.selection}" + f", from {run.origin}" * run.makes_policy),
        (
            "Rounds",
            run.progress + f", with {run.robots} robot{'s' * (run.robots != 1)}" * bool(run.sums),
        ),
        ("Privacy", run.privacy or ("none" if run.sums else "none spent yet")),
    ]
    if run.makes_policy:
        rows.append(("With ancestors", run.composed_privacy))
    if run.validation and run.validation.basis == "simulation":
        rows.append(("Success", run.validation.success))
    console.show(rows)
    findings.show(run)
    if run.sums:
        print()
        table(
            ("TIME (UTC)", "JOB", "COHORT", "ROBOTS", "HELD-OUT LOSS", "CAPPED", "FAILURE"),
            (
                (
                    f"{record.time:%F %T}",
                    record.job,
                    record.cohort,
                    record.robots,
                    record.score and f"{record.score:.3g} ± {2 * (record.score_noise or 0):.2g}",
                    None if record.capped is None else f"{record.capped:.0%}",
                    record.failure,
                )
                for record in run.sums
            ),
        )

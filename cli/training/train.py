"""covey train."""

import time
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command
from covey.cli.shared.output import (
    Rows,
    emit,
    json_fields,
    notify,
    print_json,
    print_line,
    progress_bars,
    show,
    table,
    warn,
)
from covey.cli.training.forecast import show_forecast, warn_of
from covey.core.system.files import refuse_existing, write_atomically
from covey.server import forecast
from covey.server.api.operations import training
from covey.server.api.operations.training import RunReport
from covey.server.jobs.reading import sections

app = typer.Typer()

Number = Annotated[int, typer.Argument(metavar="RUN")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Follow it to its end. Ctrl-C leaves it running.")
]


@app.command()
@fleet_command
def start(
    client: ApiClient,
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
) -> None:
    """Start a run from the policy in production."""
    if run_file:
        forecast.require_stated(run_file)
    run = forecast.read_run(run_file, site or (), hardware or ())
    launch = {"run": run, "start": earlier, "without": without}
    warn_of(estimate := client(training.forecast_run, **launch))
    if estimate.without and client.as_json:
        notify("note", estimate.without)
    elif estimate.without:
        print(estimate.without)
    if dry_run:
        show_forecast(estimate, client.as_json)
    else:
        if "privacy" not in run.model_fields_set and not estimate.too_small:
            notify("note", f"no run file sets [privacy], so the run may spend {estimate.privacy}")
        _launched(client, client(training.start_run, **launch), wait, without=estimate.without)


@app.command("show")
@fleet_command
def show_run(
    client: ApiClient,
    run: Number,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write its policy here.")] = None,
    wait: Wait = False,
) -> None:
    """Show one run, round by round."""
    report = followed(client, run) if wait else client(training.show_run, id=run)
    if out:
        _write_policy(client, run, out)
    _show_run(report, client.as_json)


@app.command()
@fleet_command
def resume(client: ApiClient, run: Number, wait: Wait = False) -> None:
    """Go on with a run that stopped or failed, from its last round."""
    _launched(client, client(training.resume_run, id=run), wait)


@app.command()
@fleet_command
def export(
    client: ApiClient,
    run: Number,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The ONNX file to write.")],
) -> None:
    """Write a run's policy as ONNX. The file is neither signed nor encrypted."""
    _write_policy(client, run, out)
    emit(client.as_json, {"run": run, "out": out}, f"The policy of run {run} is in {out}")


add_commands(app, "train", training)


def _write_policy(client: ApiClient, run: int, out: Path) -> None:
    refuse_existing(out)
    write_atomically(out, client(training.candidate, id=run).onnx)


def _launched(client: ApiClient, run: RunReport, wait: bool, **more: object) -> None:
    if client.fleet and not client.fleet.is_served:
        warn("`covey serve` is not running here, and the run waits for it")
    if wait:
        _show_run(run := followed(client, run.id), client.as_json, **more)
        raise typer.Exit((run.policy_sha256 if run.makes_policy else run.findings) is None)
    report_queued(run, client.as_json, **more)


def report_queued(run: RunReport, as_json: bool, **more: object) -> None:
    text = f"Run {run.id} is {run.state}. See: covey train show {run.id}"
    emit(as_json, json_fields(run, **more), text)


def followed(client: ApiClient, number: int) -> RunReport:
    note = ""
    with progress_bars() as progress:
        while (run := client(training.show_run, id=number)).is_active:
            if run.note not in (note, ""):
                notify("note", note := run.note)
            if run.sums and run.makes_policy:
                progress("Training", run.rounds_done, run.rounds)
            elif run.sums:
                progress("Asking the robots", len(run.sums), run.planned_sums)
            time.sleep(0.5)
    return run


def _show_run(run: RunReport, as_json: bool, **more: object) -> None:
    if as_json:
        print_json(run.model_dump(mode="json") | more)
        return
    robots = "1 robot" if run.robots == 1 else f"{run.robots} robots"
    rows: Rows = [
        (f"Run {run.id}", state_in_words(run)),
        ("For", f"{run.selection}, from {run.origin}" if run.makes_policy else run.selection),
        ("Rounds", f"{run.progress}, with {robots}" if run.sums else run.progress),
        ("Privacy", run.privacy or ("none" if run.sums else "none spent yet")),
    ]
    rows += [("Left out", f"{count} {reason}") for reason, count in run.declined.items()]
    if run.makes_policy:
        rows.append(("With ancestors", run.composed_privacy))
    if run.validation and run.validation.basis == "simulation":
        rows.append(("Success", run.validation.success))
    show(rows)
    show_findings(run)
    sums = []
    for record in run.sums:
        loss = record.score and f"{record.score:.3g} ± {2 * (record.score_noise or 0):.2g}"
        capped = None if record.capped is None else f"{record.capped:.0%}"
        which = f"{record.time:%F %T}", record.job, record.cohort
        sums.append((*which, record.robots, loss, capped, record.failure))
    if sums:
        print()
        table(("TIME (UTC)", "JOB", "COHORT", "ROBOTS", "HELD-OUT LOSS", "CAPPED", "FAILURE"), sums)


def state_in_words(run: RunReport) -> str:
    return f"{run.state}: {run.note}" if run.note else run.state


def show_findings(run: RunReport) -> None:
    for section in sections(run.kind, run.settings, run.findings) if run.findings else ():
        print()
        print_line(f"{section.title}. {section.note}".strip())
        table([name.upper() for name in section.header], section.rows)

"""covey train."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared import output
from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command
from covey.cli.shared.output import answer, progress_bars, table, tell
from covey.cli.training import findings
from covey.cli.training.forecast import show_forecast, tell_of
from covey.core.system.files import refuse_existing, write_atomically
from covey.server import forecast
from covey.server.api.operations import training
from covey.server.api.operations.training import RunReport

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
    tell_of(estimate := client(training.forecast_run, **launch))
    if estimate.without and client.as_json:
        tell("note", estimate.without)
    elif estimate.without:
        print(estimate.without)
    if dry_run:
        show_forecast(estimate, client.as_json)
    else:
        if "privacy" not in run.model_fields_set and not estimate.too_small:
            tell("note", f"no run file sets [privacy], so the run may spend {estimate.privacy}")
        more = estimate.model_dump(mode="json", include={"without"})
        _launched(client, client(training.start_run, **launch), wait, **more)


@app.command()
@fleet_command
def show(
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
    answer(client.as_json, {"run": run, "out": out}, f"The policy of run {run} is in {out}")


add_commands(app, "train", training)


def _write_policy(client: ApiClient, run: int, out: Path) -> None:
    refuse_existing(out)
    write_atomically(out, client(training.candidate, id=run).onnx)


def _launched(client: ApiClient, run: RunReport, wait: bool, **more: object) -> None:
    if client.fleet and not client.fleet.is_served:
        tell("warning", "`covey serve` is not running here, and the run waits for it")
    if wait:
        _show_run(run := followed(client, run.id), client.as_json, **more)
        raise typer.Exit((run.policy_sha256 if run.makes_policy else run.findings) is None)
    text = f"Run {run.id} is {run.state}. See: covey train show {run.id}"
    answer(client.as_json, run.model_dump(mode="json") | more, text)


def followed(client: ApiClient, number: int) -> RunReport:
    note = ""
    with progress_bars() as progress:
        while (run := client(training.show_run, id=number)).is_active:
            if run.note not in (note, ""):
                tell("note", note := run.note)
            if run.sums and run.makes_policy:
                progress("Training", run.rounds_done, run.rounds)
            elif run.sums:
                progress("Asking the robots", len(run.sums), run.planned_sums)
            time.sleep(0.5)
    return run


def _show_run(run: RunReport, as_json: bool, **more: object) -> None:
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
    output.show(rows)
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

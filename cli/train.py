"""covey train."""

import json
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli import console
from covey.cli.console import FleetFolder, Json, answer, progress_bars, table, tell

if TYPE_CHECKING:
    from covey.server.fleet import Fleet
    from covey.server.forecast import Forecast
    from covey.server.runs import Run

app = typer.Typer(help="Train on the real fleet.", no_args_is_help=True)

Number = Annotated[int, typer.Argument(metavar="RUN")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Follow it to its end. Ctrl-C leaves it running.")
]


@app.command()
def start(
    run_file: Annotated[Path, typer.Argument(metavar="RUN.toml")],
    site: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these.")] = None,
    hardware: Annotated[list[str] | None, typer.Option(metavar="MODEL", help="Only these.")] = None,
    earlier: Annotated[
        int | None, typer.Option("--from", metavar="RUN", help="Start from this run's candidate.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the robots, cost and duration, and ask nobody.")
    ] = False,
    wait: Wait = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Start a run from the policy in production."""
    from covey.server import forecast
    from covey.server.fleet import Fleet

    opened, run = Fleet(fleet), forecast.read_run(run_file, site or (), hardware or ())
    for warning in (found := forecast.forecast(opened, run)).warnings:
        tell("warning", warning)
    if dry_run:
        _show_forecast(found, as_json)
    else:
        _launched(opened, forecast.start(opened, run, start=earlier), wait, as_json)


@app.command("list")
def list_runs(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show every run."""
    from covey.server import runs
    from covey.server.fleet import Fleet

    found = runs.listed(Fleet(fleet))
    if as_json:
        print(json.dumps({"runs": [each.summary() for each in found]}))
        return
    rows = ((each.id, each.state, _rounds(each), each.selection, each.note) for each in found)
    table(("RUN", "STATE", "ROUNDS", "FOR", "NOTE"), rows)


@app.command()
def show(
    run: Number,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write its policy here.")] = None,
    wait: Wait = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Show one run, round by round."""
    from covey.server import runs
    from covey.server.fleet import Fleet

    opened = Fleet(fleet)
    found = _followed(opened, run) if wait else runs.find(opened, run)
    if out:
        runs.export(opened, found, out)
    _show_run(found, as_json)


@app.command()
def stop(run: Number, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Stop a run after its round, or set aside a policy that awaits a signature."""
    from covey.server import runs
    from covey.server.fleet import Fleet

    found = runs.stop(Fleet(fleet), run)
    answer(as_json, found.summary(), f"Run {run} is {found.state}")


@app.command()
def resume(
    run: Number, wait: Wait = False, fleet: FleetFolder = Path(), as_json: Json = False
) -> None:
    """Go on with a run that stopped or failed, from its last round."""
    from covey.server import runs
    from covey.server.fleet import Fleet

    _launched(opened := Fleet(fleet), runs.resume(opened, run), wait, as_json)


def _launched(fleet: "Fleet", run: "Run", wait: bool, as_json: bool) -> None:
    if not fleet.is_served:
        tell("warning", "`covey serve` is not running here, and the run waits for it")
    if wait:
        _show_run(run := _followed(fleet, run.id), as_json)
        raise typer.Exit(run.policy_sha256 is None)
    answer(as_json, run.summary(), f"Run {run.id} is {run.state}. See: covey train show {run.id}")


def _followed(fleet: "Fleet", number: int) -> "Run":
    from covey.server import runs

    with progress_bars() as progress:
        return runs.follow(fleet, number, progress, lambda note: tell("note", note))


def _rounds(run: "Run") -> str:
    return "refined" if run.is_refinement else "{rounds_done} of {rounds}".format(**run.summary())


def _show_run(run: "Run", as_json: bool) -> None:
    if as_json:
        print(json.dumps(run.summary()))
        return
    rows: list[tuple[str, object]] = [
        (f"Run {run.id}", run.state + f": {run.note}" * bool(run.note)),
        ("For", f"{run.selection}, from {run.origin}"),
        (
            "Rounds",
            _rounds(run) + f", with {run.summary()['robots']} robots" * bool(run.checkpoint),
        ),
        ("Privacy", run.privacy or ("none" if run.checkpoint else "none spent yet")),
    ]
    if run.validation:
        rows.append(("Success", run.validation.success))
    console.show(rows)
    if run.checkpoint and (sums := run.checkpoint.history):
        print()
        table(
            ("TIME (UTC)", "COHORT", "ROBOTS", "SCORE", "FAILURE"),
            (
                (
                    f"{each.time:%F %T}",
                    each.cohort,
                    each.robots,
                    each.score and f"{each.score:.3g}",
                    each.failure,
                )
                for each in sums
            ),
        )


def _show_forecast(found: "Forecast", as_json: bool) -> None:
    if as_json:
        print(found.model_dump_json())
    else:
        names = ", ".join(found.eligible[:12]) + ", ..." * (len(found.eligible) > 12)
        basis = "as in the last run" if found.round_measured else "assumed"
        duration = f"unknown: lately, {found.to_begin} robots were never ready in the same hour"
        if (hours := found.expected_hours) is not None:
            length = f"{hours:.1f} hours" if hours >= 1.5 else f"{max(60 * hours, 1):.0f} min"
            duration = f"about {length}, at {found.round_s:.3g} s a round ({basis})"
        console.show(
            [
                ("Eligible", f"{len(found.eligible)}{': ' * bool(names)}{names}"),
                *(("Left out", f"{count} {reason}") for reason, count in found.left_out.items()),
                ("Ready now", found.ready_now),
                ("It takes", f"{found.to_begin} at once to begin, and {found.quorum} for a round"),
                ("Privacy", found.privacy or "none"),
                ("Duration", duration),
            ]
        )
        print("\nRobots that are usually ready, by the hour in UTC")
        most = max(*found.ready_by_hour, 1)
        for count, group in groupby(enumerate(found.ready_by_hour), key=lambda pair: pair[1]):
            span = [hour for hour, _ in group]
            print(f"{span[0]:02d}-{span[-1] + 1:02d} {count:5d} {'#' * round(40 * count / most)}")
    if found.too_small:
        tell("refused", f"the fleet is too small: {found.too_small}")
        raise typer.Exit(1)

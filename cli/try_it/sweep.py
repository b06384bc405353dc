"""covey sweep."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.options import Json, Ray
from covey.cli.shared.output import Rows, emit, progress_bars, warn


def sweep(
    sweep_file: Annotated[Path, typer.Argument(metavar="SWEEP.toml")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Resumes if it exists. [default: SWEEP-results]"),
    ] = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Compare strategies and epsilons over several seeds, and write a table and a plot."""
    from covey.lab import sweep as lab
    from covey.lab.simulate import hosts

    with progress_bars() as progress, hosts.chosen(ray) as host:
        out = out or Path(f"{sweep_file.stem}-results")
        result = lab.sweep(sweep_file, out, progress=progress, host=host)
    notes = (note for run in result.runs for note in (*run.warnings, run.failure) if note)
    warn(*dict.fromkeys(notes))
    rows: Rows = []
    for row in result.summary:
        privacy = f"epsilon {row.epsilon:g}" if row.epsilon else "no privacy"
        interval = f" ({row.low:.3g} to {row.high:.3g})" if row.low is not None else ""
        score = (
            f"{row.metric} {row.mean:.3g}{interval}, from {row.baseline:.3g}" if row.seeds else ""
        )
        failed = f" {row.failed} failed" if row.failed else ""
        rows.append((f"{row.label}, {privacy}", (score + failed).strip()))
    emit(as_json, result, [*rows, ("Table", result.table), ("Plot", result.plot)])

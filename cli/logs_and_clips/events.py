"""covey events."""

import json
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.options import Json
from covey.cli.shared.output import progress_bars, table, tell


def events(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="Anything that `covey import` reads.")],
    map_file: Annotated[
        Path | None, typer.Option("--map", metavar="MAP.toml", help="Its [events] sets thresholds.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find falls, collisions, interventions, failures and anomalies, timed from the log's start."""
    from covey.client.events import find

    with progress_bars() as progress:
        found, warnings = find(log, map_file, progress)
    for warning in warnings:
        tell("warning", warning)
    if as_json:
        print(json.dumps({"events": [event.model_dump() for event in found], "warnings": warnings}))
    elif not found:
        print("No events")
    else:
        table(
            ("START (S)", "END (S)", "KIND", "PRIORITY", "DETAIL", "WITH"),
            (
                (
                    f"{event.start_s:.2f}",
                    f"{event.end_s:.2f}",
                    event.kind,
                    event.priority,
                    event.detail,
                    ", ".join(event.also),
                )
                for event in found
            ),
        )

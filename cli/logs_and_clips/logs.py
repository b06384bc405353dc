"""covey inspect, import, events and identify. Each reads one log, and needs no fleet."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.options import Json
from covey.cli.shared.output import Rows, emit, progress_bars, show, table, warn
from covey.core.importing import importer, mapping

Log = Annotated[
    Path,
    typer.Argument(
        metavar="LOG", help="A package, a ROS 2 bag, a LeRobot dataset, or CSV or Parquet tables."
    ),
]
MapFile = Annotated[
    Path | None,
    typer.Option(
        "--map", metavar="MAP.toml", help="Names columns, units, sentinels and thresholds."
    ),
]


def inspect(log: Log, map_file: MapFile = None, as_json: Json = False) -> None:
    """Say what a log holds, and what is wrong with it."""
    with progress_bars() as progress:
        inspection = importer.inspect(
            log, mapping.read_map(map_file) if map_file else None, progress
        )
    _print(inspection, as_json)


def import_log(
    log: Log,
    out: Annotated[Path, typer.Option(metavar="PACKAGE", help="A new folder.")],
    map_file: MapFile = None,
    as_json: Json = False,
) -> None:
    """Convert a log into a Covey package."""
    from covey.client.demonstrations import check_destination

    warn(*check_destination(log, out))
    chosen = mapping.read_map(map_file) if map_file else None
    with progress_bars() as progress:
        inspection = importer.import_log(log, out, chosen, progress)
    _print(inspection, as_json, ("Package", out))


def events(log: Log, map_file: MapFile = None, as_json: Json = False) -> None:
    """Find falls, collisions, interventions, failures and anomalies, timed from the log's start."""
    from covey.client.events import find

    with progress_bars() as progress:
        detected, warnings = find(log, map_file, progress)
    warn(*warnings)
    if as_json or not detected:
        emit(as_json, {"events": detected, "warnings": warnings}, "No events")
        return
    rows = []
    for event in detected:
        times = f"{event.start_s:.2f}", f"{event.end_s:.2f}"
        rows.append((*times, event.kind, event.priority, event.detail, ", ".join(event.also)))
    table(("START (S)", "END (S)", "KIND", "PRIORITY", "DETAIL", "WITH"), rows)


def identify(log: Log, map_file: MapFile = None, as_json: Json = False) -> None:
    """Find the gains and the command delay of a robot's joint controllers, from a log."""
    from covey.simulation.actuators import identify_log

    with progress_bars() as progress:
        fit = identify_log(log, map_file, progress)
    warn(*fit.warnings)
    rows = {
        "kp": f"{fit.parameters.kp:.4g} N m/rad",
        "kd": f"{fit.parameters.kd:.3g} N m s/rad",
        "delay_s": f"{fit.parameters.delay_s:g}, to the nearest {fit.delay_step_s:g}",
        "Held-out error": f"{fit.error.after:.2f} N m; {fit.error.without_delay:.2f} with no "
        f"delay, and {fit.error.before:.2f} with no model",
        "Rows": f"{fit.rows:,}, of which the last third was held out",
    }
    emit(as_json, fit, rows | dict.fromkeys(fit.undetermined, "cannot be determined"))


def _print(inspection: importer.Inspection, as_json: bool, *last: tuple[str, object]) -> None:
    warn(*inspection.warnings)
    if as_json:
        print(inspection.model_dump_json(exclude_none=True))
        return
    rows: Rows = [("Format", inspection.format)]
    totals = {"Episodes": inspection.episodes, "Frames": inspection.frames}
    rows += [(name, f"{count:,}") for name, count in totals.items() if count is not None]
    topics = {} if inspection.signals is None else inspection.channels
    channels = inspection.channels if inspection.signals is None else inspection.signals
    for title, counts in (
        ("Topics", topics),
        ("Channels", channels),
        ("Records", inspection.records),
    ):
        if counts:
            rows += [(title, ""), *((f"  {name}", f"{count:,}") for name, count in counts.items())]
    show([*rows, *last])

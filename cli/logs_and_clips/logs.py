"""covey inspect and covey import."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.shared.options import Json
from covey.cli.shared.output import progress_bars, show, tell

if TYPE_CHECKING:
    from covey.core.importing.importer import Inspection

Log = Annotated[
    Path,
    typer.Argument(
        metavar="LOG", help="A package, a ROS 2 bag, a LeRobot dataset, or CSV or Parquet tables."
    ),
]
MapFile = Annotated[
    Path | None,
    typer.Option("--map", metavar="MAP.toml", help="Names columns or fields, units and sentinels."),
]


def inspect(log: Log, map_file: MapFile = None, as_json: Json = False) -> None:
    """Say what a log holds, and what is wrong with it."""
    from covey.core.importing import importer, mapping

    with progress_bars() as progress:
        found = importer.inspect(log, mapping.read_map(map_file) if map_file else None, progress)
    _print(found, as_json)


def import_log(
    log: Log,
    out: Annotated[Path, typer.Option(metavar="PACKAGE", help="A new folder.")],
    map_file: MapFile = None,
    as_json: Json = False,
) -> None:
    """Convert a log into a Covey package."""
    from covey.client.demonstrations import check_destination
    from covey.core.importing import importer, mapping

    for warning in check_destination(log, out):
        tell("warning", warning)
    chosen = mapping.read_map(map_file) if map_file else None
    with progress_bars() as progress:
        found = importer.import_log(log, out, chosen, progress)
    _print(found, as_json, ("Package", out))


def _print(found: "Inspection", as_json: bool, *last: tuple[str, object]) -> None:
    for warning in found.warnings:
        tell("warning", warning)
    if as_json:
        print(found.model_dump_json(exclude_none=True))
        return
    rows: list[tuple[str, object]] = [("Format", found.format)]
    totals = {"Episodes": found.episodes, "Frames": found.frames}
    rows += [(name, f"{count:,}") for name, count in totals.items() if count is not None]
    topics = {} if found.signals is None else found.channels
    channels = found.channels if found.signals is None else found.signals
    for title, counts in ("Topics", topics), ("Channels", channels), ("Records", found.records):
        if counts:
            rows += [(title, ""), *((f"  {name}", f"{count:,}") for name, count in counts.items())]
    show([*rows, *last])

"""covey clips, and covey dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from covey.cli.shared.derived import add_commands, printer
from covey.cli.shared.options import ByOption, FleetFolder, Json
from covey.cli.shared.output import Rows, emit, json_fields, progress_bars, show, table, warn
from covey.cli.shared.target import local_only
from covey.server.api.caller import Caller
from covey.server.api.operations import clips
from covey.server.api.operations.clips import ClipPage, OpenedClip, PartPage
from covey.server.api.paging import Page
from covey.server.clips.curation import datasets
from covey.server.clips.curation.catalogue import RankedClip
from covey.server.clips.curation.datasets import Version
from covey.server.fleet import Fleet

app, dataset_app = typer.Typer(), typer.Typer()
add_commands(app, "clips", clips)
add_commands(dataset_app, "dataset", clips)


@dataset_app.command("export")
@local_only("it writes a folder of any size")
def export_dataset(
    name: Annotated[str, typer.Argument(metavar="NAME[@VERSION]")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="It must not exist.")],
    recipient: Annotated[
        str,
        typer.Option(metavar="NAME", help="Who gets it. An erasure says that they must be told."),
    ],
    kind: Annotated[
        Literal["lerobot", "mcap", "parquet"], typer.Option("--format", help="mcap is one file.")
    ] = "lerobot",
    by: ByOption = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write a version for use elsewhere. Erasure cannot reach the copy."""
    caller = Caller(Fleet(fleet))
    by = caller.person_or_login(by)
    with progress_bars() as progress:
        manifest = datasets.export(
            caller.fleet, name, out, kind, recipient=recipient, by=by, progress=progress
        )
    if manifest.withheld or manifest.dataset.lost:
        warn(f"{manifest.dataset}: {_size(manifest.dataset, manifest.withheld)}")
    fields = json_fields(manifest, out=out)
    emit(as_json, fields, f"Wrote {out}, for {recipient}. Clips: {len(manifest.parts)}")


def _unexamined(page: ClipPage) -> Iterator[str]:
    if page.unexamined:
        yield f"clips not yet examined: {page.unexamined}; run `covey clips examine`"


@printer(clips.list_clips, warnings=_unexamined)
def _print_clips(page: ClipPage) -> None:
    rows = []
    for clip in page.items:
        origin = clip.sha256[:12], clip.robot, clip.site, clip.day
        rows.append((*origin, clip.kind, f"{clip.score:.2f}", _remarks(clip)))
    table(("CLIP", "ROBOT", "SITE", "DAY", "EVENT", "SCORE", "FINDINGS"), rows)


@printer(clips.open_clip)
def _print_clip(view: OpenedClip) -> None:
    clip = view.entry
    parts = f"severity {clip.severity:.2f}, novelty {clip.novelty:.2f}, spread {clip.spread:.2f}"
    rows: Rows = [
        ("Clip", clip.sha256),
        ("From", f"{clip.robot} at {clip.site}, on {clip.day}"),
        ("Event", f"{clip.kind} ({view.header.priority}) at {view.header.event_s:g} s"),
        ("Findings", _remarks(clip) or "nothing"),
        ("Score", f"{clip.score:.2f}: {parts}"),
        ("Contents", f"{view.steps} steps, {len(view.cameras)} videos; {', '.join(view.channels)}"),
    ]
    if fit := view.fit:
        rows.append(("Replay error", f"{fit.error_before:.1f}, and {fit.error_after:.1f} fitted"))
        for name, value in fit.conditions.items():
            remark = " (undetermined)" if name in fit.undetermined else ""
            rows.append((f"  {name}", f"{value:.3g}{remark}"))
    rows += [(f"{line.time_s:.1f} s", f"{line.source}: {line.text}") for line in view.header.lines]
    show(rows)


@printer(clips.list_datasets)
def _print_datasets(page: Page[Version]) -> None:
    rows = []
    for version in page.items:
        counts = version.parts, version.lost, version.steps
        rows.append((version, f"{version.created:%F}", *counts, version.digest[:12]))
    table(("DATASET", "BUILT", "CLIPS", "LOST", "STEPS", "DIGEST"), rows)


@printer(clips.show_dataset)
def _print_parts(page: PartPage) -> None:
    version = page.dataset
    show([(str(version), _size(version, page.withheld)), ("Digest", version.digest)])
    print()
    rows = (
        (part.sha256[:12], part.clip[:12], part.robot, part.day, part.steps) for part in page.items
    )
    table(("PART", "CLIP", "ROBOT", "DAY", "STEPS"), rows)


def _remarks(entry: RankedClip) -> str:
    remarks = [*entry.tags, *entry.ground]
    if entry.is_new:
        remarks.append("new kind")
    if entry.duplicate_of:
        remarks.append(f"DUPLICATE of {entry.duplicate_of[:12]}")
    return ", ".join([*remarks, entry.flag.upper()] if entry.flag else remarks)


def _size(version: Version, withheld: int = 0) -> str:
    text = f"{version.parts} clips, {version.steps} steps"
    if version.lost:
        text += f"; {version.lost} more were erased"
    return f"{text}; {withheld} may not be used now, and are left out" if withheld else text

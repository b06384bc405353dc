"""covey clips, and covey dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer

from covey.cli.shared import output
from covey.cli.shared.derived import add_commands, printer
from covey.cli.shared.options import By, FleetFolder, Json
from covey.cli.shared.output import answer, progress_bars, table, tell
from covey.cli.shared.target import local_only
from covey.server.api.caller import Caller
from covey.server.api.operations import clips
from covey.server.api.operations.clips import Clips, OpenedClip, Parts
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
    by: By = None,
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
        tell("warning", f"{manifest.dataset}: {_size(manifest.dataset, manifest.withheld)}")
    fields = manifest.model_dump(mode="json") | {"out": out}
    answer(as_json, fields, f"Wrote {out}, for {recipient}. Clips: {len(manifest.parts)}")


def _unexamined(page: Clips) -> Iterator[str]:
    if page.unexamined:
        yield f"clips not yet examined: {page.unexamined}; run `covey clips examine`"


@printer(clips.list_clips, notes=_unexamined)
def _print_clips(page: Clips) -> None:
    rows = (
        (
            clip.sha256[:12],
            clip.robot,
            clip.site,
            clip.day,
            clip.kind,
            f"{clip.score:.2f}",
            _remarks(clip),
        )
        for clip in page.items
    )
    table(("CLIP", "ROBOT", "SITE", "DAY", "EVENT", "SCORE", "FOUND"), rows)


@printer(clips.open_clip)
def _print_clip(view: OpenedClip) -> None:
    clip = view.entry
    parts = f"severity {clip.severity:.2f}, novelty {clip.novelty:.2f}, spread {clip.spread:.2f}"
    rows: list[tuple[str, object]] = [
        ("Clip", clip.sha256),
        ("From", f"{clip.robot} at {clip.site}, on {clip.day}"),
        ("Event", f"{clip.kind} ({view.header.priority}) at {view.header.event_s:g} s"),
        ("Found", _remarks(clip) or "nothing"),
        ("Score", f"{clip.score:.2f}: {parts}"),
        ("Holds", f"{view.steps} steps, {len(view.cameras)} videos; {', '.join(view.channels)}"),
    ]
    if fit := view.fit:
        rows.append(("Replay error", f"{fit.error_before:.1f}, and {fit.error_after:.1f} fitted"))
        rows += [
            (f"  {name}", f"{value:.3g}" + " (undetermined)" * (name in fit.undetermined))
            for name, value in fit.conditions.items()
        ]
    rows += [(f"{line.time_s:.1f} s", f"{line.source}: {line.text}") for line in view.header.lines]
    output.show(rows)


@printer(clips.list_datasets)
def _print_datasets(page: Page[Version]) -> None:
    rows = (
        (
            dataset,
            f"{dataset.created:%F}",
            dataset.parts,
            dataset.lost,
            dataset.steps,
            dataset.digest[:12],
        )
        for dataset in page.items
    )
    table(("DATASET", "BUILT", "CLIPS", "LOST", "STEPS", "DIGEST"), rows)


@printer(clips.show_dataset)
def _print_parts(page: Parts) -> None:
    version = page.dataset
    output.show([(str(version), _size(version, page.withheld)), ("Digest", version.digest)])
    print()
    rows = (
        (part.sha256[:12], part.clip[:12], part.robot, part.day, part.steps) for part in page.items
    )
    table(("PART", "CLIP", "ROBOT", "DAY", "STEPS"), rows)


def _remarks(entry: RankedClip) -> str:
    remarks = [*entry.tags, *entry.ground, *["new kind"] * entry.is_new]
    if entry.duplicate_of:
        remarks.append(f"DUPLICATE of {entry.duplicate_of[:12]}")
    return ", ".join([*remarks, entry.flag.upper()] if entry.flag else remarks)


def _size(version: Version, withheld: int = 0) -> str:
    text = f"{version.parts} clips, {version.steps} steps"
    if version.lost:
        text += f"; {version.lost} more were erased"
    return f"{text}; {withheld} may not be used now, and are left out" if withheld else text

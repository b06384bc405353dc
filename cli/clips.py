"""covey clips, and covey dataset."""

import getpass
import json
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from covey.cli import console
from covey.cli.console import FleetFolder, Json, Ray, answer, progress_bars, table, tell
from covey.cli.desk import ApiClient, Server

if TYPE_CHECKING:
    from covey.server.clips.curation.catalogue import ClipFilter, RankedClip
    from covey.server.clips.curation.datasets import Version
    from covey.server.fleet import Fleet

app = typer.Typer(help="Look at the clips that robots sent.", no_args_is_help=True)
dataset_app = typer.Typer(help="Build and export datasets of clips.", no_args_is_help=True)

ClipName = Annotated[str, typer.Argument(metavar="CLIP", help="The start of its hash.")]
DatasetName = Annotated[str, typer.Argument(metavar="NAME[@VERSION]")]
Sites = Annotated[list[str] | None, typer.Option("--site", metavar="NAME", help="Only these.")]
Models = Annotated[
    list[str] | None, typer.Option("--hardware", metavar="MODEL", help="Only these.")
]
Tags = Annotated[
    list[str] | None,
    typer.Option(
        "--tag", metavar="TAG", help="failure, near-fall, struggled, corrected or novel-terrain."
    ),
]
Since = Annotated[
    datetime | None, typer.Option(formats=["%Y-%m-%d"], help="Only clips from this day on.")
]
Until = Annotated[
    datetime | None, typer.Option(formats=["%Y-%m-%d"], help="Only clips up to this day.")
]
Offset = Annotated[int, typer.Option(min=0, metavar="N", help="Skip this many.")]
Limit = Annotated[int, typer.Option(min=1, metavar="N", help="Show this many.")]
Out = Annotated[Path, typer.Option(metavar="PATH", help="It must not exist.")]
Recipient = Annotated[
    str, typer.Option(metavar="NAME", help="Who gets it. An erasure says that they must be told.")
]
By = Annotated[
    str | None, typer.Option(metavar="NAME", help="You, for the ledger. By default your login.")
]


@app.command()
def examine(
    again: Annotated[bool, typer.Option("--again", help="Those already done, too.")] = False,
    ray: Ray = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Check, tag and replay the new clips."""
    from covey.server.clips import data_engine
    from covey.server.fleet import Fleet
    from covey.simulation.backends import parallel

    opened = Fleet(fleet)
    with parallel.over(ray) as map_, progress_bars() as progress:
        count = data_engine.fit_new_clips(opened, progress, map_, again=again)
    answer(as_json, {"examined": count}, f"Clips examined: {count}. See: covey clips list")


@app.command("list")
def list_clips(
    context: typer.Context,
    site: Sites = None,
    hardware: Models = None,
    tag: Tags = None,
    since: Since = None,
    until: Until = None,
    offset: Offset = 0,
    limit: Limit = 50,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Show the clips that may be used, highest rank first."""
    from covey.server.api import clips
    from covey.server.clips.curation.catalogue import ClipPage

    wanted = {"site": site, "hardware": hardware, "tag": tag, "since": since, "until": until}
    found = ApiClient(context, fleet, server).every(clips.list_clips, offset + limit, **wanted)
    page = ClipPage(clips=found.items[offset:], total=found.total, unexamined=found.unexamined)
    if page.unexamined:
        tell("note", f"clips not yet examined: {page.unexamined}; run `covey clips examine`")
    if as_json:
        print(page.model_dump_json())
        return
    rows = (
        (it.sha256[:12], it.robot, it.site, it.day, it.kind, f"{it.score:.2f}", _remarks(it))
        for it in page.clips
    )
    table(("CLIP", "ROBOT", "SITE", "DAY", "EVENT", "SCORE", "FOUND"), rows)
    _say_if_more(len(page.clips), page.total)


@app.command("show")
def show_clip(
    clip: ClipName, by: By = None, fleet: FleetFolder = Path(), as_json: Json = False
) -> None:
    """Show one clip. The ledger records that you did."""
    from covey.server.clips.curation import catalogue
    from covey.server.fleet import Fleet

    view = catalogue.show(Fleet(fleet), clip, person(by))
    if as_json:
        print(view.model_dump_json())
        return
    it = view.entry
    parts = f"severity {it.severity:.2f}, novelty {it.novelty:.2f}, spread {it.spread:.2f}"
    rows: list[tuple[str, object]] = [
        ("Clip", it.sha256),
        ("From", f"{it.robot} at {it.site}, on {it.day}"),
        ("Event", f"{it.kind} ({view.header.priority}) at {view.header.event_s:g} s"),
        ("Found", _remarks(it) or "nothing"),
        ("Score", f"{it.score:.2f}: {parts}"),
        ("Holds", f"{view.steps} steps, {len(view.cameras)} videos; {', '.join(view.channels)}"),
    ]
    if fit := view.fit:
        rows.append(("Replay error", f"{fit.error_before:.1f}, and {fit.error_after:.1f} fitted"))
        rows += [
            (f"  {name}", f"{value:.3g}" + " (undetermined)" * (name in fit.undetermined))
            for name, value in fit.conditions.items()
        ]
    rows += [(f"{line.time_s:.1f} s", f"{line.source}: {line.text}") for line in view.header.lines]
    console.show(rows)


@app.command("export")
def export_clip(
    clip: ClipName,
    out: Out,
    recipient: Recipient,
    by: By = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write one clip as the robot sent it. Erasure cannot reach the copy."""
    from covey.server.clips.curation import catalogue
    from covey.server.fleet import Fleet

    found = catalogue.export(Fleet(fleet), clip, out, recipient, person(by))
    answer(as_json, found._asdict() | {"out": out}, f"Wrote {out}, for {recipient}")


@dataset_app.command()
def build(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    site: Sites = None,
    hardware: Models = None,
    tag: Tags = None,
    since: Since = None,
    until: Until = None,
    top: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the best.")] = None,
    ray: Ray = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Make the next version of a dataset, from the sound clips."""
    from covey.server.clips.curation import datasets
    from covey.server.fleet import Fleet
    from covey.simulation.backends import parallel

    opened = Fleet(fleet)
    wanted = chosen(opened, site, hardware, tag, since, until)
    with parallel.over(ray) as map_, progress_bars() as progress:
        built = datasets.build(opened, name, wanted, top, progress, map_)
    answer(as_json, built.model_dump(mode="json"), f"{built}: {_size(built)}")


@dataset_app.command("list")
def list_datasets(
    context: typer.Context,
    fleet: FleetFolder = Path(),
    server: Server = None,
    as_json: Json = False,
) -> None:
    """Show every version of every dataset."""
    from covey.server.api import clips

    found = ApiClient(context, fleet, server).every(clips.list_datasets).items
    if as_json:
        print(json.dumps({"datasets": [clip.model_dump(mode="json") for clip in found]}))
        return
    rows = ((it, f"{it.created:%F}", it.parts, it.lost, it.steps, it.digest[:12]) for it in found)
    table(("DATASET", "BUILT", "CLIPS", "LOST", "STEPS", "DIGEST"), rows)


@dataset_app.command("show")
def show_dataset(
    name: DatasetName,
    offset: Offset = 0,
    limit: Limit = 50,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Show a version, and the clip behind each part."""
    from covey.server.clips.curation import datasets
    from covey.server.fleet import Fleet

    found = datasets.show(Fleet(fleet), name, offset, limit)
    if as_json:
        print(found.model_dump_json())
        return
    version = found.dataset
    console.show([(str(version), _size(version, found.withheld)), ("Digest", version.digest)])
    print()
    rows = ((it.sha256[:12], it.clip[:12], it.robot, it.day, it.steps) for it in found.parts)
    table(("PART", "CLIP", "ROBOT", "DAY", "STEPS"), rows)
    _say_if_more(len(found.parts), version.parts - found.withheld)


@dataset_app.command("export")
def export_dataset(
    name: DatasetName,
    out: Out,
    recipient: Recipient,
    kind: Annotated[
        Literal["lerobot", "mcap", "parquet"], typer.Option("--format", help="mcap is one file.")
    ] = "lerobot",
    by: By = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write a version for use elsewhere. Erasure cannot reach the copy."""
    from covey.server.clips.curation import datasets
    from covey.server.fleet import Fleet

    with progress_bars() as progress:
        made = datasets.export(
            Fleet(fleet), name, out, kind, recipient=recipient, by=person(by), progress=progress
        )
    if made.withheld or made.dataset.lost:
        tell("warning", f"{made.dataset}: {_size(made.dataset, made.withheld)}")
    fields = made.model_dump(mode="json") | {"out": out}
    answer(as_json, fields, f"Wrote {out}, for {recipient}. Clips: {len(made.parts)}")


def chosen(
    fleet: "Fleet",
    sites: list[str] | None,
    hardware: list[str] | None,
    tags: list[str] | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
) -> "ClipFilter":
    from covey.core.system.files import check
    from covey.server import forecast
    from covey.server.clips.curation.catalogue import ClipFilter

    days = {key: day.date() for key, day in (("since", since), ("until", until)) if day}
    fields = {"select": {"sites": sites or (), "hardware": hardware or ()}, "tags": tags or ()}
    wanted = check(ClipFilter, fields | days, "the options")
    forecast.check_selection(fleet, wanted.select)
    return wanted


def person(by: str | None) -> str:
    try:
        return getpass.getuser() if by is None else by
    except (KeyError, OSError):
        raise typer.BadParameter("your login has no name; give --by NAME") from None


def _remarks(entry: "RankedClip") -> str:
    remarks = [*entry.tags, *entry.ground, *["new kind"] * entry.is_new]
    if entry.duplicate_of:
        remarks.append(f"DUPLICATE of {entry.duplicate_of[:12]}")
    return ", ".join([*remarks, entry.flag.upper()] if entry.flag else remarks)


def _size(version: "Version", withheld: int = 0) -> str:
    text = f"{version.parts} clips, {version.steps} steps"
    text += f"; {version.lost} more were erased" * bool(version.lost)
    return text + f"; {withheld} may not be used now, and are left out" * bool(withheld)


def _say_if_more(shown: int, total: int) -> None:
    if shown < total:
        tell("note", f"{shown} of {total}; see --offset and --limit")

"""Inspect, import or open a log of any format that Covey reads."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import Field

from covey.core.episode import OBSERVATION
from covey.core.errors import InputError
from covey.core.importing import tables
from covey.core.importing.intake import Intake
from covey.core.importing.lerobot.reader import is_dataset
from covey.core.importing.mapping import Map
from covey.core.package.reader import Package, is_package
from covey.core.package.records import EPISODE_START
from covey.core.package.writer import PackageWriter
from covey.core.system.files import claim_folder, make_folder, move, scratch_writes
from covey.core.system.progress import Progress, silent
from covey.core.system.temporary import temporary_folder
from covey.core.text.names import short_list
from covey.core.values import Value

Format: TypeAlias = Literal["package", "lerobot", "mcap", "sqlite3", "parquet", "csv"]

_BAG_FILE = re.compile(r"[^.].*\.(mcap|db3)(\.zstd?)?", re.IGNORECASE)
_BAG_PARTS = re.compile(rf"(?!.*/){_BAG_FILE.pattern}(-wal|-shm)?|metadata\.yaml", re.IGNORECASE)
_PARTS: dict[Format | None, re.Pattern[str]] = {
    "package": re.compile(
        r"(package|digest)\.json|(journal|staged)/.+"
        r"|(telemetry|video|audio|depth|commands|events)/[^/]+\.(parquet|mp4|opus|json)"
    ),
    "lerobot": re.compile(r"(data|meta|videos|images)/.+\.(parquet|jsonl?|mp4|png|jpe?g)"),
    "mcap": _BAG_PARTS,
    "sqlite3": _BAG_PARTS,
}


class Inspection(Value):
    format: Format
    channels: dict[str, int]  # their rows; `inspect` gives a bag's topics here
    warnings: tuple[str, ...]
    signals: dict[str, int] | None = None  # the channels that a bag's topics make
    records: dict[str, int] = Field(default_factory=dict)  # markers, commands, clouds, pictures
    episodes: int | None = None
    frames: int | None = None


def is_log(path: Path) -> bool:
    """By names alone: it may still be growing, or damaged."""
    return _format(path) is not None


def is_recording(path: Path) -> bool:
    """A package or a bag, which needs no map to say what its numbers are."""
    return _format(path) in ("package", "mcap", "sqlite3")


def recorded_files(path: Path) -> list[Path] | None:
    """The files that belong to a package, a dataset or a bag, by their names. None for tables."""
    kind = _format(path)
    if kind not in _PARTS:
        return None
    if path.is_file():
        return [path]
    files = (Path(folder, name) for folder, _, names in os.walk(path) for name in names)
    return sorted(file for file in files if _PARTS[kind].fullmatch(str(file.relative_to(path))))


def inspect(path: Path, mapping: Map | None = None, progress: Progress = silent) -> Inspection:
    """Describe a log without importing it: a package, a ROS 2 bag, a LeRobot dataset or tables.

    `mapping` says which columns or topics are which channels. Returns the format, the rows of each
    channel, and warnings. Pictures and clouds are not read. Raises `InputError` if it is no log.

        inspect(Path("walk.mcap")).channels
    """
    with temporary_folder() as scratch:
        return _read(path, mapping, Intake(scratch, None, pictures=False), progress)


def import_log(
    path: Path,
    out: Path,
    mapping: Map | None = None,
    progress: Progress = silent,
    *,
    pictures: bool = True,
) -> Inspection:
    """Convert a log that `inspect` reads into a Covey package, and describe what it holds.

    `out` is a new or empty folder, which is filled completely or not at all. Without `pictures`,
    point clouds are left out too. Raises `InputError` for a log that cannot be read.

        import_log(Path("walk.mcap"), Path("walk"), pictures=False).warnings
    """
    kind = _require_format(path)
    claim_folder(out, create=False)
    if path.resolve() in out.resolve().parents and kind == "package":
        raise InputError(f"{out}: inside the package that it would copy; name another folder")
    make_folder((out := out.resolve()).parent)
    with temporary_folder(out.parent) as scratch:
        staged = scratch / "package"
        if kind == "package":
            inspection = _describe(Package(shutil.copytree(path, staged)))
        else:
            with PackageWriter(staged) as writer:
                inspection = _read(path, mapping, Intake(scratch, writer, pictures), progress)
        if inspection.signals is not None:
            inspection = inspection.model_copy(
                update={"channels": inspection.signals, "signals": None}
            )
        move(staged, out)
    return inspection


@contextmanager
def opened(
    path: Path, mapping: Map | None = None, progress: Progress = silent, *, pictures: bool = True
) -> Iterator[tuple[Package, list[str]]]:
    """The package itself, or an import that lasts as long as the block; and the warnings."""
    if is_package(path):
        package = Package(path)
        yield package, package.warnings
        return
    with temporary_folder() as scratch:
        with scratch_writes():
            out = scratch / "package"
            inspection = import_log(path, out, mapping, progress, pictures=pictures)
        yield Package(out), list(inspection.warnings)


def _read(path: Path, mapping: Map | None, intake: Intake, progress: Progress) -> Inspection:
    kind, mapping = _require_format(path), mapping or Map()
    if kind in ("package", "lerobot") and mapping.channels:
        intake.warnings.append(f"the map's channels do not apply to a {kind}")
    if kind == "package":
        return _describe(Package(path))
    topics, episodes, frames = None, None, None
    if kind == "lerobot":
        from covey.core.importing.lerobot.to_package import read_lerobot

        episodes, frames = read_lerobot(path, intake, progress)
    elif kind in ("mcap", "sqlite3"):
        from covey.core.importing.bags import read_bag  # it loads OpenCV and the ROS types

        topics = read_bag(path, _bag_files(path), mapping, intake, progress)
    else:
        tables.read_tables(path, mapping, intake, progress)
    signals = intake.finish(distinct_times=kind in ("csv", "parquet"))
    if not signals and topics is None:
        raise InputError(f"{path}: no row has a time; check time.column in the map")
    return Inspection(
        format=kind,
        channels=topics or signals,
        warnings=tuple(dict.fromkeys(intake.warnings)),
        signals=signals if topics else None,
        records=dict(+intake.records),
        episodes=episodes,
        frames=frames,
    )


def _describe(package: Package) -> Inspection:
    markers, channels = package.markers(), package.channels
    rows = {name: sum(len(block.time_s) for block in package.blocks(name)) for name in channels}
    return Inspection(
        format="package",
        channels=rows,
        warnings=tuple(package.warnings),
        records={"markers": len(markers)} if markers else {},
        episodes=sum(marker.kind == EPISODE_START for marker in markers) or None,
        frames=rows.get(OBSERVATION),
    )


def _format(path: Path) -> Format | None:
    if is_package(path):
        return "package"
    if is_dataset(path):
        return "lerobot"
    if files := _bag_files(path):
        return "mcap" if ".mcap" in files[0].name.lower() else "sqlite3"
    suffixes = {file.suffix.lower() for file in tables.files_of(path)}
    if suffixes & (tables.SUFFIXES | {".txt"}):
        return "parquet" if suffixes <= tables.PARQUET else "csv"
    return None


def _require_format(path: Path) -> Format:
    if kind := _format(path):
        return kind
    if not path.exists():
        raise InputError(f"{path}: there is no such file or folder")
    if path.suffix == ".bag":
        raise InputError(f"{path}: a ROS 1 bag; convert it with rosbags-convert")
    if inside := [child.name for child in sorted(path.glob("[!.]*/")) if is_log(child)]:
        raise InputError(f"{path}: it holds the logs {short_list(inside)}; name one of them")
    raise InputError(
        f"{path}: not a log; name a Covey package, a ROS 2 bag (.mcap, .db3), a LeRobot dataset, "
        "or tables (.csv, .tsv, .txt, .parquet)"
    )


def _bag_files(path: Path) -> list[Path]:
    """In the order of their numbers. A file beside its compressed copy counts once."""
    children = [path] if path.is_file() else path.glob("*")
    files = {child for child in children if _BAG_FILE.fullmatch(child.name) and child.is_file()}
    plain = (file for file in files if file.with_suffix("") not in files)
    return sorted(
        plain, key=lambda child: re.sub(r"\d+", lambda number: number[0].zfill(20), child.name)
    )

"""How far a package has been ingested. The notes lie in it, to expire and be erased with it."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from covey.client.directory import RobotDirectory
from covey.client.storage import watched
from covey.core.errors import InputError
from covey.core.events import Event
from covey.core.protocol.gateway import Period
from covey.core.system.files import read_json, write_atomically
from covey.core.values import Value

FILE = "digest.json"
_NEVER_S = -1e18


class HeldEvent(Value):
    event: Event
    reason: str | None = None  # none until it has been tried


class IngestProgress(Value):
    format: Literal[1, 2] = 2  # 1 has no `stated` or `source`
    began_s: float | None = None  # by the calendar, when a log that has no dates came
    stated: Period | None = None  # in which such a log was recorded, by its importer's word
    source: str | None = None  # the digest of such a log's files
    searched_s: float = _NEVER_S
    cut_s: float = _NEVER_S  # the end of the last episode
    events: tuple[Event, ...] = ()
    held: tuple[HeldEvent, ...] = ()  # chosen for a clip, and not yet in the outbox
    chosen: bool = False  # the day's last clips
    done: bool = False
    fault: str | None = None


def read_notes(package: Path) -> IngestProgress:
    """Damaged notes close the package, or its clips would be cut twice."""
    try:
        return read_json(IngestProgress, package / FILE)
    except FileNotFoundError:
        return IngestProgress()
    except InputError as error:
        return IngestProgress(done=True, fault=str(error))


def write_notes(package: Path, notes: IngestProgress) -> IngestProgress:
    if notes != read_notes(package):
        write_atomically(package / FILE, notes.to_json(), private=True)
    return notes


def problems(directory: RobotDirectory) -> Iterator[str]:
    for folder in "days", "imports":
        for path in sorted(directory.path.glob(f"{folder}/*/{FILE}")):
            notes, name = read_notes(path.parent), f"{folder}/{path.parent.name}"
            if reasons := [held.reason for held in notes.held if held.reason]:
                yield f"{name}: {len(reasons)} clips are held back: {reasons[0]}"
            if notes.fault:
                yield f"{name}: {notes.fault}"


def news(directory: RobotDirectory) -> object:
    """Cheap to find, and different whenever a pass might have work. False if there are no logs."""
    watch, days = watched.folder_of(directory), sorted(directory.path.glob("days/[0-9]*"))
    files = [file for day in days[-2:] for file in day.rglob("[!.]*") if file.name != FILE]
    files += [watch, *watch.glob("*")] if watch else []
    stamps = []
    for file in files:
        with suppress(OSError):
            stamps.append(file.stat().st_mtime_ns)
    hour = int(time.time() // 3600)  # for midnight, and to try held clips again
    return bool(files) and (hour, directory.state.consent, len(stamps), max(stamps, default=0))

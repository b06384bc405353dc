"""The folder that the robot's own software puts bags in.

A bag is imported once it has been left alone for a while, if recording had consent all along. It
stays where it is until it expires, or an erasure covers it.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime, time
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, Field

from covey.client import events, restraints
from covey.client.directory import RobotDirectory
from covey.client.notes import Notes, write_notes
from covey.core.consent import Purpose
from covey.core.errors import InputError
from covey.core.files import read_json, sync_folder, write_atomically
from covey.core.gateway import DATED_S, Period
from covey.core.importing import importer, mapping
from covey.core.package.reader import Package
from covey.core.values import Value, sha256


class _Seen(Value):
    stamp: tuple[int, int] | None = None  # when it was last tried: its change in ns, and its size
    noticed: AwareDatetime
    began: AwareDatetime  # the earliest that is known of it
    read_s: float | None = None  # the end of what has been imported, on its own clock
    fault: str | None = None


class _Register(Value):
    format: Literal[1] = 1
    bags: dict[str, _Seen] = Field(default_factory=dict)


class Inbox:
    def __init__(self, directory: RobotDirectory) -> None:
        self._directory, self._settings = directory, directory.settings.logs
        self._file, self._imports = directory.path / "inbox.json", directory.path / "imports"
        self.folder = directory.path / self._settings.watch if self._settings.watch else None

    def take(self, now: datetime) -> bool:
        """Import what has settled. True if a bag is still being written."""
        self._drop_partial()
        bags, waiting = {_name(each): each for each in self._bags()}, False
        known = {name: seen for name, seen in self._read().items() if name in bags}
        kept = restraints.read(self._directory)
        for name, bag in bags.items():
            stamp = _stamp(bag)
            seen = known.setdefault(name, _Seen(noticed=now, began=_time(stamp[0] / 1e9)))
            if kept.cover(_lasted(bag, seen)):
                continue
            if seen.stamp == stamp:
                if (now - seen.noticed).days >= self._settings.keep_days:
                    _delete(bag)
            elif abs(now.timestamp() - stamp[0] / 1e9) < self._settings.settle_s:
                waiting = True
            else:
                known[name] = self._import(bag, seen.model_copy(update={"stamp": stamp}))
                self._write(known)
        self._write(known)
        return waiting

    def packages(self) -> list[tuple[Path, date]]:
        """Those that no restriction or hold touches."""
        kept = restraints.read(self._directory)
        return [
            (package, day)
            for package, day in self._imported()
            if not (kept.every and kept.cover(_extent(package, day)))
        ]

    def problems(self) -> list[str]:
        return [f"{name}: {seen.fault}" for name, seen in self._read().items() if seen.fault]

    def erase(self, period: Period) -> bool:
        """True if a hold spared something. A bag that was never read may be from all its day."""
        known, holds = self._read(), restraints.read(self._directory).holds
        times = {package: _extent(package, day) for package, day in self._imported()}
        for bag in self._bags():
            lasted = _lasted(bag, seen := known.get(_name(bag)))
            times[bag] = lasted if seen and seen.read_s is not None else lasted.whole_days
        theirs = [path for path, lasted in times.items() if period.overlaps(lasted)]
        going = [path for path in theirs if not holds.cover(times[path])]
        for path in going:
            _delete(path)
            known.pop(_name(path), None)
        self._drop_partial()
        self._write(known)
        return going != theirs

    def _import(self, bag: Path, seen: _Seen) -> _Seen:
        allowed_s, partial = (
            self._directory.state.allowed_from_s(Purpose.RECORD),
            self._imports / ".partial",
        )
        refusal = {"fault": "it began before the present consent to record"}
        if seen.began.timestamp() < allowed_s:
            return seen.model_copy(update=refusal)
        try:
            map_file = self._settings.map
            importer.import_log(
                bag,
                partial,
                mapping.read_map(self._directory.path / map_file) if map_file else None,
            )
            first_s, last_s = events.span(Package(partial))
        except Exception as error:  # one log must not stop the others
            logging.getLogger(__name__).warning("not imported: %s", error)
            shutil.rmtree(partial, ignore_errors=True)
            return seen.model_copy(update={"fault": f"{error}; touch it to try again"})
        began = _time(min(first_s, seen.began.timestamp())) if first_s > DATED_S else seen.began
        if began.timestamp() < allowed_s:
            shutil.rmtree(partial)
            return seen.model_copy(update=refusal | {"began": began})
        notes = Notes(began_s=None if first_s > DATED_S else began.timestamp())
        if seen.read_s is not None:  # it has grown
            notes = notes.model_copy(update=dict.fromkeys(("searched_s", "cut_s"), seen.read_s))
        write_notes(partial, notes)
        final = (
            self._imports / f"{began.date()}-{sha256(f'{_name(bag)} {seen.stamp}'.encode())[:12]}"
        )
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)
        sync_folder(self._imports)
        return seen.model_copy(update={"began": began, "read_s": last_s, "fault": None})

    def _imported(self) -> list[tuple[Path, date]]:
        found = sorted(self._imports.glob("[0-9]*"))
        return [(each, date.fromisoformat(each.name[:10])) for each in found]

    def _drop_partial(self) -> None:
        """What an import that was killed left behind."""
        for partial in self._imports.glob(".partial*"):
            shutil.rmtree(partial)

    def _write(self, known: dict[str, _Seen]) -> None:
        if known != self._read():
            write_atomically(self._file, _Register(bags=known).to_json(), private=True)

    def _bags(self) -> Iterator[Path]:
        entries = sorted(self.folder.glob("[!.]*")) if self.folder else ()
        return (each for each in entries if importer.is_log(each))

    def _read(self) -> dict[str, _Seen]:
        return dict(read_json(_Register, self._file).bags) if self._file.exists() else {}


def _lasted(bag: Path, seen: _Seen | None) -> Period:
    ended = _time(_stamp(bag)[0] / 1e9)
    return Period(since=min(seen.began, ended) if seen else ended, until=ended)


def _extent(package: Path, day: date) -> Period:
    """The days of an imported log, which may run past the midnight after it began."""
    ended = began = datetime.combine(day, time(), UTC)
    with suppress(InputError, OSError, OverflowError, ValueError):
        ended = max(_time(events.span(Package(package))[1]), began)
    return Period(since=began, until=ended).whole_days


def _delete(bag: Path) -> None:
    shutil.rmtree(bag) if bag.is_dir() and not bag.is_symlink() else bag.unlink()
    sync_folder(bag.parent)


def _name(bag: Path) -> str:
    return bag.name.encode(errors="replace").decode()


def _stamp(bag: Path) -> tuple[int, int]:
    facts = [each.stat() for each in (bag, *bag.rglob("*"))]
    return max(each.st_mtime_ns for each in facts), sum(each.st_size for each in facts)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

"""The folder that the robot's own software puts bags in.

A bag is imported once it has been left alone for a while, if recording has consent then. The bag
stays where it is until it expires, or an erasure covers it.
"""

import logging
import shutil
from collections.abc import Iterator
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, Field

from covey.client import events
from covey.client.directory import RobotDirectory
from covey.core.consent import Purpose
from covey.core.errors import InputError
from covey.core.files import read_json, sync_folder, write_atomically
from covey.core.gateway import Period
from covey.core.importing import importer, mapping
from covey.core.package.reader import Package
from covey.core.values import Value, sha256

DATED_S = 1e9  # a smaller time is from the log's start, or from the robot's


class _Seen(Value):
    stamp: tuple[int, int]  # its last change in nanoseconds, and its size
    began: AwareDatetime
    imported: AwareDatetime | None = None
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
        known, waiting = self._read(), False
        bags = {_name(each): each for each in self._bags()}
        known = {name: seen for name, seen in known.items() if name in bags}
        for name, bag in bags.items():
            stamp = _stamp(bag)
            if name in known and known[name].stamp == stamp:
                if (now - (known[name].imported or now)).days >= self._settings.keep_days:
                    _delete(bag)
                continue
            if abs(now.timestamp() - stamp[0] / 1e9) < self._settings.settle_s:
                waiting = True
                continue
            known[name] = self._import(bag, stamp, now)
            write_atomically(self._file, _Register(bags=known).to_json(), private=True)
        return waiting

    def packages(self) -> list[tuple[Path, date]]:
        return [
            (each, date.fromisoformat(each.name[:10]))
            for each in sorted(self._imports.glob("[0-9]*"))
        ]

    def problems(self) -> list[str]:
        return [f"{name}: {seen.fault}" for name, seen in self._read().items() if seen.fault]

    def erase(self, period: Period) -> None:
        known = self._read()
        for bag in self._bags():
            ended = _time(_stamp(bag)[0] / 1e9)
            began = seen.began if (seen := known.get(_name(bag))) else ended
            if (period.since or ended) <= ended and began <= (period.until or began):
                _delete(bag)
                known.pop(_name(bag), None)
        if self._imports.exists():
            shutil.rmtree(self._imports)
        if self._file.exists():
            write_atomically(self._file, _Register(bags=known).to_json(), private=True)

    def _import(self, bag: Path, stamp: tuple[int, int], now: datetime) -> _Seen:
        state, began = self._directory.state, _time(stamp[0] / 1e9)
        if Purpose.RECORD not in state.consent or began < (state.consent_since or began):
            return _Seen(stamp=stamp, began=began, fault="it was recorded without consent")
        shutil.rmtree(partial := self._imports / ".partial", ignore_errors=True)
        chosen = (
            mapping.read_map(self._directory.path / self._settings.map)
            if self._settings.map
            else None
        )
        try:
            importer.import_log(bag, partial, chosen)
        except InputError as error:
            logging.getLogger(__name__).warning("not imported: %s", error)
            return _Seen(stamp=stamp, began=began, fault=f"{error}; touch it to try again")
        if DATED_S < (first_s := events.span(Package(partial))[0]) < began.timestamp():
            began = _time(first_s)
        final = self._imports / f"{began.date()}-{sha256(f'{_name(bag)} {stamp}'.encode())[:12]}"
        shutil.rmtree(final, ignore_errors=True)
        partial.rename(final)
        sync_folder(self._imports)
        return _Seen(stamp=stamp, began=began, imported=now)

    def _bags(self) -> Iterator[Path]:
        entries = sorted(self.folder.glob("[!.]*")) if self.folder else ()
        return (each for each in entries if importer.is_log(each))

    def _read(self) -> dict[str, _Seen]:
        return dict(read_json(_Register, self._file).bags) if self._file.exists() else {}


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

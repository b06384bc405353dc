"""The folder that the robot's own software puts bags in.

A bag is imported once it has been left alone for a while, if recording had consent all along. It
stays where it is until it expires, or an erasure covers it.
"""

import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, Field

from covey.client import events
from covey.client.directory import RobotDirectory
from covey.client.storage import restrictions, watched
from covey.client.storage.episodes import import_period, lies_in_gap
from covey.client.storage.ingest_progress import IngestProgress, read_notes, write_notes
from covey.client.storage.retention import period_of
from covey.client.storage.timekeeping import counted_time
from covey.core.errors import InputError
from covey.core.importing import importer, mapping
from covey.core.package.reader import Package
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import DATED_S, Period
from covey.core.system.files import move, read_json, sync_folder, write_atomically
from covey.core.values import Value, sha256

_log = logging.getLogger(__name__)


class _Seen(Value):
    stamp: tuple[int, int] | None = None  # when it was last tried: its change in ns, and its size
    noticed: AwareDatetime
    began: AwareDatetime  # the earliest that is known of it
    period: Period | None = None  # that it covered when it was last read
    read_s: float | None = None  # the end of what has been imported, on its own clock
    fault: str | None = None


class _Register(Value):
    format: Literal[1, 2] = 2  # 1 has no `period`, and its folder has no mark
    bags: dict[str, _Seen] = Field(default_factory=dict)


class Inbox:
    def __init__(self, directory: RobotDirectory) -> None:
        self._directory, self._settings = directory, directory.settings.logs
        self._file, self._imports = directory.path / "inbox.json", directory.path / "imports"
        self.folder = watched.folder_of(directory)

    def take(self, now: datetime) -> bool:
        """Import what has settled, and expire what is old. True if a bag is still being written."""
        self._drop_partial()
        with suppress(OSError):  # then `problems` says why it is not watched
            watched.claim(self._directory)
        bags, waiting = {_name(bag): bag for bag in self._bags()}, False
        known = {name: seen for name, seen in self._read().items() if name in bags}
        kept, counted = restrictions.read(self._directory), counted_time(self._directory, now)
        for name, bag in bags.items():
            stamp = _stamp(bag)
            seen = known.setdefault(name, _Seen(noticed=now, began=_time(stamp[0] / 1e9)))
            if seen.stamp == stamp:
                is_old = (counted - seen.noticed).days >= self._settings.keep_days
                if is_old and not kept.cover(_period(bag, seen)):
                    if files := self._files(bag, seen):
                        watched.delete(bag, files)
                        _log.info("the watched log %s has expired", name)
                    else:  # it is no log, and need not be read again at every pass
                        known[name] = seen.model_copy(update={"noticed": now})
            elif abs(now.timestamp() - stamp[0] / 1e9) < self._settings.settle_s:
                waiting = True
            else:  # also under a restriction, for only reading it can show that it lies outside
                known[name] = self._import(bag, seen.model_copy(update={"stamp": stamp}), now)
                self._write(known)
        self._write(known)
        return waiting

    def packages(self) -> list[tuple[Path, date]]:
        """Those that no restriction or hold touches."""
        kept = restrictions.read(self._directory)
        return [
            (package, day)
            for package, day in self._imported()
            if not (kept.every and kept.cover(_period_of_import(package)))
        ]

    def problems(self) -> list[str]:
        if refusal := self._refusal():
            return [refusal]
        return [f"{name}: {seen.fault}" for name, seen in self._read().items() if seen.fault]

    def erase(self, period: Period) -> bool:
        """True if a hold spared something. A bag that has not been read may be from any time."""
        known, holds, spared = self._read(), restrictions.read(self._directory).holds, False
        for package, _ in self._imported():
            if period.overlaps(covered := _period_of_import(package)):
                if holds.cover(covered):
                    spared = True
                else:
                    shutil.rmtree(package)
                    sync_folder(self._imports)
        for bag in self._bags():
            seen = known.get(_name(bag))
            covered = _period(bag, seen)
            if period.overlaps(covered) and (files := self._files(bag, seen)):
                if holds.cover(covered):
                    spared = True
                else:
                    watched.delete(bag, files)
                    known.pop(_name(bag), None)
        self._drop_partial()
        self._write(known)
        return spared

    def _import(self, bag: Path, seen: _Seen, now: datetime) -> _Seen:
        state, partial = self._directory.state, self._imports / ".partial"
        allowed_s, stated = state.allowed_from_s(Purpose.RECORD), None
        seen = seen.model_copy(update={"period": Period()})
        refusal = {"fault": "it began before the present consent to record"}
        if seen.began.timestamp() < allowed_s:
            return seen.model_copy(update=refusal)
        try:
            chosen = self._map()
            importer.import_log(bag, partial, chosen)
            first_s, last_s = events.span(Package(partial))
            notes = IngestProgress()
            if first_s <= DATED_S:
                how = f"as `since` and `until` in {watched.statement_of(bag)}"
                stated = import_period(state, watched.stated_period(bag), now, how)
                source = watched.digest_of(watched.files_of(bag, chosen, was_read=True))
                notes = IngestProgress(began_s=seen.began.timestamp(), stated=stated, source=source)
        except Exception as error:  # one log must not stop the others
            _log.warning("not imported: %s", error)
            shutil.rmtree(partial, ignore_errors=True)
            return seen.model_copy(update={"fault": f"{error}; touch it to try again"})
        began = _time(min(first_s, seen.began.timestamp())) if first_s > DATED_S else seen.began
        seen = seen.model_copy(update={"began": began, "period": stated or period_of(partial)})
        if stated and lies_in_gap(stated, state, Purpose.RECORD):
            refusal, allowed_s = {"fault": "its period had no consent to record"}, math.inf
        if began.timestamp() < allowed_s:
            shutil.rmtree(partial)
            return seen.model_copy(update=refusal)
        if seen.read_s is not None:  # it has grown
            notes = notes.model_copy(update=dict.fromkeys(("searched_s", "cut_s"), seen.read_s))
        write_notes(partial, notes)
        digest = sha256(f"{_name(bag)} {seen.stamp}".encode())
        final = self._imports / f"{began.date()}-{digest[:12]}"
        shutil.rmtree(final, ignore_errors=True)
        move(partial, final)
        return seen.model_copy(update={"read_s": last_s, "fault": None})

    def _map(self) -> mapping.Map | None:
        file = self._settings.map
        return mapping.read_map(self._directory.path / file) if file else None

    def _files(self, bag: Path, seen: _Seen | None) -> list[Path]:
        """Those of a bag that are Covey's to delete."""
        chosen = None
        with suppress(InputError, OSError):  # a broken map must not stop an erasure
            chosen = self._map()
        has_map = chosen is not None or not self._settings.map or bag.is_file()
        was_read = bool(seen and seen.read_s is not None and not seen.fault)
        return watched.files_of(bag, chosen, was_read=was_read and has_map)

    def _imported(self) -> list[tuple[Path, date]]:
        packages = sorted(self._imports.glob("[0-9]*"))
        return [(package, date.fromisoformat(package.name[:10])) for package in packages]

    def _drop_partial(self) -> None:
        """What an import that was killed left behind."""
        for partial in self._imports.glob(".partial*"):
            shutil.rmtree(partial)

    def _write(self, known: dict[str, _Seen]) -> None:
        if known != self._read():
            write_atomically(self._file, _Register(bags=known).to_json(), private=True)

    def _bags(self) -> Iterator[Path]:
        entries = sorted(self.folder.glob("[!.]*")) if self.folder and not self._refusal() else ()
        return (entry for entry in entries if importer.is_log(entry))

    def _refusal(self) -> str | None:
        """The first release left no mark in the folder that it watched, only its list of bags."""
        if self.folder is None or not (refusal := watched.refusal(self._directory, self.folder)):
            return None
        register = self._register()
        if register.format == 1 and any((self.folder / name).exists() for name in register.bags):
            with suppress(OSError):
                watched.mark(self.folder)
            return None
        return refusal

    def _read(self) -> dict[str, _Seen]:
        return dict(self._register().bags)

    def _register(self) -> _Register:
        return read_json(_Register, self._file) if self._file.exists() else _Register()


def _period(bag: Path, seen: _Seen | None) -> Period:
    """The period that a bag covers. It is unknown until the bag has been read as it now is."""
    if seen is None or seen.stamp != (stamp := _stamp(bag)):
        return Period()
    if seen.period is None and not seen.fault and (seen.read_s or 0) > DATED_S:
        return Period.of_seconds(seen.began.timestamp(), max(seen.read_s or 0, stamp[0] / 1e9))
    return seen.period or Period()


def _period_of_import(package: Path) -> Period:
    return read_notes(package).stated or period_of(package)


def _name(bag: Path) -> str:
    return bag.name.encode(errors="replace").decode()


def _stamp(bag: Path) -> tuple[int, int]:
    paths = bag, *bag.rglob("*"), watched.statement_of(bag)
    facts = [path.stat() for path in paths if path.exists()] or [bag.lstat()]
    return max(fact.st_mtime_ns for fact in facts), sum(fact.st_size for fact in facts)


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

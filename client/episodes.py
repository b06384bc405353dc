"""The episodes that the robot trains on, one Parquet file each."""

import fcntl
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from pathlib import Path

from covey.client import erased, restraints
from covey.client.directory import RobotDirectory, State
from covey.client.restraints import Restraints
from covey.core.consent import Purpose
from covey.core.episode import ACTION, Episode, EpisodeHeader, pack, read_header, unpack
from covey.core.errors import InputError
from covey.core.files import make_folder, remove, write_atomically
from covey.core.gateway import Period
from covey.core.progress import Progress, silent


@dataclass(frozen=True, order=True)
class Log:
    number: int  # in the order of recording
    id: str
    path: Path

    def read(self) -> Episode:
        return Episode(*unpack(EpisodeHeader, self.path.read_bytes(), self.path))

    @property
    def header(self) -> EpisodeHeader:
        """Read without the steps, and cached. InputError if the file is damaged."""
        return _header(self.path, self.path.stat().st_mtime_ns)

    def lasted(self, step_s: float = 0.0) -> Period:
        """A log that cannot be read, or that has no date, may be from any time."""
        try:
            header, steps = _extent(self, self.path.stat().st_mtime_ns)
        except (InputError, FileNotFoundError):
            return Period()
        if not header.is_dated:
            return Period()
        started = header.started
        return Period(since=started, until=started + timedelta(seconds=steps * step_s))

    def serves(self, state: State, purpose: Purpose) -> bool:
        """It lies in no gap of consent to that, or to recording.

        For a log without a date, what counts is the moment when it came onto the robot.
        """
        if not (gaps := [each for each in state.gaps if each.purpose in (purpose, Purpose.RECORD)]):
            return True
        time = self.lasted(state.step_s)
        with suppress(InputError, FileNotFoundError):
            if not (header := self.header).is_dated:
                moment = header.received or header.started
                time = Period(since=moment, until=moment)
        return not any(each.overlaps(time.since, time.until) for each in gaps)

    def is_under(self, kept: Restraints) -> bool:
        return bool(kept.every) and kept.cover(self.lasted(kept.step_s))


@lru_cache(maxsize=2**14)
def _header(path: Path, _written_ns: int) -> EpisodeHeader:
    return read_header(path)


@lru_cache(maxsize=2**14)
def _extent(log: Log, _written_ns: int) -> tuple[EpisodeHeader, int]:
    """Every check-in asks for it."""
    episode = log.read()
    return episode.header, len(episode.channels[ACTION])


class EpisodeStore:
    def __init__(self, directory: RobotDirectory) -> None:
        self._directory = directory

    def record(self, *episodes: Episode, progress: Progress = silent) -> int:
        """Keep episodes, if the owner allows it, and say how many were not kept already."""
        if Purpose.RECORD not in self._directory.state.consent:
            return 0
        make_folder(self._directory.logs)
        with self.locked():
            if Purpose.RECORD not in self._directory.state.consent:  # it ended during the wait
                return 0
            known, last = {log.id for log in self.logs()}, self.last_number
            new: dict[str, Episode] = {}
            for episode in episodes:
                if (name := episode.id) not in known:
                    new.setdefault(name, episode)
            for number, (name, episode) in enumerate(new.items(), start=last + 1):
                path = self._directory.logs / f"{number:08d}-{name}.parquet"
                write_atomically(path, pack(episode.header, episode.channels), private=True)
                progress("Storing episodes", number - last, len(new))
        return len(new)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes from adding or erasing logs. It cannot be nested."""
        try:
            folder = os.open(self._directory.logs, os.O_RDONLY)
        except FileNotFoundError:  # there are none, and a full disk may not allow the folder
            yield
            return
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)

    def logs(self) -> list[Log]:
        """Oldest first."""
        paths = self._directory.logs.glob(f"{'[0-9]' * 8}-*.parquet")
        return sorted(Log(int(path.name[:8]), path.stem[9:], path) for path in paths)

    def usable_logs(self, purpose: Purpose = Purpose.TRAIN) -> list[Log]:
        """Those that the present subjects' consent covers, and that are not restricted."""
        state, kept = self._directory.state, restraints.read(self._directory)
        theirs = (log for log in self.logs() if log.number > state.inherited)
        return [log for log in theirs if log.serves(state, purpose) and not log.is_under(kept)]

    @property
    def last_number(self) -> int:
        logs, state = self.logs(), self._directory.state
        return max(logs[-1].number if logs else 0, state.searched, state.inherited)

    def expire(self, keep_days: int) -> None:
        oldest_s, kept = time.time() - keep_days * 86_400, restraints.read(self._directory)
        old = (log for log in self.logs() if log.path.stat().st_mtime < oldest_s)
        remove(*(log.path for log in old if not log.is_under(kept)))

    def erase(self, period: Period, erasure: str) -> bool:
        """Remove the period's logs, with any that a power cut left half written.

        They are counted under the name of the `erasure`.
        """
        handovers = self._directory.state.handovers  # numbers tell, even if the clock was wrong
        after = max(
            (last for at, last in handovers if period.since and at <= period.since), default=0
        )
        upto = min(
            (last for at, last in handovers if period.until and at >= period.until),
            default=math.inf,
        )
        return self._erase(
            erasure, lambda log: after < log.number <= upto or period.overlaps(log.lasted())
        )

    def erase_visit(self, visit: Period, step_s: float, erasure: str) -> bool:
        return self._erase(erasure, lambda log: visit.overlaps(log.lasted(step_s)))

    def _erase(self, erasure: str, goes: Callable[[Log], bool]) -> bool:
        """True if a hold spared one."""
        with self.locked():
            logs, holds = self.logs(), restraints.read(self._directory).holds
            theirs = set(filter(goes, logs))
            spared = {log for log in theirs if log.is_under(holds)}
            kept = {log.path for log in logs if log not in theirs or log in spared}
            going = [log.path.name for log in theirs - spared]
            with erased.counting(self._directory, erasure, going):
                remove(*set(self._directory.logs.glob("*")) - kept)
        return bool(spared)

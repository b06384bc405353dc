"""The episodes that the robot trains on, one Parquet file each."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from pathlib import Path

from covey.client import restraints
from covey.client.directory import RobotDirectory, State
from covey.client.restraints import Restraints
from covey.core.consent import Purpose
from covey.core.episode import ACTION, Episode, EpisodeHeader, pack, read_header, unpack
from covey.core.errors import InputError
from covey.core.files import remove, write_atomically
from covey.core.gateway import Period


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
        """A log that cannot be read may be from any time."""
        try:
            started, steps = _extent(self, self.path.stat().st_mtime_ns)
        except (InputError, FileNotFoundError):
            return Period()
        return Period(since=started, until=started + timedelta(seconds=steps * step_s))

    def serves(self, state: State, purpose: Purpose) -> bool:
        """It lies in no gap of consent to that, or to recording."""
        if not (gaps := [each for each in state.gaps if each.purpose in (purpose, Purpose.RECORD)]):
            return True
        time = self.lasted(state.step_s)
        return not any(each.overlaps(time.since, time.until) for each in gaps)

    def is_under(self, kept: Restraints) -> bool:
        return bool(kept.every) and kept.cover(self.lasted(kept.step_s))


@lru_cache(maxsize=2**14)
def _header(path: Path, _written_ns: int) -> EpisodeHeader:
    return read_header(path)


@lru_cache(maxsize=2**14)
def _extent(log: Log, _written_ns: int) -> tuple[datetime, int]:
    """Every check-in asks for it."""
    episode = log.read()
    return episode.header.started, len(episode.channels[ACTION])


class EpisodeStore:
    def __init__(self, directory: RobotDirectory) -> None:
        self._directory = directory

    def record(self, *episodes: Episode) -> None:
        """Keep episodes, if the owner allows it. One that is already kept is skipped."""
        if Purpose.RECORD not in self._directory.state.consent:
            return
        known, number = {log.id for log in self.logs()}, self.last_number
        for episode in episodes:
            if (name := episode.id) not in known:
                known.add(name)
                number += 1
                path = self._directory.logs / f"{number:08d}-{name}.parquet"
                write_atomically(path, pack(episode.header, episode.channels), private=True)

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

    def erase(self, period: Period) -> bool:
        """Remove the period's logs, with any that a power cut left half written."""
        handovers = self._directory.state.handovers  # numbers tell, even if the clock was wrong
        after = max(
            (last for at, last in handovers if period.since and at <= period.since), default=0
        )
        upto = min(
            (last for at, last in handovers if period.until and at >= period.until),
            default=math.inf,
        )
        return self._erase(lambda log: after < log.number <= upto or period.overlaps(log.lasted()))

    def erase_visit(self, visit: Period, step_s: float) -> bool:
        return self._erase(lambda log: visit.overlaps(log.lasted(step_s)))

    def _erase(self, goes: Callable[[Log], bool]) -> bool:
        """True if a hold spared one."""
        logs, holds = self.logs(), restraints.read(self._directory).holds
        theirs = set(filter(goes, logs))
        spared = {log for log in theirs if log.is_under(holds)}
        kept = {log.path for log in logs if log not in theirs or log in spared}
        remove(*set(self._directory.logs.glob("*")) - kept)
        return bool(spared)

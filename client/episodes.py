"""The episodes that the robot trains on, one Parquet file each."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

from covey.client.directory import RobotDirectory
from covey.core.consent import Purpose
from covey.core.episode import Episode, EpisodeHeader, pack, unpack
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

    def may_be_in(self, period: Period) -> bool:
        try:
            return period.holds(self.read().header.started)
        except InputError:
            return True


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

    def usable_logs(self) -> list[Log]:
        """Those that the present subjects' consent covers."""
        inherited = self._directory.state.inherited
        return [log for log in self.logs() if log.number > inherited]

    @property
    def last_number(self) -> int:
        logs, state = self.logs(), self._directory.state
        return max(logs[-1].number if logs else 0, state.searched, state.inherited)

    def expire(self, keep_days: int) -> None:
        oldest_s = time.time() - keep_days * 86_400
        remove(*(log.path for log in self.logs() if log.path.stat().st_mtime < oldest_s))

    def erase(self, period: Period) -> None:
        """Remove the period's logs, with any that a power cut left half written."""
        handovers = self._directory.state.handovers  # numbers tell, even if the clock was wrong
        after = max(
            (last for at, last in handovers if period.since and at <= period.since), default=0
        )
        upto = min(
            (last for at, last in handovers if period.until and at >= period.until),
            default=math.inf,
        )
        kept = {
            log.path
            for log in self.logs()
            if not (after < log.number <= upto or log.may_be_in(period))
        }
        remove(*set(self._directory.logs.glob("*")) - kept)

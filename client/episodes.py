"""The episodes that the robot trains on, one Parquet file each."""

from dataclasses import dataclass
from datetime import datetime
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
        state = self._directory.state
        if Purpose.RECORD not in state.consent:
            return
        logs = self.logs()
        known, number = (
            {log.id for log in logs},
            max(logs[-1].number if logs else 0, state.searched, state.inherited),
        )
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

    def last_before(self, time: datetime) -> int:
        """The number of the newest log that is older than `time`, or cannot be read."""
        earlier = Period(until=time)
        return next((log.number for log in reversed(self.logs()) if log.may_be_in(earlier)), 0)

    def erase(self, period: Period) -> None:
        """Remove the period's logs, with any that a power cut left half written."""
        present = period.until is None  # then their number tells, even if the clock was wrong
        theirs = set(self.usable_logs() if present else ())
        kept = {log.path for log in self.logs() if log not in theirs and not log.may_be_in(period)}
        remove(*set(self._directory.logs.glob("*")) - kept)

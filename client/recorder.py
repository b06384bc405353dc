"""The robot's logs, one Parquet file an episode. The control loop imports this."""

from dataclasses import dataclass
from pathlib import Path

from covey.client.directory import RobotDirectory
from covey.core.consent import Purpose
from covey.core.episode import Episode, EpisodeHeader, pack, unpack
from covey.core.files import remove, write_atomically


@dataclass(frozen=True, order=True)
class Log:
    number: int  # in the order of recording
    id: str
    path: Path

    def read(self) -> Episode:
        return Episode(*unpack(EpisodeHeader, self.path.read_bytes(), self.path))


class Recorder:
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
            max(logs[-1].number if logs else 0, state.reviewed),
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

    def erase(self) -> None:
        """Remove every log, with any that a power cut left half written."""
        remove(*self._directory.logs.glob("*"))

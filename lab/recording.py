"""A virtual robot's recorder: it writes whole episodes as the package that a real one would."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from covey.client.directory import RobotDirectory
from covey.client.storage.retention import DAYS
from covey.core.episode import ACTION, Episode
from covey.core.package.records import EPISODE_END, EPISODE_START, Marker
from covey.core.package.writer import PackageWriter
from covey.core.protocol.consent import Purpose
from covey.core.signals import PLACE, Signal

PAUSE_S = 6.0  # between episodes. After a shorter one, the detectors report dead sensors


def record(
    directory: RobotDirectory, episodes: Iterable[Episode], control_hz: float, start: datetime
) -> datetime:
    """Add episodes to the robot's package of that day, if it has consent to record.

    They follow each other from `start`, whatever their headers say. Gives the last pause's end.
    """
    if Purpose.RECORD not in directory.state.consent:
        return start
    day = start.astimezone(UTC).date()
    return write_package(directory.path / DAYS / str(day), episodes, control_hz, start)


def write_package(
    path: Path, episodes: Iterable[Episode], control_hz: float, start: datetime
) -> datetime:
    """As `record`, for a package anywhere. The package is left unfinished."""
    with PackageWriter(path) as package:
        for episode in episodes:
            header, steps = episode.header, len(episode.channels[ACTION])
            time_s = start.timestamp() + np.arange(steps) / control_hz
            for name, values in episode.channels.items():
                package.add(name, Signal(time_s, values))
            if place := header.place:
                fix = np.array([[place.latitude_deg, place.longitude_deg]])
                package.add(PLACE, Signal(time_s[:1], fix))
            labels = header.model_dump(include={"policy_sha256", "demonstration", "task"})
            package.mark(Marker(float(time_s[0]), EPISODE_START, **labels))
            package.mark(Marker(float(time_s[-1]), EPISODE_END, succeeded=header.succeeded))
            start += timedelta(seconds=steps / control_hz + PAUSE_S)
        package.release()
    return start

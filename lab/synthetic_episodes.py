"""Give a real robot directory episodes from the simulator, to try a fleet without hardware."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from covey.client.directory import RobotDirectory
from covey.client.storage.episodes import EpisodeStore
from covey.client.updates.slots import Slots
from covey.core.episode import OPERATOR
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose, require
from covey.core.system.progress import Progress, silent
from covey.lab import field
from covey.simulation.loading import load_robot


def walk(
    path: Path,
    episodes: int,
    robot: str = "quadruped",
    progress: Progress = silent,
    exploration: float = 0.0,
) -> tuple[str, int]:
    """At a site drawn by lot. Gives its kind, and how many episodes needed no operator."""
    directory, kind, rng = RobotDirectory(path), load_robot(robot), np.random.default_rng()
    require(Purpose.RECORD, directory.state.consent)
    policy = Slots(directory.policies).runtime()
    if policy.header.contract != kind.contract:
        raise InputError(f"{path}: its policy is not for the simulated {robot}")
    site = field.draw_sites(kind, len(kind.sites), rng)[rng.integers(len(kind.sites))]
    (day,) = field.walk(
        kind, [site], [policy], episodes, datetime.now(UTC), rng, progress, exploration
    )
    EpisodeStore(directory).record(*day)
    return site.kind, sum(not episode.channels[OPERATOR].any() for episode in day)

"""Give a real robot directory episodes from the simulator, to try a fleet without hardware."""

from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from covey.client.logs.ingest import Ingester
from covey.client.robot import Robot
from covey.core.episode import OPERATOR
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose, require
from covey.core.system.clock import SystemClock
from covey.core.system.progress import Progress, silent
from covey.core.system.temporary import temporary_folder
from covey.lab import field, recording
from covey.simulation.loading import load_robot


def walk(
    path: Path,
    episodes: int,
    robot: str = "quadruped",
    progress: Progress = silent,
    exploration: float = 0.0,
) -> tuple[str, int, int]:
    """At a random site. Gives its kind, and how many episodes succeeded and needed no operator."""
    client, kind, rng = Robot(path, SystemClock()), load_robot(robot), np.random.default_rng()
    require(Purpose.RECORD, client.directory.state.consent)
    policy = client.slots.runtime()
    if policy.header.contract.differences(kind.contract):
        raise InputError(f"{path}: its policy is not for the simulated {robot}")
    site = field.draw_sites(kind, len(kind.sites), rng)[rng.integers(len(kind.sites))]
    now, control_hz = datetime.now(UTC), kind.contract.control_hz
    (day,) = field.walk(kind, [site], [policy], episodes, now, rng, progress, exploration)
    # Simulated time runs ahead of the clock, and no two episodes may share their seconds.
    ends = (log.lasted(1 / control_hz).until for log in client.episodes.logs())
    start = max([now, *filter(None, ends)])
    with temporary_folder() as folder:  # or the service would ingest it as well
        recording.write_package(folder / "walk", day, control_hz, start)
        ingester = Ingester(client.directory, client.outbox, kind.contract)
        ingester.ingest(folder / "walk", start.date(), now, final=True)
    succeeded = sum(bool(episode.header.succeeded) for episode in day)
    return site.kind, succeeded, sum(not episode.channels[OPERATOR].any() for episode in day)

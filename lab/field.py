"""Simulated robots at their sites, with a stand-in teleoperator watching."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

import numpy as np

from covey.core.episode import Episode, EpisodeHeader, Place
from covey.core.progress import Progress, silent
from covey.core.runtime import PolicyRuntime
from covey.core.values import Array
from covey.simulation.episodes import run_episodes
from covey.simulation.robot import TEACHER_FILE, RobotKind
from covey.simulation.scenarios import Conditions
from covey.simulation.teaching import teleoperator

_EPISODES_AT_ONCE = 512


@dataclass(frozen=True)
class Site:
    kind: str
    conditions: Conditions
    place: Place


def draw_sites(robot: RobotKind, count: int, rng: np.random.Generator) -> list[Site]:
    scenarios = [robot.sites[index % len(robot.sites)] for index in range(count)]
    return [
        Site(
            each.name,
            each.draw(rng),
            Place(latitude_deg=rng.uniform(45, 53), longitude_deg=rng.uniform(2, 18)),
        )
        for each in scenarios
    ]


def walk(
    robot: RobotKind,
    sites: Sequence[Site],
    policies: Sequence[PolicyRuntime],
    episodes: int,
    started: datetime,
    rng: np.random.Generator,
    progress: Progress = silent,
) -> Iterator[list[Episode]]:
    """The episodes of the robot at each site, under its own policy."""
    at_once = max(_EPISODES_AT_ONCE // episodes, 1)
    for start in range(0, len(sites), at_once):
        group = slice(start, start + at_once)
        yield from _walk(robot, sites[group], policies[group], episodes, started, rng)
        progress("Walking", min(group.stop, len(sites)), len(sites))


def _walk(
    robot: RobotKind,
    sites: Sequence[Site],
    policies: Sequence[PolicyRuntime],
    episodes: int,
    started: datetime,
    rng: np.random.Generator,
) -> list[list[Episode]]:
    def act(observations: Array) -> Array:
        shares = np.split(observations, len(policies))
        return np.concatenate([run(seen) for run, seen in zip(policies, shares, strict=True)])

    operator = teleoperator(robot, (robot.policies / TEACHER_FILE).read_bytes())
    conditions = [site.conditions for site in sites]
    outcomes = run_episodes(
        robot, act, conditions, rng, repeats=episodes, operator=operator, record=True
    )
    logs: list[list[Episode]] = [[] for _ in sites]
    for slot, channels in enumerate(outcomes.logs):
        index, number = divmod(slot, episodes)
        header = EpisodeHeader(
            started=started + timedelta(seconds=10 * number),
            place=sites[index].place,
            policy_sha256=policies[index].sha256,
            succeeded=bool(outcomes.succeeded[slot]),
        )
        logs[index].append(Episode(header, channels))
    return logs

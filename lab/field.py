"""Simulated robots at their sites, with a stand-in teleoperator watching if they have one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from itertools import islice

import numpy as np

from covey.core.episode import Episode, EpisodeHeader, Place
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress, silent
from covey.core.values import Array
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.robot import RobotKind
from covey.simulation.scenarios import Conditions
from covey.simulation.training import teaching

_EPISODES_AT_ONCE = 512


@dataclass(frozen=True)
class Site:
    kind: str
    conditions: Conditions
    place: Place


def draw_sites(robot: RobotKind, count: int, rng: np.random.Generator) -> list[Site]:
    """The kinds of site in turn. Those of one kind spread over its ranges."""
    kinds = len(robot.sites)
    drawn = [
        scenario.spread(len(range(first, count, kinds)), rng)
        for first, scenario in enumerate(robot.sites)
    ]
    return [
        Site(
            robot.sites[index % kinds].name,
            drawn[index % kinds][index // kinds],
            Place(latitude_deg=rng.uniform(45, 53), longitude_deg=rng.uniform(2, 18)),
        )
        for index in range(count)
    ]


def walk(
    robot: RobotKind,
    sites: Sequence[Site],
    policies: Sequence[PolicyRuntime],
    episodes: int,
    started: datetime,
    rng: np.random.Generator,
    progress: Progress = silent,
    exploration: float = 0.0,
) -> Iterator[list[Episode]]:
    """The episodes of the robot at each site, under its own policy."""
    operator = teaching.operator(robot)
    at_once = max(_EPISODES_AT_ONCE // episodes, 1)
    for start in range(0, len(sites), at_once):
        group, runtimes = sites[start : start + at_once], policies[start : start + at_once]
        outcomes = run_episodes(
            robot,
            partial(_act, runtimes),
            [site.conditions for site in group],
            rng,
            repeats=episodes,
            operator=operator,
            exploration=exploration,
            record=True,
        )
        results = zip(outcomes.logs, outcomes.succeeded.tolist(), strict=True)
        for site, runtime in zip(group, runtimes, strict=True):
            day = []
            for number, (channels, succeeded) in enumerate(islice(results, episodes)):
                header = EpisodeHeader(
                    started=started + timedelta(seconds=10 * number),
                    place=site.place,
                    policy_sha256=runtime.sha256,
                    succeeded=succeeded,
                )
                day.append(Episode(header, channels))
            yield day
        progress("Running episodes", start + len(group), len(sites))


def _act(policies: Sequence[PolicyRuntime], observations: Array) -> Array:
    shares = np.split(observations, len(policies))
    return np.concatenate([run(seen) for run, seen in zip(policies, shares, strict=True)])

"""Simulated robots at their sites, with a stand-in teleoperator watching if they have one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice

import numpy as np

from covey.core.episode import Episode, EpisodeHeader, Place
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress, silent
from covey.core.values import Array
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.episodes.driver import Driver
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
            _BySite(runtimes),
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


@dataclass(frozen=True)
class _BySite:
    """A policy for each site. The sites have equal shares of the slots, in order."""

    policies: Sequence[PolicyRuntime]

    def actor(self, robots: int) -> "_SiteActors":
        return _SiteActors(self.policies, robots // len(self.policies))


class _SiteActors:
    def __init__(self, policies: Sequence[PolicyRuntime], share: int) -> None:
        self._drivers, self._share = [Driver(policy, share) for policy in policies], share

    def reset(self, robots: Array) -> None:
        for site, driver in enumerate(self._drivers):
            driver.reset(self._at(site, robots))

    def drop_chunks(self, robots: Array) -> None:
        for site, driver in enumerate(self._drivers):
            driver.hand_back(self._at(site, robots))

    def act(self, observation: Array) -> Array:
        shares = zip(self._drivers, np.split(observation, len(self._drivers)), strict=True)
        return np.concatenate([driver.act(seen) for driver, seen in shares])

    def _at(self, site: int, robots: Array) -> Array:
        """Those of the robots that are at this site, numbered within it."""
        return np.asarray(robots[robots // self._share == site] % self._share)

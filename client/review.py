"""Pick what may leave: each fall as soon as it is logged, and a finished day's counts.

A day without a fall also gives the clip of its first takeover.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby

from covey.client import events
from covey.client.episodes import Log
from covey.core.clip import Clip, declared_channels
from covey.core.contract import PolicyContract
from covey.core.episode import Episode
from covey.core.errors import InputError
from covey.core.gateway import HealthReport


@dataclass(frozen=True)
class Day:
    last_log: int
    clip: Clip | None
    health: list[HealthReport]


def falls(logs: Sequence[Log], contract: PolicyContract) -> Iterator[tuple[Log, Clip]]:
    for log, episode in _readable(logs, contract):
        if (marked := events.mark(episode, contract)) and marked[0].kind == "fall":
            yield log, events.cut(episode, marked[0], contract)


def finished_days(logs: Sequence[Log], contract: PolicyContract, today: date) -> Iterator[Day]:
    """A day that is still to come was dated by a wrong clock, and holds up no other."""
    for day, group in groupby(_readable(logs, contract), key=lambda pair: pair[1].header.day):
        if day == today:
            return
        counts: dict[str, Counter[str]] = {}
        clip, last_log, any_fell = None, 0, False
        for log, episode in group:
            last_log, marked = log.number, events.mark(episode, contract)
            fell = bool(marked) and marked[0].kind == "fall"
            any_fell = any_fell or fell
            if marked and clip is None:
                clip = events.cut(episode, marked[0], contract)
            if policy := episode.header.policy_sha256:
                succeeded = bool(episode.header.succeeded) and not marked
                counts.setdefault(policy, Counter()).update(
                    episodes=1, successes=int(succeeded), falls=int(fell)
                )
        health = [HealthReport(day=day, policy_sha256=key, **each) for key, each in counts.items()]
        yield Day(last_log, None if any_fell else clip, health)


def _readable(logs: Sequence[Log], contract: PolicyContract) -> Iterator[tuple[Log, Episode]]:
    needed = {*declared_channels(contract), *(each.channel for each in contract.fall_limits)}
    for log in logs:
        try:
            episode = log.read()
            if missing := sorted(needed - episode.channels.keys()):
                raise InputError(f"{log.path}: it lacks the channels {missing}")
        except InputError as error:
            logging.getLogger(__name__).warning("skipped: %s", error)
        else:
            yield log, episode

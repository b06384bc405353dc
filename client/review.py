"""Look back over a finished day: count it, and pick the one clip that may leave."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby

from covey.client import events
from covey.client.recorder import Log
from covey.core.clip import Clip
from covey.core.contract import PolicyContract
from covey.core.episode import Episode
from covey.core.errors import InputError
from covey.core.gateway import HealthReport


@dataclass(frozen=True)
class Day:
    last_log: int
    clip: Clip | None
    health: list[HealthReport]


def finished_days(logs: Sequence[Log], contract: PolicyContract, today: date) -> Iterator[Day]:
    for day, group in groupby(_readable(logs), key=lambda pair: pair[1].header.day):
        if day >= today:
            return
        counts: dict[str, Counter[str]] = {}
        clip, last_log = None, 0
        for log, episode in group:
            last_log, marked = log.number, events.mark(episode, contract)
            fell = bool(marked) and marked[0].kind == "fall"
            if marked and (clip is None or (fell and clip.header.kind != "fall")):
                clip = events.cut(episode, marked[0], contract)
            if policy := episode.header.policy_sha256:
                succeeded = bool(episode.header.succeeded) and not marked
                counts.setdefault(policy, Counter()).update(
                    episodes=1, successes=int(succeeded), falls=int(fell)
                )
        health = [HealthReport(day=day, policy_sha256=key, **each) for key, each in counts.items()]
        yield Day(last_log, clip, health)


def _readable(logs: Sequence[Log]) -> Iterator[tuple[Log, Episode]]:
    for log in logs:
        try:
            yield log, log.read()
        except InputError as error:
            logging.getLogger(__name__).warning("skipped: %s", error)

"""Pick what may leave.

Critical events go as they are logged. A finished day adds its counts, and its gravest other events
up to the day's number of clips.
"""

import logging
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby

from covey.client import cutter, events, health
from covey.client.episodes import Log
from covey.client.settings import Clipping, Settings
from covey.client.slots import Slots
from covey.core.clip import Clip
from covey.core.contract import PolicyContract
from covey.core.episode import OPERATOR, Episode
from covey.core.errors import InputError
from covey.core.events import PRIORITIES, Event
from covey.core.gateway import HealthReport
from covey.core.health import REVERTED, Incident


@dataclass(frozen=True)
class Day:
    last_log: int
    clips: list[Clip]
    health: list[HealthReport]


def is_critical(event: Event) -> bool:
    return event.priority == "critical"


def others(found: Sequence[Event], limits: Clipping) -> list[Event]:
    """Of a whole day's events, those that fill the places that the critical ones leave."""
    least = PRIORITIES.index(limits.least_priority)
    wanted = [each for each in found if not is_critical(each) and each.rank[0] <= least]
    places = max(limits.a_day - sum(map(is_critical, found)), 0)
    return sorted(wanted, key=lambda each: each.rank[0])[:places]


def critical(
    logs: Sequence[Log], contract: PolicyContract, settings: Settings
) -> Iterator[tuple[Log, Clip]]:
    for log, episode in _readable(logs):
        for event in filter(is_critical, _events(episode, contract, settings)):
            yield log, clip_of(episode, event, contract, settings.clips)


def finished_days(
    logs: Sequence[Log],
    contract: PolicyContract,
    settings: Settings,
    today: date,
    slots: Slots | None = None,
) -> Iterator[Day]:
    """A day that is still to come was dated by a wrong clock, and holds up no other."""
    for day, group in groupby(_readable(logs), key=lambda pair: pair[1].header.day):
        if day == today:
            return
        counts: dict[str, Counter[str]] = {}
        found: list[tuple[Event, Log]] = []
        for log, episode in group:
            found += [(each, log) for each in _events(episode, contract, settings)]
            policy = episode.header.policy_sha256
            if policy and (outcome := _outcome(episode, contract)):
                counts.setdefault(policy, Counter()).update(outcome)
        source = {id(event): its_log for event, its_log in found}
        clips = [
            clip_of(source[id(each)].read(), each, contract, settings.clips)
            for each in others([event for event, _ in found], settings.clips)
        ]
        health = [HealthReport(day=day, policy_sha256=key, **each) for key, each in counts.items()]
        yield Day(log.number, clips, health)


def incident(kind: str, day: date, policy_sha256: str | None, slots: Slots) -> list[Incident]:
    """A log that names no policy is laid to the one that is installed."""
    policy = policy_sha256 or (active.policy_sha256 if (active := slots.active) else None)
    return [Incident(day=day, policy_sha256=policy, kind=kind)] if policy else []


def reverts(slots: Slots, told: Collection[int], today: date) -> dict[int, Incident]:
    """By the release that the robot gave up."""
    return {
        each.version: Incident(day=today, policy_sha256=each.policy_sha256, kind=REVERTED)
        for each in slots.reverted
        if each.version not in told
    }


def packaged(
    episode: Episode, start_s: float, end_s: float, found: Sequence[Event], meter: health.Meter
) -> Episode:
    """An episode with what only its package shows, since it keeps few of the package's channels."""
    its_events = [each for each in found if each.start_s <= end_s and each.end_s > start_s]
    changes = {
        "packaged": True,
        "failures": tuple(sorted(health.failure_kinds(its_events))),
        "energy_j": meter.energy_j(start_s, end_s),
    }
    return replace(episode, header=episode.header.model_copy(update=changes))


def clip_of(episode: Episode, event: Event, contract: PolicyContract, limits: Clipping) -> Clip:
    log, source = events.EpisodeLog(episode, contract.control_hz), episode.header
    clip = cutter.cut(
        log,
        event,
        contract,
        limits,
        day=source.day,
        place=source.place,
        policy_sha256=source.policy_sha256,
    )
    start_s, end_s = (
        source.started.timestamp() + each for each in cutter.window(log, event, limits)
    )
    return replace(clip, taken_s=(start_s, end_s))


def _events(episode: Episode, contract: PolicyContract, settings: Settings) -> list[Event]:
    if episode.header.packaged:
        return []
    log = events.EpisodeLog(episode, contract.control_hz)
    return events.search(log, events.for_contract(settings.events, contract))


def _outcome(episode: Episode, contract: PolicyContract) -> dict[str, int] | None:
    """None if the log cannot show a fall or a takeover: a rollout must not take it for success."""
    channels = episode.channels
    if not channels.keys() >= {OPERATOR, *(each.channel for each in contract.fall_limits)}:
        return None
    fell, helped = bool(contract.fallen(channels).any()), bool(channels[OPERATOR].any())
    succeeded = bool(episode.header.succeeded) and not fell and not helped
    return {"episodes": 1, "successes": int(succeeded), "falls": int(fell)}


def _readable(logs: Sequence[Log]) -> Iterator[tuple[Log, Episode]]:
    for log in logs:
        try:
            yield log, log.read()
        except InputError as error:
            logging.getLogger(__name__).warning("skipped: %s", error)

"""Pick what may leave.

Critical events go as they are logged. A finished day adds its counts, and its gravest other events
up to the day's number of clips.
"""

import logging
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import groupby

from covey.client import events
from covey.client.clips import extract
from covey.client.directory import RobotState
from covey.client.logs import health
from covey.client.settings import ClipSettings, RobotSettings
from covey.client.storage.episodes import StoredEpisode
from covey.client.updates.slots import Slots
from covey.core.data.clip import Clip
from covey.core.episode import Episode
from covey.core.errors import InputError
from covey.core.events import PRIORITIES, Event
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import REVERTED, HealthReport, Incident


@dataclass(frozen=True)
class Day:
    last_log: int
    clips: list[Clip]
    health: list[HealthReport]


def is_critical(event: Event) -> bool:
    return event.priority == "critical"


def others(found: Sequence[Event], limits: ClipSettings) -> list[Event]:
    """Of a whole day's events, those that fill the places that the critical ones leave."""
    least = PRIORITIES.index(limits.least_priority)
    wanted = [event for event in found if not is_critical(event) and event.rank[0] <= least]
    places = max(limits.a_day - sum(map(is_critical, found)), 0)
    return sorted(wanted, key=lambda pair: pair.rank[0])[:places]


def critical(
    logs: Sequence[StoredEpisode], contract: PolicyContract, settings: RobotSettings
) -> Iterator[tuple[StoredEpisode, Clip]]:
    for log, episode in _readable(logs):
        for event in filter(is_critical, _events(episode, contract, settings)):
            yield log, clip_of(episode, event, contract, settings.clips)


def finished_days(
    logs: Sequence[StoredEpisode],
    contract: PolicyContract,
    settings: RobotSettings,
    today: date,
    slots: Slots,
    state: RobotState,
) -> Iterator[Day]:
    """A day that is still to come was dated by a wrong clock, and holds up no other."""
    for day, group in groupby(_readable(logs), key=lambda pair: pair[1].header.day):
        if day == today:
            return
        shadow, sums = health.shadow_of(slots), dict[str, health.DaySums]()
        found: list[tuple[Event, StoredEpisode]] = []
        for log, episode in group:
            its_events, header = _events(episode, contract, settings), episode.header
            found += [(event, log) for event in its_events if log.serves(state, Purpose.CLIPS)]
            policy = None if header.demonstration else header.policy_sha256
            if policy and log.serves(state, Purpose.MONITORING):
                meter = health.EnergyMeter(events.EpisodeLog(episode, contract.control_hz))
                sums.setdefault(policy, health.DaySums(contract, shadow)).add(
                    episode,
                    {*header.failures, *health.failure_kinds(its_events)},
                    header.energy_j or meter.energy_j(0, math.inf),
                )
        source = {id(event): its_log for event, its_log in found}
        clips = [
            clip_of(source[id(picked)].read(), picked, contract, settings.clips)
            for picked in others([event for event, _ in found], settings.clips)
        ]
        reports = [day_sums.report(day, policy) for policy, day_sums in sums.items()]
        yield Day(log.number, clips, [report for report in reports if report])


def incident(kind: str, day: date, policy_sha256: str | None, slots: Slots) -> list[Incident]:
    """A log that names no policy is laid to the one that is installed."""
    policy = policy_sha256 or (active.policy_sha256 if (active := slots.active) else None)
    return [Incident(day=day, policy_sha256=policy, kind=kind)] if policy else []


def reverts(slots: Slots, told: Collection[int], today: date) -> dict[int, Incident]:
    """By the release that the robot gave up."""
    return {
        reversion.version: Incident(day=today, policy_sha256=reversion.policy_sha256, kind=REVERTED)
        for reversion in slots.reverted
        if reversion.version not in told
    }


def packaged(
    episode: Episode,
    start_s: float,
    end_s: float,
    found: Sequence[Event],
    meter: health.EnergyMeter,
) -> Episode:
    """An episode with what only its package shows, since it keeps few of the package's channels."""
    its_events = [event for event in found if event.start_s <= end_s and event.end_s > start_s]
    changes = {
        "packaged": True,
        "failures": tuple(sorted(health.failure_kinds(its_events))),
        "energy_j": meter.energy_j(start_s, end_s),
    }
    return replace(episode, header=episode.header.model_copy(update=changes))


def clip_of(episode: Episode, event: Event, contract: PolicyContract, limits: ClipSettings) -> Clip:
    log, source = events.EpisodeLog(episode, contract.control_hz), episode.header
    return extract.cut(
        log,
        event,
        contract,
        limits,
        came=source.day,
        zero_s=source.started.timestamp(),
        place=source.place,
        policy_sha256=None if source.demonstration else source.policy_sha256,
    )


def _events(episode: Episode, contract: PolicyContract, settings: RobotSettings) -> list[Event]:
    if episode.header.packaged:
        return []
    log = events.EpisodeLog(episode, contract.control_hz)
    return events.search(log, events.for_contract(settings.events, contract))


def _readable(logs: Sequence[StoredEpisode]) -> Iterator[tuple[StoredEpisode, Episode]]:
    """An episode without a date belongs to no day, and must not part one day's logs in two."""
    for log in logs:
        try:
            if log.header.is_dated:
                yield log, log.read()
        except InputError as error:
            logging.getLogger(__name__).warning("skipped: %s", error)

"""Turn a package into episodes to train on, and clips to send. It can stop at any moment.

Critical events go as they are logged. A finished day adds its gravest other events, up to the day's
number of clips. Consent covers only what happened after the robot heard of it. A clip that cannot
be redacted is held back, and tried again while its package lasts.
"""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Literal

from pydantic import Field

from covey.client import events
from covey.client.clips import extract
from covey.client.clips.media import Redactor
from covey.client.directory import RobotDirectory
from covey.client.logs import health
from covey.client.settings import ClipSettings
from covey.client.storage.episodes import EpisodeStore, lies_in_gap
from covey.client.storage.ingest_progress import HeldEvent, IngestProgress, read_notes, write_notes
from covey.client.updates.slots import Slots
from covey.client.uplink.outbox import Outbox
from covey.core import signals
from covey.core.data import episode_builder
from covey.core.data.clip import MAX_BYTES, Clip
from covey.core.data.recorded_pictures import MAX_AGE_S
from covey.core.episode import ACTION, Episode, Origin, Place
from covey.core.errors import InputError, RefusedError
from covey.core.events import PRIORITIES, Event
from covey.core.package.reader import Package
from covey.core.package.records import EPISODE_START, Marker
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import DATED_S, Period
from covey.core.protocol.health import Incident
from covey.core.system.files import read_json, write_atomically
from covey.core.values import Value

_UNFLUSHED_S = 3.0
_SLACK_S = 1e-3
_TALLIED_DAYS = 400
_BATCH_STEPS = 25_000  # that are stored at once, as each storing looks at every kept episode
_MOST_EVENTS = 1000  # kept of one day, to choose from
_UNDATED = (
    "it gives no episodes, for it has no dates to check against consent; "
    "use `covey robot import` for a LeRobot dataset, or logs.watch for any other log"
)
_NO_PICTURES = "an episode lacks pictures"
_log = logging.getLogger(__name__)


class _Tally(Value):
    """Clips of each day, over all its packages: critical ones, and others."""

    format: Literal[1] = 1
    days: dict[date, tuple[int, int]] = Field(default_factory=dict)


class Ingester:
    """The only way from a robot's logs to clips and incidents, for real and virtual robots."""

    def __init__(self, directory: RobotDirectory, outbox: Outbox, contract: PolicyContract) -> None:
        self._directory, self._outbox, self._contract = directory, outbox, contract
        self._limits, self._redactor = directory.settings.clips, Redactor(directory)
        self._tried: set[tuple[Path, float]] = set()

    def ingest(self, path: Path, day: date, now: datetime, *, final: bool) -> IngestProgress:
        """Take the new events, clips and episodes of a package. `final` says it is complete."""
        notes = read_notes(path)
        if notes.done and not notes.held:
            return notes
        package = Package(path)
        if not notes.done:
            now_s = math.inf if final else now.timestamp()
            notes = write_notes(path, self._search(package, notes, day, now_s))
        notes = self._cut(path, package, notes, day)
        if not notes.done:
            notes = self._keep_episodes(package, notes).model_copy(update={"done": final})
            write_notes(path, notes)
        return notes

    def _search(
        self, package: Package, notes: IngestProgress, day: date, now_s: float
    ) -> IngestProgress:
        """An event waits until its clip's last moment is on disk."""
        clips_s = self._from_s(Purpose.CLIPS, notes)
        watched_s = self._from_s(Purpose.MONITORING, notes)
        last, begin = events.span(package)[1], max(notes.searched_s, min(clips_s, watched_s))
        end = min(max(last, now_s - _UNFLUSHED_S) - self._limits.after_s, last + 1e-3)
        final = now_s == math.inf
        if notes.chosen or not (final or end > notes.searched_s):
            return notes
        detected: list[Event] = []
        if begin < math.inf:
            limits = events.for_contract(self._directory.settings.events, self._contract)
            detected = [
                event
                for event in events.search(package, limits, begin)
                if begin <= event.onset_s and (final or event.onset_s < end)
            ]
        critical, slots = list(filter(_is_critical, detected)), Slots(self._directory.policies)
        for event in critical:
            start = _episode_start(package, event)
            # A log that names no policy is laid to the one that is installed.
            policy = start.policy_sha256 or (slots.active and slots.active.policy_sha256)
            if policy and event.onset_s >= watched_s and not start.demonstration:
                event_day = extract.day_of(event.onset_s, day)
                self._outbox.add(Incident(day=event_day, policy_sha256=policy, kind=event.kind))
        earlier = [event for event in notes.events if event.onset_s >= clips_s]
        places = max(self._limits.a_day - sum(map(_is_critical, earlier)), 0)
        due = [event for event in critical if event.onset_s >= clips_s][:places]
        every = sorted([*notes.events, *detected], key=lambda event: event.rank)[:_MOST_EVENTS]
        if final:
            due += _others([event for event in every if event.onset_s >= clips_s], self._limits)
        held = (*notes.held, *(HeldEvent(event=event) for event in due))
        changes = {"searched_s": end, "events": tuple(every), "held": held, "chosen": final}
        return notes.model_copy(update=changes)

    def _cut(
        self, path: Path, package: Package, notes: IngestProgress, arrived: date
    ) -> IngestProgress:
        for held in notes.held:
            day = extract.day_of(held.event.onset_s, arrived)
            if (attempt := (path, held.event.onset_s)) in self._tried:
                continue
            self._tried.add(attempt)
            rest = tuple(other for other in notes.held if other != held)
            try:
                start_s = extract.window(package, held.event, self._limits)[0]
                tally, critical = self._tally(), _is_critical(held.event)
                sent = tally.days.get(day, (0, 0))
                room = (sent[0] if critical else sum(sent)) < self._limits.a_day
                if room and start_s + _SLACK_S >= self._from_s(Purpose.CLIPS, notes):
                    spoken = start_s + _SLACK_S >= self._from_s(Purpose.TRANSCRIPTS, notes)
                    clip = self._clip(package, held.event, day, spoken)
                    if (stated := notes.stated) and stated.since and stated.until:
                        taken_s = stated.since.timestamp(), stated.until.timestamp()
                        clip = clip if clip.header.dated else replace(clip, taken_s=taken_s)
                    self._outbox.add(clip, day.toordinal())
                    days = tally.days | {day: (sent[0] + critical, sent[1] + (not critical))}
                    kept = _Tally(days=dict(sorted(days.items())[-_TALLIED_DAYS:]))
                    write_atomically(self._directory.tally, kept.to_json(), private=True)
            except Exception as error:  # a model, a codec or a damaged file
                known = isinstance(error, InputError | RefusedError | OSError)
                reason = str(error) if known else repr(error)
                _log.warning("a clip is held back: %s", reason, exc_info=not known)
                rest += (HeldEvent(event=held.event, reason=reason),)
            notes = write_notes(path, notes.model_copy(update={"held": rest}))
        return notes

    def _clip(self, package: Package, event: Event, day: date, spoken: bool) -> Clip:
        start_s, end_s = extract.window(package, event, self._limits)
        start = _episode_start(package, event)
        clip = extract.cut(
            package,
            event,
            self._contract,
            self._limits,
            arrived=day,
            place=_place(package, event.onset_s),
            policy_sha256=None if start.demonstration else start.policy_sha256,
            control=None if ACTION in package.channels else self._derived(package, event),
        )
        redacted = self._redactor.attach_media(clip, package, start_s, end_s, spoken=spoken)
        if redacted.videos and len(redacted.to_bytes()) > MAX_BYTES:
            _log.warning("a clip goes without its video, which is past the limit of size")
            redacted = self._redactor.attach_media(
                clip, package, start_s, end_s, spoken=spoken, film=False
            )
        return replace(Clip.checked(redacted.to_bytes(), self._contract), taken_s=clip.taken_s)

    def _derived(self, package: Package, event: Event) -> events.EventSource | None:
        """The episode around an event, for a log that recorded no actions itself."""
        with suppress(InputError):
            for start_s, end_s, episode in episode_builder.episodes(
                package, self._contract, pictures=False
            ):
                if start_s <= event.onset_s <= end_s:
                    return events.EpisodeLog(episode, self._contract.control_hz, start_s)
        return None

    def _keep_episodes(self, package: Package, notes: IngestProgress) -> IngestProgress:
        store, earliest_s = EpisodeStore(self._directory), self._from_s(Purpose.RECORD, notes)
        meter, last_s = health.EnergyMeter(package), events.span(package)[1]
        if package.channels and last_s < DATED_S and notes.began_s is None:
            return notes.model_copy(update={"fault": _UNDATED})
        batch, step_s = list[Episode](), 1 / self._contract.control_hz
        fault = notes.fault if (notes.fault or "").startswith(_NO_PICTURES) else None
        try:
            for start_s, end_s, episode in episode_builder.episodes(
                package, self._contract, notes.cut_s
            ):
                if not notes.chosen and min(end_s, last_s) > notes.searched_s:
                    break  # its events are still to be detected
                if start_s >= earliest_s:
                    episode = _with_findings(episode, start_s, end_s, notes.events, meter)
                    batch.append(_placed(episode, start_s, end_s, notes))
                    fault = _lack_of_pictures(episode, self._contract) or fault
                steps = sum(len(waiting.channels[ACTION]) for waiting in batch)
                if steps >= _BATCH_STEPS or self._contract.cameras:  # pictures are large
                    store.take_in(batch, step_s)
                    batch = []
                notes = notes.model_copy(update={"cut_s": end_s})
        except InputError as error:
            fault = f"it gives no episodes: {error}"
        store.take_in(batch, step_s)
        return notes.model_copy(update={"fault": fault})

    def _from_s(self, purpose: Purpose, notes: IngestProgress) -> float:
        """On the package's clock. Consent covers all of a log without dates, or none of it."""
        state = self._directory.state
        from_s = state.allowed_from_s(purpose)
        if notes.began_s is None:
            return from_s
        period = notes.stated or Period(until=datetime.fromtimestamp(notes.began_s, UTC))
        covered = from_s <= notes.began_s and not lies_in_gap(period, state, purpose)
        return -math.inf if covered else math.inf

    def _tally(self) -> _Tally:
        path = self._directory.tally
        return read_json(_Tally, path) if path.exists() else _Tally()


def _is_critical(event: Event) -> bool:
    return event.priority == "critical"


def _others(detected: Sequence[Event], limits: ClipSettings) -> list[Event]:
    """Of a whole day's events, those that fill the places that the critical ones leave."""
    least = PRIORITIES.index(limits.least_priority)
    wanted = [event for event in detected if not _is_critical(event) and event.rank[0] <= least]
    places = max(limits.a_day - sum(map(_is_critical, detected)), 0)
    return sorted(wanted, key=lambda event: event.rank[0])[:places]


def _lack_of_pictures(episode: Episode, contract: PolicyContract) -> str | None:
    for number, camera in enumerate(contract.cameras):
        if camera.name not in episode.channels:
            return (
                f"{_NO_PICTURES} from {camera.name}, so a policy that needs them cannot "
                f"train on it; record them as camera {number}, at least every {MAX_AGE_S:g} s"
            )
    return None


def _with_findings(
    episode: Episode,
    start_s: float,
    end_s: float,
    detected: Sequence[Event],
    meter: health.EnergyMeter,
) -> Episode:
    """An episode with what only its package shows, since it keeps few of the package's channels."""
    overlapping = (event for event in detected if event.start_s <= end_s and event.end_s > start_s)
    kinds = {kind for event in overlapping for kind in (event.kind, *event.also)} - {"recovery"}
    changes = {
        "packaged": True,
        "failures": tuple(sorted(kinds)),
        "energy_j": meter.energy_j(start_s, end_s),
    }
    return replace(episode, header=episode.header.model_copy(update=changes))


def _placed(episode: Episode, start_s: float, end_s: float, notes: IngestProgress) -> Episode:
    """With all that is known of when an episode without a date was recorded, and of its source."""
    if (header := episode.header).is_dated or notes.began_s is None:
        return episode
    in_source = notes.source and Origin(source=notes.source, start_s=start_s, end_s=end_s)
    known = {
        "period": notes.stated,
        "received": datetime.fromtimestamp(notes.began_s, UTC),
        "origin": header.origin or in_source or None,
    }
    return replace(episode, header=header.model_copy(update=known))


def _episode_start(package: Package, event: Event) -> Marker:
    """The last before the event, or one that says nothing."""
    starts = [marker for marker in package.markers() if marker.kind == EPISODE_START]
    begun = [start for start in starts if start.time_s <= event.onset_s]
    return begun[-1] if begun else Marker(event.onset_s, EPISODE_START)


def _place(package: Package, time_s: float) -> Place | None:
    if signals.PLACE in package.channels:
        positions = signals.read(package, signals.PLACE, time_s - 600, time_s + 1).values
        for latitude, longitude, *_ in positions[::-1].tolist():
            if abs(latitude) <= 90 and abs(longitude) <= 180:
                return Place(latitude_deg=latitude, longitude_deg=longitude)
    return None

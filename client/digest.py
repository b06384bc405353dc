"""Turn a package into episodes to train on, and clips to send. It can stop at any moment.

Each moment is looked at once, so later consent does not reach back to it. A clip that cannot be
redacted is held back, and tried again while its package lasts.
"""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

from covey.client import cutter, events, review
from covey.client.directory import RobotDirectory
from covey.client.episodes import EpisodeStore
from covey.client.inbox import DATED_S
from covey.client.media import Redactor
from covey.client.notes import Held, Notes, read_notes, write_notes
from covey.client.outbox import Outbox
from covey.core import observing, signals
from covey.core.clip import Clip
from covey.core.consent import Purpose
from covey.core.contract import PolicyContract
from covey.core.episode import ACTION, Place
from covey.core.errors import InputError, RefusedError
from covey.core.events import Event
from covey.core.package.reader import Package

_UNFLUSHED_S = 3.0
_MOST_EVENTS = 1000  # kept of one day, to choose from
_log = logging.getLogger(__name__)


class Digester:
    def __init__(self, directory: RobotDirectory, outbox: Outbox, contract: PolicyContract) -> None:
        self._directory, self._outbox, self._contract = directory, outbox, contract
        self._limits, self._redactor = directory.settings.clips, Redactor(directory)
        self._tried: set[tuple[Path, float]] = set()

    def digest(self, path: Path, day: date, now: datetime, *, final: bool) -> Notes:
        """`final` says that no more will be added to the package."""
        notes = read_notes(path)
        if notes.done and not notes.held:
            return notes
        package = Package(path)
        if not notes.done:
            notes = write_notes(
                path, self._search(package, notes, math.inf if final else now.timestamp())
            )
        notes = self._cut(path, package, notes, day)
        if not notes.done:
            notes = write_notes(
                path, self._keep_episodes(package, notes).model_copy(update={"done": final})
            )
        return notes

    def _search(self, package: Package, notes: Notes, now_s: float) -> Notes:
        """An event waits until its clip's last moment is on disk."""
        last, begin = events.span(package)[1], max(notes.searched_s, self._earliest_s(package))
        end = min(max(last, now_s - _UNFLUSHED_S) - self._limits.after_s, last + 1e-3)
        final = now_s == math.inf
        if notes.chosen or not (final or end > begin):
            return notes
        found: list[Event] = []
        if Purpose.CLIPS in self._directory.state.consent:
            limits = events.for_contract(self._directory.settings.events, self._contract)
            found = events.search(package, limits, begin)
            found = [
                each for each in found if begin <= each.onset_s and (final or each.onset_s < end)
            ]
        places = max(self._limits.a_day - sum(map(review.is_critical, notes.events)), 0)
        due = list(filter(review.is_critical, found))[:places]
        every = sorted([*notes.events, *found], key=lambda each: each.rank)[:_MOST_EVENTS]
        due += review.others(every, self._limits) if final else []
        held = (*notes.held, *(Held(event=each) for each in due))
        changes = {"searched_s": end, "events": tuple(every), "held": held, "chosen": final}
        return notes.model_copy(update=changes)

    def _cut(self, path: Path, package: Package, notes: Notes, day: date) -> Notes:
        for each in notes.held:
            if (attempt := (path, each.event.onset_s)) in self._tried:
                continue
            self._tried.add(attempt)
            rest = tuple(other for other in notes.held if other != each)
            try:
                allowed = Purpose.CLIPS in self._directory.state.consent
                if allowed and each.event.onset_s >= self._earliest_s(package):
                    self._outbox.add(self._clip(package, each.event, day), day.toordinal())
            except Exception as error:  # a model, a codec or a damaged file
                known = isinstance(error, InputError | RefusedError | OSError)
                reason = str(error) if known else repr(error)
                _log.warning("a clip is held back: %s", reason, exc_info=not known)
                rest += (Held(event=each.event, reason=reason),)
            notes = write_notes(path, notes.model_copy(update={"held": rest}))
        return notes

    def _clip(self, package: Package, event: Event, day: date) -> Clip:
        start_s, end_s = cutter.window(package, event, self._limits)
        if start_s < self._earliest_s(package):
            raise RefusedError("it reaches back to before the robot changed hands")
        begun = [
            each
            for each in package.markers()
            if each.kind == "episode_start" and each.time_s <= event.onset_s
        ]
        clip = cutter.cut(
            package,
            event,
            self._contract,
            self._limits,
            day=day,
            place=_place(package, event.onset_s),
            policy_sha256=begun[-1].policy_sha256 if begun else None,
            control=None if ACTION in package.channels else self._derived(package, event),
        )
        clip = self._redactor.dress(clip, package, start_s, end_s)
        return Clip.checked(clip.to_bytes(), self._contract)

    def _derived(self, package: Package, event: Event) -> events.Log | None:
        """The episode around an event, for a log that recorded no actions itself."""
        with suppress(InputError):
            for start_s, end_s, episode in observing.episodes(package, self._contract):
                if start_s <= event.onset_s <= end_s:
                    return events.EpisodeLog(episode, self._contract.control_hz, start_s)
        return None

    def _keep_episodes(self, package: Package, notes: Notes) -> Notes:
        store, earliest_s = EpisodeStore(self._directory), self._earliest_s(package)
        try:
            for start_s, end_s, episode in observing.episodes(package, self._contract, notes.cut_s):
                if start_s >= earliest_s:
                    store.record(
                        replace(
                            episode, header=episode.header.model_copy(update={"packaged": True})
                        )
                    )
                notes = notes.model_copy(update={"cut_s": end_s})
        except InputError as error:
            return notes.model_copy(update={"fault": f"it gives no episodes: {error}"})
        return notes.model_copy(update={"fault": None})

    def _earliest_s(self, package: Package) -> float:
        since = self._directory.state.consent_since
        return since.timestamp() if since and events.span(package)[1] > DATED_S else -math.inf


def _place(package: Package, time_s: float) -> Place | None:
    if signals.PLACE in package.channels:
        for latitude, longitude, *_ in (
            signals.read(package, signals.PLACE, time_s - 600, time_s + 1).values[::-1].tolist()
        ):
            if abs(latitude) <= 90 and abs(longitude) <= 180:
                return Place(latitude_deg=latitude, longitude_deg=longitude)
    return None

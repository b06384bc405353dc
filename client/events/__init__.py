"""Search a log for events, a stretch at a time, and merge those that overlap.

Start at `find`. `detectors` has the built-in kinds of event.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Protocol

import numpy as np

from covey.client.events import detectors
from covey.client.settings import Thresholds
from covey.core import signals
from covey.core.episode import OPERATOR, Episode
from covey.core.events import Detector, Event, Stretch
from covey.core.package.records import EPISODE_END, EPISODE_START, Marker
from covey.core.policy.contract import PolicyContract
from covey.core.signals import Extent, Signal, Signals
from covey.core.system import plugins
from covey.core.system.files import check
from covey.core.system.progress import Progress, silent

STRETCH_S, LEAD_S = 60.0, 10.0
_LASTING_S = 8.0
_MARKERS_BACK_S = 3600.0
_WIDEST = 256  # a wider channel holds pictures or features, and no detector is given it


class EventSource(Signals, Protocol):
    def markers(self) -> Iterable[Marker]: ...


class EpisodeLog:
    """An episode, as a log whose channels share one clock."""

    def __init__(self, episode: Episode, control_hz: float, start_s: float = 0.0) -> None:
        steps = len(next(iter(episode.channels.values())))
        self._episode, self._time_s = episode, start_s + np.arange(steps) / control_hz
        self.channels = {
            name: Extent(steps, values.shape[1], start_s, float(self._time_s[-1]))
            for name, values in (episode.channels.items() if steps else ())
        }

    def blocks(
        self, channel: str, start_s: float = -math.inf, end_s: float = math.inf
    ) -> Iterator[Signal]:
        if (rows := slice(*np.searchsorted(self._time_s, [start_s, end_s]))).start < rows.stop:
            yield Signal(self._time_s[rows], self._episode.channels[channel][rows])

    def markers(self) -> list[Marker]:
        if not len(self._time_s):
            return []
        header = self._episode.header
        end = Marker(float(self._time_s[-1]), EPISODE_END, succeeded=header.succeeded)
        if header.demonstration:
            return [Marker(float(self._time_s[0]), EPISODE_START, demonstration=True), end]
        return [end]


def span(log: EventSource) -> tuple[float, float]:
    extents = log.channels.values()
    first = min((extent.start_s for extent in extents), default=0.0)
    return first, max((extent.end_s for extent in extents), default=0.0)


def for_contract(limits: Thresholds, contract: PolicyContract) -> Thresholds:
    floors = {limit.channel: limit.floor for limit in contract.fall_limits}
    return limits.model_copy(update={"floors": floors | limits.floors})


def search(
    log: EventSource, limits: Thresholds, start_s: float = -math.inf, progress: Progress = silent
) -> list[Event]:
    """Find the events that end at `start_s` or later, in order.

    From the start of a demonstration to the next episode's, a person who drives is no
    intervention, and a task that fails is no event.
    """
    added: list[Detector] = [plugins.configure("detectors", choice) for choice in limits.detectors]
    names = [name for name, extent in log.channels.items() if extent.width <= _WIDEST]
    markers = _without_demonstrations_outcomes(log.markers())
    starts = [marker for marker in markers if marker.kind == EPISODE_START]
    first, last = span(log)
    times = [marker.time_s for marker in markers]
    begin = max(min([first, *times[:1]]), start_s)
    last = max([last, *times[-1:]])
    events: list[Event] = []
    while begin <= last:
        end = begin + STRETCH_S
        read = {name: signals.read(log, name, begin - LEAD_S, end) for name in names}
        if OPERATOR in read:
            read[OPERATOR] = _takeovers(read[OPERATOR], starts)
        oldest, newest = (bisect_left(times, time_s) for time_s in (begin - _MARKERS_BACK_S, end))
        present = {name: signal for name, signal in read.items() if len(signal.time_s)}
        stretch = Stretch(present, markers[oldest:newest])
        new = [
            *detectors.detect(stretch, limits),
            *(event for detector in added for event in detector.detect(stretch)),
        ]
        events += _by_kind([event for event in new if event.end_s >= begin], limits.merge_s)
        progress("Searching", round(min(end, last) - first), round(last - first))
        if not stretch.signals:  # the robot was off, or its clock jumped by years
            blocks = (next(iter(log.blocks(name, end)), None) for name in names)
            later = [block.time_s[0] for block in blocks if block] + times[newest : newest + 1]
            end = min(later, default=math.inf)
        begin = end
    return merge(events, limits.merge_s)


def _without_demonstrations_outcomes(markers: Iterable[Marker]) -> list[Marker]:
    kept, demonstrating = [], False
    for marker in sorted(markers, key=lambda marker: marker.time_s):
        if marker.kind == EPISODE_START:
            demonstrating = marker.demonstration
        kept.append(replace(marker, succeeded=None) if demonstrating else marker)
    return kept


def _takeovers(operator: Signal, starts: Sequence[Marker]) -> Signal:
    """The operator's channel, with zeros where the latest episode to start is a demonstration."""
    declared = np.array([False, *(start.demonstration for start in starts)])
    latest = np.searchsorted([start.time_s for start in starts], operator.time_s, side="right")
    return Signal(operator.time_s, np.where(declared[latest, None], 0, operator.values))


def merge(events: Sequence[Event], within_s: float) -> list[Event]:
    """A long state, such as a dead sensor, stays apart, or it would make one of many falls."""

    def is_apart(event: Event) -> bool:
        lasting = event.priority != "critical" and event.end_s - event.start_s > _LASTING_S
        return lasting or event.kind == "recovery"

    runs = _by_kind(events, within_s)
    joined = _joined([run for run in runs if not is_apart(run)], within_s)
    return sorted([*joined, *filter(is_apart, runs)], key=lambda event: event.start_s)


def _by_kind(events: Sequence[Event], within_s: float) -> list[Event]:
    kinds = groupby(sorted(events, key=lambda event: event.kind), key=lambda event: event.kind)
    return [run for _, same in kinds for run in _joined(list(same), within_s)]


def _joined(events: Sequence[Event], within_s: float) -> list[Event]:
    merged: list[Event] = []
    for event in sorted(events, key=lambda event: (event.start_s, event.rank)):
        if not merged or event.start_s > merged[-1].end_s + within_s:
            merged.append(event)
            continue
        last = merged[-1]
        gravest = min(last, event, key=lambda event: event.rank)
        kinds = {last.kind, event.kind, *last.also, *event.also} - {gravest.kind}
        whole = {"start_s": last.start_s, "end_s": max(last.end_s, event.end_s)}
        merged[-1] = gravest.model_copy(update=whole | {"also": tuple(sorted(kinds))})
    return merged


def find(
    path: Path, map_file: Path | None = None, progress: Progress = silent
) -> tuple[list[Event], list[str]]:
    """Find falls, collisions, takeovers and other events in any log that `covey import` reads.

    `map_file` names its columns and sets thresholds. Returns the events, timed from the log's
    start, and the warnings of reading it. Raises `InputError` if the log or the map cannot be read.

        events, warnings = find(Path("walk.mcap"))
    """
    from covey.core.importing import importer, mapping

    chosen = mapping.read_map(map_file) if map_file else None
    limits = check(Thresholds, chosen.events if chosen else {}, f"{map_file} [events]")
    with importer.opened(path, chosen, progress, pictures=False) as (package, warnings):
        zero, events = span(package)[0], search(package, limits, progress=progress)
        if not detectors.reads_any(package.channels, limits):
            warnings = [*warnings, "no channel is one that a detector reads; name them with --map"]
    times = "start_s", "end_s", "onset_s"
    return [
        event.model_copy(update={name: round(getattr(event, name) - zero, 4) for name in times})
        for event in events
    ], list(warnings)

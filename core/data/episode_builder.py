"""Cut a log into episodes, and make of each what the policy saw and did.

The rule is public, and looks at times alone:
- An episode runs from a start marker to the next end or start marker.
- Other time is cut at every multiple of `episode_steps / control_hz` seconds on the log's clock.
- Steps lie at multiples of the control period, unless the log recorded its observations.
- A lone step just before a start marker belongs to no episode.

In a marked episode, a term's `history` reaches back no further than the start, as in the simulator:
earlier frames repeat the first step's, and earlier actions are zero.

An episode is a demonstration only if its start marker says so. Each of its steps is an operator's.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import numpy as np

from covey.core.data.columns import Columns, camera_named, match
from covey.core.data.recorded_pictures import pictures_at
from covey.core.episode import (
    ACTION,
    AFTER_GAP,
    OBSERVATION,
    OPERATOR,
    PROPOSED,
    Episode,
    EpisodeHeader,
    Origin,
    Place,
    content_id,
    task_label,
)
from covey.core.errors import InputError
from covey.core.package.reader import Package
from covey.core.package.records import COLUMNS, EPISODE_END, EPISODE_START, Marker
from covey.core.policy.contract import PolicyContract, Source, Term
from covey.core.protocol.gateway import Period
from covey.core.signals import JOINT_POSITION, JOINT_TARGET, ORIENTATION, PLACE, Signal
from covey.core.system.files import parse
from covey.core.values import Array

WINDOW_STEPS = 250  # where the contract gives no episode_steps
MAX_STEPS = 100_000  # a longer marked episode is cut into pieces of this many
_SETTLE_S = 1.0  # an open package's channels may lag each other by this much
_JITTER_S = 1e-6  # float64 holds a date to a quarter of this
_ANSWER_S = 0.25  # the longest from an observation to its action
_PLACE_AGE_S = 60.0


@dataclass(frozen=True)
class _Span:
    start_s: float
    end_s: float
    marked: bool = False
    continued: bool = False  # it is a later piece of a long one
    ended: bool = False  # by a marker
    policy_sha256: str | None = None
    succeeded: bool | None = None
    demonstration: bool = False
    task: str | None = None


def episodes(
    package: Package, contract: PolicyContract, start_s: float = -math.inf, *, pictures: bool = True
) -> Iterator[tuple[float, float, Episode]]:
    """Each finished episode that starts at or after `start_s`, with its start and end.

    Steps that lack a value are left out, and `AFTER_GAP` marks where.
    Where the log has no `operator` and `proposed`, the
    policy is taken to have acted. A log that does not fit the contract is an InputError.

    With `pictures`, an episode has a channel for each of the contract's cameras that recorded all
    through it. They are numbered as the contract lists them, except in a dataset, which names them.
    """
    builder = _EpisodeBuilder(package, contract, start_s, pictures)
    newest_s = max(channel.end_s for channel in package.channels.values())
    for outer in _spans(package.markers()):
        at_s = max(outer.start_s, start_s)
        while (at_s := max(at_s, builder.next_s(at_s))) < outer.end_s:
            span = _piece(outer, at_s, contract)
            if package.is_open and not span.ended and span.end_s + _SETTLE_S > newest_s:
                return
            if span.start_s >= start_s and (episode := builder.episode(span)):
                yield span.start_s, min(span.end_s, _end_of(span, newest_s)), episode
            at_s = span.end_s


def dataset_columns(package: Package) -> Columns | None:
    """What the dataset that a package was made from said of its robot and columns."""
    for marker in package.markers():
        if marker.kind == COLUMNS:
            return parse(Columns, marker.text, package.path)
    return None


def holding(contract: PolicyContract, observation: Array) -> Array | None:
    """The action that would keep each joint where it is, if the observation shows that."""
    for term in contract.observation:
        source = term.source
        values = observation[:, contract.columns(term.name)][:, -term.size :]  # the newest frame
        if source and source.channel == JOINT_POSITION and term.size == len(contract.actuators):
            if source.columns and not source.transform:
                values = values[:, np.argsort(source.columns)]
            if source.transform == "joint_offset":
                values = values + contract.targets(np.zeros(term.size))
            return values if source.transform == "action" else contract.actions(values)
    # A dataset's state is in the action's units, and in its order unless a source says otherwise.
    first, *others = contract.observation
    if (first.name, first.source, others) == ("state", None, []):
        return observation[:, -first.size :] if first.size == len(contract.actuators) else None
    return None


def _end_of(span: _Span, newest_s: float) -> float:
    """An episode that a power cut ended stops with its log."""
    return math.nextafter(newest_s, math.inf) if span.marked and not span.ended else span.end_s


def _spans(markers: Sequence[Marker]) -> Iterator[_Span]:
    """All of time, in order."""
    edges = [marker for marker in markers if marker.kind in (EPISODE_START, EPISODE_END)]
    starts = {edge.time_s for edge in edges if edge.kind == EPISODE_START}
    span = _Span(-math.inf, math.inf)
    for marker in sorted(edges, key=lambda marker: (marker.time_s, marker.kind == EPISODE_START)):
        if marker.kind == EPISODE_START:
            yield replace(span, end_s=marker.time_s, ended=True)
            span = _Span(
                marker.time_s,
                math.inf,
                marked=True,
                policy_sha256=marker.policy_sha256,
                demonstration=marker.demonstration,
                task=task_label(marker.task or ""),
            )
        elif span.marked:
            # A last step may share its time with the end marker.
            end_s = marker.time_s
            if end_s not in starts:
                end_s += math.ulp(end_s)
            policy = span.policy_sha256 or marker.policy_sha256
            yield replace(
                span, end_s=end_s, ended=True, policy_sha256=policy, succeeded=marker.succeeded
            )
            span = _Span(end_s, math.inf)
    yield span


def _piece(outer: _Span, at_s: float, contract: PolicyContract) -> _Span:
    """The episode that holds this moment."""
    steps = MAX_STEPS if outer.marked else min(contract.episode_steps or WINDOW_STEPS, MAX_STEPS)
    origin_s, hz = outer.start_s if outer.marked else 0.0, contract.control_hz
    number = math.floor((at_s - origin_s) * hz / steps)
    edges = [origin_s + (number + offset) * steps / hz for offset in (-1, 0, 1, 2)]
    start_s, end_s = max(s for s in edges if s <= at_s), min(s for s in edges if s > at_s)
    piece = replace(outer, start_s=max(start_s, outer.start_s), end_s=min(end_s, outer.end_s))
    piece = replace(piece, continued=start_s > outer.start_s)
    return piece if end_s >= outer.end_s else replace(piece, ended=False, succeeded=None)


class _Cursor:
    """Reads a channel once, forwards."""

    def __init__(self, package: Package, channel: str, start_s: float) -> None:
        self._blocks = package.blocks(channel, start_s)
        self._buffered = Signal(
            np.zeros(0), np.zeros((0, package.channels[channel].width), np.float32)
        )

    def between(self, start_s: float, end_s: float) -> Signal:
        """`start_s` must never fall from one call to the next."""
        buffered, times, values = self._buffered, list[Array](), list[Array]()
        while True:
            first = buffered.time_s.searchsorted(start_s)
            if first < len(buffered.time_s) or not times:
                times.append(buffered.time_s[first:])
                values.append(buffered.values[first:])
            has_reached_end = len(times[-1]) and times[-1][-1] >= end_s
            if has_reached_end or not (block := next(self._blocks, None)):
                break
            buffered = block
        if len(times) > 1:
            times, values = [np.concatenate(times)], [np.concatenate(values)]
        self._buffered = Signal(times[0], values[0])
        last = times[0].searchsorted(end_s)
        return Signal(times[0][:last], values[0][:last])

    def next_s(self, start_s: float) -> float:
        self.between(start_s, start_s)
        return float(self._buffered.time_s[0]) if len(self._buffered.time_s) else math.inf


class _EpisodeBuilder:
    def __init__(
        self, package: Package, contract: PolicyContract, start_s: float, pictures: bool
    ) -> None:
        self._contract, channels = contract, package.channels
        self._recorded = OBSERVATION in channels
        self._terms = [term.origin for term in contract.observation]
        widths = {f"the term {term.name}": term.size for term in contract.observation}
        if self._recorded:
            self._terms = [Source(channel=OBSERVATION)]
            widths = {"the observation": contract.observation_size}
        self._action = contract.action_source or Source(channel=JOINT_TARGET, transform="action")
        self._action = Source(channel=ACTION) if ACTION in channels else self._action
        widths["the action"] = len(contract.actuators)
        sources = [*self._terms, self._action]
        columns = dataset_columns(package) if self._recorded else None
        self._match = match(columns, contract) if columns else None
        self._package, self._cameras = (
            package,
            list(enumerate(contract.cameras if pictures else ())),
        )
        if columns:
            self._cameras = [
                (columns.cameras.index(camera_named(camera.name, columns.cameras)), camera)
                for _, camera in self._cameras
            ]
            widths = {"the state": len(columns.state_names), "the action": len(contract.actuators)}
        for source, (what, width) in zip(sources, widths.items(), strict=True):
            _check(package, contract, source, what, width)
        wanted = [channel.name for channel in contract.clip_channels]
        wanted += [OPERATOR, PROPOSED, *(limit.channel for limit in contract.fall_limits)]
        self._extras = [name for name in dict.fromkeys(wanted) if name in channels]
        oldest = [*sources, *(term.frames[0] for term in contract.observation)]
        self._history_s = _JITTER_S + max(
            _PLACE_AGE_S,
            *(source.max_age_s + source.steps_ago / contract.control_hz for source in oldest),
        )
        names = {ORIENTATION, PLACE, *self._extras, *(source.channel for source in sources)}
        from_s = start_s - self._history_s
        self._cursors = {name: _Cursor(package, name, from_s) for name in names & channels.keys()}
        self._step_times = _Cursor(
            package, OBSERVATION if self._recorded else self._action.channel, from_s
        )

    def next_s(self, at_s: float) -> float:
        """No step lies between `at_s` and this."""
        if self._recorded:
            return self._step_times.next_s(at_s)
        return self._step_times.next_s(at_s - self._action.max_age_s) - _JITTER_S

    def episode(self, span: _Span) -> Episode | None:
        log = {
            name: cursor.between(span.start_s - self._history_s, span.end_s + _ANSWER_S)
            for name, cursor in self._cursors.items()
        }
        time_s = self._steps(span, log)
        if len(time_s) == 1 and span.ended and not span.marked:
            return None  # the observation that prompted a start marker
        observation = self._observations(span, log, time_s)
        action = self._values(self._action, log, time_s)
        if self._recorded and self._action.channel == ACTION:
            action = _answers(log[ACTION], log[OBSERVATION].time_s, time_s)
        origin = None
        if self._match:
            origin = Origin(source=content_id(observation, action))
            observation, action = self._match.observations(observation), self._match.actions(action)
        is_complete = np.isfinite(observation).all(axis=1) & np.isfinite(action).all(axis=1)
        if not is_complete.any():
            return None
        time_s, action = time_s[is_complete], action[is_complete]
        channels = {OBSERVATION: observation[is_complete], ACTION: action}
        if (skipped := np.diff(np.flatnonzero(is_complete)) > 1).any():
            channels[AFTER_GAP] = np.append(False, skipped)[:, None]
        channels |= {name: _around(log[name], time_s) for name in self._extras}
        for name in log.keys() & {OPERATOR, PROPOSED} if self._recorded else ():
            answers = _answers(log[name], log[OBSERVATION].time_s, time_s)
            channels[name] = np.where(np.isnan(answers), channels[name], answers)
        channels[OPERATOR] = np.nan_to_num(channels.get(OPERATOR, np.zeros((len(time_s), 1))))
        if span.demonstration:
            channels[OPERATOR] = np.ones((len(time_s), 1))
        proposed = channels.get(PROPOSED, action)
        if proposed.shape == action.shape:
            channels[PROPOSED] = np.where(np.isnan(proposed), action, proposed)
        started_s = span.start_s if span.marked else time_s[0]
        period = Period.of_seconds(started_s, time_s[-1])  # longer than its steps, if it lacks some
        header = EpisodeHeader(
            started=datetime.fromtimestamp(started_s, UTC),
            period=period if period.since else None,
            origin=origin,
            place=_place(log.get(PLACE), span.start_s),
            policy_sha256=span.policy_sha256,
            demonstration=span.demonstration,
            task=span.task,
            succeeded=span.succeeded,
        )
        channels = {name: rows.astype(np.float32) for name, rows in channels.items()}
        for number, camera in self._cameras:
            pictures = pictures_at(self._package, number, camera, started_s, time_s)
            if pictures is not None:
                channels[camera.name] = pictures
        return Episode(header, channels)

    def _steps(self, span: _Span, log: dict[str, Signal]) -> Array:
        """A step at which no source has a new row would only repeat the one before."""
        if self._recorded:
            times = log[OBSERVATION].time_s
            return np.asarray(times[(times >= span.start_s) & (times < span.end_s)])
        hz = self._contract.control_hz
        rows = np.concatenate(
            [log[source.channel].time_s for source in (*self._terms, self._action)]
        )
        steps = np.unique(np.ceil((rows - _JITTER_S) * hz)) / hz
        return np.asarray(steps[(steps >= span.start_s) & (steps < span.end_s)])

    def _observations(self, span: _Span, log: dict[str, Signal], time_s: Array) -> Array:
        if self._recorded:
            return self._values(self._terms[0], log, time_s)
        from_start = span.marked and not span.continued
        terms = self._contract.observation
        return np.hstack([self._frames(term, log, time_s, from_start) for term in terms])

    def _frames(self, term: Term, log: dict[str, Signal], time_s: Array, from_start: bool) -> Array:
        contract, source = self._contract, term.origin
        frames = [self._values(frame, log, time_s) for frame in term.frames]
        if from_start and term.history > 1 and len(time_s):
            no_action = np.zeros((1, len(contract.actuators)))
            at_rest = {ACTION: no_action, JOINT_TARGET: contract.targets(no_action)}
            rest = at_rest.get(source.channel)
            if rest is not None and rest.shape[1] == log[source.channel].values.shape[1]:
                first = contract.read(source, rest)
            else:
                first = self._values(source.model_copy(update={"steps_ago": 0}), log, time_s[:1])
            steps = np.rint((time_s - time_s[0]) * contract.control_hz)
            for frame, values in zip(term.frames, frames, strict=True):
                values[steps < frame.steps_ago] = first
        return np.hstack(frames)

    def _values(self, source: Source, log: dict[str, Signal], time_s: Array) -> Array:
        contract = self._contract
        time_s = time_s - source.steps_ago / contract.control_hz
        values = _latest(log[source.channel], time_s, source.max_age_s)
        if source.transform == "body_frame":
            orientation = _latest(log[ORIENTATION], time_s, source.max_age_s)
            return contract.read(source, values, orientation)
        return contract.read(source, values)


def _check(
    package: Package, contract: PolicyContract, source: Source, what: str, width: int
) -> None:
    channels, actuators = package.channels, len(contract.actuators)
    needed = [source.channel, ORIENTATION] if source.transform == "body_frame" else [source.channel]
    for name in needed:
        if name not in channels:
            present = ", ".join(channels) or "none"
            raise InputError(
                f"{what} needs the channel {name}, but the log has {present}; "
                "map that channel, or name another source in the contract"
            )
    logged = channels[source.channel].width
    if source.columns is not None and max(source.columns, default=logged) >= logged:
        raise InputError(
            f"{what} takes columns {list(source.columns)} of {source.channel}, which has {logged}; "
            "correct the contract or the map"
        )
    logged = len(source.columns or range(logged))
    takes, gives = {
        None: (width, width),
        "gravity": (4, 3),
        "body_frame": (3, 3),
    }.get(source.transform, (actuators, actuators))
    if source.transform == "body_frame" and channels[ORIENTATION].width != 4:
        raise InputError(f"{what} needs {ORIENTATION} as a quaternion; correct the map")
    if (logged, width) != (takes, gives):
        raise InputError(
            f"{what} has {width} values and {source.channel} gives {logged}, where {gives} and "
            f"{takes} would fit; correct the contract or the map"
        )


def _latest(signal: Signal, time_s: Array, max_age_s: float) -> Array:
    """The last row at or before each time, or NaN."""
    values = np.full((len(time_s), signal.values.shape[1]), np.nan)
    if len(signal.time_s):
        row = signal.time_s.searchsorted(time_s + _JITTER_S, side="right") - 1
        fresh = (row >= 0) & (time_s - signal.time_s[row] <= max_age_s + _JITTER_S)
        values[fresh] = signal.values[row[fresh]]
    return values


def _answers(signal: Signal, observed_s: Array, time_s: Array) -> Array:
    """The row that answers each observation, or NaN: in a bag it comes a little later.

    It may also overtake its observation on the way to the recorder, by a quarter of a step.
    """
    values = np.full((len(time_s), signal.values.shape[1]), np.nan)
    if len(time_s):
        gaps_s = np.diff(observed_s, prepend=-math.inf, append=math.inf)
        steps_s = np.minimum(gaps_s[:-1], gaps_s[1:])
        opens_s = np.append(observed_s - np.minimum(steps_s, _ANSWER_S) / 4, math.inf)
        step = observed_s.searchsorted(time_s)
        row = signal.time_s.searchsorted(opens_s[step])
        answered = row < signal.time_s.searchsorted(
            np.minimum(opens_s[step + 1], time_s + _ANSWER_S)
        )
        values[answered] = signal.values[row[answered]]
    return values


def _around(signal: Signal, time_s: Array) -> Array:
    """As `_latest`, but a channel that starts just after the first step covers that too."""
    age_s = Source.model_fields["max_age_s"].default
    values = _latest(signal, time_s, age_s)
    if len(signal.time_s):
        first_s = signal.time_s[0]
        values[(time_s < first_s) & (time_s >= first_s - age_s)] = signal.values[0]
    return values


def _place(signal: Signal | None, start_s: float) -> Place | None:
    """The first fix in the episode, or else the last before it."""
    if signal is None or signal.values.shape[1] != 2:
        return None
    valid = (np.abs(signal.values) <= (90, 180)).all(axis=1)
    if not valid.any():
        return None
    row = min(signal.time_s[valid].searchsorted(start_s), valid.sum() - 1)
    latitude, longitude = signal.values[valid][row].tolist()
    return Place(latitude_deg=latitude, longitude_deg=longitude)

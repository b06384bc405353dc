"""Cut the clip around an event: declared channels, a day for the time, a region for the place."""

import math
from collections.abc import Mapping
from datetime import date

import numpy as np

from covey.client.events import EventSource, span
from covey.client.settings import ClipSettings
from covey.core import signals
from covey.core.data.clip import Clip, ClipHeader, declared_channels, declared_telemetry
from covey.core.episode import ACTION, Place
from covey.core.events import Event
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.gateway import DATED_S, Period
from covey.core.signals import ODOMETRY, Signal
from covey.core.values import Array
from covey.privacy.redaction.places import region

_SLACK_S = 1e-4  # for times that differ by rounding
_DAY_S = 86_400


def day_of(time_s: float, arrived: date) -> date:
    """The day of a moment in a log. For a log without dates, it is the day that it `arrived`."""
    moment = Period.of_seconds(time_s, time_s).since
    return moment.date() if moment else arrived


def window(log: EventSource, event: Event, limits: ClipSettings) -> tuple[float, float]:
    """The start and end of an event's clip. Near the end of a log or a day, it starts earlier.

    No clip crosses midnight: its two days would give away its exact time.
    """
    first, last = span(log)
    length = limits.before_s + limits.after_s
    day_ends = math.inf
    if event.onset_s > DATED_S:
        day_begins = event.onset_s // _DAY_S * _DAY_S
        first, day_ends = max(first, day_begins), day_begins + _DAY_S
    step = 0.0
    if (extent := log.channels.get(ACTION)) and extent.rows > 1:
        step = (extent.end_s - extent.start_s) / (extent.rows - 1)
    latest_end = min(last + min(step, 0.1), day_ends)
    start = min(event.onset_s - limits.before_s, latest_end - length)
    start = min(max(start, first, event.onset_s - length), event.onset_s)
    return start - _SLACK_S, max(min(start + length, day_ends) - _SLACK_S, event.onset_s)


def cut(
    log: EventSource,
    event: Event,
    contract: PolicyContract,
    limits: ClipSettings,
    *,
    arrived: date,
    place: Place | None = None,
    policy_sha256: str | None = None,
    control: EventSource | None = None,
) -> Clip:
    """Cut an event's clip from a log, without media.

    `control` has the channels for a replay, where the log does not. `arrived` is as for `day_of`.
    """
    start, end = window(log, event, limits)
    moving = {ODOMETRY, *(channel.name for channel in contract.clip_channels if channel.odometry)}

    def from_zero(name: str, values: Array) -> Array:
        whole = values[np.isfinite(values).all(axis=1)] if name in moving else values[:0]
        return values - whole[0] if len(whole) else values * (np.nan if name in moving else 1)

    time_s, channels = _control(control or log, contract, start, end)
    telemetry = {}
    for name in log.channels.keys() & declared_telemetry(contract):
        recorded = signals.read(log, name, start, end)
        if len(recorded.time_s) and not (name in channels and len(recorded.time_s) == len(time_s)):
            telemetry[name] = Signal(recorded.time_s - start, from_zero(name, recorded.values))
    header = ClipHeader(
        kind=event.kind,
        priority=event.priority,
        also=event.also,
        event_s=min(round(event.onset_s - start, 3), end - start),
        event_row=int(np.abs(time_s - event.onset_s).argmin()) if channels else 0,
        day=day_of(event.onset_s, arrived),
        dated=event.onset_s > DATED_S,
        region=region(place) if place else None,
        policy_sha256=policy_sha256,
    )
    channels = {name: from_zero(name, signal) for name, signal in channels.items()}
    return Clip(header, channels, telemetry, taken_s=(start, end))


def _control(
    log: EventSource, contract: PolicyContract, start: float, end: float
) -> tuple[Array, Mapping[str, Array]]:
    """Each channel's latest value at each action. Nothing, if any is missing."""
    names = declared_channels(contract)
    if not log.channels.keys() >= set(names):
        return np.zeros(0), {}
    most_steps = math.floor((end - start + _SLACK_S) * contract.control_hz)
    time_s = signals.read(log, ACTION, start, end).time_s[:most_steps]
    channels = {}
    for name in names:
        recorded = signals.read(log, name, start - 1, end)
        if not (len(time_s) and len(recorded.time_s) and np.isfinite(recorded.values).all()):
            return np.zeros(0), {}
        latest = np.maximum(np.searchsorted(recorded.time_s, time_s + _SLACK_S) - 1, 0)
        channels[name] = recorded.values[latest]
    return time_s, channels

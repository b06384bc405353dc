"""Mark falls and interventions, and cut the clip around one."""

from dataclasses import dataclass

import numpy as np

from covey.core.clip import Clip, ClipHeader, EventKind, declared_channels
from covey.core.contract import PolicyContract
from covey.core.episode import OPERATOR, Episode
from covey.privacy.places import region

BEFORE_S = 1.0
CLIP_S = 2.0


@dataclass(frozen=True)
class Event:
    kind: EventKind
    row: int


def mark(episode: Episode, contract: PolicyContract) -> list[Event]:
    """Each row in which a fall or a takeover begins. Falls come first."""
    flags: dict[EventKind, np.ndarray] = {
        "fall": contract.fallen(episode.channels),
        "intervention": episode.channels[OPERATOR][:, 0] > 0,
    }
    return [
        Event(kind, row)
        for kind, flag in flags.items()
        for row in np.flatnonzero(np.diff(flag.astype(int), prepend=0) > 0).tolist()
    ]


def cut(episode: Episode, event: Event, contract: PolicyContract) -> Clip:
    """Declared channels only, with the day for the time and a region for the place."""
    length, steps = round(CLIP_S * contract.control_hz), len(episode.channels[OPERATOR])
    start = max(min(event.row - round(BEFORE_S * contract.control_hz), steps - length), 0)
    rows = slice(start, start + length)
    channels = {name: episode.channels[name][rows] for name in declared_channels(contract)}
    for channel in contract.clip_channels:
        if channel.odometry:
            channels[channel.name] = channels[channel.name] - channels[channel.name][0]
    source = episode.header
    header = ClipHeader(
        kind=event.kind,
        event_row=event.row - start,
        day=source.day,
        region=region(source.place) if source.place else None,
        policy_sha256=source.policy_sha256,
    )
    return Clip(header, channels)

"""A clip: the moments around one event, with nothing that says exactly when or where.

It is a ZIP file without compression. `clip.parquet` has the manifest, and what a replay needs at
the control rate. `telemetry/` has channels at their own rates, `terrain.parquet` a height map, and
`video/` masked pictures. Times are from the clip's start.
"""

import io
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Literal, Self, TypeAlias

import numpy as np
from pydantic import Field, NonNegativeInt

from covey.core import signals
from covey.core.episode import ACTION, OPERATOR, PROPOSED, pack, unpack
from covey.core.errors import InputError
from covey.core.events import Priority
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import UNKNOWN_DAY
from covey.core.signals import Signal
from covey.core.values import Array, Digest, Name, Value

VideoLevel: TypeAlias = Literal["none", "terrain", "masked"]
Region = Annotated[str, Field(pattern=r"^\d{1,2}[NS] \d{1,3}[EW]$")]

LONGEST_S = 10.0
MAX_BYTES = 16 * 2**20
MAX_LINES, MAX_LINE = 200, 1000
_Seconds = Annotated[float, Field(ge=0, le=LONGEST_S)]
_MEMBER = re.compile(
    r"(clip|terrain)\.parquet|telemetry/(.+)\.parquet|video/camera_([0-9]{1,3})\.mp4"
)
_MOTION = (
    signals.ORIENTATION,
    signals.ANGULAR_VELOCITY,
    signals.ACCELERATION,
    signals.JOINT_POSITION,
    signals.JOINT_VELOCITY,
    signals.JOINT_TORQUE,
    signals.JOINT_TARGET,
    signals.CONTACT_FORCE,
    signals.WRENCH,
    signals.ODOMETRY,
    signals.LINEAR_VELOCITY,
    signals.VELOCITY_COMMAND,
    PROPOSED,
)


class TranscriptLine(Value):
    """Scrubbed words."""

    time_s: _Seconds
    source: Literal["speech", "marker", "teleoperation", "autonomy", "policy"]
    text: str = Field(max_length=MAX_LINE)


class Redaction(Value):
    video: VideoLevel = "none"
    layers: tuple[Name, ...] = ()  # that ran, on pictures and on words
    models: dict[Name, Digest] = Field(default_factory=dict)


class ClipHeader(Value):
    format: Literal[1, 2] = 2  # 1 has no `dated`
    kind: Name
    priority: Priority
    also: tuple[Name, ...] = ()
    event_s: _Seconds
    event_row: NonNegativeInt
    day: date
    dated: bool = False  # all of it lies in that day. Otherwise its log only came on that day
    region: Region | None
    policy_sha256: Digest | None
    video_start_s: dict[int, _Seconds] = Field(default_factory=dict)  # by camera
    terrain_cell_m: float | None = None
    terrain_s: _Seconds | None = None  # when the height map was seen
    lines: tuple[TranscriptLine, ...] = Field(default=(), max_length=MAX_LINES)
    redaction: Redaction = Redaction()

    @property
    def covers(self) -> date:
        """The day that erasures, holds and restrictions go by."""
        return self.day if self.dated else UNKNOWN_DAY

    @property
    def purposes(self) -> tuple[Purpose, ...]:
        spoken = any(line.source == "speech" for line in self.lines)
        return (Purpose.CLIPS, Purpose.TRANSCRIPTS) if spoken else (Purpose.CLIPS,)


class _Part(Value):
    format: Literal[1] = 1


@dataclass(frozen=True)
class Clip:
    header: ClipHeader
    channels: Mapping[str, Array]  # each float32 [steps, width]; none if it cannot be replayed
    telemetry: Mapping[str, Signal] = field(default_factory=dict)
    terrain: Array | None = None  # heights in metres, in the robot's frame at `terrain_s`
    videos: Mapping[int, bytes] = field(default_factory=dict)
    taken_s: tuple[float, float] | None = None  # in seconds since 1970; it never leaves the robot

    def to_bytes(self) -> bytes:
        members = {"clip.parquet": pack(self.header, self.channels)}
        for name, signal in sorted(self.telemetry.items()):
            columns = {"time_s": signal.time_s[:, None], "values": signal.values}
            members[f"telemetry/{name}.parquet"] = pack(_Part(), columns)
        if self.terrain is not None:
            members["terrain.parquet"] = pack(_Part(), {"height_m": self.terrain})
        members |= {f"video/camera_{number}.mp4": data for number, data in self.videos.items()}
        with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)  # dated 1980
        return sink.getvalue()

    @classmethod
    def checked(cls, data: bytes, contract: PolicyContract) -> Self:
        """Read a clip that holds what is declared, and nothing else."""
        if len(data) > MAX_BYTES:
            raise InputError(f"a clip has {len(data):,} bytes; the limit is {MAX_BYTES:,}")
        members = _members(data)
        header, channels = unpack(
            ClipHeader, members.pop("clip.parquet"), "a clip", max_values=MAX_BYTES // 4
        )
        _check_control(header, channels, contract)
        telemetry, terrain, videos = {}, None, {}
        for name, content in members.items():
            _, channel, camera = _MEMBER.fullmatch(name).groups()  # type: ignore[union-attr]
            if camera:
                videos[int(camera)] = content
            elif channel:
                telemetry[channel] = _signal(channel, content, contract)
            else:
                (terrain,) = _columns(content, "height_m")
        level = header.redaction.video
        if videos and not (level == "masked" and "people" in header.redaction.layers):
            raise InputError("a clip has video in which people were not masked")
        if terrain is not None and level == "none":
            raise InputError("a clip has terrain, and its manifest says that it has none")
        return cls(header, channels, telemetry, terrain, videos)


def declared_channels(contract: PolicyContract) -> list[str]:
    """What a replay needs."""
    return [ACTION, OPERATOR, *(channel.name for channel in contract.clip_channels)]


def declared_telemetry(contract: PolicyContract) -> list[str]:
    return list(dict.fromkeys([*declared_channels(contract), *_MOTION]))


def _members(data: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            for entry in entries:
                if not _MEMBER.fullmatch(entry.filename):
                    raise InputError(f"a clip has {entry.filename[:80]!r}, which is not declared")
            stored_bytes = sum(entry.compress_size for entry in entries)
            if any(entry.compress_type for entry in entries) or stored_bytes > len(data):
                raise ValueError("it is compressed")
            members = {entry.filename: archive.read(entry) for entry in entries}
        if "clip.parquet" not in members or len(members) != len(entries):
            raise ValueError("it needs one manifest, and no name twice")
    except (zipfile.BadZipFile, ValueError, EOFError, RuntimeError, OverflowError) as error:
        raise InputError(f"not a Covey clip ({error})") from None
    return members


def _check_control(
    header: ClipHeader, channels: Mapping[str, Array], contract: PolicyContract
) -> None:
    if not channels:
        return
    if sorted(channels) != (declared := sorted(declared_channels(contract))):
        raise InputError(f"a clip has the channels {sorted(channels)}, not {declared}")
    if not header.event_row < len(channels[ACTION]) <= LONGEST_S * contract.control_hz:
        raise InputError(f"a clip must hold its event and last {LONGEST_S:g} s at most")
    if not all(np.isfinite(values).all() for values in channels.values()):
        raise InputError("a clip holds NaN or infinity")


def _signal(name: str, data: bytes, contract: PolicyContract) -> Signal:
    if name not in declared_telemetry(contract):
        raise InputError(f"a clip has the channel {name[:80]!r}, which is not declared")
    time_s, values = _columns(data, "time_s", "values")
    if time_s.shape[1] != 1 or not ((time_s >= 0) & (time_s <= LONGEST_S)).all():
        raise InputError(f"a clip's times must run from 0 to {LONGEST_S:g} s")
    return Signal(time_s[:, 0].astype(np.float64), values)


def _columns(data: bytes, *names: str) -> list[Array]:
    _, columns = unpack(_Part, data, "a clip", max_values=MAX_BYTES // 4)
    if tuple(columns) != names:
        raise InputError(f"a part of a clip has the columns {list(columns)}, not {list(names)}")
    return list(columns.values())

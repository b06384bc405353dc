"""package.json, and where each stream lies in a finished package."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from covey.core import signals
from covey.core.errors import InputError
from covey.core.system.files import read_json
from covey.core.values import Value

MANIFEST = "package.json"
STAGED = "staged"  # the files of a finish. They count once their manifest is among them

# A stream is one of these, or a prefix and a name.
CHANNEL, CAMERA = "channel/", "camera/"
SOUND, CLOUDS, MARKERS, COMMANDS = "sound", "clouds", "markers", "commands"

_FILES = {
    SOUND: "audio/microphone_array.opus",
    CLOUDS: "depth/clouds.parquet",
    MARKERS: "events/markers.json",
    COMMANDS: "commands/actions.json",
}
_TABLES = {
    signals.ORIENTATION: "imu",
    signals.ANGULAR_VELOCITY: "imu",
    signals.ACCELERATION: "imu",
    signals.JOINT_POSITION: "joints",
    signals.JOINT_VELOCITY: "joints",
    signals.JOINT_TORQUE: "joints",
    signals.JOINT_TARGET: "joints",
    signals.CONTACT_FORCE: "contacts",
}

Stream = Annotated[
    str,
    Field(pattern=r"^(channel/[A-Za-z0-9][\w.-]*|camera/[0-9]+|sound|clouds|markers|commands)$"),
]


class StreamSpan(Value):
    """How much of a stream there is. Only pictures have a height."""

    rows: int
    start_s: float
    end_s: float
    width: int = 0
    height: int = 0

    def join(self, later: "StreamSpan") -> "StreamSpan":
        return StreamSpan(
            rows=self.rows + later.rows,
            start_s=min(self.start_s, later.start_s),
            end_s=max(self.end_s, later.end_s),
            width=self.width,
            height=self.height,
        )

    def touches(self, start_s: float, end_s: float) -> bool:
        return self.end_s >= start_s and self.start_s < end_s


class FileRange(Value):
    """Where a period lies in a file: in samples of sound, or bytes of commands."""

    start_s: float
    end_s: float
    offset: int = Field(ge=0)
    size: int = Field(ge=0)


class PackageManifest(Value):
    format: Literal[1, 2] = 2  # in 2, markers may declare demonstrations and name columns
    through: int = 0  # the last segment of the journal that the named files hold
    streams: dict[Stream, StreamSpan] = Field(default_factory=dict)
    file_bytes: dict[str, int] = Field(default_factory=dict)
    sound: tuple[FileRange, ...] = ()
    commands: tuple[FileRange, ...] = ()


def file_of(stream: str) -> str:
    if stream.startswith(CHANNEL):
        name = stream.removeprefix(CHANNEL)
        return f"telemetry/{_TABLES.get(name, name)}.parquet"
    return _FILES.get(stream) or f"video/camera_{stream.removeprefix(CAMERA)}.mp4"


def read_manifest(path: Path) -> PackageManifest:
    for folder in path / STAGED, path:
        try:
            return read_json(PackageManifest, folder / MANIFEST)
        except (FileNotFoundError, NotADirectoryError):
            continue
    raise InputError(f"{path}: not a daily package, for it has no {MANIFEST}")

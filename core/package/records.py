"""What a package holds beside its channels. Times are seconds since 1970 in UTC."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from covey.core.values import Array

EPISODE_START = "episode_start"
EPISODE_END = "episode_end"
NOTE = "note"
COLUMNS = "dataset_columns"  # the text is JSON, with a dataset's robot, rate and joint names
DROPPED = "dropped"  # the recorder lost something, and the text says what

Source: TypeAlias = Literal["teleoperation", "autonomy", "policy"]


@dataclass(frozen=True)
class Marker:
    time_s: float
    kind: str
    text: str = ""
    succeeded: bool | None = None
    policy_sha256: str | None = None
    demonstration: bool = False  # on a start marker: it is declared that a person will drive
    task: str | None = None  # likewise


@dataclass(frozen=True)
class Command:
    time_s: float
    source: Source
    text: str = ""
    values: tuple[float, ...] = ()


@dataclass(frozen=True)
class Picture:
    time_s: float
    pixels: Array  # uint8 [height, width, 3], RGB


@dataclass(frozen=True)
class Cloud:
    time_s: float
    points: Array  # float32 [n, 3], in metres in the body's frame, z up

"""The settings in robot.toml. Start at `RobotSettings`; `floor` holds the privacy limits."""

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, StrictBool

from covey.client.settings.floor import Floor
from covey.core.data.clip import VideoLevel
from covey.core.events import Priority
from covey.core.system.address import Address
from covey.core.system.plugins import Choice
from covey.core.values import Name, Value

FILE = "conditions.json"
_WINDOW = re.compile(r"([0-9]{1,2}):([0-5][0-9]) *- *([0-9]{1,2}):([0-5][0-9])")


class Readings(Value):
    """The state of the robot that decides whether it may train. What is left out is unknown."""

    charging: StrictBool | None = None
    idle: StrictBool | None = None
    unmetered: StrictBool | None = None  # Wi-Fi or a cable
    battery_percent: float | None = Field(default=None, ge=0, le=100, strict=True)
    temperature_c: float | None = Field(default=None, strict=True)


class Conditions(Value):
    power_supply: str = "/sys/class/power_supply"  # "" turns it off
    file: str = FILE  # from the robot directory
    file_age_s: PositiveFloat = 60.0  # an older file may be from a program that has died
    command: tuple[str, ...] = ()  # that prints the readings as JSON
    callback: Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")] | None = None
    assume: Readings = Readings()  # what never changes, such as a cable
    least_battery_percent: float = Field(default=50.0, ge=0, le=100)
    most_temperature_c: float = 45.0


def _minutes(window: str) -> tuple[int, int]:
    if match := _WINDOW.fullmatch(window.strip()):
        start, end = (60 * int(match[group]) + int(match[group + 1]) for group in (1, 3))
        if start != end and max(start, end) <= 24 * 60:
            return start, end
    raise ValueError('write two times, such as "22:00-06:00", or "00:00-24:00" for all day')


def _checked(window: str) -> str:
    _minutes(window)
    return window


class Sending(Value):
    night: Annotated[str, AfterValidator(_checked)] = "22:00-06:00"  # in the robot's time zone
    daily_mb: PositiveFloat = 200.0  # of clips and reports
    rate_kb_s: float = Field(default=1000.0, ge=1)
    quota_mb: PositiveFloat = 1000.0  # over it, the oldest routine items go

    def is_night(self, local: datetime) -> bool:
        (start, end), now = _minutes(self.night), 60 * local.hour + local.minute
        return start <= now < end if start < end else now >= start or now < end


class Thresholds(Value):
    """The limits at which the detectors report an event, for one model of robot."""

    fall_deg: float = Field(default=60.0, gt=0, le=180)  # of tilt
    near_fall_deg: float = Field(default=30.0, gt=0, le=180)
    floors: dict[Name, float] = Field(default_factory=dict)  # at or below which it has fallen
    force_change_n: PositiveFloat = 39.0
    torque_change_nm: PositiveFloat = 39.0
    jolt_m_s2: PositiveFloat = 60.0
    stuck_s: float = Field(default=2.0, gt=0, le=8)
    gap_s: PositiveFloat = 0.25
    full_scale: dict[Name, PositiveFloat] = Field(default_factory=dict)
    ranges: dict[Name, tuple[float, float]] = Field(default_factory=dict)
    merge_s: float = Field(default=0.5, ge=0, le=8)
    detectors: tuple[Choice, ...] = ()


class ClipSettings(Value):
    before_s: float = Field(default=3.0, ge=0, le=5)  # the event
    after_s: float = Field(default=2.0, gt=0, le=5)
    a_day: int = Field(default=10, ge=0)  # clips, at most
    least_priority: Priority = "low"
    video: VideoLevel = "terrain"
    require: tuple[Literal["people", "faces", "text"], ...] = ("people", "faces", "text")
    speech: bool = False  # send scrubbed transcripts, with that consent
    words: Literal["strict", "names"] = "strict"
    vocabulary: tuple[str, ...] = ()
    models: str | None = None  # the folder of `covey models fetch`


class Logs(Value):
    keep_days: int = Field(default=30, ge=1)  # then recordings and episodes are deleted
    watch: str | None = None  # a folder of bags, tables or datasets, from the robot directory
    map: str | None = None  # a map.toml for them
    settle_s: float = Field(default=30.0, ge=0)  # that a bag must have been left alone


class RobotSettings(Value):
    format: Literal[1] = 1
    name: Name
    hardware: str  # its model, as the fleet lists it
    server: Address | None = None  # from the token; change it if the server moves
    threads: int = Field(default=1, ge=1, le=1024)  # for training
    floor: Floor = Floor()
    conditions: Conditions = Conditions()
    logs: Logs = Logs()
    events: Thresholds = Thresholds()
    clips: ClipSettings = ClipSettings()
    outbox: Sending = Sending()

"""The map file: which columns or fields of a log make each channel, and in which units."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PositiveFloat,
    StrictInt,
    field_validator,
    model_validator,
)

from covey.core.system.files import read_toml
from covey.core.values import Array, Name, Value

MAX_WIDTH = 4096
FIELD_STEP = re.compile(r"([A-Za-z]\w*)(?:\[(\d*)(:\d*)?\])?", re.ASCII)

# To the SI unit, or to radians.
UNITS = {
    **dict.fromkeys(("m", "m/s", "m/s2", "rad", "rad/s", "N", "Nm", "A", "V"), 1.0),
    **dict.fromkeys(("mm", "mm/s", "mrad", "Nmm", "mA", "mV"), 1e-3),
    **dict.fromkeys(("cm", "cm/s"), 1e-2),
    **dict.fromkeys(("deg", "deg/s"), math.pi / 180),
    **dict.fromkeys(("g", "kgf"), 9.80665),
    "rpm": math.pi / 30,
    "km/h": 1 / 3.6,
    "lbf": 4.4482216152605,
}

TimeUnit = Literal["s", "ms", "us", "ns"]
Column = Annotated[StrictInt, Field(ge=0)] | str  # a position from 0, "1-12", or a name
_OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Time(Value):
    column: Column | None = None
    unit: TimeUnit | None = None
    rate_hz: PositiveFloat | None = None  # for a table without times
    stamp: Literal["received", "header"] = "received"  # of a bag's messages

    @model_validator(mode="after")
    def _one_clock(self) -> Self:
        if self.rate_hz and (self.column is not None or self.unit):
            raise ValueError("give rate_hz, or a column and its unit, but not both")
        return self


class ChannelRule(Value):
    """One channel. Its values are `logged * unit * scale + offset`."""

    file: str | None = None  # a pattern, for a folder of tables
    columns: Annotated[tuple[Column, ...], _OneOrMore] = ()
    time: Time | None = None  # where this file's differs from the map's

    topic: str | None = None
    fields: Annotated[tuple[str, ...], _OneOrMore] = ()  # as in "motor_state[0:12].q"

    unit: str | None = None
    scale: float = 1.0
    offset: float = 0.0
    missing: Annotated[tuple[float, ...], _OneOrMore] = ()  # sentinels, as logged
    range: tuple[float, float] | None = None  # a converted value outside it is an error

    @field_validator("unit")
    @classmethod
    def _unit_is_known(cls, unit: str | None) -> str | None:
        if unit is not None and unit not in UNITS:
            raise ValueError(f"{unit!r} is not one of {', '.join(UNITS)}; give a scale instead")
        return unit

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.topic and (self.file or self.columns or self.time):
            raise ValueError("file, columns and time are for tables, and a topic is for bags")
        if not (self.topic or self.columns) or (self.fields and not self.topic):
            raise ValueError("give a table's columns, or a bag's topic")
        for field in self.fields:
            if not all(map(FIELD_STEP.fullmatch, field.split("."))):
                raise ValueError(f"{field!r} is not a field, such as motor_state[0:12].q")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("a range is [lowest, highest]")
        return self

    def convert(self, logged: Array, missing: tuple[float, ...]) -> Array:
        """NaN for a sentinel, which may have been through float32 on its way."""
        with np.errstate(over="ignore", invalid="ignore"):
            sentinels = np.array([*self.missing, *missing], np.float32)
            absent = np.isin(logged.astype(np.float32), sentinels)
            factor = UNITS[self.unit] if self.unit else 1.0
            return np.where(absent, np.nan, logged * (factor * self.scale) + self.offset)

    def outside(self, logged: Array, values: Array) -> tuple[int, str] | None:
        """The first row with a value outside the range, and what to do about it."""
        low, high = self.range or (-math.inf, math.inf)
        if not len(faults := np.argwhere((values < low) | (values > high))):
            return None
        row, column = faults[0]
        return row, (
            f"is {logged[row, column]:g}, outside its range of {low:g} to {high:g}; "
            'list it under "missing" in the map, or check the unit'
        )


class Mount(Value):
    """A topic of points or depth, and where its sensor sits in the body's frame."""

    topic: str
    position_m: tuple[float, float, float] = (0, 0, 0)
    roll_pitch_yaw_deg: tuple[float, float, float] = (0, 0, 0)


class Map(Value):
    format: Literal[1] = 1
    time: Time = Time()
    decimal: Literal[".", ","] | None = None
    missing: Annotated[tuple[float, ...], _OneOrMore] = ()  # in every channel below
    joints: tuple[str, ...] = ()  # their order, for JointState messages
    definitions: Path | None = None  # a folder of .msg files, for a bag that carries none
    cameras: tuple[str, ...] | None = None  # topics, in the order of their numbers
    clouds: Mount | None = None
    channels: dict[Name, ChannelRule] = Field(default_factory=dict)
    events: dict[str, Any] = Field(default_factory=dict)  # thresholds, which detectors check


def read_map(path: Path) -> Map:
    """Its paths are relative to its own folder."""
    mapping = read_toml(Map, path)
    if mapping.definitions is None:
        return mapping
    return mapping.model_copy(update={"definitions": path.parent / mapping.definitions})


def channel_name(text: str) -> str:
    """A column's or a topic's name, made fit for a channel."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_.-")[:64] or "unnamed"

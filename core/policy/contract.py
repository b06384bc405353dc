"""The policy contract: what a policy sees and does, and what ends an episode."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from covey.core.policy.rotations import to_body
from covey.core.values import Array, Name, Value

_LONGEST_TERM = 100_000


class Source(Value):
    """Where a log holds a term or the action. Each step takes the latest row before it.

    `gravity` turns an orientation into the direction of down, and `body_frame` turns a vector from
    the world's frame into the body's. `joint_offset` subtracts the actuators' offsets, and `action`
    then divides by their scales.
    """

    channel: Name
    columns: tuple[NonNegativeInt, ...] | None = None
    transform: Literal["gravity", "body_frame", "joint_offset", "action"] | None = None
    steps_ago: int = Field(default=0, ge=0, le=1000)
    max_age_s: float = Field(default=0.25, gt=0, le=3600)  # an older row counts as missing


def _unset(value: object) -> bool:
    """Such a field is not written, so that a policy file without it keeps its bytes."""
    return value is None


class Term(Value):
    """A run of observation values. A network sees `(value - offset) * scale`.

    A file may give `size`, with one offset for all the values or none, in place of a list.
    """

    name: str
    offset: tuple[float, ...] = Field(min_length=1)
    scale: PositiveFloat = 1.0
    source: Source | None = Field(default=None, exclude_if=_unset)  # else the channel of its name

    @model_validator(mode="before")
    @classmethod
    def _from_size(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or "size" not in fields:
            return fields
        rest = dict(fields)
        size, offset = rest.pop("size"), rest.get("offset", 0.0)
        if type(size) is not int or not 0 < size <= _LONGEST_TERM:
            raise ValueError(f"size must be a whole number from 1 to {_LONGEST_TERM:,}")
        if not isinstance(offset, list | tuple):
            return rest | {"offset": (offset,) * size}
        if len(offset) != size:
            raise ValueError(f"size is {size}, and offset has {len(offset)} values")
        return rest

    @property
    def origin(self) -> Source:
        return self.source or Source.model_construct(channel=self.name)


class Actuator(Value):
    """One action value. The joint's target is `offset + scale * action`."""

    name: str
    offset: float = 0.0
    scale: float = 1.0


class Channel(Value):
    """A logged signal that a clip may carry. Odometry is made to start at zero."""

    name: Name
    odometry: bool = False


class Limit(Value):
    """The robot has fallen when this logged signal is at or below its floor."""

    channel: Name
    floor: float


class PolicyContract(Value):
    hardware: str
    control_hz: PositiveFloat
    observation: tuple[Term, ...] = Field(min_length=1)
    actuators: tuple[Actuator, ...] = Field(min_length=1)
    action_limit: PositiveFloat | None = None
    episode_steps: PositiveInt | None = None
    fall_limits: tuple[Limit, ...] = ()
    clip_channels: tuple[Channel, ...] = ()
    action_source: Source | None = Field(default=None, exclude_if=_unset)  # else the joint targets

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        names = [term.name for term in self.observation]
        if len(set(names)) < len(names):
            raise ValueError(f"observation terms need distinct names, not {names}")
        return self

    @property
    def observation_size(self) -> int:
        return sum(len(term.offset) for term in self.observation)

    @property
    def observation_offset(self) -> Array:
        return np.concatenate([term.offset for term in self.observation])

    @property
    def observation_scale(self) -> Array:
        return np.concatenate([[term.scale] * len(term.offset) for term in self.observation])

    def columns(self, name: str) -> slice:
        """Where a term lies in the observation."""
        start = 0
        for term in self.observation:
            if term.name == name:
                return slice(start, start + len(term.offset))
            start += len(term.offset)
        raise KeyError(name)

    def targets(self, action: Array) -> Array:
        """Joint targets for actions of shape [..., actuators]."""
        offset, scale = self._offsets_and_scales()
        return np.asarray(offset + scale * action)

    def actions(self, targets: Array) -> Array:
        """The inverse of `targets`."""
        offset, scale = self._offsets_and_scales()
        return np.asarray((targets - offset) / scale)

    def read(self, source: Source, values: Array, orientation: Array | None = None) -> Array:
        """What a source makes of rows of its channel. `body_frame` needs their orientation."""
        values = values if source.columns is None else values[:, source.columns]
        match source.transform:
            case "gravity":
                return to_body(values, np.array([[0.0, 0.0, -1.0]]))
            case "body_frame":
                assert orientation is not None
                return to_body(orientation, values)
            case "joint_offset":
                return np.asarray(values - self.targets(np.zeros(values.shape[1])))
            case "action":
                return self.actions(values)
        return values

    def fallen(self, channels: Mapping[str, Array]) -> Array:
        """Which rows show a fall. A NaN counts as one."""
        standing = np.ones(len(next(iter(channels.values()))), dtype=bool)
        for limit in self.fall_limits:
            standing &= channels[limit.channel][:, 0] > limit.floor
        return ~standing

    def _offsets_and_scales(self) -> Array:
        return np.array([(actuator.offset, actuator.scale) for actuator in self.actuators]).T

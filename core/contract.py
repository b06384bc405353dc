"""The policy contract: what a policy sees and does, and what ends an episode."""

from collections.abc import Mapping
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from covey.core.values import Array, Name, Value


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
    """A run of observation values. A network sees `(value - offset) * scale`."""

    name: str
    offset: tuple[float, ...] = Field(min_length=1)
    scale: PositiveFloat = 1.0
    source: Source | None = Field(default=None, exclude_if=_unset)  # else the channel of its name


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
        offset, scale = np.array([(each.offset, each.scale) for each in self.actuators]).T
        return np.asarray(offset + scale * action)

    def actions(self, targets: Array) -> Array:
        """The inverse of `targets`."""
        offset, scale = np.array([(each.offset, each.scale) for each in self.actuators]).T
        return np.asarray((targets - offset) / scale)

    def fallen(self, channels: Mapping[str, Array]) -> Array:
        """Which rows show a fall. A NaN counts as one."""
        standing = np.ones(len(next(iter(channels.values()))), dtype=bool)
        for limit in self.fall_limits:
            standing &= channels[limit.channel][:, 0] > limit.floor
        return ~standing

"""The policy contract: what a policy sees and does, and what ends an episode.

A fleet has one contract, whichever policy it runs. How one policy's graph takes these values is
its `signature`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeAlias

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from covey.core.policy.rotations import to_body
from covey.core.values import Array, Name, Value, optional

MAX_STEPS_AGO = 1000
MAX_OBSERVATION = 1_000_000  # values, with every term's history
_LONGEST_TERM = 100_000
_GAINS = "stiffness", "damping"
# An episode's or a signature's names for other things, which no camera may have.
RESERVED_NAMES = "observation", "action", "proposed", "operator", "after_gap", "episode_step"


def _both_ways(bounds: Any) -> Any:
    return (-bounds, bounds) if type(bounds) in (int, float) else bounds


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("give a number above zero, or the lower bound and then the upper")
    return bounds


ClipBounds: TypeAlias = Annotated[
    tuple[float, float], BeforeValidator(_both_ways), AfterValidator(_rising)
]


class Source(Value):
    """Where a log holds a term or the action. Each step takes the latest row before it.

    `gravity` turns an orientation into the direction of down, and `body_frame` turns a vector from
    the world's frame into the body's. `joint_offset` subtracts the actuators' offsets, and `action`
    then divides by their scales.
    """

    channel: Name
    columns: tuple[NonNegativeInt, ...] | None = None
    transform: Literal["gravity", "body_frame", "joint_offset", "action"] | None = None
    steps_ago: int = Field(default=0, ge=0, le=MAX_STEPS_AGO)
    max_age_s: float = Field(default=0.25, gt=0, le=3600)  # an older row counts as missing


class Term(Value):
    """A run of observation values. A network sees `clip(value - offset) * scale`.

    With a `history`, the observation holds that many frames of the term, oldest first. `offset` and
    a list of scales are those of one frame. A file may give a frame's `size`, with one offset for
    all the values or none, in place of a list.
    """

    name: str
    offset: tuple[float, ...] = Field(min_length=1)
    scale: float | tuple[float, ...] = 1.0
    source: Source | None = optional(None)  # else the channel of its name
    clip: ClipBounds | None = optional(None)
    history: int = optional(1, ge=1, le=MAX_STEPS_AGO)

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

    @model_validator(mode="after")
    def _scales_and_history_fit(self) -> Self:
        if isinstance(self.scale, tuple) and len(self.scale) != self.size:
            raise ValueError(f"size is {self.size}, and scale has {len(self.scale)} values")
        if not np.all(self.scale):
            raise ValueError("a scale cannot be zero")
        if self.origin.steps_ago + self.history - 1 > MAX_STEPS_AGO:
            raise ValueError(f"steps_ago and history may reach back {MAX_STEPS_AGO:,} steps in all")
        return self

    @property
    def size(self) -> int:
        """The number of values in one frame."""
        return len(self.offset)

    @property
    def width(self) -> int:
        """The number of values in all its frames."""
        return self.size * self.history

    @property
    def origin(self) -> Source:
        """The source of the newest frame."""
        return self.source or Source.model_construct(channel=self.name)

    @property
    def frames(self) -> list[Source]:
        """The source of each frame, oldest first."""
        newest = self.origin
        ages = reversed(range(newest.steps_ago, newest.steps_ago + self.history))
        return [newest.model_copy(update={"steps_ago": age}) for age in ages]


class Camera(Value):
    """A picture that a policy may see, beside the observation: RGB, as uint8 [height, width, 3]."""

    name: Name
    height: int = Field(ge=1, le=4096)
    width: int = Field(ge=1, le=4096)

    @property
    def size(self) -> int:
        return 3 * self.height * self.width

    def pictures(self, rows: Array) -> Array:
        """Pictures [steps, height, width, 3] from an episode's channel, which holds each of them
        flattened from [3, height, width], from 0 to 1.
        """
        planes = np.rint(rows * np.float32(255)).astype(np.uint8)
        return planes.reshape(-1, 3, self.height, self.width).transpose(0, 2, 3, 1)


class Actuator(Value):
    """One action value. The joint's target is `offset + scale * action`, kept within `clip`.

    `control` says whether that target is a position, a velocity or a torque. The gains are those
    of the joint's servo, in N m/rad and N m s/rad.
    """

    name: str
    offset: float = 0.0
    scale: float = 1.0
    clip: ClipBounds | None = optional(None)
    control: Literal["position", "velocity", "torque"] = optional("position")
    stiffness: NonNegativeFloat | None = optional(None)
    damping: NonNegativeFloat | None = optional(None)


class DiscreteAction(Value):
    """One of the actions that a policy chooses between, with a value for each actuator."""

    name: str
    action: tuple[float, ...]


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
    action_source: Source | None = optional(None)  # else the joint targets
    cameras: tuple[Camera, ...] = optional((), max_length=16)
    choices: tuple[DiscreteAction, ...] = optional((), max_length=10_000)

    @model_validator(mode="before")
    @classmethod
    def _is_no_description(cls, fields: object) -> object:
        if isinstance(fields, dict) and {"model", "contract"} <= fields.keys():
            raise ValueError(
                "this describes a simulated robot; give its folder to a command that takes a "
                "robot, or copy the keys under [contract] to a file of their own"
            )
        return fields

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        names = [term.name for term in self.observation] + [camera.name for camera in self.cameras]
        if len(set(names)) < len(names):
            raise ValueError(f"observation terms and cameras need distinct names, not {names}")
        logged = [channel.name for channel in self.clip_channels]
        logged += [limit.channel for limit in self.fall_limits]
        for camera in self.cameras:  # or its pictures would take that channel's place in an episode
            if camera.name in (*RESERVED_NAMES, *logged):
                raise ValueError(f"{camera.name} names a channel, so give the camera another name")
        if self.observation_size > MAX_OBSERVATION:
            raise ValueError(f"an observation may have {MAX_OBSERVATION:,} values")
        if len(self.choices) == 1:
            raise ValueError("a discrete policy needs two choices or more")
        for choice in self.choices:
            if len(choice.action) != len(self.actuators):
                raise ValueError(f"the choice {choice.name} needs a value for each actuator")
        return self

    @property
    def observation_size(self) -> int:
        return sum(term.width for term in self.observation)

    @property
    def observation_offset(self) -> Array:
        return np.concatenate([term.offset * term.history for term in self.observation])

    @property
    def observation_scale(self) -> Array:
        return np.concatenate([np.resize(term.scale, term.width) for term in self.observation])

    @property
    def observation_clip(self) -> Array:
        """The bounds [2, observation] on `value - offset`. They are infinite where none is set."""
        bounds = [term.clip or (-np.inf, np.inf) for term in self.observation]
        return np.repeat(bounds, [term.width for term in self.observation], axis=0).T

    def columns(self, name: str) -> slice:
        """Where a term lies in the observation, with all its frames."""
        start = 0
        for term in self.observation:
            if term.name == name:
                return slice(start, start + term.width)
            start += term.width
        raise KeyError(name)

    def differences(self, other: "PolicyContract") -> list[str]:
        """The fields in which two contracts disagree. A gain counts only where both state it."""
        ours, theirs = self.model_dump(), other.model_dump()
        for pair in zip(ours["actuators"], theirs["actuators"], strict=False):
            for gain in _GAINS:
                if any(gain not in actuator for actuator in pair):
                    for actuator in pair:
                        actuator.pop(gain, None)
        return [key for key in PolicyContract.model_fields if ours.get(key) != theirs.get(key)]

    def targets(self, action: Array) -> Array:
        """Joint targets for actions of shape [..., actuators]."""
        offset, scale = self._offsets_and_scales()
        targets = np.asarray(offset + scale * action)
        if any(actuator.clip for actuator in self.actuators):
            bounds = [actuator.clip or (-np.inf, np.inf) for actuator in self.actuators]
            return np.asarray(np.clip(targets, *np.transpose(bounds)))
        return targets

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
                return np.asarray(values - self._offsets_and_scales()[0])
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

"""description.toml: all that the simulator needs to know about a robot, beside its model."""

import math
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from covey.core.policy.contract import PolicyContract, Source
from covey.core.values import Name, Value, optional

FILE = "description.toml"
MAX_EPISODE_STEPS = 100_000
MAX_SCAN_POINTS = 10_000


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


Range: TypeAlias = Annotated[tuple[float, float], AfterValidator(_rising)]
Ranges: TypeAlias = dict[Name, Range]


class Motor(Value):
    """Replaces what the model says of the joints that match. A later entry wins."""

    joints: str = "*"  # a pattern, as in a shell
    stiffness: NonNegativeFloat | None = None  # N m/rad, or N/m for a slide
    damping: NonNegativeFloat | None = None
    torque_limit: PositiveFloat | None = None
    armature: NonNegativeFloat | None = None


class HeldJoint(Value):
    """A joint that the policy does not move, and that a servo holds at `offset`."""

    name: str
    offset: float = 0.0
    stiffness: PositiveFloat
    damping: NonNegativeFloat = 0.0


class CommandChannel(Value):
    """Values drawn at random for the policy to follow. A file may give `ranges` alone."""

    ranges: tuple[Range, ...] = Field(min_length=1)
    every_s: PositiveFloat | None = None  # else an episode has one draw

    @model_validator(mode="before")
    @classmethod
    def _from_ranges(cls, fields: Any) -> Any:
        return {"ranges": fields} if isinstance(fields, list | tuple) else fields

    @model_serializer(mode="wrap")
    def _shortest(self, serialise: SerializerFunctionWrapHandler) -> Any:
        return serialise(self) if self.every_s else serialise(self)["ranges"]


class ClockChannel(Value):
    """The sines of some phases and then their cosines. A file may give `hz` alone."""

    hz: PositiveFloat
    phases_rad: tuple[float, ...] = optional((0.0,), min_length=1)  # at an episode's start
    first: Literal["sine", "cosine"] = optional("sine")
    zero_without: Name | None = optional(None)  # a command
    zero_below: PositiveFloat = optional(0.1)  # the norm under which that command counts as zero

    @model_validator(mode="before")
    @classmethod
    def _from_hz(cls, fields: Any) -> Any:
        return fields if isinstance(fields, dict | ClockChannel) else {"hz": fields}

    @model_serializer(mode="wrap")
    def _shortest(self, serialise: SerializerFunctionWrapHandler) -> Any:
        fields = serialise(self)
        return fields if len(fields) > 1 else self.hz


class HeightScan(Value):
    """A body's height above each point of a level grid that turns with its heading."""

    body: str | None = None  # else the base
    size_m: tuple[NonNegativeFloat, NonNegativeFloat] = (1.6, 1.0)  # forwards and sideways
    resolution_m: float = Field(default=0.1, ge=0.001)

    @model_validator(mode="after")
    def _is_not_huge(self) -> Self:
        if math.prod(side / self.resolution_m + 1 for side in self.size_m) > MAX_SCAN_POINTS:
            raise ValueError(f"a scan may have {MAX_SCAN_POINTS:,} points; raise resolution_m")
        return self


class Scatter(Value):
    """How far a loose body may start from where the model puts it, either way."""

    x_m: NonNegativeFloat = 0.0
    y_m: NonNegativeFloat = 0.0
    yaw_rad: NonNegativeFloat = 0.0


class InitialPose(Value):
    height_m: PositiveFloat | None = None  # of a floating base; else it just touches the ground
    joints: dict[str, float] = Field(default_factory=dict)  # else the actuators' offsets
    spread: NonNegativeFloat = 0.1  # of the actuated joints, in units of action
    scatter: dict[str, Scatter] = Field(default_factory=dict)


class TerminationRule(Source):
    """A bound on a true value, or on its distance from `near`. Several columns count by length."""

    take: tuple[NonNegativeInt, ...] | None = Field(default=None, min_length=1)  # once transformed
    near: Source | None = None
    at_least: float | None = None
    at_most: float | None = None
    plus_share: NonNegativeFloat = 0.0  # of the length of `near`, added to `at_most`
    over: Literal["now", "recent", "mean", "always", "ever"] = "now"
    after_s: NonNegativeFloat = 0.0
    until_s: PositiveFloat | None = None

    @model_validator(mode="after")
    def _can_be_broken(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("give at_least, at_most or both")
        if None not in (self.at_least, self.at_most) and not self.plus_share:
            _rising((self.at_least or 0.0, self.at_most or 0.0))
        if self.plus_share and (self.near is None or self.at_most is None):
            raise ValueError("plus_share needs near and at_most")
        if self.steps_ago or (self.near and self.near.steps_ago):
            raise ValueError("a rule cannot have steps_ago")
        if self.until_s is not None and self.until_s <= self.after_s:
            raise ValueError("until_s must be later than after_s")
        return self

    @property
    def reads(self) -> list[str]:
        """The names of its channels."""
        return [self.channel, self.near.channel] if self.near else [self.channel]


class Bounds(Value):
    """Of a condition. A standard one has defaults that follow from the model."""

    nominal: float | None = None
    range: Range | None = None


class Description(Value):
    format: Literal[1] = 1
    model: str = Field(min_length=1)  # an MJCF or URDF file in the folder
    base: Literal["floating", "fixed"] | None = None  # a URDF must say; an MJCF shows it
    timestep_s: float | None = Field(default=None, ge=1e-4, le=0.1)
    load_on: str | None = None  # the body that carries `load_kg`; else the base, or the last link
    contract: PolicyContract
    motors: tuple[Motor, ...] = ()
    start: InitialPose = InitialPose()
    held: tuple[HeldJoint, ...] = optional(())
    commands: dict[Name, CommandChannel] = Field(default_factory=dict)
    clocks: dict[Name, ClockChannel] = Field(default_factory=dict)
    height_scans: dict[Name, HeightScan] = optional({})
    noise: dict[Name, NonNegativeFloat] = Field(default_factory=dict)  # standard deviations
    success: tuple[TerminationRule, ...] = Field(min_length=1)  # all hold at the end, with no fall
    watch: tuple[TerminationRule, ...] = ()  # an operator takes over while one is broken
    conditions: dict[Name, Bounds] = Field(default_factory=dict)
    fitted: Annotated[tuple[Name, ...], Field(min_length=1)] = ("friction", "load_kg", "damping")
    drift: PositiveFloat | None = None  # fedsgd's, in a run that gives none
    home: Ranges | None = None
    sites: Annotated[dict[Name, Ranges], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _has_episodes(self) -> Self:
        steps, hz = self.contract.episode_steps, self.contract.control_hz
        if steps is None or steps > MAX_EPISODE_STEPS:
            raise ValueError(f"contract.episode_steps must be given, up to {MAX_EPISODE_STEPS:,}")
        if not 1 <= hz <= 10_000:
            raise ValueError("contract.control_hz must lie between 1 and 10,000")
        for actuator in self.contract.actuators:
            if actuator.scale == 0:
                raise ValueError(f"contract.actuators.{actuator.name}: a scale cannot be zero")
        rules = *self.success, *self.watch
        if any(rule.after_s >= steps / hz for rule in rules):
            raise ValueError(
                f"a rule's after_s must come before the episode's end, {steps / hz:g} s"
            )
        if any((rule.until_s or math.inf) - rule.after_s < 1 / hz - 1e-9 for rule in rules):
            raise ValueError(f"a rule must last a control step, {1 / hz:g} s; raise its until_s")
        if "home" in (self.sites or ()):
            raise ValueError("sites: the name home is taken")
        return self

    @model_validator(mode="after")
    def _commands_fit(self) -> Self:
        period_s = 1 / self.contract.control_hz
        for name, clock in self.clocks.items():
            if clock.zero_without and clock.zero_without not in self.commands:
                raise ValueError(f"clocks.{name}: {clock.zero_without} is not among the commands")
        for name, command in self.commands.items():
            waits_s = [rule.after_s for rule in (*self.success, *self.watch) if name in rule.reads]
            least_s = max(waits_s, default=0) + 2 * period_s
            if command.every_s and command.every_s < least_s - 1e-9:
                raise ValueError(
                    f"commands.{name}: every_s must be {least_s:g} or more, "
                    "to last two control steps beyond the after_s of any rule on it"
                )
        return self

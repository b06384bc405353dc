"""description.toml: all that the simulator needs to know about a robot, beside its model."""

import math
from typing import Annotated, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from covey.core.policy.contract import PolicyContract, Source
from covey.core.values import Name, Value

FILE = "description.toml"
MAX_EPISODE_STEPS = 100_000


def _rising(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


Range: TypeAlias = Annotated[tuple[float, float], AfterValidator(_rising)]
Ranges: TypeAlias = dict[Name, Range]


class Motor(Value):
    """Replaces what the model says of the joints that match. A later entry wins."""

    joints: str = "*"  # a pattern, as in a shell
    stiffness: PositiveFloat | None = None  # N m/rad, or N/m for a slide
    damping: NonNegativeFloat | None = None
    torque_limit: PositiveFloat | None = None
    armature: NonNegativeFloat | None = None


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
    commands: dict[Name, Annotated[tuple[Range, ...], Field(min_length=1)]] = Field(
        default_factory=dict
    )
    clocks: dict[Name, PositiveFloat] = Field(default_factory=dict)  # in Hz; a sine and a cosine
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
        if any(actuator.scale == 0 for actuator in self.contract.actuators):
            raise ValueError("an actuator's scale cannot be zero")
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

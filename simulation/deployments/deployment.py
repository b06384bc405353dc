"""What a policy's configuration says about its robot, in the terms of a description."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict

from covey.core.errors import InputError

T = TypeVar("T")

Table: TypeAlias = dict[str, Any]
"""A table of description.toml, which is checked when the file is read back."""

# Forward, sideways and turning, for a configuration that gives no ranges.
USUAL_COMMAND = (-0.5, 1.0), (-0.3, 0.3), (-0.5, 0.5)


class Settings(BaseModel):
    """A part of another project's file. Keys that Covey has no use for are ignored."""

    model_config = ConfigDict(
        frozen=True, extra="ignore", allow_inf_nan=False, arbitrary_types_allowed=True
    )


@dataclass
class DeploymentConfig:
    """Filled in by a reader. `assumed` says in a sentence each thing that its file did not."""

    project: str
    control_hz: float
    timestep_s: float | None = None
    actuators: list[Table] = field(default_factory=list)  # in the policy's order
    default_pose: dict[str, float] = field(default_factory=dict)  # by joint
    held: list[Table] = field(default_factory=list)
    observation: list[Table] = field(default_factory=list)
    command: Sequence[tuple[float, float]] | None = None
    clocks: dict[str, float | Table] = field(default_factory=dict)
    height_scans: dict[str, Table] = field(default_factory=dict)
    assumed: list[str] = field(default_factory=list)

    @property
    def joints(self) -> list[str]:
        return [actuator["name"] for actuator in self.actuators]

    def note_unread(self, fields: Table, known: Collection[str]) -> None:
        """A key that someone added may be one that their controller acts on."""
        if unread := [str(key) for key in fields if key not in known]:
            self.assumed.append(
                f"These keys change nothing, for Covey does not read them: {', '.join(unread)}."
            )

    def assume_command(self) -> None:
        self.command = USUAL_COMMAND
        self.assumed.append(
            "Commands are -0.5 to 1 m/s forward, to 0.3 m/s sideways and to 0.5 rad/s: "
            "the file has no ranges."
        )


def one_each(values: float | Sequence[T], count: int, key: str, things: str) -> list[Any]:
    """A value for each of `count` things, from a list of them or from one number for all."""
    if not isinstance(values, Sequence):
        return [values] * count
    if len(values) != count:
        raise InputError(f"{key} has {len(values)} values for {count} {things}; correct it")
    return list(values)

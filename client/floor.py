"""The least privacy that a robot accepts, whatever its server asks."""

from typing import Literal

from pydantic import Field

from covey.core.spend import Mode, Unit
from covey.core.values import Value


class Floor(Value):
    """`epsilon` and `delta` bound all that one unit ever spends, over every run."""

    unit: Unit = "episode"
    epsilon: float = Field(default=8.0, ge=1e-3, le=1000)
    delta: float = Field(default=1e-5, ge=1e-12, le=0.01)
    modes: tuple[Mode | Literal["none"], ...] = ("distributed", "local")
    smallest_cohort: int = Field(default=10, ge=1)  # under a secure sum
    colluders: int = Field(default=2, ge=0)  # that the noise must allow for

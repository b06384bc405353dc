"""The privacy that a training run spent, in the form that every report shows."""

from typing import Literal, TypeAlias

from covey.core.values import Value

Mode: TypeAlias = Literal["distributed", "local", "central"]
Unit: TypeAlias = Literal["episode", "robot"]


class Spend(Value):
    """Enough to recompute epsilon: `releases` Gaussian mechanisms with this noise multiplier."""

    mode: Mode
    unit: Unit
    epsilon: float
    delta: float
    noise_multiplier: float
    releases: int
    sample_rate: float = 1.0  # Covey claims no amplification by sampling

    def __str__(self) -> str:
        return (
            f"epsilon {self.epsilon:g}, delta {self.delta:g} for each {self.unit}, "
            f"{self.mode} noise"
        )

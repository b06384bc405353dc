"""The privacy that runs spent, in the forms that every report shows."""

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


class Composed(Value):
    """The guarantee of several runs together, such as all those that a policy descends from."""

    runs: int
    epsilon: float | None = None  # none if there is no run, or one had no privacy
    delta: float | None = None
    unit: Unit | None = None  # the robot only if that was the unit of every run
    episode_epsilon: float | None = None  # where the unit is the robot, this one is larger
    without_privacy: bool = False  # one of the runs gave no guarantee
    refined_by_clips: bool = False  # the policy or an ancestor; no epsilon covers clips

    @property
    def bound(self) -> str:
        if self.without_privacy:
            return "no bound, because it includes work without privacy"
        if self.epsilon is None:
            return "no private training"
        text = f"epsilon {self.epsilon:g}, delta {self.delta:g} for each {self.unit}"
        if self.unit == "robot":
            text += f" (epsilon {self.episode_epsilon:g} for each episode)"
        return text if self.runs == 1 else f"{text}, at most, over {self.runs} runs"

    def __str__(self) -> str:
        if self.refined_by_clips:
            return f"{self.bound}; refined on clips, which no epsilon covers"
        return self.bound

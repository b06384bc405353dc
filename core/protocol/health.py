"""What a robot tells of its work, with consent to monitoring: a day's sums, and safety events."""

from collections.abc import Sequence
from datetime import date
from typing import Annotated, Self

from pydantic import Field, model_validator

from covey.core.values import Digest, Name, WireMessage

REVERTED = "reverted"  # the kind of incident when a robot gave up a release by itself
MOST_KINDS = 32

Count = Annotated[int, Field(ge=0, le=10**9)]


class FailureCount(WireMessage, wire_name="Failure"):
    kind: Annotated[Name, 1]  # of event
    episodes: Annotated[int, 2] = Field(ge=1, le=10**9)


class ShadowReport(WireMessage, wire_name="Shadowing"):
    """What a second policy would have done with the same observations."""

    policy_sha256: Annotated[Digest, 1]
    episodes: Annotated[Count, 2] = 0
    steps: Annotated[Count, 3] = 0  # in which no operator acted
    agreed: Annotated[Count, 4] = 0  # of those, with the running policy
    faults: Annotated[Count, 5] = 0  # episodes in which it raised an error, or gave no number
    closer: Annotated[Count, 6] = 0  # episodes in which it was the nearer to the operator
    further: Annotated[Count, 7] = 0

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.agreed > self.steps or self.faults + self.closer + self.further > self.episodes:
            raise ValueError("a part is greater than its whole")
        return self

    @classmethod
    def total(cls, parts: Sequence[Self]) -> Self:
        """Of one policy. A fleet's sum may pass the limits of one report."""
        names = cls.model_fields.keys() - {"policy_sha256"}
        return parts[0].model_copy(
            update={name: sum(getattr(part, name) for part in parts) for name in names}
        )

    @property
    def agreement(self) -> float | None:
        return self.agreed / self.steps if self.steps else None

    def __str__(self) -> str:
        agreement = "saw no step without an operator"
        if self.agreement is not None:
            agreement = f"agreed in {self.agreement:.0%} of steps"
        return (
            f"the shadow {agreement}, was nearer the operator in {self.closer} "
            f"episodes and further in {self.further}, and had faults in {self.faults}"
        )


class HealthReport(WireMessage, wire_name="HealthReport"):
    """One day's sums under one policy. A success is an episode that needed no operator."""

    day: Annotated[date, 1]
    policy_sha256: Annotated[Digest, 2]
    episodes: Annotated[int, 3] = Field(ge=1, le=10**9)
    successes: Annotated[Count, 4]
    falls: Annotated[Count, 5]
    interventions: Annotated[Count, 6] = 0  # times that an operator took over
    energy_j: Annotated[float | None, 7] = Field(default=None, ge=0, le=1e12)  # an episode's mean
    failures: Annotated[tuple[FailureCount, ...], 8] = Field(default=(), max_length=MOST_KINDS)
    shadow: Annotated[ShadowReport | None, 9] = None

    @model_validator(mode="after")
    def _counts_agree(self) -> Self:
        if self.successes + self.falls > self.episodes:
            raise ValueError("more successes and falls than episodes")
        parts = [failure.episodes for failure in self.failures]
        if max([*parts, self.shadow.episodes if self.shadow else 0]) > self.episodes:
            raise ValueError("a part has more episodes than the day")
        if len({failure.kind for failure in self.failures}) < len(self.failures):
            raise ValueError("a kind of failure is listed twice")
        return self


class Incident(WireMessage, wire_name="Incident"):
    """A critical event, or "reverted" for a release that the robot gave up. It leaves at once."""

    day: Annotated[date, 1]
    policy_sha256: Annotated[Digest, 2]
    kind: Annotated[Name, 3]

"""What the release keys say about a policy. It holds nothing from people's homes."""

from datetime import date
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from covey.core.policy.contract import PolicyContract
from covey.core.policy.spend import Spend
from covey.core.values import Digest, Value


class Range(Value):
    """The least and the greatest of each observation or action value, as the contract has them."""

    low: tuple[float, ...]
    high: tuple[float, ...]


class Total(Value):
    """Episodes that succeeded under the parent, and under this policy."""

    group: str
    episodes: int
    before: int
    after: int


class FleetTotals(Value):
    """What stands in for a simulator. A score is a mean error on recorded episodes."""

    score_before: float | None
    score_after: float | None
    shadow_robots: int
    shadow_episodes: int | None  # None for so few robots that it would be their own figure

    def __str__(self) -> str:
        text, episodes = "no open-loop error", self.shadow_episodes
        if self.score_before is not None and self.score_after is not None:
            text = f"an open-loop error of {self.score_after:.3g}, from {self.score_before:.3g}"
        if not self.shadow_robots:
            return text
        count = f", {episodes} episodes" if episodes else ""
        return f"{text}, and shadow running ({self.shadow_robots} robots{count})"


class Evidence(Value):
    """The dossier stays on the server, where it can be erased. The commitment binds it."""

    basis: Literal["simulation", "fleet"]
    gates: dict[str, bool]
    totals: tuple[Total, ...]
    commitment: Digest | None
    fleet: FleetTotals | None = None

    @property
    def rests_on(self) -> str:
        if self.basis == "simulation":
            return (
                f"{sum(total.episodes for total in self.totals)} simulated episodes in closed loop"
            )
        return f"no closed-loop test: only {self.fleet or 'reports from the fleet'}"


class Manifest(Value):
    format: Literal[1] = 1
    version: PositiveInt
    parent: PositiveInt | None
    day: date
    hardware: tuple[str, ...]  # the models that may run it
    policy_sha256: Digest
    privacy: Spend | None = None  # of the federated training that made it
    ancestors_privacy: tuple[Spend | None, ...] = ()  # newest first; None trained without
    refined_by_clips: bool = False  # this policy or an ancestor; clips lie outside the epsilon
    gated_by_clips: bool = False  # likewise
    overridden: bool = False  # released without passing its gates
    shadow_only: bool = False  # it may propose, and never act
    evidence: Evidence | None = None
    certified: Range | None = None
    contract: PolicyContract

    @property
    def standing(self) -> str:
        """How it came to be signed."""
        if self.shadow_only or self.overridden:
            return "shadow only" if self.shadow_only else "overridden"
        if self.evidence is None:
            return "none ran"
        return "passed, no closed loop" if self.evidence.basis == "fleet" else "passed"

    @property
    def clips_use(self) -> str:
        is_used = {"refined": self.refined_by_clips, "gated": self.gated_by_clips}
        uses = " and ".join(use for use in is_used if is_used[use])
        return f"{uses} it or an ancestor" if uses else "none"

    @property
    def servos(self) -> str:
        """How the controller must drive the joints, in brief."""
        actuators = self.contract.actuators
        modes = " and ".join(dict.fromkeys(actuator.control for actuator in actuators))
        gains = []
        for gain in "stiffness", "damping":
            if values := sorted({getattr(actuator, gain) for actuator in actuators} - {None}):
                up_to = f" to {values[-1]:g}" if len(values) > 1 else ""
                gains.append(f"{gain} {values[0]:g}{up_to}")
        return f"{modes} control, with {' and '.join(gains) or 'no stated gains'}"

    @model_validator(mode="after")
    def _range_fits(self) -> Self:
        size = self.contract.observation_size
        if self.certified and not len(self.certified.low) == len(self.certified.high) == size:
            raise ValueError(f"the certified range needs {size} values on each side")
        return self

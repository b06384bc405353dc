"""What a validation found, in brief. It needs no simulator."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from covey.core.policy.manifest import FleetTotals
from covey.core.values import Digest, Value

Group: TypeAlias = Literal["home", "site", "field", "edge", "required"]
MAIN_GROUPS = "home", "site"  # the robot's own scenarios; "home" is the nominal one


class SuccessComparison(Value):
    """Two policies on the same episodes. `won` and `lost` count those that only one passed."""

    name: str
    group: Group
    episodes: int
    before: int
    won: int
    lost: int

    @property
    def after(self) -> int:
        return self.before + self.won - self.lost


class Gate(Value):
    name: str
    passed: bool
    detail: str


class Success(Value):
    """Shares of episodes in closed loop, with no operator. `episodes` counts those at the sites."""

    before: float
    after: float
    flat_after: float
    episodes: int

    def __str__(self) -> str:
        return (
            f"{self.before:.1%} -> {self.after:.1%} over {self.episodes} episodes at the sites; "
            f"{self.flat_after:.1%} in the nominal scenario"
        )


class Certified(Value):
    """The least and the greatest of each observation value, over the episodes that succeeded."""

    low: tuple[float, ...]
    high: tuple[float, ...]


class Validation(Value):
    """The verdict, which outlives any erasure. It holds totals, and nothing of any one clip.

    With the basis "fleet" there was no simulator, so the fields that describe one are None.
    """

    format: Literal[1] = 1
    basis: Literal["simulation", "fleet"] = "simulation"
    candidate_sha256: Digest
    current_sha256: Digest
    scenarios_sha256: Digest | None = None  # without those from clips, which `commitment` binds
    assets_sha256: Digest | None = None
    simulator: str | None = None
    comparisons: tuple[SuccessComparison, ...] = ()  # nominal, at each site and from clips
    gates: tuple[Gate, ...]
    fleet: FleetTotals | None = None  # with that basis
    certified: Certified | None = None  # None if no episode succeeded
    inference_ms: float | None = None  # measured, so a seed does not reproduce it
    commitment: Digest | None = None  # SHA-256 of a salt and the dossier's JSON, once it is stored

    @property
    def passed(self) -> bool:
        return bool(self.gates) and all(gate.passed for gate in self.gates)

    @property
    def failed(self) -> list[str]:
        return [gate.name for gate in self.gates if not gate.passed]

    @property
    def success(self) -> Success:
        nominal, sites = pooled(self.comparisons, "home"), pooled(self.comparisons, "site")
        return Success(
            before=sites.before / max(sites.episodes, 1),
            after=sites.after / max(sites.episodes, 1),
            flat_after=nominal.after / max(nominal.episodes, 1),
            episodes=sites.episodes,
        )

    @property
    def used_clips(self) -> bool:
        return any(comparison.group == "field" for comparison in self.comparisons)


def pooled(comparisons: Sequence[SuccessComparison], group: Group) -> SuccessComparison:
    members = [comparison for comparison in comparisons if comparison.group == group]
    sums = {
        field: sum(getattr(comparison, field) for comparison in members)
        for field in ("episodes", "before", "won", "lost")
    }
    return SuccessComparison(name=group, group=group, **sums)

"""What a validation found, and the gates that judge it. It needs no simulator."""

from collections.abc import Sequence
from typing import Literal

from scipy.special import bdtr

from covey.core.values import Digest, Value

HOME_MARGIN = 0.025
SIGNIFICANCE = 0.05


class Comparison(Value):
    """Two policies on the same episodes. `won` and `lost` count those that only one passed."""

    name: str
    group: Literal["home", "site", "field"]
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
            f"{self.flat_after:.1%} on flat ground"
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
    scenarios_sha256: Digest | None = (
        None  # without those from clips, which only `commitment` binds
    )
    assets_sha256: Digest | None = None
    simulator: str | None = None
    comparisons: tuple[Comparison, ...] = ()
    gates: tuple[Gate, ...]
    certified: Certified | None = None  # None if no episode succeeded
    commitment: Digest | None = None  # SHA-256 of a salt and the dossier's JSON, once it is stored

    @property
    def passed(self) -> bool:
        return bool(self.gates) and all(gate.passed for gate in self.gates)

    @property
    def success(self) -> Success:
        home, sites = pooled(self.comparisons, "home"), pooled(self.comparisons, "site")
        return Success(
            before=sites.before / sites.episodes,
            after=sites.after / sites.episodes,
            flat_after=home.after / home.episodes,
            episodes=sites.episodes,
        )

    @property
    def used_clips(self) -> bool:
        return any(each.group == "field" for each in self.comparisons)


def pooled(
    comparisons: Sequence[Comparison], group: Literal["home", "site", "field"]
) -> Comparison:
    sums = {
        field: sum(getattr(each, field) for each in comparisons if each.group == group)
        for field in ("episodes", "before", "won", "lost")
    }
    return Comparison(name=group, group=group, **sums)


def gates(comparisons: Sequence[Comparison]) -> tuple[Gate, ...]:
    """A gate with no episodes fails. Only the field's is left out when there are no clips."""
    home, sites, field = (pooled(comparisons, group) for group in ("home", "site", "field"))
    each_site = [each for each in comparisons if each.group == "site"]
    worse = [
        each.name
        for each in each_site
        if _chance(each.lost, each.won) < SIGNIFICANCE / len(each_site)
    ]
    found = [
        Gate(
            name="No worse at home",
            passed=home.episodes > 0 and home.lost - home.won <= HOME_MARGIN * home.episodes,
            detail=_tally(home),
        ),
        Gate(
            name="Better over all sites",
            passed=_chance(sites.won, sites.lost) < SIGNIFICANCE,
            detail=f"{_tally(sites)}; sign test p = {_chance(sites.won, sites.lost):.2g}",
        ),
        Gate(
            name="No site worse",
            passed=bool(each_site) and not worse,
            detail=f"shown to be worse: {', '.join(worse) or 'none'}",
        ),
    ]
    if field.episodes:
        name = "No worse in conditions fitted to clips"
        found.append(Gate(name=name, passed=field.won >= field.lost, detail=_tally(field)))
    return tuple(found)


def _chance(more: int, fewer: int) -> float:
    """That a fair coin would favour one side this much."""
    return float(bdtr(fewer, more + fewer, 0.5))


def _tally(each: Comparison) -> str:
    return f"{each.before} to {each.after} of {each.episodes} (won {each.won}, lost {each.lost})"

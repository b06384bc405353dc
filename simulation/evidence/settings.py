"""The `[validation]` table of fleet.toml."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveFloat

from covey.core.errors import InputError
from covey.core.system.files import check, load_toml
from covey.core.values import Label, Value

MOST_EPISODES = 10_000

_Margin = Annotated[float, Field(gt=0, lt=1)]
_Per100 = Annotated[float, Field(gt=0, le=100)]


class ValidationSettings(Value):
    """A margin is the loss against the current policy that the evidence must rule out."""

    episodes: int = Field(default=60, ge=1, le=MOST_EPISODES)  # in each nominal or site scenario
    edge_episodes: int = Field(default=20, ge=1, le=MOST_EPISODES)  # in each edge case
    scenarios: tuple[Path, ...] = ()  # files or folders, from the fleet directory

    must_improve: bool = True  # false lets a policy pass that is only no worse
    home_margin: _Margin = 0.08  # the loss of success to rule out, in each nominal scenario
    site_margin: _Margin = 0.15  # the same, at each site
    edge_margin: _Margin = 0.10  # the same, over all edge cases
    intervention_margin: _Per100 = 20.0  # more interventions in 100 tasks, in each scenario
    interventions_per_100: dict[Label, _Per100] = Field(default_factory=dict)  # a budget by name

    power_ratio: PositiveFloat = 1.5  # the most power, as a multiple of the current policy's
    jerk_ratio: PositiveFloat = 1.25  # the same for the jerk of the targets
    torque_ratio: PositiveFloat = 1.15  # the same for the hardest-worked joint's torque
    saturation_margin: _Margin = 0.02  # the share of steps at a torque limit may rise by this
    power_w: PositiveFloat | None = None  # a limit in place of power_ratio
    jerk: PositiveFloat | None = None  # a limit in place of jerk_ratio
    torque_nm: PositiveFloat | None = None  # a limit in place of torque_ratio
    inference_ms: PositiveFloat | None = None  # the limit for one step; else half a control step

    search_episodes: int = Field(default=40, ge=0, le=1000)  # at each end of a certified range
    certified_success: _Margin = 0.8  # the success that must be shown there
    failures: int = Field(default=10, ge=0, le=1000)  # the most that are shrunk
    animations: int = Field(default=3, ge=0, le=20)  # the most failures that are drawn
    counterfactuals: int = Field(default=10, ge=0, le=1000)  # the most clips that are replayed

    score_margin: _Margin = 0.1  # no simulator: the rise in error to rule out, as a share of it
    beat_holding: bool = Field(default=True, exclude_if=bool)  # the same: a clone must err less
    shadow_robots: int = Field(default=5, ge=3, le=10**6)  # no simulator: that must shadow it
    shadow_episodes: int = Field(default=100, ge=1, le=10**9)  # the same, over all of them
    shadow_agreement: float = Field(default=0.5, ge=0, lt=1)  # the same: the least share of steps

    def with_episodes(self, episodes: int | None) -> Self:
        return self.model_validate(dict(self) | {"episodes": episodes or self.episodes})


def read_table(path: Path) -> ValidationSettings:
    """The `[validation]` table of any TOML file. Its paths start at the file's folder."""
    if (table := load_toml(path).get("validation")) is None:
        raise InputError(f"{path}: has no [validation] table; put the settings under one")
    settings = check(ValidationSettings, table, path)
    paths = tuple(path.parent / scenario for scenario in settings.scenarios)
    return settings.model_copy(update={"scenarios": paths})

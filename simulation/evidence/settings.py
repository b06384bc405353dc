"""The `[validation]` table of fleet.toml."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, PositiveFloat

from covey.core.errors import InputError
from covey.core.files import check, load_toml
from covey.core.values import Label, Value

MOST_EPISODES = 10_000

_Margin = Annotated[float, Field(gt=0, lt=1)]
_Per100 = Annotated[float, Field(gt=0, le=100)]


class ValidationSettings(Value):
    """A margin is the loss against the current policy that the evidence must rule out."""

    episodes: int = Field(default=60, ge=1, le=MOST_EPISODES)  # at home and at each site
    edge_episodes: int = Field(default=20, ge=1, le=MOST_EPISODES)  # in each edge case
    scenarios: tuple[Path, ...] = ()  # files or folders, from the fleet directory

    must_improve: bool = True
    home_margin: _Margin = 0.08
    site_margin: _Margin = 0.15
    edge_margin: _Margin = 0.10
    intervention_margin: _Per100 = 20.0
    interventions_per_100: dict[Label, _Per100] = Field(default_factory=dict)  # by kind of site

    power_ratio: PositiveFloat = 1.25
    jerk_ratio: PositiveFloat = 1.25
    torque_ratio: PositiveFloat = 1.15
    saturation_margin: _Margin = 0.02
    power_w: PositiveFloat | None = None  # each of these three takes the place of its ratio
    jerk: PositiveFloat | None = None
    torque_nm: PositiveFloat | None = None
    inference_ms: PositiveFloat | None = None  # else half a control step

    search_episodes: int = Field(default=40, ge=0, le=1000)  # at each end of a certified range
    certified_success: _Margin = 0.8
    failures: int = Field(default=10, ge=0, le=1000)  # the most that are shrunk
    animations: int = Field(default=3, ge=0, le=20)
    counterfactuals: int = Field(default=10, ge=0, le=1000)  # clips

    def with_episodes(self, episodes: int | None) -> Self:
        return self.model_validate(dict(self) | {"episodes": episodes or self.episodes})


def read_table(path: Path) -> ValidationSettings:
    """The `[validation]` table of any TOML file. Its paths start at the file's folder."""
    if (table := load_toml(path).get("validation")) is None:
        raise InputError(f"{path}: has no [validation] table; put the settings under one")
    settings = check(ValidationSettings, table, path)
    paths = tuple(path.parent / each for each in settings.scenarios)
    return settings.model_copy(update={"scenarios": paths})

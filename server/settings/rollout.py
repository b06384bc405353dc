"""The [rollout] table of fleet.toml. A rollout keeps the rules that it began with."""

import math
from enum import StrEnum
from typing import Literal, Self

from pydantic import Field, model_validator

from covey.core.text.names import among
from covey.core.values import Label, Name, Value


class Stage(StrEnum):
    SHADOW = "shadow"
    CANARY = "canary"
    BETA = "beta"
    PRODUCTION = "production"
    ROLLED_BACK = "rolled back"
    SHADOWED = "shadowed"  # the end of a rollout that was to go no further


TRIALS = Stage.SHADOW, Stage.CANARY, Stage.BETA


class StageRules(Value):
    robots: int = Field(default=2, ge=1, le=10**6)  # the fewest robots in the stage
    share: float = Field(default=0.1, ge=0, le=1)  # of the release's robots, if that is more
    hours: float = Field(default=24.0, ge=0, le=24 * 60)  # the least that it lasts
    days: int = Field(default=3, ge=1, le=60)  # in which it can pass, with one analysis each
    approval: bool = False  # a person must agree before it ends

    def size(self, audience: int) -> int:
        return max(self.robots, math.ceil(round(self.share * audience, 6)))


class Canary(StageRules):
    share: float = Field(default=0.0, ge=0, le=0.5)  # of the release's robots, if that is more
    margin: float = Field(default=0.30, gt=0, lt=1)  # the loss of success that it must rule out
    sites: tuple[Label, ...] = ()  # that the canaries come from, if not all


class Beta(StageRules):
    share: float = Field(default=0.1, ge=0, le=0.5)  # of the release's robots, if that is more
    days: int = Field(default=7, ge=1, le=60)  # in which it can pass, with one analysis each
    margin: float = Field(default=0.10, gt=0, lt=1)  # the loss of success that it must rule out


class Shadow(StageRules):
    always: bool = False  # every rollout begins with a shadow
    agreement: float = Field(default=0.0, ge=0, le=1)  # in a lower share of steps is a concern


class Production(Value):
    margin: float = Field(default=0.30, gt=0, le=1)  # a greater loss rolls a new release back
    days: int = Field(default=14, ge=0, le=366)  # for which a release counts as new


class Rules(Value):
    format: Literal[1] = 1
    shadow: Shadow = Shadow()
    canary: Canary = Canary()
    beta: Beta = Beta()
    production: Production = Production()
    spared_sites: tuple[Label, ...] = ()  # they get a release only in production
    routine_events: tuple[Name, ...] = ()  # critical events that are judged by their rate
    energy_margin: float = Field(default=0.2, gt=0)  # a greater rise in energy is a concern
    history_days: int = Field(default=14, ge=1, le=366)  # of reports that make a robot's past
    patience_days: float = Field(default=7.0, ge=0, le=366)  # that it waits for a person

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if both := [site for site in self.spared_sites if among(site, self.canary.sites)]:
            raise ValueError(f"{min(both)} is in both spared_sites and canary.sites; choose one")
        return self

    def of(self, stage: Stage) -> StageRules:
        return self.shadow if stage is Stage.SHADOW else self.judged(stage)

    def judged(self, stage: Stage) -> Canary | Beta:
        return self.canary if stage is Stage.CANARY else self.beta

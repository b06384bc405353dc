"""Whom a rollout is for, which robots try it, and whether they can give enough evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from sqlalchemy import Connection, func, select

from covey.core.errors import InputError, RefusedError
from covey.core.release_file.compatibility import FIRST_PROTOCOL
from covey.core.text.names import alike, among
from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.robots.selection import Selection
from covey.server.settings.rollout import Rules, Stage
from covey.server.signing import catalogue
from covey.server.staging import production, record, reports
from covey.server.staging.canary_selection import CanaryCandidate, pick
from covey.server.staging.evidence import past_days, policies
from covey.server.staging.interim_analysis import LEAST_CONTROLS, Tally, chance
from covey.server.staging.record import Rollout
from covey.server.storage.tables.rollout import rollouts

_LIKELY = 0.5
_SHARES = 0.15, 0.2, 0.3, 0.4, 0.5  # that are tried, for a remedy


class PowerAnalysis(Value):
    """How likely a stage is to pass an equally good policy, if robots work as they have."""

    stage: Stage
    robots: int
    controls: int
    chance: float  # that it passes within the stage's days
    days: int | None  # by which it has more likely passed than not
    warning: str | None


@dataclass(frozen=True)
class CandidatePool:
    """The monitored robots that run the release's parent."""

    rollout: Rollout
    policy_sha256: str
    audience: int
    candidates: list[CanaryCandidate]
    past: Tally
    outdated: int  # robots that it would be for, if their software could run it

    def pick(self, stage: Stage, already: list[str]) -> list[str]:
        seed = f"{self.policy_sha256} {self.rollout.id}"
        return pick(self.rollout.rules, stage, self.candidates, self.audience, seed, already)

    def require_enough(self, stage: Stage) -> list[str]:
        """Give the robots of a rollout's first stage, or refuse if they are too few."""
        robots, least = self.pick(stage, []), self.rollout.rules.of(stage).robots
        if len(robots) < least:
            upgrade = f"upgrade Covey on the {self.outdated} that are too old for it, "
            raise RefusedError(
                f"the {stage} stage needs {least} robots with consent to monitoring, and can have "
                f"{len(robots)} of the {self.audience} that release {self.rollout.version} is for; "
                f"{upgrade if self.outdated else ''}record more consent, "
                f"or change [rollout.{stage}] in fleet.toml"
            )
        return robots

    def power_analyses(self) -> list[PowerAnalysis]:
        canaries = self.require_enough(Stage.CANARY)
        return [self._power(Stage.CANARY, canaries), self._power(Stage.BETA, canaries)]

    def _power(self, stage: Stage, canaries: list[str]) -> PowerAnalysis:
        stage_rules, robots = self.rollout.rules.judged(stage), self.pick(stage, canaries)
        chances = [self._chance(stage, robots, days) for days in range(1, stage_rules.days + 1)]
        days = next((day for day, value in enumerate(chances, 1) if value >= _LIKELY), None)
        warning = None
        if days is None:
            warning = (
                f"{stage} cannot be expected to rule out a loss of "
                f"{100 * stage_rules.margin:.0f} points: with {len(robots)} robots for "
                f"{stage_rules.days} days, an equally good policy passes "
                f"{chances[-1]:.0%} of the time; {self._remedy(stage, canaries)}"
            )
        return PowerAnalysis(
            stage=stage,
            robots=len(robots),
            controls=len(self.candidates) - len(robots),
            chance=chances[-1],
            days=days,
            warning=warning,
        )

    def _remedy(self, stage: Stage, canaries: list[str]) -> str:
        rules, known = self.rollout.rules, int((self.past.episodes > 0).sum())
        stage_rules = rules.judged(stage)
        if known < (least := stage_rules.robots + LEAST_CONTROLS):
            return f"it takes {least} robots that have reported lately, and {known} have"
        for share in _SHARES:
            wider = _with_share(rules, stage, share)
            robots = pick(wider, stage, self.candidates, self.audience, "", canaries)
            if self._chance(stage, robots, stage_rules.days) >= _LIKELY:
                return f"share = {share} in [rollout.{stage}] of fleet.toml would do"
        return f"it takes more reports, or more days or a wider margin in [rollout.{stage}]"

    def _chance(self, stage: Stage, robots: list[str], days: int) -> float:
        trying = np.isin([candidate.name for candidate in self.candidates], robots)
        return chance(self.rollout.rules, stage, self.past, trying, days)


def proposed(
    fleet: Fleet, connection: Connection, version: int, sites: Sequence[str], *, shadow_only: bool
) -> Rollout:
    """Check that the release may be rolled out now, and give the rollout, which is not stored."""
    manifest = catalogue.manifest_of(connection, version)
    sites = checked_sites(connection, version, sites)
    catalogue.require_approved(connection, version)
    if step := record.current(connection):
        raise RefusedError(f"release {step.version} is still in {step.stage}")
    selection = catalogue.selection_of(connection, version)
    scope = Selection(sites=sites or selection.sites, hardware=selection.hardware)
    running = production.in_production(connection, scope)
    if running and running.version == version:
        raise RefusedError(f"release {version} is in production already")
    if manifest.parent != (running and running.version):
        raise RefusedError(
            f"release {version} was not validated against the one in production; "
            "validate its policy again, and sign it as a new release"
        )
    rules = fleet.settings.rollout
    _check_listed_sites(connection, rules)
    rollout = Rollout(
        id=(connection.scalar(select(func.max(rollouts.c.id))) or 0) + 1,
        version=version,
        began=fleet.clock.now(),
        sites=sites,
        shadow_only=shadow_only or manifest.shadow_only,
        rules=rules,
    )
    if not manifest.shadow_only or (fleet.settings.simulated_as and not fleet.contract.cameras):
        return rollout
    # Its dossier rests on these robots, and some of them will have no takeover.
    audience = production.rollout_audience(connection, rollout)
    wanted = 2 * fleet.settings.validation.shadow_robots / max(len(audience), 1)
    share = max(rules.shadow.share, min(wanted, 1.0))
    return rollout.model_copy(update={"rules": _with_share(rules, Stage.SHADOW, share)})


def _with_share(rules: Rules, stage: Stage, share: float) -> Rules:
    stage_rules = rules.of(stage).model_copy(update={"share": share})
    return rules.model_copy(update={stage.value: stage_rules})


def _check_listed_sites(connection: Connection, rules: Rules) -> None:
    """A site that is misspelt in the settings would be spared nothing."""
    sites = sorted({robot.site for robot in roster.enrolled(connection)})
    for key, listed in ("spared_sites", rules.spared_sites), ("canary.sites", rules.canary.sites):
        if unknown := [site for site in listed if not among(site, sites)]:
            raise InputError(
                f"fleet.toml: rollout.{key} lists {unknown[0]!r}, where no robot works; "
                f"correct or remove it. The fleet's sites are: {', '.join(sites[:20]) or 'none'}"
            )


def checked_sites(connection: Connection, version: int, sites: Sequence[str]) -> tuple[str, ...]:
    catalogue.manifest_of(connection, version)
    audience = production.audience(connection, version) if sites else []
    known_sites = sorted({robot.site for robot in audience})
    for site in sites:
        if not among(site, known_sites):
            some = ", ".join(known_sites[:20]) or "none"
            raise InputError(f"release {version} is for no site {site!r}; its sites are: {some}")
    return tuple(sorted({alike(site, known_sites)[0] for site in sites}))


def pool(connection: Connection, rollout: Rollout, now: datetime) -> CandidatePool:
    old, new = policies(connection, rollout.version)
    parent = catalogue.manifest_of(connection, rollout.version).parent
    audience, live = production.rollout_audience(connection, rollout), record.live(connection)
    able = reports.monitored(connection, now) - reports.reverted(connection, new)
    protocol = catalogue.protocols(connection)[rollout.version]
    robots = [
        robot
        for robot in audience
        if robot.name in able
        and (robot.protocol or FIRST_PROTOCOL) >= protocol  # before a check-in, it may be old
        and (own := record.serving(live, robot))
        and own.version == parent
    ]
    names = [robot.name for robot in robots]
    past = reports.summed(connection, now, names, past_days(connection, rollout, now), old)
    candidates = [
        CanaryCandidate(robot.name, robot.site, successes / episodes if episodes else None)
        for robot, successes, episodes in zip(robots, past.successes, past.episodes, strict=True)
    ]
    outdated = production.outdated(connection, rollout)
    return CandidatePool(rollout, new, len(audience), candidates, past, len(outdated))

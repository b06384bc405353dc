"""Whom a rollout is for, which robots try it, and whether they can give enough evidence."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np
from sqlalchemy import Connection, func, select

from covey.core.errors import InputError, RefusedError
from covey.core.protocol.health import REVERTED
from covey.core.text.names import alike, among
from covey.core.values import Value
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.robots.selection import Selection
from covey.server.settings.rollout import Rules, Stage
from covey.server.signing import catalogue
from covey.server.signing.catalogue import require_approved
from covey.server.staging import production, record, reports
from covey.server.staging.canary_selection import CanaryCandidate, pick
from covey.server.staging.evidence import past_days, policies
from covey.server.staging.interim_analysis import LEAST_CONTROLS, Tally, chance
from covey.server.staging.record import Rollout
from covey.server.storage.tables.rollout import incidents, rollouts

_LIKELY = 0.5
_SHARES = 0.15, 0.2, 0.3, 0.4, 0.5  # that are tried, for a remedy


class PowerAnalysis(Value):
    """For a policy that is just as good as the old one, if robots work as they have."""

    stage: Stage
    robots: int
    controls: int
    chance: float  # that it passes within the stage's days
    days: int | None  # by which it has more likely passed than not
    warning: str | None


@dataclass(frozen=True)
class Pool:
    """The monitored robots that run the release's parent."""

    rollout: Rollout
    policy_sha256: str
    audience: int
    candidates: list[CanaryCandidate]
    past: Tally

    def pick(self, stage: Stage, already: list[str]) -> list[str]:
        lot = f"{self.policy_sha256} {self.rollout.id}"
        return pick(self.rollout.rules, stage, self.candidates, self.audience, lot, already)

    def first(self, stage: Stage) -> list[str]:
        """Refuses a stage that has too few robots."""
        robots, least = self.pick(stage, []), self.rollout.rules.of(stage).robots
        if len(robots) < least:
            raise RefusedError(
                f"the {stage} stage needs {least} robots with consent to monitoring, and can have "
                f"{len(robots)} of the {self.audience} that release {self.rollout.version} is for; "
                f"record more consent, or change [rollout.{stage}] in fleet.toml"
            )
        return robots

    def power_analyses(self) -> list[PowerAnalysis]:
        canaries = self.first(Stage.CANARY)
        return [self._power(Stage.CANARY, canaries), self._power(Stage.BETA, canaries)]

    def _power(self, stage: Stage, canaries: list[str]) -> PowerAnalysis:
        stage_rules, robots = self.rollout.rules.judged(stage), self.pick(stage, canaries)
        chances = [self._chance(stage, robots, days) for days in range(1, stage_rules.days + 1)]
        days = next(
            (day for day, stage_chance in enumerate(chances, 1) if stage_chance >= _LIKELY), None
        )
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
            wider = rules.model_copy(
                update={stage.value: stage_rules.model_copy(update={"share": share})}
            )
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
    manifest, sites = (
        catalogue.manifest_of(connection, version),
        checked_sites(connection, version, sites),
    )
    require_approved(connection, version)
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
    _check_listed_sites(connection, rules := fleet.settings.rollout)
    if manifest.shadow_only and not fleet.settings.simulated_as:
        # Its dossier rests on these robots, and some of them will have no takeover.
        audience = [
            robot
            for robot in production.audience(connection, version)
            if among(robot.site, sites or (robot.site,))
        ]
        wanted = 2 * fleet.settings.validation.shadow_robots / max(len(audience), 1)
        wider = rules.shadow.model_copy(update={"share": max(rules.shadow.share, min(wanted, 1.0))})
        rules = rules.model_copy(update={"shadow": wider})
    return Rollout(
        id=(connection.scalar(select(func.max(rollouts.c.id))) or 0) + 1,
        version=version,
        began=fleet.clock.now(),
        sites=sites,
        shadow_only=shadow_only or manifest.shadow_only,
        rules=rules,
    )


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
    known_sites = (
        sorted({robot.site for robot in production.audience(connection, version)}) if sites else []
    )
    for site in sites:
        if not among(site, known_sites):
            some = ", ".join(known_sites[:20]) or "none"
            raise InputError(f"release {version} is for no site {site!r}; its sites are: {some}")
    return tuple(sorted({alike(site, known_sites)[0] for site in sites}))


def pool(connection: Connection, rollout: Rollout, now: datetime) -> Pool:
    version, (old, new) = rollout.version, policies(connection, rollout.version)
    reach = record.audiences(connection).get(rollout.id) or record.ReleaseAudience(
        only=rollout.sites
    )
    audience = [
        robot
        for robot in production.audience(connection, version)
        if reach.holds(robot.site, robot.hardware)
    ]
    live, parent = record.live(connection), catalogue.manifest_of(connection, version).parent
    reverted = select(incidents.c.robot).filter_by(policy_sha256=new, kind=REVERTED)
    able = reports.monitored(connection, now) - set(connection.scalars(reverted))
    robots = [
        robot
        for robot in audience
        if robot.name in able and (own := record.serving(live, robot)) and own.version == parent
    ]
    names = [robot.name for robot in robots]
    past = reports.summed(connection, now, names, past_days(connection, rollout, now), old)
    candidates = [
        CanaryCandidate(robot.name, robot.site, successes / episodes if episodes else None)
        for robot, successes, episodes in zip(robots, past.successes, past.episodes, strict=True)
    ]
    return Pool(rollout, new, len(audience), candidates, past)

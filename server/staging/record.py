"""What is stored of rollouts, and what follows from it: the trial under way, and production."""

from collections import defaultdict
from datetime import datetime
from typing import Literal, TypeAlias

from sqlalchemy import Connection, select

from covey.compliance.consent import decisions
from covey.core.protocol.consent import Purpose
from covey.core.text.names import among
from covey.core.values import Value
from covey.server.robots.roster import Enrolled
from covey.server.robots.selection import Selection
from covey.server.settings.rollout import TRIALS, Rules, Stage
from covey.server.signing import catalogue
from covey.server.staging.interim_analysis import InterimResult
from covey.server.staging.judge import Waiver
from covey.server.storage.tables import rollout as tables
from covey.server.storage.tables.releases import releases

RolloutAction: TypeAlias = Literal["approved", "paused", "resumed"]


class Rollout(Value):
    """One attempt with a release."""

    id: int
    version: int
    began: datetime
    sites: tuple[str, ...]  # empty for all of the release's
    shadow_only: bool
    rules: Rules


class Step(Value):
    """A rollout's entry into a stage."""

    id: int
    rollout: int
    version: int
    stage: Stage
    time: datetime
    robots: int  # that were assigned the release, or taken off it
    reason: str
    sites: tuple[str, ...] = ()  # of a rollback that leaves the others as they are

    @property
    def settled(self) -> bool:
        return self.stage not in TRIALS

    @property
    def ended(self) -> bool:
        """Whether the rollout is over, and gives its release to no robot."""
        return self.stage in (Stage.ROLLED_BACK, Stage.SHADOWED)


class InterimAnalysis(Value):
    number: int
    time: datetime
    finding: InterimResult


class Act(Value):
    """A person's approval, pause or resumption of a rollout."""

    stage: Stage
    kind: RolloutAction
    time: datetime
    by: str | None
    reason: str
    waived: tuple[Waiver, ...] = ()
    in_advance: bool = False  # so it is not the approval that the rules may ask for


class ReleaseAudience(Selection):
    """A release's selection, less the sites that its rollout left out or was taken from."""

    only: tuple[str, ...] = ()
    barred: frozenset[str] = frozenset()
    protocol: int = 1  # the oldest whose robots can run the release

    def serves(self, robot: Enrolled) -> bool:
        return robot.is_in(self) and robot.speaks(self.protocol)

    def includes(self, site: str, hardware: str) -> bool:
        return super().includes(site, hardware) and self.has_site(site)

    def covers(self, other: Selection) -> bool:
        """A release that some sites have lost is still the one to build on, except at those."""
        if not other.sites:
            return super().covers(other) and not self.only
        within = not self.only or all(among(site, self.only) for site in other.sites)
        return super().covers(other) and within and any(map(self.has_site, other.sites))

    def has_site(self, site: str) -> bool:
        return among(site, self.only or (site,)) and not among(site, self.barred)


LiveRollouts: TypeAlias = list[tuple[Step, ReleaseAudience]]


def timeline(connection: Connection, rollout: int | None = None) -> list[Step]:
    query = select(tables.stages).order_by(tables.stages.c.id)
    rows = connection.execute(query if rollout is None else query.filter_by(rollout=rollout))
    return [Step.model_validate(row._asdict()) for row in rows]


def rollout_of(connection: Connection, step: Step) -> Rollout:
    row = connection.execute(select(tables.rollouts).filter_by(id=step.rollout)).one()
    return Rollout.model_validate(row._asdict())


def latest(connection: Connection) -> list[Step]:
    """Where each rollout stands, newest step first."""
    steps = {step.rollout: step for step in timeline(connection) if not step.sites}
    return sorted(steps.values(), key=lambda step: -step.id)


def current(connection: Connection) -> Step | None:
    """The stage that is on trial. There is one at a time."""
    return next((step for step in latest(connection) if not step.settled), None)


def audiences(connection: Connection) -> dict[int, ReleaseAudience]:
    """By rollout."""
    barred, stages = defaultdict(set), tables.stages
    for row in connection.execute(select(stages).filter_by(stage=Stage.ROLLED_BACK)):
        barred[row.rollout].update(row.sites)
    query = select(
        tables.rollouts.c.id, tables.rollouts.c.sites, *releases.c["selection", "protocol"]
    )
    return {
        row.id: ReleaseAudience(
            **row.selection, only=row.sites, barred=frozenset(barred[row.id]), protocol=row.protocol
        )
        for row in connection.execute(query.join(releases))
    }


def live(connection: Connection) -> LiveRollouts:
    """The rollouts in production: narrowest first, and then newest."""
    revoked, by_rollout = catalogue.revoked(connection), audiences(connection)
    rollouts = [
        (step, by_rollout[step.rollout])
        for step in latest(connection)
        if step.stage is Stage.PRODUCTION and step.version not in revoked
    ]
    return sorted(rollouts, key=lambda pair: pair[1].breadth)


def live_versions(connection: Connection) -> set[int]:
    return {step.version for step, _ in live(connection)}


def serving(rollouts: LiveRollouts, robot: Enrolled) -> Step | None:
    """The rollout whose release this robot has when it is trying none."""
    return next((step for step, audience in rollouts if audience.serves(robot)), None)


def members(connection: Connection, step: Step, *, trying: bool) -> list[str]:
    """Less those that have been erased."""
    names = select(tables.members.c.robot).filter_by(step=step.id, trying=trying)
    return sorted(connection.scalars(names))


def is_trying(connection: Connection, now: datetime, robot: Enrolled) -> bool:
    """Whether it has the release that is on trial, and may keep it."""
    step = current(connection)
    return (
        step is not None
        and step.version == robot.version
        and robot.name in members(connection, step, trying=True)
        and robot.is_in(audiences(connection)[step.rollout])
        and Purpose.MONITORING in decisions.granted_by(connection, now, *robot.subjects)
    )


def analyses(connection: Connection, step: Step, limit: int | None = None) -> list[InterimAnalysis]:
    """The latest, oldest first."""
    table = tables.interim_analyses
    query = select(table.c.number, table.c.time, table.c.finding).filter_by(step=step.id)
    rows = connection.execute(query.order_by(table.c.number.desc()).limit(limit))
    return [InterimAnalysis.model_validate(row._asdict()) for row in rows][::-1]


def add_analysis(connection: Connection, step: Step, analysis: InterimAnalysis) -> None:
    row = dict(analysis) | {"step": step.id, "finding": analysis.finding.model_dump(mode="json")}
    connection.execute(tables.interim_analyses.insert(), row)


def acts(connection: Connection, rollout: int) -> list[Act]:
    query = select(*(tables.acts.c[name] for name in Act.model_fields)).filter_by(rollout=rollout)
    rows = connection.execute(query.order_by(tables.acts.c.id))
    return [Act.model_validate(row._asdict()) for row in rows]


def is_paused(rollout_acts: list[Act]) -> bool:
    return [act.kind for act in rollout_acts if act.kind != "approved"][-1:] == ["paused"]

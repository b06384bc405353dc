"""Carry out a decision: store the step, assign the robots, record it, and send an alert."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Literal

from sqlalchemy import Connection

from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger
from covey.core.errors import RefusedError
from covey.core.text.names import among
from covey.core.values import Digest, Value
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.releases import assignments
from covey.server.robots import roster
from covey.server.rollout import planning
from covey.server.settings.rollout import TRIALS, Stage
from covey.server.signing import catalogue
from covey.server.staging import production, record
from covey.server.staging.record import Act, Rollout, Step
from covey.server.storage.tables import rollout as tables


class ManualStep(Value):
    """What a person said, when the step was theirs."""

    by: str | None
    words: str


class RolloutOutcome(Value):
    """A promotion to production or a rollback, as the journal keeps it for a restore."""

    format: Literal[1] = 1
    rollout: int
    began: datetime
    version: int
    policy_sha256: Digest
    stage: Stage
    sites: tuple[str, ...]  # empty for the whole of the rollout
    rollout_sites: tuple[str, ...]


OUTCOMES = EntryKind("rollouts", RolloutOutcome)


def enter(
    fleet: Fleet,
    ledger: Ledger,
    rollout: Rollout,
    stage: Stage,
    reason: str,
    *,
    manual: ManualStep | None = None,
) -> Step:
    """Move a rollout into any stage but a rollback, and assign the stage's robots."""
    connection, now, version = ledger.connection, fleet.clock.now(), rollout.version
    before = record.current(connection)
    earlier = record.members(connection, before, trying=True) if before else []
    if stage in TRIALS:
        pool = planning.pool(connection, rollout, now)
        robots = pool.pick(stage, earlier if stage is Stage.BETA else [])
        step = _add_step(fleet, ledger, rollout, stage, len(robots), reason, manual=manual)
        names = robots if stage is Stage.SHADOW else [robot.name for robot in pool.candidates]
        row, chosen = {"step": step.id, "day": now.date()}, set(robots)
        if rows := [row | {"robot": name, "trying": name in chosen} for name in names]:
            connection.execute(tables.members.insert(), rows)
        for name in robots:
            roster.note(ledger, "rollout.trial", name, version=version, stage=stage)
    else:
        robots = []
        if stage is Stage.PRODUCTION:
            robots = [robot.name for robot in production.rollout_audience(connection, rollout)]
        step = _add_step(fleet, ledger, rollout, stage, len(robots), reason, manual=manual)
    if stage is not Stage.SHADOWED:
        assignments.assign(fleet, ledger, robots, version, shadow=stage is Stage.SHADOW)
    _assign_production(fleet, ledger, set(earlier) - set(robots))
    return step


def roll_back(
    fleet: Fleet,
    ledger: Ledger,
    step: Step,
    reason: str,
    *,
    sites: Sequence[str] = (),
    manual: ManualStep | None = None,
) -> Step:
    """Each robot gets a newer assignment, of the release that is then in production for it."""
    connection, rollout = ledger.connection, record.rollout_of(ledger.connection, step)
    if step.stage is Stage.PRODUCTION and (why := why_irreplaceable(connection, step)):
        raise RefusedError(why)
    live = record.live(connection)
    affected = [
        robot.name
        for robot in roster.enrolled(connection)
        if among(robot.site, sites or (robot.site,))
        and (record.serving(live, robot) == step or _is_trying(connection, live, robot, step))
    ]
    rollback = _add_step(
        fleet, ledger, rollout, Stage.ROLLED_BACK, len(affected), reason, tuple(sites), manual
    )
    _assign_production(fleet, ledger, affected)
    return rollback


def why_irreplaceable(connection: Connection, step: Step) -> str | None:
    live = record.live(connection)
    others = [audience for other, audience in live if other.version != step.version]
    selection = catalogue.selection_of(connection, step.version)
    if any(audience.covers(selection) for audience in others):
        return None
    return f"no other release could take the place of release {step.version}; roll out a new one"


def reconcile(fleet: Fleet, ledger: Ledger, step: Step, robots: Collection[str]) -> None:
    """Give the release on trial to these robots and no others, so that none tries it unwatched."""
    connection, live = ledger.connection, record.live(ledger.connection)
    others = [robot for robot in roster.enrolled(connection) if robot.name not in robots]
    leaving = [robot.name for robot in others if _is_trying(connection, live, robot, step)]
    _assign_production(fleet, ledger, leaving)
    assignments.assign(fleet, ledger, robots, step.version, shadow=step.stage is Stage.SHADOW)


def add_act(ledger: Ledger, step: Step, act: Act) -> None:
    ledger.connection.execute(tables.acts.insert(), dict(act) | {"rollout": step.rollout})
    facts = act.model_dump(mode="json", exclude={"kind", "time"})
    ledger.append(f"rollout.{act.kind}", version=step.version, **facts)


def _is_trying(
    connection: Connection, live: record.LiveRollouts, robot: roster.Enrolled, step: Step
) -> bool:
    """False if an earlier rollout gave the robot that release for good."""
    if step.stage is Stage.SHADOW:
        return assignments.assigned(connection, robot.name)[1] == step.version
    own = record.serving(live, robot)
    return not step.settled and robot.version == step.version != (own and own.version)


def _assign_production(fleet: Fleet, ledger: Ledger, robots: Collection[str]) -> None:
    for name in sorted(robots):
        assignments.assign_production(fleet, ledger, name)


def _add_step(
    fleet: Fleet,
    ledger: Ledger,
    rollout: Rollout,
    stage: Stage,
    robots: int,
    reason: str,
    sites: tuple[str, ...] = (),
    manual: ManualStep | None = None,
) -> Step:
    connection, version = ledger.connection, rollout.version
    row = {"rollout": rollout.id, "version": version, "stage": stage, "time": fleet.clock.now()}
    row |= {"robots": robots, "reason": reason, "sites": sites}
    number = connection.scalar(tables.stages.insert().values(row).returning(tables.stages.c.id))
    headline = reason.partition(":")[0]  # the figures after it come from a few people's homes
    facts = {"reason": headline, "sites": len(sites), **dict(manual or ())}
    ledger.append("rollout.stage", version=version, stage=stage, robots=robots, **facts)
    manifest = catalogue.manifest_of(connection, version)
    if manifest.parent is not None:
        where = f" at {len(sites)} of its sites" if sites else ""
        state = f"in {stage}" if stage in (*TRIALS, Stage.PRODUCTION) else stage
        text = f"Release {version} is {state}{where}, on {robots} robots: {headline}"
        notifications.queue(fleet, connection, f"rollout.{stage.name.lower()}", text)
        if stage in (Stage.PRODUCTION, Stage.ROLLED_BACK):
            outcome = RolloutOutcome(
                rollout=rollout.id,
                began=rollout.began,
                version=version,
                policy_sha256=manifest.policy_sha256,
                stage=stage,
                sites=sites,
                rollout_sites=rollout.sites,
            )
            ledger.journal.record(OUTCOMES, outcome.model_dump_json(), outcome)
    return Step.model_validate(row | {"id": number})

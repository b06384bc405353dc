"""Carry out a decision: store the step, assign the robots, and tell the ledger and the people."""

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
from covey.server.staging.record import Act, ReleaseAudience, Rollout, Step
from covey.server.storage.tables import rollout as tables


class ManualStep(Value):
    """What a person said, when the step was theirs."""

    by: str | None
    words: str


class Ending(Value):
    """A promotion to production or a rollback, as the journal keeps it for a restore."""

    format: Literal[1] = 1
    rollout: int
    began: datetime
    version: int
    policy_sha256: Digest
    stage: Stage
    sites: tuple[str, ...]  # empty for the whole of the rollout
    rollout_sites: tuple[str, ...]


ENDINGS = EntryKind("rollouts", Ending)


def enter(
    fleet: Fleet,
    ledger: Ledger,
    rollout: Rollout,
    stage: Stage,
    reason: str,
    *,
    order: ManualStep | None = None,
) -> Step:
    """Any stage but a rollback."""
    connection, now, version = ledger.connection, fleet.clock.now(), rollout.version
    before = record.current(connection)
    earlier = record.members(connection, before, trying=True) if before else []
    if stage in TRIALS:
        pool = planning.pool(connection, rollout, now)
        robots = pool.pick(stage, earlier if stage is Stage.BETA else [])
        step = _add(fleet, ledger, rollout, stage, len(robots), reason, order=order)
        names = (
            robots if stage is Stage.SHADOW else [candidate.name for candidate in pool.candidates]
        )
        row, chosen = {"step": step.id, "day": now.date()}, set(robots)
        if rows := [row | {"robot": name, "trying": name in chosen} for name in names]:
            connection.execute(tables.members.insert(), rows)
        for name in robots:
            roster.note(ledger, "rollout.trial", name, version=version, stage=stage)
    else:
        reach = record.audiences(connection)[rollout.id]
        audience = production.audience(connection, version) if stage is Stage.PRODUCTION else []
        robots = [robot.name for robot in audience if reach.holds(robot.site, robot.hardware)]
        step = _add(fleet, ledger, rollout, stage, len(robots), reason, order=order)
    if stage is not Stage.SHADOWED:
        assignments.assign(fleet, ledger, robots, version, shadow=stage is Stage.SHADOW)
    _release(fleet, ledger, set(earlier) - set(robots))
    return step


def take_back(
    fleet: Fleet,
    ledger: Ledger,
    step: Step,
    reason: str,
    *,
    sites: Sequence[str] = (),
    order: ManualStep | None = None,
) -> Step:
    """Each robot gets a newer assignment, of the release that is then in production for it."""
    connection, rollout = ledger.connection, record.rollout_of(ledger.connection, step)
    if step.stage is Stage.PRODUCTION and (why := why_irreplaceable(ledger, step)):
        raise RefusedError(why)
    live = record.live(connection)
    affected = [
        robot.name
        for robot in roster.enrolled(connection)
        if among(robot.site, sites or (robot.site,))
        and (record.serving(live, robot) == step or _is_lent(connection, live, robot, step))
    ]
    back = _add(
        fleet, ledger, rollout, Stage.ROLLED_BACK, len(affected), reason, tuple(sites), order
    )
    _release(fleet, ledger, affected)
    return back


def why_irreplaceable(ledger: Ledger, step: Step) -> str | None:
    live = record.live(ledger.connection)
    selection = catalogue.selection_of(ledger.connection, step.version)
    if any(
        live_step.version != step.version and reach.covers(selection) for live_step, reach in live
    ):
        return None
    return f"no other release could take the place of release {step.version}; roll out a new one"


def reconcile(fleet: Fleet, ledger: Ledger, step: Step, robots: Collection[str]) -> None:
    """Just these have the release on trial: nobody tries one unwatched."""
    connection = ledger.connection
    live, others = record.live(connection), roster.enrolled(connection)
    others = [robot for robot in others if robot.name not in robots]
    _release(
        fleet, ledger, [robot.name for robot in others if _is_lent(connection, live, robot, step)]
    )
    assignments.assign(fleet, ledger, robots, step.version, shadow=step.stage is Stage.SHADOW)


def act(ledger: Ledger, rollout: Rollout, action: Act) -> None:
    row = dict(action) | {"rollout": rollout.id}
    ledger.connection.execute(tables.acts.insert(), row)
    facts = action.model_dump(mode="json", exclude={"kind", "time"})
    ledger.append(f"rollout.{action.kind}", version=rollout.version, **facts)


def _is_lent(
    connection: Connection,
    live: list[tuple[Step, ReleaseAudience]],
    robot: roster.Enrolled,
    step: Step,
) -> bool:
    """Whether it has the release on trial. An earlier rollout may have given it that for good."""
    if step.stage is Stage.SHADOW:
        return assignments.assigned(connection, robot.name)[1] == step.version
    own = record.serving(live, robot)
    return not step.settled and robot.version == step.version != (own and own.version)


def _release(fleet: Fleet, ledger: Ledger, robots: Collection[str]) -> None:
    for name in sorted(robots):
        assignments.assign_production(fleet, ledger, name)


def _add(
    fleet: Fleet,
    ledger: Ledger,
    rollout: Rollout,
    stage: Stage,
    robots: int,
    reason: str,
    sites: tuple[str, ...] = (),
    order: ManualStep | None = None,
) -> Step:
    connection, version = ledger.connection, rollout.version
    row = {"rollout": rollout.id, "version": version, "stage": stage, "time": fleet.clock.now()}
    row |= {"robots": robots, "reason": reason, "sites": sites}
    number = connection.scalar(tables.stages.insert().values(row).returning(tables.stages.c.id))
    gist = reason.partition(":")[0]  # the figures after it come from a few people's homes
    facts = {"reason": gist, "sites": len(sites), **dict(order or ())}
    ledger.append("rollout.stage", version=version, stage=stage, robots=robots, **facts)
    manifest = catalogue.manifest_of(connection, version)
    if manifest.parent is not None:
        where = f" at {len(sites)} of its sites" if sites else ""
        state = f"in {stage}" if stage in (*TRIALS, Stage.PRODUCTION) else stage
        text = f"Release {version} is {state}{where}, on {robots} robots: {gist}"
        notifications.tell(fleet, connection, f"rollout.{stage.name.lower()}", text)
        if stage in (Stage.PRODUCTION, Stage.ROLLED_BACK):
            ending = Ending(
                rollout=rollout.id,
                began=rollout.began,
                version=version,
                policy_sha256=manifest.policy_sha256,
                stage=stage,
                sites=sites,
                rollout_sites=rollout.sites,
            )
            ledger.journal.record(ENDINGS, ending.model_dump_json(), ending)
    return Step.model_validate(row | {"id": number})

"""Move a release through canary, beta and production, or back."""

import math
from collections.abc import Collection, Mapping
from datetime import datetime

from sqlalchemy import Connection, func, select

from covey.compliance.ledger import Ledger
from covey.core.consent import Purpose
from covey.core.errors import RefusedError
from covey.core.values import Value, sha256
from covey.server import releases
from covey.server.fleet import Fleet
from covey.server.judge import MARGINS, Counts, Stage, Verdict, Witness, judge
from covey.server.roster import consenting
from covey.server.tables.robots import robots as robots_table
from covey.server.tables.rollout import health as health_table
from covey.server.tables.rollout import stages as stages_table

CANARIES = 2
BETA_SHARE = 0.1


class Step(Value):
    version: int
    stage: Stage
    time: datetime
    robots: int  # that were assigned the release, or taken off it
    reason: str

    @property
    def settled(self) -> bool:
        return self.stage not in MARGINS


def timeline(connection: Connection) -> list[Step]:
    columns = [column for column in stages_table.c if column.name != "id"]
    rows = connection.execute(select(*columns).order_by(stages_table.c.id))
    return [Step.model_validate(row._asdict()) for row in rows]


def start(fleet: Fleet, version: int) -> Step:
    """The first release has nothing to be compared with, and goes straight to production."""
    with fleet.transaction() as ledger:
        manifest, steps = (
            releases.manifest_of(ledger.connection, version),
            timeline(ledger.connection),
        )
        if not steps:
            return _enter(fleet, ledger, version, Stage.PRODUCTION, "the fleet's first policy")
        if not steps[-1].settled:
            raise RefusedError(f"release {steps[-1].version} is still in {steps[-1].stage}")
        selection = releases.selection_of(ledger.connection, version)
        current = releases.in_production(ledger.connection, selection)
        if current is None or manifest.parent != current.version:
            raise RefusedError(f"release {version} was not validated against the one in production")
        reason = "forced past its gates" if manifest.overridden else "passed its gates"
        return _enter(fleet, ledger, version, Stage.CANARY, reason)


def advance(fleet: Fleet) -> Step:
    """Judge the current stage, act on the verdict, and say where the rollout stands."""
    with fleet.transaction() as ledger:
        step = timeline(ledger.connection)[-1]
        if step.settled:
            return step
        witnesses = _witnesses(ledger.connection, step, fleet.clock.now())
        verdict, reason = judge(step.stage, witnesses, fleet.clock.now() - step.time)
        if verdict is Verdict.WAIT:
            return step
        following = Stage.BETA if step.stage is Stage.CANARY else Stage.PRODUCTION
        stage = following if verdict is Verdict.PROMOTE else Stage.ROLLED_BACK
        return _enter(fleet, ledger, step.version, stage, reason)


def _enter(fleet: Fleet, ledger: Ledger, version: int, stage: Stage, reason: str) -> Step:
    connection = ledger.connection
    everyone = [each.name for each in releases.audience(connection, version)]
    robots = _running(connection, version)
    if stage is Stage.PRODUCTION:
        robots = everyone
    elif stage is not Stage.ROLLED_BACK:
        reporting = sorted(_monitored(connection, fleet.clock.now()).intersection(everyone))
        if len(reporting) < CANARIES:
            raise RefusedError(
                f"a rollout needs {CANARIES} robots with consent to monitoring, and "
                f"{len(reporting)} of the {len(everyone)} that release {version} is for have it"
            )
        wanted = CANARIES if stage is Stage.CANARY else math.ceil(BETA_SHARE * len(everyone))
        order = [
            *robots,
            *spread(_past_success(connection, reporting, version), version),
            *reporting,
        ]
        robots = list(dict.fromkeys(order))[: max(wanted, CANARIES)]
    step = Step(
        version=version, stage=stage, time=fleet.clock.now(), robots=len(robots), reason=reason
    )
    connection.execute(stages_table.insert(), step.model_dump())
    ledger.append("rollout.stage", version=version, stage=stage, robots=len(robots))
    if stage is Stage.ROLLED_BACK:
        for robot in robots:
            releases.assign_production(fleet, ledger, robot)
    else:
        releases.assign(fleet, ledger, robots, version)
    return step


def spread(success: Mapping[str, float], version: int) -> list[str]:
    """Order robots so that the first few span the fleet, from its easy sites to its hard ones.

    A few robots drawn by lot could all be ones that never need help, and cannot show a gain, or
    ones that always do, and cannot show a loss. Equals are drawn by lot for each release.
    """
    ranked = sorted(
        success, key=lambda name: (-success[name], sha256(f"{version} {name}".encode()))
    )
    depths = range(2, len(ranked).bit_length() + 2)
    places = (step * len(ranked) >> depth for depth in depths for step in range(1, 2**depth))
    return list(dict.fromkeys(ranked[place] for place in places))


def _past_success(
    connection: Connection, robots: Collection[str], version: int
) -> dict[str, float]:
    """Of those that have reported on the policy in production."""
    current = releases.in_production(connection, releases.selection_of(connection, version))
    health = health_table.c
    rates = (
        select(health.robot, func.sum(health.successes), func.sum(health.episodes))
        .where(health.policy_sha256 == (current and current.policy_sha256))
        .group_by(health.robot)
    )
    rows = connection.execute(rates)
    return {robot: successes / episodes for robot, successes, episodes in rows if robot in robots}


def _monitored(connection: Connection, now: datetime) -> set[str]:
    return {each.name for each in consenting(connection, now, Purpose.MONITORING)}


def _running(connection: Connection, version: int) -> list[str]:
    names = select(robots_table.c.name).filter_by(version=version).order_by(robots_table.c.name)
    return list(connection.scalars(names))


def _witnesses(connection: Connection, step: Step, now: datetime) -> list[Witness]:
    new, health = releases.manifest_of(connection, step.version), health_table.c
    old = releases.manifest_of(connection, new.parent or new.version)
    sums = [func.coalesce(func.sum(health[name]), 0) for name in vars(Counts())]

    def counts(robot: str, policy: str, since: datetime = datetime.min) -> Counts:  # noqa: DTZ901
        query = select(*sums).where(
            health.robot == robot, health.policy_sha256 == policy, health.day >= since.date()
        )
        return Counts(*connection.execute(query).one())

    reporting = _monitored(connection, now)
    return [
        Witness(
            before=counts(robot, old.policy_sha256),
            after=counts(robot, new.policy_sha256),
            silent=not counts(robot, new.policy_sha256, step.time).episodes,
        )
        for robot in _running(connection, step.version)
        if robot in reporting
    ]

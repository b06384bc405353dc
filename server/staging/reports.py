"""Keep the robots' reports, and sum them up."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from datetime import date, datetime
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import Connection, select

from covey.compliance.consent.uses import Uses
from covey.compliance.tables.sealed import Under
from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import REVERTED, HealthReport, Incident, ShadowReport
from covey.core.values import Array
from covey.server.fleet import Fleet
from covey.server.robots import roster
from covey.server.staging.interim_analysis import Tally
from covey.server.storage import erasure_rules
from covey.server.storage.tables.robots import check_ins
from covey.server.storage.tables.rollout import health, incidents


class DailyReport(NamedTuple):
    """What one robot reported of one policy on one day."""

    robot: str
    day: date
    policy_sha256: str
    episodes: int
    successes: int
    falls: int
    interventions: int
    energy_j: Any  # a float, or None
    failures: dict[str, int]  # episodes, by kind
    shadow: Any  # the fields of a `ShadowReport`, or None


Reports = dict[str, list[DailyReport]]  # by robot, oldest first
AWAITS_IDLE = "has the release, and waits until its conditions say that it is idle"


def store(connection: Connection, robot: str, report: HealthReport) -> None:
    """A report that is sent again replaces the first, unless it is of a day's stragglers."""
    key = {"robot": robot, "day": report.day, "policy_sha256": report.policy_sha256}
    nested = {
        "failures": {failure.kind: failure.episodes for failure in report.failures},
        "shadow": report.shadow and report.shadow.model_dump(),
    }
    earlier = connection.scalar(select(health.c.figures).filter_by(**key))
    if earlier and report.episodes < earlier["episodes"]:
        return
    figures = {name: getattr(report, name) for name in DailyReport._fields if name not in key}
    sealed = Under(erasure_rules.report_key(robot, report.day), figures | nested)
    connection.execute(health.delete().filter_by(**key))
    connection.execute(health.insert(), key | {"figures": sealed})


def store_incident(connection: Connection, robot: str, incident: Incident, now: datetime) -> None:
    key = dict(incident) | {"robot": robot}
    connection.execute(incidents.delete().filter_by(**key))
    connection.execute(incidents.insert(), key | {"time": now})


def monitored(connection: Connection, now: datetime) -> set[str]:
    """Only these robots' reports may be used."""
    return {robot.name for robot in roster.consenting(connection, now, Purpose.MONITORING)}


def waiting_for_idle(connection: Connection) -> set[str]:
    """Robots whose last check-in said that they hold a release, and are not known to be idle."""
    query = select(check_ins.c.robot).filter_by(hindrance="release awaits idle")
    return set(connection.scalars(query))


def reverted(connection: Connection, policy_sha256: str) -> set[str]:
    """The robots that went back from this policy to their old one by themselves."""
    query = select(incidents.c.robot).filter_by(policy_sha256=policy_sha256, kind=REVERTED)
    return set(connection.scalars(query))


def why_not_updated(rows: Sequence[DailyReport], policy_sha256: str) -> str | None:
    """From one robot's reports, oldest first. An install is not a success."""
    if not rows:
        return "silent"
    last = [row for row in rows if (row.day, row.policy_sha256) == (rows[-1].day, policy_sha256)]
    if not last:
        return "reports another policy"
    return None if last[0].successes else "runs it, and had no success on its last day"


def between(
    connection: Connection,
    robots: Collection[str],
    first: date,
    last: date,
    policy_sha256: str | None = None,
) -> Reports:
    query = select(health).where(health.c.day.between(first, last)).order_by(health.c.day)
    if policy_sha256:
        query = query.filter_by(policy_sha256=policy_sha256)
    if len(robots) <= roster.MANY:
        query = query.where(health.c.robot.in_(robots))
    by_robot = defaultdict(list)
    robots = set(robots)
    for robot, day, policy, figures in connection.execute(query):
        if robot in robots and figures:  # its key goes a moment before the row does
            by_robot[robot].append(DailyReport(robot, day, policy, **figures))
    return dict(by_robot)


def usable(connection: Connection, now: datetime, reports: Reports) -> Reports:
    """A robot's older days may be those of an earlier subject, who is now restricted."""
    many = len(reports) > roster.MANY
    uses = Uses.of_all(connection, now, Purpose.MONITORING) if many else Uses(connection, now)
    return {
        robot: [row for row in rows if uses.may_use(robot, row.day, Purpose.MONITORING)]
        for robot, rows in reports.items()
    }


def tally(reports: Reports, robots: Sequence[str]) -> Tally:
    by_robot = [reports.get(robot, []) for robot in robots]

    def total(column: str) -> Array:
        return np.array(
            [sum(getattr(row, column) for row in rows) for rows in by_robot], dtype=float
        )

    def mean_energy_j(rows: list[DailyReport]) -> float:
        energy_j: float = sum(row.energy_j * row.episodes for row in rows if row.energy_j)
        return energy_j / max(sum(row.episodes for row in rows if row.energy_j), 1)

    kinds = [sum((Counter(row.failures) for row in rows), Counter[str]()) for rows in by_robot]

    return Tally(
        days=np.array([len(rows) for rows in by_robot], dtype=float),
        episodes=total("episodes"),
        successes=total("successes"),
        falls=total("falls"),
        interventions=total("interventions"),
        energy_j=np.array([mean_energy_j(rows) for rows in by_robot]),
        failures={
            kind: np.array([failures[kind] for failures in kinds], dtype=float)
            for kind in {kind for failures in kinds for kind in failures}
        },
    )


def summed(
    connection: Connection,
    now: datetime,
    robots: Sequence[str],
    days: tuple[date, date],
    policy_sha256: str,
) -> Tally:
    reports = between(connection, robots, *days, policy_sha256)
    return tally(usable(connection, now, reports), robots)


def shadowed(reports: Reports, policy_sha256: str) -> Reports:
    """Those for which this policy ran as the shadow."""
    by_robot = {
        robot: [row for row in rows if row.shadow and row.shadow["policy_sha256"] == policy_sha256]
        for robot, rows in reports.items()
    }
    return {robot: rows for robot, rows in by_robot.items() if rows}


def shadow_sums(reports: Reports, policy_sha256: str) -> dict[str, ShadowReport]:
    return {
        robot: ShadowReport.total([ShadowReport.model_validate(row.shadow) for row in rows])
        for robot, rows in shadowed(reports, policy_sha256).items()
    }


def shadow_of(
    fleet: Fleet, policy_sha256: str, *, beside: str | None = None
) -> dict[str, ShadowReport]:
    """Sum up what each monitored robot has reported of a policy that ran as its shadow.

    Returns the sums by robot, since the robot is the unit of a statistical test. With `beside`,
    only the days count on which the policy with that hash controlled the robot. For example:

        ShadowReport.total(list(shadow_of(fleet, manifest.policy_sha256).values()))
    """
    now = fleet.clock.now()
    with fleet.reading() as connection:
        reports = between(connection, monitored(connection, now), date.min, date.max, beside)
        return shadow_sums(usable(connection, now, shadowed(reports, policy_sha256)), policy_sha256)

"""Find the robots whose software is too old for federated jobs, and tell the operator."""

from collections.abc import Iterable

from sqlalchemy import func, select

from covey.core.system.checkup import Caution
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.robots.roster import Enrolled
from covey.server.storage.tables.robots import robots as robots_table

JOB_PROTOCOL = 2  # the oldest that can take part in a job
LEFT_OUT = "with an outdated Covey (upgrade it on the robot)"  # a forecast's reason
TOO_OLD = "its Covey is too old for the release; upgrade it, and restart `covey robot run`"
ADVICE = (
    "An outdated robot runs an older Covey than the server, and is left out of training, "
    "evaluation and statistics. It withdraws, erases and takes releases of plain perceptrons, and "
    "keeps its policy when any other is rolled out. "
    "Upgrade Covey on the robot, and restart `covey robot run`."
)


def can_run_jobs(robots: Iterable[Enrolled]) -> list[Enrolled]:
    """Select the robots whose software can take part in training, evaluation and statistics."""
    return [robot for robot in robots if not is_outdated(robot)]


def is_outdated(robot: Enrolled) -> bool:
    """Say whether a robot is too old for jobs. One that never checked in is not presumed old."""
    return not robot.speaks(JOB_PROTOCOL)


def examine(fleet: Fleet) -> str:
    """Check the robots' software for `covey doctor`."""
    if warning := _warning(fleet):
        raise Caution(warning)
    return "none is outdated"


def alert_if_outdated(fleet: Fleet) -> None:
    """Send one alert for the whole fleet, when it first has an outdated robot."""
    if warning := _warning(fleet):
        notifications.queue_once(fleet, "robots.outdated", warning, str(JOB_PROTOCOL))


def _warning(fleet: Fleet) -> str | None:
    query = select(func.count()).where(
        robots_table.c.protocol < JOB_PROTOCOL, robots_table.c.dismissal.is_(None)
    )
    with fleet.reading() as connection:
        count = connection.scalars(query).one()
    if not count:
        return None
    subject = "1 robot is" if count == 1 else f"{count:,} robots are"
    return f"{subject} outdated; `covey fleet list` shows which. {ADVICE}"

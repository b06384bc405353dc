"""Erasure, with the fleet's stores and robots filled in."""

from functools import partial

from sqlalchemy import Connection

from covey.compliance import erasure
from covey.compliance.erasure import Law, Request, Store
from covey.server import clips, membership, presence, roster, subjects
from covey.server.fleet import Fleet
from covey.server.tables.rollout import health


def request(fleet: Fleet, subject: str, law: Law = "gdpr") -> Request:
    with fleet.transaction() as ledger:
        subjects.require_known(ledger.connection, subject)
        robots = sorted({robot for robot, _ in roster.periods_of(ledger.connection, subject)})
        return erasure.request(ledger, subject, robots, law)


def run(fleet: Fleet) -> list[Request]:
    stores: dict[str, Store] = {
        "clips": partial(clips.erase, fleet),
        "health reports": _erase_health,
        "check-ins": presence.erase,
        "invitations": membership.erase_invitations,
    }
    with fleet.transaction() as ledger:
        erasure.run(ledger, stores)
        return erasure.requests(ledger.connection)


def _erase_health(connection: Connection, subject: str) -> int:
    erased = 0
    for robot, period in roster.periods_of(connection, subject):
        theirs = health.delete().filter_by(robot=robot)
        if period.since:
            theirs = theirs.where(health.c.day >= period.since.date())
        if period.until:
            theirs = theirs.where(health.c.day <= period.until.date())
        erased += connection.execute(theirs).rowcount
    return erased

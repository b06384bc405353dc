"""Erasure, with the fleet's stores and robots filled in."""

from functools import partial

from sqlalchemy import Connection

from covey.compliance import erasure
from covey.compliance.erasure import Law, Request, Store
from covey.core.errors import InputError
from covey.server import clips
from covey.server.fleet import Fleet
from covey.server.roster import robots_of
from covey.server.tables import health


def request(fleet: Fleet, subject: str, law: Law = "gdpr") -> Request:
    with fleet.transaction() as ledger:
        if not (robots := robots_of(ledger.connection, subject)):
            raise InputError(f"{subject!r} owns no robot of this fleet; check the name")
        return erasure.request(ledger, subject, robots, law)


def run(fleet: Fleet) -> list[Request]:
    stores: dict[str, Store] = {
        "clips": partial(clips.erase, fleet),
        "health reports": _erase_health,
    }
    with fleet.transaction() as ledger:
        erasure.run(ledger, stores)
        return erasure.requests(ledger.connection)


def _erase_health(connection: Connection, subject: str) -> int:
    theirs = health.c.robot.in_(robots_of(connection, subject))
    return connection.execute(health.delete().where(theirs)).rowcount

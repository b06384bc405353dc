"""Finish what the officer did to a request or a hold, if a crash cut it short.

Each act reaches the vault before its transaction commits, and a restore would carry it out. So it
is carried out at once, where the officer can see it.
"""

from sqlalchemy import Connection

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import subject_requests
from covey.compliance.requests.subject_requests import Request
from covey.server.fleet import Fleet
from covey.server.rights import filing, holds, records
from covey.server.rights.records import Hold


def lost(fleet: Fleet, connection: Connection) -> list[Request | Hold]:
    """The sweep's own progress is left out, for the sweep makes it again."""
    steps = {each.id: len(each.events) for each in subject_requests.listed(connection)}
    known = {each.id: each for each in records.listed_holds(connection, released=True)}
    asked = fleet.vault.remembered(records.REQUESTS, Request)
    held = fleet.vault.remembered(records.HOLDS, Hold)
    return [
        *(each for each in asked if len(each.events) > steps.get(each.id, -1)),
        *(each for each in held if each != known.get(each.id)),
    ]


def finish(fleet: Fleet, ledger: Ledger) -> None:
    for each in lost(fleet, ledger.connection):
        if isinstance(each, Hold):
            holds.settle(fleet, ledger, each, "recovered")
        else:
            ledger.append("request.recovered", request=each.id, due=each.due)
            filing.settle(fleet, ledger, each)

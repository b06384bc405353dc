"""Finish what the officer did to a request or a hold, if a crash cut it short.

Each act is in the journal before its transaction commits, and a restore would carry it out. So it
is carried out at once, where the officer can see it.
"""

from sqlalchemy import Connection

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import filing, holds, records, subject_requests
from covey.compliance.requests.fleet_records import FleetRecords
from covey.compliance.requests.records import Hold
from covey.compliance.requests.subject_requests import Request


def lost(fleet: FleetRecords, connection: Connection) -> list[Request | Hold]:
    """The sweep's own progress is left out, for the sweep makes it again."""
    steps = {request.id: len(request.events) for request in subject_requests.listed(connection)}
    known = {hold.id: hold for hold in records.listed_holds(connection, released=True)}
    requests = fleet.journal.entries(records.REQUESTS)
    recorded_holds = fleet.journal.entries(records.HOLDS)
    return [
        *(request for request in requests if len(request.events) > steps.get(request.id, -1)),
        *(hold for hold in recorded_holds if hold != known.get(hold.id)),
    ]


def finish(fleet: FleetRecords, ledger: Ledger) -> None:
    for lost_record in lost(fleet, ledger.connection):
        if isinstance(lost_record, Hold):
            holds.settle(fleet, ledger, lost_record, "recovered")
        else:
            ledger.append("request.recovered", request=lost_record.id, due=lost_record.due)
            filing.settle(fleet, ledger, lost_record)

"""Which requests and holds are due, overdue or failing, and when the sweep last ran."""

from collections.abc import Iterator
from datetime import date, datetime, timedelta

from sqlalchemy import Connection

from covey.compliance.requests import records, subject_requests
from covey.compliance.requests.fleet_records import FleetRecords
from covey.core.errors import RefusedError
from covey.core.system.checkup import Caution

STOPPED_AFTER = timedelta(hours=1)
_WARNINGS_DAYS = 1, 7


def concerns(connection: Connection, today: date) -> Iterator[tuple[str, str, str]]:
    """Each alert's kind, what makes it new, and its text, which names no person and no robot."""
    for request in subject_requests.listed(connection, active=True):
        failed = sorted(name for name, store in request.stores.items() if store.failure)
        if failed and request.is_open:
            text = f"The {request.kind} request {request.id} fails in: {', '.join(failed)}."
            yield "erasure.failing", f"{request.id} {today}", text
    for request in subject_requests.unanswered(connection):
        left, once = (request.due - today).days, f"{request.id} {request.due}"
        title = f"The {request.kind} request {request.id}"
        state = f"is {request.status}" if request.is_open else "has had no final reply"
        if left < 0:
            yield "request.overdue", once, f"{title} was due on {request.due}, and {state}."
        elif warning := next((days for days in _WARNINGS_DAYS if left <= days), None):
            text = f"{title} is due on {request.due}, and {state}."
            yield "request.due", f"{once} {warning}", text
    for hold in records.listed_holds(connection):
        if hold.review <= today:
            text = f"The legal hold {hold.id} was to be reviewed on {hold.review}."
            yield "hold.review", f"{hold.id} {hold.review}", text


def last_sweep(fleet: FleetRecords) -> datetime | None:
    """When one last ran to its end."""
    with fleet.reading() as connection:
        return records.marked(connection, "swept")


def examine(fleet: FleetRecords) -> str:
    """For `covey doctor`. If a running server's sweep has stopped, its monitor says so too."""
    now, last = fleet.clock.now(), last_sweep(fleet)
    with fleet.reading() as connection:
        warnings = list(concerns(connection, now.date()))
        waiting = subject_requests.unanswered(connection)
    texts = [text for _, _, text in warnings]
    if last and now - last > STOPPED_AFTER:
        texts.insert(0, f"No sweep has finished since {last:%F %R} UTC; try `covey erasure run`.")
    if any(kind in ("request.overdue", "erasure.failing") for kind, _, _ in warnings):
        raise RefusedError(" ".join(texts))
    if texts:
        raise Caution(" ".join(texts))
    swept = f"the last sweep was at {last:%F %R} UTC" if last else "there has been no sweep yet"
    return f"{len(waiting)} requests await their reply, and {swept}"

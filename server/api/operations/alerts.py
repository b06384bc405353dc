"""Alerts. An operator sees them all, and the others those about their own work."""

from typing import Annotated

from sqlalchemy import or_, select

from covey.server.access.roles import Scope
from covey.server.alerts.notifications import Alert
from covey.server.api.caller import Caller
from covey.server.api.operation import operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Id, Option
from covey.server.storage.tables.alerts import alerts

_KINDS = {  # by how they begin
    Scope.ROBOTS_READ: ("",),
    Scope.SUBJECTS_READ: (
        "request.",
        "erasure.",
        "hold.",
        "sweep.",
        "names.",
        "robots.ledger_conflict",
    ),
    Scope.TRAINING_READ: ("rollout.", "production.", "release.", "schedule.", "robots.outdated"),
}


class AlertListing(PageParams):
    before: Annotated[Id | None, Option("Only older ones.", "ID")] = None


@operation("GET", "/alerts")
def list_alerts(caller: Caller, request: AlertListing) -> Page[Alert]:
    """Newest first. `robots:read` gives all, and `subjects:read` or `training:read` their own."""
    theirs = [start for scope, starts in _KINDS.items() if caller.may(scope) for start in starts]
    if not theirs:
        caller.require(Scope.ROBOTS_READ)
    matching = or_(*map(alerts.c.kind.startswith, theirs))
    matching &= (alerts.c.kind + " " + alerts.c.text).icontains(request.q.strip(), autoescape=True)
    if request.before:
        matching &= alerts.c.id < request.before
    columns = (alerts.c[name] for name in Alert.model_fields)
    query = select(*columns).where(matching).order_by(alerts.c.id.desc())
    with caller.fleet.reading() as connection:
        return request.of_query(connection, query, lambda row: Alert(**row._asdict()))

"""Alerts. An operator sees them all, and the others those about their own work."""

from fastapi import Response
from sqlalchemy import func, or_, select

from covey.server.access.roles import Scope
from covey.server.alerts.notifications import Alert
from covey.server.api.paging import PAGE_SIZE, Page
from covey.server.console.routing import Router, Windowed
from covey.server.console.visit import Visiting
from covey.server.storage.tables.alerts import alerts

area = Router("Alerts")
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


@area.api("GET", "/alerts", "a user")
def list_alerts(visit: Visiting, window: Windowed) -> Page[Alert]:
    """Newest first. `robots:read` gives all, and `subjects:read` or `training:read` their own."""
    theirs = [start for scope, starts in _KINDS.items() if visit.may(scope) for start in starts]
    if not theirs:
        visit.caller.require(Scope.ROBOTS_READ)
    matching = or_(*map(alerts.c.kind.startswith, theirs))
    matching &= (alerts.c.kind + " " + alerts.c.text).icontains(window.q.strip(), autoescape=True)
    query = select(*(alerts.c[name] for name in Alert.model_fields)).where(matching)
    with visit.fleet.reading() as connection:
        total = connection.scalars(select(func.count()).where(matching)).one()
        rows = connection.execute(
            query.order_by(alerts.c.id.desc()).offset(window.offset).limit(PAGE_SIZE)
        )
        return window.holding([Alert.model_validate(row._asdict()) for row in rows], total)


@area.page("/alerts", "a user")
def alerts_page(visit: Visiting, window: Windowed) -> Response:
    return visit.page("alerts.html", alerts=list_alerts(visit, window), window=window)

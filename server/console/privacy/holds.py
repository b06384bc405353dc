"""The pages of legal holds."""

from fastapi import Response

from covey.server.access.roles import Scope
from covey.server.api.operations import holds
from covey.server.console.privacy.forms import zones
from covey.server.console.routing import Listed, Router
from covey.server.console.visit import Visiting

area = Router("Holds")


@area.page("/holds", Scope.SUBJECTS_READ)
def holds_page(visit: Visiting, window: Listed) -> Response:
    page = holds.list_holds(visit.caller, window)
    return visit.page("privacy/holds.html", holds=page, window=window)


@area.page("/holds/new", Scope.SUBJECTS_WRITE)
def placing_page(visit: Visiting, subject: str = "") -> Response:
    return visit.page("privacy/placing.html", subject=subject, zones=zones())

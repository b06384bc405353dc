"""The operator's pages: robots, users and alerts."""

from typing import Annotated

from fastapi import Query, Response

from covey.server import overview
from covey.server.access.roles import Scope
from covey.server.api.operations import alerts, robots, users
from covey.server.console.actions import add_page
from covey.server.console.context import Context
from covey.server.console.routing import Router

router = Router()
add_page(router, robots.show_robot, "robot.html", "robot")
add_page(router, users.list_users, "users.html", "users")
add_page(router, users.show_user, "user.html", "user")
add_page(router, alerts.list_alerts, "alerts.html", "alerts")


@router.page("/robots", Scope.ROBOTS_READ)
def robots_page(context: Context, paging: Annotated[robots.RobotListing, Query()]) -> Response:
    page, counts = robots.list_robots(context.caller, paging), overview.counts(context.fleet)
    return context.page("robots.html", robots=page, counts=counts, paging=paging)


@router.page("/robots/invite", Scope.ROBOTS_WRITE)
def invite_page(context: Context) -> Response:
    return context.page("invite.html")

"""The operator's pages: robots, users and alerts."""

from typing import Annotated

from fastapi import Query, Response

from covey.server import overview
from covey.server.access.roles import Scope
from covey.server.api.operations import alerts, robots, users
from covey.server.console.context import Context
from covey.server.console.routing import Paging, Router

router = Router("Operating")


@router.page("/robots", Scope.ROBOTS_READ)
def robots_page(context: Context, paging: Annotated[robots.RobotListing, Query()]) -> Response:
    page, counts = robots.list_robots(context.caller, paging), overview.counts(context.fleet)
    return context.page("robots.html", robots=page, counts=counts, paging=paging)


@router.page("/robot", Scope.ROBOTS_READ)
def robot_page(context: Context, request: Annotated[robots.RobotQuery, Query()]) -> Response:
    return context.page("robot.html", robot=robots.show_robot(context.caller, request))


@router.page("/robots/invite", Scope.ROBOTS_WRITE)
def invite_page(context: Context) -> Response:
    return context.page("invite.html")


@router.page("/users", Scope.USERS_WRITE)
def users_page(context: Context, paging: Paging) -> Response:
    return context.page("users.html", users=users.list_users(context.caller, paging), paging=paging)


@router.page("/user", Scope.USERS_WRITE)
def user_page(context: Context, request: Annotated[users.UserName, Query()]) -> Response:
    return context.page("user.html", user=users.show_user(context.caller, request))


@router.page("/alerts", "a user")
def alerts_page(context: Context, paging: Annotated[alerts.AlertListing, Query()]) -> Response:
    page = alerts.list_alerts(context.caller, paging)
    return context.page("alerts.html", alerts=page, paging=paging)

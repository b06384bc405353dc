"""The operator's pages about robots."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import Form, Response

from covey.core import tls
from covey.core.values import Label, Name, Value
from covey.server import membership, overview
from covey.server.access.roles import Scope
from covey.server.console.routing import PAGE_SIZE, Area, Page, Windowed
from covey.server.console.sign_in import Field
from covey.server.console.templating import link
from covey.server.console.visit import Visiting
from covey.server.overview import Overview, State

area = Area("Robots")
Lines = Annotated[str, Form(max_length=30_000)]


class Move(Value):
    """What is left out stays as it is."""

    robot: Name
    site: Label | None = None
    hardware: Label | None = None
    subjects: tuple[Label, ...] = ()


class Invitation(Move):
    hours: float = 24.0
    again: bool = False  # for a robot that has expired or lost its keys


class Invited(Value):
    robot: str
    token: str
    expires: datetime


class Isolation(Value):
    robot: Name
    isolated: bool = True


@area.api("GET", "/robots", Scope.ROBOTS_READ)
def list_robots(
    visit: Visiting, window: Windowed, state: State | Literal[""] = ""
) -> Page[Overview]:
    """Each robot's state and policy. `q` searches names, sites and models."""
    found = overview.listed(visit.fleet, window.q.strip(), state or None, window.offset, PAGE_SIZE)
    return window.holding(*found)


@area.api("GET", "/robot", Scope.ROBOTS_READ)
def show_robot(visit: Visiting, name: str) -> Overview:
    """One robot. Its budget, and why it is not training, need consent to monitoring."""
    return overview.find(visit.fleet, name)


@area.api("POST", "/robots/invite", Scope.ROBOTS_WRITE)
def invite(visit: Visiting, asked: Invitation) -> Invited:
    """A token with which one robot can enrol, once."""
    token = membership.invite(visit.fleet, **dict(asked))
    return Invited(robot=token.robot, token=token.text(), expires=tls.expiry(token.certificate))


@area.api("POST", "/robot/move", Scope.ROBOTS_WRITE)
def move(visit: Visiting, asked: Move) -> Overview:
    """Change a robot's site, model or subjects from now on."""
    membership.move(visit.fleet, **dict(asked))
    return show_robot(visit, asked.robot)


@area.api("POST", "/robot/isolate", Scope.ROBOTS_WRITE)
def isolate(visit: Visiting, asked: Isolation) -> Overview:
    """Cut a robot off from training, upload and releases, or let it back in."""
    membership.isolate(visit.fleet, asked.robot, lift=not asked.isolated)
    return show_robot(visit, asked.robot)


@area.page("/robots", Scope.ROBOTS_READ)
def robots_page(visit: Visiting, window: Windowed, state: State | Literal[""] = "") -> Response:
    robots, counts = list_robots(visit, window, state), overview.counts(visit.fleet)
    return visit.page("robots.html", robots=robots, counts=counts, window=window, state=state)


@area.page("/robot", Scope.ROBOTS_READ)
def robot_page(visit: Visiting, name: str) -> Response:
    return visit.page("robot.html", robot=show_robot(visit, name))


@area.page("/robots/invite", Scope.ROBOTS_WRITE)
def invite_page(visit: Visiting) -> Response:
    return visit.page("invite.html")


@area.form("/robots/invite", Scope.ROBOTS_WRITE)
def invite_form(
    visit: Visiting,
    robot: Field,
    subjects: Lines = "",
    site: Field = "",
    hardware: Field = "",
    hours: Annotated[float, Form()] = 24,
    again: Annotated[bool, Form()] = False,
) -> Response:
    asked = Invitation(**dict(_move(robot, site, hardware, subjects)), hours=hours, again=again)
    return visit.result("invited.html", invited=invite(visit, asked))


@area.form("/robot/move", Scope.ROBOTS_WRITE)
def move_form(
    visit: Visiting, robot: Field, subjects: Lines, site: Field, hardware: Field
) -> Response:
    move(visit, _move(robot, site, hardware, subjects))
    return visit.done(link("/robot", name=robot), "Saved. Its earlier data stays whose it was.")


@area.form("/robot/isolate", Scope.ROBOTS_WRITE)
def isolate_form(visit: Visiting, robot: Field, isolated: Annotated[bool, Form()]) -> Response:
    isolate(visit, Isolation(robot=robot, isolated=isolated))
    notice = f"{robot} is isolated." if isolated else f"{robot} is back in the fleet."
    return visit.done(link("/robot", name=robot), notice)


def _move(robot: str, site: str, hardware: str, subjects: str) -> Move:
    names = tuple(filter(None, map(str.strip, subjects.splitlines())))
    return Move(
        robot=robot.strip(), site=site.strip() or None, hardware=hardware or None, subjects=names
    )

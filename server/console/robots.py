"""The operator's pages about robots."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from fastapi import Depends, Form, Response, UploadFile

from covey.core.protocol import tls
from covey.core.values import Label, Name, Value
from covey.server import invitation_import, membership, overview
from covey.server.access.roles import Scope
from covey.server.api.paging import PAGE_SIZE, Page
from covey.server.api.parameters import Upload
from covey.server.consent_import import FaultsError
from covey.server.console.routing import Router, Windowed
from covey.server.console.sign_in import Field
from covey.server.console.templating import link
from covey.server.console.visit import Visiting
from covey.server.overview import Overview, State

area = Router("Robots")
Lines = Annotated[str, Form(max_length=30_000)]


class RobotName(Value):
    robot: Name


class Placed(RobotName):
    """What is left out stays as it is."""

    site: Label | None = None
    hardware: Label | None = None
    subjects: tuple[Label, ...] = ()


class Move(Placed):
    keep_data: bool = False  # on the robot, when a subject leaves it


class InviteRequest(Placed):
    hours: float = 24.0
    again: bool = False  # for a robot that has expired or lost its keys


class IssuedToken(Value):
    robot: str
    token: str
    expires: datetime


class Isolation(RobotName):
    isolated: bool = True


@dataclass(frozen=True)
class InvitationSheet:
    file: UploadFile
    dry_run: Annotated[bool, Form()] = False
    hours: Annotated[float, Form()] = 24
    ignore: Lines = ""  # columns, one on each line
    sheet: Field = ""
    encoding: Field = ""


Uploaded = Annotated[InvitationSheet, Depends()]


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
def invite(visit: Visiting, asked: InviteRequest) -> IssuedToken:
    """A token with which one robot can enrol, once."""
    token = membership.invite(visit.fleet, **dict(asked))
    return IssuedToken(robot=token.robot, token=token.text(), expires=tls.expiry(token.certificate))


@area.api("POST", "/robots/import", Scope.ROBOTS_WRITE)
def import_robots(visit: Visiting, asked: Uploaded) -> invitation_import.Invitations:
    """Invite the robots of a CSV or xlsx file, all or none."""
    with Upload.of(asked.file).saved(visit.fleet) as path:
        return invitation_import.invite(
            visit.fleet,
            path,
            hours=asked.hours,
            ignore=_lines(asked.ignore),
            sheet=asked.sheet or None,
            encoding=asked.encoding or None,
            dry_run=asked.dry_run,
        )


@area.api("POST", "/robot/uninvite", Scope.ROBOTS_WRITE)
def uninvite(visit: Visiting, asked: RobotName) -> Overview:
    """Withdraw a token that has not been used."""
    membership.uninvite(visit.fleet, asked.robot)
    return show_robot(visit, asked.robot)


@area.api("POST", "/robot/revoke", Scope.ROBOTS_WRITE)
def revoke_robot(visit: Visiting, asked: RobotName) -> Overview:
    """Stop trusting a stolen or lost robot. All that it still gets is an order to erase."""
    membership.revoke(visit.fleet, asked.robot)
    return show_robot(visit, asked.robot)


@area.api("POST", "/robot/retire", Scope.ROBOTS_WRITE)
def retire(visit: Visiting, asked: RobotName) -> Overview:
    """Take a robot out of service, and order it to erase everything."""
    membership.retire(visit.fleet, asked.robot)
    return show_robot(visit, asked.robot)


@area.api("POST", "/robot/move", Scope.ROBOTS_WRITE)
def move(visit: Visiting, asked: Move) -> Overview:
    """Change a robot's site, model or subjects. If a subject leaves it, the robot is wiped."""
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
    asked = InviteRequest(
        **dict(_placed(robot, site, hardware, subjects)), hours=hours, again=again
    )
    return visit.result("invited.html", invited=invite(visit, asked))


@area.form("/robots/import", Scope.ROBOTS_WRITE)
def import_form(visit: Visiting, asked: Uploaded) -> Response:
    try:
        return visit.result("invited_many.html", done=import_robots(visit, asked))
    except FaultsError as error:
        return visit.result("privacy/faults.html", faults=error.faults)


@area.form("/robot/move", Scope.ROBOTS_WRITE)
def move_form(
    visit: Visiting,
    robot: Field,
    subjects: Lines,
    site: Field,
    hardware: Field,
    keep_data: Annotated[bool, Form()] = False,
) -> Response:
    asked = Move(**dict(_placed(robot, site, hardware, subjects)), keep_data=keep_data)
    return _done(visit, move(visit, asked), "Saved.")


@area.form("/robot/uninvite", Scope.ROBOTS_WRITE)
def uninvite_form(visit: Visiting, robot: Field) -> Response:
    return _done(visit, uninvite(visit, RobotName(robot=robot)), "Its token no longer works.")


@area.form("/robot/revoke", Scope.ROBOTS_WRITE)
def revoke_form(visit: Visiting, robot: Field) -> Response:
    return _done(visit, revoke_robot(visit, RobotName(robot=robot)), f"{robot} is revoked.")


@area.form("/robot/retire", Scope.ROBOTS_WRITE)
def retire_form(visit: Visiting, robot: Field) -> Response:
    return _done(visit, retire(visit, RobotName(robot=robot)), f"{robot} is retired.")


@area.form("/robot/isolate", Scope.ROBOTS_WRITE)
def isolate_form(visit: Visiting, robot: Field, isolated: Annotated[bool, Form()]) -> Response:
    isolate(visit, Isolation(robot=robot, isolated=isolated))
    notice = f"{robot} is isolated." if isolated else f"{robot} is back in the fleet."
    return visit.done(link("/robot", name=robot), notice)


def _done(visit: Visiting, robot: Overview, notice: str) -> Response:
    if robot.wipe and not robot.wipe.confirmed:
        notice += " It is wiped at its next check-in, and this page shows when it has confirmed."
    return visit.done(link("/robot", name=robot.name), notice)


def _placed(robot: str, site: str, hardware: str, subjects: str) -> Placed:
    return Placed(
        robot=robot.strip(),
        site=site.strip() or None,
        hardware=hardware or None,
        subjects=_lines(subjects),
    )


def _lines(text: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, text.splitlines())))

"""Robots."""

from datetime import datetime
from typing import Annotated

from covey.core.protocol import tls
from covey.core.values import Label, Name, Value
from covey.server import invitation_import, membership, overview
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, Option, Upload
from covey.server.invitation_import import Invitations
from covey.server.overview import Overview, State

_PAGE = "/robot?name={result.name}"


class RobotListing(PageParams):
    state: Annotated[State | None, Option("Only robots in this state.")] = None


class RobotQuery(Value):
    name: str


class RobotName(Value):
    robot: Annotated[Name, Argument(metavar="ROBOT")]


class RobotPlacement(RobotName):
    """What is left out stays as it is."""

    subjects: Annotated[
        tuple[Label, ...], Option("Whose data it holds. Repeat it for each.", "NAME", "--subject")
    ] = ()
    site: Annotated[Label | None, Option(metavar="NAME")] = None
    hardware: Annotated[Label | None, Option(metavar="MODEL")] = None


class MoveRequest(RobotPlacement):
    keep_data: Annotated[bool, Option("Leave the earlier subjects' data on the robot.")] = False


class InviteRequest(RobotPlacement):
    hours: Annotated[float, Option("Until the token expires.")] = 24
    again: Annotated[bool, Option("For a robot that has expired or lost its keys.")] = False


class IssuedToken(Value):
    robot: str
    token: str
    expires: datetime


class Isolation(RobotName):
    isolated: bool = True


class InvitationSheet(Value):
    file: Annotated[Upload, Argument(metavar="FILE")]
    hours: Annotated[float, Option("Until the tokens expire.")] = 24
    ignore: Annotated[tuple[str, ...], Option("Leave it out. Repeat it for each.", "COLUMN")] = ()
    sheet: Annotated[str | None, Option("Of a workbook.", "NAME")] = None
    encoding: Annotated[str | None, Option("Of a CSV file.", "NAME")] = None
    dry_run: Annotated[bool, Option("Show whom it would invite.")] = False


def _with_wipe(text: str, robot: Overview) -> str:
    if robot.wipe and not robot.wipe.confirmed:
        return f"{text}. It is wiped at its next check-in, and the list of robots shows when it was"
    return text


def state_in_words(robot: Overview) -> str:
    return _with_wipe(f"{robot.name} is {robot.state}", robot)


def placement_in_words(robot: Overview) -> str:
    place = f"{robot.name} is a {robot.hardware} at {robot.site}"
    return _with_wipe(f"{place}, with data of {', '.join(robot.subjects)}", robot)


def isolation_in_words(robot: Overview) -> str:
    return f"{robot.name} is {'isolated' if robot.state == 'isolated' else 'back in the fleet'}"


@operation(
    "GET", "/robots", Scope.ROBOTS_READ, command=CliCommand("fleet list", list_name="robots")
)
def list_robots(caller: Caller, request: RobotListing) -> Page[Overview]:
    """Show each robot's state. Why it is not ready takes consent to monitoring.

    A search covers names, sites and models.
    """
    search, state = request.q.strip(), request.state
    return request.with_items(
        *overview.listed(caller.fleet, search, state, request.offset, request.size)
    )


@operation("GET", "/robot", Scope.ROBOTS_READ)
def show_robot(caller: Caller, request: RobotQuery) -> Overview:
    """One robot. Its budget, and why it is not training, need consent to monitoring."""
    return overview.find(caller.fleet, request.name)


@operation(
    "POST",
    "/robots/invite",
    Scope.ROBOTS_WRITE,
    command=CliCommand("fleet invite", "{result.token}"),
    form=Form(template="invited.html"),
)
def invite(caller: Caller, request: InviteRequest) -> IssuedToken:
    """Give a token with which one robot can enrol, once. Keep it secret."""
    token = membership.invite(caller.fleet, **dict(request))
    return IssuedToken(robot=token.robot, token=token.text(), expires=tls.expiry(token.certificate))


@operation("POST", "/robots/import", Scope.ROBOTS_WRITE, form=Form(template="invited_many.html"))
def import_robots(caller: Caller, request: InvitationSheet) -> Invitations:
    """Invite the robots of a CSV or xlsx file, all or none."""
    options = request.model_dump(exclude={"file"})
    return invitation_import.invite(caller.fleet, request.file, **options)


@operation(
    "POST",
    "/robot/uninvite",
    Scope.ROBOTS_WRITE,
    command=CliCommand("fleet uninvite", "The token for {result.name} no longer works"),
    form=Form(_PAGE),
)
def uninvite(caller: Caller, request: RobotName) -> Overview:
    """Withdraw a token that has not been used."""
    membership.uninvite(caller.fleet, request.robot)
    return overview.find(caller.fleet, request.robot)


@operation("POST", "/robot/move", Scope.ROBOTS_WRITE, form=Form(_PAGE, placement_in_words))
def move(caller: Caller, request: MoveRequest) -> Overview:
    """Change a robot's site, model or subjects. If a subject leaves it, the robot is wiped."""
    membership.move(caller.fleet, **dict(request))
    return overview.find(caller.fleet, request.robot)


@operation("POST", "/robot/isolate", Scope.ROBOTS_WRITE, form=Form(_PAGE, isolation_in_words))
def isolate(caller: Caller, request: Isolation) -> Overview:
    """Cut a robot off from training, upload and releases, or let it back in."""
    membership.isolate(caller.fleet, request.robot, lift=not request.isolated)
    return overview.find(caller.fleet, request.robot)


@operation(
    "POST",
    "/robot/revoke",
    Scope.ROBOTS_WRITE,
    command=CliCommand("fleet revoke", state_in_words),
    form=Form(_PAGE),
)
def revoke_robot(caller: Caller, request: RobotName) -> Overview:
    """Stop trusting a stolen or lost robot. All that it still gets is an order to erase."""
    membership.revoke(caller.fleet, request.robot)
    return overview.find(caller.fleet, request.robot)


@operation(
    "POST",
    "/robot/retire",
    Scope.ROBOTS_WRITE,
    command=CliCommand("fleet retire", state_in_words),
    form=Form(_PAGE),
)
def retire(caller: Caller, request: RobotName) -> Overview:
    """Take a robot out of service, and order it to erase everything."""
    membership.retire(caller.fleet, request.robot)
    return overview.find(caller.fleet, request.robot)

"""covey fleet."""

from typing import Annotated, Any

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command, printer
from covey.cli.shared.output import emit, print_json, table, warn
from covey.core.errors import InputError
from covey.server.api.operations import robots
from covey.server.api.paging import Page
from covey.server.overview import Overview

app = typer.Typer()
add_commands(app, "fleet", robots)


@app.command("import")
@fleet_command
def import_sheet(client: ApiClient, request: robots.InvitationSheet) -> None:
    """Invite the robots of a CSV or xlsx file, all or none, and print their tokens as CSV."""
    sheet = client.run(robots.import_robots, request)
    warn(*sheet.warnings)
    if client.as_json:
        print_json(sheet)
    elif request.dry_run:
        rows = [
            (row.robot, row.site, row.hardware, "; ".join(row.subjects)) for row in sheet.robots
        ]
        table(("ROBOT", "SITE", "HARDWARE", "SUBJECTS"), rows)
    else:
        print(sheet.tokens_csv(), end="")


@app.command()
@fleet_command
def move(client: ApiClient, request: robots.MoveRequest) -> None:
    """Change a robot's site, model or subjects. If a subject leaves it, the robot is wiped."""
    if not (request.subjects or request.site or request.hardware):
        raise InputError("give --subject, --site or --hardware")
    robot = client.run(robots.move, request)
    emit(client.as_json, _as_json(robot), robots.placement_in_words(robot))


@app.command()
@fleet_command
def isolate(
    client: ApiClient,
    request: robots.RobotName,
    lift: Annotated[bool, typer.Option("--lift", help="Let it back in.")] = False,
) -> None:
    """Cut a robot off from training, upload and releases. Erasures and revocations reach it."""
    robot = client(robots.isolate, robot=request.robot, isolated=not lift)
    fields = {"robot": robot.name, "isolated": not lift}
    emit(client.as_json, fields, robots.isolation_in_words(robot))


def _as_json(robot: Overview) -> dict[str, Any]:
    return {"robot": robot.name} | robot.model_dump(mode="json")


printer(robots.uninvite, lambda robot: {"robot": robot.name, "withdrawn": True})
printer(robots.revoke_robot, _as_json)
printer(robots.retire, _as_json)


@printer(robots.list_robots)
def _print_robots(page: Page[Overview]) -> None:
    rows = []
    for robot in page.items:
        state: str = robot.state
        if robot.hindrance and state == "online":
            state += f" ({robot.hindrance})"
        if robot.outdated:
            state += ", outdated"
        if robot.wipe:
            state += f", wipe {robot.wipe.in_words}"
        subjects, seen = ", ".join(robot.subjects), robot.seen and f"{robot.seen:%F %R}"
        rows.append((robot.name, state, robot.site, robot.hardware, subjects, robot.release, seen))
    table(("ROBOT", "STATE", "SITE", "HARDWARE", "SUBJECTS", "RELEASE", "SEEN (UTC)"), rows)
    if advice := next((robot.outdated for robot in page.items if robot.outdated), None):
        print(f"\n{advice}")

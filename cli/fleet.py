"""covey fleet."""

import json
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, table

app = typer.Typer(help="Invite, list, move and isolate robots.", no_args_is_help=True)

Robot = Annotated[str, typer.Argument(metavar="ROBOT")]
Site = Annotated[str | None, typer.Option(metavar="NAME")]
Hardware = Annotated[str | None, typer.Option(metavar="MODEL")]
Subjects = Annotated[
    list[str] | None,
    typer.Option("--subject", metavar="NAME", help="Whose data it holds. Repeat it for each."),
]


@app.command()
def invite(
    robot: Robot,
    subjects: Subjects = None,
    site: Site = None,
    hardware: Hardware = None,
    hours: Annotated[float, typer.Option(help="Until the token expires.")] = 24,
    again: Annotated[
        bool, typer.Option("--again", help="For a robot that has expired or lost its keys.")
    ] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Print a token with which one robot can enrol, once. Keep it secret."""
    from covey.core import tls
    from covey.server import membership
    from covey.server.fleet import Fleet

    token = membership.invite(
        Fleet(fleet),
        robot,
        site=site,
        hardware=hardware,
        subjects=subjects or (),
        hours=hours,
        again=again,
    )
    expires = tls.expiry(token.certificate).isoformat()
    answer(as_json, {"robot": token.robot, "token": token.text(), "expires": expires}, token.text())


@app.command("list")
def list_robots(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show each robot's state. Why it is not ready takes consent to monitoring."""
    from covey.server import overview
    from covey.server.fleet import Fleet

    robots, _ = overview.listed(Fleet(fleet))
    if as_json:
        print(json.dumps({"robots": [each.model_dump(mode="json") for each in robots]}))
        return
    table(
        ("ROBOT", "STATE", "SITE", "HARDWARE", "SUBJECTS", "RELEASE", "SEEN (UTC)"),
        (
            (
                each.name,
                each.state
                + f" ({each.hindrance})" * bool(each.hindrance and each.state == "online")
                + (", outdated" if each.outdated else ""),
                each.site,
                each.hardware,
                ", ".join(each.subjects),
                each.release,
                each.seen and f"{each.seen:%F %R}",
            )
            for each in robots
        ),
    )
    if advice := next((robot.outdated for robot in robots if robot.outdated), None):
        print(f"\n{advice}")


@app.command()
def move(
    robot: Robot,
    subjects: Subjects = None,
    site: Site = None,
    hardware: Hardware = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Change a robot's site, model or subjects from now on. Its older data stays whose it was."""
    from covey.server import membership
    from covey.server.fleet import Fleet

    if not (subjects or site or hardware):
        raise typer.BadParameter("give --subject, --site or --hardware")
    now = membership.move(
        Fleet(fleet), robot, site=site, hardware=hardware, subjects=subjects or ()
    )
    text = f"{robot} is a {now.hardware} at {now.site}, with data of {', '.join(now.subjects)}"
    answer(as_json, {"robot": robot} | now.model_dump(), text)


@app.command()
def isolate(
    robot: Robot,
    lift: Annotated[bool, typer.Option("--lift", help="Let it back in.")] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Cut a robot off from training, upload and releases. Erasure orders still reach it."""
    from covey.server import membership
    from covey.server.fleet import Fleet

    membership.isolate(Fleet(fleet), robot, lift=lift)
    text = f"{robot} is {'no longer ' * lift}isolated"
    answer(as_json, {"robot": robot, "isolated": not lift}, text)

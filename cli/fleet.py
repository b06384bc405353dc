"""covey fleet."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from covey.cli.console import FleetFolder, Json, answer, table, tell

if TYPE_CHECKING:
    from covey.server.fleet import Fleet

app = typer.Typer(
    help="Invite, list, move, isolate, revoke and retire robots.", no_args_is_help=True
)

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
    from covey.core.protocol import tls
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


@app.command("import")
def import_sheet(
    file: Annotated[Path, typer.Argument(metavar="FILE", exists=True, dir_okay=False)],
    hours: Annotated[float, typer.Option(help="Until the tokens expire.")] = 24,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Leave it out. Repeat it for each.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of a CSV file.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show whom it would invite.")] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Invite the robots of a CSV or xlsx file, all or none, and print their tokens as CSV."""
    from covey.server import invitation_import
    from covey.server.fleet import Fleet

    done = invitation_import.invite(
        Fleet(fleet),
        file,
        hours=hours,
        ignore=ignore or (),
        sheet=sheet,
        encoding=encoding,
        dry_run=dry_run,
    )
    for warning in done.warnings:
        tell("warning", warning)
    if as_json:
        print(done.model_dump_json())
    elif dry_run:
        rows = ((row.robot, row.site, row.hardware, "; ".join(row.subjects)) for row in done.robots)
        table(("ROBOT", "SITE", "HARDWARE", "SUBJECTS"), rows)
    else:
        print(done.tokens_csv(), end="")


@app.command()
def uninvite(robot: Robot, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Withdraw a token that has not been used."""
    from covey.server import membership
    from covey.server.fleet import Fleet

    membership.uninvite(Fleet(fleet), robot)
    answer(as_json, {"robot": robot, "withdrawn": True}, f"The token for {robot} no longer works")


@app.command("list")
def list_robots(
    state: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as revoked, or 'invitation expired'.")
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Show each robot's state. Why it is not ready takes consent to monitoring."""
    from covey.server import overview
    from covey.server.fleet import Fleet

    states = {name: name for name in get_args(overview.State)}
    if state is not None and state not in states:
        raise typer.BadParameter(f"--state is one of: {', '.join(states)}")
    robots, _ = overview.listed(Fleet(fleet), state=states.get(state))
    if as_json:
        print(json.dumps({"robots": [robot.model_dump(mode="json") for robot in robots]}))
        return
    table(
        ("ROBOT", "STATE", "SITE", "HARDWARE", "SUBJECTS", "RELEASE", "SEEN (UTC)"),
        (
            (
                robot.name,
                robot.state
                + f" ({robot.hindrance})" * bool(robot.hindrance and robot.state == "online")
                + (", outdated" if robot.outdated else "")
                + (f", wipe {robot.wipe.in_words}" if robot.wipe else ""),
                robot.site,
                robot.hardware,
                ", ".join(robot.subjects),
                robot.release,
                robot.seen and f"{robot.seen:%F %R}",
            )
            for robot in robots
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
    keep_data: Annotated[
        bool, typer.Option("--keep-data", help="Leave the earlier subjects' data on the robot.")
    ] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Change a robot's site, model or subjects. If a subject leaves it, the robot is wiped."""
    from covey.server import membership
    from covey.server.fleet import Fleet

    if not (subjects or site or hardware):
        raise typer.BadParameter("give --subject, --site or --hardware")
    opened = Fleet(fleet)
    now = membership.move(
        opened, robot, site=site, hardware=hardware, subjects=subjects or (), keep_data=keep_data
    )
    text = f"{robot} is a {now.hardware} at {now.site}, with data of {', '.join(now.subjects)}"
    _report(opened, robot, text, as_json)


@app.command()
def isolate(
    robot: Robot,
    lift: Annotated[bool, typer.Option("--lift", help="Let it back in.")] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Cut a robot off from training, upload and releases. Erasures and revocations reach it."""
    from covey.server import membership
    from covey.server.fleet import Fleet

    membership.isolate(Fleet(fleet), robot, lift=lift)
    text = f"{robot} is {'no longer ' * lift}isolated"
    answer(as_json, {"robot": robot, "isolated": not lift}, text)


@app.command()
def revoke(robot: Robot, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Stop trusting a stolen or lost robot. All that it still gets is an order to erase."""
    from covey.server import membership
    from covey.server.fleet import Fleet

    membership.revoke(opened := Fleet(fleet), robot)
    _report(opened, robot, f"{robot} is revoked", as_json)


@app.command()
def retire(robot: Robot, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Take a robot out of service, and order it to erase everything."""
    from covey.server import membership
    from covey.server.fleet import Fleet

    membership.retire(opened := Fleet(fleet), robot)
    _report(opened, robot, f"{robot} is retired", as_json)


def _report(fleet: "Fleet", robot: str, text: str, as_json: bool) -> None:
    """Print the outcome of a step, with any wipe that the robot has yet to confirm."""
    from covey.server import overview

    found = overview.find(fleet, robot)
    if found.wipe and not found.wipe.confirmed:
        text += ". It is wiped at its next check-in; `covey fleet list` shows when it has confirmed"
    fields = found.model_dump(
        mode="json", include={"site", "hardware", "subjects", "state", "wipe"}
    )
    answer(as_json, {"robot": found.name} | fields, text)

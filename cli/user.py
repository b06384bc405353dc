"""covey user."""

import json
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, table

app = typer.Typer(help="Manage who may use the console and its API.", no_args_is_help=True)

User = Annotated[str, typer.Argument(metavar="NAME", help="With OIDC, their e-mail address.")]
Roles = Annotated[
    list[str],
    typer.Option(
        "--role", metavar="ROLE", help="officer, engineer, operator or clip-viewer. Repeat it."
    ),
]


@app.command()
def add(name: User, roles: Roles, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Add a user, and print their first sign-in link."""
    from covey.server.access import users
    from covey.server.fleet import Fleet

    link(users.add(Fleet(fleet), name, roles).name, fleet, as_json)


@app.command()
def link(name: User, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Print a sign-in link that works once, within a day. It also serves for a lost password."""
    from covey.server.access import credentials
    from covey.server.fleet import Fleet

    made = credentials.sign_in_link(Fleet(fleet), name)
    answer(as_json, {"name": name, "link": made}, made)


@app.command("list")
def list_users(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show each user's roles."""
    from covey.server.access import users
    from covey.server.fleet import Fleet

    with Fleet(fleet).reading() as connection:
        found = users.listed(connection)
    if as_json:
        print(json.dumps({"users": [user.model_dump() for user in found]}))
    else:
        table(("NAME", "ROLES"), ((user.name, ", ".join(user.roles)) for user in found))


@app.command("roles")
def set_roles(name: User, roles: Roles, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Replace a user's roles."""
    from covey.server.access import users
    from covey.server.fleet import Fleet

    user = users.set_roles(Fleet(fleet), name, roles)
    answer(as_json, user.model_dump(), f"{user.name}: {', '.join(user.roles)}")


@app.command()
def remove(name: User, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Remove a user. Their sessions and tokens end at once."""
    from covey.server.access import users
    from covey.server.fleet import Fleet

    users.remove(Fleet(fleet), name)
    answer(as_json, {"removed": name}, f"{name} can no longer sign in")


@app.command()
def token(
    name: User,
    scopes: Annotated[
        list[str],
        typer.Option("--scope", metavar="SCOPE", help="Such as training:read. Repeat it."),
    ],
    label: Annotated[str, typer.Option(help="What it is for.")] = "command line",
    days: Annotated[float, typer.Option(help="Until it expires.")] = 90,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Print a new API token for a user. They can revoke it under Account in the console."""
    from covey.server.access import credentials
    from covey.server.fleet import Fleet

    made = credentials.create_token(Fleet(fleet), name, label, scopes, days)
    answer(as_json, {"token": made}, made)

"""covey erasure."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from covey.cli.console import FleetFolder, Json, answer, table

if TYPE_CHECKING:
    from covey.compliance.erasure import Request

app = typer.Typer(help="Erase a subject's data.", no_args_is_help=True)


@app.command()
def request(
    subject: Annotated[str, typer.Argument(metavar="SUBJECT")],
    law: Literal["gdpr", "ccpa"] = "gdpr",
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """End all consent, and have the server and the subject's robots erase."""
    from covey.server import erasures
    from covey.server.fleet import Fleet

    made = erasures.request(Fleet(fleet), subject, law)
    answer(as_json, _fields(made), f"Request {made.id} is due on {made.due}")


@app.command()
def run(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Erase now. A running server does so by itself."""
    from covey.server import erasures
    from covey.server.fleet import Fleet

    _print(erasures.run(Fleet(fleet)), as_json)


@app.command("list")
def list_requests(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show every request. One is pending until each robot has acknowledged it."""
    from covey.compliance import erasure
    from covey.server.fleet import Fleet

    with Fleet(fleet).reading() as connection:
        _print(erasure.requests(connection), as_json)


def _fields(request: "Request") -> dict[str, object]:
    return request.model_dump(mode="json") | {"status": request.status}


def _print(requests: list["Request"], as_json: bool) -> None:
    if as_json:
        print(json.dumps({"requests": list(map(_fields, requests))}))
    else:
        rows = ((each.id, each.subject, each.law, each.due, each.status) for each in requests)
        table(("REQUEST", "SUBJECT", "LAW", "DUE", "STATUS"), rows)

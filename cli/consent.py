"""covey consent."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer
from covey.core.consent import Purpose

app = typer.Typer(help="Record what data subjects agree to.", no_args_is_help=True)

Subject = Annotated[str, typer.Argument(metavar="SUBJECT")]
Purposes = Annotated[
    list[Purpose], typer.Option("--purpose", case_sensitive=False, help="Repeat it for each.")
]


@app.command()
def grant(
    subject: Subject, purposes: Purposes, fleet: FleetFolder = Path(), as_json: Json = False
) -> None:
    """Record consent. A robot has it once all its subjects have given it."""
    from covey.server import subjects
    from covey.server.fleet import Fleet

    _print(subject, subjects.grant(Fleet(fleet), subject, purposes), as_json)


@app.command()
def withdraw(
    subject: Subject, purposes: Purposes, fleet: FleetFolder = Path(), as_json: Json = False
) -> None:
    """End consent: on the server at once, and on each robot at its next check-in."""
    from covey.server import subjects
    from covey.server.fleet import Fleet

    _print(subject, subjects.withdraw(Fleet(fleet), subject, purposes), as_json)


@app.command()
def show(subject: Subject, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show what a subject agrees to now."""
    from covey.server import subjects
    from covey.server.fleet import Fleet

    _print(subject, subjects.granted(Fleet(fleet), subject), as_json)


def _print(subject: str, granted: Collection[Purpose], as_json: bool) -> None:
    text = f"{subject} agrees to: {', '.join(sorted(granted)) or 'nothing'}"
    answer(as_json, {"subject": subject, "purposes": sorted(granted)}, text)

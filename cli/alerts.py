"""covey alerts."""

import json
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, table


def alerts(
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many.")] = 50,
    before: Annotated[
        int | None, typer.Option(min=1, max=2**31 - 1, metavar="ID", help="Only older ones.")
    ] = None,
    secret: Annotated[
        bool, typer.Option("--secret", help="Print the webhook's signing secret instead.")
    ] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Show what the fleet has had to say, newest first, and whether the webhook took it."""
    from covey.server.alerts import notifications as queue
    from covey.server.fleet import Fleet

    opened = Fleet(fleet)
    if secret:
        answer(as_json, {"secret": queue.secret(opened)}, queue.secret(opened))
        return
    with opened.reading() as connection:
        found = queue.listed(connection, before=before, limit=limit)
    if as_json:
        print(json.dumps({"alerts": [alert.model_dump(mode="json") for alert in found]}))
        return
    rows = []
    for alert in found:
        state = "delivered" if alert.delivered else alert.problem or "not sent"
        rows.append((alert.id, f"{alert.time:%F %R}", alert.kind, state, alert.text))
    table(("ID", "TIME (UTC)", "KIND", "WEBHOOK", "TEXT"), rows)

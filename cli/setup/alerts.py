"""covey alerts."""

from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.output import emit, print_json, table
from covey.core.errors import InputError
from covey.server.alerts import notifications
from covey.server.api.operations.alerts import AlertListing, list_alerts


@fleet_command
def alerts(
    client: ApiClient,
    request: AlertListing,
    limit: Annotated[int, typer.Option(min=1, max=10_000, help="How many.")] = 50,
    secret: Annotated[
        bool, typer.Option("--secret", help="Print the webhook's signing secret instead.")
    ] = False,
) -> None:
    """Show the alerts, newest first, and whether each was delivered to the webhook."""
    if secret:
        if client.fleet is None:
            raise InputError("no token may read the webhook's secret; give --fleet DIR")
        text = notifications.secret(client.fleet)
        emit(client.as_json, {"secret": text}, text)
        return
    page = client.pages(list_alerts, request, limit=limit)
    if client.as_json:
        print_json({"alerts": page.items})
        return
    rows = []
    for alert in page.items:
        state = "delivered" if alert.delivered else alert.problem or "not sent"
        rows.append((alert.id, f"{alert.time:%F %R}", alert.kind, state, alert.text))
    table(("ID", "TIME (UTC)", "KIND", "WEBHOOK", "TEXT"), rows)

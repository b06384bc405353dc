"""covey ledger."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.console import FleetFolder, Json, show

if TYPE_CHECKING:
    from covey.compliance.verification import Verified

app = typer.Typer(help="Export and verify the ledger.", no_args_is_help=True)


@app.command()
def export(
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="JSON Lines.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write the ledger for an auditor, without its personal details."""
    from covey.server.fleet import Fleet

    _print(Fleet(fleet).export_ledger(out), as_json)


@app.command()
def verify(
    file: Annotated[
        Path | None, typer.Argument(help="An export. Without one, the fleet's own ledger.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="HEX", help="The public key that must have signed FILE.")
    ] = None,
    since: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier export that it must extend.")
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Check every entry against the signed checkpoint."""
    from covey.compliance.verification import verify_export
    from covey.server.fleet import Fleet

    if key and not file:
        raise typer.BadParameter("it applies to an export; name a FILE", param_hint="--key")
    _print(verify_export(file, key, since) if file else Fleet(fleet).verify_ledger(since), as_json)


def _print(verified: "Verified", as_json: bool) -> None:
    if as_json:
        print(verified.model_dump_json())
        return
    entries = f"{verified.entries} verified, {verified.erased} of them erased"
    kinds = [(f"  {kind}", count) for kind, count in verified.kinds.items()]
    show([("Entries", entries), *kinds, ("Root", verified.root), ("Signed by", verified.key)])

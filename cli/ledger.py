"""covey ledger."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, progress_bars, show
from covey.cli.signing import LedgerKey, trusted_ledger_key

if TYPE_CHECKING:
    from covey.compliance.ledger.verification import VerifiedLedger

Out = Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="A new file.")]

app = typer.Typer(help="Export and verify the ledger.", no_args_is_help=True)


@app.command()
def export(
    out: Out,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write the ledger for an auditor, without its personal details."""
    from covey.server.fleet import Fleet

    with progress_bars() as progress:
        verified = Fleet(fleet).export_ledger(out, progress)
    _print(verified, as_json)


@app.command()
def verify(
    file: Annotated[
        Path | None, typer.Argument(help="An export or a proof. Without one, the fleet's ledger.")
    ] = None,
    key: LedgerKey = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An earlier checkpoint or export that it must extend."),
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Check every entry against the signed checkpoint."""
    if key and not file:
        raise typer.BadParameter("it applies to an export; name a FILE", param_hint="--key")
    with progress_bars() as progress:
        if file:
            from covey.compliance.exports import verify_export

            file.stat()  # a missing file is the first thing to say
            signer = trusted_ledger_key(fleet, key, checkpoint)
            verified = verify_export(file, signer, checkpoint, progress)
        else:
            from covey.server.fleet import Fleet

            verified = Fleet(fleet).verify_ledger(checkpoint, progress)
    _print(verified, as_json)


@app.command("checkpoint")
def write_checkpoint(out: Out, fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Write the signed head of the ledger, to be kept away from the server."""
    from covey.core.system.files import refuse_existing, write_atomically
    from covey.server.fleet import Fleet

    refuse_existing(out)
    with (opened := Fleet(fleet)).reading() as connection:
        note = opened.ledger(connection).checkpoint()
    write_atomically(out, note.encode())
    key = opened.public_key("ledger").hex()
    answer(as_json, {"checkpoint": note, "key": key}, f"Wrote {out}, signed by {key}")


@app.command()
def prove(
    entry: Annotated[int, typer.Argument(min=0, max=2**31 - 1, help="Its position, from 0.")],
    out: Out,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write the proof that one entry is in the ledger, without the others."""
    from covey.core.system.files import refuse_existing, write_atomically
    from covey.server.fleet import Fleet

    refuse_existing(out)
    with (opened := Fleet(fleet)).reading() as connection:
        proof = opened.ledger(connection).inclusion(entry)
    write_atomically(out, proof.to_json() + b"\n")
    answer(as_json, proof.model_dump(mode="json"), f"Wrote {out}")


def _print(verified: "VerifiedLedger", as_json: bool) -> None:
    if as_json:
        print(verified.model_dump_json())
        return
    entries = f"{verified.entries} verified, {verified.erased} of them erased"
    entries += f", {verified.lost} without a body since a restore" if verified.lost else ""
    kinds = [(f"  {kind}", count) for kind, count in verified.kinds.items()]
    show([("Entries", entries), *kinds, ("Root", verified.root), ("Signed by", verified.key)])

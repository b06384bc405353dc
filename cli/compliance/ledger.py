"""covey ledger."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.options import OutFile
from covey.cli.shared.output import emit, progress_bars
from covey.compliance.exports import verify_export
from covey.compliance.ledger.verification import VerifiedLedger
from covey.core.errors import InputError, RefusedError
from covey.core.system.files import write_new
from covey.core.values import Value
from covey.server.api.operations import ledger

app = typer.Typer()
LedgerKey = Annotated[
    str | None,
    typer.Option(metavar="HEX", help="The key that must have signed it. [default: the fleet's]"),
]
EarlierCheckpoint = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="An earlier checkpoint or export that it must extend."),
]


@app.command()
@fleet_command
def export(client: ApiClient, out: OutFile) -> None:
    """Write the ledger for an auditor, without its personal details."""
    exported = client.run(ledger.export_ledger, Value(), out)
    if not exported.verified:
        raise RefusedError(exported.fault)
    _print(exported.verified, client.as_json)


@app.command()
@fleet_command
def verify(
    client: ApiClient,
    file: Annotated[
        Path | None, typer.Argument(help="An export or a proof. Without one, the fleet's ledger.")
    ] = None,
    key: LedgerKey = None,
    checkpoint: EarlierCheckpoint = None,
) -> None:
    """Check every entry against the signed checkpoint."""
    if key and not file:
        raise typer.BadParameter("it applies to an export; name a FILE", param_hint="--key")
    if file:
        file.stat()  # a missing file is the first thing to say
        signer = trusted_key(client, key, checkpoint)
        with progress_bars() as progress:
            verified = verify_export(file, signer, checkpoint, progress)
    else:
        verified = client(ledger.verify_ledger, checkpoint=checkpoint)
    _print(verified, client.as_json)


@app.command("checkpoint")
@fleet_command
def write_checkpoint(client: ApiClient, out: OutFile) -> None:
    """Write the signed head of the ledger, to be kept away from the server."""
    head = client(ledger.show_checkpoint)
    write_new(out, head.checkpoint.encode())
    emit(client.as_json, head, f"Wrote {out}, signed by {head.key}")


@app.command()
@fleet_command
def prove(client: ApiClient, request: ledger.ProofQuery, out: OutFile) -> None:
    """Write the proof that one entry is in the ledger, without the others."""
    proof = client.run(ledger.prove_entry, request)
    write_new(out, proof.to_json() + b"\n")
    emit(client.as_json, proof, f"Wrote {out}")


def known_key(client: ApiClient, key: str | None) -> str | None:
    """The key that was given, or else the fleet's, if there is a fleet."""
    if key is not None:
        return key
    if fleet := client.fleet_if_any:
        return fleet.public_key("ledger").hex()
    return client(ledger.show_checkpoint).key if client.server else None


def trusted_key(client: ApiClient, key: str | None, checkpoint: Path | None) -> str | None:
    """The key to check a file against. None only where an earlier checkpoint pins the signer."""
    if (key := known_key(client, key)) is None and checkpoint is None:
        raise InputError(
            "anyone can sign a ledger, so say whose this must be: give the fleet's public key with "
            "--key, its directory with --fleet, or a checkpoint that you kept with --checkpoint"
        )
    return key


def _print(verified: VerifiedLedger, as_json: bool) -> None:
    entries = f"{verified.entries} verified, {verified.erased} of them erased"
    entries += f", {verified.lost} without a body since a restore" if verified.lost else ""
    kinds = [(f"  {kind}", count) for kind, count in verified.kinds.items()]
    last = ("Root", verified.root), ("Signed by", verified.key)
    emit(as_json, verified, [("Entries", entries), *kinds, *last])

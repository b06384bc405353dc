"""covey ledger."""

import time
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.output import answer, progress_bars, show
from covey.compliance.exports import verify_export
from covey.compliance.ledger.verification import VerifiedLedger
from covey.core.errors import InputError, RefusedError
from covey.core.system.files import refuse_existing, write_new
from covey.core.system.progress import Progress
from covey.server.api.operations import ledger
from covey.server.rights.background import Task

app = typer.Typer()
LedgerKey = Annotated[
    str | None,
    typer.Option(metavar="HEX", help="The key that must have signed it. [default: the fleet's]"),
]
EarlierCheckpoint = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="An earlier checkpoint or export that it must extend."),
]
_Out = Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="A new file.")]
_POLL_S = 0.5


@app.command()
@fleet_command
def export(client: ApiClient, out: _Out) -> None:
    """Write the ledger for an auditor, without its personal details."""
    refuse_existing(out)
    with progress_bars() as progress:
        if client.fleet:
            verified = client.fleet.export_ledger(out, progress)
        else:
            verified = run_on_server(client, "export", progress, out=out)
    _print(verified, client.as_json)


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
    with progress_bars() as progress:
        if file:
            file.stat()  # a missing file is the first thing to say
            signer = trusted_key(client, key, checkpoint)
            verified = verify_export(file, signer, checkpoint, progress)
        elif client.fleet:
            verified = client.fleet.verify_ledger(checkpoint, progress)
        else:
            verified = run_on_server(client, "verify", progress, checkpoint)
    _print(verified, client.as_json)


@app.command("checkpoint")
@fleet_command
def write_checkpoint(client: ApiClient, out: _Out) -> None:
    """Write the signed head of the ledger, to be kept away from the server."""
    head = client(ledger.show_checkpoint)
    write_new(out, head.checkpoint.encode())
    answer(client.as_json, dict(head), f"Wrote {out}, signed by {head.key}")


@app.command()
@fleet_command
def prove(client: ApiClient, request: ledger.ProofQuery, out: _Out) -> None:
    """Write the proof that one entry is in the ledger, without the others."""
    proof = client.run(ledger.prove_entry, request)
    write_new(out, proof.to_json() + b"\n")
    answer(client.as_json, proof.model_dump(mode="json"), f"Wrote {out}")


def run_on_server(
    client: ApiClient,
    task: Task,
    progress: Progress,
    checkpoint: Path | None = None,
    out: Path | None = None,
) -> VerifiedLedger:
    """Start a task in the console's background, wait for it, and download its file to `out`."""
    job = client(ledger.start_ledger_job, task=task, checkpoint=checkpoint)
    while job.state == "running":
        time.sleep(_POLL_S)
        jobs = {
            (other.task, other.started): other for other in client(ledger.list_ledger_jobs).root
        }
        if (task, job.started) not in jobs:
            raise InputError("the server was restarted, or the task was begun anew; try again")
        if (job := jobs[task, job.started]).total:
            progress("Entries", job.done, job.total)
    if out and job.file:
        client.run(ledger.download_ledger_file, ledger.NamedTask(task=task), out)
    if not job.verified:
        raise (RefusedError if job.state == "refused" else InputError)(job.error or "")
    return job.verified


def known_key(client: ApiClient, key: str | None) -> str | None:
    """The key that was given, or else the fleet's, if there is a fleet."""
    if key is not None:
        return key
    if client.server:
        return client(ledger.show_checkpoint).key
    if (client.folder / "fleet.toml").exists() and client.fleet:
        return client.fleet.public_key("ledger").hex()
    return None


def trusted_key(client: ApiClient, key: str | None, checkpoint: Path | None) -> str | None:
    """The key to check a file against. None only where an earlier checkpoint pins the signer."""
    if (key := known_key(client, key)) is None and checkpoint is None:
        raise InputError(
            "anyone can sign a ledger, so say whose this must be: give the fleet's public key with "
            "--key, its directory with --fleet, or a checkpoint that you kept with --checkpoint"
        )
    return key


def _print(verified: VerifiedLedger, as_json: bool) -> None:
    if as_json:
        print(verified.model_dump_json())
        return
    entries = f"{verified.entries} verified, {verified.erased} of them erased"
    entries += f", {verified.lost} without a body since a restore" if verified.lost else ""
    kinds = [(f"  {kind}", count) for kind, count in verified.kinds.items()]
    show([("Entries", entries), *kinds, ("Root", verified.root), ("Signed by", verified.key)])

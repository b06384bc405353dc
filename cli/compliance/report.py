"""covey report."""

import json
import shutil
import zipfile
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from covey.cli.compliance.ledger import EarlierCheckpoint, LedgerKey, trusted_key
from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.options import unused_folder
from covey.cli.shared.output import emit, json_fields, progress_bars, warn
from covey.compliance.ledger.verification import VerifiedLedger
from covey.compliance.reports import packs
from covey.core.system.files import atomic_file, claim_folder
from covey.core.values import Value
from covey.server.api.operations import ledger

app = typer.Typer()


@app.command()
@fleet_command
def processing(
    client: ApiClient,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file: HTML, or JSON if named .json.")
    ] = None,
) -> None:
    """Make the record of processing of GDPR Article 30. Without --out it is printed."""
    is_json = out and out.suffix.lower() == ".json"
    request = ledger.ProcessingQuery(format="json" if is_json else "html")
    _warn_of(client.write_or_print(ledger.report_processing, request, out).incomplete)


@app.command()
@fleet_command
def requests(
    client: ApiClient,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new CSV file.")] = None,
    months: Annotated[int, typer.Option(min=1, max=1200, help="How far back to go.")] = 24,
) -> None:
    """Make the log of subjects' requests, as CSV. Without --out it is printed."""
    request = ledger.RequestLogQuery(months=months, format="csv")
    client.write_or_print(ledger.report_requests, request, out)


@app.command("audit")
@fleet_command
def write_pack(
    client: ApiClient,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder.")] = None,
) -> None:
    """Write a pack that an auditor can verify offline. It names no data subject."""
    folder = out or unused_folder("covey-audit")
    claim_folder(folder, create=False)
    with TemporaryDirectory() as scratch:
        verified = client.run(ledger.make_audit_pack, Value(), path := Path(scratch, "pack.zip"))
        with zipfile.ZipFile(path) as archive:
            for member in zipfile.Path(archive, "audit-pack/").iterdir():
                with member.open("rb") as source, atomic_file(folder / member.name) as file:
                    shutil.copyfileobj(source, file)
    _warn_of(json.loads((folder / "processing.json").read_bytes())["incomplete"])
    _print(verified, f"Wrote {folder}", folder, client.as_json)


@app.command()
@fleet_command
def verify(
    client: ApiClient,
    folder: Annotated[Path, typer.Argument(help="From `covey report audit`.")],
    key: LedgerKey = None,
    checkpoint: EarlierCheckpoint = None,
) -> None:
    """Check an audit pack: its ledger, and each report against it."""
    signer = trusted_key(client, key, checkpoint)
    with progress_bars() as progress:
        verified = packs.verify(folder, signer, checkpoint, progress)
    _print(verified, f"{folder} is whole", folder, client.as_json)


def _warn_of(missing: Sequence[str]) -> None:
    if missing:
        warn(f"the record is incomplete; set {', '.join(missing)} in fleet.toml")


def _print(verified: VerifiedLedger, lead: str, folder: Path, as_json: bool) -> None:
    text = f"{lead}: {verified.entries} entries, signed by {verified.key}"
    emit(as_json, json_fields(verified, pack=folder), text)

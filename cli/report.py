"""covey report."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, progress_bars, tell, unused_folder
from covey.cli.signing import LedgerKey, trusted_ledger_key

if TYPE_CHECKING:
    from covey.compliance.ledger.verification import VerifiedLedger

app = typer.Typer(help="Write reports for authorities and auditors.", no_args_is_help=True)


@app.command()
def processing(
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file: HTML, or JSON if named .json.")
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Make the record of processing of GDPR Article 30. Without --out it is printed."""
    from covey.compliance.reports import processing
    from covey.server.fleet import Fleet

    record = processing.record(Fleet(fleet))
    _warn_of(record.incomplete)
    wants_json = out is not None and out.suffix.lower() == ".json"
    text = record.model_dump_json(indent=2) if wants_json else processing.html(record)
    _give(text.encode(), out, record.model_dump(mode="json") if as_json else None)


@app.command()
def requests(
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new CSV file.")] = None,
    months: Annotated[int, typer.Option(min=1, max=1200, help="How far back to go.")] = 24,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Make the log of subjects' requests, as CSV. Without --out it is printed."""
    from covey.compliance.reports import request_log
    from covey.server.fleet import Fleet

    lines = request_log.lines(Fleet(fleet), months)
    fields = {"requests": [line.model_dump(mode="json") for line in lines]}
    _give(request_log.as_csv(lines), out, fields if as_json else None)


@app.command()
def audit(
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new or empty folder.")] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write a pack that an auditor can verify offline. It names no data subject."""
    from covey.compliance.reports import audit
    from covey.server.fleet import Fleet

    opened, folder = Fleet(fleet), out or unused_folder("covey-audit")
    _warn_of(tuple(opened.settings.controller.missing()))
    with progress_bars() as progress:
        _print(audit.write(opened, folder, progress), f"Wrote {folder}", folder, as_json)


@app.command()
def verify(
    folder: Annotated[Path, typer.Argument(help="From `covey report audit`.")],
    key: LedgerKey = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An earlier one, that it must extend.")
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Check an audit pack: its ledger, and each report against it."""
    from covey.compliance.reports import packs

    signer = trusted_ledger_key(fleet, key, checkpoint)
    with progress_bars() as progress:
        verified = packs.verify(folder, signer, checkpoint, progress)
    _print(verified, f"{folder} is whole", folder, as_json)


def _give(data: bytes, out: Path | None, fields: object) -> None:
    from covey.core.system.files import refuse_existing, write_atomically

    if out:
        refuse_existing(out)
        write_atomically(out, data, private=True)
    if fields is not None:
        print(json.dumps(fields))
    elif out:
        print(f"Wrote {out}")
    else:
        typer.echo(data, nl=False)


def _warn_of(missing: tuple[str, ...]) -> None:
    if missing:
        tell("warning", f"the record is incomplete; set {', '.join(missing)} in fleet.toml")


def _print(verified: "VerifiedLedger", lead: str, folder: Path, as_json: bool) -> None:
    text = f"{lead}: {verified.entries} entries, signed by {verified.key}"
    answer(as_json, verified.model_dump(mode="json") | {"pack": folder}, text)

"""The commands of covey release that look after keys."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from covey.cli.shared import signing
from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command, printer
from covey.cli.shared.options import FleetFolder, Json, OutFile
from covey.cli.shared.output import Rows, emit, notify, show, warn
from covey.cli.shared.signing import (
    Keys,
    PassphraseFile,
    Signer,
    keyring,
    new_passphrase,
    signing_command,
)
from covey.cli.shared.target import local_only
from covey.core.errors import InputError
from covey.core.system.files import refuse_existing
from covey.core.values import Value
from covey.server import releases
from covey.server.api.operations.releases import export_draft, show_keys, submit_draft
from covey.server.fleet import Fleet
from covey.server.signing import ceremony, custody, drafts
from covey.server.signing import keys as key_files
from covey.server.signing.drafts import DraftStatus
from covey.server.signing.upkeep import KeyStatus

app = typer.Typer()


@printer(show_keys)
def _print_keys(status: KeyStatus) -> None:
    rows: Rows = [("Fingerprint", status.root)]
    for role in status.roles:
        listed, until = ", ".join(map(drafts.short, role.keys)), role.expires
        text = f"{role.threshold} of {listed}" + (f"; signed until {until:%F}" if until else "")
        rows.append((role.role.capitalize(), text))
    rows.append(("Authority", f"number {status.authority}"))
    rows.append(("Delegated", "the server holds a release key" if status.delegated else "no"))
    show(rows + (_rows(status.pending) if status.pending else []))


@app.command()
def keygen(
    file: Annotated[Path, typer.Argument(help="A new file.")],
    passphrase_file: PassphraseFile = None,
    as_json: Json = False,
) -> None:
    """Make a key, and FILE.pub to name in `covey release rotate`. It needs no fleet."""
    refuse_existing(file)
    passphrase = new_passphrase(passphrase_file)
    keyid = key_files.public_half(key_files.generate(file, passphrase)).keyid
    if not passphrase:
        warn(f"{file} has {signing.NO_PASSPHRASE}")
    fields = {"key": keyid, "public": f"{file}.pub", "passphrase": bool(passphrase)}
    emit(as_json, fields, f"Made key {drafts.short(keyid)}. Its public half is {file}.pub")


@app.command()
def protect(
    file: Annotated[Path, typer.Argument(help="The key's private half.")],
    passphrase_file: PassphraseFile = None,
    new_passphrase_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its first line. [default: a prompt]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Give a key a new passphrase."""
    key_files.public_key(file)
    if not (new := new_passphrase(new_passphrase_file, environment=False)):
        raise InputError("give the new passphrase at the prompt, or with --new-passphrase-file")
    key_files.protect(file, signing.passphrase_of(passphrase_file), new)
    emit(as_json, {"file": file}, f"{file} has its new passphrase. Older copies do not")


@app.command()
@local_only(signing.NEEDS_KEYS)
def move_keys(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Outside the fleet directory.")],
    passphrase_file: PassphraseFile = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Move the root and release keys out of the fleet directory, under a passphrase."""
    moved = custody.move(Fleet(fleet), folder, lambda: new_passphrase(passphrase_file))
    text = (
        f"Moved {len(moved)} key(s) to {moved[0].parent}. Keep them away from the server, with a "
        "second copy, for no backup has them. Name them with --keys when you sign"
    )
    emit(as_json, {"moved": [str(path) for path in moved]}, text)


@app.command()
@signing_command
def rotate(
    signer: Signer,
    role: Literal["root", "release", "online", "authority"],
    trust: Annotated[
        list[Path] | None,
        typer.Option(metavar="KEY.pub", help="Each key that the role has from now on."),
    ] = None,
    threshold: Annotated[int | None, typer.Option(help="How many of them must sign.")] = None,
) -> None:
    """Replace a role's keys. The root keys sign this, and so do the keys that take over."""
    if role != "authority":
        status = ceremony.rotate(signer.fleet, role, trust or (), threshold, signer.keys)
    elif trust or threshold is not None:
        raise InputError("the server makes the authority's key; leave out --trust and --threshold")
    else:
        status = ceremony.rotate_authority(signer.fleet, signer.keys)
    _report(status, signer.as_json)


@app.command()
@signing_command
def renew(
    signer: Signer,
    root: Annotated[bool, typer.Option("--root", help="The root, not the approvals.")] = False,
) -> None:
    """Sign the approvals for another year, or the root for another ten."""
    _report(ceremony.renew(signer.fleet, root=root, ring=signer.keys), signer.as_json)


@app.command()
@local_only(signing.NEEDS_KEYS)
def sign(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="From `draft`. It needs no fleet.")
    ] = None,
    root: signing.Root = None,
    keys: Keys = None,
    passphrase_file: PassphraseFile = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask on a terminal.")] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Add your signature to the change that waits."""
    ring = keyring(fleet, keys, passphrase_file)
    draft = drafts.read(file) if file else ceremony.read_pending(Fleet(fleet))
    drafts.require_root(draft, signing.trusted_root(fleet, root))
    if sys.stdin.isatty() and not yes:
        for change in drafts.status_of(draft).changes:
            notify(f"fleet {draft.fleet}", change)
        typer.confirm("Sign this?", abort=True, err=True)
    if file:
        _report(drafts.sign_file(file, draft, ring), as_json, f"covey release submit {file}")
    else:
        _report(ceremony.sign(Fleet(fleet), draft, ring), as_json)


@app.command("draft")
@fleet_command
def write_draft(client: ApiClient, out: OutFile) -> None:
    """Write the change that waits to a file, to be signed on another machine."""
    _report(client.run(export_draft, Value(), out), client.as_json, f"covey release sign {out}")


printer(submit_draft)(lambda status: _report(status, as_json=False))


@app.command()
@local_only("no token may drop a change that the key holders have begun")
def discard(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Drop the change that waits. Revocations stay."""
    changes = ceremony.discard_pending(Fleet(fleet)).changes
    emit(as_json, {"discarded": changes}, "Dropped the change, but for any revocation in it")


@app.command()
@local_only(signing.NEEDS_KEYS)
def delegate(
    revoke: Annotated[bool, typer.Option("--revoke", help="Delete the server's copy.")] = False,
    keys: Keys = None,
    passphrase_file: PassphraseFile = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Give the server a release key, so that it signs what passes the gates, and renews."""
    releases.delegate(Fleet(fleet), revoke=revoke, keys=keyring(fleet, keys, passphrase_file))
    holds = "no longer holds" if revoke else "holds"
    emit(as_json, {"delegated": not revoke}, f"The server {holds} a release key")


def _rows(status: DraftStatus) -> Rows:
    rows: Rows = [("Change", change) for change in status.changes]
    return rows + [("Needs", missing) for missing in status.missing]


def _report(status: DraftStatus, as_json: bool, next_command: str | None = None) -> None:
    next_command = next_command or ("covey release sign" if status.missing else None)
    last = ("Next", next_command) if next_command else ("Done", "robots follow at check-in")
    emit(as_json, status, [*_rows(status), last])

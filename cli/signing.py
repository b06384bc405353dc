"""The commands of covey release that look after keys, and the options that signing shares."""

import getpass
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from covey.cli.console import FleetFolder, Json, answer, show, tell
from covey.cli.target import local_only

if TYPE_CHECKING:
    from covey.server.signing.drafts import DraftStatus
    from covey.server.signing.keys import Keyring, Passphrase

NEEDS_KEYS = "it needs the offline keys"
Keys = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH",
        exists=True,
        help="A key, or a folder of them. [default: FLEET/offline-keys]",
    ),
]
PassphraseFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Its first line. [default: COVEY_PASSPHRASE, or a prompt]"),
]
LeaveUnsigned = Annotated[
    bool, typer.Option("--draft", help="Sign nothing now: leave it for `covey release sign`.")
]
Root = Annotated[
    str | None,
    typer.Option(metavar="FINGERPRINT", help="From `covey release keys`. [default: the fleet's]"),
]
NO_PASSPHRASE = "no passphrase, so whoever can read the file can sign; see `covey release protect`"


def keyring(
    fleet: Path, keys: list[Path] | None, passphrase_file: Path | None, draft: bool = False
) -> "Keyring":
    from covey.server.signing.keys import Keyring

    passphrase = _passphrase(passphrase_file)
    if keys or draft:
        return Keyring(*(() if draft else keys or ()), passphrase=passphrase)
    return Keyring.of(fleet, passphrase)


def new_passphrase(file: Path | None, *, environment: bool = True) -> str | None:
    """It asks only on a terminal."""
    from covey.core.errors import InputError
    from covey.server.signing.keys import from_environment, read_passphrase

    given = read_passphrase(file) if file else from_environment() if environment else None
    if given or not sys.stdin.isatty():
        return given
    if (typed := _ask("New passphrase (empty for none): ")) and typed != _ask("Again: "):
        raise InputError("the two passphrases differ; nothing was changed")
    return typed or None


def trusted_root(fleet: Path, root: str | None) -> str:
    """The fingerprint of the root that a file must rest on."""
    from covey.core.errors import InputError

    if root is not None:
        return root
    if not (fleet / "fleet.toml").exists():
        raise InputError(
            "anyone can make a root, so say whose this must be: give the fingerprint from "
            "`covey release keys` with --root, or the fleet's directory with --fleet"
        )
    from covey.server.fleet import Fleet
    from covey.server.signing import upkeep

    return upkeep.status(Fleet(fleet)).root


def next_step(standing: "DraftStatus") -> str:
    return f"It needs {' and '.join(standing.missing)}. Next: covey release sign"


def keys_(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Show which keys robots trust, until when, and what awaits signatures."""
    from covey.server.fleet import Fleet
    from covey.server.signing import drafts, upkeep

    found = upkeep.status(Fleet(fleet))
    if as_json:
        print(found.model_dump_json())
        return
    rows: list[tuple[str, object]] = [("Fingerprint", found.root)]
    for role in found.roles:
        listed, until = ", ".join(map(drafts.short, role.keys)), role.expires
        text = f"{role.threshold} of {listed}" + (f"; signed until {until:%F}" if until else "")
        rows.append((role.role.capitalize(), text))
    rows.append(("Authority", f"number {found.authority}"))
    rows.append(("Delegated", "the server holds a release key" if found.delegated else "no"))
    show(rows + (_rows(found.pending) if found.pending else []))


def keygen(
    file: Annotated[Path, typer.Argument(help="A new file.")],
    passphrase_file: PassphraseFile = None,
    as_json: Json = False,
) -> None:
    """Make a key, and FILE.pub to name in `covey release rotate`. It needs no fleet."""
    from covey.core.system.files import refuse_existing
    from covey.server.signing import drafts, keys

    refuse_existing(file)
    passphrase = new_passphrase(passphrase_file)
    keyid = keys.public_half(keys.generate(file, passphrase)).keyid
    if not passphrase:
        tell("warning", f"{file} has {NO_PASSPHRASE}")
    fields = {"key": keyid, "public": f"{file}.pub", "passphrase": bool(passphrase)}
    answer(as_json, fields, f"Made key {drafts.short(keyid)}. Its public half is {file}.pub")


def protect(
    file: Annotated[Path, typer.Argument(help="The key's private half.")],
    passphrase_file: PassphraseFile = None,
    new_passphrase_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Its first line. [default: a prompt]")
    ] = None,
    as_json: Json = False,
) -> None:
    """Give a key a new passphrase."""
    from covey.core.errors import InputError
    from covey.server.signing import keys

    keys.public_key(file)
    if not (new := new_passphrase(new_passphrase_file, environment=False)):
        raise InputError("give the new passphrase at the prompt, or with --new-passphrase-file")
    keys.protect(file, _passphrase(passphrase_file), new)
    answer(as_json, {"file": file}, f"{file} has its new passphrase. Older copies do not")


@local_only(NEEDS_KEYS)
def move_keys(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Outside the fleet directory.")],
    passphrase_file: PassphraseFile = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Move the root and release keys out of the fleet directory, under a passphrase."""
    from covey.server.fleet import Fleet
    from covey.server.signing import custody

    moved = custody.move(Fleet(fleet), folder, lambda: new_passphrase(passphrase_file))
    text = (
        f"Moved {len(moved)} key(s) to {moved[0].parent}. Keep them away from the server, with a "
        "second copy, for no backup has them. Name them with --keys when you sign"
    )
    answer(as_json, {"moved": [str(path) for path in moved]}, text)


@local_only(NEEDS_KEYS)
def rotate(
    role: Literal["root", "release", "online", "authority"],
    trust: Annotated[
        list[Path] | None,
        typer.Option(metavar="KEY.pub", help="Each key that the role has from now on."),
    ] = None,
    threshold: Annotated[int | None, typer.Option(help="How many of them must sign.")] = None,
    keys: Keys = None,
    passphrase_file: PassphraseFile = None,
    draft: LeaveUnsigned = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Replace a role's keys. The root keys sign this, and so do the keys that take over."""
    from covey.core.errors import InputError
    from covey.server.fleet import Fleet
    from covey.server.signing import ceremony

    ring = keyring(fleet, keys, passphrase_file, draft)
    if role != "authority":
        _report(ceremony.rotate(Fleet(fleet), role, trust or (), threshold, ring), as_json)
    elif trust or threshold is not None:
        raise InputError("the server makes the authority's key; leave out --trust and --threshold")
    else:
        _report(ceremony.rotate_authority(Fleet(fleet), ring), as_json)


@local_only(NEEDS_KEYS)
def renew(
    root: Annotated[bool, typer.Option("--root", help="The root, not the approvals.")] = False,
    keys: Keys = None,
    passphrase_file: PassphraseFile = None,
    draft: LeaveUnsigned = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Sign the approvals for another year, or the root for another ten."""
    from covey.server.fleet import Fleet
    from covey.server.signing import ceremony

    ring = keyring(fleet, keys, passphrase_file, draft)
    _report(ceremony.renew(Fleet(fleet), root=root, ring=ring), as_json)


@local_only(NEEDS_KEYS)
def sign(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="From `draft`. It needs no fleet.")
    ] = None,
    root: Root = None,
    keys: Keys = None,
    passphrase_file: PassphraseFile = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask on a terminal.")] = False,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Add your signature to the change that waits."""
    from covey.server.fleet import Fleet
    from covey.server.signing import ceremony, drafts

    ring = keyring(fleet, keys, passphrase_file)
    if file:
        draft = drafts.read(file)
    else:
        with Fleet(fleet).reading() as connection:
            draft = ceremony.required(connection)
    drafts.require_root(draft, trusted_root(fleet, root))
    if sys.stdin.isatty() and not yes:
        for change in drafts.standing(draft).changes:
            tell(f"fleet {draft.fleet}", change)
        typer.confirm("Sign this?", abort=True, err=True)
    if file:
        _report(drafts.sign_file(file, draft, ring), as_json, f"covey release submit {file}")
    else:
        _report(ceremony.sign(Fleet(fleet), draft, ring), as_json)


def draft_(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Write the change that waits to a file, to be signed on another machine."""
    from covey.server.fleet import Fleet
    from covey.server.signing import ceremony

    _report(ceremony.export_draft(Fleet(fleet), out), as_json, f"covey release sign {out}")


def submit(
    file: Annotated[Path, typer.Argument(help="From `sign`.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Take the signatures from a file that was signed on another machine."""
    from covey.server.fleet import Fleet
    from covey.server.signing import ceremony, drafts

    _report(ceremony.submit(Fleet(fleet), drafts.read(file)), as_json)


def discard(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """Drop the change that waits. Revocations stay."""
    from covey.server.fleet import Fleet
    from covey.server.signing import ceremony

    with (opened := Fleet(fleet)).transaction() as ledger:
        changes = ceremony.discard(opened, ledger).changes
    answer(as_json, {"discarded": changes}, "Dropped the change, but for any revocation in it")


@local_only(NEEDS_KEYS)
def delegate(
    revoke: Annotated[bool, typer.Option("--revoke", help="Delete the server's copy.")] = False,
    keys: Keys = None,
    passphrase_file: PassphraseFile = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Give the server a release key, so that it signs what passes the gates, and renews."""
    from covey.server import releases
    from covey.server.fleet import Fleet

    releases.delegate(Fleet(fleet), revoke=revoke, keys=keyring(fleet, keys, passphrase_file))
    text = f"The server {'no longer ' * revoke}holds a release key"
    answer(as_json, {"delegated": not revoke}, text)


def _passphrase(file: Path | None) -> "Passphrase":
    from covey.server.signing.keys import from_environment, read_passphrase

    given = read_passphrase(file) if file else from_environment()
    return lambda key: given or (_ask(f"Passphrase of {key}: ") if sys.stdin.isatty() else None)


def _ask(prompt: str) -> str:
    try:
        return getpass.getpass(prompt)
    except EOFError:
        raise typer.Abort from None


def _rows(standing: "DraftStatus") -> list[tuple[str, object]]:
    rows: list[tuple[str, object]] = [("Change", change) for change in standing.changes]
    return rows + [("Needs", missing) for missing in standing.missing]


def _report(standing: "DraftStatus", as_json: bool, then: str | None = None) -> None:
    if as_json:
        print(standing.model_dump_json())
        return
    then = then or ("covey release sign" if standing.missing else None)
    show([*_rows(standing), ("Next", then) if then else ("Done", "robots follow at check-in")])


COMMANDS = keys_, keygen, protect, move_keys, rotate, renew, sign, draft_, submit, discard, delegate

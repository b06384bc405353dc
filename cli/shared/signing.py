"""The options and prompts of the commands that sign, or that check a signature."""

import getpass
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from covey.cli.shared.options import FleetFolder, Json
from covey.cli.shared.target import local_only
from covey.core.errors import InputError

if TYPE_CHECKING:
    from covey.server.fleet import Fleet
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


@dataclass(frozen=True)
class Signer:
    fleet: "Fleet"
    keys: "Keyring"
    draft: bool
    as_json: bool


def signing_command(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options for signing, as the `Signer` that it takes first."""

    def command(
        *,
        keys: Keys = None,
        passphrase_file: PassphraseFile = None,
        draft: LeaveUnsigned = False,
        fleet: FleetFolder = Path(),
        as_json: Json = False,
        **own: Any,
    ) -> None:
        from covey.server.fleet import Fleet

        ring = keyring(fleet, keys, passphrase_file, draft)
        function(Signer(Fleet(fleet), ring, draft, as_json), **own)

    _, *declared = inspect.signature(function).parameters.values()
    *shared, _ = inspect.signature(command).parameters.values()
    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__annotations__ |= {parameter.name: parameter.annotation for parameter in declared}
    command.__signature__ = inspect.Signature([*declared, *shared])  # type: ignore[attr-defined]
    return local_only(NEEDS_KEYS)(command)


def keyring(
    fleet: Path, keys: list[Path] | None, passphrase_file: Path | None, draft: bool = False
) -> "Keyring":
    from covey.server.signing.keys import Keyring

    passphrase = passphrase_of(passphrase_file)
    if keys or draft:
        return Keyring(*(() if draft else keys or ()), passphrase=passphrase)
    return Keyring.of(fleet, passphrase)


def new_passphrase(file: Path | None, *, environment: bool = True) -> str | None:
    """It asks only on a terminal."""
    from covey.server.signing.keys import from_environment, read_passphrase

    given = read_passphrase(file) if file else from_environment() if environment else None
    if given or not sys.stdin.isatty():
        return given
    if (entered := _ask("New passphrase (empty for none): ")) and entered != _ask("Again: "):
        raise InputError("the two passphrases differ; nothing was changed")
    return entered or None


def trusted_root(fleet: Path, root: str | None) -> str:
    """The fingerprint of the root that a file must rest on."""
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


def passphrase_of(file: Path | None) -> "Passphrase":
    from covey.server.signing.keys import from_environment, read_passphrase

    given = read_passphrase(file) if file else from_environment()
    return lambda key: given or (_ask(f"Passphrase of {key}: ") if sys.stdin.isatty() else None)


def _ask(prompt: str) -> str:
    try:
        return getpass.getpass(prompt)
    except EOFError:
        raise typer.Abort from None

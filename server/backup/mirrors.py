"""Give a fleet's vault a mirror that outlives the fleet's disk."""

import re
import tomllib
from pathlib import Path

import tomli_w

from covey.core.errors import InputError
from covey.core.system.files import load_toml, write_atomically
from covey.server.fleet import Fleet
from covey.server.storage.vault import Vault

REMEDY = "run `covey backup` once with --vault-mirror DIR, a new folder on another disk"


def require_outside(fleet: Fleet, mirror: Path | None) -> None:
    if mirror is None:
        raise InputError(
            f"{fleet.path}: its vault has no mirror, so no backup would open once this disk is "
            f"lost; {REMEDY}"
        )
    if mirror.resolve().is_relative_to(fleet.path.resolve()):
        raise InputError(
            f"{mirror}: the vault's mirror is inside the fleet directory, and would be lost "
            f"with it; {REMEDY}"
        )


def set_up(fleet: Fleet, folder: Path) -> None:
    """Name a folder as vault_mirror in fleet.toml. The next `Vault.mend` fills it."""
    folder, file = folder.expanduser().resolve(), fleet.path / "fleet.toml"
    require_outside(fleet, folder)
    if fleet.vault.mirror and fleet.vault.mirror.resolve() == folder:
        return
    with fleet.transaction():
        if fleet.vault.mirror in fleet.vault.copies:
            fleet.vault.open_mirror()  # so that it is known, and emptied once the new one is whole
        Vault(fleet.vault.path, folder).open_mirror()
        write_atomically(file, _with_mirror(file, folder).encode())
        fleet.settings = fleet.settings.model_copy(update={"vault_mirror": folder})
        fleet.vault.mirror = folder


def _with_mirror(file: Path, folder: Path) -> str:
    """The file's text with one line changed, so that its comments stay."""
    setting = {"vault_mirror": str(folder)}
    rest = re.sub(r"(?m)^[ \t]*vault_mirror[ \t]*=.*\n?", "", file.read_text("utf-8-sig"))
    text = tomli_w.dumps(setting) + rest
    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError:  # the setting was spelled some other way
        return tomli_w.dumps(load_toml(file) | setting)
    return text

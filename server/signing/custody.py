"""Keep the root and release keys out of the directory of a fleet that serves other machines."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from covey.core.errors import InputError
from covey.core.system.files import make_folder, remove, sync_folder, write_atomically
from covey.server.fleet import Fleet
from covey.server.signing import keys, repository
from covey.server.signing.keys import DELEGATED, OFFLINE_KEYS, VARIABLE, Keyring

COMMAND = "`covey release move-keys DIR`"


def inside(fleet: Fleet) -> list[Path]:
    """The files of trusted keys in the fleet directory and its folders, except a delegated key."""
    with fleet.reading() as connection:
        roles = repository.published(connection).root.signed.roles
    root, release = roles["root"].keyids, roles["targets"].keyids

    def is_trusted(path: Path) -> bool:
        keyid = keys.public_key(path).keyid
        return keyid in root or (keyid in release and path != fleet.path / DELEGATED)

    return [path for path in _key_files(fleet.path) if _lies_in(fleet, path) and is_trusted(path)]


def require_outside(fleet: Fleet) -> None:
    """Whoever took the server could otherwise sign, and a lost disk would end the fleet."""
    if not fleet.settings.is_trial and (key_files := inside(fleet)):
        raise InputError(
            f"{key_files[0]}: a root or release key lies in the directory of a fleet that other "
            f"machines can reach; move the keys out with {COMMAND}"
        )


def move(fleet: Fleet, folder: Path, new_passphrase: Callable[[], str | None]) -> list[Path]:
    """Move the offline keys to `folder`, and give the new paths. It can be run again if cut short.

    A key keeps its passphrase, and `new_passphrase` is called if one has none. No key is deleted
    before every copy is on disk.
    """
    folder = folder.expanduser()
    if _lies_in(fleet, folder):
        raise InputError(f"{folder}: it lies in the fleet directory; name a folder outside it")
    offline = Keyring(fleet.path / OFFLINE_KEYS).private_files()
    sources = sorted({*inside(fleet), *(path for path in offline if _lies_in(fleet, path))})
    if not sources:
        raise InputError(f"{fleet.path}: it holds no root or release key, so none is left to move")
    unprotected = [path for path in sources if not keys.is_protected(path)]
    passphrase = new_passphrase() if unprotected else None
    if unprotected and not passphrase:
        raise InputError(
            f"{unprotected[0]}: it needs a passphrase; give one at the prompt, "
            f"with --passphrase-file, or in {VARIABLE}"
        )
    make_folder(folder)
    for source in sources:
        _copy(source, folder / source.name, passphrase)
    for source in sources:
        remove(source.with_name(f"{source.name}.pub"))
        _shred(source)
    if (emptied := fleet.path / OFFLINE_KEYS).is_dir() and not any(emptied.iterdir()):
        emptied.rmdir()
        sync_folder(fleet.path)
    return sorted({folder / source.name for source in sources})


def _key_files(folder: Path) -> Iterator[Path]:
    """The database's files and the locks stay shut, since closing one would release its lock."""
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        with suppress(OSError):  # such as an upload that has just ended
            is_locked = path.name.startswith("fleet.db") or path.suffix == ".lock"
            if path.is_file() and not is_locked and path.stat().st_size <= keys.MAX_BYTES:
                yield from Keyring(path).private_files()


def _copy(source: Path, copy: Path, passphrase: str | None) -> None:
    if copy.exists() and keys.public_key(source).keyid not in Keyring(copy).files():
        raise InputError(f"{copy}: already exists, and is not that key; name another folder")
    if keys.is_protected(source):
        write_atomically(copy, source.read_bytes(), private=True)
    else:
        keys.write(copy, keys.private_key(source, lambda _: None), passphrase)
    if (public := source.with_name(f"{source.name}.pub")).exists():
        write_atomically(copy.with_name(public.name), public.read_bytes())


def _shred(path: Path) -> None:
    if path.stat().st_nlink == 1 and not path.is_symlink():  # or it is someone's other copy too
        path.chmod(0o600)
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
            file.flush()
            os.fsync(file.fileno())
    remove(path)


def _lies_in(fleet: Fleet, path: Path) -> bool:
    return path.resolve().is_relative_to(fleet.path.resolve())

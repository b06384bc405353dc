"""Back up a fleet into one ZIP file, and restore it.

Every member is encrypted under a key in the vault, which is no part of the backup. Personal rows
and clips are encrypted once more, under the keys that erasure destroys.
"""

import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Literal

from alembic.runtime.migration import MigrationContext
from pydantic import AwareDatetime
from sqlalchemy import select

from covey.compliance.ledger import size
from covey.core import processes
from covey.core.clock import Clock
from covey.core.errors import InputError, StorageError
from covey.core.files import (
    atomic_file,
    claim_folder,
    empty_folder,
    parse,
    read_toml,
    refuse_existing,
    write_atomically,
    write_toml,
)
from covey.core.progress import Progress, silent
from covey.core.values import Value
from covey.server import dumps, holdings, leaves, recovery
from covey.server.database import Database
from covey.server.fleet import LOCK, RESTORING, Fleet
from covey.server.settings import Settings
from covey.server.store import Bucket, Folder
from covey.server.tables.clips import holdings as held
from covey.server.vault import ErasedError, Vault, alias

_KEY, _MANIFEST = "backups/members", "manifest"
_FILES = (
    "*.toml",
    "contract.json",
    "keys/**/*",
    "repository/**/*",
    "scenarios/**/*",
    "simulated/**/*",
    "public-observations.parquet",
)
_OBJECTS = "policies", "cold", *holdings.KINDS


class Backup(Value):
    format: Literal[1] = 1
    time: AwareDatetime
    schema_revision: str
    entries: int  # of the ledger
    members: tuple[str, ...]  # what each holds; in the file they go by their numbers


class Restored(Value):
    taken: AwareDatetime | None
    gaps: tuple[str, ...]


def backup(fleet: Fleet, out: Path, progress: Progress = silent) -> Backup:
    """Writers wait while it reads the tables, so no erasure comes between a row and its key."""
    refuse_existing(out)
    members: list[str] = []
    with atomic_file(out, private=True) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: bytes) -> None:
            archive.writestr(
                str(len(members)), fleet.vault.seal(_KEY, name.encode() + b"\0" + data)
            )
            members.append(name)

        with fleet.transaction() as ledger:
            fleet.vault.mend()
            connection = ledger.connection
            ledger.append("fleet.backed_up")
            count = size(connection)
            revision = MigrationContext.configure(connection).get_current_revision()
            for path in _files(fleet):
                add(f"files/{path.relative_to(fleet.path).as_posix()}", path.read_bytes())
            for table, data in dumps.dump(connection, fleet.vault, progress):
                add(f"tables/{table}", data)
        keys = [key for folder in _OBJECTS for key in fleet.store.keys(folder)]
        for done, key in enumerate(keys, start=1):
            for place in key, f"cold/{key}":  # it may have moved, or been erased
                try:
                    add(f"objects/{_unnamed(place)}", fleet.store.get(place))
                    break
                except FileNotFoundError:
                    continue
            progress("Copying clips and policies", done, len(keys))
        made = Backup(
            time=fleet.clock.now(),
            schema_revision=str(revision),
            entries=count,
            members=tuple(members),
        )
        archive.writestr(_MANIFEST, fleet.vault.seal(_KEY, made.to_json()))
    return made


def restore(
    file: Path,
    path: Path,
    vault: Path,
    *,
    database: str | None = None,
    store: str | None = None,
    take_over: bool = False,
    clock: Clock | None = None,
    progress: Progress = silent,
) -> Restored:
    """Into a new fleet directory, with a copy of `vault`.

    To `take_over` from the old fleet is to make that vault the mirror, and perhaps to use its
    store. Both then lose the clips that came after the backup, so a drill must not.
    """
    claim_folder(path, create=False)
    if not leaves.count(vault):
        raise InputError(f"{vault}: not a vault; name the fleet's vault folder, or its mirror")
    if Path(vault.parent, "fleet.toml").exists() and processes.is_owned(vault.parent / LOCK):
        raise InputError(f"{vault.parent}: it is being served; stop `covey serve` first")
    if store and not take_over and any(map(Bucket(store).keys, _OBJECTS)):
        raise InputError("the store holds a fleet; name an empty prefix, or give --take-over")
    try:
        with zipfile.ZipFile(file) as archive:
            taken = _manifest(archive, Vault(vault), file)
            if taken.entries > leaves.count(vault):
                raise InputError(f"{vault}: older than the backup; name the vault as it last was")
            mirror = vault.resolve() if take_over else None
            places = {"database": database, "store": store, "vault_mirror": mirror}
            fleet = _unpack(archive, taken, path, Vault(vault), places, clock, progress)
    except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError) as error:
        raise InputError(f"{file}: not a whole backup from `covey backup` ({error})") from None
    try:
        return Restored(taken=taken.time, gaps=tuple(recovery.recover(fleet)))
    finally:
        fleet.database.close()


def _manifest(archive: zipfile.ZipFile, vault: Vault, file: Path) -> Backup:
    try:
        return parse(Backup, vault.unseal(_KEY, archive.read(_MANIFEST)), file)
    except (ErasedError, StorageError):
        raise InputError(
            f"{file}: {vault.path} does not open it; is it this fleet's vault?"
        ) from None


def _unpack(
    archive: zipfile.ZipFile,
    taken: Backup,
    path: Path,
    vault: Vault,
    places: Mapping[str, object],
    clock: Clock | None,
    progress: Progress,
) -> Fleet:
    def members(kind: str) -> Iterator[tuple[str, bytes]]:
        for number, name in enumerate(taken.members):
            if name.startswith(f"{kind}/"):
                progress("Restoring", number + 1, len(taken.members))
                held, _, data = vault.unseal(_KEY, archive.read(str(number))).partition(b"\0")
                if held != name.encode():
                    raise KeyError(f"member {number} is out of place")
                yield name.removeprefix(f"{kind}/"), data

    try:
        write_atomically(path / RESTORING, b"")
        for name, data in members("files"):
            write_atomically(path / name, data, private=name.startswith("keys/"))
        settings = read_toml(Settings, path / "fleet.toml").model_copy(update=places)
        write_toml(path / "fleet.toml", settings)
        shutil.copytree(vault.path, path / "vault")
        os.sync()
        if not settings.database:
            write_atomically(path / "fleet.db", b"", private=True)
        tables = Database(settings.database or path / "fleet.db", taken.schema_revision)
        with closing(tables), tables.writing() as connection:
            if size(connection):
                raise InputError(f"{tables.name}: holds a fleet; name an empty database")
            store = Bucket(settings.store) if settings.store else Folder(path)
            dumps.load(connection, vault, members("tables"))
            names = connection.scalars(select(held.c.name)).all()
            known = {_unnamed(at): at for name in names for at in (name, f"cold/{name}")}
            for key, data in members("objects"):
                if key in known or key.startswith("policies/"):  # the rest has been erased
                    store.put(known.get(key, key), data)
        return Fleet(path, clock, recovering=True)
    except BaseException:  # the folder was empty, and can be tried again
        empty_folder(path)
        raise


def _unnamed(place: str) -> str:
    """A holding's name gives a robot and a clip's hash, which only its sealed row may keep."""
    name = place.removeprefix("cold/")
    return place if place.startswith("policies/") else place.removesuffix(name) + alias(name)


def _files(fleet: Fleet) -> list[Path]:
    found = {each for pattern in _FILES for each in fleet.path.glob(pattern)}
    return sorted(each for each in found if each.is_file())

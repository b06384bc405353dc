"""Back up a fleet into one ZIP file, and restore it. Start with `backup` and `restore`.

Every member is encrypted under a key in the vault, which is no part of the backup. Personal rows
and clips are encrypted once more, under the keys that erasure destroys.
"""

import os
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from alembic.runtime.migration import MigrationContext
from pydantic import AwareDatetime
from sqlalchemy import Connection, select

from covey.compliance.ledger.log import Leaf, size
from covey.core.errors import InputError, StorageError
from covey.core.system import locks, processes
from covey.core.system.clock import Clock
from covey.core.system.files import (
    atomic_file,
    claim_folder,
    parse,
    read_toml,
    refuse_existing,
    remove,
    scratch_writes,
    write_atomically,
    write_toml,
)
from covey.core.system.progress import Progress, silent
from covey.core.system.temporary import PARTIAL, temporary_folder
from covey.core.values import Value, sha256
from covey.server.backup import dumps, mirrors, recovery
from covey.server.clips import encrypted_objects
from covey.server.fleet import LOCK, Fleet
from covey.server.policies import place_of
from covey.server.settings import FleetSettings
from covey.server.storage import ledger_mirror, ownership
from covey.server.storage.database import Database, first_leaf
from covey.server.storage.ownership import RESTORING, UNPACKING
from covey.server.storage.store import BucketStore, FolderStore
from covey.server.storage.tables.clips import stored_objects
from covey.server.storage.tables.runs import runs
from covey.server.storage.turns import in_turns
from covey.server.storage.vault import ErasedError, Vault, alias, empty, encrypt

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


class Backup(Value):
    format: Literal[1] = 1
    time: AwareDatetime
    schema_revision: str
    entries: int  # of the ledger
    members: tuple[str, ...]  # what each holds; in the file they go by their numbers


class Restored(Value):
    taken: AwareDatetime | None
    gaps: tuple[str, ...]
    kept: bool = True  # false for a rehearsal


class _Source(NamedTuple):
    archive: zipfile.ZipFile
    manifest: Backup
    vault: Vault
    progress: Progress

    def members(self, kind: str = "") -> Iterator[tuple[str, bytes]]:
        """Those whose names begin with `kind`, each without it."""
        names = self.manifest.members
        for number, name in enumerate(names):
            if name.startswith(kind):
                self.progress("Restoring" if kind else "Checking", number + 1, len(names))
                try:
                    opened = self.vault.unseal(_KEY, self.archive.read(str(number)))
                except StorageError:
                    raise KeyError(f"member {number} is damaged") from None
                member_name, _, data = opened.partition(b"\0")
                if member_name != name.encode():
                    raise KeyError(f"member {number} is out of place")
                yield name.removeprefix(kind), data


def backup(
    fleet: Fleet, out: Path, progress: Progress = silent, *, vault_mirror: Path | None = None
) -> Backup:
    """Write the fleet into the new, encrypted file `out`, while others go on writing.

    The vault needs a mirror outside the fleet directory; `vault_mirror` first sets one up. Returns
    the backup's manifest. Raises `InputError` without a mirror, or if the store lacks an object.

        backup(fleet, Path("monday.zip"), vault_mirror=Path("/mnt/other/vault"))
    """
    refuse_existing(out)
    if vault_mirror:
        mirrors.set_up(fleet, vault_mirror)
    mirrors.require_outside(fleet, fleet.vault.mirror)
    fleet.vault.mend(fleet.transaction)
    members: list[str] = []
    with atomic_file(out, private=True) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, data: bytes) -> None:
            sealed = encrypt(keys[_KEY], name.encode() + b"\0" + data, _KEY)
            archive.writestr(str(len(members)), sealed)
            members.append(name)

        with _snapshot(fleet, progress) as (connection, keys):
            count = size(connection)
            revision = MigrationContext.configure(connection).get_current_revision()
            for path in _files(fleet):
                with suppress(FileNotFoundError):  # it has just been deleted
                    add(f"files/{path.relative_to(fleet.path).as_posix()}", path.read_bytes())
            for table, data in dumps.dump(connection, fleet.vault, keys, progress):
                add(f"tables/{table}", data)
            names = _object_names(connection)
        for place, data in _objects(fleet, names, progress):
            add(f"objects/{_anonymous(place)}", data)
        manifest = Backup(
            time=fleet.clock.now(),
            schema_revision=str(revision),
            entries=count,
            members=tuple(members),
        )
        archive.writestr(_MANIFEST, encrypt(keys[_KEY], manifest.to_json(), _KEY))
        fleet.vault.mend(fleet.transaction)  # in case the mirror was away meanwhile
    return manifest


@contextmanager
def _snapshot(fleet: Fleet, progress: Progress) -> Iterator[tuple[Connection, dict[str, bytes]]]:
    """The tables at one moment, and keys that are no newer. So any later erasure destroys them."""
    keys: dict[str, bytes] = {}

    with fleet.database.snapshot() as connection:
        wanted = {_KEY, *dumps.key_names(connection)}
    for name in wanted:
        with suppress(ErasedError):
            keys[name] = fleet.vault.key(name)

    def make(name: str) -> None:
        keys[name] = fleet.vault.make_key(name)
        progress("Making keys", len(keys), len(wanted))

    in_turns(fleet.transaction, sorted(wanted - keys.keys()), make)
    with fleet.transaction() as ledger:
        ledger.append("fleet.backed_up")
    with ExitStack() as stack:
        with fleet.transaction() as ledger:
            newest = dumps.key_names(ledger.connection) - keys.keys()
            keys |= {name: fleet.vault.make_key(name) for name in newest}
            connection = stack.enter_context(fleet.database.snapshot())
            size(connection)  # PostgreSQL takes its snapshot at the first query
        yield connection, keys


def _object_names(connection: Connection) -> set[str]:
    """What the tables say that the store holds."""
    trained = filter(None, connection.scalars(select(runs.c.policy_sha256)))
    return {*connection.scalars(select(stored_objects.c.name)), *map(place_of, trained)}


def _objects(fleet: Fleet, names: set[str], progress: Progress) -> Iterator[tuple[str, bytes]]:
    """A store answers for a wrong prefix as for an empty one, so its list is not trusted."""
    listed = (key for key in fleet.store.keys("policies") if "/." not in key)
    wanted, missing = sorted({*names, *listed}), set()
    for done, name in enumerate(wanted, start=1):
        for place in name, f"cold/{name}":
            with suppress(FileNotFoundError):
                yield place, fleet.store.get(place)
                break
        else:
            missing.add(name)
        progress("Copying clips and policies", done, len(wanted))
    if missing:
        with fleet.reading() as connection:
            missing &= _object_names(connection)
    policies = {name for name in names if name.startswith("policies/")}
    lost = {name for name in missing - policies if _has_key(fleet, name)}
    if lost or (policies and missing >= names):  # one old candidate must not stop every backup
        raise StorageError(
            f"{fleet.settings.store or fleet.path}: it lacks {len(lost or missing):,} of the "
            f"{len(names):,} objects that the fleet holds, such as clips; correct `store` in "
            "fleet.toml or put them back. If they are lost, run `covey restore` without a file"
        )


def _has_key(fleet: Fleet, name: str) -> bool:
    """Erasure destroys an object's key first, so one without a key is not missed."""
    try:
        return bool(fleet.vault.key(name))
    except ErasedError:
        return False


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
    """Restore a backup into the new fleet directory `path`, or only rehearse that.

    `vault` is the fleet's vault or its mirror. `take_over` makes it the new fleet's mirror, after
    which the old fleet refuses to work; if that is cut short, the same call finishes it. Without
    `take_over` it restores into a temporary folder, and leaves `path` alone. Returns the backup's
    time and the `gaps` in it. Raises `InputError` if the file is damaged or `vault` does not fit
    it.

        restore(Path("monday.zip"), Path("restored"), Path("/mnt/other/vault"), take_over=True)
    """
    if not ledger_mirror.count(vault):
        raise InputError(f"{vault}: not a vault; name the fleet's vault folder, or its mirror")
    if (database or store) and not take_over:
        raise InputError(
            "a rehearsal keeps nothing, so it takes no --database or --store; "
            "leave them out, or give --take-over"
        )
    try:
        with zipfile.ZipFile(file) as archive:
            manifest = _manifest(archive, Vault(vault), file)
            source = _Source(archive, manifest, Vault(vault), progress)
            if source.manifest.entries > ledger_mirror.count(vault):
                raise InputError(f"{vault}: older than the backup; name the vault as it last was")
            if take_over:
                gaps = _take_over(source, path, database, store, clock)
            else:
                gaps = _rehearse(source, clock)
    except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError) as error:
        raise InputError(f"{file}: not a whole backup from `covey backup` ({error})") from None
    return Restored(taken=source.manifest.time, gaps=tuple(gaps), kept=take_over)


def _rehearse(source: _Source, clock: Clock | None) -> list[str]:
    with temporary_folder(linked_from=source.vault.path) as path, scratch_writes():
        _unpack(source, path, dict.fromkeys(("database", "store", "vault_mirror")))
        return _recover(path, clock)


def _take_over(
    source: _Source, path: Path, database: str | None, store: str | None, clock: Clock | None
) -> list[str]:
    mirror = source.vault.path.resolve()
    if mirror.is_relative_to(path.resolve()):
        raise InputError(f"{path}: already in use, for it holds the vault; name a new folder")
    origin = sha256(source.manifest.to_json() + f"{database} {store}".encode())
    with _locked(path):
        if not _is_unpacked(source, path, origin, database):
            _require_free(source, path, database, store)
            write_atomically(path / UNPACKING, b"")
            _clear(source, path)
            ownership.take(path, mirror, origin)  # before the copy, so that no change is missed
            _unpack(source, path, {"database": database, "store": store, "vault_mirror": mirror})
        if (path / UNPACKING).exists():
            recovery.begin(path)
            remove(path / UNPACKING)
        return _recover(path, clock)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    if not path.is_dir():
        claim_folder(path)
    if (descriptor := locks.claim(path)) is None:
        raise InputError(f"{path}: another restore is writing to it; wait for that")
    try:
        yield
    finally:
        os.close(descriptor)


def _is_unpacked(source: _Source, path: Path, origin: str, database: str | None) -> bool:
    """Whether this same restore has written its backup there, and the fleet is still unused."""
    claim, owner = ownership.claim_of(path), ownership.owner_directory(source.vault.path)
    if not (claim and claim.restored_from == origin and owner and owner.samefile(path)):
        return False
    if (path / UNPACKING).exists():  # the tables are loaded last, and all at once
        return _holds_a_fleet(database, source)
    last = next(ledger_mirror.read(path / "vault", ledger_mirror.count(path / "vault") - 1))
    return (path / RESTORING).exists() or Leaf.model_validate_json(last).kind == recovery.RESTORED


def _require_free(source: _Source, path: Path, database: str | None, store: str | None) -> None:
    """Find all that would stop the restore, before the old fleet loses its mirror."""
    vault = source.vault
    if not (path / UNPACKING).exists():
        if (path / RESTORING).exists():
            raise InputError(
                f"{path}: already in use by another restore that has not finished; "
                "run that one again, or delete the folder"
            )
        claim_folder(path)
    for old in filter(None, (ownership.owner_directory(vault.path), vault.path.resolve().parent)):
        unfinished = (old / RESTORING).exists() or (old / UNPACKING).exists()
        if unfinished or not (old / "fleet.toml").exists():
            continue
        if processes.is_owned(old / LOCK):
            raise InputError(f"{old}: it is being served; stop `covey serve` first")
        if ledger_mirror.count(old / "vault") > ledger_mirror.count(vault.path):
            raise InputError(
                f"{vault.path}: older than {old / 'vault'}; "
                f"run `covey doctor {old}` first, or name that vault"
            )
    if _holds_a_fleet(database, source):
        raise InputError("the database holds a fleet; name an empty one")
    if store and not _may_use(BucketStore(store), source):
        raise InputError(f"{store}: it holds another fleet's objects; name an empty prefix")
    for _ in source.members():  # which checks each
        pass


def _holds_a_fleet(database: str | None, source: _Source) -> bool:
    if database is None:
        return False
    with closing(Database(database, source.vault, None)) as tables, tables.reading() as connection:
        return first_leaf(connection) is not None


def _may_use(bucket: BucketStore, source: _Source) -> bool:
    """A restore deletes the objects that it does not know, so they must be the old fleet's."""
    places = [key for kind in ("cold", *encrypted_objects.KINDS) for key in bucket.keys(kind)]
    members = set(source.manifest.members)
    return not places or any(
        f"objects/{_anonymous(place)}" in members
        or source.vault.has_key(place.removeprefix("cold/"))
        for place in places
    )


def _clear(source: _Source, path: Path) -> None:
    """Delete what an earlier attempt wrote, and nothing that someone has put beside it."""
    empty(path / "vault")
    files = (Path(name).parts for name in source.manifest.members)
    written = {parts[1] for parts in files if parts[0] == "files"}
    for name in {*written, *recovery.OBJECT_FOLDERS, "vault", "fleet.db", "fleet.db-journal"}:
        if (path / name).is_dir():
            shutil.rmtree(path / name)
        else:
            remove(path / name)


def _recover(path: Path, clock: Clock | None) -> list[str]:
    fleet = Fleet(path, clock, recovering=True)
    with closing(fleet.database):
        return recovery.recover(fleet)


def _manifest(archive: zipfile.ZipFile, vault: Vault, file: Path) -> Backup:
    try:
        return parse(Backup, vault.unseal(_KEY, archive.read(_MANIFEST)), file)
    except (ErasedError, StorageError):
        raise InputError(
            f"{file}: {vault.path} does not open it; is it this fleet's vault?"
        ) from None


def _unpack(source: _Source, path: Path, places: Mapping[str, object]) -> None:
    for name, data in source.members("files/"):
        write_atomically(path / name, data, private=name.startswith("keys/"))
    settings = read_toml(FleetSettings, path / "fleet.toml").model_copy(update=places)
    write_toml(path / "fleet.toml", settings)
    source.vault.copy_into(path / "vault")
    if not settings.database:
        write_atomically(path / "fleet.db", b"", private=True)
    vault, revision = Vault(path / "vault"), source.manifest.schema_revision
    tables = Database(settings.database or path / "fleet.db", vault, revision)
    with closing(tables), tables.writing() as connection:
        store = BucketStore(settings.store) if settings.store else FolderStore(path)
        dumps.load(connection, vault, source.members("tables/"))
        names = connection.scalars(select(stored_objects.c.name)).all()
        known = {_anonymous(place): place for name in names for place in (name, f"cold/{name}")}
        for key, data in source.members("objects/"):
            if key in known or key.startswith("policies/"):  # the rest has been erased
                store.put(known.get(key, key), data)


def _anonymous(place: str) -> str:
    """An object's name gives a robot and a clip's hash, which only its sealed row may keep."""
    name = place.removeprefix("cold/")
    return place if place.startswith("policies/") else place.removesuffix(name) + alias(name)


def _files(fleet: Fleet) -> list[Path]:
    paths = {file for pattern in _FILES for file in fleet.path.glob(pattern)}
    return sorted(file for file in paths if file.is_file() and not file.name.startswith(PARTIAL))

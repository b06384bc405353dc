"""Clips, all that is made from them, and public episodes. Each has a key of its own in the vault.

An object names the clips that it comes from, and goes when any of them does. Its name begins with
its kind, as in `datasets/NAME`.

The store is never called inside a transaction. An object is written before its row, under a claim
on its name, and its key stays in memory until then. It is deleted after its key and its row.
"""

from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from sqlalchemy import Connection, select

from covey.core.errors import StorageError
from covey.server.fleet import Fleet
from covey.server.storage.claims import claim
from covey.server.storage.erasure_rules import PUBLIC
from covey.server.storage.tables.clips import sources, stored_objects
from covey.server.storage.turns import in_turns
from covey.server.storage.vault import ErasedError

KINDS = "clips", "findings", "datasets", "dossiers", PUBLIC
_COLD = "cold/"
_NAMES_AT_ONCE = 500  # with their cold places, the 1,000 keys of one request to S3
_KEYS_AT_ONCE = 50


class MissingError(StorageError):
    """The store has lost an object, or is not the fleet's."""


class ClipId(NamedTuple):
    robot: str
    sha256: str


@dataclass(frozen=True)
class Staged:
    """An object that is in the store, and that nobody can read until it is kept."""

    name: str
    size: int
    key: bytes = field(repr=False)


@contextmanager
def staged(fleet: Fleet, name: str, data: bytes) -> Iterator[Staged]:
    """Write an object, before the transaction that calls `keep`. If none does, it goes again."""
    with claimed(fleet, [name]):
        yield stage(fleet, name, data)


@contextmanager
def claimed(fleet: Fleet, names: Collection[str]) -> Iterator[None]:
    """Keep other writers and the sweep off these objects. Those left without a row then go."""
    try:
        with claim(fleet.path, names):
            yield
    finally:
        with suppress(StorageError, OSError):  # the sweep deletes them
            _delete_rowless(fleet, names)


def stage(fleet: Fleet, name: str, data: bytes) -> Staged:
    """Write an object whose name is `claimed`. It replaces an object of that name."""
    if name.partition("/")[0] not in KINDS:
        raise ValueError(f"{name}: its kind is not one of {KINDS}")
    sealed, key = fleet.vault.seal_ahead(name, data)
    fleet.store.put(name, sealed)
    return Staged(name, len(data), key)


def keep(fleet: Fleet, connection: Connection, new: Staged, clips: Collection[ClipId]) -> None:
    """Give an object its key and its row. Raises `ErasedError` if one of the clips has gone."""
    name = new.name
    for clip in clips:
        if clip_name(clip) != name and not is_held(connection, clip_name(clip)):
            raise ErasedError("a clip was erased while it was in use; try again")
    fleet.vault.keep_key(name, new.key)
    connection.execute(stored_objects.delete().filter_by(name=name))
    connection.execute(stored_objects.insert(), {"name": name, "bytes": new.size, "cold": False})
    if clips:
        rows = [{"holding": name, **clip._asdict()} for clip in set(clips)]
        connection.execute(sources.insert(), rows)


@contextmanager
def keys_ahead(fleet: Fleet, many: Sequence[Staged]) -> Iterator[None]:
    """Sync keys in short turns, so that one short transaction can keep all of their objects."""
    try:
        in_turns(fleet.transaction, many, lambda new: fleet.vault.keep_key(new.name, new.key))
        yield
    except BaseException:
        for start in range(0, len(many), _KEYS_AT_ONCE):
            with fleet.transaction() as ledger:
                names = [new.name for new in many[start : start + _KEYS_AT_ONCE]]
                fleet.vault.destroy(*_rowless(ledger.connection, names))
        raise


def read(fleet: Fleet, name: str) -> bytes:
    for place in name, _COLD + name:
        try:
            return fleet.vault.unseal(name, fleet.store.get(place))
        except FileNotFoundError:
            continue
    fleet.vault.key(name)  # raises `ErasedError` if it was erased, since its key goes first
    raise MissingError(
        f"{fleet.settings.store or fleet.path}: it lacks {name}, which was not erased; "
        "check `store` in fleet.toml, or restore from a backup"
    )


def is_held(connection: Connection, name: str) -> bool:
    return connection.execute(select(stored_objects).filter_by(name=name)).first() is not None


def move_to_cold(fleet: Fleet, name: str) -> None:
    """Move it under the store's cold prefix, where it can still be read."""
    with claimed(fleet, [name]), suppress(FileNotFoundError):  # it is cold, or has been erased
        fleet.store.put(_COLD + name, fleet.store.get(name))
        update = stored_objects.update().filter_by(name=name).values(cold=True)
        with fleet.transaction() as ledger:
            ledger.connection.execute(update)
        fleet.store.delete(name)


def made_from(connection: Connection, clips: Iterable[ClipId]) -> set[str]:
    """The clips' own objects are among them."""
    return {
        name
        for clip in clips
        for name in connection.scalars(select(sources.c.holding).filter_by(**clip._asdict()))
    }


def drop(fleet: Fleet, connection: Connection, names: Collection[str]) -> None:
    """The keys go now, so the objects are unreadable even if the store fails after the commit."""
    fleet.vault.destroy(*names)
    for name in names:
        connection.execute(stored_objects.delete().filter_by(name=name))
    fleet.database.after_commit(partial(_delete_rowless, fleet, names))


def stored(fleet: Fleet) -> list[str]:
    """The name of each object in the store, whether it has a row or not."""
    folders = [folder for kind in KINDS for folder in (kind, _COLD + kind)]
    return [place.removeprefix(_COLD) for folder in folders for place in fleet.store.keys(folder)]


def strays(fleet: Fleet, names: Collection[str]) -> list[str]:
    """Those of these objects that have no row, and are not on their way in."""
    return [name for batch in _claim_rowless(fleet, names) for name in batch]


def sweep(fleet: Fleet, connection: Connection, lost: Collection[str]) -> int:
    """As the one writer: destroy each key that has no row, and the `strays` that were found."""
    held = set(connection.scalars(select(stored_objects.c.name)))
    fleet.database.after_commit(partial(_delete_rowless, fleet, lost))
    return len(lost) + sum(fleet.vault.destroy_others(kind, held) for kind in KINDS)


def clip_name(clip: ClipId) -> str:
    return f"clips/{clip.robot}/{clip.sha256}"


def _delete_rowless(fleet: Fleet, names: Collection[str]) -> None:
    with closing(_claim_rowless(fleet, names)) as batches:
        for batch in batches:
            fleet.store.delete(*batch, *(_COLD + name for name in batch))


def _claim_rowless(fleet: Fleet, names: Collection[str]) -> Generator[list[str], None, None]:
    """Each batch is claimed until the next, so that none of it gains a row meanwhile."""
    ordered = sorted(set(names))
    for start in range(0, len(ordered), _NAMES_AT_ONCE):
        with claim(fleet.path, ordered[start : start + _NAMES_AT_ONCE], wait=False) as free:
            with fleet.reading() as connection:
                rowless = _rowless(connection, free)
            if rowless:
                yield rowless


def _rowless(connection: Connection, names: Sequence[str]) -> list[str]:
    query = select(stored_objects.c.name).where(stored_objects.c.name.in_(names))
    held = set(connection.scalars(query))
    return [name for name in names if name not in held]

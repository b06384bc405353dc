"""Clips, all that is made from them, and public episodes. Each has a key of its own in the vault.

An object names the clips that it comes from, and goes when any of them does. Its name begins with
its kind, as in `datasets/NAME`.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from sqlalchemy import Connection, select

from covey.server.fleet import Fleet
from covey.server.tables.clips import holdings, sources
from covey.server.vault import ErasedError

PUBLIC = "public-episodes"
KINDS = "clips", "findings", "datasets", "dossiers", PUBLIC
_COLD = "cold/"


class ClipId(NamedTuple):
    robot: str
    sha256: str


def keep(
    fleet: Fleet, connection: Connection, name: str, data: bytes, clips: Collection[ClipId]
) -> None:
    """It replaces an object of that name. Raises `ErasedError` if one of the clips has gone."""
    if name.partition("/")[0] not in KINDS:
        raise ValueError(f"{name}: its kind is not one of {KINDS}")
    for clip in clips:
        if clip_name(clip) != name and not is_held(connection, clip_name(clip)):
            raise ErasedError("a clip was erased while it was in use; try again")
    fleet.store.put(name, fleet.vault.seal(name, data))
    connection.execute(holdings.delete().filter_by(name=name))
    connection.execute(holdings.insert(), {"name": name, "bytes": len(data), "cold": False})
    if clips:
        rows = [{"holding": name, **clip._asdict()} for clip in set(clips)]
        connection.execute(sources.insert(), rows)


def read(fleet: Fleet, name: str) -> bytes:
    for place in name, _COLD + name:
        try:
            return fleet.vault.unseal(name, fleet.store.get(place))
        except FileNotFoundError:
            continue
    raise ErasedError(f"{name} has been erased")


def is_held(connection: Connection, name: str) -> bool:
    return connection.execute(select(holdings).filter_by(name=name)).first() is not None


def chill(fleet: Fleet, connection: Connection, name: str) -> None:
    """Move it under the store's cold prefix, where it can still be read."""
    if connection.execute(
        holdings.update().filter_by(name=name, cold=False).values(cold=True)
    ).rowcount:
        fleet.store.put(_COLD + name, fleet.vault.seal(name, read(fleet, name)))
        fleet.store.delete(name)


def made_from(connection: Connection, clips: Iterable[ClipId]) -> set[str]:
    """The clips' own objects are among them."""
    return {
        name
        for clip in clips
        for name in connection.scalars(select(sources.c.holding).filter_by(**clip._asdict()))
    }


def drop(fleet: Fleet, connection: Connection, names: Collection[str]) -> None:
    """The keys go first, so the objects are unreadable even if the store fails."""
    fleet.vault.destroy(*names)
    fleet.store.delete(*names, *(_COLD + name for name in names))
    for name in names:
        connection.execute(holdings.delete().filter_by(name=name))


def sweep(fleet: Fleet, connection: Connection) -> int:
    """Destroy the keys and objects that a crash left without a row. Call it as the one writer."""
    held, strays = set(connection.scalars(select(holdings.c.name))), 0
    for kind in KINDS:
        strays += fleet.vault.destroy_others(kind, held)
    for kind in KINDS:
        places = fleet.store.keys(kind) + fleet.store.keys(_COLD + kind)
        lost = [place for place in places if place.removeprefix(_COLD) not in held]
        fleet.store.delete(*lost)
        strays += len(lost)
    return strays


def clip_name(clip: ClipId) -> str:
    return f"clips/{clip.robot}/{clip.sha256}"

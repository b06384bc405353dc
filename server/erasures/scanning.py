"""Look for what an erasure should have taken, past the indexes that it went by."""

from collections import Counter
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import Connection, exists, func, or_, select

from covey.compliance.ledger.log import Leaf
from covey.compliance.requests import spellings
from covey.compliance.requests.erasable import ErasureTarget
from covey.compliance.requests.subject_requests import Request, Scan
from covey.compliance.tables import sealed
from covey.compliance.tables.ledger import entries
from covey.core.system import temporary
from covey.server.clips import encrypted_objects
from covey.server.fleet import Fleet
from covey.server.rights import stores
from covey.server.storage import erasure_rules
from covey.server.storage.tables.clips import clips, stored_objects
from covey.server.storage.tables.clips import sources as sources_table
from covey.server.storage.tables.rollout import health

_BEFORE_THE_FLEET = timedelta(days=400)  # a robot may send what it recorded before it joined
_TWICE = "other spellings of the name, which `covey doctor` lists"


class StorageScan(NamedTuple):
    objects: int
    strays: list[str]  # objects without a row
    keys: int  # without a row
    files: int  # that killed commands left


def stray_files(fleet: Fleet) -> list[Path]:
    """Any of them may hold a key, or a copy of anyone's data."""
    folders = (fleet.path / name for name in ("keys", "policies", "repository"))
    inner = [stray for folder in folders for stray in temporary.strays_under(folder)]
    return fleet.vault.strays() + temporary.strays(fleet.path) + inner


def survey(fleet: Fleet) -> StorageScan:
    """List the whole store and vault. It is slow, so call it outside any transaction."""
    with fleet.reading() as connection:
        held = _held(connection)
    names = encrypted_objects.stored(fleet)
    strays = encrypted_objects.strays(fleet, set(names) - held)
    return StorageScan(len(names), strays, _other_keys(fleet, held), len(stray_files(fleet)))


def _held(connection: Connection) -> set[str]:
    return set(connection.scalars(select(stored_objects.c.name)))


def _other_keys(fleet: Fleet, held: set[str]) -> int:
    return sum(len(fleet.vault.others(kind, held)) for kind in encrypted_objects.KINDS)


def scan(fleet: Fleet, connection: Connection, request: Request, listing: StorageScan) -> Scan:
    """Call it as the one writer, with a survey from just before."""
    target = ErasureTarget.of(fleet, connection, request)
    remaining = Counter(stores.count(fleet, connection, target))
    examined = {"stores": len(remaining)}
    for table in sources_table, *erasure_rules.tables("clip"):
        has_clip = exists().where(clips.c.robot == table.c.robot, clips.c.sha256 == table.c.sha256)
        orphans = select(func.count()).where(table.c.robot.in_(target.robots), ~has_clip)
        remaining[f"{table.name}, of clips that have gone"] = connection.scalar(orphans) or 0
    if target.subject and not target.holds:
        keys = map(sealed.subject_key, target.spellings)
        under_their_keys = or_(*(sealed.is_under(connection, entries.c.body, key) for key in keys))
        remaining["ledger bodies"] = (
            connection.scalar(select(func.count()).where(under_their_keys)) or 0
        )
        examined["ledger entries"] = connection.scalar(select(func.count(entries.c.body))) or 0
    if target.subject:
        remaining[_TWICE] = len(spellings.undecided(connection, target.subject))
    examined["objects"] = listing.objects
    remaining["the object store"] = len(listing.strays)
    if listing.keys:  # or they were only on their way in
        remaining["the vault"] = _other_keys(fleet, _held(connection))
    remaining["files that killed commands left"] = listing.files
    remaining["the backups' keys"] = len(backup_keys(fleet, connection, target))
    known = {*erasure_rules.FLEET_FILES, str(fleet.settings.vault_mirror)}
    strangers = sum(child.name not in known for child in fleet.path.iterdir())
    return Scan(time=fleet.clock.now(), looked=examined, found=+remaining, strangers=strangers)


def backup_keys(fleet: Fleet, connection: Connection, target: ErasureTarget) -> list[str]:
    """Those that still open the target's erased rows, in a backup or an old page."""
    erased = [
        name for name in target.spellings if not (target.holds or _has_rows(connection, name))
    ]
    names = list(map(sealed.subject_key, erased))
    first = Leaf.model_validate_json(connection.scalars(select(entries.c.leaf).limit(1)).one())
    today = fleet.clock.now().date()
    start = (min(first.day, today) - _BEFORE_THE_FLEET).toordinal()
    days = list(map(date.fromordinal, range(start, today.toordinal() + 2)))
    for robot in target.owned.periods:
        names += erasure_rules.day_keys(robot, [] if target.holds else [None])
        owned_days = [day for day in days if target.owned.touches(robot, day)]
        free_days = [day for day in owned_days if not target.held.touches(robot, day)]
        names += erasure_rules.day_keys(robot, free_days)
        reported = set(connection.scalars(select(health.c.day).filter_by(robot=robot)))
        names += [erasure_rules.report_key(robot, day) for day in owned_days if day not in reported]
    return fleet.vault.with_keys(names)


def _has_rows(connection: Connection, subject: str) -> bool:
    """Their key must outlast their ledger bodies, or these would be lost with no record of it."""
    query = select(entries.c.position).filter_by(subject=subject)
    return connection.scalar(query.limit(1)) is not None

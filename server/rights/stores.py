"""Each place on the server where a subject's data may lie: how to find it there, and erase it."""

from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial
from typing import Any

from sqlalchemy import Connection, Row, Table, func, select

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import records
from covey.compliance.requests.erasable import ErasableStore, ErasureTarget, Items
from covey.compliance.tables.erasure import shifts
from covey.compliance.tables.ledger import entries
from covey.core.system.files import remove
from covey.server.clips import encrypted_objects, inventory, uploads
from covey.server.clips.encrypted_objects import ClipId
from covey.server.fleet import Fleet
from covey.server.public import catalogue as public
from covey.server.storage import erasure_rules
from covey.server.storage.tables.clips import clips as clips_table
from covey.server.storage.tables.robots import check_ins, invitations


def every(fleet: Fleet) -> Iterator[ErasableStore]:
    """What is made from clips comes before the clips, by which it is found."""
    erase_objects = partial(_erase_objects, fleet)
    for kind, name in erasure_rules.OBJECT_KINDS.items():
        if kind not in ("clips", erasure_rules.PUBLIC):
            yield ErasableStore(name, partial(_find_derived, kind), erase_objects)
    yield ErasableStore("clips", _find_clips, partial(_erase_clips, fleet))
    yield ErasableStore(
        erasure_rules.OBJECT_KINDS[erasure_rules.PUBLIC], _find_public, erase_objects
    )
    yield ErasableStore(
        "unfinished uploads", partial(_find_uploads, fleet), lambda _, __, going: remove(*going)
    )
    for table in erasure_rules.tables("subject", "day", "robot"):
        name = table.name.replace("_", " ")
        yield ErasableStore(name, partial(_find_rows, table), partial(_erase_rows, table, fleet))
    yield ErasableStore("days of check-ins", _find_check_ins, _erase_check_ins)
    yield ErasableStore("invitations", _find_invitations, partial(_erase_invitations, fleet))
    yield ErasableStore("ledger bodies", _find_bodies, _erase_bodies)


def count(fleet: Fleet, connection: Connection, target: ErasureTarget) -> dict[str, int]:
    """How many of the target's items each store would erase."""
    return {store.name: len(store.contents(connection, target)[0]) for store in every(fleet)}


def _find_clips(connection: Connection, target: ErasureTarget) -> Items:
    columns = select(clips_table.c.sha256, clips_table.c.covers)
    for robot in target.robots:
        for name, day in connection.execute(columns.filter_by(robot=robot)):
            whole_day = target.owned.touches(robot, day) or target.lost.touches(robot, day)
            if whole_day or (robot, name) in target.named:
                yield ClipId(robot, name), target.held.touches(robot, day)


def _erase_clips(fleet: Fleet, ledger: Ledger, _: ErasureTarget, going: Sequence[ClipId]) -> None:
    inventory.drop(fleet, ledger.connection, going)


def _find_derived(kind: str, connection: Connection, target: ErasureTarget) -> Items:
    """An object goes with any of its clips, and is held if a hold keeps all of theirs in it."""
    clips = dict(_find_clips(connection, target))
    free = [clip for clip, held in clips.items() if not held]
    going = encrypted_objects.made_from(connection, free)
    kept = encrypted_objects.made_from(connection, clips.keys() - free)
    for name in sorted(going | kept):
        if name.startswith(f"{kind}/"):
            yield name, name not in going


def _find_public(connection: Connection, target: ErasureTarget) -> Items:
    on_hold = public.subjects_on_hold(connection)
    for episode in public.of_subject(connection, target.subject):
        yield episode.holding, not on_hold.isdisjoint(episode.subjects)


def _erase_objects(fleet: Fleet, ledger: Ledger, _: ErasureTarget, going: Sequence[str]) -> None:
    encrypted_objects.drop(fleet, ledger.connection, going)


def _find_uploads(fleet: Fleet, _: Connection, target: ErasureTarget) -> Items:
    """A part has no date. If it is someone else's, the robot sends it again."""
    return [(part, False) for robot in target.robots for part in uploads.parts(fleet.path, robot)]


def _find_rows(table: Table, connection: Connection, target: ErasureTarget) -> Items:
    """Each row is named by the columns that its rule goes by."""
    rule = erasure_rules.rule_for(table)
    keys = {"subject": ["subject"], "day": ["robot", "day"], "robot": ["robot"]}[rule]
    columns = [table.c[key] for key in keys]
    owners = filter(None, [target.subject]) if rule == "subject" else target.owned.periods
    query = select(*columns, func.count()).where(columns[0].in_(owners)).group_by(*columns)
    for *key, rows in connection.execute(query):
        if rule != "day" or target.owned.touches(*key):
            held = target.held.touches(*key) if rule == "day" else bool(target.holds)
            yield from [(tuple(zip(keys, key, strict=True)), held)] * rows


def _erase_rows(
    table: Table, fleet: Fleet, ledger: Ledger, target: ErasureTarget, going: Sequence[Any]
) -> None:
    if table is shifts:
        fleet.journal.discard(records.SHIFTS, target.subject or "")
    for key in set(going):
        ledger.connection.execute(table.delete().filter_by(**dict(key)))


def _find_check_ins(connection: Connection, target: ErasureTarget) -> Items:
    """The hours of their days. That the robot is online is no one's in particular."""
    for row in _check_ins(connection, target):
        for day in map(date.fromisoformat, row.ready_hours):
            if target.owned.touches(row.robot, day):
                yield (row.robot, str(day)), target.held.touches(row.robot, day)
        has_status = row.hindrance or row.budget_tenths is not None
        if has_status and target.owned.touches(row.robot, row.time.date()):
            yield (row.robot, "latest"), False


def _erase_check_ins(ledger: Ledger, target: ErasureTarget, going: Sequence[Any]) -> None:
    for row in _check_ins(ledger.connection, target):
        kept = {day: bits for day, bits in row.ready_hours.items() if (row.robot, day) not in going}
        cleared = dict.fromkeys(("hindrance", "budget_tenths", "epsilon_left"))
        update = check_ins.update().filter_by(robot=row.robot)
        ledger.connection.execute(update.values(ready_hours=kept, **cleared))


def _check_ins(connection: Connection, target: ErasureTarget) -> Sequence[Row[Any]]:
    query = select(check_ins).where(check_ins.c.robot.in_(target.owned.periods))
    return connection.execute(query).all()


def _find_invitations(connection: Connection, target: ErasureTarget) -> Items:
    rows = connection.execute(select(invitations).filter_by(used_by=None))
    return [(row.robot, False) for row in rows if target.subject in row.placement["subjects"]]


def _erase_invitations(
    fleet: Fleet, ledger: Ledger, _: ErasureTarget, going: Sequence[str]
) -> None:
    fleet.vault.destroy(*(key for robot in going for key in erasure_rules.day_keys(robot, [None])))
    ledger.connection.execute(invitations.delete().where(invitations.c.robot.in_(going)))


def _find_bodies(connection: Connection, target: ErasureTarget) -> Items:
    """Under a hold they all stay, since they say what happened to the held data."""
    query = select(entries.c.position).where(entries.c.subject.in_(target.spellings))
    return [(position, bool(target.holds)) for position in connection.scalars(query)]


def _erase_bodies(ledger: Ledger, target: ErasureTarget, _going: Sequence[int]) -> None:
    for spelling in target.spellings:
        ledger.erase(spelling)

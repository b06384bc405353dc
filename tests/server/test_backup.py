import shutil
import zipfile
from dataclasses import replace

import pytest
from sqlalchemy import select

from covey.client import witness
from covey.core.errors import InputError, RefusedError, StorageError
from covey.server import holdings, membership, recovery, roster
from covey.server.backup import backup, restore
from covey.server.fleet import Fleet
from covey.server.holdings import ClipId
from covey.server.schema import schema
from covey.server.tables.clips import clips
from tests.support import World, fall_clip, whole_chunk


def send_clip(world, robot, seed):
    world.gateway(robot).upload_clip(chunk := whole_chunk(fall_clip(seed, world.clock.now())))
    return holdings.clip_name(ClipId(robot.name, chunk.sha256))


def rows(fleet, names):
    with fleet.reading() as connection:
        tables = [schema().tables[name] for name in names]
        return [
            connection.execute(select(each).order_by(*each.primary_key)).all() for each in tables
        ]


def restored(world, file, name="again", **places):
    path = world.fleet.path.with_name(name)
    gaps = restore(file, path, world.fleet.vault.path, clock=world.clock, **places).gaps
    world.fleet.database.close()
    world.fleet = Fleet(path, world.clock)
    return gaps


def test_a_restore_brings_back_every_row_and_clip(world, stores, tmp_path):
    robots = world.add_robots(2)
    for robot in robots:
        world.work(robot)
    world.next_day()
    hot, cold = (send_clip(world, robot, 0) for robot in robots)
    holdings.chill(world.fleet, cold)
    backup(world.fleet, file := tmp_path / "backup")
    names = sorted(set(schema().tables) - {"ledger_entries", "robots", "alerts"})
    before, data = rows(world.fleet, names), holdings.read(world.fleet, hot)
    assert restored(world, file, **stores()) == ()
    assert rows(world.fleet, names) == before
    assert holdings.read(world.fleet, hot) == holdings.read(world.fleet, cold) == data
    world.add_robots(1)
    world.next_day()
    assert world.fleet.verify_ledger().lost == 0


def test_robots_accept_a_ledger_that_was_restored_from_before_their_checkpoint(embedded, tmp_path):
    world, (robot,) = embedded, embedded.add_robots(1)
    early = send_clip(world, robot, 0)
    backup(world.fleet, file := tmp_path / "backup")
    late = send_clip(world, robot, 1)
    world.next_day()
    shutil.copy(robot.directory.path / witness.KEPT, kept := tmp_path / "kept")
    gaps = restored(world, file)
    assert "1 later entries" in gaps[0] and "clips" in gaps[1]
    world.next_day()
    assert world.fleet.verify_ledger(kept).lost == 1
    assert holdings.read(world.fleet, early) and not world.fleet.vault.has_key(late)


def test_a_database_that_was_put_back_by_hand_is_refused_until_it_is_mended(embedded):
    world, (robot,) = embedded, embedded.add_robots(1)
    old = (world.fleet.path / "fleet.db").read_bytes()
    send_clip(world, robot, 0)
    world.fleet.database.close()
    (world.fleet.path / "fleet.db").write_bytes(old)
    for use in lambda: Fleet(world.fleet.path), lambda: send_clip(world, robot, 1):
        with pytest.raises(RefusedError, match="covey restore"):
            use()
    assert recovery.recover(Fleet(world.fleet.path, world.clock, recovering=True))
    assert Fleet(world.fleet.path).verify_ledger().lost == 1
    assert rows(world.fleet, [clips.name]) == [[]] and not world.fleet.store.keys("clips")


def test_a_restore_needs_this_fleets_latest_vault_and_a_whole_file(embedded, tmp_path):
    fleet = embedded.fleet
    backup(fleet, tmp_path / "first")
    shutil.copytree(fleet.vault.path, stale := tmp_path / "stale")
    backup(fleet, file := tmp_path / "backup")
    (cut := tmp_path / "cut").write_bytes(file.read_bytes()[:-100])
    with zipfile.ZipFile(file) as whole, zipfile.ZipFile(less := tmp_path / "less", "w") as part:
        for name in set(whole.namelist()) - {"3"}:
            part.writestr(name, whole.read(name))
    other = World(tmp_path / "other").fleet.vault.path
    for given, vault, message in [
        (file, stale, "older than the backup"),
        (file, other, "does not open it"),
        (file, tmp_path, "not a vault"),
        (cut, fleet.vault.path, "not a whole backup"),
        (less, fleet.vault.path, "not a whole backup"),
    ]:
        with pytest.raises(InputError, match=message):
            restore(given, tmp_path / "again", vault)
        assert not any(tmp_path.glob("again/*"))
    with pytest.raises(InputError, match="in use"):
        restore(file, fleet.path, fleet.vault.path)


def test_a_mirror_restores_alone_and_loses_the_keys_that_went_while_it_was_away(tmp_path):
    world = World(tmp_path / "fleet", vault_mirror=(mirror := tmp_path / "mirror"))
    fleet, (robot,) = world.fleet, world.add_robots(1)
    kept, erased = send_clip(world, robot, 0), send_clip(world, robot, 1)
    backup(fleet, file := tmp_path / "backup")
    mirror.rename(away := tmp_path / "away")
    with fleet.transaction() as ledger:
        holdings.drop(fleet, ledger.connection, [erased])
    for claim in lambda: fleet.vault.has_key(erased), fleet.vault.mend:
        with pytest.raises(StorageError, match="mirror is missing"):
            claim()
    away.rename(mirror)
    assert fleet.vault.has_key(erased)
    fleet.vault.mend()
    shutil.rmtree(fleet.path)
    restore(file, fleet.path, mirror, clock=world.clock)
    again = Fleet(fleet.path, world.clock)
    assert holdings.read(again, kept) and not again.vault.has_key(erased)
    assert len(rows(again, [clips.name])[0]) == 1


def test_a_restore_undoes_no_handover_isolation_or_enrolment(embedded, tmp_path):
    world, (sold, isolated) = embedded, embedded.add_robots(2)
    backup(world.fleet, file := tmp_path / "backup")
    world.next_day()
    membership.move(world.fleet, sold.name, subjects=["buyer"])
    membership.isolate(world.fleet, isolated.name)
    world.add_robots(1)
    with world.fleet.reading() as connection:
        before = [replace(each, version=None) for each in roster.enrolled(connection)]
    restored(world, file)
    with world.fleet.reading() as connection:
        assert [replace(each, version=None) for each in roster.enrolled(connection)] == before
    world.next_day()
    assert not sold.directory.state.consent


def test_a_rehearsal_leaves_the_live_fleet_and_its_mirror_as_they_were(tmp_path):
    world = World(tmp_path / "fleet", vault_mirror=(mirror := tmp_path / "mirror"))
    fleet, (robot,) = world.fleet, world.add_robots(1)
    backup(fleet, file := tmp_path / "backup")
    later = send_clip(world, robot, 0)

    def contents():
        return {each: each.read_bytes() for each in mirror.rglob("*") if each.is_file()}

    before = contents()
    restore(file, tmp_path / "drill", mirror, clock=world.clock)
    assert contents() == before and Fleet(tmp_path / "drill").vault.mirror is None
    fleet.vault.mend()
    assert holdings.read(fleet, later)

import sqlite3

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from covey.compliance import erasure
from covey.core.consent import Purpose
from covey.core.errors import InputError, RefusedError
from covey.core.gateway import ErasureReceipt
from covey.server import data_engine, erasures
from covey.server.fleet import Fleet
from covey.server.tables import metadata
from tests.support import owner, sent


def test_the_migrations_build_the_tables_that_the_code_uses(world):
    with world.fleet.transaction() as ledger:
        assert compare_metadata(MigrationContext.configure(ledger.connection), metadata) == []


def test_every_table_says_what_erasure_does_to_it():
    assert [name for name, table in metadata.tables.items() if "erasure" not in table.info] == []


def test_a_database_from_a_newer_covey_is_left_alone(world):
    with sqlite3.connect(world.fleet.path / "fleet.db") as database:
        database.execute("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(InputError, match="upgrade Covey"):
        Fleet(world.fleet.path)


def test_secrets_are_for_their_owner_only(world):
    robot = world.add_robot()
    secrets = [*world.fleet.path.glob("keys/*"), robot.directory.path / "keys.json"]
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}


@pytest.fixture
def busy(world):
    for number, robot in enumerate(world.add_robots(2)):
        world.work(robot, fall_at=30 + number)
    world.next_day()
    return world.robots


def test_erasure_takes_one_owners_clips_logs_and_counts_and_nobody_elses(world, busy):
    gone, kept = (clip.sha256 for clip in data_engine.usable_clips(world.fleet))
    erasures.request(world.fleet, owner(busy[0]))
    world.sync()
    assert [each.status for each in erasures.run(world.fleet)] == ["completed"]
    assert [len(robot.recorder.logs()) for robot in busy] == [0, 20]
    assert [path.stem for path in world.fleet.path.glob("clips/*/*")] == [kept]
    database = (world.fleet.path / "fleet.db").read_bytes()
    assert (gone.encode() in database, kept.encode() in database) == (False, True)
    with world.fleet.transaction() as ledger:
        counted = ledger.connection.exec_driver_sql("SELECT robot FROM health").scalars().all()
    assert counted == [busy[1].name]
    assert world.fleet.verify_ledger().erased == 4  # enrolment, consent, clip, withdrawal
    assert [entry["kind"] for entry in sent(busy[0])] == ["ErasureReceipt"]
    world.work(busy[0])
    assert busy[0].recorder.logs() == []


def test_a_request_stays_pending_while_its_robot_is_offline(world, busy):
    erasures.request(world.fleet, owner(busy[0]))
    assert [each.status for each in erasures.run(world.fleet)] == ["pending"]
    assert len(list(world.fleet.path.glob("clips/*/*"))) == 1


def test_only_the_robots_own_signature_acknowledges_an_erasure(world, busy):
    request = erasures.request(world.fleet, owner(busy[0]))
    with pytest.raises(RefusedError, match="signature"):
        world.gateway(busy[0]).acknowledge_erasure(
            ErasureReceipt(erasure=request.id, signature=bytes(64))
        )
    with world.fleet.transaction() as ledger:
        assert erasure.awaited_from(ledger.connection, busy[0].name) == [request.id]


def test_a_request_for_an_unknown_subject_is_an_error(world):
    with pytest.raises(InputError, match="owns no robot"):
        erasures.request(world.fleet, "'; DROP TABLE robots; --")


def test_clips_are_not_used_after_a_withdrawal(world, busy):
    world.withdraw(busy[0], Purpose.CLIPS)
    assert [clip.robot for clip in data_engine.usable_clips(world.fleet)] == [busy[1].name]


def test_a_damaged_database_is_named(world, busy):
    path = world.fleet.path / "fleet.db"
    path.write_bytes(path.read_bytes()[:20_480].ljust(path.stat().st_size, b"\0"))
    with pytest.raises(InputError, match=r"fleet\.db: .*backup"):
        Fleet(world.fleet.path).verify_ledger()

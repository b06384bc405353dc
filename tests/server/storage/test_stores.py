import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import ErasureReceipt
from covey.server import erasures
from covey.server.clips import data_engine
from covey.server.erasures import orders
from covey.server.fleet import Fleet
from covey.server.storage.schema import schema
from tests.support import World, owner, sent


@pytest.mark.both_stores
def test_the_migrations_build_the_tables_that_the_code_uses(world):
    with world.fleet.transaction() as ledger:
        assert compare_metadata(MigrationContext.configure(ledger.connection), schema()) == []


@pytest.mark.both_stores
def test_a_database_from_a_newer_covey_is_left_alone(world):
    with world.fleet.transaction() as ledger:
        ledger.connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(InputError, match="upgrade Covey"):
        Fleet(world.fleet.path)


def test_secrets_are_for_their_owner_only(world):
    robot = world.add_robot()
    secrets = [*world.fleet.path.glob("*keys/*"), robot.directory.path / "keys.json"]
    secrets = [secret for secret in secrets if secret.suffix != ".pub"]
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}


@pytest.fixture
def busy(world):
    for number, robot in enumerate(world.add_robots(2)):
        world.work(robot, fall_at=30 + number)
    world.next_day()
    return world.robots


def stored_clips(world):
    return [key for robot in world.robots for key in world.fleet.store.keys(f"clips/{robot.name}")]


@pytest.mark.both_stores
def test_erasure_takes_one_owners_clips_logs_and_counts_and_nobody_elses(world, busy):
    gone, kept = (clip.sha256 for clip in data_engine.usable_clips(world.fleet))
    erasures.request(world.fleet, owner(busy[0]))
    world.sync()
    assert [request.status for request in erasures.run(world.fleet)] == ["completed"]
    assert [len(robot.episodes.logs()) for robot in busy] == [0, 20]
    assert stored_clips(world) == [f"clips/{busy[1].name}/{kept}"]
    if world.fleet.settings.database is None:
        database = (world.fleet.path / "fleet.db").read_bytes()
        assert (gone.encode() in database, kept.encode() in database) == (False, True)
    with world.fleet.transaction() as ledger:
        counted = ledger.connection.exec_driver_sql("SELECT robot FROM health").scalars().all()
    assert counted == [busy[1].name]
    assert world.fleet.verify_ledger().erased == 6  # enrolment, clip, and four of consent
    assert [entry["kind"] for entry in sent(busy[0])] == ["ErasureReceipt"]
    world.work(busy[0])
    assert busy[0].episodes.logs() == []


def test_a_request_stays_pending_while_its_robot_is_offline(world, busy):
    erasures.request(world.fleet, owner(busy[0]))
    assert [request.status for request in erasures.run(world.fleet)] == ["pending"]
    assert len(stored_clips(world)) == 1


def test_only_the_robots_own_signature_acknowledges_an_erasure(world, busy):
    request = erasures.request(world.fleet, owner(busy[0]))
    with pytest.raises(RefusedError, match="signature"):
        world.gateway(busy[0]).acknowledge_erasure(
            ErasureReceipt(erasure=request.id, signature=bytes(64))
        )
    with world.fleet.transaction() as ledger:
        assert [order.id for order in orders.awaited(ledger.connection, busy[0].name)] == [
            request.id
        ]


def test_a_request_for_an_unknown_subject_is_an_error(world):
    with pytest.raises(InputError, match="not a subject"):
        erasures.request(world.fleet, "'; DROP TABLE robots; --")


def test_clips_are_not_used_after_a_withdrawal(world, busy):
    world.withdraw(busy[0], Purpose.CLIPS)
    assert [clip.robot for clip in data_engine.usable_clips(world.fleet)] == [busy[1].name]


def test_a_damaged_database_is_named(embedded):
    world = embedded
    world.add_robots(2)
    path = world.fleet.path / "fleet.db"
    path.write_bytes(path.read_bytes()[:20_480].ljust(path.stat().st_size, b"\0"))
    with pytest.raises(InputError, match=r"fleet\.db: .*backup"):
        Fleet(world.fleet.path).verify_ledger()


@pytest.mark.both_stores
def test_writers_in_many_connections_never_fork_the_ledger(world):
    def write(_):
        with closing((fleet := Fleet(world.fleet.path)).database):
            for _ in range(15):
                with fleet.transaction() as ledger:
                    ledger.append("test")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert world.fleet.verify_ledger().kinds["test"] == 60


@pytest.mark.services
def test_a_database_that_holds_a_fleet_is_not_taken_over(real_services, tmp_path):
    first = World(tmp_path / "first", **(settings := real_services()))
    with pytest.raises(InputError, match="holds a fleet"):
        World(tmp_path / "second", **settings)
    assert not any((tmp_path / "second").iterdir())
    assert first.fleet.verify_ledger().kinds["fleet.created"] == 1


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"database": "mysql://127.0.0.1/fleet"}, "write postgresql://"),
        ({"database": "what"}, "write postgresql://"),
        ({"store": "/srv/clips"}, "write s3://"),
        ({"store": "s3://bucket"}, "needs credentials"),
    ],
)
def test_a_wrong_store_is_named_and_leaves_the_folder_empty(
    tmp_path, monkeypatch, setting, message
):
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(InputError, match=message):
        World(tmp_path, **setting)
    assert not any(tmp_path.iterdir())


def test_a_database_that_is_down_is_named_without_its_password(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"postgresql://covey:hunter2@127.0.0.1:{closed.getsockname()[1]}/fleet"
        with pytest.raises(InputError, match="refused") as raised:
            World(tmp_path, database=url)
    assert "hunter2" not in str(raised.value)

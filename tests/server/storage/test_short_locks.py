"""Nothing slow holds the writers' lock, so a withdrawal always gets in."""

import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import func, make_url, select

from benchmarks import bucket as mock
from covey.compliance.requests import records
from covey.compliance.tables.erasure import marks
from covey.core.errors import RefusedError, StorageError
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes
from covey.server import erasures, subjects
from covey.server.clips import data_engine, encrypted_objects, inventory
from covey.server.public import datasets
from covey.server.storage.claims import claim
from covey.server.storage.database import Database
from covey.server.storage.store import BucketStore
from covey.server.storage.vault import Vault
from tests.server.erasures.support import carried_out, clips_of, send_spoken
from tests.support import MORNING, World, episode


@pytest.fixture
def bucket(monkeypatch):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "mock")
    with mock.serving() as served:
        yield served


@pytest.fixture
def on_s3(tmp_path, bucket):
    with scratch_writes():
        yield World(tmp_path / "fleet", store=bucket.url)


def keys_of_objects(fleet):
    return [path for kind in encrypted_objects.KINDS for path in fleet.vault.others(kind, set())]


def test_the_store_is_never_called_inside_a_transaction(embedded, monkeypatch):
    fleet, called = embedded.fleet, set()

    def watched(name, call):
        def checked(*arguments):
            with closing(sqlite3.connect(fleet.path / "fleet.db", timeout=0)) as other:
                other.execute("BEGIN EXCLUSIVE")  # which a reader would keep out too
            called.add(name)
            return call(*arguments)

        return checked

    for name in "put", "get", "keys", "delete":
        monkeypatch.setattr(fleet.store, name, watched(name, getattr(fleet.store, name)))
    robot = embedded.add_robot(*Purpose)
    clip = send_spoken(embedded, robot)
    assert data_engine.fit_new_clips(fleet) == 1
    inventory.move_to_cold(fleet, [clip])
    datasets.add(fleet, [episode([1])], name="shown", subjects=["owner-0"])
    embedded.withdraw(robot, Purpose.TRANSCRIPTS, Purpose.TRAIN)
    erasures.run(fleet)
    assert len(clips_of(embedded, robot) - {clip}) == len(encrypted_objects.stored(fleet)) == 1
    fleet.store.put("clips/robot-0/stray", b"")
    assert carried_out(embedded, erasures.request(fleet, "owner-0")).status == "completed"
    assert (encrypted_objects.stored(fleet), len(called)) == ([], 4)


def test_a_withdrawal_overtakes_a_stalled_upload_of_which_nothing_stays(on_s3, bucket):
    robot = on_s3.add_robot(*Purpose)
    bucket.flowing.clear()
    with ThreadPoolExecutor() as threads:
        upload = threads.submit(send_spoken, on_s3, robot)
        try:
            assert bucket.stalled.acquire(timeout=30)
            subjects.withdraw(on_s3.fleet, "owner-0", [Purpose.CLIPS])
        finally:
            bucket.flowing.set()
    with pytest.raises(RefusedError):
        upload.result()
    assert (encrypted_objects.stored(on_s3.fleet), keys_of_objects(on_s3.fleet)) == ([], [])


def test_the_sweep_spares_an_object_on_its_way_in_and_takes_what_a_crash_left(embedded):
    fleet = embedded.fleet
    left = encrypted_objects.stage(fleet, "dossiers/left", b"left")
    fleet.vault.keep_key(left.name, left.key)
    with encrypted_objects.staged(fleet, "dossiers/new", b"new") as new:
        erasures.run(fleet)
        assert (encrypted_objects.stored(fleet), keys_of_objects(fleet)) == (["dossiers/new"], [])
        with fleet.transaction() as ledger:
            encrypted_objects.keep(fleet, ledger.connection, new, ())
    assert encrypted_objects.read(fleet, "dossiers/new") == b"new"


def test_a_dataset_whose_consent_ends_on_its_way_in_leaves_nothing(embedded):
    robot, fleet = embedded.add_robot(Purpose.TRAIN), embedded.fleet
    new = datasets.prepare([episode([1])], fleet.contract, name="shown", subjects=["owner-0"])
    with pytest.raises(RefusedError):
        datasets.store(fleet, new, lambda *_: embedded.withdraw(robot, Purpose.TRAIN))
    assert (encrypted_objects.stored(fleet), keys_of_objects(fleet)) == ([], [])


def test_a_claim_keeps_out_other_processes_until_it_ends(tmp_path):
    code = (
        "import pathlib, sys; from covey.server.storage.claims import claim\n"
        "with claim(pathlib.Path(sys.argv[1]), ['a', 'b'], wait=False) as free: print(*free)"
    )
    with claim(tmp_path, ["a"]):
        with claim(tmp_path, ["a", "b"], wait=False) as free:
            assert free == ["b"]
        assert subprocess.check_output([sys.executable, "-c", code, tmp_path]) == b"b\n"
    with claim(tmp_path, ["a"], wait=False) as free:
        assert free == ["a"]


def test_a_writer_that_comes_back_at_once_does_not_overtake_one_that_waits(embedded):
    busy, other, order = (
        embedded.fleet.database,
        Database(embedded.fleet.path / "fleet.db", embedded.fleet.vault),
        [],
    )

    def write(database, name):
        with database.writing():
            order.append(name)

    with busy.writing():
        (waiting := threading.Thread(target=write, args=(other, "waited"))).start()
        while not other._turn.locked():
            waiting.join(0.001)
    write(busy, "came back")
    waiting.join()
    assert order == ["waited", "came back"]


@pytest.mark.parametrize(("in_bulk", "calls"), [(True, 1), (False, 5)])
def test_objects_are_deleted_in_bulk_or_else_one_by_one(bucket, in_bulk, calls):
    bucket.deletes_in_bulk = in_bulk
    bucket.objects |= dict.fromkeys("abc", b"")
    BucketStore(bucket.url).delete("absent", "a", "b", "cold/a")
    assert (list(bucket.objects), len(bucket.calls)) == (["c"], calls)


def test_a_missing_bucket_does_not_pass_for_a_missing_object(bucket):
    with pytest.raises(FileNotFoundError):
        BucketStore(bucket.url).get("absent")
    misnamed = BucketStore(bucket.url.replace("fleet", "fleat"))
    for call in misnamed.get, misnamed.delete:
        with pytest.raises(StorageError, match="the bucket does not exist"):
            call("absent")


@pytest.mark.services
def test_a_writer_sees_what_it_waited_for_whatever_postgresqls_default(real_services, tmp_path):
    url, vault = real_services()["database"], Vault(tmp_path)
    with (first := Database(url, vault)).writing() as connection:
        setting = "SET default_transaction_isolation = 'repeatable read'"
        connection.exec_driver_sql(f'ALTER DATABASE "{make_url(url).database}" {setting}')
    second = Database(url, vault)

    def count():
        with second.writing() as connection:
            return connection.scalar(select(func.count()).select_from(marks))

    with ThreadPoolExecutor() as threads, first.writing() as connection:
        records.mark(connection, "swept", MORNING)
        counted = threads.submit(count)
        while not connection.exec_driver_sql("SELECT 1 FROM pg_locks WHERE NOT granted").first():
            assert not counted.done()
    assert counted.result() == 1
    first.close()
    second.close()

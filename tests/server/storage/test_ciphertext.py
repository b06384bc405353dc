"""No copy of the database gives personal data away, even one that no vacuum has touched."""

import shutil
from contextlib import ExitStack

import pytest
from sqlalchemy import select

from covey.compliance.consent.decisions import Terms
from covey.compliance.requests import filing
from covey.compliance.tables import sealed
from covey.compliance.tables.erasure import requests
from covey.core.errors import StorageError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import HealthReport
from covey.core.values import sha256
from covey.server import erasures, membership, policies, subjects
from covey.server.fleet import Fleet
from covey.server.rights import certificates
from covey.server.staging import reports
from tests.proof.search import Search, files, postgresql_files
from tests.server.erasures.support import carried_out, hold, hours
from tests.support import toy_policy

ERASED = {"note": [b"c0ffee-note"], "body": [b"c0ffee-body"], "health": [b"987654"]}
KEPT = {"name": [b"owner-0"], "site": [b"c0ffee-site"], "step": [b"c0ffee-step"]}
KEPT |= {"invited": [b"c0ffee-invited"], "driver": [b"c0ffee-driver"], "ground": [b"claim 17"]}


def database_files(fleet):
    if fleet.settings.database:
        return postgresql_files(fleet, "base/{}") + postgresql_files(fleet, "pg_wal")
    return [(fleet.path / "fleet.db").read_bytes()]


def with_the_vault(fleet):
    return Search(files(fleet.vault.path / "keys").values())


@pytest.mark.both_stores
def test_old_pages_and_logs_hold_ciphertext_whose_keys_erasure_destroys(world):
    fleet, robot = world.fleet, world.add_robot(*Purpose, site="c0ffee-site")
    subjects.grant(fleet, "owner-0", [Purpose.TRAIN], Terms(note="c0ffee-note"))
    membership.invite(fleet, "other", hardware="toy", subjects=["c0ffee-invited"])
    filing.tie(fleet, "c0ffee-driver", [robot.name], hours(-2, -1))
    hold(world, subject="c0ffee-invited")
    counts = {"episodes": 987654, "successes": 0, "falls": 0}
    report = HealthReport(day=world.clock.now().date(), policy_sha256=sha256(b""), **counts)
    with fleet.transaction() as ledger:
        ledger.append("noted", "owner-0", words="c0ffee-body")
        reports.store(ledger.connection, robot.name, report)
    request = erasures.request(fleet, "owner-0")
    filing.note(fleet, request.id, "acknowledged", "c0ffee-step")
    old = database_files(fleet)
    assert with_the_vault(fleet).found(ERASED, old) == set(ERASED)

    with ExitStack() as stack:
        if fleet.settings.database:  # as a standby does, it keeps every erased row alive
            stack.enter_context(fleet.reading()).execute(select(requests))
        assert carried_out(world, request).status == "completed"
    certificates.issue(fleet, request.id)
    every = old + database_files(fleet)
    assert with_the_vault(fleet).found(ERASED, every) == set()
    assert Search([]).found(KEPT, every) == set()
    assert subjects.grant(fleet, "owner-0", [Purpose.TRAIN], Terms(note="anew")).purposes
    fleet.verify_ledger()


def test_a_policy_lies_in_the_store_under_a_key(embedded):
    fleet, policy = embedded.fleet, toy_policy(0.5)
    policies.keep(fleet, policy)
    stored = fleet.store.get(place := policies.place_of(sha256(policy)))
    assert policy[:64] not in stored and policies.read(fleet, sha256(policy)) == policy
    fleet.store.put(place, stored[:-1])
    with pytest.raises(StorageError, match="damaged"):
        policies.read(fleet, sha256(policy))


def test_a_vault_without_the_fleets_keys_stops_the_fleet_and_gets_no_new_ones(embedded):
    embedded.add_robot(*Purpose)
    shutil.rmtree(keys := embedded.fleet.vault.path / "keys" / "fleet")
    with pytest.raises(StorageError, match="copy its mirror"):
        erasures.request(Fleet(embedded.fleet.path, embedded.clock), "owner-0")
    assert not keys.exists()


def test_a_search_of_a_sealed_column_in_sql_is_refused_and_does_not_come_back_empty():
    for search in requests.c.record.contains, requests.c.subject.startswith:
        with pytest.raises(TypeError, match="is sealed"):
            search("owner")


def test_a_name_is_stored_as_it_always_was():
    """Or an upgraded fleet would no longer find its subjects."""

    class Zeros:
        def key(self, name):
            return bytes(32)

    assert sealed.Cipher(Zeros()).seal_name("Ren\u00e9 \u041e'Neil") == (
        "sealed:05843722016482862331:qcpIaxz89ca7S+dACJyj1T4xI4lKoAwrtkto5kqr"
    )

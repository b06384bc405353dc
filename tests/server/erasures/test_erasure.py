import re
from datetime import date
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import Column, MetaData, String, Table

from covey.client.consent.erasing import FILES, carry_out
from covey.compliance.consent import decisions
from covey.compliance.requests import deadlines, filing, holds
from covey.compliance.requests.subject_requests import due_date, legal_date
from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import ErasureReceipt
from covey.core.protocol.identity import sign
from covey.core.system.checkup import Caution
from covey.core.values import sha256
from covey.server import erasures, membership
from covey.server.alerts import notifications
from covey.server.backup import recovery
from covey.server.clips import encrypted_objects, inventory
from covey.server.erasures import erasing, orders
from covey.server.erasures.watchdog import SweepWatchdog
from covey.server.fleet import Fleet
from covey.server.rights import certificates, signed, stores
from covey.server.storage import erasure_rules
from covey.server.storage.schema import schema
from covey.server.storage.vault import ErasedError
from tests.server.erasures.support import (
    carried_out,
    clips_of,
    fall_at,
    hold,
    hours,
    logged_hours,
    now_of,
    rows,
    send_spoken,
    swept,
)
from tests.support import owner

ROOT = Path(__file__).parents[3]


@pytest.fixture
def home(embedded):
    """A robot that fell at 8, 10 and 12 o'clock. It is now the next day."""
    return with_falls(embedded)


def with_falls(world):
    fall_at(world, world.add_robot(*Purpose, a_day=9), 0, 2, 4)
    world.next_day()
    return world


def granted(world, subject="owner-0"):
    with world.fleet.reading() as connection:
        return decisions.granted_by(connection, world.clock.now(), subject)


def told(world):
    with world.fleet.reading() as connection:
        kinds = [notification.kind for notification in reversed(notifications.listed(connection))]
    return [kind for kind in kinds if kind.startswith(("request", "erasure", "hold", "sweep"))]


def test_every_table_and_kind_of_holding_has_a_rule():
    assert {erasure_rules.rule_for(table) for table in schema().tables.values()} >= {
        "kept",
        "own",
        "day",
    }
    assert set(erasure_rules.OBJECT_KINDS) == set(encrypted_objects.KINDS)


@pytest.mark.parametrize("info", [{}, {"erasure": "erased"}, {"erasure": "kept"}])
def test_a_table_that_erasure_could_not_sweep_is_noticed(info):
    with pytest.raises(LookupError, match="notes"):
        erasure_rules.rule_for(Table("notes", MetaData(), Column("words", String), info=info))


def test_every_file_of_a_fleet_or_a_robot_has_a_rule(home):
    (robot,) = home.robots
    hold(home, robots=[robot.name])
    home.sync()
    erasures.run(home.fleet)
    for folder, holder, path, known in (
        ("server", r"fleet(?:\.path)?", home.fleet.path, erasure_rules.FLEET_FILES),
        ("client", r"(?:directory\.|self\.| )path", robot.directory.path, FILES),
    ):
        sources = "".join(file.read_text() for file in (ROOT / folder).rglob("*.py"))
        named = set(re.findall(rf'{holder} / "([\w.-]+)"', sources))
        for constant in set(re.findall(rf"{holder} / ([A-Z_]+)\b", sources)) - {"FILE"}:
            named.update(re.findall(rf'\b{constant} = "([\w.-]+)"', sources))
        assert len(named) > 1
        assert (named | {child.name for child in path.iterdir()}) - set(known) == set()


@given(st.dates(date(2000, 1, 1), date(2100, 1, 1)), st.sampled_from(["gdpr", "ccpa"]))
def test_a_request_is_due_by_both_the_promise_and_the_law(received, law):
    due = due_date(received, law)
    assert 28 <= (due - received).days <= 30
    assert due <= legal_date(received, law) < legal_date(received, law, extended=True)


def test_an_extension_is_given_once_and_only_in_time(embedded):
    embedded.add_robot()
    late, timely, american = (
        erasures.request(embedded.fleet, "owner-0", law, kind="access", received=received)
        for law, received in [
            ("gdpr", date(2029, 11, 30)),
            ("gdpr", date(2029, 12, 31)),
            ("ccpa", date(2029, 11, 30)),
        ]
    )
    with pytest.raises(RefusedError, match="by 2029-12-30"):
        filing.note(embedded.fleet, late.id, "extended", "complex")
    dues = [
        filing.note(embedded.fleet, filed.id, "extended", "why").due for filed in (timely, american)
    ]
    assert dues == [date(2030, 3, 31), date(2030, 2, 28)]
    with pytest.raises(RefusedError, match="once"):
        filing.note(embedded.fleet, timely.id, "extended", "again")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"received": date(2031, 1, 1)}, "cannot have been received"),
        ({"site": "hoem", "visit": hours(-2, -1)}, "no robot has worked"),
        ({"site": "home"}, "give --since"),
        ({"site": "home", "visit": hours(-1, -2)}, "a later end"),
        ({"site": "home", "visit": hours(1, 2)}, "still to come"),
        ({"visit": hours(-2, -1)}, "--site"),
        ({"channel": "a\nb"}, "channel"),
    ],
)
def test_a_bad_request_is_named_and_changes_nothing(embedded, options, message):
    embedded.add_robot(*Purpose)
    with pytest.raises(InputError, match=message):
        erasures.request(embedded.fleet, "owner-0", **options)
    assert (erasures.run(embedded.fleet), granted(embedded)) == ([], set(Purpose))


@pytest.mark.parametrize(("step", "left"), [("identity checked", 0), ("refused", 3)])
def test_an_unverified_request_restricts_and_erases_nothing(home, step, left):
    (robot,) = home.robots
    request = erasures.request(home.fleet, owner(robot), verified=False)
    assert carried_out(home, request).status == "unverified"
    assert (len(clips_of(home, robot, restricted=True)), granted(home)) == (3, set())
    assert (len(robot.episodes.logs()), robot.episodes.usable_logs()) == (3, [])
    filing.note(home.fleet, request.id, step, "by passport")
    assert not carried_out(home, request).is_open
    assert len(clips_of(home, robot, restricted=False)) == len(robot.episodes.usable_logs()) == left
    assert bool(granted(home)) == bool(left)


def test_a_restriction_keeps_data_past_its_time_until_it_is_lifted(home):
    (robot,) = home.robots
    request = erasures.request(home.fleet, owner(robot), kind="restriction")
    home.clock.sleep(200 * 86_400)
    carried_out(home, request)
    robot.episodes.expire(keep_days=-1)
    assert [len(items) for items in (clips_of(home, robot), robot.episodes.logs())] == [3, 3]
    assert rows(home, "health")
    filing.note(home.fleet, request.id, "lifted", "told by email")
    carried_out(home, request)
    robot.episodes.expire(keep_days=-1)
    assert not (clips_of(home, robot) or robot.episodes.logs() or rows(home, "health"))


@pytest.mark.both_stores
def test_all_that_was_made_from_a_clip_goes_with_it_and_so_do_the_keys_of_backups(world):
    (robot,), fleet = with_falls(world).robots, world.fleet
    theirs = min(clips_of(world, robot))
    others = send_spoken(world, world.add_robot(*Purpose))
    gone = ["subjects/owner-0", "days/robot-0/2029-12-25", "days/robot-0/any"]
    kept = ["subjects/owner-1", "days/robot-1/2030-01-08", "findings/others"]
    for name in "datasets/both", "dossiers/both", "findings/others":
        with encrypted_objects.staged(fleet, name, b"made") as new, fleet.transaction() as ledger:
            made_from = [theirs, others] if name.endswith("both") else [others]
            encrypted_objects.keep(fleet, ledger.connection, new, made_from)
    encrypted_objects.move_to_cold(fleet, encrypted_objects.clip_name(theirs))
    for name in gone + kept:
        fleet.vault.seal(name, b"")
    assert carried_out(world, erasures.request(fleet, owner(robot))).status == "completed"
    assert [
        name for kind in (*encrypted_objects.KINDS, "cold") for name in fleet.store.keys(kind)
    ] == [
        encrypted_objects.clip_name(others),
        "findings/others",
    ]
    assert list(filter(fleet.vault.has_key, [*gone, "datasets/both", *kept])) == kept
    assert rows(world, "ledger_entries", subject=owner(robot)) == []
    world.grant(robot, Purpose.RECORD)
    assert granted(world) == {Purpose.RECORD}


def test_the_certificate_lists_only_what_was_erased(embedded):
    """Fides's log once listed every category that a rule named (fidesops 144)."""
    fall_at(embedded, robot := embedded.add_robot(Purpose.RECORD, Purpose.CLIPS), 0)
    request = carried_out(embedded, erasures.request(embedded.fleet, owner(robot)))
    issued = certificates.issue(embedded.fleet, request.id)
    assert issued.erased.keys() == {"clips", "ledger bodies", erasure_rules.BACKUP_KEYS}
    assert issued.erased["clips"] == issued.erased[erasure_rules.BACKUP_KEYS] == 1
    assert {"health", "dossiers"} <= set(issued.empty)


def test_a_store_that_erases_nothing_is_not_believed(home, monkeypatch):
    monkeypatch.setattr(stores, "_erase_rows", lambda *_: None)
    request = carried_out(home, erasures.request(home.fleet, "owner-0"))
    assert (request.status, request.scan.found["health"]) == ("pending", 1)
    issued = certificates.issue(home.fleet, request.id)
    assert "health" not in {*issued.erased, *issued.empty}
    assert issued.completed is None


def test_a_store_that_is_down_stops_no_other_and_is_tried_again(home, monkeypatch):
    """One disabled connector once failed the whole of an erasure in Fides (fides 2048)."""

    def down(*_):
        raise StorageError("the bucket does not answer")

    clip = min(clips_of(home, home.robots[0]))
    with monkeypatch.context() as patch:
        patch.setattr(home.fleet.store, "delete", down)
        request = carried_out(home, erasures.request(home.fleet, "owner-0"))
    assert (request.status, request.stores["clips"].erased) == ("pending", 3)
    assert "clips: the bucket does not answer" in request.obstacles
    assert (request.stores["health"].erased, rows(home, "health")) == (1, [])
    assert told(home) == ["erasure.failing"]
    with pytest.raises(ErasedError):
        inventory.read(home.fleet, *clip)
    request = swept(home, request)
    assert (request.status, request.stores["clips"].erased) == ("completed", 3)
    assert encrypted_objects.stored(home.fleet) == []


@pytest.mark.parametrize("store", ["clips", "health", "ledger bodies"])
def test_erasure_resumes_after_a_crash_and_counts_each_item_once(home, monkeypatch, store):
    def crashing(ledger, request, name, state):
        count(ledger, request, name, state)
        if name == store:
            raise KeyboardInterrupt

    request, count = erasures.request(home.fleet, "owner-0"), erasing._count
    with monkeypatch.context() as patch:
        patch.setattr(erasing, "_count", crashing)
        with pytest.raises(KeyboardInterrupt):
            carried_out(home, request)
    assert now_of(home, request).status == "pending"
    request = swept(home, request)
    assert [request.stores[store].erased for store in ("clips", "health")] == [3, 1]
    assert request.stores["ledger bodies"].erased == home.fleet.verify_ledger().erased
    assert request.status == "completed"


def test_the_scan_finds_what_the_indexes_do_not_lead_to(home, monkeypatch):
    home.fleet.store.put("cold/clips/robot-0/stray", home.fleet.vault.seal("clips/stray", b""))
    (home.fleet.path / "notes.txt").touch()
    with home.fleet.transaction() as ledger:
        position = ledger.append("misfiled", "owner-0")
        ledger.connection.exec_driver_sql(
            f"UPDATE ledger_entries SET subject = NULL WHERE position = {position}"
        )
    monkeypatch.setattr(encrypted_objects, "sweep", lambda *_: 0)
    request = carried_out(home, erasures.request(home.fleet, "owner-0"))
    assert request.scan.found == {"ledger bodies": 1, "the object store": 1, "the vault": 1}
    assert (request.status, request.scan.strangers) == ("pending", 1)


def test_a_request_that_waits_for_a_robot_costs_the_sweep_no_write(home):
    swept(home, erasures.request(home.fleet, "owner-0"))
    before = (home.fleet.path / "fleet.db").read_bytes()
    erasures.sweep(home.fleet)
    assert (home.fleet.path / "fleet.db").read_bytes() == before


@pytest.mark.parametrize("who", ["visitor", "teleoperator"])
def test_someone_who_passed_by_takes_only_their_own_time(home, who):
    (robot,), visit = home.robots, hours(2 + 3 / 3600, 3)  # from within the second episode
    elsewhere = home.add_robot(*Purpose, site="shop")
    if who == "teleoperator":
        filing.tie(home.fleet, "someone", [robot.name], visit)
    where = {"site": "home", "visit": visit} if who == "visitor" else {}
    request = swept(home, erasures.request(home.fleet, "someone", **where))
    before = clips_of(home, robot, restricted=True)
    assert (request.status, len(before), elsewhere.name in request.robots) == ("pending", 3, False)
    home.sync()
    (named,) = clips_of(home, robot, restricted=True)
    assert swept(home, request).status == "completed"
    assert clips_of(home, robot, restricted=False) == clips_of(home, robot) == before - {named}
    assert logged_hours(robot.episodes.logs()) == [0, 4]
    second = rows(home, "ledger_entries", subject=owner(robot))
    assert [row for row in second if '"clip":' in row.body][1].body.count(named.sha256) == 1
    assert (granted(home), len(rows(home, "health")), rows(home, "shifts")) == (set(Purpose), 1, [])


def test_a_visits_clip_that_has_not_left_the_robot_never_does(embedded):
    robot = embedded.add_robot(*Purpose, a_day=9)
    for _ in range(2):
        embedded.work(robot, 1, fall_at=30)
        embedded.clock.sleep(7200)
    carried_out(embedded, erasures.request(embedded.fleet, "x", site="home", visit=hours(1, 3)))
    assert (len(clips_of(embedded, robot)), robot.outbox.backlog().items) == (1, 0)


def test_a_clip_whose_time_the_robot_does_not_know_goes_with_the_visit(home):
    (robot,) = home.robots
    min(robot.directory.path.glob("cuts/*")).write_bytes(b"torn")
    carried_out(home, erasures.request(home.fleet, "x", site="home", visit=hours(6, 7)))
    assert (len(clips_of(home, robot)), len(robot.episodes.logs())) == (2, 3)


def test_a_receipt_that_was_changed_is_refused(home):
    (robot,) = home.robots
    erasures.request(home.fleet, "x", site="home", visit=hours(1, 3))
    with home.fleet.reading() as connection:
        receipt = carry_out(robot.directory, *orders.awaited(connection, robot.name), 0.1)
    for change in {"clips": ()}, {"episodes": 9}, {"episodes": None}:
        with pytest.raises(RefusedError, match="signature"):
            home.gateway(robot).acknowledge_erasure(receipt.model_copy(update=change))


def test_the_certificate_counts_each_robots_episodes_or_says_that_it_has_no_count(home):
    (robot,) = home.robots
    visit = erasures.request(home.fleet, "x", site="home", visit=hours(1, 3))
    uncounted = ErasureReceipt(erasure=visit.id)
    assert uncounted.statement == f"{visit.id} erased {sha256(b'')}"  # as 0.1.0 signs it
    signature = sign(robot.directory.signing_key, "erasure", uncounted.statement.encode())
    home.gateway(robot).acknowledge_erasure(uncounted.model_copy(update={"signature": signature}))
    whole = carried_out(home, erasures.request(home.fleet, owner(robot)))
    for request, count, words in (visit, None, b"gave no count"), (whole, 3, b"Episodes erased: 3"):
        certificate = certificates.issue(home.fleet, request.id)
        assert certificate.robots[robot.name].episodes == count
        assert words in signed.as_html(home.fleet, certificate)


def test_a_lost_robots_days_go_and_it_still_erases_if_it_returns(home):
    (robot,) = home.robots
    send_spoken(home, robot)
    request = erasures.request(home.fleet, "x", site="home", visit=hours(1, 3))
    orders.close_as_lost(home.fleet, request.id, robot.name, "stolen")
    assert (swept(home, request).status, len(clips_of(home, robot))) == ("completed", 1)
    assert certificates.issue(home.fleet, request.id).robots[robot.name].reason == "stolen"
    carried_out(home, request)
    assert logged_hours(robot.episodes.logs()) == [0, 4]
    assert certificates.issue(home.fleet, request.id).robots[robot.name].state == "erased"


def test_a_robot_that_is_sold_before_it_answers_keeps_the_buyers_data(home):
    (robot,) = home.robots
    request = erasures.request(home.fleet, owner(robot))
    membership.move(home.fleet, robot.name, subjects=["buyer"])
    home.clock.sleep(86_400)
    with home.fleet.transaction() as ledger:
        decisions.grant(ledger, "buyer", *Purpose)
    bought = send_spoken(home, robot)
    assert carried_out(home, request).status == "completed"
    assert clips_of(home, robot, restricted=False) == {bought}


@pytest.mark.both_stores
def test_a_hold_keeps_its_time_everywhere_and_erasure_resumes_at_its_release(world):
    (robot,) = with_falls(world).robots
    fall_at(world, robot, 30)
    placed = hold(world, subject=owner(robot), within=hours(1, 3))
    world.sync()
    assert logged_hours(robot.episodes.usable_logs()) == [0, 4, 30]
    request = carried_out(world, erasures.request(world.fleet, owner(robot)))
    assert (request.status, request.robots[robot.name].state) == ("held", "held")
    assert (logged_hours(robot.episodes.logs()), robot.episodes.usable_logs()) == ([2], [])
    assert (request.stores["clips"].erased, request.stores["clips"].held) == (1, 3)
    assert request.robots[robot.name].episodes == 3
    assert certificates.issue(world.fleet, request.id).holds[0].ground == "claim 17"
    world.clock.sleep(100 * 86_400)
    assert carried_out(world, request).status == "held"
    assert all(
        inventory.read(world.fleet, *clip) for clip in clips_of(world, robot, restricted=True)
    )
    assert [len(items) for items in (clips_of(world, robot), rows(world, "health"))] == [3, 1]
    holds.release(world.fleet, placed.id, "settled")
    assert swept(world, request).status == "pending"
    assert carried_out(world, request).status == "completed"
    assert not (clips_of(world, robot) or robot.episodes.logs() or rows(world, "health"))
    assert certificates.issue(world.fleet, request.id).robots[robot.name].episodes == 4


def test_a_clip_that_arrives_under_a_hold_is_restricted(embedded):
    robot = embedded.add_robot(*Purpose)
    placed = hold(embedded, site="home")
    assert {send_spoken(embedded, robot)} == clips_of(embedded, robot, restricted=True)
    holds.release(embedded.fleet, placed.id, "settled")
    assert len(clips_of(embedded, robot, restricted=False)) == 1


def test_retention_takes_clips_then_reports_then_the_records_of_requests(home):
    request = erasures.request(home.fleet, "owner-0", kind="access", verified=False)
    filing.note(home.fleet, request.id, "refused", "no proof of identity")
    left = []
    for days in 29, 1, 60, 641:
        home.clock.sleep(days * 86_400)
        erasures.sweep(home.fleet)
        left.append([len(rows(home, table)) for table in ("clips", "health", "requests")])
    assert left == [[3, 1, 1], [0, 1, 1], [0, 0, 1], [0, 0, 0]]
    assert not [*home.fleet.store.keys("clips"), *home.fleet.vault.path.glob("notes/requests/*")]


def test_what_has_lost_its_consent_goes_in_the_sweep(home):
    (robot,) = home.robots
    spoken = send_spoken(home, robot)
    home.withdraw(robot, Purpose.TRANSCRIPTS, Purpose.MONITORING)
    erasures.run(home.fleet)
    kept = [inventory.read(home.fleet, *clip) for clip in clips_of(home, robot)]
    assert [line.source for entry in kept for line in entry.header.lines] == [
        "teleoperation",
        "marker",
    ]
    assert (len(kept), rows(home, "health")) == (4, [])
    assert not home.fleet.vault.has_key(encrypted_objects.clip_name(spoken))
    home.withdraw(robot, Purpose.CLIPS)
    erasures.run(home.fleet)
    assert home.fleet.store.keys("clips") == []


def test_the_sweep_warns_once_at_each_step_and_certifies_by_the_due_date(home):
    request = erasures.request(home.fleet, "owner-0")
    hold(home, robots=[home.add_robot().name])
    seen = []
    for days in 22, 1, 1, 5, 2, 30:
        home.clock.sleep(days * 86_400)
        erasures.sweep(home.fleet)
        seen.append((len(told(home)), len(rows(home, "certificates"))))
    assert seen == [(0, 0), (1, 0), (1, 0), (2, 1), (3, 1), (4, 1)]
    assert told(home) == ["request.due", "request.due", "request.overdue", "hold.review"]
    with pytest.raises(RefusedError, match="was due"):
        deadlines.examine(home.fleet)
    carried_out(home, request)
    assert [row.final for row in rows(home, "certificates")] == [False, True]


def test_a_sweep_that_has_stopped_is_noticed_from_outside(embedded):
    watchdog = SweepWatchdog(embedded.fleet)
    erasures.sweep(embedded.fleet)
    watchdog.check()
    assert watchdog.is_healthy and "last sweep" in deadlines.examine(embedded.fleet)
    embedded.clock.sleep(2 * 3600)
    watchdog.check()
    watchdog.check()
    assert (watchdog.is_healthy, told(embedded)) == (False, ["sweep.stopped"])
    with pytest.raises(Caution, match="No sweep has finished"):
        deadlines.examine(embedded.fleet)
    erasures.sweep(embedded.fleet)
    watchdog.check()
    assert watchdog.is_healthy


@pytest.mark.parametrize("finished", [False, True])
def test_a_restore_brings_back_no_erased_data_and_drops_no_hold(home, finished):
    first, second, path = *home.robots, home.add_robot(*Purpose), home.fleet.path
    kept = send_spoken(home, second)
    old = {file: file.read_bytes() for file in (path / "fleet.db", *path.glob("clips/*/*"))}
    hold(home, robots=[second.name])
    filing.tie(home.fleet, "driver", [second.name], hours(0, 1))
    request = erasures.request(home.fleet, owner(first))
    request = carried_out(home, request) if finished else request
    home.fleet.database.close()
    for file, data in old.items():
        file.write_bytes(data)
    home.fleet = Fleet(path, home.clock, recovering=True)
    assert any(request.id in gap for gap in recovery.recover(home.fleet))
    assert (rows(home, "health"), rows(home, "ledger_entries", subject=owner(first))) == ([], [])
    assert home.fleet.store.keys("clips") == [encrypted_objects.clip_name(kept)]
    assert (clips_of(home, second, restricted=True), len(rows(home, "shifts"))) == ({kept}, 1)
    assert (granted(home), now_of(home, request).completed) == (set(), request.completed)
    assert carried_out(home, request).status == "completed"
    home.fleet.verify_ledger()

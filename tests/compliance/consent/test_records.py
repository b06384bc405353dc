import shutil
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import select

from covey.compliance.consent import decisions, notices
from covey.compliance.consent.decisions import Terms
from covey.compliance.consent.history import ConsentRecord, History
from covey.compliance.consent.uses import Uses
from covey.compliance.requests import filing
from covey.compliance.tables import consent as tables
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Method, Purpose
from covey.core.protocol.gateway import Period
from covey.server import membership, subjects
from covey.server.backup import consent_recovery, recovery
from covey.server.fleet import Fleet
from tests.support import MORNING

CLIPS, TRAIN = Purpose.CLIPS, Purpose.TRAIN
HOUR, DAY = timedelta(hours=1), timedelta(days=1)
TODAY = MORNING.date()


def uses(world, day=TODAY):
    """Whether a clip of that day may be used, and whether it must go."""
    with world.fleet.reading() as connection:
        judged, clip = Uses(connection, world.clock.now()), ("robot-0", day, CLIPS)
        return judged.may_use(*clip), judged.must_go(*clip)


def allowed(world, subject="owner-0"):
    with world.fleet.reading() as connection:
        granted = decisions.granted_by(connection, world.clock.now(), subject)
        for purpose in Purpose:
            listed = subject in decisions.consenting(connection, world.clock.now(), purpose)
            assert listed == (purpose in granted)
    return granted


def act(world, function, *arguments):
    with world.fleet.transaction() as ledger:
        return function(ledger, *arguments)


@pytest.mark.both_stores
def test_use_needs_consent_on_the_day_and_now(world):
    robot = world.add_robot(CLIPS)
    assert (uses(world), uses(world, TODAY - DAY)) == ((True, False), (False, True))
    world.clock.sleep(86_400)
    world.withdraw(robot, CLIPS)
    assert uses(world) == (False, True)
    world.clock.sleep(2 * 86_400)
    world.grant(robot, CLIPS)
    assert [uses(world, TODAY + n * DAY)[0] for n in range(4)] == [True, True, False, True]


def test_old_data_stays_the_old_owners(embedded):
    robot = embedded.add_robot(CLIPS)
    embedded.clock.sleep(86_400)
    membership.move(embedded.fleet, robot.name, subjects=["buyer"])
    subjects.grant(embedded.fleet, "buyer", [CLIPS])
    embedded.clock.sleep(86_400)
    embedded.withdraw(robot, CLIPS)
    assert [uses(embedded, TODAY + n * DAY)[0] for n in range(3)] == [False, False, True]


def test_a_teleoperators_withdrawal_stops_the_use_of_their_days_alone(embedded):
    robot = embedded.add_robot(CLIPS)
    filing.tie(embedded.fleet, "driver", [robot.name], Period(since=MORNING, until=MORNING + HOUR))
    assert uses(embedded) == (True, False)
    subjects.withdraw(embedded.fleet, "driver", [CLIPS])
    assert (uses(embedded), uses(embedded, TODAY + DAY)) == ((False, False), (True, False))


@pytest.mark.both_stores
def test_a_restriction_forbids_use_and_keeps_data_until_each_reason_is_lifted(world):
    robot = world.add_robot(CLIPS, TRAIN)
    for reason in "hold:1", "request:2", "hold:1":
        act(world, decisions.restrict, "owner-0", reason)
    world.withdraw(robot, TRAIN)
    act(world, decisions.lift, "owner-0", "hold:1")
    assert (allowed(world), uses(world)) == (set(), (False, False))
    assert subjects.standing(world.fleet, "owner-0").restrictions == ("request:2",)
    act(world, decisions.lift, "owner-0", "request:2")
    assert (allowed(world), uses(world)) == ({CLIPS}, (True, False))


def test_consent_has_an_answer_at_any_time(embedded):
    fleet, _ = embedded.fleet, embedded.add_robot()
    act(embedded, notices.add, "v1", "We train.")
    terms = Terms(method=Method.PAPER, by="a guardian", until=MORNING + 5 * HOUR)
    subjects.grant(fleet, "owner-0", [CLIPS, TRAIN], terms)
    embedded.clock.sleep(7200)
    subjects.withdraw(fleet, "owner-0", [TRAIN])
    at = [subjects.standing(fleet, "owner-0", MORNING + n * HOUR) for n in (-1, 0, 2, 5)]
    assert [standing.purposes for standing in at] == [(), (CLIPS, TRAIN), (CLIPS,), ()]
    first = at[1].decisions[0]
    assert (first.notice, first.method, first.by) == ("v1", "paper", "a guardian")
    embedded.clock.sleep(3 * 3600)
    assert allowed(embedded) == set()
    with pytest.raises(InputError, match="is over already"):
        subjects.grant(fleet, "owner-0", [CLIPS], terms)
    with pytest.raises(InputError, match="'v2' is not one of v1"):
        subjects.grant(fleet, "owner-0", [CLIPS], Terms(notice="v2"))
    with pytest.raises(InputError, match="exists with another text"):
        act(embedded, notices.add, "v1", "We sell.")


def test_a_clock_that_was_set_back_undoes_no_withdrawal(embedded):
    robot = embedded.add_robot(CLIPS, TRAIN)
    embedded.clock.sleep(3600)
    embedded.withdraw(robot, CLIPS)
    embedded.clock.sleep(-86_400)
    embedded.withdraw(robot, TRAIN)
    assert allowed(embedded) == set()
    embedded.clock.sleep(2 * 86_400)
    assert allowed(embedded) == set()


HOURS = st.integers(0, 72).map(lambda n: MORNING + n * HOUR)


@given(st.lists(st.tuples(st.booleans(), HOURS), max_size=6), HOURS, HOURS)
def test_a_backdated_grant_changes_neither_the_past_nor_a_later_withdrawal(acts, claimed, at):
    def record(agrees, decided, entered):
        fields = {"subject": "s", "purpose": CLIPS, "act": "granted" if agrees else "withdrawn"}
        return ConsentRecord(**fields, decided=decided, entered=entered, since=entered)

    live, now = [record(agrees, time, time) for agrees, time in acts], MORNING + 5 * DAY
    before, after = History(live), History([*live, record(True, claimed, now)])
    assert after.grants_at(at) == before.grants_at(at)
    assert after.agreed_on(at.date(), CLIPS) == before.agreed_on(at.date(), CLIPS)
    overruled = any(time >= claimed for _, time in acts)
    assert bool(after.grants(now)) == (bool(before.grants(now)) if overruled else True)


def test_a_restore_keeps_what_closed_and_reports_what_opened(embedded, tmp_path):
    world, path = embedded, embedded.fleet.path
    robots = world.add_robot(CLIPS, TRAIN), world.add_robot(CLIPS), world.add_robot(CLIPS)
    act(world, decisions.restrict, "owner-2", "dispute:old")
    shutil.copy(path / "fleet.db", tmp_path / "old.db")
    world.clock.sleep(60)
    world.withdraw(robots[0], TRAIN)
    subjects.grant(world.fleet, "owner-0", [CLIPS], Terms(until=MORNING + DAY))
    world.grant(robots[0], Purpose.RECORD)
    act(world, decisions.restrict, "owner-1", "hold:new")
    act(world, decisions.lift, "owner-2", "dispute:old")
    world.fleet.database.close()
    shutil.copy(tmp_path / "old.db", path / "fleet.db")
    world.fleet = Fleet(path, world.clock, recovering=True)
    gaps = " ".join(recovery.recover(world.fleet))
    assert [allowed(world, f"owner-{n}") for n in range(3)] == [{CLIPS}, set(), set()]
    assert "owner-0's consent to record was entered after the backup" in gaps
    assert "owner-2 is restricted again for 'dispute:old'" in gaps
    world.clock.sleep(86_400)
    assert allowed(world) == set()
    world.fleet.verify_ledger()


@pytest.mark.both_stores
def test_a_crash_before_the_commit_completes_a_withdrawal_and_no_grant(world):
    world.add_robot(CLIPS)

    def crash():
        with world.fleet.transaction() as ledger:
            decisions.withdraw(ledger, "owner-0", CLIPS)
            decisions.grant(ledger, "owner-0", TRAIN)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        crash()
    assert allowed(world) == {CLIPS}
    consent_recovery.settle(world.fleet)
    assert allowed(world) == set()
    subjects.grant(world.fleet, "owner-0", [CLIPS])
    consent_recovery.settle(world.fleet)
    assert allowed(world) == {CLIPS}


CONSENTS = tables.consents
TAMPERINGS = {
    "are missing": CONSENTS.delete().filter_by(act="withdrawn"),
    "were altered": CONSENTS.update().filter_by(act="withdrawn").values(act="granted"),
    "out of order": CONSENTS.update().filter_by(number=1).values(number=99),
    "does not record it": CONSENTS.update().filter_by(number=1).values(entry=0),
    "not the text": tables.notices.update().values(text="We sell."),
}


@pytest.mark.parametrize("erased", [False, True])
@pytest.mark.parametrize("fault", TAMPERINGS)
def test_verification_finds_a_changed_table_even_after_erasure(embedded, fault, erased):
    act(embedded, notices.add, "v1", "We train.")
    embedded.withdraw(embedded.add_robot(CLIPS), CLIPS)
    with embedded.fleet.transaction() as ledger:
        if erased:
            ledger.erase("owner-0")
    embedded.fleet.verify_ledger()
    with embedded.fleet.transaction() as ledger:
        ledger.connection.execute(TAMPERINGS[fault])
    with pytest.raises(RefusedError, match=fault):
        embedded.fleet.verify_ledger()


@pytest.mark.parametrize(
    "tampering",
    [
        CONSENTS.update().filter_by(act="granted").values(subject="owner-1"),
        CONSENTS.update().filter_by(act="withdrawn", purpose=TRAIN).values(purpose="record"),
        CONSENTS.update().filter_by(act="withdrawn").values(decided=MORNING - DAY),
        CONSENTS.delete().filter_by(act="withdrawn", purpose=TRAIN),
    ],
)
def test_an_erased_subjects_records_cannot_be_changed_to_give_consent(embedded, tampering):
    embedded.withdraw(embedded.add_robot(CLIPS, TRAIN), CLIPS, TRAIN)
    with embedded.fleet.transaction() as ledger:
        ledger.erase("owner-0")
    embedded.fleet.verify_ledger()
    with embedded.fleet.transaction() as ledger:
        ledger.connection.execute(tampering)
    with pytest.raises(RefusedError, match="were altered"):
        embedded.fleet.verify_ledger()


def test_verification_finds_a_changed_date(embedded):
    embedded.add_robot(CLIPS)
    with embedded.fleet.transaction() as ledger:
        entry = ledger.connection.scalar(select(CONSENTS.c.entry))
        ledger.connection.execute(CONSENTS.update().values(since=MORNING - DAY))
    with pytest.raises(RefusedError, match=f"entry {entry} were altered"):
        embedded.fleet.verify_ledger()

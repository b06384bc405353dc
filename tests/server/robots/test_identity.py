"""One name is one subject, robot or site, however it is spelt."""

import pytest

from covey.compliance.consent import decisions
from covey.compliance.consent.decisions import Terms
from covey.compliance.requests import filing, spellings
from covey.compliance.tables.ties import ties
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.system.checkup import Caution
from covey.server import erasures, membership, overview, subjects
from covey.server.alerts import notifications
from covey.server.backup import restore
from covey.server.consent_import import import_sheet
from covey.server.rights import duplicates, profile
from covey.server.robots.selection import Selection
from covey.server.rollout import planning
from covey.server.settings.rollout import Rules, Stage
from covey.server.staging.canary_selection import CanaryCandidate, pick
from tests.server.erasures.support import carried_out, hold, hours, rows, send_spoken
from tests.support import back_up

TRAIN = [Purpose.TRAIN]


def enter_twice(world):
    """As 0.1.0 could: robot-1's owner is robot-0's, with other capitals."""
    with world.fleet.transaction() as ledger:
        ledger.connection.execute(ties.update().filter_by(name="owner-1").values(name="Owner-0"))
        decisions.grant(ledger, "Owner-0", *Purpose, terms=Terms(note="by phone"))


@pytest.fixture
def twice(embedded):
    embedded.add_robots(2)
    enter_twice(embedded)
    return embedded


def test_every_way_in_finds_the_name_that_the_fleet_has(embedded):
    fleet, robot = embedded.fleet, embedded.add_robot(*Purpose)
    membership.invite(
        fleet, "dog-2", site="HOME", hardware="toy", subjects=["OWNER\u20130", "New", "new"]
    )
    assert (
        membership.invite(
            fleet, "DOG-2", site="HOME", hardware="toy", subjects=["OWNER-0", "NEW"]
        ).robot
        == "dog-2"
    )
    invited = overview.find(fleet, "Dog-2")
    assert (invited.site, invited.subjects) == ("home", ("owner-0", "New"))
    with pytest.raises(InputError, match="robot-0 is already enrolled"):
        membership.invite(fleet, "Robot-0", subjects=["x"])
    assert membership.move(fleet, "ROBOT-0", subjects=["Owner-0"]).subjects == ("owner-0",)
    assert Purpose.TRAIN not in subjects.withdraw(fleet, "Owner-0", TRAIN).purposes
    assert subjects.grant(fleet, "OWNER-0", TRAIN).subject == "owner-0"
    filing.tie(fleet, "NEW", ["Robot-0"], hours(-2, -1))
    assert [span.robot for span in profile.of(fleet, "new").spans] == [robot.name]
    assert hold(embedded, subject="Owner-0").subject == "owner-0"
    assert erasures.request(fleet, "x", site="Home", visit=hours(-2, -1)).robots
    assert erasures.request(fleet, "Owner-0").subject == "owner-0"
    assert Selection(sites=("Home",)).includes("home", "toy")
    assert "no subject" in duplicates.examine(fleet)


def test_a_spared_site_is_spared_in_any_spelling_and_must_exist(embedded):
    robots = [CanaryCandidate(f"r{number}", "Hospital", None) for number in range(4)]
    assert pick(Rules(spared_sites=("hospital",)), Stage.CANARY, robots, 4, "lot") == []
    embedded.add_robot(site="Hospital")
    with embedded.fleet.reading() as connection:
        planning._check_listed_sites(connection, Rules(spared_sites=("hospital",)))
        for rules in Rules(spared_sites=("hospitl",)), Rules(canary={"sites": ["hospitl"]}):
            with pytest.raises(InputError, match="'hospitl', where no robot works"):
                planning._check_listed_sites(connection, rules)


def test_duplicates_are_reported_and_nothing_passes_over_one_quietly(twice, tmp_path):
    fleet = twice.fleet
    with pytest.raises(Caution, match=r"\['Owner-0', 'owner-0'\].*covey subject merge"):
        duplicates.examine(fleet)
    erasures.run(fleet)
    erasures.run(fleet)
    with fleet.reading() as connection:
        (told,) = (
            alert for alert in notifications.listed(connection) if alert.kind.startswith("names.")
        )
    assert "wner" not in told.text
    (sheet := tmp_path / "sheet.csv").write_text("subject,train\nowner-0,no\n")
    for act in (
        lambda: erasures.request(fleet, "owner-0"),
        lambda: hold(twice, subject="owner-0"),
        lambda: import_sheet(fleet, sheet),
        lambda: subjects.withdraw(fleet, "owner-0", TRAIN),
        lambda: subjects.grant(fleet, "OWNER-0", TRAIN),
    ):
        with pytest.raises(InputError, match="'Owner-0'"):
            act()
    agree = [
        Purpose.TRAIN in subjects.standing(fleet, name).purposes for name in ("owner-0", "Owner-0")
    ]
    assert agree == [False, True]


def test_people_who_were_told_apart_are_erased_apart(twice):
    duplicates.separate(twice.fleet, "Owner-0")
    assert carried_out(twice, erasures.request(twice.fleet, "owner-0")).status == "completed"
    assert set(subjects.standing(twice.fleet, "Owner-0").purposes) == set(Purpose)


def test_a_merge_makes_one_history_in_which_the_latest_decision_counts(twice):
    fleet = twice.fleet
    twice.clock.sleep(60)
    with fleet.transaction() as ledger:
        decisions.withdraw(ledger, "Owner-0", Purpose.TRAIN)
    with pytest.raises(InputError, match="not two spellings"):
        duplicates.merge(fleet, "owner-1", "owner-0")
    duplicates.merge(fleet, "Owner-0", "owner-0")
    standing = subjects.standing(fleet, "Owner-0")
    assert (standing.subject, set(Purpose) - set(standing.purposes)) == ("owner-0", {Purpose.TRAIN})
    assert "by phone" in {decision.note for decision in standing.history}
    assert overview.find(fleet, "robot-1").subjects == ("owner-0",)
    assert "no subject" in duplicates.examine(fleet)
    fleet.verify_ledger()


def test_a_restore_says_that_it_lost_a_merge(twice, tmp_path):
    back_up(twice.fleet, file := tmp_path / "backup")
    duplicates.merge(twice.fleet, "Owner-0", "owner-0")
    gaps = restore(file, tmp_path / "unused", twice.fleet.vault.mirror, clock=twice.clock).gaps
    assert any(gap.startswith("names: subjects were merged") for gap in gaps)


def test_an_erasure_that_was_under_way_waits_and_then_takes_both_spellings(embedded):
    world, fleet = embedded, embedded.fleet
    for robot in world.add_robots(2):
        send_spoken(world, robot)
    request = erasures.request(fleet, "owner-0")
    enter_twice(world)
    assert "other spellings" in carried_out(world, request).obstacles[0]
    duplicates.merge(fleet, "owner-0", "Owner-0")
    assert carried_out(world, request).status == "completed"
    assert rows(world, "clips") == rows(world, "consent_remarks") == []
    assert not {row.subject for row in rows(world, "ledger_entries")} & {"owner-0", "Owner-0"}
    assert subjects.standing(fleet, "owner-0").purposes == ()
    with fleet.reading() as connection:
        assert spellings.alike(connection, "OWNER-0") == ["Owner-0"]
    fleet.verify_ledger()

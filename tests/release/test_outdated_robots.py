"""What the server does for a robot that speaks protocol 1. test_live.py runs a real one."""

from pathlib import Path

import pytest

from covey.client import door, withdrawal
from covey.core.protocol.consent import FIRST_PURPOSES, Purpose
from covey.core.protocol.gateway import CheckIn
from covey.server import doctor, forecast, overview, runs, subjects
from covey.server.alerts import notifications
from covey.server.robots import versions
from covey.server.service import scheduler
from covey.server.storage.tables.robots import robots as robots_table
from covey.server.training.run_file import RunFile
from tests.release.robot_reads import robot_reads
from tests.support import covey, owner

OLD = CheckIn(ready=True, protocol=1)
RUN = RunFile.model_validate({"episodes": 4, "privacy": {"epsilon": 8, "mode": "local"}})


def eligible(world, run):
    with world.fleet.reading() as connection:
        return [robot.name for robot in runs.eligible(connection, world.clock.now(), run)]


@pytest.mark.both_stores
def test_it_is_left_out_of_a_run_until_it_is_upgraded(world):
    old, new, unseen = world.add_robots(3)
    world.gateway(old).check_in(OLD)
    with world.fleet.transaction() as ledger:
        never_seen = robots_table.update().filter_by(name=unseen.name).values(protocol=None)
        ledger.connection.execute(never_seen)
    assert forecast.forecast(world.fleet, RUN).left_out == {versions.LEFT_OUT: 1}
    run = forecast.start(world.fleet, RUN)
    with world.fleet.transaction() as ledger:
        runs.update(ledger.connection, run.id, state=runs.RunState.RUNNING)

    assert eligible(world, run) == [new.name, unseen.name]
    assert not world.gateway(old).check_in(OLD).train
    assert overview.find(world.fleet, old.name).state == "online"

    assert old.door.check_in(world.gateway(old), CheckIn(ready=True)).train
    assert eligible(world, run) == [old.name, new.name, unseen.name]
    assert overview.find(world.fleet, old.name).outdated is None


def test_its_orders_name_no_purpose_that_it_does_not_know(embedded):
    [robot] = embedded.add_robots(1)
    embedded.withdraw(robot, Purpose.STATISTICS)
    embedded.clock.sleep(60)
    embedded.grant(robot, Purpose.STATISTICS)
    orders = embedded.gateway(robot).check_in(OLD)
    assert orders.consent == FIRST_PURPOSES and b"statistics" not in orders.to_json()
    orders = embedded.gateway(robot).check_in(CheckIn())
    assert Purpose.STATISTICS in orders.consent
    assert "statistics" in {gap.purpose for gap in orders.gaps}


def test_its_downloads_have_no_field_or_value_that_it_does_not_know():
    """It would refuse the whole release. New facts belong in the dossier, or in the ONNX graph."""
    known = Path(__file__).with_name("robot_reads.txt").read_text().splitlines()
    assert sorted(robot_reads()) == known


@pytest.mark.parametrize(
    ("withdrawn", "left"),
    [(FIRST_PURPOSES, set()), ({Purpose.TRAIN}, set(Purpose) - {Purpose.TRAIN})],
)
def test_withdrawing_all_that_the_first_release_knows_ends_statistics(embedded, withdrawn, left):
    [robot] = embedded.add_robots(1)
    withdrawal.withdraw(robot.directory, embedded.clock, withdrawn)
    assert robot.directory.state.consent == left
    embedded.sync()  # these orders were written before the server heard of it
    assert robot.directory.state.consent == left
    assert set(subjects.standing(embedded.fleet, owner(robot)).purposes) == left
    embedded.fleet.verify_ledger()


def test_the_protocol_number_needs_no_consent_and_is_logged(embedded):
    robot = embedded.add_robot()
    assert overview.find(embedded.fleet, robot.name).protocol == 2
    check_ins = [entry for entry in door.sent(robot.directory.path) if entry["kind"] == "CheckIn"]
    assert check_ins[-1]["content"]["protocol"] == 2


def test_the_operator_is_told_why_and_what_to_do(embedded):
    fleet, robots = embedded.fleet, embedded.add_robots(3)
    assert versions.alert_if_outdated in scheduler.ALL
    versions.alert_if_outdated(fleet)
    for robot in robots[:2]:
        embedded.gateway(robot).check_in(OLD)
        versions.alert_if_outdated(fleet)
    with fleet.reading() as connection:
        [alert] = notifications.listed(connection)
    assert alert.kind == "robots.outdated" and versions.ADVICE in alert.text
    assert "robot-0" not in alert.text

    [finding] = [finding for finding in doctor.examine(fleet.path) if finding.name == "robots"]
    assert finding.verdict == "warning" and finding.detail.startswith("2 robots are outdated")

    lines = covey("fleet", "list", "--fleet", fleet.path).stdout.splitlines()
    assert ["outdated" in line for line in lines[1:4]] == [True, True, False]
    assert lines[-1] == versions.ADVICE

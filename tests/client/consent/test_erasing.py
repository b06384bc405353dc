"""Visits and holds, where the robot has daily packages and bags."""

import os
from datetime import timedelta

import pytest

from covey.client.consent import erasing
from covey.client.directory import RobotDirectory
from covey.client.logs.inbox import Inbox
from covey.client.settings import Logs, RobotSettings
from covey.client.storage import erased_counts, restrictions, retention
from covey.core.protocol.gateway import (
    ErasureOrder,
    ErasureReceipt,
    Orders,
    Period,
    RestrictedPeriod,
)
from covey.server import erasures
from tests.client.logs.test_ingest import configured, ingest, record
from tests.server.erasures.support import carried_out, clips_of, hours
from tests.support import MORNING, over_the_wire


@pytest.fixture
def directory(tmp_path):
    """A package and an unread bag for 7 January, and the same for the 8th.

    A bag that cannot be read may be from any time, whenever its file was written.
    """
    settings = RobotSettings(name="robot", hardware="toy", logs=Logs(watch="bags"))
    (tmp_path / "bags").mkdir()
    for day in MORNING, MORNING + timedelta(days=1):
        (tmp_path / "days" / str(day.date())).mkdir(parents=True)
        (bag := tmp_path / "bags" / f"{day.date()}.mcap").write_bytes(b"junk")
        os.utime(bag, (day.timestamp() + 8 * 3600,) * 2)
    return RobotDirectory.create(tmp_path, settings)


def left(directory):
    return sorted(folder.name[8:] for folder in directory.path.glob("[bd]a*s/*"))


def test_a_visit_takes_the_package_and_the_bags_that_it_may_lie_in(directory):
    receipt = erasing.carry_out(
        directory, ErasureOrder(id="a", periods=(), visits=[hours(1, 2)]), 1
    )
    assert (left(directory), receipt.held) == (["08"], False)


@pytest.mark.parametrize("hold", [False, True])
def test_only_a_hold_stops_an_erasure_and_the_receipt_says_so(directory, hold):
    restrictions.keep(directory, (RestrictedPeriod(period=hours(1, 2), hold=hold),), 1)
    receipt = erasing.carry_out(directory, ErasureOrder(id="a", periods=[Period()]), 1)
    assert (left(directory), receipt.held) == (["07", "07.mcap", "08.mcap"] * hold, hold)


def test_a_copy_that_a_power_cut_left_is_erased(directory):
    (torn := directory.path / ".partial-sent").write_text("a line")
    erasing.erase(directory, Period(), "a")
    assert not torn.exists()


def test_what_is_restricted_is_neither_ingested_nor_expired(directory):
    restrictions.keep(directory, (RestrictedPeriod(period=hours(7, 9)),), 1)
    assert [package.name for package in retention.usable(directory)] == ["2030-01-08"]
    for days in 2, 100:
        Inbox(directory).take(now := MORNING + timedelta(days=days))
    retention.expire(directory, now.date(), 30)
    assert left(directory) == ["07", "07.mcap", "08.mcap"]


@pytest.mark.parametrize(("seconds", "clips", "episodes"), [((21, 23), 0, 2), ((30, 31), 1, 2)])
def test_a_visit_is_matched_to_what_was_cut_from_a_package(embedded, seconds, clips, episodes):
    record(robot := configured(embedded), fall_s=20)
    assert (len(ingest(embedded, robot)), len(robot.episodes.logs())) == (1, 3)
    visit = hours(*(second / 3600 for second in seconds))
    carried_out(embedded, erasures.request(embedded.fleet, "x", site="home", visit=visit))
    assert (len(clips_of(embedded, robot)), len(robot.episodes.logs())) == (clips, episodes)
    assert retention.days(robot.directory) == []


def cut_off(*paths):
    paths[0].unlink()
    raise KeyboardInterrupt


def test_the_count_of_episodes_outlasts_a_power_cut_and_a_lost_answer(embedded, monkeypatch):
    [robot] = embedded.add_robots(1)
    embedded.work(robot, 3)
    order = ErasureOrder(id="a", periods=[Period()])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("covey.client.storage.episodes.remove", cut_off)
        erasing.carry_out(robot.directory, order, 1)
    names = [log.id for log in robot.episodes.logs()]
    assert len(names) == 2
    assert [erasing.carry_out(robot.directory, order, 1).episodes for _ in range(2)] == [3, 3]
    assert names[0] not in (robot.directory.path / erased_counts.FILE).read_text()
    assert erasing.carry_out(robot.directory, order.model_copy(update={"id": "b"}), 1).episodes == 0


def test_a_damaged_count_stops_no_erasure(embedded):
    [robot] = embedded.add_robots(1)
    embedded.work(robot, 2)
    (robot.directory.path / erased_counts.FILE).write_text("{")
    receipt = erasing.carry_out(robot.directory, ErasureOrder(id="a", periods=[Period()]), 1)
    assert (receipt.episodes, robot.episodes.logs()) == (2, [])


def test_visits_holds_and_named_clips_cross_the_wire():
    order = ErasureOrder(id="a", periods=[Period()], visits=[hours(1, 2)], clips=["0" * 64])
    held = RestrictedPeriod(period=Period(), hold=True), RestrictedPeriod(period=hours(1, 2))
    orders = Orders(time=MORNING, check_in_s=1, hardware="toy", erasures=[order], restraints=held)
    receipt = ErasureReceipt(erasure="a", clips=order.clips, held=True, episodes=0, signature=b"x")
    for value in orders, receipt:
        assert over_the_wire(value) == value

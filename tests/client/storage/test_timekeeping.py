"""A clock that jumps deletes nothing, and time that really passes offline does."""

import os
import time
from datetime import timedelta

import pytest

from covey.client.directory import RobotDirectory
from covey.client.settings import RobotSettings
from covey.client.storage import timekeeping
from covey.client.storage.timekeeping import Timekeeper, counted_time
from covey.core.protocol.gateway import ErasureOrder
from covey.lab import in_process
from tests.client.logs.test_ingest import configured, ingest, record
from tests.server.erasures.support import hours
from tests.support import MORNING

DAY, YEAR = timedelta(days=1), timedelta(days=365)


@pytest.fixture
def directory(tmp_path):
    made = RobotDirectory.create(tmp_path, RobotSettings(name="robot", hardware="toy"))
    timekeeping.compare(made, MORNING, MORNING)
    return made


@pytest.mark.parametrize("jump", [timedelta(hours=1), 2 * DAY, YEAR, 50 * YEAR])
def test_a_jump_while_it_runs_does_not_count_even_after_a_restart(directory, jump, caplog):
    keeper = Timekeeper(directory)
    keeper.tick(MORNING, uptime_s=0)
    keeper.tick(MORNING + jump, uptime_s=0)
    assert "the clock went from 2030-01-07 08:00" in caplog.text
    Timekeeper(directory).tick(MORNING + jump + DAY, uptime_s=0)
    timekeeping.compare(directory, MORNING + jump + DAY, MORNING + DAY)
    assert counted_time(directory, MORNING + jump + DAY) == MORNING + DAY


def test_a_long_pause_counts_once_the_server_agrees(directory):
    later = MORNING + YEAR
    assert counted_time(directory, later) == MORNING
    Timekeeper(directory).tick(later, uptime_s=0)
    timekeeping.compare(directory, later, later)
    assert counted_time(directory, later) == later


def test_months_offline_count_with_nights_and_weekends_off(directory):
    for day in range(0, 120, 3):
        Timekeeper(directory).tick(now := MORNING + day * DAY, uptime_s=0)
    assert counted_time(directory, now) == now


def test_after_a_jump_old_and_new_logs_each_get_their_thirty_days(directory):
    keeper = Timekeeper(directory)
    for day, counted in (0, MORNING), (29, MORNING + 29 * DAY), (31, MORNING + YEAR + 31 * DAY):
        keeper.tick(now := MORNING + YEAR + day * DAY, uptime_s=day * 86_400)
        assert counted_time(directory, now) == counted


def test_a_clock_that_is_set_back_or_a_damaged_record_deletes_nothing(directory):
    Timekeeper(directory).tick(MORNING - YEAR, uptime_s=0)
    assert counted_time(directory, MORNING - YEAR) == MORNING - YEAR
    (directory.path / timekeeping.FILE).write_text("{")
    assert counted_time(directory, MORNING + YEAR).year == 1970


def test_no_kind_of_log_expires_by_a_jump(embedded, monkeypatch):
    record(robot := configured(embedded, logs={"watch": "bags"}))
    (bag := robot.directory.path / "bags" / "bad.mcap").parent.mkdir()
    bag.write_bytes(b"junk")
    ingest(embedded, robot)
    for log in robot.episodes.logs():
        os.utime(log.path, (MORNING.timestamp(),) * 2)
    monkeypatch.setattr(time, "time", lambda: embedded.clock.now().timestamp())

    def kept_after(seconds):
        embedded.clock.sleep(seconds)
        robot.episodes.expire(30)
        in_process.process_logs(robot)
        return [len([*robot.directory.path.glob(f"{name}/*")]) for name in ("logs", "days", "bags")]

    assert kept_after(YEAR.total_seconds()) == [3, 1, 1]
    embedded.sync()  # which confirms the time
    assert kept_after(0) == [0, 0, 0]


def test_a_visit_is_also_erased_where_a_wrong_clock_put_it():
    order = ErasureOrder(id="a", periods=(), visits=[hours(-3, -2)])

    def reaches(period, ahead):
        visits = timekeeping.as_logged(order, MORNING + ahead, MORNING).visits
        return any(map(period.overlaps, visits))

    slow = timedelta(hours=-5)
    assert [reaches(hours(-7.5, -7.4), ahead) for ahead in (slow, timedelta())] == [True, False]
    assert reaches(hours(9000, 9001), timedelta())

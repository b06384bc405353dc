"""Visits and holds, where the robot has daily packages and bags."""

import os
from datetime import timedelta

import pytest

from covey.client import erasing, restraints, retention
from covey.client.directory import RobotDirectory
from covey.client.inbox import Inbox
from covey.client.settings import Logs, Settings
from covey.core.gateway import ErasureOrder, Period, Restraint
from tests.server.erasure_support import hours
from tests.support import MORNING


@pytest.fixture
def directory(tmp_path):
    """A package and an unread bag for 7 January, and the same for the 8th."""
    settings = Settings(name="robot", hardware="toy", logs=Logs(watch="bags"))
    (tmp_path / "bags").mkdir()
    for day in MORNING, MORNING + timedelta(days=1):
        (tmp_path / "days" / str(day.date())).mkdir(parents=True)
        (bag := tmp_path / "bags" / f"{day.date()}.mcap").write_bytes(b"junk")
        os.utime(bag, (day.timestamp() + 8 * 3600,) * 2)
    return RobotDirectory.create(tmp_path, settings)


def left(directory):
    return sorted(each.name[8:] for each in directory.path.glob("[bd]a*s/*"))


def test_a_visit_takes_the_package_and_the_bags_that_it_may_lie_in(directory):
    receipt = erasing.carry_out(
        directory, ErasureOrder(id="a", periods=(), visits=[hours(1, 2)]), 1
    )
    assert (left(directory), receipt.held) == (["08", "08.mcap"], False)


@pytest.mark.parametrize("hold", [False, True])
def test_only_a_hold_stops_an_erasure_and_the_receipt_says_so(directory, hold):
    restraints.keep(directory, (Restraint(period=hours(1, 2), hold=hold),), 1)
    receipt = erasing.carry_out(directory, ErasureOrder(id="a", periods=[Period()]), 1)
    assert (left(directory), receipt.held) == (["07", "07.mcap"] * hold, hold)


def test_what_is_restricted_is_neither_digested_nor_expired(directory):
    restraints.keep(directory, (Restraint(period=hours(7, 9)),), 1)
    assert [each.name for each in retention.usable(directory)] == ["2030-01-08"]
    for days in 2, 100:
        Inbox(directory).take(now := MORNING + timedelta(days=days))
    retention.expire(directory, now.date(), 30)
    assert left(directory) == ["07", "07.mcap"]

from datetime import date

import pytest

from covey.client.directory import RobotDirectory
from covey.client.settings import RobotSettings
from covey.client.storage import retention
from covey.core.errors import InputError
from covey.core.protocol.gateway import Period


@pytest.fixture
def directory(tmp_path):
    made = RobotDirectory.create(tmp_path / "robot", RobotSettings(name="robot", hardware="toy"))
    for name in "2030-01-05", "2030-01-06", "2030-01-07", "2030-13-45", "mine":
        (made.path / "days" / name / "video").mkdir(parents=True)
        (made.path / "days" / name / "video" / "camera_0.mp4").touch()
    return made


def left(directory):
    names = {day.name for day in (directory.path / "days").iterdir()}
    assert names - {day.name for day in retention.days(directory)} == {"2030-13-45", "mine"}
    return [int(day.name[-2:]) for day in retention.days(directory)]


def test_today_counts_among_the_days_kept(directory):
    assert retention.expire(directory, date(2030, 1, 7), 3) == []
    assert [day.name for day in retention.expire(directory, date(2030, 1, 7), 2)] == ["2030-01-05"]
    assert left(directory) == [6, 7]
    with pytest.raises(InputError, match="1 or more"):
        retention.expire(directory, date(2030, 1, 7), 0)


@pytest.mark.parametrize(
    ("period", "kept"),
    [
        ({}, []),
        ({"since": "2030-01-06T23:59:59Z"}, [5]),
        ({"until": "2030-01-06T00:00:00Z"}, [7]),
        ({"since": "2030-01-07T01:00:00+02:00", "until": "2030-01-07T01:30:00+02:00"}, [5, 7]),
        ({"since": "2030-01-08T00:00:00Z"}, [5, 6, 7]),
    ],
)
def test_erasure_takes_every_day_that_the_period_touches(directory, period, kept):
    retention.erase(directory, Period(**period))
    assert left(directory) == kept


def test_an_erasure_that_was_cut_off_is_completed(directory):
    (directory.path / "days/2030-01-05").rename(directory.path / "days/.erasing-1")
    retention.expire(directory, date(2030, 1, 7), 30)
    assert left(directory) == [6, 7]


def test_a_day_that_was_moved_to_another_disk_is_erased_there(directory, tmp_path):
    (day := directory.path / "days/2030-01-05").rename(moved := tmp_path / "disk")
    day.symlink_to(moved)
    retention.erase(directory, Period())
    assert left(directory) == [] and not moved.exists()

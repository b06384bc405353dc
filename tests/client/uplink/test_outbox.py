import time

import pytest

from covey.client.settings import Sending
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import ClipChunk
from covey.core.values import sha256
from covey.lab import in_process, recording
from covey.server.clips import data_engine
from tests.support import MORNING, episode, fall_clip, sent, whole_chunk

SIZE = len(fall_clip())


@pytest.fixture(autouse=True)
def utc(monkeypatch):
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()


def kinds(robot):
    others = [entry for entry in sent(robot) if entry["kind"] != "Incident"]
    return [entry["content"].get("kind", "health") for entry in others]


def flush(world, robot, unmetered=True):
    in_process.process_logs(robot)
    robot.flush(world.gateway(robot), lambda: unmetered)


def test_a_fall_goes_at_once_and_the_rest_waits_for_night_and_wifi(world):
    robot = world.add_robot(*Purpose, night="22:00-06:00")
    world.work(robot, takeover=[5])
    world.clock.sleep(86_400)
    world.work(robot, fall_at=30)
    flush(world, robot, unmetered=False)
    assert kinds(robot) == ["fall"]
    flush(world, robot)
    world.clock.sleep(15 * 3600)
    flush(world, robot, unmetered=False)
    assert kinds(robot) == ["fall"]
    flush(world, robot)
    assert sorted(kinds(robot)) == ["fall", "health", "intervention"]


@pytest.mark.parametrize(
    ("window", "hours"),
    [("22:00-02:00", [0, 1, 22, 23]), ("1:00 - 3:00", [1, 2]), ("00:00-24:00", list(range(24)))],
)
def test_the_night_window(window, hours):
    assert [
        at for at in range(24) if Sending(night=window).is_night(MORNING.replace(hour=at))
    ] == hours


def test_the_daily_cap_and_the_rate_hold_and_a_clip_goes_on_the_next_day(world):
    cap = 2.5 * SIZE
    robot = world.add_robot(Purpose.RECORD, Purpose.CLIPS, a_day=4, daily_mb=cap / 1e6, rate_kb_s=1)
    world.work(robot, fall_at=30)
    gateway, received = world.gateway(robot), []
    upload = gateway.upload_clip
    gateway.upload_clip = lambda chunk: received.append(len(chunk.data)) or upload(chunk)
    for _ in range(2):
        in_process.sync(robot, gateway)
    assert 0.85 * cap < sum(received) <= cap
    assert (world.clock.now() - MORNING).total_seconds() >= sum(received) / 1000
    assert len(data_engine.usable_clips(world.fleet)) == 2
    world.clock.sleep(86_400)
    in_process.sync(robot, gateway)
    sizes = [entry["bytes"] for entry in sent(robot)]
    assert (len(data_engine.usable_clips(world.fleet)), len(sizes), sum(received)) == (
        4,
        4,
        sum(sizes),
    )


def test_over_the_quota_the_oldest_routine_items_go_first(world):
    robot = world.add_robot(Purpose.RECORD, Purpose.CLIPS, quota_mb=3.5 * SIZE / 1e6)
    for happening in {"fall_at": 30}, *[{"takeover": [5]}] * 4:
        world.work(robot, 1, **happening)
        world.clock.sleep(86_400)
    in_process.process_logs(robot)
    world.sync()
    assert [clip.day.day for clip in data_engine.usable_clips(world.fleet)] == [7, 10, 11]


def test_a_withdrawal_empties_the_outbox_of_that_purpose(world):
    robot = world.add_robot(*Purpose, night="22:00-06:00")
    world.work(robot, takeover=[5])
    world.next_day()
    world.withdraw(robot, Purpose.CLIPS)
    world.sync()
    assert [item.suffix for item in robot.directory.outbox.iterdir()] == [".health"]


def test_an_item_stays_until_the_server_has_stored_it(world, monkeypatch):
    world.work(robot := world.add_robot(*Purpose), fall_at=30)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(world.fleet.store, "put", lambda *_: (_ for _ in ()).throw(OSError("full")))
        world.sync()
    assert (robot.outbox.backlog().items, data_engine.usable_clips(world.fleet)) == (1, [])
    world.sync()
    assert (robot.outbox.backlog().items, len(data_engine.usable_clips(world.fleet))) == (0, 1)


def test_a_log_from_a_wrong_clock_or_a_damaged_item_holds_up_nothing(world):
    robot = world.add_robot(Purpose.RECORD, Purpose.CLIPS, a_day=9)
    recording.record(robot.directory, [episode(0, fall_at=30)], 10, MORNING.replace(year=2099))
    world.work(robot, 2, fall_at=30)
    sorted(robot.directory.outbox.iterdir())[1].write_bytes(b"rot")
    world.sync()
    assert (robot.outbox.backlog().items, len(data_engine.usable_clips(world.fleet))) == (0, 1)


def test_the_server_starts_again_on_a_wrong_hash_and_keeps_few_unfinished_clips(world):
    gateway, clip = world.gateway(robot := world.add_robot(*Purpose)), fall_clip()
    assert gateway.upload_clip(ClipChunk(sha256=sha256(clip), size=SIZE, data=clip[::-1])).held == 0
    with pytest.raises(InputError, match="not a Covey clip"):
        gateway.upload_clip(whole_chunk(b"junk"))
    for number in range(9):
        assert (
            gateway.upload_clip(ClipChunk(sha256=f"{number:064x}", size=9, data=b"abc")).held == 3
        )
    assert len(list((world.fleet.path / "uploads" / robot.name).iterdir())) == 4

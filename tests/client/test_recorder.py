import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from itertools import count

import numpy as np
import psutil
import pytest

from covey.client.directory import RobotDirectory
from covey.client.recorder import Recorder
from covey.client.settings import RobotSettings
from covey.client.storage import retention
from covey.core.errors import InputError
from covey.core.package.finishing import finish
from covey.core.package.reader import Package, is_package
from covey.core.package.records import Command, Marker
from covey.core.package.rings import Ring
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Period
from covey.core.signals import read
from covey.core.system import locks

MIDNIGHT = 1_893_974_400.0  # as 2030-01-07 begins
NOON = MIDNIGHT + 43_200
GREY = np.full((48, 64, 3), 90, np.uint8)

LOOP = f"""
import itertools, sys, time
import numpy as np
from covey.client.recorder import Recorder
recorder, start = Recorder(sys.argv[1]), float(sys.argv[2])
print(recorder._process.pid, flush=True)
for tick in itertools.count():
    recorder.log(now := start + tick / 1000, tick=tick)
    if tick % 33 == 0:
        recorder.picture(0, np.full({GREY.shape}, tick % 256, np.uint8), time_s=now)
        print(tick, flush=True)
    time.sleep(0.001)
"""


def robot(path, *consent):
    made = RobotDirectory.create(path, RobotSettings(name="robot", hardware="toy"))
    made.update_state(consent=consent)
    return made


@pytest.fixture
def directory(tmp_path):
    return robot(tmp_path, Purpose.RECORD)


def until(happened, meanwhile=lambda: None):
    for _ in range(6000):
        if happened():
            return
        meanwhile()
        time.sleep(0.01)
    pytest.fail("it never happened")


def logged(directory, channel="tick"):
    packages = [Package(day) for day in retention.days(directory) if is_package(day)]
    held = [read(package, channel) for package in packages if channel in package.channels]
    return [value for signal in held for value in signal.values[:, 0].tolist()]


def test_all_that_a_control_loop_gives_comes_back(directory):
    looking_down = [[0, -1, 0, 0.3], [-1, 0, 0, 0], [0, 0, -1, 0.1], [0, 0, 0, 1]]
    depth = np.full((480, 640), 0.5, np.float32)
    depth[:, 320:] = np.nan
    with Recorder(str(directory.path)) as recorder:
        recorder.begin_episode("a" * 64, time_s=NOON)
        seen = np.ones((1, 3))
        assert recorder.step(seen, [1, 2], time_s=NOON, upright=1) == [1, 2]
        seen *= 2
        assert recorder.step(seen, [1, 2], [3, 4], time_s=NOON + 1) == [3, 4]
        for camera in range(4):
            recorder.picture(camera, (GREY + 20 * camera)[:, ::-1], time_s=NOON)
        recorder.sound((8000 * np.sin(np.arange(8000))).astype(np.int16), 8000, time_s=NOON)
        recorder.points([[1, 2, 3]], time_s=NOON)
        recorder.depth(
            depth, [[320, 0, 320], [0, 240, 240], [0, 0, 1]], looking_down, time_s=NOON + 1
        )
        recorder.command("teleoperation", "left", [0.1], time_s=NOON)
        recorder.note("wet floor", time_s=NOON + 1)
        recorder.end_episode(np.False_, time_s=NOON + 2)
    assert not recorder.is_recording and recorder.dropped == {}
    package = Package(directory.path / "days" / "2030-01-07")
    assert not package.is_open
    assert {name: read(package, name).values.tolist() for name in package.channels} == {
        "observation": [[1, 1, 1], [2, 2, 2]],
        "proposed": [[1, 2], [1, 2]],
        "action": [[1, 2], [3, 4]],
        "operator": [[0], [1]],
        "upright": [[1]],
    }
    greys = [next(package.pictures(camera)).pixels.mean() for camera in package.cameras]
    assert greys == pytest.approx([90, 110, 130, 150], abs=3)
    assert package.sound(NOON, NOON + 1).std() == pytest.approx(8000 / 2**15.5, rel=0.1)
    given, ground = package.clouds()
    assert given.points.tolist() == [[1, 2, 3]]
    assert len(ground.points) == 80 * 120
    assert ground.points.min(0) == pytest.approx([-0.2, 0, -0.4], abs=0.01)
    assert ground.points.max(0) == pytest.approx([0.8, 0.5, -0.4], abs=0.01)
    assert package.commands() == [Command(NOON, "teleoperation", "left", (0.1,))]
    assert package.markers() == [
        Marker(NOON, "episode_start", policy_sha256="a" * 64),
        Marker(NOON + 1, "note", "wet floor"),
        Marker(NOON + 2, "episode_end", succeeded=False),
    ]


def test_nothing_is_written_without_consent(tmp_path, capfd):
    directory = robot(tmp_path, Purpose.TRAIN)
    with Recorder(tmp_path) as recorder:
        recorder.log(tick=0)
        recorder.picture(0, GREY)
        assert retention.days(directory) == []
        directory.update_state(consent={Purpose.RECORD})
        until(lambda: recorder.is_recording)
        recorder.log(tick=1)
        until(lambda: logged(directory))
        directory.update_state(consent=())
        recorder.log(tick=2)  # before the writer can have noticed
        until(lambda: not recorder.is_recording)
        directory.update_state(consent={Purpose.RECORD})
        until(lambda: recorder.is_recording)
        recorder.log(tick=3)
        until(lambda: len(logged(directory)) > 1)
        (tmp_path / "state.json").write_text("{")
        recorder.log(tick=4)
    assert logged(directory) == [1, 3]
    assert "consent cannot be read" in capfd.readouterr().err
    assert Package(retention.days(directory)[0]).cameras == ()


def test_erased_data_never_comes_back(directory):
    ticks = count()

    def tick():
        recorder.log(NOON + (at := next(ticks)), tick=at)

    def remove_by_hand():
        shutil.rmtree(retention.days(directory)[0])

    with Recorder(directory.path) as recorder:
        for erase in lambda: retention.erase(directory, Period()), remove_by_hand:
            until(lambda: logged(directory), tick)
            tick()  # still in the lane when the day goes
            erase()
            erased = next(ticks)
            until(lambda: logged(directory), tick)
            assert min(logged(directory)) > erased
    assert min(logged(directory)) > erased


def test_midnight_begins_the_next_package_and_a_restart_adds_to_it(directory):
    with Recorder(directory.path) as recorder:
        recorder.begin_episode("b" * 64, time_s=MIDNIGHT - 3)
        for tick in -2, -1, 0, 1:
            recorder.log(MIDNIGHT + tick, tick=tick)
        recorder.end_episode(True, time_s=MIDNIGHT + 1.5)
        yesterday, times = directory.path / "days" / "2030-01-06", count(MIDNIGHT + 1, 1e-4)
        until(  # it is finished while today goes on
            lambda: is_package(yesterday) and (yesterday / "telemetry/tick.parquet").exists(),
            lambda: recorder.log(next(times), other=0),
        )
    with Recorder(directory.path) as recorder:
        for tick in 1, 3, 2, 3:
            recorder.log(MIDNIGHT + tick, tick=tick)
    before, after = map(Package, retention.days(directory))
    assert (before.path.name, after.path.name) == ("2030-01-06", "2030-01-07")
    assert not before.is_open and not after.is_open
    assert read(before, "tick").values.ravel().tolist() == [-2, -1]
    assert read(after, "tick").values.ravel().tolist() == [0, 1, 2, 3]
    assert before.markers()[-1] == Marker(MIDNIGHT, "episode_end")
    assert after.markers() == [
        Marker(MIDNIGHT, "episode_start", policy_sha256="b" * 64),
        Marker(MIDNIGHT + 1.5, "episode_end", succeeded=True),
        Marker(MIDNIGHT + 3, "dropped", "telemetry 2"),
    ]


def test_a_full_disk_and_a_stalled_writer_drop_and_count(directory):
    ticks, unlimited = count(), resource.getrlimit(resource.RLIMIT_FSIZE)

    def tick():
        recorder.log(NOON + (at := next(ticks)), tick=at)

    with Recorder(directory.path) as recorder:
        until(lambda: logged(directory), tick)
        resource.prlimit(recorder._process.pid, resource.RLIMIT_FSIZE, (1, unlimited[1]))
        until(lambda: recorder.dropped, tick)
        resource.prlimit(recorder._process.pid, resource.RLIMIT_FSIZE, unlimited)
        full = next(ticks)
        until(lambda: max(logged(directory)) > full, tick)
        os.kill(recorder._process.pid, signal.SIGSTOP)
        try:
            for frame in range(50):
                recorder.picture(1, np.zeros((480, 640, 3), np.uint8), time_s=NOON + frame)
        finally:
            os.kill(recorder._process.pid, signal.SIGCONT)
    package, dropped = Package(retention.days(directory)[0]), recorder.dropped
    assert len(logged(directory)) + dropped["telemetry"] >= next(ticks) - 1
    assert 0 < dropped["camera_1"] == 50 - sum(1 for _ in package.pictures(1)) < 20
    assert "camera_1" in package.markers()[-1].text


def test_the_last_of_the_disk_is_left_free(directory, capfd):
    with Recorder(directory.path, reserve_mb=1e12) as recorder:
        recorder.log(tick=0)
    assert recorder.dropped == {"telemetry": 1} and retention.days(directory) == []
    assert "of the disk is free" in capfd.readouterr().err


def test_a_kill_at_any_moment_loses_at_most_two_seconds(directory):
    """The loop's clock never runs ahead of the real one, so a slow machine does not fail this."""
    kept = []
    for session, last in enumerate(np.random.default_rng(5).integers(2020, 2200, 2)):
        start_s = NOON + 100 * session
        command = [sys.executable, "-c", LOOP, directory.path, str(start_s)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as loop:
            writer = psutil.Process(int(loop.stdout.readline()))
            reached = next(tick for tick in map(int, loop.stdout) if tick >= last)
            live = Package(day := retention.days(directory)[0])
            writer.kill()
            loop.kill()
        os.close(locks.claim(day, 60))  # a zombie keeps its lock until its last thread ends
        package = Package(day)
        ticks = read(package, "tick", start_s).values.ravel().tolist()
        assert package.is_open and ticks == list(range(len(ticks)))
        assert len(ticks) >= len(read(live, "tick", start_s).time_s) > reached - 2000
        assert list(package.pictures(0, start_s))[-1].time_s > start_s + reached / 1000 - 2
        kept += ticks
    assert finish(day) and not Package(day).is_open
    assert logged(directory) == kept


def test_a_crash_of_the_control_process_alone_loses_nothing(directory):
    script = (
        "import os, sys; from covey.client.recorder import Recorder\n"
        "recorder = Recorder(sys.argv[1]); recorder.log(tick=7)\n"
        "print(*{'torch', 'flwr', 'av'} & set(sys.modules), flush=True)\n"
        "os.kill(os.getpid(), 9)"
    )
    # The writer shares the pipe for errors, so this waits for it too.
    ran = subprocess.run([sys.executable, "-c", script, directory.path], capture_output=True)
    assert (ran.returncode, ran.stdout, ran.stderr) == (-9, b"\n", b"")
    assert logged(directory) == [7]


@pytest.fixture(scope="module")
def unconsenting(tmp_path_factory):
    return robot(tmp_path_factory.mktemp("robot")).path


@pytest.fixture(scope="module")
def idle(unconsenting):
    with Recorder(unconsenting) as recorder:
        recorder.log(joints=[1, 2])
        yield recorder


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda it: it.log(joints=[1]), "had 2 values a row, and now has 1"),
        (lambda it: it.log(**{"a/b": 1}), "ASCII letters"),
        (lambda it: it.log(mode="walk"), "not numbers"),
        (lambda it: it.log(feet=[]), "empty"),
        (lambda it: it.log(image=np.zeros(10**5)), "at most 65,536"),
        (lambda it: it.log(time.time_ns(), a=1), "seconds since 1970"),
        (lambda it: it.log(math.nan, a=1), "seconds since 1970"),
        (lambda it: it.begin_episode("v2"), "SHA-256"),
        (lambda it: it.note(7), "string"),
        (lambda it: it.command("joystick"), "teleoperation"),
        (lambda it: it.picture(8, GREY), "0 to 7"),
        (lambda it: it.picture(0, GREY[..., 0]), "height, width, 3"),
        (lambda it: it.picture(0, np.zeros((2160, 3840, 3), np.uint8)), "up to 8,388,608 bytes"),
        (lambda it: it.sound(np.zeros(9, np.int32), 16_000), "int16"),
        (lambda it: it.points([1, 2, 3]), r"\[n, 3\]"),
        (lambda it: it.depth(np.ones((2, 2), np.uint16), (1, 1, 1, 1), np.eye(4)), "metres"),
        (lambda it: it.depth(np.ones((2, 2)), (0, 1, 1, 1), np.eye(4)), "above 0"),
    ],
)
def test_a_mistake_shows_at_once_even_without_consent(idle, call, cause):
    with pytest.raises(InputError, match=cause):
        call(idle)


def test_a_directory_has_one_recorder(idle, unconsenting):
    with pytest.raises(InputError, match="another recorder"):
        Recorder(unconsenting)


def test_a_ring_gives_back_in_order_all_that_it_accepted():
    ring, random = Ring(memoryview(bytearray(4096 + 1000))), np.random.default_rng(0)
    accepted, taken = [], []
    for at in range(5000):
        if ring.put(1, at, b"label", data := random.bytes(random.integers(250))):
            accepted.append((at, data))
        taken += [
            (message.time_s, bytes(message.data)) for message in ring.take(random.integers(3))
        ]
    while not ring.is_empty:
        taken += [(message.time_s, bytes(message.data)) for message in ring.take(9)]
    assert taken == accepted
    assert 0 < ring.dropped == 5000 - len(accepted) < 2500

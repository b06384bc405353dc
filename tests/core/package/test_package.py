import json
import math
import shutil
import stat
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core import signals
from covey.core.errors import InputError, StorageError
from covey.core.package import journal, tables
from covey.core.package.finishing import finish
from covey.core.package.reader import Package, is_package
from covey.core.package.records import Cloud, Command, Marker, Picture
from covey.core.package.writer import PackageWriter
from covey.core.signals import Extent, Signal, read

NOON = 1_894_017_600.0
FILES = {
    "package.json",
    "video/camera_0.mp4",
    "audio/microphone_array.opus",
    "telemetry/imu.parquet",
    "telemetry/joints.parquet",
    "telemetry/contacts.parquet",
    "telemetry/arm.grip.parquet",
    "depth/clouds.parquet",
    "commands/actions.json",
    "events/markers.json",
}
CHANNELS = {  # width, and rate
    signals.ORIENTATION: (4, 200),
    signals.ACCELERATION: (3, 70),
    signals.JOINT_POSITION: (12, 100),
    signals.CONTACT_FORCE: (4, 50),
    "arm.grip": (1, 10),
}


def rows(name, second):
    width, rate_hz = CHANNELS[name]
    values = np.random.default_rng([second, rate_hz]).standard_normal((rate_hz, width), np.float32)
    values[3, 0] = np.nan
    return Signal(NOON + second + np.arange(rate_hz) / rate_hz, values)


def colour(frame):
    return np.array([30 + 9 * (frame % 20), 200, 60], np.uint8)


def click(rate_hz):
    """A second with a click in its middle."""
    time_s = np.arange(rate_hz) / rate_hz - 0.5
    return 0.8 * np.exp(-((300 * time_s) ** 2)) * np.cos(2 * np.pi * 500 * time_s)


def fill(writer, seconds):
    for second in seconds:
        for name in CHANNELS:
            writer.add(name, rows(name, second))
        for frame in range(10 * second, 10 * second + 10):
            writer.picture(0, Picture(NOON + frame / 10, np.tile(colour(frame), (33, 47, 1))))
        writer.sound(NOON + second, np.stack([click(44_100)] * 4, axis=1), 44_100)
        writer.cloud(Cloud(NOON + second, np.full((second % 3, 3), second)))
        writer.mark(Marker(NOON + second, "note", f'é "{second}",\n'))
        writer.command(Command(NOON + second, "policy", "go", (second, 0.5)))
        writer.flush()


def check(package, seconds):
    for name, (width, rate_hz) in CHANNELS.items():
        wanted, got = [rows(name, second) for second in seconds], read(package, name)
        np.testing.assert_equal(got.time_s, np.concatenate([signal.time_s for signal in wanted]))
        np.testing.assert_equal(got.values, np.concatenate([signal.values for signal in wanted]))
        assert got.values.dtype == np.float32
        assert package.channels[name] == Extent(rate_hz * len(seconds), width, *got.time_s[[0, -1]])
    frames = [10 * second + step for second in seconds for step in range(10)]
    for frame, picture in zip(frames, package.pictures(0), strict=True):
        assert abs(picture.time_s - NOON - frame / 10) < 1e-4
        assert picture.pixels.shape == (33, 47, 3)
        assert np.abs(picture.pixels.mean((0, 1)) - colour(frame)).max() < 4.5
    for second, cloud in zip(seconds, package.clouds(), strict=True):
        np.testing.assert_equal(cloud.points, np.full((second % 3, 3), second))
        sound = package.sound(NOON + second, NOON + second + 1)
        assert (len(sound), sound.dtype) == (16_000, np.float32)
        assert abs(sound.argmax() - 8000) <= 2
        assert sound.max() == pytest.approx(0.8, abs=0.15)
    assert package.markers() == [Marker(NOON + at, "note", f'é "{at}",\n') for at in seconds]
    assert package.commands() == [Command(NOON + at, "policy", "go", (at, 0.5)) for at in seconds]


def contents(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Seconds 0 and 1 are in the named files, and 2 and 3 in a segment that was never closed."""
    folder = tmp_path_factory.mktemp("package")
    with PackageWriter(folder / "live") as writer:
        fill(writer, [0, 1])
    with PackageWriter(folder / "live") as writer:
        fill(writer, [2, 3])
        return shutil.copytree(folder / "live", folder / "cut")


def test_a_finished_package_is_ordinary_private_files(tmp_path):
    with PackageWriter(day := tmp_path / "day") as writer:
        fill(writer, [0, 1])
    assert set(contents(day)) == FILES
    assert not any(stat.S_IMODE(file.stat().st_mode) & 0o77 for file in [day, *day.rglob("*")])
    imu = pq.read_table(day / "telemetry/imu.parquet")
    assert len(imu) == 2 * (200 + 70 - 10)
    assert len(imu[signals.ACCELERATION].drop_null()) == 140
    assert json.loads((day / "commands/actions.json").read_text())[1]["values"] == [1, 0.5]
    assert json.loads((day / "events/markers.json").read_text())[0]["kind"] == "note"
    with av.open(day / "video/camera_0.mp4") as video:
        assert video.streams.video[0].codec.name == "h264"
        times = [frame.time for frame in video.decode(video=0)]
        assert times == pytest.approx(np.arange(20) / 10)
    with av.open(day / "audio/microphone_array.opus") as audio:
        assert audio.duration / av.time_base == pytest.approx(2, abs=0.05)
    assert is_package(day) and not is_package(tmp_path)
    assert not Package(day).is_open
    check(Package(day), [0, 1])


def test_sessions_hours_apart_add_to_one_package(tmp_path):
    seconds = []
    for session in [0, 1], [2], [40_000, 40_001, 40_005]:
        with PackageWriter(tmp_path) as writer:
            fill(writer, session)
            seconds += session
            assert not finish(tmp_path)
            assert Package(tmp_path).is_open
            check(Package(tmp_path), seconds)
        check(Package(tmp_path), seconds)
    assert Package(tmp_path).sound(NOON + 100, NOON + 105) is None


def test_reading_changes_nothing(mixed):
    before = contents(mixed)
    check(Package(mixed), [0, 1, 2, 3])
    assert contents(mixed) == before


@given(st.integers(-5, 45), st.integers(0, 25))
@settings(max_examples=30)
def test_a_window_holds_its_start_and_not_its_end(mixed, first, length):
    package, start_s, end_s = Package(mixed), NOON + first / 10, NOON + (first + length) / 10

    def inside(times):
        return [time for time in times if start_s <= time < end_s]

    for name in CHANNELS:
        assert all(len(block.time_s) for block in package.blocks(name, start_s, end_s))
        window = read(package, name, start_s, end_s)
        assert window.time_s.tolist() == inside(read(package, name).time_s)
    for things in package.clouds, package.commands, lambda *window: package.pictures(0, *window):
        times = [thing.time_s for thing in things(start_s, end_s)]
        assert times == inside(thing.time_s for thing in things())


@given(st.floats(0, 1), st.sampled_from([b"", bytes(600), b"\xff" * 600]))
@settings(max_examples=16)
def test_a_journal_torn_at_any_byte_keeps_all_before_it(mixed, tmp_path_factory, share, junk):
    day = shutil.copytree(mixed, tmp_path_factory.mktemp("torn") / "day")
    (segment,) = (day / "journal").iterdir()
    data = segment.read_bytes()
    segment.write_bytes(data[: int(share * len(data))] + junk)

    def seen():
        package = Package(day)
        counts = [sum(1 for _ in package.pictures(0)), len(package.markers())]
        for name, (_, rate_hz) in CHANNELS.items():
            got, whole = read(package, name), read(Package(mixed), name)
            np.testing.assert_equal(got.values, whole.values[: len(got.values)])
            assert len(got.values) >= rate_hz * (3 if share > 0.6 else 2)
            counts.append(len(got.values))
        return counts

    assert Package(day).warnings or not junk
    before = seen()
    assert finish(day)
    assert seen() == before
    assert set(contents(day)) == FILES


@given(st.sampled_from(sorted(FILES)), st.floats(0, 0.99))
@settings(max_examples=40)
def test_a_torn_named_file_gives_a_start_or_an_error_that_names_it(
    mixed, tmp_path_factory, name, share
):
    day = shutil.copytree(mixed, tmp_path_factory.mktemp("torn") / "day")
    data = (day / name).read_bytes()
    (day / name).write_bytes(data[: int(share * len(data))])
    try:
        package = Package(day)
        heard = package.sound()
        counts = [len(list(items)) for items in (package.pictures(0), package.clouds())]
        counts += [len(package.markers()), len(package.commands())]
        counts += [len(read(package, channel).time_s) for channel in CHANNELS]
    except InputError as error:
        assert name in str(error)
    else:
        assert counts == [40, 4, 4, 4, *(4 * rate_hz for _, rate_hz in CHANNELS.values())]
        assert heard.reshape(4, -1).max(axis=1).min() > 0.5


def test_a_flipped_bit_in_a_closed_segment_costs_one_record_and_is_reported(tmp_path):
    writer = PackageWriter(tmp_path)
    for second in range(3):
        writer.add("arm.grip", rows("arm.grip", second))
        writer.flush()
    writer.release()
    (segment,) = (tmp_path / "journal").iterdir()
    data = bytearray(segment.read_bytes())
    data[100] ^= 1
    segment.write_bytes(data)
    package = Package(tmp_path)
    assert len(read(package, "arm.grip").time_s) == 20
    assert "damaged part of channel/arm.grip" in package.warnings[0]


def test_a_cut_at_each_step_of_a_finish_leaves_a_whole_package(mixed, tmp_path, monkeypatch):
    day, cuts, rename = shutil.copytree(mixed, tmp_path / "day"), [], Path.replace

    def photograph(source, target):
        cuts.append(shutil.copytree(day, tmp_path / f"before-{len(cuts)}"))
        rename(source, target)
        if target == day / "package.json":
            cuts.append(shutil.copytree(day, tmp_path / "after"))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", photograph)
        finish(day)
    assert len(cuts) == len(FILES) + 2
    for cut in cuts:
        check(Package(cut), [0, 1, 2, 3])
        assert finish(cut)
        check(Package(cut), [0, 1, 2, 3])
        assert set(contents(cut)) == FILES


def test_a_reader_carries_on_across_a_finish(mixed, tmp_path):
    day = shutil.copytree(mixed, tmp_path / "day")
    unread, begun = Package(day), Package(day)
    blocks, pictures = begun.blocks("arm.grip"), begun.pictures(0)
    first, _ = next(blocks), next(pictures)
    finish(day)
    times = np.concatenate([block.time_s for block in [first, *blocks]])
    np.testing.assert_equal(times, read(Package(day), "arm.grip").time_s)
    assert sum(1 for _ in pictures) == 39
    check(unread, [0, 1, 2, 3])


def test_a_finish_that_fails_keeps_the_journal(mixed, tmp_path):
    day = shutil.copytree(mixed, tmp_path / "day")
    (day / "telemetry/imu.parquet").write_bytes(b"")
    before = contents(day)
    with pytest.raises(InputError, match=r"imu\.parquet"):
        finish(day)
    assert contents(day) == before
    (day / "staged").write_bytes(b"")
    with pytest.raises(StorageError, match="not finished"):
        finish(day)


def test_a_long_day_takes_bounded_memory_and_a_window_reads_little(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 2**21)
    monkeypatch.setattr(tables, "_GROUP_BYTES", 2**20)
    tracemalloc.start()
    with PackageWriter(tmp_path) as writer:
        for block in range(100):  # 51 MB
            times = (2000 * block + np.arange(2000)) / 1000
            writer.add("wide", Signal(times, np.repeat(times[:, None], 64, axis=1)))
        writer.flush()
        opened, records = [], journal._read
        with monkeypatch.context() as patch:
            package = Package(tmp_path)
            patch.setattr(journal, "_read", lambda *at: opened.append(at) or records(*at))
            assert len(read(package, "wide", 100, 101).time_s) == 1000
        assert 1 <= len(opened) <= 4 and len(journal.numbers(tmp_path)) > 15
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25e6
    sizes = [len(block.time_s) for block in Package(tmp_path).blocks("wide")]
    assert sum(sizes) == 200_000 and max(sizes) < 10_000


def test_commands_keep_missing_values_and_come_back_in_order(tmp_path):
    with PackageWriter(tmp_path) as writer:
        for at in range(9000):
            writer.command(Command(float(at ^ 1), "teleoperation", values=(math.nan, at ^ 1)))
    json.loads((tmp_path / "commands/actions.json").read_text(), parse_constant=pytest.fail)
    commands = Package(tmp_path).commands(4090, 4100)
    np.testing.assert_equal(
        [command.values for command in commands], [(math.nan, at) for at in range(4090, 4100)]
    )
    assert Package(tmp_path).sound() is None


def test_a_camera_that_changes_size_keeps_its_first(tmp_path):
    for time_s, side in (0, 32), (1, 64):
        with PackageWriter(tmp_path) as writer:
            writer.picture(2, Picture(time_s, np.zeros((side, side, 3), np.uint8)))
    assert [picture.pixels.shape for picture in Package(tmp_path).pictures(2)] == [(32, 32, 3)] * 2


def one(time_s, width=1):
    return Signal(np.array(time_s, float), np.zeros((len(time_s), width)))


@pytest.mark.parametrize(
    ("call", "arguments", "cause"),
    [
        ("add", ("../up", one([9])), "ASCII letters"),
        ("add", ("time_s", one([9])), "another name"),
        ("add", ("a", one([9], 2)), "hold 1 values, not 2"),
        ("add", ("a", one([5])), "5.0 follows 5.0"),
        ("add", ("b", one([2, 1])), "must rise"),
        ("add", ("b", one([math.nan])), "finite"),
        ("add", ("b", Signal(np.zeros(1), np.zeros(3))), "rows, width"),
        ("mark", (Marker(math.inf, "note"),), "its time is inf"),
        ("command", (Command(0, "joystick"),), "teleoperation"),
        ("picture", (0, Picture(0, np.zeros((4, 4, 3)))), "uint8"),
        ("picture", (-1, Picture(0, np.zeros((4, 4, 3), np.uint8))), "0 to 99"),
        ("sound", (0, np.zeros(9), 0), "1,000 to 384,000"),
        ("cloud", (Cloud(0, np.zeros((3, 2))),), r"\[n, 3\]"),
    ],
)
def test_bad_input_is_named_and_spoils_nothing(tmp_path, call, arguments, cause):
    with PackageWriter(tmp_path) as writer:
        writer.add("a", one([5]))
        with pytest.raises(InputError, match=cause):
            getattr(writer, call)(*arguments)
    assert Package(tmp_path).channels == {"a": Extent(1, 1, 5, 5)}


def test_other_folders_and_newer_formats_are_refused(tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(InputError, match="already in use"):
        PackageWriter(tmp_path)
    with pytest.raises(InputError, match="not a daily package"):
        Package(tmp_path)
    (tmp_path / "package.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="upgrade Covey"):
        Package(tmp_path)

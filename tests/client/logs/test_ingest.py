"""From a day's package, or a bag in the watched folder, to episodes and to a clip on the server."""

import io
import os
import zipfile

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client.clips import media
from covey.client.logs.inbox import Inbox
from covey.client.robot import Robot
from covey.client.storage.ingest_progress import problems
from covey.core.data.clip import Clip
from covey.core.episode import ACTION, OBSERVATION, OPERATOR
from covey.core.errors import InputError
from covey.core.package.records import Cloud, Command, Marker, Picture
from covey.core.package.writer import PackageWriter
from covey.core.protocol.consent import Purpose
from covey.core.signals import ODOMETRY, ORIENTATION, PLACE, Signal
from covey.core.system.files import write_toml
from covey.lab import in_process
from covey.privacy.redaction import speech
from covey.server import erasures, membership, subjects
from covey.server.clips import data_engine, inventory
from tests.support import CONTRACT, MORNING, fall_clip, owner, rolled, sent, whole_chunk

ZERO = MORNING.timestamp()


def configured(world, *purposes, **tables):
    robot = world.add_robot(*purposes or Purpose)
    settings = robot.directory.settings
    changed = settings.model_validate(dict(settings) | {"clips": {}} | tables)
    write_toml(robot.directory.path / "robot.toml", changed)
    world.robots[-1] = Robot(robot.directory.path, world.clock)
    return world.robots[-1]


def record(robot, fall_s=20.0, takeover_s=None, extra=lambda package: None):
    """Forty seconds in two episodes: the policy at 10 Hz, and the IMU at 500 Hz."""
    slow, fast, rng = np.arange(400) / 10, np.arange(20_000) / 500, np.random.default_rng(0)
    seen, helped = rng.normal(size=(400, 3)), np.abs(slow - (takeover_s or -9)) < 0.25
    channels = {
        OBSERVATION: seen,
        ACTION: seen[:, :2],
        OPERATOR: helped[:, None],
        "position": 700 + slow[:, None],
        "upright": np.ones((400, 1)),
        "door_code": np.full((400, 1), 4711),
        ODOMETRY: 3000 + np.column_stack([slow, slow]),
        PLACE: np.tile([48.8584, 2.2945], (400, 1)),
    }
    with PackageWriter(robot.directory.path / "days" / str(MORNING.date())) as package:
        for name, values in channels.items():
            package.add(name, Signal(ZERO + slow, values.astype(np.float32)))
        package.add(ORIENTATION, Signal(ZERO + fast, rolled(90 * (fast >= (fall_s or 99)))))
        for start in 0, 25:
            policy = robot.slots.active.policy_sha256
            package.mark(Marker(ZERO + start, "episode_start", policy_sha256=policy))
            package.mark(Marker(ZERO + start + 15, "episode_end", succeeded=True))
        extra(package)


def ingest(world, robot, seconds=60):
    world.clock.sleep(seconds)
    in_process.process_logs(robot)
    world.sync()
    return [
        inventory.read(world.fleet, robot.name, clip.sha256)
        for clip in data_engine.usable_clips(world.fleet)
    ]


def ingest_after_a_check_in(world, robot, days):
    """So that the robot believes that the days have passed."""
    world.clock.sleep(days * 86_400)
    world.sync()
    return ingest(world, robot, 0)


def test_a_fall_leaves_at_once_at_full_rate_and_says_neither_when_nor_where(embedded):
    def extra(package):
        package.command(
            Command(
                ZERO + 18, "autonomy", "go to the kitchen and find Brunhilde", (48.8584, 2.2945)
            )
        )
        package.mark(Marker(ZERO + 19, "note", "stop, call 555 0199"))
        package.mark(Marker(ZERO + 30, "note", "this is routine"))
        floor = np.random.default_rng(0).uniform([-1, -1, -0.31], [1, 1, -0.3], (9000, 3))
        package.cloud(Cloud(ZERO + 18, np.vstack([floor, [[0.5, 0.5, 1.4]]]).astype(np.float32)))
        package.picture(0, Picture(ZERO + 19, np.zeros((48, 64, 3), np.uint8)))
        package.sound(ZERO + 19, np.zeros(16_000, np.float32), 16_000)

    record(robot := configured(embedded), extra=extra)
    (clip,) = ingest(embedded, robot)
    header = clip.header
    assert (header.kind, header.event_s, header.event_row, header.region) == (
        "fall",
        3,
        30,
        "48N 2E",
    )
    assert header.policy_sha256 == robot.slots.active.policy_sha256
    assert {name: len(signal.time_s) for name, signal in clip.telemetry.items()} == {
        ORIENTATION: 2500,
        ODOMETRY: 50,
    }
    assert clip.telemetry[ORIENTATION].time_s[[0, -1]] == pytest.approx([0, 5], abs=0.003)
    assert (clip.telemetry[ODOMETRY].values[0].tolist(), clip.channels["position"][0]) == (
        [0, 0],
        0,
    )
    command, note = header.lines
    assert (command.time_s, command.text[:21], note.text[:4]) == (
        1,
        "go to the kitchen and",
        "stop",
    )
    assert (header.redaction.video, clip.videos) == ("terrain", {})
    assert np.nanmax(clip.terrain) == pytest.approx(-0.3, abs=0.01)
    for secret in "Brunhilde", "0199", "routine", "door_code", "48.8", "T08:":
        assert secret.encode() not in clip.to_bytes()
    assert [log.read().header.succeeded for log in robot.episodes.logs()] == [True, None, True]
    assert len(ingest(embedded, robot, 86_400)) == 1


def test_other_events_wait_for_the_days_end_and_routine_running_never_leaves(embedded):
    helped, routine = configured(embedded), configured(embedded)
    record(helped, None, takeover_s=5)
    record(routine, None)
    assert ingest(embedded, helped) + ingest(embedded, routine) == []
    assert [clip.header.kind for clip in ingest(embedded, helped, 86_400)] == ["intervention"]
    assert [(line["kind"], line["content"]["successes"]) for line in sent(routine)] == [
        ("HealthReport", 2)
    ]


def test_later_consent_does_not_reach_back_into_a_package(embedded):
    record(robot := configured(embedded, Purpose.RECORD))
    embedded.clock.sleep(60)  # the ingester is behind
    embedded.grant(robot, *Purpose)
    embedded.sync()
    assert ingest(embedded, robot, 86_400) == []


def test_a_package_from_before_a_handover_gives_the_buyer_nothing(embedded):
    record(robot := configured(embedded))
    embedded.clock.sleep(50)
    membership.move(embedded.fleet, robot.name, subjects=["buyer"])
    subjects.grant(embedded.fleet, "buyer", list(Purpose))
    embedded.sync()
    assert (ingest(embedded, robot), robot.episodes.logs()) == ([], [])


def film(package):
    for step in range(10):
        package.picture(
            1, Picture(ZERO + 19 + step / 10, np.full((96, 128, 3), 20 * step, np.uint8))
        )


def test_a_clip_without_its_model_is_held_back_and_says_why(embedded):
    record(robot := configured(embedded, clips={"video": "masked", "models": "empty"}), extra=film)
    assert ingest(embedded, robot) == []
    (problem,) = problems(robot.directory)
    assert "1 clips are held back" in problem
    assert "covey models fetch" in problem


def test_a_clip_whose_stage_fails_never_leaves_until_the_stage_works(embedded, monkeypatch):
    record(
        robot := configured(embedded),
        extra=lambda package: package.mark(Marker(ZERO + 19, "note", "hello")),
    )
    with monkeypatch.context() as patch:
        patch.setattr(media.text.Scrubber, "scrub", lambda *_: 1 / 0)
        assert ingest(embedded, robot) == []
    assert (len(ingest(embedded, robot)), list(problems(robot.directory))) == (1, [])


@pytest.mark.real_data
@pytest.mark.parametrize("consents", [True, False])
def test_real_models_mask_and_transcribe_a_clip_and_its_manifest_names_them(
    embedded, data, consents
):
    def extra(package):
        film(package)
        package.sound(ZERO + 16, speech.read_audio(next(data.rglob("*0870.wav"))), 16_000)

    limits = {"video": "masked", "require": ["people"], "speech": True, "before_s": 5, "after_s": 5}
    robot = configured(
        embedded, *set(Purpose) - (set() if consents else {Purpose.TRANSCRIPTS}), clips=limits
    )
    record(robot, extra=extra)
    (clip,) = ingest(embedded, robot)
    with av.open(io.BytesIO(clip.videos[1])) as video:
        assert ([stream.type for stream in video.streams], len(list(video.decode()))) == (
            ["video"],
            10,
        )
    assert clip.header.video_start_s == {1: 4}
    redaction, heard = (
        clip.header.redaction,
        " ".join(line.text for line in clip.header.lines).lower(),
    )
    assert ("people" in redaction.layers, "speech" in redaction.layers) == (True, consents)
    assert len(redaction.models) >= 1 + consents
    assert ("how much" in heard, "dashwood" in heard) == (consents, False)


BAG = "time,w,x,y,z\n" + "".join(
    f"{ZERO + row / 50:.2f},{'1,0,0,0' if row < 400 else '0.707,0.707,0,0'}\n" for row in range(600)
)
MAP = '[channels.orientation]\ncolumns = ["w", "x", "y", "z"]\n'


@pytest.fixture
def watching(embedded):
    robot = configured(embedded, logs={"watch": "bags", "map": "map.toml", "settle_s": 90})
    (robot.directory.path / "map.toml").write_text(MAP)
    (bag := robot.directory.path / "bags" / "walk.csv").parent.mkdir()
    bag.write_text(BAG)
    os.utime(bag, (ZERO + 12,) * 2)
    return robot


def test_a_log_in_the_watched_folder_is_imported_once_it_has_settled_and_erased_with_the_rest(
    embedded, watching
):
    (watching.directory.path / "bags" / "bad.mcap").write_bytes(b"junk")
    assert ingest(embedded, watching) == []
    for _ in range(2):
        assert [clip.header.kind for clip in ingest(embedded, watching)] == ["fall"]
    (problem,) = Inbox(watching.directory).problems()
    assert problem.startswith("bad.mcap")
    record(watching)
    erasures.request(embedded.fleet, owner(watching))
    embedded.sync()
    for folder in "bags", "days", "imports", "logs", "outbox":
        assert list(watching.directory.path.glob(f"{folder}/*")) == []


def test_watched_logs_expire(embedded, watching):
    (watching.directory.path / "bags" / "bad.mcap").write_bytes(b"junk")
    (watching.directory.path / "imports" / ".partial-killed").mkdir(parents=True)
    for days, left in (1, ["bad", "walk"]), (29, ["bad", "walk"]), (1, []):
        ingest_after_a_check_in(embedded, watching, days)
        assert sorted(bag.stem for bag in watching.directory.path.glob("bags/*")) == left
    assert list(watching.directory.path.glob("imports/*")) == []


def test_a_log_that_grows_gives_no_second_clip_and_many_logs_share_a_days_number(
    embedded, watching
):
    bags = watching.directory.path / "bags"
    ingest(embedded, watching, 200)
    (bags / "walk.csv").write_text(BAG + f"{ZERO + 12.02},0.707,0.707,0,0\n")
    os.utime(bags / "walk.csv", (ZERO + 13,) * 2)
    ingest(embedded, watching)
    assert [line["kind"] for line in sent(watching)] == ["Incident", "Clip"]
    for number in range(12):
        (bag := bags / f"{number}.csv").write_text(
            BAG.replace("0.707,0.707", f"0.7,0.7{number:02d}")
        )
        os.utime(bag, (ZERO + 13,) * 2)
    assert len(ingest(embedded, watching)) == 10


def test_faults_in_the_settings_or_the_notes_are_shown_and_stop_nothing_else(embedded, watching):
    (watching.directory.path / "map.toml").unlink()
    record(watching)
    (next(watching.directory.path.glob("days/*")) / "digest.json").write_text("torn")
    assert ingest(embedded, watching, 200) == []
    assert "map.toml" in Inbox(watching.directory).problems()[0]
    assert "digest.json" in next(problems(watching.directory))
    ingest_after_a_check_in(embedded, watching, 40)
    assert list(watching.directory.path.glob("days/*")) == []


def test_consent_to_transcripts_does_not_reach_back(embedded):
    robot = configured(
        embedded, Purpose.RECORD, Purpose.CLIPS, clips={"speech": True, "models": "empty"}
    )
    record(
        robot, extra=lambda package: package.sound(ZERO + 19, np.ones(16_000, np.float32), 16_000)
    )
    embedded.clock.sleep(60)
    embedded.grant(robot, Purpose.TRANSCRIPTS)
    embedded.sync()
    (clip,) = ingest(embedded, robot)  # with no model, any attempt to listen would hold it back
    assert clip.header.lines == ()


def test_a_log_that_came_without_consent_is_never_imported(embedded, watching):
    embedded.withdraw(watching, Purpose.RECORD)
    embedded.sync()
    ingest(embedded, watching, 200)
    embedded.grant(watching, Purpose.RECORD)
    embedded.sync()
    os.utime(watching.directory.path / "bags" / "walk.csv", (embedded.clock.now().timestamp(),) * 2)
    assert ingest(embedded, watching, 200) == []
    assert "before the present consent" in Inbox(watching.directory).problems()[0]


def test_old_days_expire(embedded):
    record(robot := configured(embedded, logs={"keep_days": 2}), None)
    for days, left in (1, 1), (3, 0):
        ingest_after_a_check_in(embedded, robot, days)
        assert len(list(robot.directory.path.glob("days/*"))) == left


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("audio.opus", "not declared"),
        ("telemetry/place_deg.parquet", "not declared"),
        ("video/camera_0.mp4", "not masked"),
    ],
)
def test_the_server_refuses_a_clip_with_more_in_it(embedded, name, message):
    with zipfile.ZipFile(data := io.BytesIO(fall_clip()), "a") as archive:
        archive.writestr(name, b"raw")
    with pytest.raises(InputError, match=message):
        embedded.gateway(embedded.add_robot(*Purpose)).upload_clip(whole_chunk(data.getvalue()))


@given(st.lists(st.tuples(st.integers(-400, 400), st.binary(max_size=3)), min_size=1, max_size=3))
def test_a_damaged_clip_is_refused_or_is_whole(changes):
    data = bytearray(original := fall_clip())
    for at, replacement in changes:
        data[at : at + 1] = replacement
    try:
        assert Clip.checked(bytes(data), CONTRACT).to_bytes() == original
    except InputError as error:
        assert "clip" in str(error)

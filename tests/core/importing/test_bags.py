import json
import shutil
import sqlite3
from contextlib import closing, suppress
from functools import cache

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcap.writer import CompressionType
from mcap.writer import Writer as McapWriter
from rosbags.interfaces import Nodetype
from rosbags.rosbag2 import CompressionFormat, CompressionMode, StoragePlugin, Writer
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from covey.core.errors import InputError
from covey.core.importing.importer import inspect, opened
from covey.core.importing.mapping import Map
from covey.core.signals import read

START_S = 1_760_000_000
CUSTOM = {"Motor": "uint8 OFF=0\nfloat32 q\nfloat32 dq", "Low": "Motor[3] motors\nint16[2] feet"}


@cache
def store():
    types = get_typestore(Stores.ROS2_HUMBLE)
    for name, text in CUSTOM.items():
        types.register(get_types_from_msg(text, f"maker/msg/{name}"))
    return types


def message(kind, /, **given):
    """Fields that are not given are zero or empty. Nested ones are given as dicts."""
    kind = kind if "/msg/" in kind else kind.replace("/", "/msg/")

    def value(node, detail, given):
        if node == Nodetype.NAME:
            return message(detail, **(given or {}))
        if node == Nodetype.BASE:
            return given or ("" if detail[0] == "string" else 0)
        (inner, what), size = detail
        items = [None] * (size if node == Nodetype.ARRAY else 0) if given is None else given
        items = [value(inner, what, item) for item in items]
        numeric = inner == Nodetype.BASE and what[0] != "string"
        return np.array(items, what[0]) if numeric else items

    fields = store().fielddefs[kind][1]
    return store().types[kind](**{name: value(*type_, given.get(name)) for name, type_ in fields})


def write_bag(folder, messages, plugin=StoragePlugin.MCAP, compression=None):
    """`messages` are (topic, message), a tenth of a second apart."""
    writer, topics = Writer(folder, version=9, storage_plugin=plugin), {}
    if compression:
        writer.set_compression(compression, CompressionFormat.ZSTD)
    with writer:
        for at, (topic, message) in enumerate(messages):
            kind = message.__msgtype__
            topics[topic] = topics.get(topic) or writer.add_connection(
                topic, kind, typestore=store()
            )
            time_ns = START_S * 10**9 + at * 10**8
            writer.write(topics[topic], time_ns, store().serialize_cdr(message, kind))
    return folder


def contents(path, **fields):
    with opened(path, Map.model_validate(fields)) as (package, warnings):
        rows = {name: read(package, name).values.round(4).tolist() for name in package.channels}
        return rows, " ".join(warnings)


@cache
def counting(count):
    return [("/n", message("std_msgs/Float64", data=float(at))) for at in range(count)]


def test_standard_messages_need_no_map(tmp_path):
    xyz, left = {"x": 1.0, "y": 2.0, "z": 3.0}, {"w": 0.5**0.5, "z": 0.5**0.5}
    pose = {"pose": {"position": xyz, "orientation": left}}
    messages = [
        ("/imu", message("sensor_msgs/Imu", orientation={"w": 1}, linear_acceleration=xyz)),
        ("/joints", message("sensor_msgs/JointState", name="ab", position=[1, 2])),
        ("/joints", message("sensor_msgs/JointState", name="ba", position=[4, 3])),
        ("/joint_cmd", message("sensor_msgs/JointState", name="ab", position=[5, 6])),
        ("/odom", message("nav_msgs/Odometry", pose=pose, twist={"twist": {"linear": xyz}})),
        ("/cmd_vel", message("geometry_msgs/Twist", linear=xyz, angular=xyz)),
        ("/ft", message("geometry_msgs/WrenchStamped", wrench={"torque": xyz})),
        ("/fix", message("sensor_msgs/NavSatFix", status={"status": -1})),
        ("/fix", message("sensor_msgs/NavSatFix", latitude=48.5, longitude=-2.25)),
        ("/covey/action", message("std_msgs/Float32MultiArray", data=[7, 8])),
    ]
    assert contents(write_bag(tmp_path / "bag", messages)) == (
        {
            "orientation": [[1, 0, 0, 0]],
            "angular_velocity_rad_s": [[0, 0, 0]],
            "acceleration_m_s2": [[1, 2, 3]],
            "joint_position_rad": [[1, 2], [3, 4]],
            "joint_target_rad": [[5, 6]],
            "odometry_m": [[1, 2]],
            "height_m": [[3]],
            "linear_velocity_m_s": [[-2, 1, 3]],
            "velocity_command": [[1, 2, 3]],
            "wrench": [[0, 0, 0, 1, 2, 3]],
            "place_deg": [[48.5, -2.25]],
            "action": [[7, 8]],
        },
        "",
    )


def test_rival_topics_are_reported_and_a_map_chooses(tmp_path):
    messages = [
        (topic, message("geometry_msgs/Wrench", force={"x": x}))
        for topic, x in (("/a", 1.0), ("/b", 2.0), ("/b", 3.0))
    ]
    rows, warnings = contents(bag := write_bag(tmp_path / "bag", messages))
    assert (rows["wrench"][0][0], rows["wrench.a"][0][0], "took /b" in warnings) == (2, 1, True)
    chosen = contents(bag, channels={"wrench": {"topic": "/a", "scale": 10}})
    assert chosen == ({"wrench": [[10, 0, 0, 0, 0, 0]]}, "")


def test_text_makes_markers_and_commands_and_headers_can_give_the_time(tmp_path):
    texts = ("/covey/episode_start", "a" * 64), ("/say", "sit"), ("/covey/episode_end", "Failed")
    messages = [(topic, message("std_msgs/String", data=text)) for topic, text in texts]
    messages.append(("/r", message("sensor_msgs/Range", header={"stamp": {"sec": 7}})))
    with opened(bag := write_bag(tmp_path / "bag", messages)) as (package, _):
        start, end = package.markers()
        assert (start.time_s, start.policy_sha256, end.succeeded) == (START_S, "a" * 64, False)
        assert [command.text for command in package.commands()] == ["sit"]
    with opened(bag, Map.model_validate({"time": {"stamp": "header"}})) as (package, warnings):
        assert read(package, "r").time_s.tolist() == [7]
        assert "/say: left out 1 of 1 messages: they have no header" in " ".join(warnings)


def test_pictures_keep_their_colours_and_points_come_into_the_bodys_frame(tmp_path):
    red = np.full((16, 16, 3), (0, 0, 250), np.uint8)
    size, optical = {"height": 16, "width": 16}, {"header": {"frame_id": "eye_optical"}}
    depth = np.zeros((16, 16), "<u2")
    depth[12, 8] = 2000
    image = {"encoding": "16UC1", "step": 32, "data": depth.view("u1").ravel()}
    fields = [{"name": name, "offset": 4 * at, "datatype": 7} for at, name in enumerate("zyx")]
    cloud = {"height": 1, "width": 2, "point_step": 16, "row_step": 32, "fields": fields}
    points = np.array([3, 2, 1, 0, np.nan, 0, 0, 0], "<f4").view("u1")
    messages = [
        ("/raw", message("sensor_msgs/Image", encoding="bgr8", step=48, data=red.ravel(), **size)),
        (
            "/jpeg",
            message("sensor_msgs/CompressedImage", data=cv2.imencode(".jpg", red)[1].ravel()),
        ),
        ("/jpeg", message("sensor_msgs/CompressedImage", data=[1, 2, 3])),
        ("/raw", message("sensor_msgs/Image", encoding="bgr8")),
        ("/info", message("sensor_msgs/CameraInfo", k=[8, 0, 8, 0, 8, 8, 0, 0, 1], **optical)),
        ("/depth", message("sensor_msgs/Image", **image, **size, **optical)),
        ("/lidar", message("sensor_msgs/PointCloud2", data=points, **cloud)),
    ]
    bag = write_bag(tmp_path / "bag", messages)
    for topic, expected in ("/depth", [[0, 2, -0.5]]), ("/lidar", [[-2, 1, 3.5]]):
        mount = {"topic": topic, "position_m": [0, 0, 0.5], "roll_pitch_yaw_deg": [0, 0, 90]}
        with opened(bag, Map.model_validate({"clouds": mount})) as (package, warnings):
            np.testing.assert_allclose(next(iter(package.clouds())).points, expected, atol=1e-6)
            colours = [next(package.pictures(camera)).pixels[8, 8] for camera in (0, 1)]
    np.testing.assert_allclose(colours, [[250, 0, 0]] * 2, atol=12)
    assert "/jpeg: left out 1 of 2 messages" in " ".join(warnings)


@pytest.mark.parametrize("plugin", StoragePlugin)
def test_a_custom_type_is_mapped_by_field(tmp_path, plugin):
    low = message("maker/Low", motors=[{"q": q, "dq": -q} for q in (1, 2, 3)], feet=[7, 8])
    bag = write_bag(tmp_path / "bag", [("/low", low)], plugin)
    assert contents(bag) == ({}, "not imported without a map: /low")
    rule = {"topic": "/low", "fields": ["motors[0:2].q", "feet[1]", "motors[2]"]}
    assert contents(bag, channels={"x": rule}) == ({"x": [[1, 2, 8, 3, -3]]}, "")
    with pytest.raises(InputError, match="no field 'tau' among q, dq"):
        contents(bag, channels={"x": rule | {"fields": "motors.tau"}})


def test_an_older_bag_takes_its_definitions_from_a_folder(tmp_path):
    low = message("maker/Low", feet=[7, 8])
    bag = write_bag(tmp_path / "bag", [("/low", low), *counting(1)], StoragePlugin.SQLITE3)
    with closing(sqlite3.connect(next(bag.glob("*.db3")))) as database:
        database.execute("DROP TABLE message_definitions")
    channels = {"x": {"topic": "/low", "fields": "feet"}}
    with pytest.raises(InputError, match="no whole definition of maker/msg/Low"):
        contents(bag, channels=channels)
    (folder := tmp_path / "maker" / "msg").mkdir(parents=True)
    for name, text in CUSTOM.items():
        (folder / f"{name}.msg").write_text(text)
    assert contents(bag, channels=channels, definitions=tmp_path)[0] == {"x": [[7, 8]], "n": [[0]]}


@pytest.mark.parametrize("plugin", StoragePlugin)
@pytest.mark.parametrize("mode", [CompressionMode.FILE, CompressionMode.MESSAGE])
def test_compression_changes_nothing(tmp_path, plugin, mode):
    bag = write_bag(tmp_path / "bag", counting(3), plugin, mode)
    assert contents(bag) == ({"n": [[0], [1], [2]]}, "")


def write_mcap(path, count, compression=CompressionType.NONE, chunk_size=2**20):
    with path.open("wb") as file:
        (writer := McapWriter(file, chunk_size, compression=compression)).start()
        schema = writer.register_schema("std_msgs/msg/Float64", "ros2msg", b"float64 data")
        channel = writer.register_channel("/n", "cdr", schema)
        for at, (_, message) in enumerate(counting(count)):
            data = bytes(store().serialize_cdr(message, message.__msgtype__))
            writer.add_message(channel, at * 10**6, data, 0)
        writer.finish()
    return path


@pytest.mark.parametrize("compression", [None, *CompressionType])
def test_a_bag_that_is_cut_short_gives_what_it_has(tmp_path, compression):
    if compression is None:
        file = next(write_bag(tmp_path / "b", counting(9000), StoragePlugin.SQLITE3).glob("*.db3"))
    else:
        file = write_mcap(tmp_path / "bag.mcap", 9000, compression)
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2 if compression is None else (len(data) - 144_000) // 2])
    rows, warnings = contents(file)
    assert 2500 < len(rows["n"]) < 9000
    assert rows["n"] == [[at] for at in range(len(rows["n"]))]
    assert "cut short" in warnings


def test_a_damaged_chunk_costs_only_itself(tmp_path):
    data = (file := write_mcap(tmp_path / "bag.mcap", 1000, chunk_size=4000)).read_bytes()
    file.write_bytes(data.replace(np.float64(501).tobytes(), np.float64(-1).tobytes()))
    rows, warnings = contents(file)
    assert (min(rows["n"]), rows["n"][-1], 880 < len(rows["n"]) < 1000) == ([0], [999], True)
    assert "left out 1 damaged chunks" in warnings


def test_messages_that_a_crash_left_in_sqlites_journal_are_found(tmp_path):
    bag = write_bag(tmp_path / "bag", counting(2), StoragePlugin.SQLITE3)
    with closing(sqlite3.connect(next(bag.glob("*.db3")), isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("INSERT INTO messages SELECT id + 2, topic_id, id, data FROM messages")
        shutil.copytree(bag, tmp_path / "crashed")
    assert inspect(tmp_path / "crashed").channels == {"/n": 4}


@pytest.fixture(scope="module")
def small_bags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bags")
    sqlite = write_bag(folder / "bag", counting(300), StoragePlugin.SQLITE3) / "bag.db3"
    mcap = write_mcap(folder / "bag.mcap", 300, CompressionType.ZSTD, 2000)
    return [sqlite, mcap, write_bag(folder / "plain", counting(20)) / "plain.mcap"]


@given(st.integers(0, 2), st.integers(0, 2**32))
def test_any_damage_is_read_around_or_refused(tmp_path, small_bags, which, seed):
    data, rng = np.fromfile(small_bags[which], np.uint8), np.random.default_rng(seed)
    data[rng.integers(len(data), size=4)] = rng.integers(256, size=4)
    data[: rng.integers(2 * len(data))].tofile(path := tmp_path / small_bags[which].name)
    with suppress(InputError):
        assert 0 < sum(inspect(path).channels.values()) <= 300


@pytest.mark.real_data
def test_every_public_bag_has_its_publishers_counts(data):
    expected = json.loads((data / "bags/EXPECTED_COUNTS.json").read_text())
    assert len(expected) == 15
    for file, facts in expected.items():
        assert inspect(data / file).channels == {topic[0]: topic[3] for topic in facts["topics"]}


@pytest.mark.real_data
@pytest.mark.parametrize("storage", ["mcap", "sqlite3"])
def test_a_split_bag_is_one_log_and_a_lost_part_is_named(data, tmp_path, storage):
    found = inspect(bag := data / "bags/ros2_rosbag2" / storage / "wbag")
    assert (found.format, sum(found.channels.values()), found.warnings) == (storage, 6074, ())
    for file in bag.glob("*[!2].*"):
        shutil.copy(file, tmp_path)
    assert "lists wbag_2" in inspect(tmp_path).warnings[0]

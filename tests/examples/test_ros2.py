import ast
import importlib.util
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore

from covey.client.control import Controller, NoActionError
from covey.client.directory import RobotDirectory
from covey.client.settings import RobotSettings
from covey.client.updates import slot_state
from covey.client.updates.slots import Slots
from covey.core.importing.importer import import_log
from covey.core.package.reader import Package
from covey.core.package.records import Marker
from covey.core.policy.manifest import Range
from covey.core.protocol.consent import Purpose
from covey.core.values import sha256
from tests.policy_kinds import KINDS, failing_policy, put_in_slot, steps_for
from tests.support import toy_policy

EXAMPLE = Path(__file__).parents[2] / "examples" / "ros2"


def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLE / f"{name}.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


policy_slot, record_bags = load("policy_slot"), load("record_bags")


@pytest.fixture
def directory(tmp_path):
    return RobotDirectory.create(tmp_path / "robot", RobotSettings(name="robot", hardware="toy"))


def install(directory, version):
    certified = Range(low=(-1, -1, -1), high=(1, 1, version))
    put_in_slot(directory, toy_policy(version), version, certified=certified)


@pytest.mark.parametrize("path", sorted(EXAMPLE.glob("*.py")), ids=lambda path: path.name)
def test_it_has_the_grammar_of_python_3_8_and_imports_no_covey(path):
    nodes = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    assert modules and not any(module.startswith("covey") for module in modules)


def test_the_slot_reader_follows_updates_and_rollbacks(directory):
    running = policy_slot.active(directory.path)
    assert running is None
    for version in 1, 2, 1:
        install(directory, version)
        running, ours = policy_slot.active(directory.path, running), Slots(directory.policies)
        np.testing.assert_equal(running([1, 2, 3]), ours.runtime()(np.array([[1, 2, 3]]))[0])
        assert running.contract["control_hz"] == 10
        assert policy_slot.active(directory.path, running) is running
        assert running.is_outside([0, 0, 1.5]) == (version == 1)
    Slots(directory.policies).change(lambda index: slot_state.revoke(index, [1]))
    assert policy_slot.active(directory.path, running) is None


@pytest.mark.parametrize("kind", KINDS)
def test_the_slot_reader_gives_the_controllers_actions(directory, kind):
    manifest = put_in_slot(directory, KINDS[kind]())
    theirs, ours = policy_slot.active(directory.path), Controller(directory.path)
    for _ in range(2):
        ours.begin_episode()
        theirs.reset()
        for observation, pictures, taken_over in steps_for(manifest.contract):
            action = theirs(observation, pictures, taken_over)
            if action is None:
                with pytest.raises(NoActionError, match="observation is not finite"):
                    ours(observation, pictures, taken_over=taken_over)
            else:
                expected = ours(observation, pictures, taken_over=taken_over)
                np.testing.assert_allclose(action, expected, atol=1e-6)


def test_the_slot_reader_tells_a_policys_fault_from_its_callers(directory):
    put_in_slot(directory, failing_policy())
    policy = policy_slot.active(directory.path)
    with pytest.raises(policy_slot.PolicyFaultError, match="does not run"):
        policy([99, 0, 0])
    with pytest.raises(ValueError, match="shape"):
        policy([0, 0])


class FakeNode:
    """What the node uses of rclpy. `hear` delivers a message, and `sent` keeps those published."""

    def __init__(self, name):
        self.hear, self.sent = {}, defaultdict(list)

    def create_publisher(self, kind, topic, quality):
        return SimpleNamespace(publish=lambda message: self.sent[topic].append(message.data))

    def create_subscription(self, kind, topic, callback, quality):
        self.hear[topic] = callback

    def get_logger(self):
        return Mock()


@pytest.mark.parametrize("kind", ["recurrent", "pictures"])
def test_the_node_publishes_the_controllers_actions(directory, kind, monkeypatch):
    messages = dict.fromkeys(("Bool", "Float32MultiArray", "String", "Image"), SimpleNamespace)
    ros = Mock(Node=FakeNode, **messages)
    for name in "rclpy", "rclpy.node", "rclpy.qos", "sensor_msgs.msg", "std_msgs.msg":
        monkeypatch.setitem(sys.modules, name, ros)
    monkeypatch.setitem(sys.modules, "policy_slot", policy_slot)
    manifest = put_in_slot(directory, KINDS[kind]())
    node, ours, expected = (
        load("policy_node").PolicyNode(directory.path),
        Controller(directory.path),
        [],
    )
    for _ in range(2):
        ours.begin_episode()
        for observation, pictures, _ in steps_for(manifest.contract):
            for name, picture in pictures.items():
                height, width, _ = picture.shape
                image = SimpleNamespace(height=height, width=width, step=3 * width, encoding="bgr8")
                image.data = picture[..., ::-1].ravel()
                node.hear[f"/covey/camera/{name}"](image)
            node.hear["/covey/observation"](SimpleNamespace(data=observation.tolist()))
            with suppress(NoActionError):
                expected.append(ours(observation, pictures))
        node.hear["/covey/episode_end"](SimpleNamespace(data="succeeded"))
    np.testing.assert_allclose(node.sent["/covey/action"], expected, atol=1e-6)
    assert sum(node.sent["/covey/outside"]) == 2


def test_its_reports_make_the_service_revert_a_bad_trial(directory):
    for version in 1, 2:
        install(directory, version)
    running = policy_slot.active(directory.path)
    for word in "began", "faulted":
        policy_slot.report(directory.path, running, word)
    Slots(directory.policies).tend(idle=False)
    assert policy_slot.active(directory.path, running).sha256 == sha256(toy_policy(1))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("1.onnx", toy_policy(9), "not the policy that was signed"),
        ("slots.json", b'{"format": 3}', "newer"),
        ("slots.json", b"{", "cannot be read"),
    ],
    ids=["changed", "newer", "torn"],
)
def test_the_slot_reader_refuses_what_it_cannot_trust(directory, name, data, cause):
    install(directory, 1)
    (directory.policies / name).write_bytes(data)
    with pytest.raises(policy_slot.SlotError, match=cause):
        policy_slot.active(directory.path)


def test_bags_are_recorded_only_with_consent(directory):
    def until(happened):
        assert any(happened() or time.sleep(0.02) for _ in range(3000))

    def bags():
        return sorted((directory.path / "bags").glob("*/pid"))

    program = ["sh", "-c", 'mkdir "$0"; echo $$ > "$0/.pid"; mv "$0/.pid" "$0/pid"; exec sleep 99']
    stop, turns = threading.Event(), []
    arguments = directory.path, program, lambda: turns.append(0) or stop.is_set(), 0.3
    (thread := threading.Thread(target=record_bags.record, args=arguments)).start()
    try:
        until(lambda: len(turns) > 1)
        assert bags() == []
        directory.update_state(consent={Purpose.RECORD})
        until(lambda: len(bags()) > 1)
        directory.update_state(consent={Purpose.TRAIN})
        before = len(turns)
        until(lambda: len(turns) > before + 2)
        assert not any(psutil.pid_exists(int(file.read_text())) for file in bags())
    finally:
        stop.set()
        thread.join()


def test_a_wrong_directory_gives_the_usage(tmp_path):
    command = [sys.executable, EXAMPLE / "record_bags.py", tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1 and "record_bags.py ROBOT_DIRECTORY" in ran.stderr


def test_its_topics_import_without_a_map(tmp_path):
    store = get_typestore(Stores.ROS2_HUMBLE)
    made = {name.rpartition("/")[2]: kind for name, kind in store.types.items() if "std_" in name}
    vector = made["Float32MultiArray"](made["MultiArrayLayout"]([], 0), np.ones(2, np.float32))
    texts = made["String"]("c" * 64), made["String"]("failed")
    messages = vector, vector, vector, made["Bool"](True), *texts
    with Writer(tmp_path / "bag", version=8) as bag:
        for second, (topic, message) in enumerate(zip(record_bags.TOPICS, messages, strict=True)):
            assert f'"{topic}"' in (EXAMPLE / "policy_node.py").read_text()
            connection = bag.add_connection(topic, kind := message.__msgtype__, typestore=store)
            bag.write(connection, (second + 1) * 10**9, store.serialize_cdr(message, kind))
    import_log(tmp_path / "bag", tmp_path / "package")
    package = Package(tmp_path / "package")
    widths = {name: extent.width for name, extent in package.channels.items()}
    assert widths == {"observation": 2, "proposed": 2, "action": 2, "operator": 1}
    assert package.markers() == [
        Marker(5, "episode_start", policy_sha256="c" * 64),
        Marker(6, "episode_end", succeeded=False),
    ]

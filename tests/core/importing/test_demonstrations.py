"""What counts as a demonstration, and which datasets fit a contract."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from covey.core.data import episode_builder
from covey.core.episode import ACTION, OBSERVATION, OPERATOR, EpisodeHeader
from covey.core.errors import InputError
from covey.core.importing.importer import opened
from covey.core.importing.lerobot.demonstrations import choose_episodes, read_demonstrations
from covey.core.importing.standard import from_text
from covey.core.package.reader import Package
from covey.core.package.records import Marker
from covey.core.package.writer import PackageWriter
from covey.core.policy.contract import Actuator, Source, Term
from covey.core.signals import JOINT_POSITION, Signal
from covey.core.system.files import parse
from tests.support import CONTRACT, write_dataset

POLICY = "ab" * 32
JOINTS = Source(channel=JOINT_POSITION, transform="joint_offset")
SCALED = tuple(Actuator(name=name, offset=1, scale=0.5) for name in "abc")


def named(folder, state="abc", action="abc", **info):
    """Whatever their order, the columns a, b and c hold the same values."""
    orders = {"observation.state": state, "action": action}
    features = {key: {"names": list(names)} for key, names in orders.items()}
    write_dataset(folder, 3, 5, **{"robot_type": "arm", "features": features} | info)
    for path in folder.glob("data/*/*.parquet"):
        columns = pq.read_table(path).to_pydict()
        for key, names in orders.items():
            if sorted(names) == list("abc"):
                columns[key] = [[row["abc".index(name)] for name in names] for row in columns[key]]
        pq.write_table(pa.table(columns), path)
    return folder


def ids(dataset):
    return [episode.id for episode in dataset.episodes.values()]


@pytest.fixture
def first(tmp_path):
    return read_demonstrations(named(tmp_path / "first"))


@pytest.mark.parametrize("policy", [None, POLICY])
def test_a_header_of_format_1_is_no_demonstration(policy):
    stored = {"format": 1, "started": "2030-01-07T08:00:00Z", "policy_sha256": policy}
    header = parse(EpisodeHeader, json.dumps(stored), "log")
    assert (header.policy_sha256, header.demonstration, header.task) == (policy, False, None)


def test_markers_alone_say_which_episodes_of_a_log_are_demonstrations(tmp_path):
    time_s = np.arange(100) / 10
    seen = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    with PackageWriter(tmp_path / "day") as package:
        package.add(OBSERVATION, Signal(time_s, seen))
        package.add(ACTION, Signal(time_s, seen[:, :2]))
        package.add(OPERATOR, Signal(time_s, np.isin(time_s, [0.5, 3.5])[:, None].astype("f")))
        package.mark(Marker(1, "episode_start"))
        package.mark(Marker(3, "episode_start", policy_sha256=POLICY))
        package.mark(Marker(4.95, "episode_end"))
        package.mark(from_text("/covey/episode_start", 7, "demonstration: Open the door"))
    cut = [
        episode for _, _, episode in episode_builder.episodes(Package(tmp_path / "day"), CONTRACT)
    ]
    assert [(e.kind, e.header.task, e.channels[OPERATOR].sum()) for e in cut] == [
        ("takeover", None, 1),  # before any marker
        ("autonomous", None, 0),  # it names no policy
        ("takeover", None, 1),
        ("autonomous", None, 0),  # between a policy's episodes
        ("demonstration", "Open the door", 30),
    ]


@pytest.mark.parametrize("tasks_file", ["tasks.jsonl", "tasks.parquet"])
def test_tasks_and_successes_are_read_directly_and_through_a_package(tmp_path, tasks_file):
    folder = write_dataset(tmp_path, 3, 10, "v3.0")
    for path in folder.glob("data/*/*.parquet"):
        columns = pq.read_table(path).to_pydict()
        rows = list(zip(columns["episode_index"], columns["frame_index"], strict=True))
        columns |= {"task_index": [number for number, _ in rows]}
        columns |= {"next.success": [row in [(0, 9), (1, 2)] for row in rows]}
        pq.write_table(pa.table(columns), path)
    texts = ["007", " Öffne\ndie Tür "]
    if tasks_file == "tasks.parquet":
        table = pa.table({"task_index": [0, 1], "__index_level_0__": texts})
        pq.write_table(table, folder / "meta" / tasks_file)
    else:
        lines = [json.dumps({"task_index": at, "task": text}) for at, text in enumerate(texts)]
        (folder / "meta" / tasks_file).write_text("\n".join(lines))
    dataset = read_demonstrations(folder)
    with opened(folder) as (package, _):
        packaged = [
            episode for _, _, episode in episode_builder.episodes(package, dataset.contract)
        ]
    for episodes in dataset.episodes.values(), packaged:
        labels = [(episode.header.task, episode.header.succeeded) for episode in episodes]
        assert labels == [("007", True), ("Öffne die Tür", True), (None, False)]
        assert all(e.kind == "demonstration" and e.channels[OPERATOR].all() for e in episodes)


@pytest.mark.parametrize(
    ("text", "cause"), [("[1]", ": not a list of tasks"), ("{}\n\n# note", " line 3: not JSON")]
)
def test_a_damaged_list_of_tasks_is_named(tmp_path, text, cause):
    (write_dataset(tmp_path, 1) / "meta" / "tasks.jsonl").write_text(text)
    with pytest.raises(InputError, match=rf"tasks\.jsonl{cause}"):
        read_demonstrations(tmp_path)


@pytest.mark.parametrize(("state", "action"), [("cab", "cab"), ("abc", "bca"), ("cba", "abc")])
def test_columns_in_another_order_are_matched_by_name(tmp_path, first, state, action):
    folder = named(tmp_path / "other", state, action)
    assert ids(read_demonstrations(folder, first.contract)) == ids(first)
    with opened(folder) as (package, _):
        assert [e.id for _, _, e in episode_builder.episodes(package, first.contract)] == ids(first)


def test_a_policy_whose_state_has_its_own_order_is_given_that_order(tmp_path):
    odd = read_demonstrations(named(tmp_path / "odd", "cab", "abc"))
    for folder in tmp_path / "odd", named(tmp_path / "plain"):
        assert ids(read_demonstrations(folder, odd.contract)) == ids(odd)
    channels = odd.episodes[0].channels
    held = episode_builder.holding(odd.contract, channels[OBSERVATION])
    np.testing.assert_allclose(channels[ACTION], 0.8 * held + 0.2, 1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fps": 10}, "10 frames a second, but the policy runs at 30"),
        ({"robot_type": "leg"}, "robot_type is 'leg', but the policy is for 'arm'"),
        ({"action": "abx"}, "joints x, where the policy has c"),
        ({"features": {}}, "no names, so their order cannot be checked"),
        ({"state": "xyz", "action": "cba"}, "cannot be matched by name"),
        ({"state": "cbx"}, "cannot be matched by name"),
    ],
)
def test_a_dataset_that_does_not_fit_is_stopped(tmp_path, first, changes, cause):
    with pytest.raises(InputError, match=f"other: .*{cause}"):
        read_demonstrations(named(tmp_path / "other", **changes), first.contract)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"actuators": SCALED[:2]}, "action has 3 values, but the policy gives 2"),
        ({"observation": (Term(name="state", size=6),)}, "state has 3 values, but the policy sees"),
        ({"observation": (Term(name="down", size=3, source={"channel": "imu"}),)}, "sees down"),
        ({"actuators": SCALED}, "nothing says whether the dataset's actions are joint targets"),
    ],
)
def test_a_contract_that_the_dataset_cannot_serve_is_stopped(tmp_path, first, changes, cause):
    with pytest.raises(InputError, match=cause):
        read_demonstrations(tmp_path / "first", first.contract.model_copy(update=changes))


def test_joint_positions_and_targets_get_the_actuators_offsets_and_scales(tmp_path, first):
    changes = {"actuators": SCALED, "observation": (Term(name="q", size=3, source=JOINTS),)}
    dataset = read_demonstrations(tmp_path / "first", first.contract.model_copy(update=changes))
    raw, converted = first.episodes[0].channels, dataset.episodes[0].channels
    np.testing.assert_allclose(converted[OBSERVATION], raw[OBSERVATION] - 1, 1e-6)
    np.testing.assert_allclose(converted[ACTION], 2 * (raw[ACTION] - 1), 1e-6)


@pytest.mark.real_data
@pytest.mark.parametrize("name", ["g1_inspire_v21", "so101_v30"])
def test_a_public_dataset_gives_the_same_demonstrations_by_either_way(data, name):
    """They have one budget whether they are imported or watched for."""
    folder = data / "lerobot" / name
    contract = read_demonstrations(folder).contract
    dataset = read_demonstrations(folder, contract)
    with opened(folder) as (package, _):
        packaged = [episode for _, _, episode in episode_builder.episodes(package, contract)]
    assert [(e.id, e.header.task) for e in packaged] == [
        (e.id, e.header.task) for e in dataset.episodes.values()
    ]
    assert all(e.kind == "demonstration" and e.header.task for e in packaged)


def test_episodes_are_chosen_by_number(first):
    assert list(choose_episodes(first, "2, 0-1,1").episodes) == [0, 1, 2]
    for wrong in "", "2-1", "a", "1,", "0-999999999":
        with pytest.raises(InputError, match=r"as in 0-6,9|no episode 3"):
            choose_episodes(first, wrong)

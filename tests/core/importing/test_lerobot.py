import json
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError
from covey.core.importing.lerobot.reader import read_dataset
from tests.support import write_dataset

FIRST = "data/chunk-000/file-000.parquet"


def rewrite(folder, change):
    columns = pq.read_table(folder / FIRST).to_pydict()
    change(columns)
    pq.write_table(pa.table(columns), folder / FIRST)


def test_both_versions_give_the_same_episodes(tmp_path):
    old, new = (read_dataset(write_dataset(tmp_path / v, version=v)) for v in ("v2.1", "v3.0"))
    assert [episode.id for episode in old.episodes.values()] == [
        episode.id for episode in new.episodes.values()
    ]
    assert (len(new.episodes), new.warnings, new.contract.control_hz) == (10, [], 30)
    channels = new.episodes[1].channels
    np.testing.assert_allclose(channels[ACTION], 0.8 * channels[OBSERVATION] + 0.2, 1e-6)


@pytest.mark.parametrize("names", [list("abc"), [list("abc")], {"motors": list("abc")}])
def test_joint_names_are_found_in_every_spelling(tmp_path, names):
    dataset = read_dataset(write_dataset(tmp_path, features={"action": {"names": names}}))
    assert [actuator.name for actuator in dataset.contract.actuators] == list("abc")


def test_wrong_totals_and_missing_videos_are_only_warnings(tmp_path):
    features = {"observation.images.top": {"dtype": "video"}}
    dataset = read_dataset(write_dataset(tmp_path, total_frames=7, features=features))
    assert dataset.warnings == [
        "info.json gives 7 frames, but the data has 300",
        "observation.images.top: its videos are missing",
    ]


def test_shuffled_rows_are_put_in_order_and_broken_ones_left_out(tmp_path):
    tidy = read_dataset(write_dataset(tmp_path)).episodes[0].channels[ACTION]

    def spoil(columns):
        columns["action"][3], columns["action"][5][1] = None, float("nan")
        for values in columns.values():
            values[:] = [*values[::-1], values[0]]

    rewrite(tmp_path, spoil)
    (tmp_path / "data" / "._file-000.parquet").write_text("from a Mac")
    dataset = read_dataset(tmp_path)
    np.testing.assert_equal(dataset.episodes[0].channels[ACTION], np.delete(tidy, [3, 5], axis=0))
    assert dataset.warnings == ["left out 3 frames that repeat another or lack a value"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda columns: columns.pop("action"), "no column action"),
        (lambda columns: columns["action"][4].pop(), "row 4: action has 2 values"),
        (lambda columns: columns.update(action=["up"] * 30), "not a row of numbers"),
        (lambda columns: [row.pop() for row in columns["action"]], "earlier files have"),
    ],
)
def test_a_bad_column_is_named(tmp_path, change, message):
    rewrite(write_dataset(tmp_path), change)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (FIRST, "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (FIRST, "", "not Parquet"),
        ("meta/info.json", "{", "not JSON"),
        ("meta/info.json", '{"fps": 0}', "fps"),
        ("meta/info.json", '{"fps": 1, "codebase_version": "v1.6"}', "convert it"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, text, message):
    (write_dataset(tmp_path) / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_dataset(tmp_path)


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3) | st.just("video"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["action", "names", "dtype"]), inner)
    ),
)


@given(st.sampled_from(["features", "total_frames", "video_path", "robot_type"]), JSON)
def test_any_info_is_read_or_refused(tmp_path, key, value):
    if not (tmp_path / "meta").exists():
        write_dataset(tmp_path, episodes=2)
    (tmp_path / "meta" / "info.json").write_text(json.dumps({"fps": 30, key: value}))
    with suppress(InputError):
        assert len(read_dataset(tmp_path).episodes) == 2

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from covey.core.data.dataset import cut
from covey.core.episode import EpisodeHeader, pack, unpack, unpack_episode
from covey.core.errors import InputError
from covey.core.importing.lerobot import video
from covey.core.importing.lerobot.cameras import with_cameras
from covey.core.importing.lerobot.reader import read_dataset
from covey.core.policy.contract import Camera
from tests.support import write_dataset
from tests.videos import CAMERA, filmed, numbers_shown, write_video

FEATURES = {CAMERA: {"dtype": "video"}}


def shown(folder):
    dataset = with_cameras(read_dataset(folder), folder, [Camera(name=CAMERA, height=8, width=8)])
    reds = {at: made.channels[CAMERA][:, :64].mean(axis=1) for at, made in dataset.episodes.items()}
    return {at: 255 * red / 4 for at, red in reds.items()}, dataset.warnings


def test_each_v3_episode_gets_its_own_stretch_of_the_joined_video(tmp_path):
    write_dataset(tmp_path, episodes=2, version="v3.0", features=FEATURES)
    write_video(tmp_path / f"videos/{CAMERA}/chunk-000/file-000.mp4", range(60))
    places = {"chunk_index": [0, 0], "file_index": [0, 0], "from_timestamp": [0.0, 1.0]}
    table = {"episode_index": [0, 1]} | {f"videos/{CAMERA}/{key}": at for key, at in places.items()}
    (folder := tmp_path / "meta/episodes/chunk-000").mkdir(parents=True)
    pq.write_table(pa.table(table), folder / "file-000.parquet")
    numbers, _ = shown(tmp_path)
    np.testing.assert_allclose([*numbers[0], *numbers[1]], range(60), atol=0.9)


def test_v2_episodes_with_a_missing_short_or_broken_video_are_left_out(tmp_path):
    folder = write_dataset(tmp_path, episodes=4, features=FEATURES) / "videos/chunk-000" / CAMERA
    with pytest.raises(InputError, match="fetch the videos"):
        shown(tmp_path)
    write_video(folder / "episode_000001.mp4", range(30))
    write_video(folder / "episode_000002.mp4", range(20))
    (folder / "episode_000003.mp4").write_text("not a video")
    numbers, warnings = shown(tmp_path)
    assert (list(numbers), warnings[-1]) == (
        [1],
        f"left out 3 episodes without a whole video for {CAMERA}",
    )
    np.testing.assert_allclose(numbers[1], range(30), atol=0.9)


def episode_of(folder, dtype="video", name="top"):
    filmed(write_dataset(folder, episodes=2, frames=60), dtype)
    camera = Camera(name=name, height=6, width=10)
    dataset = with_cameras(read_dataset(folder), folder, [camera])
    assert dataset.contract.cameras == (camera,)
    return dataset.episodes[1]


@pytest.mark.parametrize("dtype", ["video", "image"])
def test_a_cameras_channel_reads_as_an_array_does_also_once_stored_or_sent(tmp_path, dtype):
    episode = episode_of(tmp_path, dtype)
    stored = unpack_episode(pack(episode.header, episode.channels), "log")
    for version in episode, stored, pickle.loads(pickle.dumps(episode)):
        channel = version.channels["top"]
        assert (len(channel), channel.shape, version.id) == (60, (60, 180), episode.id)
        scattered = channel[[58, 3, 58, 40]]
        whole = np.asarray(channel)
        assert whole.dtype == np.float32
        np.testing.assert_allclose(numbers_shown(whole), range(60), atol=0.9)
        np.testing.assert_array_equal(scattered, whole[[58, 3, 58, 40]])
        for rows in -1, slice(50, 5, -7), slice(0), np.arange(60) % 9 == 0, (4, slice(3)), (..., 2):
            np.testing.assert_array_equal(channel[rows], whole[rows], strict=True)
        np.testing.assert_array_equal(2 * channel - channel.mean(), 2 * whole - whole.mean())
        np.testing.assert_array_equal(cut([version], 25)[1].channels["top"], whole[25:50])


def test_only_what_is_read_is_decoded_and_the_cache_keeps_its_bound(tmp_path, monkeypatch):
    scaled, decoded = video.scaled, []
    monkeypatch.setattr(video, "scaled", lambda *given: decoded.append(1) or scaled(*given))
    monkeypatch.setattr(video, "CACHE_BYTES", 10 * 180)
    channel = cut([episode_of(tmp_path)], 60)[0].channels["top"]
    assert not decoded
    assert len(channel[[5, 50]]) == len(channel[[5, 50]]) == len(decoded) == 2
    assert len(channel[10:30]) + len(channel[[5, 50]]) + 2 == len(decoded)


def test_a_camera_that_the_dataset_lacks_or_a_video_that_goes_is_named(tmp_path):
    with pytest.raises(InputError, match=f"camera wrist, and the dataset has {CAMERA}"):
        episode_of(tmp_path / "other", name="wrist")
    channel = episode_of(tmp_path / "data").channels["top"]
    next(tmp_path.glob("data/videos/**/*01.mp4")).write_bytes(b"")
    with pytest.raises(InputError, match=r"episode_000001\.mp4: the picture at 0\.10 s"):
        channel[3]


def test_only_an_episode_may_hold_pictures_so_no_clip_can_carry_them_as_a_channel(tmp_path):
    episode = episode_of(tmp_path)
    with pytest.raises(InputError, match="not a float32 vector"):
        unpack(EpisodeHeader, pack(episode.header, episode.channels), "a clip")

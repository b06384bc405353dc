import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from covey.core.errors import InputError
from covey.core.importing.lerobot.cameras import with_cameras
from covey.core.importing.lerobot.reader import read_dataset
from covey.core.policy.contract import Camera
from tests.support import write_dataset

CAMERA = "observation.images.top"
FEATURES = {CAMERA: {"dtype": "video"}}


def write_video(path, frames):
    """Each picture's grey level is four times its number."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"qp": "0", "g": "12"}, width=32, height=32)
        for number in frames:
            pixels = np.full((32, 32, 3), 4 * number, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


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

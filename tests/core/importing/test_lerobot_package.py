import numpy as np
import pytest

from covey.core.data.episode_builder import episodes
from covey.core.importing.importer import inspect, opened
from covey.core.importing.lerobot.cameras import with_cameras
from covey.core.importing.lerobot.reader import read_dataset
from covey.core.policy.contract import Camera
from tests.support import write_dataset


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_an_import_holds_the_episodes_that_training_reads_directly(tmp_path, version):
    dataset = read_dataset(write_dataset(tmp_path, version=version))
    with opened(tmp_path) as (package, warnings):
        found = [made.id for _, _, made in episodes(package, dataset.contract)]
    assert (found, warnings) == ([episode.id for episode in dataset.episodes.values()], [])


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "counts"), [("g1_inspire_v21", (100, 35_965)), ("so101_v30", (6, 1782))]
)
def test_public_datasets_have_their_counts(data, name, counts):
    found = inspect(data / "lerobot" / name)
    assert (found.format, found.episodes, found.frames) == ("lerobot", *counts)


@pytest.mark.real_data
def test_the_g1s_one_video_lies_over_its_episode(data):
    folder, camera = data / "lerobot/g1_inspire_v21", "observation.images.cam_high"
    dataset = with_cameras(read_dataset(folder), folder, [Camera(name=camera, height=8, width=8)])
    with opened(folder) as (package, _):
        start_s, end_s, _ = list(episodes(package, dataset.contract))[29]
        pictures = package.pictures(0, start_s - 0.01, end_s)
        brightness = [picture.pixels[::4, ::4].mean() / 255 for picture in pictures]
    np.testing.assert_allclose(brightness, dataset.episodes[29].channels[camera].mean(1), atol=0.02)

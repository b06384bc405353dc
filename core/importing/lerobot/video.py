"""Add a camera's pictures to the episodes of a LeRobot dataset."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from covey.core.data.dataset import MAX_VALUES, Dataset
from covey.core.errors import InputError
from covey.core.importing.lerobot.reader import FRAME
from covey.core.values import Array


def with_camera(dataset: Dataset, folder: Path, camera: str, size: int) -> Dataset:
    """The channel `camera` holds RGB pictures [3, size, size] from 0 to 1, flattened.

    Episodes whose video is missing or short are left out.
    """
    places = video_places(folder, camera)
    places = {number: places[number] for number in places if number in dataset.episodes}
    frames = sum(len(dataset.episodes[number].channels[FRAME]) for number in places)
    if frames * 3 * size**2 > MAX_VALUES:
        raise InputError(
            f"{folder}: {frames:,} pictures of {size} pixels pass {MAX_VALUES:,} values; "
            "use a smaller image_size, or a part of the dataset"
        )
    episodes = {}
    for number, (path, start_s) in sorted(places.items()):
        episode = dataset.episodes[number]
        wanted = episode.channels[FRAME][:, 0].astype(int).tolist()
        pictures: dict[int, Array] = {
            frame: picture.reformat(size, size, "rgb24", interpolation="AREA")
            .to_ndarray()
            .transpose(2, 0, 1)
            .ravel()
            for frame, picture in decode(path, start_s, dataset.control_hz, wanted[-1])
        }
        if pictures.keys() >= set(wanted):
            channel = np.stack([pictures[frame] for frame in wanted]) / np.float32(255)
            episodes[number] = replace(episode, channels={**episode.channels, camera: channel})
    if not episodes:
        raise InputError(f"{folder}: no episode has a whole video for {camera}; fetch the videos")
    warnings = list(dataset.warnings)
    if lost := len(dataset.episodes) - len(episodes):
        warnings.append(f"left out {lost} episodes without a whole video for {camera}")
    return replace(dataset, episodes=episodes, warnings=warnings)


def video_places(folder: Path, camera: str) -> dict[int, tuple[Path, float]]:
    """Each episode's file, and where in it the episode starts. Only v3 joins episodes."""
    videos = {
        tuple(map(int, re.findall(r"\d+", f"{path.parent.name} {path.stem}"))): path
        for path in folder.glob("videos/**/*.mp4")
        if camera in path.parts and path.name[0] != "."
    }
    tables = sorted(folder.glob("meta/episodes/*/[!.]*.parquet"))
    if not tables:
        return {numbers[-1]: (path, 0.0) for numbers, path in videos.items() if numbers}
    fields = [
        f"videos/{camera}/{column}" for column in ("chunk_index", "file_index", "from_timestamp")
    ]
    places = {}
    for path in tables:
        try:
            columns = pq.read_table(path, columns=["episode_index", *fields]).to_pydict()
        except pa.ArrowException as error:
            raise InputError(f"{path}: it does not place {camera} ({error})") from None
        for number, chunk, file, start_s in zip(*columns.values(), strict=True):
            if (chunk, file) in videos:
                places[number] = videos[chunk, file], start_s or 0.0
    return places


def decode(
    path: Path, start_s: float, fps: float, last: int
) -> Iterator[tuple[int, av.VideoFrame]]:
    """An episode's pictures with their frame numbers. A damaged video just ends early."""
    try:
        # As MP4 only: a playlist under this name could make FFmpeg open other files or hosts.
        with av.open(str(path.absolute()), "r", format="mp4") as container:
            container.seek(int(start_s * av.time_base))
            for picture in container.decode(video=0):
                if (frame := round((picture.time - start_s) * fps)) > last:
                    break
                if frame >= 0:
                    yield frame, picture
    except (av.FFmpegError, IndexError):
        return

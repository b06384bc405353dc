"""Give the episodes of a LeRobot dataset a channel for each camera. The pictures stay on disk."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from covey.core.data.columns import camera_named
from covey.core.data.dataset import Dataset
from covey.core.errors import InputError, prefixed
from covey.core.importing.lerobot import reader
from covey.core.importing.lerobot.video import VideoSource, video_places
from covey.core.pictures import PictureSource, from_file, picture_channel, scaled
from covey.core.policy.contract import Camera
from covey.core.values import Array

_BATCH_ROWS = 32


def with_cameras(dataset: Dataset, folder: Path, cameras: Sequence[Camera]) -> Dataset:
    """Add each camera's pictures, scaled to its size. Episodes that lack some are left out."""
    info = reader.read_info(folder)
    for camera in cameras:
        with prefixed(folder):
            key = camera_named(camera.name, info.cameras)
        frames = {
            number: episode.channels[reader.FRAME][:, 0].astype(int)
            for number, episode in dataset.episodes.items()
        }
        episodes = {}
        for number, source in _sources(folder, info, key, camera, frames):
            episode, channel = dataset.episodes[number], picture_channel(source, frames[number])
            episodes[number] = replace(episode, channels={**episode.channels, camera.name: channel})
        if not episodes:
            raise InputError(f"{folder}: no episode has a whole video for {key}; fetch the videos")
        warnings = list(dataset.warnings)
        if lost := len(dataset.episodes) - len(episodes):
            warnings.append(f"left out {lost} episodes without a whole video for {key}")
        dataset = replace(dataset, episodes=episodes, warnings=warnings)
    return replace(dataset, cameras=(*dataset.cameras, *cameras))


def _sources(
    folder: Path, info: reader.Info, key: str, camera: Camera, frames: dict[int, Array]
) -> Iterator[tuple[int, PictureSource]]:
    """The pictures of each episode that has all of its `frames`."""
    if info.features[key].dtype == "image":
        rows = _image_rows(folder, key)
        for number in frames:
            if rows[number].keys() >= set(frames[number].tolist()):
                yield number, _ImageSource(camera, key, rows[number])
        return
    places = video_places(folder, key)
    for number in sorted(frames.keys() & places.keys()):
        source = VideoSource(camera, *places[number], info.fps, int(frames[number][-1]))
        if source.has(frames[number].tolist()):
            yield number, source


def every_image(folder: Path, key: str) -> Iterator[tuple[int, int, Array]]:
    """Each picture that the tables hold, at its own size, after its episode and frame."""
    for number, rows in sorted(_image_rows(folder, key).items()):
        frames = sorted(rows)
        for frame, pixels in zip(frames, _images(key, map(rows.__getitem__, frames)), strict=True):
            yield number, frame, pixels


def _image_rows(folder: Path, key: str) -> dict[int, dict[int, tuple[Path, int]]]:
    """By episode and frame, the data file and the row that hold a picture."""
    rows = defaultdict[int, dict[int, tuple[Path, int]]](dict)
    for path in reader.data_files(folder):
        if key in pq.read_schema(path).names:
            numbers, order, _, _ = reader.read_file(path)
            for row, (number, frame) in enumerate(zip(numbers, order, strict=True)):
                rows[int(number)].setdefault(int(frame), (path.absolute(), row))
    return rows


class _ImageSource(PictureSource):
    """A dataset without video holds each picture in its table, as a PNG or a JPEG."""

    def __init__(self, camera: Camera, key: str, rows: dict[int, tuple[Path, int]]) -> None:
        super().__init__(camera)
        self._key, self._rows = key, rows

    def pixels(self, numbers: Sequence[int]) -> Iterator[Array]:
        images = _images(self._key, map(self._rows.__getitem__, numbers))
        return (scaled(pixels, self.camera) for pixels in images)


def _images(key: str, places: Iterable[tuple[Path, int]]) -> Iterator[Array]:
    for path, in_file in groupby(places, lambda place: place[0]):
        for data in _image_files(path, key, [row for _, row in in_file]):
            yield from_file(data, f"{path}: {key}")


def _image_files(path: Path, key: str, rows: Sequence[int]) -> Iterator[bytes]:
    """The pictures in these rows of a data file. Rising rows take one pass."""
    first, end = 0, 0
    try:
        file = pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        for index, row in enumerate(rows):
            if not index or row < first:
                batches, end = _batches_from(file, key, row)
            while row >= end:
                column = next(batches).column(0)
                first, end = end, end + len(column)
            yield column[row - first]["bytes"].as_py() or b""
    except (pa.ArrowException, OSError, KeyError, TypeError, StopIteration) as error:
        raise InputError(f"{path}: {key} holds no pictures ({error}); fetch it again") from None


def _batches_from(file: pq.ParquetFile, key: str, row: int) -> tuple[Iterator[pa.RecordBatch], int]:
    """From the row group that holds a row, with the number of that group's first row."""
    group, first = 0, 0
    while row >= first + (count := file.metadata.row_group(group).num_rows):
        group, first = group + 1, first + count
    groups = range(group, file.num_row_groups)
    return file.iter_batches(_BATCH_ROWS, groups, [key], use_threads=False), first

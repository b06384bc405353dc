"""Find an episode in a LeRobot dataset's videos, and decode the pictures that are wanted."""

import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from covey.core.errors import InputError
from covey.core.pictures import PictureSource, scaled, to_jpeg
from covey.core.policy.contract import Camera
from covey.core.values import Array

CACHE_BYTES = 2**27  # of decoded pictures, over all videos
_READ_AHEAD = 32  # pictures. Whoever reads one row at a time will want the next
_SEEK_FRAMES = 30  # a longer gap is jumped, and a shorter one decoded


class _Cache:
    """The pictures that were used last."""

    def __init__(self) -> None:
        self._pictures: OrderedDict[tuple[object, int], Array] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, video: object, number: int) -> Array | None:
        with self._lock:
            if (pixels := self._pictures.get((video, number))) is not None:
                self._pictures.move_to_end((video, number))
            return pixels

    def put(self, video: object, number: int, pixels: Array) -> None:
        with self._lock:
            if (video, number) not in self._pictures:
                self._pictures[video, number] = pixels
                self._bytes += pixels.nbytes
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._pictures.popitem(last=False)[1].nbytes


_cache = _Cache()


class VideoSource(PictureSource):
    """One episode's stretch of a video. Its pictures are numbered from `start_s`."""

    def __init__(self, camera: Camera, path: Path, start_s: float, fps: float, last: int) -> None:
        super().__init__(camera)
        self._path, self._start_s, self._fps, self._last = path.absolute(), start_s, fps, last

    def has(self, numbers: Sequence[int]) -> bool:
        """Whether the video lists all these pictures. It decodes none."""
        missing = set(numbers)
        with suppress(av.FFmpegError, IndexError), _opened(self._path) as container:
            container.seek(int(self._start_s * av.time_base))
            for packet in container.demux(video=0):
                if packet.pts is not None and packet.time_base and not packet.is_corrupt:
                    number = self._number(float(packet.pts * packet.time_base))
                    missing.discard(number)
                    if not missing or number > self._last + _SEEK_FRAMES:
                        break
        return not missing

    def pixels(self, numbers: Sequence[int]) -> Iterator[Array]:
        cached = {number: _cache.get(self, number) for number in numbers}
        wanted = [number for number in numbers if cached[number] is None]
        ahead = range(0)
        if len(numbers) == len(wanted) == 1:
            ahead = range(wanted[0] + 1, min(wanted[0] + _READ_AHEAD, self._last + 1))
        decoded = self._decode([*wanted, *ahead])
        for number in numbers:
            if (pixels := cached[number]) is None:
                _cache.put(self, number, pixels := next(decoded))
            yield pixels
        with suppress(InputError):  # nobody has asked for these yet
            for number, pixels in zip(ahead, decoded, strict=True):
                _cache.put(self, number, pixels)

    def jpegs(self, numbers: Sequence[int]) -> Iterator[bytes]:
        """They are read once, to be stored, so they pass the cache by."""
        return (to_jpeg(pixels, self.camera) for pixels in self._decode(numbers))

    def _decode(self, numbers: Sequence[int]) -> Iterator[Array]:
        if not numbers:
            return
        number, reached, reformatter = numbers[0], -np.inf, VideoReformatter()
        try:
            with _opened(self._path) as container:
                for number in numbers:
                    if number - reached > _SEEK_FRAMES:
                        container.seek(int((self._start_s + number / self._fps) * av.time_base))
                        frames = container.decode(video=0)
                    while reached != number:
                        if (reached := self._number((frame := next(frames)).time)) > number:
                            raise StopIteration
                    pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
                    yield scaled(pixels, self.camera)
        except (av.FFmpegError, IndexError, StopIteration):
            raise InputError(
                f"{self._path}: the picture at {self._start_s + number / self._fps:.2f} s is "
                "damaged or missing; fetch the video again"
            ) from None

    def _number(self, time_s: float) -> int:
        return round((time_s - self._start_s) * self._fps)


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
        with _opened(path) as container:
            container.seek(int(start_s * av.time_base))
            for picture in container.decode(video=0):
                if (frame := round((picture.time - start_s) * fps)) > last:
                    break
                if frame >= 0:
                    yield frame, picture
    except (av.FFmpegError, IndexError):
        return


def _opened(path: Path) -> InputContainer:
    """As MP4 only: a playlist under this name could make FFmpeg open other files or hosts."""
    return av.open(str(path.absolute()), "r", format="mp4")

"""H.264, encoded once: the journal holds its frames, and a finish puts them into an MP4."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain, dropwhile
from pathlib import Path

import av
import numpy as np
from av.video.frame import PictureType
from av.video.reformatter import VideoReformatter

from covey.core.package.records import Picture
from covey.core.values import Array

TICKS_HZ = 10_000  # an MP4 frame lasts at most 2**31 ticks, and a gap may be a whole day
KEY_FRAME_S = 1.0  # no frame is further than this from the one where decoding can start

_TICK_S = Fraction(1, TICKS_HZ)
_START_CODE = b"\0\0\0\1"


@dataclass(frozen=True)
class EncodedFrame:
    time_s: float
    data: bytes  # in the form of Annex B

    @property
    def is_key(self) -> bool:
        """Key frames, and only they, start with a sequence parameter set."""
        return self.data[len(_START_CODE)] & 0x1F == 7


def on_tick(time_s: float) -> float:
    return round(time_s * TICKS_HZ) / TICKS_HZ


class Encoder:
    """Holds no frame back. A picture of another size is scaled."""

    def __init__(self, width: int, height: int) -> None:
        self._size, self._key_s, self._count = (height, width), -np.inf, 0
        self._reformatter = VideoReformatter()
        self._codec = codec = av.VideoCodecContext.create("libx264", "w")
        codec.width, codec.height = width + width % 2, height + height % 2
        codec.pix_fmt, codec.thread_count = "yuv420p", 1
        codec.time_base, codec.framerate = Fraction(1, 30), Fraction(30)
        codec.options = {"preset": "ultrafast", "tune": "zerolatency", "forced-idr": "1"}

    def encode(self, time_s: float, pixels: Array) -> EncodedFrame:
        (height, width), codec = self._size, self._codec
        if pixels.shape[:2] == self._size and (height % 2 or width % 2):
            pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(pixels), "rgb24")
        frame = self._reformatter.reformat(frame, codec.width, codec.height, "yuv420p")
        frame.pts, frame.pict_type = self._count, PictureType.NONE
        if time_s - self._key_s >= KEY_FRAME_S:
            frame.pict_type, self._key_s = PictureType.I, time_s
        self._count += 1
        return EncodedFrame(time_s, b"".join(map(bytes, codec.encode(frame))))


def decode(
    frames: Iterable[EncodedFrame], width: int, height: int, start_s: float
) -> Iterator[Picture]:
    codec, reformatter = av.VideoCodecContext.create("h264", "r"), VideoReformatter()
    codec.thread_count = 1
    for frame in dropwhile(lambda frame: not frame.is_key, frames):
        for picture in codec.decode(av.Packet(frame.data)):
            if frame.time_s >= start_s:
                pixels = reformatter.reformat(picture, format="rgb24").to_ndarray()
                yield Picture(frame.time_s, pixels[:height, :width].copy())


def write(path: Path, frames: Iterator[EncodedFrame], origin_s: float) -> None:
    """The video's own times count from `origin_s`."""
    if (first := next(dropwhile(lambda frame: not frame.is_key, frames), None)) is None:
        raise ValueError("no key frame is left")
    options = {"video_track_timescale": str(TICKS_HZ), "movie_timescale": str(TICKS_HZ)}
    with (
        av.open(io.BytesIO(first.data), "r", format="h264") as sample,
        av.open(str(path.absolute()), "w", format="mp4", options=options) as container,
    ):
        stream = container.add_stream_from_template(sample.streams.video[0])
        stream.time_base = _TICK_S
        for frame in chain([first], frames):
            packet = av.Packet(frame.data)
            packet.pts = packet.dts = round((frame.time_s - origin_s) * TICKS_HZ)
            packet.stream, packet.time_base, packet.is_keyframe = stream, _TICK_S, frame.is_key
            packet.duration = TICKS_HZ // 30  # the muxer keeps it only for the last frame
            container.mux(packet)


def read(path: Path, origin_s: float, start_s: float, end_s: float) -> Iterator[EncodedFrame]:
    # As MP4 only: a playlist under this name could make FFmpeg open other files or hosts.
    with av.open(str(path.absolute()), "r", format="mp4") as container:
        if start_s > origin_s:
            container.seek(int((start_s - origin_s) * av.time_base))
        for packet in container.demux(video=0):
            if packet.pts is None:
                continue
            if (time_s := on_tick(origin_s + packet.pts / TICKS_HZ)) >= end_s:
                return
            if time_s >= start_s:
                yield EncodedFrame(time_s, _annex_b(bytes(packet)))


def _annex_b(sample: bytes) -> bytes:
    """In an MP4, each unit's length stands where its start code was."""
    data, offset = bytearray(sample), 0
    while offset < len(data):
        size = int.from_bytes(data[offset : offset + 4])
        data[offset : offset + 4] = _START_CODE
        offset += 4 + size
    return bytes(data)

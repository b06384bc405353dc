"""Read and write pictures and video. Only pixels and their times pass through."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Literal

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from PIL import Image, ImageOps, UnidentifiedImageError

from covey.core.errors import InputError
from covey.core.system.files import staged
from covey.core.values import Array

PICTURE_SUFFIXES = ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"
MAX_PIXELS = 2**26
MAX_VIDEO_SIDE = 8192
TICK_S = Fraction(1, 90_000)

_PICTURES = "JPEG", "PNG", "WEBP", "BMP", "TIFF", "PPM", "AVIF"
# No playlists: one could make FFmpeg open other files or hosts.
_CONTAINERS = (
    "mov,matroska,avi,mpegts,mpeg,flv,asf,ivf,h264,hevc,obu,gif,yuv4mpegpipe,"
    "ogg,wav,w64,flac,mp3,aac,aiff,au,caf,amr"
)


@dataclass(frozen=True)
class Frame:
    time_s: float
    pixels: Array  # upright RGB [h, w, 3], uint8


def kind(path: Path) -> Literal["picture", "video", "audio"]:
    """By content, not by name. Cover art does not make a video."""
    try:
        with _open_picture(path):
            return "picture"
    except UnidentifiedImageError:
        pass
    with _open(path) as container:
        if _moving(container):
            return "video"
        if container.streams.audio:
            return "audio"
    raise InputError(f"{path}: it holds neither video nor audio; name another file")


def read_picture(path: Path) -> Array:
    with _open_picture(path) as stored:
        try:
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith("I"):  # 16 bits, which Pillow would clip
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return np.asarray(picture.convert("RGB"))
        except (OSError, SyntaxError, ValueError) as error:
            raise _damaged(path, error) from None


def write_picture(pixels: Array, out: Path) -> None:
    with staged(out) as partial:
        Image.fromarray(pixels).save(partial, quality=92)


def count_frames(path: Path) -> int:
    with _open(path) as container:
        return sum(packet.size > 0 for packet in container.demux(_moving(container)[0]))


def read_video(path: Path) -> Iterator[Frame]:
    """The first video stream, turned as a player would turn it."""
    with _open(path) as container:
        if not (streams := _moving(container)):
            raise InputError(f"{path}: it holds no video; name another file")
        step_s = 1 / float(streams[0].guessed_rate or 30)
        time_s = shift_s = None
        for frame in container.decode(streams[0]):
            if time_s is None or shift_s is None:
                time_s, shift_s = 0.0, -(frame.time or 0.0)
            elif frame.pts is None:
                time_s += step_s
            else:
                if frame.time + shift_s < time_s:  # recordings joined end to end
                    shift_s = time_s + step_s - frame.time
                time_s = frame.time + shift_s
            pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            yield Frame(time_s, np.ascontiguousarray(pixels))
        if time_s is None:
            raise InputError(f"{path}: no frame can be decoded; copy the file again")


def write_video(frames: Iterable[Frame], out: Path, threads: int = 1) -> None:
    """H.264 in MP4, with times from zero. An odd side gains one pixel, as H.264 needs."""
    frames = iter(frames)
    options = {"fflags": "+bitexact", "movflags": "+faststart"}
    with staged(out) as partial, av.open(str(partial), "w", "mp4", options) as container:
        if (first := next(frames, None)) is None:
            raise InputError(f"{out}: there are no frames to write")
        height, width = first.pixels.shape[:2]
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "bf": "0"})
        stream.height, stream.width = height + height % 2, width + width % 2
        stream.time_base = stream.codec_context.time_base = TICK_S
        stream.codec_context.thread_count = threads
        ticks, step = -1, round(1 / TICK_S / 30)

        def encode(picture: av.VideoFrame | None) -> None:
            for packet in stream.encode(picture):
                packet.duration = step  # players drop a last frame that has none
                container.mux(packet)

        for frame in chain([first], frames):
            pixels = frame.pixels
            if height % 2 or width % 2:
                pixels = np.pad(pixels, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
            picture = av.VideoFrame.from_ndarray(pixels, "rgb24")
            now = max(ticks + 1, round((frame.time_s - first.time_s) / TICK_S))
            ticks, step = now, now - ticks if now else step
            picture.pts, picture.time_base = ticks, TICK_S
            encode(picture)
        encode(None)


def checked(frames: Iterable[Frame]) -> Iterator[Frame]:
    """In order of time, and all of the first one's size."""
    last_s, size = -math.inf, None
    for number, frame in enumerate(frames):
        pixels = frame.pixels
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
            raise InputError(f"frame {number}: {pixels.dtype} {pixels.shape}; give uint8 (h, w, 3)")
        if max(pixels.shape) > MAX_VIDEO_SIDE:
            raise InputError(
                f"frame {number}: a side passes {MAX_VIDEO_SIDE} pixels; scale it down"
            )
        if not math.isfinite(frame.time_s) or frame.time_s < last_s:
            raise InputError(f"frame {number}: its time is {frame.time_s}; give rising times")
        last_s, size = frame.time_s, size or (pixels.shape[1], pixels.shape[0])
        if pixels.shape[1::-1] != size:
            pixels = np.asarray(Image.fromarray(pixels).resize(size))
        yield Frame(last_s, pixels.copy())  # a camera driver may reuse its buffer


@contextmanager
def _open_picture(path: Path) -> Iterator[Image.Image]:
    too_large = InputError(f"{path}: larger than {MAX_PIXELS:,} pixels; scale it down")
    with path.open("rb") as file:
        try:
            picture = Image.open(file, formats=_PICTURES)
        except Image.DecompressionBombError:
            raise too_large from None
        except UnidentifiedImageError:
            raise
        except (OSError, ValueError) as error:
            raise _damaged(path, error) from None
        if picture.width * picture.height > MAX_PIXELS:
            raise too_large
        yield picture


@contextmanager
def _open(path: Path) -> Iterator[InputContainer]:
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    try:
        with av.open(
            str(path.absolute()), "r", container_options=options, metadata_errors="ignore"
        ) as container:
            yield container
    except av.FFmpegError as error:
        raise InputError(
            f"{path}: not a whole video, picture or recording ({error.strerror}); "
            "give a file such as MP4, MKV, JPEG, PNG, WAV or Opus"
        ) from None


def _moving(container: InputContainer) -> list[av.VideoStream]:
    streams = container.streams.video
    return [stream for stream in streams if not stream.disposition & Disposition.attached_pic]


def _damaged(path: Path, error: Exception) -> InputError:
    return InputError(f"{path}: the picture is damaged ({error}); save it again")

"""Add to a package, in bounded memory."""

import math
import os
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import TypeAdapter, ValidationError

from covey.core.errors import InputError
from covey.core.package import audio, journal, lists, tables, video
from covey.core.package.finishing import finish, save_manifest
from covey.core.package.journal import Appender, JournalRecord
from covey.core.package.manifest import (
    CAMERA,
    CHANNEL,
    CLOUDS,
    COMMANDS,
    MARKERS,
    SOUND,
    PackageManifest,
    StreamSpan,
)
from covey.core.package.reader import Snapshot, is_package
from covey.core.package.records import Cloud, Command, Marker, Picture
from covey.core.signals import Signal
from covey.core.system import locks
from covey.core.system.files import make_folder, sync_folder
from covey.core.values import Array, Name, describe

FLUSH_S = 0.5
MAX_WIDTH = 2**16
MAX_SIDE = 8192  # pixels
MAX_POINTS = 2**22

_BLOCK_BYTES = 2**20
_BUFFER_BYTES = 2**22
_NAME = TypeAdapter[str](Name)


class PackageWriter:
    """Writes a new package, or adds to one. Use it to convert logs; a robot uses `Recorder`.

    Times must rise within each channel and camera. Each camera may have its own thread, beside one
    for everything else. Raises `InputError` if `path` holds something else or is being written, and
    for values of the wrong shape or out of order.

        with PackageWriter(Path("walk")) as writer:
            writer.add("joint_position_rad", Signal(time_s, positions))
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        if path.exists() and not is_package(path) and not _is_blank(path):
            raise InputError(f"{path}: already in use; name a package, or a new or empty folder")
        make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        if (lock := locks.claim(path, timeout_s=2)) is None:
            raise InputError(f"{path}: another recorder is writing it; stop that one first")
        try:
            if not is_package(path):
                path.chmod(0o700)
                save_manifest(path, PackageManifest())
            (path / journal.JOURNAL).mkdir(0o700, exist_ok=True)
            sync_folder(path)
            sync_folder(path.parent)
            before = Snapshot(path)
            self._segment = Appender(path, before.last_number + 1)
        except BaseException:
            os.close(lock)
            raise
        self._lock: int | None = lock
        self._last_s = {stream: span.end_s for stream, span in before.spans.items()}
        self._sizes = {stream: (span.width, span.height) for stream, span in before.spans.items()}
        self._signals = defaultdict[str, list[Signal]](list)
        self._entries = defaultdict[str, list[Marker | Command]](list)
        self._buffered_bytes, self._flushed_s = 0, time.monotonic()
        self._encoders: dict[str, video.Encoder] = {}
        self._microphone, self._appending = audio.Microphone(), threading.RLock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abandon()

    @property
    def is_erased(self) -> bool:
        return self._segment.is_deleted

    def last_s(self, channel: str) -> float:
        return self._last_s.get(CHANNEL + channel, -math.inf)

    def add(self, channel: str, signal: Signal) -> None:
        """Append rows to a channel: times [rows], and values [rows, width] of its usual width."""
        stream, times = CHANNEL + channel, np.array(signal.time_s, "<f8")
        values = np.array(signal.values, "<f4", order="C")
        if stream not in self._sizes:
            _check_name(channel)
        if times.ndim != 1 or values.ndim != 2 or len(values) != len(times):
            raise InputError(
                f"{channel}: give times [rows] and values [rows, width], "
                f"not {list(times.shape)} and {list(values.shape)}"
            )
        if not len(times):
            return
        if not 1 <= (width := values.shape[1]) <= MAX_WIDTH:
            raise InputError(f"{channel}: a row holds 1 to {MAX_WIDTH:,} values, not {width:,}")
        if (known := self._sizes.get(stream, (width, 0))[0]) != width:
            raise InputError(f"{channel}: its rows in {self.path} hold {known} values, not {width}")
        if not np.isfinite(times).all() or (times[1:] <= times[:-1]).any():
            raise InputError(f"{channel}: its times must be finite and must rise; sort the rows")
        self._advance(stream, times[0], times[-1])
        self._sizes[stream] = width, 0
        self._signals[stream].append(Signal(times, values))
        self._count_buffered(times.nbytes + values.nbytes + 300)

    def mark(self, marker: Marker) -> None:
        self._add_entry(MARKERS, Marker, marker)

    def command(self, command: Command) -> None:
        """Append a command from a teleoperator, the autonomy stack or the policy."""
        self._add_entry(COMMANDS, Command, command)

    def picture(self, camera: int, picture: Picture) -> None:
        """Append an RGB frame, timed to 0.1 ms. A camera's first frame sets the size of all."""
        stream, pixels = f"{CAMERA}{camera}", picture.pixels
        if not str(camera).isdecimal() or not 0 <= camera < 100:
            raise InputError(f"cameras are numbered from 0 to 99, not {camera!r}")
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
            raise InputError(
                f"camera {camera}: give RGB pixels as uint8 [height, width, 3], "
                f"not {pixels.dtype} {list(pixels.shape)}"
            )
        if not all(2 <= side <= MAX_SIDE for side in pixels.shape[:2]):
            raise InputError(f"camera {camera}: each side has 2 to {MAX_SIDE:,} pixels")
        time_s = video.on_tick(picture.time_s) if math.isfinite(picture.time_s) else math.nan
        self._advance(stream, time_s, time_s)
        width, height = self._sizes.setdefault(stream, (pixels.shape[1], pixels.shape[0]))
        # Taken out while in use: after a frame is lost, the next must be a key frame.
        encoder = self._encoders.pop(stream, None) or video.Encoder(width, height)
        span = StreamSpan(rows=1, start_s=time_s, end_s=time_s, width=width, height=height)
        self._append(JournalRecord(stream, span, encoder.encode(time_s, pixels).data))
        self._encoders[stream] = encoder

    def sound(self, time_s: float, samples: Array, rate_hz: float) -> None:
        """`samples` are [n] or [n, microphones], int16 or from -1 to 1, and begin at `time_s`."""
        if samples.ndim not in (1, 2) or not (
            samples.dtype == np.int16 or samples.dtype.kind == "f"
        ):
            raise InputError(
                "give sound as int16 or floats, [n] or [n, microphones], "
                f"not {samples.dtype} {list(samples.shape)}"
            )
        if not 1000 <= rate_hz <= 384_000 or not math.isfinite(time_s):
            raise InputError(
                f"sound needs a time and a rate from 1,000 to 384,000 Hz, not {time_s}, {rate_hz}"
            )
        if samples.size:
            mono = samples.reshape(len(samples), -1).mean(axis=1, dtype=np.float32)
            mono = np.nan_to_num(mono / 2**15 if samples.dtype == np.int16 else mono).clip(-1, 1)
            for start in range(0, len(mono), step := 10 * round(rate_hz)):
                block = mono[start : start + step]
                self._append_sound(
                    self._microphone.hear(time_s + start / rate_hz, block, round(rate_hz))
                )
            self._count_buffered(0)

    def cloud(self, cloud: Cloud) -> None:
        points = np.asarray(cloud.points, "<f4")
        if points.ndim != 2 or points.shape[1] != 3 or len(points) > MAX_POINTS:
            raise InputError(
                f"give up to {MAX_POINTS:,} points as [n, 3], not {list(points.shape)}"
            )
        self._advance(CLOUDS, cloud.time_s, cloud.time_s)
        span = StreamSpan(rows=1, start_s=cloud.time_s, end_s=cloud.time_s)
        self._append(JournalRecord(CLOUDS, span, points.tobytes()))
        self._count_buffered(0)

    def flush(self) -> None:
        """Put everything so far on the disk, where readers see it."""
        self._write_buffered()
        with self._appending:
            self._segment.sync()
        self._flushed_s = time.monotonic()

    def release(self) -> None:
        """End the session, and leave the package unfinished. This is quick."""
        if self._lock is not None:
            try:
                self._append_sound(self._microphone.end())
                self.flush()
            finally:
                self.abandon()

    def abandon(self) -> None:
        """End the session without what has not been flushed."""
        if (lock := self._lock) is not None:
            self._lock = None
            self._segment.close()
            os.close(lock)

    def close(self) -> None:
        """End the session, and write the named files."""
        if self._lock is not None:
            self.release()
            finish(self.path)

    def _add_entry(self, stream: str, kind: type[lists.R], entry: lists.R) -> None:
        try:
            entry = lists.checked(kind, vars(entry))
        except ValueError as error:
            cause = describe(error) if isinstance(error, ValidationError) else error
            raise InputError(f"not a {kind.__name__.lower()}: {cause}") from None
        self._entries[stream].append(entry)
        self._count_buffered(len(entry.text) + 1000)

    def _advance(self, stream: str, start_s: float, end_s: float) -> None:
        if not (last_s := self._last_s.get(stream, -math.inf)) < start_s < math.inf:
            raise InputError(f"{stream}: times must rise, but {start_s} follows {last_s}")
        self._last_s[stream] = float(end_s)

    def _append_sound(self, heard: list[audio.Heard]) -> None:
        for time_s, samples in heard:
            end_s = time_s + len(samples) / audio.RATE_HZ
            span = StreamSpan(rows=len(samples), start_s=time_s, end_s=end_s)
            self._append(JournalRecord(SOUND, span, samples.astype("<i2").tobytes()))

    def _count_buffered(self, size: int) -> None:
        self._require_open()
        self._buffered_bytes += size
        if time.monotonic() - self._flushed_s >= FLUSH_S:
            self.flush()
        elif self._buffered_bytes >= _BUFFER_BYTES:
            self._write_buffered()

    def _write_buffered(self) -> None:
        self._buffered_bytes = 0
        while self._signals:
            stream, signals = self._signals.popitem()
            all_times = np.concatenate([signal.time_s for signal in signals])
            all_values = np.concatenate([signal.values for signal in signals])
            width = all_values.shape[1]
            for start in range(0, len(all_times), step := _BLOCK_BYTES // (8 + 4 * width)):
                times, values = all_times[start : start + step], all_values[start : start + step]
                span = StreamSpan(rows=len(times), start_s=times[0], end_s=times[-1], width=width)
                self._append(JournalRecord(stream, span, times.tobytes() + values.tobytes()))
        while self._entries:
            stream, entries = self._entries.popitem()
            moments = [entry.time_s for entry in entries]
            span = StreamSpan(rows=len(entries), start_s=min(moments), end_s=max(moments))
            self._append(JournalRecord(stream, span, lists.encode(entries)))

    def _append(self, record: JournalRecord) -> None:
        with self._appending:
            self._require_open()
            if (full := self._segment).size >= journal.SEGMENT_BYTES:
                if full.is_deleted:
                    raise FileNotFoundError(f"{self.path}: erased")
                self._segment = Appender(self.path, full.number + 1)
                full.close()
            self._segment.append(record)

    def _require_open(self) -> None:
        if self._lock is None:
            raise InputError(f"{self.path}: this writer is closed; make another")


def _is_blank(path: Path) -> bool:
    """A cut while the first manifest was being saved leaves a hidden file."""
    return path.is_dir() and all(child.name.startswith(".") for child in path.iterdir())


def _check_name(channel: str) -> None:
    try:
        _NAME.validate_python(channel)
    except ValidationError as error:
        raise InputError(f"channel {channel!r}: {describe(error)}") from None
    if channel == tables.TIME:
        raise InputError(f"a channel cannot be called {tables.TIME}; choose another name")

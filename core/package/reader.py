"""Read a package, whether it is finished, being recorded or cut off. Reading changes nothing."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
import pyarrow as pa

from covey.core.errors import InputError
from covey.core.package import audio, journal, lists, tables, video
from covey.core.package.manifest import (
    CAMERA,
    CHANNEL,
    CLOUDS,
    COMMANDS,
    MANIFEST,
    MARKERS,
    SOUND,
    STAGED,
    StreamSpan,
    file_of,
    read_manifest,
)
from covey.core.package.records import Cloud, Command, Marker, Picture
from covey.core.signals import Extent, Signal
from covey.core.values import Array

T = TypeVar("T")

MAX_SOUND_S = 3600.0  # at once


def is_package(path: Path) -> bool:
    return (path / MANIFEST).is_file()


class _SupersededError(Exception):
    """A finish moved the journal into the named files while they were being read."""


class Snapshot:
    """The named files and the segments that follow them, at one moment."""

    def __init__(self, path: Path, last_segment: float = math.inf) -> None:
        self.path, self.damage = path, dict[str, None]()
        while True:
            numbers = journal.numbers(path)  # first, for a finish removes them last
            self.manifest = read_manifest(path)
            self.last_number = max([self.manifest.through, *numbers])
            wanted = [
                number for number in numbers if self.manifest.through < number <= last_segment
            ]
            try:
                self.segments = [journal.JournalSegment(path, number) for number in wanted]
                break
            except FileNotFoundError:
                if journal.numbers(path) == numbers:
                    raise
        self.spans: dict[str, StreamSpan] = dict(self.manifest.streams)
        for segment in self.segments:
            for stream, span in segment.spans.items():
                self.spans[stream] = self.spans[stream].join(span) if stream in self.spans else span

    def file(self, stream: str) -> Path:
        staged = self.path / STAGED / file_of(stream)
        counts = is_package(self.path / STAGED) and staged.exists()
        return staged if counts else self.path / file_of(stream)

    def blocks(self, name: str, start_s: float, end_s: float) -> Iterator[Signal]:
        stream = CHANNEL + name
        yield from self._from_file(
            stream, start_s, end_s, lambda path: tables.read_channel(path, name, start_s, end_s)
        )
        for record in self._records(stream, start_s, end_s):
            rows, data = record.span.rows, bytearray(record.data)
            times = np.frombuffer(data, "<f8", rows)
            values = np.frombuffer(data, "<f4", offset=8 * rows)
            first, last = times.searchsorted([start_s, end_s])
            if first < last:
                yield Signal(times[first:last], values.reshape(rows, -1)[first:last])

    def markers(self) -> Iterator[Marker]:
        yield from self._from_file(MARKERS, -math.inf, math.inf, lists.read_markers)
        for record in self._records(MARKERS, -math.inf, math.inf):
            yield from lists.decode(Marker, record.data)

    def commands(self, start_s: float, end_s: float) -> Iterator[Command]:
        """At least those in the window."""
        parts = self.manifest.commands
        near = [part for part in parts if part.end_s >= start_s and part.start_s < end_s]
        yield from self._from_file(
            COMMANDS, start_s, end_s, lambda path: lists.read_commands(path, near)
        )
        for record in self._records(COMMANDS, start_s, end_s):
            yield from lists.decode(Command, record.data)

    def frames(self, stream: str, start_s: float, end_s: float) -> Iterator[video.EncodedFrame]:
        origin_s = self.spans[stream].start_s
        yield from self._from_file(
            stream, start_s, end_s, lambda path: video.read(path, origin_s, start_s, end_s)
        )
        for record in self._records(stream, start_s, end_s):
            yield video.EncodedFrame(record.span.start_s, record.data)

    def pictures(self, camera: int, start_s: float, end_s: float) -> Iterator[Picture]:
        span = self.spans[stream := f"{CAMERA}{camera}"]
        frames = self.frames(stream, start_s - video.KEY_FRAME_S, end_s)
        with self._reading(stream):
            yield from video.decode(frames, span.width, span.height, start_s)

    def clouds(self, start_s: float, end_s: float) -> Iterator[Cloud]:
        yield from self._from_file(
            CLOUDS, start_s, end_s, lambda path: tables.read_clouds(path, start_s, end_s)
        )
        for record in self._records(CLOUDS, start_s, end_s):
            points = np.frombuffer(bytearray(record.data), "<f4").reshape(-1, 3)
            yield Cloud(record.span.start_s, points)

    def sound(self, start_s: float, end_s: float) -> Iterator[audio.Heard]:
        def from_file(path: Path) -> Iterator[audio.Heard]:
            for stretch in self.manifest.sound:
                if stretch.end_s > start_s and stretch.start_s < end_s:
                    yield from audio.read(path, stretch, start_s, end_s)

        yield from self._from_file(SOUND, start_s, end_s, from_file)
        yield from self.journal_sound(start_s, end_s)

    def journal_sound(self, start_s: float, end_s: float) -> Iterator[audio.Heard]:
        for record in self._records(SOUND, start_s, end_s):
            yield record.span.start_s, np.frombuffer(record.data, "<i2")

    def _from_file(
        self, stream: str, start_s: float, end_s: float, read: Callable[[Path], Iterator[T]]
    ) -> Iterator[T]:
        if (span := self.manifest.streams.get(stream)) is None or not span.touches(start_s, end_s):
            return
        with self._reading(stream):
            try:
                first = next(items := read(self._whole_file(stream)), None)
            except FileNotFoundError:  # a finish has just moved it into place
                first = next(items := read(self._whole_file(stream)), None)
            self._check_current()  # so the file that is open is the one in this manifest
            if first is not None:
                yield first
                yield from items

    def _whole_file(self, stream: str) -> Path:
        """FFmpeg takes a file that was cut for a short one."""
        path, whole = self.file(stream), self.manifest.file_bytes.get(file_of(stream), 0)
        if path.suffix in (".mp4", ".opus") and (size := path.stat().st_size) < whole:
            raise ValueError(f"it has {size:,} bytes of {whole:,}")
        return path

    def _records(
        self, stream: str, start_s: float, end_s: float
    ) -> Iterator[journal.JournalRecord]:
        with self._reading(stream):
            for segment in self.segments:
                for record in segment.records(stream, start_s, end_s):
                    if record:
                        yield record
                    else:
                        self.damage[f"{segment.path}: left out a damaged part of {stream}"] = None

    @contextmanager
    def _reading(self, stream: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, IndexError, av.FFmpegError, pa.ArrowException) as error:
            self._check_current()
            raise InputError(
                f"{self.path / file_of(stream)}: damaged or missing ({error}); copy it again"
            ) from None

    def _check_current(self) -> None:
        if read_manifest(self.path).through != self.manifest.through:
            raise _SupersededError


class Package:
    """Reads a recorded package, whether it is finished, being recorded or cut off.

    It shows what the package held when it was opened; open it again to see more. A window holds the
    times `start_s <= time < end_s`. Raises `InputError` if `path` is not a package.

        markers = Package(Path("walk")).markers()
    """

    def __init__(self, path: Path) -> None:
        self.path, self._snapshot = path, Snapshot(path)
        spans = self._snapshot.spans
        self.is_open = bool(self._snapshot.segments)
        cameras = (stream.removeprefix(CAMERA) for stream in spans if stream.startswith(CAMERA))
        self.cameras = tuple(sorted(map(int, cameras)))
        self._channels = {
            stream.removeprefix(CHANNEL): Extent(span.rows, span.width, span.start_s, span.end_s)
            for stream, span in sorted(spans.items())
            if stream.startswith(CHANNEL)
        }

    @property
    def channels(self) -> Mapping[str, Extent]:
        """The rows, width and time span of each channel, by its name."""
        return self._channels

    @property
    def warnings(self) -> list[str]:
        """Damage that only reading finds is listed once it has been met."""
        torn = [
            f"{segment.path}: cut off; left out its last {segment.unread_bytes:,} bytes"
            for segment in self._snapshot.segments
            if segment.unread_bytes
        ]
        return [*torn, *self._snapshot.damage]

    def blocks(
        self, channel: str, start_s: float = -math.inf, end_s: float = math.inf
    ) -> Iterator[Signal]:
        if channel not in self._channels:
            raise InputError(f"{self.path}: no channel {channel}; it has {list(self._channels)}")
        end_s = min(end_s, math.nextafter(self._channels[channel].end_s, math.inf))
        return self._resuming(
            lambda snapshot, from_s: snapshot.blocks(channel, from_s, end_s),
            start_s,
            lambda block: block.time_s[-1],
        )

    def markers(self) -> list[Marker]:
        """The starts and ends of episodes, and the notes, in order of time."""
        markers = self._retrying(lambda snapshot: list(snapshot.markers()))
        return sorted(markers, key=lambda marker: marker.time_s)

    def commands(self, start_s: float = -math.inf, end_s: float = math.inf) -> list[Command]:
        """The commands in a window, in order of time."""
        near = self._retrying(lambda snapshot: list(snapshot.commands(start_s, end_s)))
        inside = (entry for entry in near if start_s <= entry.time_s < end_s)
        return sorted(inside, key=lambda entry: entry.time_s)

    def pictures(
        self, camera: int, start_s: float = -math.inf, end_s: float = math.inf
    ) -> Iterator[Picture]:
        if camera not in self.cameras:
            raise InputError(f"{self.path}: no camera {camera}; it has {list(self.cameras)}")
        return self._resuming(
            lambda snapshot, from_s: snapshot.pictures(camera, from_s, end_s),
            start_s,
            lambda picture: picture.time_s,
        )

    def clouds(self, start_s: float = -math.inf, end_s: float = math.inf) -> Iterator[Cloud]:
        """The point clouds in a window, read one at a time."""
        return self._resuming(
            lambda snapshot, from_s: snapshot.clouds(from_s, end_s),
            start_s,
            lambda cloud: cloud.time_s,
        )

    def sound(self, start_s: float = -math.inf, end_s: float = math.inf) -> Array | None:
        """Float32 mono at 16 kHz from `start_s`, silent in gaps. None if nothing was heard."""
        if (span := self._snapshot.spans.get(SOUND)) is None or not span.touches(start_s, end_s):
            return None
        start_s = start_s if math.isfinite(start_s) else span.start_s
        end_s = end_s if math.isfinite(end_s) else span.end_s
        if end_s - start_s > MAX_SOUND_S:
            raise InputError(f"{self.path}: ask for at most {MAX_SOUND_S:,.0f} s of sound at once")

        def gather(snapshot: Snapshot) -> Array | None:
            mixed = np.zeros(max(round((end_s - start_s) * audio.RATE_HZ), 0), np.float32)
            has_sound = False
            for time_s, samples in snapshot.sound(start_s, end_s):
                offset = round((time_s - start_s) * audio.RATE_HZ)
                if (first := max(offset, 0)) < (last := min(offset + len(samples), len(mixed))):
                    mixed[first:last] = samples[first - offset : last - offset] / 2**15
                    has_sound = True
            return mixed if has_sound else None

        return self._retrying(gather)

    def _retrying(self, read: Callable[[Snapshot], T]) -> T:
        while True:
            try:
                return read(self._snapshot)
            except _SupersededError:
                self._snapshot = Snapshot(self.path)

    def _resuming(
        self,
        read: Callable[[Snapshot, float], Iterator[T]],
        start_s: float,
        last_s: Callable[[T], float],
    ) -> Iterator[T]:
        while True:
            try:
                for item in read(self._snapshot, start_s):
                    start_s = math.nextafter(last_s(item), math.inf)
                    yield item
                return
            except _SupersededError:
                self._snapshot = Snapshot(self.path)
            except KeyError:
                raise InputError(f"{self.path}: erased while it was being read") from None

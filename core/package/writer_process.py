"""The recorder's other half: a process that moves what is in the lanes into daily packages.

Rules:
- Consent is read before each turn. Without it, or if it cannot be read, the lanes are emptied.
- When a day is erased, all that is waiting goes too, and nothing older is written there again.
- What cannot be written is counted, logged, and marked in the package when it can be.
"""

import json
import logging
import math
import os
import select
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import date, timedelta
from pathlib import Path

import av
import numpy as np

from covey.core.errors import InputError
from covey.core.package.depth import points_from_depth
from covey.core.package.finishing import finish
from covey.core.package.records import (
    DROPPED,
    EPISODE_END,
    EPISODE_START,
    Cloud,
    Command,
    Marker,
    Picture,
)
from covey.core.package.rings import CAMERAS, TELEMETRY, Kind, Lanes, RingMessage, WriterState
from covey.core.package.writer import FLUSH_S, PackageWriter
from covey.core.signals import Signal
from covey.core.system import locks

_log = logging.getLogger(__name__)

_TURN_S = 0.02
_TURN_PICTURES = 4  # of each camera, so that slow encoding drops pictures and not telemetry
_TURN_MESSAGES = 20_000
_REST_S = 0.5  # after a failure or an erasure
_LATE_S = 2.0  # how long a day stays open for stragglers
_REPEAT_S = 60.0  # between two reports of one trouble
_DAY_S = 86_400


class WriterProcess:
    def __init__(self, days: Path, lanes: Lanes, reserve_bytes: float) -> None:
        self._days, self._lanes, self._reserve_bytes = days, lanes, reserve_bytes
        self._writers: dict[int, PackageWriter] = {}  # by days since 1970
        self._used_s: dict[int, float] = {}
        self._newest_s: dict[int, float] = {}
        self._erased_s: dict[int, float] = {}
        self._unfinished: set[int] = set()
        self._finishers: list[subprocess.Popen[bytes]] = []
        self._episode: Marker | None = None
        self._unsynced, self._marked = Counter[str](), Counter[str]()
        self._warned_s: dict[str, float] = {}
        self._failed, self._rest_until_s, self._flushed_s = False, 0.0, time.monotonic()
        self._opening, self._cameras = threading.Lock(), ThreadPoolExecutor(CAMERAS)

    def serve(self, consents: Callable[[], bool], orders: int) -> None:
        """Until `orders` can be read: an "f" asks for the named files."""
        if (lock := locks.claim(self._days, timeout_s=1.5)) is None:
            self._lanes.state[0] = WriterState.REFUSED
            return
        self._turn(consents())
        while not select.select([orders], [], [], _TURN_S)[0]:
            self._turn(consents())
        while not all(ring.is_empty for ring in self._lanes.rings.values()):
            self._turn(consents())
        self._flush()
        self._release(*self._writers)
        self._lanes.state[0] = WriterState.ENDED
        os.close(lock)
        if os.read(orders, 1) == b"f":
            for folder in filter(Path.is_dir, map(self._folder, self._unfinished)):
                try:
                    finish(folder)
                except InputError as error:
                    _log.warning("%s", error)
            for finisher in self._finishers:
                finisher.wait()

    def _turn(self, consent: bool) -> None:
        self._lanes.state[0] = WriterState.RECORDING if consent else WriterState.WITHOUT_CONSENT
        erased = [day for day, writer in self._writers.items() if writer.is_erased]
        for day in erased:
            self._writers.pop(day).abandon()
            self._unfinished.discard(day)
            self._erased_s[day] = self._newest_s[day]
        if erased or not consent:
            self._episode = None
            self._unsynced.clear()
            if erased:
                self._rest_until_s = time.monotonic() + _REST_S  # the folder may be half gone
            else:
                self._release(*self._writers)
            for ring in self._lanes.rings.values():
                ring.discard()
            return
        busy = [name for name, ring in self._lanes.rings.items() if not ring.is_empty]
        cameras = [name for name in busy if name.startswith("camera")]
        jobs = [self._cameras.submit(self._drain, name, _TURN_PICTURES) for name in cameras]
        for name in busy:
            if name not in cameras:
                self._drain(name, _TURN_MESSAGES)
        for job in jobs:
            job.result()
        if self._failed or time.monotonic() - self._flushed_s >= FLUSH_S:
            self._flush()

    def _drain(self, lane: str, most: int) -> None:
        rows = defaultdict[tuple[int, bytes], list[tuple[float, bytes]]](list)
        for message in self._lanes.rings[lane].take(most):
            day = int(message.time_s // _DAY_S)
            if message.time_s <= self._erased_s.get(day, -math.inf):
                continue
            self._newest_s[day] = max(message.time_s, self._newest_s.get(day, -math.inf))
            if message.kind == Kind.ROW:
                rows[day, message.label].append((message.time_s, bytes(message.data)))
            else:
                self._attempt(lane, 1, self._write, day, lane, message)
        channels = defaultdict[tuple[int, str], list[Signal]](list)
        for (day, label), batch in rows.items():
            times, column = np.array([time_s for time_s, _ in batch]), 0
            values = np.frombuffer(b"".join(data for _, data in batch), np.float32)
            for name, width in json.loads(label).items():
                columns = values.reshape(len(batch), -1)[:, column : column + width]
                column += width
                channels[day, name].append(Signal(times, columns))
        for (day, name), signals in channels.items():
            count = sum(len(signal.time_s) for signal in signals)
            self._attempt(lane, count, self._add, day, name, signals)

    def _attempt(
        self, lane: str, count: int, write: Callable[..., None], *arguments: object
    ) -> None:
        if not self._failed and time.monotonic() >= self._rest_until_s:
            try:
                write(*arguments)
                self._unsynced[lane] += count
                return
            except (InputError, av.FFmpegError) as error:
                self.warn(lane, f"dropped: {error}")
            except OSError as error:
                self._fail(error)
        self._lanes.rings[lane].count_lost(count)

    def _add(self, day: int, name: str, signals: list[Signal]) -> None:
        writer, all_times = self._writer(day), np.concatenate([signal.time_s for signal in signals])
        times, order = np.unique(all_times, return_index=True)
        first = int(times.searchsorted(writer.last_s(name), "right"))
        values = np.concatenate([signal.values for signal in signals])
        writer.add(name, Signal(times[first:], values[order[first:]]))
        if late := len(all_times) - len(times) + first:
            self._lanes.rings[TELEMETRY].count_lost(late)
            self.warn("order", f"dropped rows of {name} whose times repeat or go back")

    def _write(self, day: int, lane: str, message: RingMessage) -> None:
        writer, time_s, fields = self._writer(day), message.time_s, json.loads(message.label)
        if message.kind == Kind.MARKER:
            self._carry_episode()
            writer.mark(marker := Marker(time_s, **fields))
            if marker.kind in (EPISODE_START, EPISODE_END):
                self._episode = marker if marker.kind == EPISODE_START else None
            return
        if message.kind == Kind.COMMAND:
            values = tuple(np.frombuffer(message.data).tolist())
            writer.command(Command(time_s, fields["source"], fields["text"], values))
            return
        array = np.frombuffer(message.data, fields["type"]).reshape(fields["shape"])
        if message.kind == Kind.PICTURE:
            writer.picture(int(lane.removeprefix("camera_")), Picture(time_s, array))
        elif message.kind == Kind.SOUND:
            writer.sound(time_s, array, fields["rate_hz"])
        elif message.kind == Kind.DEPTH:
            points = points_from_depth(array, fields["lens"], fields["pose"])
            writer.cloud(Cloud(time_s, points))
        else:
            writer.cloud(Cloud(time_s, array))

    def _writer(self, day: int) -> PackageWriter:
        with self._opening:
            self._used_s[day] = time.monotonic()
            if day not in self._writers:
                self._require_room()
                try:
                    self._writers[day] = PackageWriter(self._folder(day))
                except InputError as error:
                    raise OSError(error) from None
                self._unfinished.add(day)
                if abs(day - time.time() // _DAY_S) > 1:
                    self.warn("date", f"writing {self._folder(day)}; do times count from 1970?")
            return self._writers[day]

    def _flush(self) -> None:
        self._flushed_s = time.monotonic()
        if dropped := Counter(self._lanes.dropped()):
            news = ", ".join(f"{lane} {count}" for lane, count in (dropped - self._marked).items())
            if news:
                self.warn("count", f"dropped so far: {dict(dropped)}")
            if news and self._writers and not self._failed:
                day, self._marked = max(self._writers), dropped
                marker = Marker(self._newest_s[day], DROPPED, news)
                self._attempt(TELEMETRY, 0, self._writers[day].mark, marker)
        try:
            self._carry_episode()
            for writer in self._writers.values():
                writer.flush()
            if not self._failed:
                self._unsynced.clear()
                self._require_room()
        except OSError as error:
            self._fail(error)
        if self._failed:
            while self._writers:
                self._writers.popitem()[1].abandon()
            while self._unsynced:
                lane, count = self._unsynced.popitem()
                self._lanes.rings[lane].count_lost(count)
            self._failed, self._rest_until_s = False, time.monotonic() + _REST_S
        last_s = max(self._used_s.values(), default=0)
        over = [day for day in self._unfinished if self._used_s[day] < last_s - _LATE_S]
        self._release(*(day for day in over if day in self._writers))
        self._finish_aside(*over)

    def _carry_episode(self) -> None:
        """Each package has both ends of its episodes, so midnight makes two of one."""
        if (episode := self._episode) is None:
            return
        if (day := int(episode.time_s // _DAY_S)) + 1 in self._writers:
            midnight_s = (day + 1.0) * _DAY_S
            if day in self._writers:
                self._writers[day].mark(Marker(midnight_s, EPISODE_END))
            self._episode = replace(episode, time_s=midnight_s)
            self._writers[day + 1].mark(self._episode)

    def _release(self, *days: int) -> None:
        for day in days:
            try:
                self._writers.pop(day).release()
            except OSError as error:
                self._fail(error)

    def _finish_aside(self, *days: int) -> None:
        """In other processes, for a long day takes minutes."""
        self._finishers = [finisher for finisher in self._finishers if finisher.poll() is None]
        for day in days:
            self._unfinished.discard(day)
            command = [sys.executable, "-P", "-m", "covey.core.package", str(self._folder(day))]
            with suppress(OSError):  # the robot's service finishes what is left
                if self._folder(day).is_dir():
                    self._finishers.append(subprocess.Popen(command, stdin=subprocess.DEVNULL))

    def _require_room(self) -> None:
        """The privacy budget and policy updates need the disk too."""
        if shutil.disk_usage(self._days).free < self._reserve_bytes:
            raise OSError(f"less than {self._reserve_bytes / 1e6:,.0f} MB of the disk is free")

    def _fail(self, error: OSError) -> None:
        self._failed = True
        self.warn("disk", f"cannot write to {self._days}: {error}")

    def warn(self, trouble: str, text: str) -> None:
        """Log, unless this trouble was logged lately."""
        if time.monotonic() - self._warned_s.get(trouble, -math.inf) >= _REPEAT_S:
            self._warned_s[trouble] = time.monotonic()
            _log.warning(text)

    def _folder(self, day: int) -> Path:
        return self._days / (date(1970, 1, 1) + timedelta(day)).isoformat()

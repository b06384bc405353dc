"""Where every reader puts what it finds, on its way into a package."""

import math
from collections import Counter
from pathlib import Path

from covey.core.errors import InputError
from covey.core.importing.mapping import MAX_WIDTH
from covey.core.importing.spool import Spool
from covey.core.package.records import Cloud, Command, Marker, Picture
from covey.core.package.video import on_tick
from covey.core.package.writer import PackageWriter
from covey.core.text.names import short_list
from covey.core.values import Array

MAX_CHANNELS = 256


class Intake:
    """Collects a log's signals and records for a package. Without a writer it only counts."""

    def __init__(self, scratch: Path, writer: PackageWriter | None, pictures: bool) -> None:
        self.scratch, self.wants_pictures = scratch, pictures
        self.warnings: list[str] = []
        self.spools: dict[str, Spool] = {}
        self.records: Counter[str] = Counter()  # all that is not a signal
        self._writer = writer
        self._latest: dict[str, tuple[float, tuple[int, ...]]] = {}
        self._refused: Counter[str] = Counter()

    def add(self, channel: str, time_s: Array, values: Array, source: object) -> None:
        if channel not in self.spools:
            if len(self.spools) == MAX_CHANNELS or values.shape[1] > MAX_WIDTH:
                raise InputError(
                    f"{source}: more than {MAX_CHANNELS} channels, or {MAX_WIDTH} values in one; "
                    "choose some in a map"
                )
            file = self.scratch / f"{len(self.spools)}.rows"
            self.spools[channel] = Spool(file, str(source), values.shape[1])
        if (width := self.spools[channel].width) != values.shape[1]:
            raise InputError(
                f"{source}: {channel} has {values.shape[1]} values, but had {width} before; "
                "import each robot's files by themselves"
            )
        self.spools[channel].add(time_s, values)

    def record(self, record: Marker | Command | Cloud) -> None:
        kind = f"{type(record).__name__.lower()}s"
        if isinstance(record, Cloud) and not self._follows(kind, record.time_s, ()):
            return
        self.records[kind] += 1
        if not self._writer:
            return
        if isinstance(record, Marker):
            self._writer.mark(record)
        elif isinstance(record, Command):
            self._writer.command(record)
        else:
            self._writer.cloud(record)

    def picture(self, camera: int, picture: Picture) -> None:
        name = f"camera_{camera}"
        if self._follows(name, on_tick(picture.time_s), picture.pixels.shape):
            self.records[name] += 1
            if self._writer:
                self._writer.picture(camera, picture)

    def finish(self, *, distinct_times: bool) -> dict[str, int]:
        """Write the signals, and count their rows."""
        counts: Counter[str] = Counter()
        faults: dict[str, list[str]] = {}
        for channel, spool in self.spools.items():
            for signal in spool.drain():
                counts[channel] += len(signal.time_s)
                if self._writer:
                    self._writer.add(channel, signal)
            if distinct_times:
                spool.require_distinct_times()
            for fault in spool.warnings():
                faults.setdefault(fault, []).append(channel)
        self.warnings += [f"{short_list(channels)}: {fault}" for fault, channels in faults.items()]
        self.warnings += [
            f"{name}: left out {count} that are out of order or change size"
            for name, count in self._refused.items()
        ]
        return dict(counts)

    def _follows(self, name: str, time_s: float, shape: tuple[int, ...]) -> bool:
        """Pictures and clouds are too large to sort."""
        last_s, first_shape = self._latest.get(name, (-math.inf, shape))
        if time_s <= last_s or shape != first_shape:
            self._refused[name] += 1
            return False
        self._latest[name] = time_s, shape
        return True

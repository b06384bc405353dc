"""What waits to leave the robot. Its rules:

- A critical clip goes at once, on any network. The rest waits for night and an unmetered network.
- An incident goes first and at once, and is too small to count against the limits.
- Nothing else passes the daily cap or the rate limit. The cap is charged before the bytes leave.
- A clip from a time under a legal hold or a restriction waits until that ends.
- An item stays until the server has stored it, says that it never will, or consent ends.
- Over the quota, the oldest routine items are dropped first.
"""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Literal

from covey.client import door
from covey.client.directory import RobotDirectory
from covey.client.door import Door
from covey.client.storage import clip_index, restrictions
from covey.core.data.clip import Clip
from covey.core.errors import InputError, RefusedError
from covey.core.policy.contract import PolicyContract
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CHUNK_BYTES, REPORT_HEALTH, REPORT_INCIDENT, Gateway
from covey.core.protocol.health import HealthReport, Incident
from covey.core.system.clock import Clock
from covey.core.system.files import parse, read_json, remove, write_atomically
from covey.core.values import Value, sha256

_log = logging.getLogger(__name__)
_PURPOSES = {
    ".clip": {Purpose.CLIPS},
    ".spoken": {Purpose.CLIPS, Purpose.TRANSCRIPTS},
    ".health": {Purpose.MONITORING},
    ".incident": {Purpose.MONITORING},
}
_CRITICAL = "critical"


class _Meter(Value):
    format: Literal[1] = 1
    day: date
    bytes: int = 0


@dataclass(frozen=True)
class Backlog:
    items: int
    bytes: int
    sent_today: int


class Outbox:
    def __init__(self, directory: RobotDirectory, door: Door, clock: Clock) -> None:
        self._directory, self._door, self._clock = directory, door, clock
        self._limits, self._meter = directory.settings.outbox, directory.path / "meter.json"

    def add(self, item: Clip | HealthReport | Incident, log: int = 0) -> None:
        """Kept only with consent now, so that later consent does not reach back to it."""
        if isinstance(item, Clip):
            suffix = ".spoken" if Purpose.TRANSCRIPTS in item.header.purposes else ".clip"
            data, critical = item.to_bytes(), item.header.priority == "critical"
        elif isinstance(item, Incident):
            data, suffix, critical = item.to_json(), ".incident", True
        else:
            data, suffix, critical = item.to_json(), ".health", False
        if not _PURPOSES[suffix] <= self._directory.state.consent:
            return
        if isinstance(item, Clip):
            clip_index.note(self._directory, sha256(data), item)
        name = f"{_CRITICAL if critical else 'routine'}-{log:08d}-{sha256(data)}{suffix}"
        write_atomically(self._directory.outbox / name, data, private=True)
        excess = self.backlog().bytes - self._limits.quota_mb * 1e6
        for path in sorted(self._items(), key=lambda item: item.name.startswith(_CRITICAL)):
            if excess > 0:
                _log.warning("the outbox is over its quota, and drops its oldest item")
                excess -= path.stat().st_size
                remove(path)

    def keep_only(self, purposes: Collection[Purpose]) -> None:
        """With no purposes, whatever a power cut left half written goes too."""
        if purposes:
            remove(*(file for file in self._items() if not _PURPOSES[file.suffix] <= {*purposes}))
        else:
            remove(*self._directory.outbox.glob("*"))

    def backlog(self) -> Backlog:
        sizes = []
        for item in self._items():
            with suppress(FileNotFoundError):  # another process may be sending
                sizes.append(item.stat().st_size)
        return Backlog(len(sizes), sum(sizes), self._today().bytes)

    def flush(
        self,
        gateway: Gateway,
        contract: PolicyContract,
        unmetered: Callable[[], bool],
        most_s: float = float("inf"),
    ) -> bool:
        """Send what may go. True if `most_s` ran out first."""
        ends, kept = time.monotonic() + most_s, restrictions.read(self._directory)
        for path in self._items():
            is_clip, name = Purpose.CLIPS in _PURPOSES[path.suffix], path.stem.rpartition("-")[2]
            if kept.every and is_clip and kept.cover(clip_index.taken(self._directory, name)):
                continue

            def allowance(size: int, path: Path = path) -> int:
                night = self._limits.is_night(self._clock.now().astimezone()) and unmetered()
                due = path.name.startswith(_CRITICAL) or night
                return self._draw(size) if due and time.monotonic() < ends else 0

            try:
                if not self._send(gateway, path, contract, allowance):
                    return time.monotonic() >= ends
            except RefusedError as error:
                _log.info("the outbox waits: %s", error)
                return False
            except InputError as error:
                _log.warning("the outbox drops %s: %s", path.name, error)
            remove(path)
        return False

    def _send(
        self,
        gateway: Gateway,
        path: Path,
        contract: PolicyContract,
        allowance: Callable[[int], int],
    ) -> bool:
        data = path.read_bytes()
        if not path.stem.endswith(sha256(data)):
            raise InputError("it was damaged on the disk")
        if path.suffix == ".incident":
            self._door.send(gateway, REPORT_INCIDENT, parse(Incident, data, path))
            return True
        if path.suffix != ".health":
            return self._door.send_clip(gateway, data, contract, allowance)
        if allowance(len(data)) < len(data):
            return False
        self._door.send(gateway, REPORT_HEALTH, parse(HealthReport, data, path))
        return True

    def _draw(self, wanted: int) -> int:
        """How many bytes may leave now: a second's worth at most, after waiting for them."""
        meter, rate = self._today(), self._limits.rate_kb_s * 1e3
        left_today = self._limits.daily_mb * 1e6 - meter.bytes
        size = int(max(min(wanted, CHUNK_BYTES, rate, left_today), 0))
        if size:
            write_atomically(self._meter, _Meter(day=meter.day, bytes=meter.bytes + size).to_json())
            self._clock.sleep(size / rate)
        return size

    def _today(self) -> _Meter:
        try:
            meter = read_json(_Meter, self._meter)
        except (FileNotFoundError, InputError):
            return self._recounted()
        today = _Meter(day=self._clock.now().astimezone().date())
        return meter if meter.day == today.day else today

    def _recounted(self) -> _Meter:
        """A meter that is lost refunds nothing: the record of what was sent has today's bytes."""
        day = self._clock.now().astimezone().date()
        sizes = (
            entry["bytes"]
            for entry in door.read_log(self._directory)
            if entry["kind"] in ("Clip", "ClipOffer", "HealthReport")
            and datetime.fromisoformat(entry["time"]).astimezone().date() == day
        )
        meter = _Meter(day=day, bytes=sum(sizes))
        with suppress(OSError):
            write_atomically(self._meter, meter.to_json())
        return meter

    def _items(self) -> list[Path]:
        """Critical ones first, and then by age."""
        return sorted(item for item in self._directory.outbox.glob("*") if item.suffix in _PURPOSES)

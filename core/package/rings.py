"""Shared memory between a control loop and the process that writes for it.

Putting makes no system call and wakes nobody. Each lane is a ring with one reader.
"""

import mmap
import os
import struct
import threading
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from covey.core.values import Array

CAMERAS = 8
TELEMETRY, SOUND, CLOUDS = "telemetry", "sound", "clouds"
LANE_BYTES = {
    TELEMETRY: 2**23,
    SOUND: 2**23,
    CLOUDS: 2**25,
    **{f"camera_{number}": 2**25 for number in range(CAMERAS)},
}

_HEAD = struct.Struct("<IIId")  # its size, its kind, the size of its label, its time
_PUT, _REFUSED, _TAKEN, _LOST = 0, 1, 8, 9  # each side's counters have a cache line
_PAGE = 4096


class Kind(IntEnum):
    ROW = 1
    MARKER = 2
    COMMAND = 3
    PICTURE = 4
    SOUND = 5
    POINTS = 6
    DEPTH = 7


class WriterState(IntEnum):
    STARTING = 0
    WITHOUT_CONSENT = 1
    RECORDING = 2
    REFUSED = 3  # another recorder has the directory
    ENDED = 4


class RingMessage(NamedTuple):
    kind: int
    time_s: float
    label: bytes  # JSON
    data: memoryview  # good until the next message is taken


class Ring:
    def __init__(self, memory: memoryview) -> None:
        self._counts, self._memory = memory[:_PAGE].cast("Q"), memory[_PAGE:]
        self._size, self._putting, self._last_put = len(self._memory), threading.Lock(), 0
        self.most_bytes = self._size // 4

    @property
    def dropped(self) -> int:
        return self._counts[_REFUSED] + self._counts[_LOST]

    @property
    def is_empty(self) -> bool:
        return self._counts[_TAKEN] == self._counts[_PUT]

    def put(self, kind: int, time_s: float, label: bytes, data: bytes | Array) -> bool:
        """False if there is no room."""
        counts, memory = self._counts, self._memory
        size = _HEAD.size + len(label) + (len(data) if isinstance(data, bytes) else data.nbytes)
        with self._putting:
            put = counts[_PUT]
            offset = put % self._size
            skipped = self._size - offset if offset + size + _HEAD.size > self._size else 0
            if put + skipped + size - counts[_TAKEN] > self._size:
                counts[_REFUSED] += 1
                return False
            if skipped:
                _HEAD.pack_into(memory, offset, skipped, 0, 0, 0.0)
                offset = 0
            _HEAD.pack_into(memory, offset, size, kind, len(label), time_s)
            data_offset = offset + _HEAD.size + len(label)
            memory[offset + _HEAD.size : data_offset] = label
            if isinstance(data, bytes):
                memory[data_offset : offset + size] = data
            else:  # NumPy lets go of the GIL while it copies
                np.copyto(np.ndarray(data.shape, data.dtype, memory, data_offset), data)
            counts[_PUT] = put + skipped + size
        return True

    def take(self, most: int) -> Iterator[RingMessage]:
        """What had been put before the previous call.

        Python has no memory barrier, so on ARM a count can be seen a moment before its message.
        """
        counts, until, self._last_put = self._counts, self._last_put, self._counts[_PUT]
        while most and (taken := counts[_TAKEN]) < until:
            size, kind, length, time_s = _HEAD.unpack_from(
                self._memory, offset := taken % self._size
            )
            if kind:
                data_offset, most = offset + _HEAD.size + length, most - 1
                label = bytes(self._memory[offset + _HEAD.size : data_offset])
                yield RingMessage(kind, time_s, label, self._memory[data_offset : offset + size])
            counts[_TAKEN] = taken + size

    def discard(self) -> None:
        self._counts[_TAKEN] = self._counts[_PUT]

    def count_lost(self, messages: int) -> None:
        self._counts[_LOST] += messages


class Lanes:
    """Pages cost memory only once they are used, so an absent camera costs none."""

    def __init__(self, descriptor: int) -> None:
        size = _PAGE + sum(_PAGE + lane_bytes for lane_bytes in LANE_BYTES.values())
        os.ftruncate(descriptor, size)
        memory, offset = memoryview(mmap.mmap(descriptor, size)), _PAGE
        self.state, self.rings = memory[:8].cast("Q"), {}
        for name, lane_bytes in LANE_BYTES.items():
            lane = memory[offset : offset + _PAGE + lane_bytes]
            offset += len(lane)
            self.rings[name] = Ring(lane)
            if name == TELEMETRY and self.state[0] == WriterState.STARTING:
                np.asarray(lane)[::_PAGE] = 0  # so that no call meets a page fault

    def dropped(self) -> dict[str, int]:
        return {name: ring.dropped for name, ring in self.rings.items() if ring.dropped}

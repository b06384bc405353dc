"""What is recorded first: numbered segments of checksummed records, only ever appended to.

A segment that was closed ends with an index. One that was cut off is scanned up to its first bad
record, so a power cut costs only what had not been synced.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from covey.core.package.manifest import Stream, StreamSpan
from covey.core.system.files import sync_descriptor, sync_folder
from covey.core.values import Array

JOURNAL = "journal"
SEGMENT_BYTES = 2**25

_SEAL = struct.Struct("<II")  # the body's size and its CRC-32
_HEAD = struct.Struct("<ddIIIB")  # a span, and the length of the stream's name
_TAIL = struct.Struct("<QQ8s")  # where the index and the summary lie
_CLOSED = b"covey\0j1"
_INDEX = np.dtype([("stream", "<u4"), ("offset", "<u8"), ("start_s", "<f8"), ("end_s", "<f8")])
_SPANS = TypeAdapter(dict[Stream, StreamSpan])
_NOTHING = StreamSpan(rows=0, start_s=0, end_s=0)


@dataclass(frozen=True)
class JournalRecord:
    stream: str
    span: StreamSpan
    data: bytes


class _Contents:
    def __init__(self) -> None:
        self.spans: dict[str, StreamSpan] = {}
        self._numbers: dict[str, int] = {}
        self._entries: list[tuple[int, int, float, float]] = []

    def add(self, record: JournalRecord, offset: int) -> None:
        known, span = self.spans.get(record.stream), record.span
        self.spans[record.stream] = known.join(span) if known else span
        number = self._numbers.setdefault(record.stream, len(self._numbers))
        self._entries.append((number, offset, span.start_s, span.end_s))

    def index(self) -> Array:
        return np.array(self._entries, _INDEX)


def numbers(package: Path) -> list[int]:
    return sorted(int(segment.stem) for segment in (package / JOURNAL).glob(f"{'[0-9]' * 8}.log"))


def path_of(package: Path, number: int) -> Path:
    return package / JOURNAL / f"{number:08d}.log"


class Appender:
    """Writes one new segment."""

    def __init__(self, package: Path, number: int) -> None:
        self.number, self.size, self._path = number, 0, path_of(package, number)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._contents = _Contents()
        sync_folder(self._path.parent)

    @property
    def is_deleted(self) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._descriptor))
        except FileNotFoundError:
            return True

    def append(self, record: JournalRecord) -> None:
        self._contents.add(record, self._write(_encode(record)))

    def sync(self) -> None:
        sync_descriptor(self._descriptor)

    def close(self) -> None:
        """Never fails: without its index a segment is only slower to open."""
        with suppress(OSError):
            if self.size:
                parts = self._contents.index().tobytes(), _SPANS.dump_json(self._contents.spans)
                index, summary = (_encode(JournalRecord("", _NOTHING, part)) for part in parts)
                self.sync()  # the index must not reach the disk before what it lists
                tail = _TAIL.pack(self.size, self.size + len(index), _CLOSED)
                self._write(index + summary + tail)
                self.sync()
            elif not self.is_deleted:
                self._path.unlink()
        os.close(self._descriptor)

    def _write(self, data: bytes) -> int:
        """A write that fails is written over by the next."""
        offset, done = self.size, 0
        while done < len(data):
            done += os.pwrite(self._descriptor, memoryview(data)[done:], offset + done)
        self.size += done
        return offset


class JournalSegment:
    """A segment as it was when this was made."""

    def __init__(self, package: Path, number: int) -> None:
        self.number, self.path = number, path_of(package, number)
        self.unread_bytes = 0
        self._index: Array | int  # that of a closed segment stays on disk, at this offset
        with self.path.open("rb") as file:
            descriptor, size = file.fileno(), os.fstat(file.fileno()).st_size
            tail = os.pread(descriptor, _TAIL.size, max(size - _TAIL.size, 0))
            if len(tail) == _TAIL.size and tail.endswith(_CLOSED):
                index_at, summary_at, _ = _TAIL.unpack(tail)
                if summary := _read(descriptor, summary_at, size):
                    self.spans, self._index = _SPANS.validate_json(summary.data), index_at
                    return
            self.spans, self._index = self._scan(descriptor, size)

    def records(self, stream: str, start_s: float, end_s: float) -> Iterator[JournalRecord | None]:
        """None stands for a record that is damaged."""
        if stream not in self.spans or not self.spans[stream].touches(start_s, end_s):
            return
        with self.path.open("rb") as file:
            descriptor, size = file.fileno(), os.fstat(file.fileno()).st_size
            if isinstance(index := self._index, int):
                if (stored := _read(descriptor, index, size)) is None:
                    yield None
                    index = self._scan(descriptor, size)[1]
                else:
                    index = np.frombuffer(stored.data, _INDEX)
            wanted = index["stream"] == list(self.spans).index(stream)
            wanted &= (index["end_s"] >= start_s) & (index["start_s"] < end_s)
            for offset in index["offset"][wanted].tolist():
                yield _read(descriptor, offset, size)

    def _scan(self, descriptor: int, size: int) -> tuple[dict[str, StreamSpan], Array]:
        contents, offset = _Contents(), 0
        while (record := _read(descriptor, offset, size)) and record.stream:
            contents.add(record, offset)
            offset += _SEAL.size + _HEAD.size + len(record.stream) + len(record.data)
        self.unread_bytes = 0 if record else size - offset
        return contents.spans, contents.index()


def _encode(record: JournalRecord) -> bytes:
    span, name = record.span, record.stream.encode()
    head = _HEAD.pack(span.start_s, span.end_s, span.rows, span.width, span.height, len(name))
    body = head + name + record.data
    return _SEAL.pack(len(body), zlib.crc32(body)) + body


def _read(descriptor: int, offset: int, file_size: int) -> JournalRecord | None:
    if offset > file_size or len(seal := os.pread(descriptor, _SEAL.size, offset)) < _SEAL.size:
        return None
    size, checksum = _SEAL.unpack(seal)
    if not _HEAD.size <= size <= file_size - offset - _SEAL.size:
        return None
    if zlib.crc32(body := os.pread(descriptor, size, offset + _SEAL.size)) != checksum:
        return None
    start_s, end_s, rows, width, height, length = _HEAD.unpack_from(body)
    span = StreamSpan(rows=rows, start_s=start_s, end_s=end_s, width=width, height=height)
    data_at = _HEAD.size + length
    return JournalRecord(body[_HEAD.size : data_at].decode(), span, body[data_at:])

"""The messages in a ROS 2 bag's files: MCAP or sqlite3, compressed or not, whole or cut short.

Files are read from the start and no index is trusted, because a power cut leaves none.
"""

import io
import shutil
import sqlite3
import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import lz4.frame
import zstandard
from mcap import records
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.stream_reader import StreamReader, breakup_chunk

from covey.core.errors import InputError

MAX_RECORD_BYTES = 2**29
_MCAP, _SQLITE, _ZSTD = b"\x89MCAP0\r\n", b"SQLite format 3\0", b"\x28\xb5\x2f\xfd"
_DAMAGE = McapError, zstandard.ZstdError, struct.error, ValueError, RuntimeError, OverflowError


@dataclass(frozen=True)
class Topic:
    name: str
    kind: str  # such as sensor_msgs/msg/Imu
    encoding: str
    definition: str  # empty where the bag carries none


Message: TypeAlias = tuple[Topic, int, bytes]  # with the time of its receipt, in nanoseconds


def messages(path: Path, scratch: Path, warnings: list[str]) -> Iterator[Message]:
    plain = _decompressed(path, scratch / "plain") if _starts(path, _ZSTD) else path
    if _starts(plain, _MCAP):
        stored = _mcap(plain, path.name, warnings)
    elif _starts(plain, _SQLITE):
        stored = _sqlite(plain, scratch / "journalled.db3", path.name, warnings)
    elif plain.stat().st_size < len(_SQLITE):
        warnings.append(f"{path.name}: cut short before its first message")
        return
    else:
        raise InputError(f"{path}: neither MCAP nor sqlite3; copy it again")
    for topic, time_ns, data in stored:
        if data.startswith(_ZSTD):  # rosbag2 can compress each message
            with suppress(zstandard.ZstdError):
                data = _inflate(data, "zstd")
        yield topic, time_ns, data


def _starts(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic


def _decompressed(path: Path, out: Path) -> Path:
    """What damage leaves of it shows as a file that is cut short."""
    with path.open("rb") as source, out.open("wb") as sink, suppress(zstandard.ZstdError):
        zstandard.ZstdDecompressor().copy_stream(source, sink)
    return out


def _inflate(data: bytes, compression: str) -> bytes:
    """As much as there is, up to the limit."""
    if compression == "zstd":
        parts, size = [], 0
        for part in zstandard.ZstdDecompressor().read_to_iter(data):
            parts.append(part)
            if (size := size + len(part)) > MAX_RECORD_BYTES:
                break
        return b"".join(parts)
    if compression == "lz4":
        return bytes(lz4.frame.LZ4FrameDecompressor().decompress(data, MAX_RECORD_BYTES))
    return data


class _Exact(io.BufferedReader):
    """The MCAP library would take a short read for a whole message."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or size > MAX_RECORD_BYTES or len(data := super().read(size)) != size:
            raise ValueError("cut short")
        return data


def _mcap(path: Path, name: str, warnings: list[str]) -> Iterator[Message]:
    schemas: dict[int, records.Schema] = {}
    topics: dict[int, Topic] = {}
    orphans = 0
    for record in _records(path, name, warnings):
        if isinstance(record, records.Message):
            if record.channel_id in topics:
                yield topics[record.channel_id], record.log_time, record.data
            else:
                orphans += 1
        elif isinstance(record, records.Schema):
            schemas[record.id] = record
        elif isinstance(record, records.Channel):
            schema = schemas.get(record.schema_id)
            kind, text = (schema.name, schema.data.decode(errors="replace")) if schema else ("", "")
            topics[record.id] = Topic(record.topic, kind, record.message_encoding, text)
    if orphans:
        warnings.append(f"{name}: left out {orphans} messages whose topic's record is lost")


def _records(path: Path, name: str, warnings: list[str]) -> Iterator[records.McapRecord]:
    damaged, whole_to = 0, 0
    with _Exact(io.FileIO(path)) as file:
        try:
            for record in StreamReader(file, emit_chunks=True).records:
                whole_to = file.tell()
                if not isinstance(record, records.Chunk):
                    yield record
                    continue
                try:
                    if record.uncompressed_size > MAX_RECORD_BYTES:
                        raise ValueError("too large")
                    yield from breakup_chunk(record, validate_crc=True)
                except _DAMAGE:
                    damaged += 1
        except _DAMAGE:
            warnings.append(f"{name}: cut short or damaged after byte {whole_to:,}")
            yield from _torn_chunk(path, whole_to)
    if damaged:
        warnings.append(f"{name}: left out {damaged} damaged chunks")


def _torn_chunk(path: Path, start: int) -> Iterator[records.McapRecord]:
    """The whole records in the chunk that the file ends in, which the library gives up on."""
    with path.open("rb") as file, suppress(*_DAMAGE):
        file.seek(start)
        opcode, length, letters = struct.unpack("<BQ28xI", file.read(41))
        if opcode == Opcode.CHUNK and letters < 8 and start + length + 9 > path.stat().st_size:
            compression = file.read(letters + 8)[:letters].decode()
            data = io.BytesIO(_inflate(file.read(MAX_RECORD_BYTES), compression))
            yield from StreamReader(_Exact(data), skip_magic=True, emit_chunks=True).records


def _sqlite(path: Path, copy: Path, name: str, warnings: list[str]) -> Iterator[Message]:
    address = f"{path.absolute().as_uri()}?immutable=1"
    if (journal := Path(f"{path}-wal")).is_file():
        # The last messages are in the journal, and SQLite writes beside a file to read that.
        shutil.copyfile(path, copy)
        shutil.copyfile(journal, f"{copy}-wal")
        address = copy.absolute().as_uri()
    count = 0
    try:
        with closing(sqlite3.connect(address, uri=True)) as database:
            database.execute("PRAGMA writable_schema = ON")  # or a short file is refused whole
            definitions = {}
            with suppress(sqlite3.OperationalError):  # bags before Iron have no such table
                query = "SELECT topic_type, encoded_message_definition FROM message_definitions"
                definitions = dict(database.execute(query))
            query = "SELECT id, name, type, serialization_format FROM topics"
            topics = {
                number: Topic(*map(str, (topic, kind, encoding, definitions.get(kind, ""))))
                for number, topic, kind, encoding in database.execute(query)
            }
            query = "SELECT topic_id, timestamp, data FROM messages ORDER BY id"
            for number, time_ns, data in database.execute(query):
                if number not in topics or type(time_ns) is not int or type(data) is not bytes:
                    raise sqlite3.DatabaseError("a row is malformed")
                count += 1
                yield topics[number], time_ns, data
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        warnings.append(f"{name}: cut short or damaged after {count:,} messages ({error})")

"""Byte strings, one after another, each behind its length as eight bytes, big-endian."""

from covey.core.errors import RefusedError

_LENGTH_BYTES = 8


def join(*frames: bytes) -> bytes:
    return b"".join(
        part for frame in frames for part in (len(frame).to_bytes(_LENGTH_BYTES), frame)
    )


def split(data: bytes, count: int) -> list[bytes]:
    return [bytes(frame) for frame in views(data, count)]


def views(data: bytes, count: int) -> list[memoryview]:
    """The frames, without a copy."""
    frames, end = [], 0
    for _ in range(count):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start])
        frames.append(memoryview(data)[start:end])
    if end != len(data):
        raise RefusedError("its parts do not add up to its length")
    return frames

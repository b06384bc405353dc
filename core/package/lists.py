"""Markers and commands as JSON: an array with one object a line."""

import json
import math
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

from covey.core.package.manifest import FileRange
from covey.core.package.records import Command, Marker

R = TypeVar("R", Marker, Command)

_ADAPTERS: dict[type, TypeAdapter[Any]] = {
    Marker: TypeAdapter(Marker),
    Command: TypeAdapter(Command),
}
_STRETCH_LINES = 2**12


def checked(kind: type[R], fields: object) -> R:
    entry: R = _ADAPTERS[kind].validate_python(fields)
    if not math.isfinite(entry.time_s):
        raise ValueError(f"its time is {entry.time_s}")
    return entry


def encode(entries: Iterable[Marker | Command]) -> bytes:
    """JSON has no NaN and no infinity: they become null."""
    lines = []
    for entry in entries:
        fields = dict(vars(entry))
        if isinstance(entry, Command):
            fields["values"] = [value if math.isfinite(value) else None for value in entry.values]
        lines.append(json.dumps(fields))
    return ",\n".join(lines).encode()


def decode(kind: type[R], lines: bytes) -> list[R]:
    return _decode(kind, b"[" + lines + b"]")


def write(path: Path, entries: Iterator[Marker | Command]) -> tuple[FileRange, ...]:
    stretches: list[FileRange] = []
    with path.open("wb") as file:
        file.write(b"[")
        while batch := list(islice(entries, _STRETCH_LINES)):
            file.write(b",\n" if stretches else b"\n")
            times, offset = [entry.time_s for entry in batch], file.tell()
            size = file.write(encode(batch))
            stretches.append(
                FileRange(start_s=min(times), end_s=max(times), offset=offset, size=size)
            )
        file.write(b"\n]\n")
    return tuple(stretches)


def read_markers(path: Path) -> Iterator[Marker]:
    return iter(_decode(Marker, path.read_bytes()))


def read_commands(path: Path, stretches: Iterable[FileRange]) -> Iterator[Command]:
    with path.open("rb") as file:
        for stretch in stretches:
            file.seek(stretch.offset)
            if len(lines := file.read(stretch.size)) < stretch.size:
                raise ValueError("it is cut short")
            yield from decode(Command, lines)


def _decode(kind: type[R], text: bytes) -> list[R]:
    if not isinstance(entries := json.loads(text), list):
        raise ValueError("it is not a JSON array")
    for fields in entries:
        if isinstance(fields, dict) and isinstance(values := fields.get("values"), list):
            fields["values"] = [math.nan if value is None else value for value in values]
    return [checked(kind, fields) for fields in entries]

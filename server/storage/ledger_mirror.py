"""The vault's copy of the ledger's leaves, a line for each. They hold nothing personal.

With it a restore continues the very tree that robots and auditors have seen.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from covey.core.errors import StorageError
from covey.core.system import locks
from covey.core.system.files import make_folder, sync_file

LEAVES = "leaves.jsonl"
_TAIL_BYTES = 4096


def count(folder: Path) -> int:
    try:
        with (folder / LEAVES).open("rb") as file:
            return _end(file)[0]
    except FileNotFoundError:
        return 0


def read(folder: Path, start: int) -> Iterator[str]:
    with (folder / LEAVES).open("rb") as file:
        for position, line in enumerate(file):
            if position >= start and line.endswith(b"\n"):
                yield line[:-1].decode()


def catch_up(folder: Path, leaves_from: Callable[[int], Iterable[str]]) -> None:
    """A line that a power cut tore is written again."""
    make_folder(folder)
    with (folder / LEAVES).open("a+b") as file:
        locks.lock(file.fileno())
        held, offset = _end(file)
        file.truncate(offset)
        file.writelines(leaf.encode() + b"\n" for leaf in leaves_from(held))
        sync_file(file)


def _end(file: BinaryIO) -> tuple[int, int]:
    """How many whole lines there are, and where they end."""
    size = start = os.fstat(file.fileno()).st_size
    lines: list[bytes] = []
    while len(lines) < 3 and start:
        start = max(size - 2 * (size - start) - _TAIL_BYTES, 0)
        lines = os.pread(file.fileno(), size - start, start).split(b"\n")
    if len(lines) < 2:
        return 0, 0
    try:
        return int(json.loads(lines[-2])["position"]) + 1, size - len(lines[-1])
    except (ValueError, LookupError, TypeError):
        raise StorageError(f"{file.name}: its last line is damaged; delete the file") from None

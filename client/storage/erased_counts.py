"""How many episodes each erasure has removed, for the robot's acknowledgement.

An erasure may run many times: after a power cut, a lost answer or the release of a hold. So the
count is kept on disk. A full disk or a damaged file makes it too low, and never stops the erasure.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

from pydantic import Field, NonNegativeInt

from covey.client.directory import RobotDirectory
from covey.core.errors import InputError
from covey.core.system.files import read_json, write_atomically
from covey.core.values import Value

FILE = "erased.json"


class _Count(Value):
    episodes: NonNegativeInt = 0
    going: tuple[str, ...] = ()  # files that are counted, and that a power cut may have left


class _Counts(Value):
    format: Literal[1] = 1
    erasures: dict[str, _Count] = Field(default_factory=dict)


def episodes(directory: RobotDirectory, erasure: str) -> int:
    """How many episodes that erasure has removed so far."""
    return _read(directory).get(erasure, _Count()).episodes


@contextmanager
def counting(directory: RobotDirectory, erasure: str, files: Collection[str]) -> Iterator[None]:
    """Add these episodes' files to the erasure's count, once each. Remove them inside the block."""
    before = _read(directory).get(erasure, _Count())
    total = before.episodes + len(set(files) - set(before.going))
    if files:
        _write(directory, erasure, _Count(episodes=total, going=(*before.going, *files)))
    yield
    if files or before.going:
        _write(directory, erasure, _Count(episodes=total))


def _read(directory: RobotDirectory) -> dict[str, _Count]:
    try:
        return read_json(_Counts, directory.path / FILE).erasures
    except (InputError, OSError):
        return {}


def _write(directory: RobotDirectory, erasure: str, count: _Count) -> None:
    counts = _Counts(erasures=_read(directory) | {erasure: count})
    with suppress(OSError):
        write_atomically(directory.path / FILE, counts.to_json(), private=True)

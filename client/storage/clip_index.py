"""When each clip was taken. The server knows only its day, so the robot must remember."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from covey.client.directory import RobotDirectory
from covey.client.storage import timekeeping
from covey.core.data.clip import Clip
from covey.core.errors import InputError
from covey.core.protocol.gateway import Period
from covey.core.system.files import read_json, remove, write_atomically
from covey.core.values import Value

FOLDER = "cuts"
_KEPT_S = 400 * 86_400


class _Cut(Value):
    format: Literal[1] = 1
    period: Period


def note(directory: RobotDirectory, name: str, clip: Clip) -> None:
    if clip.taken_s and (period := Period.of_seconds(*clip.taken_s)).since:
        write_atomically(
            directory.path / FOLDER / name, _Cut(period=period).to_json(), private=True
        )
    now_s = timekeeping.counted_time(directory, datetime.now(UTC)).timestamp()
    remove(*(path for path in files(directory) if now_s - path.stat().st_mtime > _KEPT_S))


def taken(directory: RobotDirectory, name: str) -> Period:
    """Unknown if the robot has no note of it."""
    with suppress(FileNotFoundError, InputError):
        return read_json(_Cut, directory.path / FOLDER / name).period
    return Period()


def files(directory: RobotDirectory) -> Iterator[Path]:
    return (directory.path / FOLDER).glob("[!.]*")

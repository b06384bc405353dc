"""When each clip was taken. The server knows only its day, so the robot must remember."""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from covey.client.directory import RobotDirectory
from covey.core.clip import Clip
from covey.core.errors import InputError
from covey.core.files import read_json, remove, write_atomically
from covey.core.gateway import Period
from covey.core.values import Value

FOLDER = "cuts"
_KEPT_S = 400 * 86_400
_DATED_S = 1e9  # a smaller time is from the log's start, or from the robot's


class _Cut(Value):
    format: Literal[1] = 1
    period: Period


def note(directory: RobotDirectory, name: str, clip: Clip) -> None:
    if clip.taken_s and clip.taken_s[0] > _DATED_S:
        since, until = (datetime.fromtimestamp(each, UTC) for each in clip.taken_s)
        cut = _Cut(period=Period(since=since, until=until))
        write_atomically(directory.path / FOLDER / name, cut.to_json(), private=True)
    remove(*(each for each in files(directory) if time.time() - each.stat().st_mtime > _KEPT_S))


def taken(directory: RobotDirectory, name: str) -> Period | None:
    with suppress(FileNotFoundError, InputError):
        return read_json(_Cut, directory.path / FOLDER / name).period
    return None


def files(directory: RobotDirectory) -> Iterator[Path]:
    return (directory.path / FOLDER).glob("[!.]*")

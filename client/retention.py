"""The daily packages that a robot has, and removing them."""

import shutil
import uuid
from collections.abc import Callable
from datetime import date
from pathlib import Path

from covey.client import restraints
from covey.client.directory import RobotDirectory
from covey.core.errors import InputError
from covey.core.files import sync_folder
from covey.core.gateway import Period

DAYS = "days"

_GOING = ".erasing-"


def days(directory: RobotDirectory) -> list[Path]:
    """Oldest first. Each is named for its date in UTC."""
    folders = (directory.path / DAYS).glob("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]")
    return sorted(each for each in folders if _date(each) and each.is_dir())


def usable(directory: RobotDirectory) -> list[Path]:
    """The days that no restriction or hold touches."""
    kept = restraints.read(directory)
    return [each for each in days(directory) if not kept.cover(date.fromisoformat(each.name))]


def expire(directory: RobotDirectory, today: date, keep_days: int) -> list[Path]:
    """Keep `keep_days` days, today among them. Returns those removed."""
    if keep_days < 1:
        raise InputError(f"keep_days is 1 or more, not {keep_days}")
    kept = restraints.read(directory)
    return _remove(directory, lambda day: (today - day).days >= keep_days and not kept.cover(day))


def erase(directory: RobotDirectory, period: Period) -> list[Path]:
    """Remove the whole of each day that the period touches and no hold does."""
    holds = restraints.read(directory).holds
    return _remove(directory, lambda day: period.touches(day) and not holds.cover(day))


def _remove(directory: RobotDirectory, goes: Callable[[date], bool]) -> list[Path]:
    """One rename takes a day from readers and the recorder. The next call clears up after a cut."""
    root = directory.path / DAYS
    removed = [each for each in days(directory) if (day := _date(each)) and goes(day)]
    for folder in removed:
        folder.rename(root / f"{_GOING}{uuid.uuid4().hex}")
    for going in list(root.glob(f"{_GOING}*")):
        if going.is_symlink():  # a day that was moved to another disk
            if going.exists():
                shutil.rmtree(going.resolve())
            going.unlink()
        else:
            shutil.rmtree(going, ignore_errors=True)  # a write that was under way may add a file
            if going.exists():
                shutil.rmtree(going)
        sync_folder(root)
    return removed


def _date(folder: Path) -> date | None:
    try:
        return date.fromisoformat(folder.name)
    except ValueError:
        return None

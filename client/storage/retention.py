"""The daily packages that a robot has, and removing them."""

import logging
import shutil
import uuid
from datetime import date, timedelta
from pathlib import Path

from covey.client.directory import RobotDirectory
from covey.client.storage import restrictions
from covey.core.errors import InputError
from covey.core.protocol.gateway import Period
from covey.core.system.files import sync_folder

DAYS = "days"

_GOING = ".erasing-"


def days(directory: RobotDirectory) -> list[Path]:
    """Oldest first. Each is named for its date in UTC."""
    folders = (directory.path / DAYS).glob("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]")
    return sorted(folder for folder in folders if _date(folder) and folder.is_dir())


def period_of(package: Path) -> Period:
    """The period that a package covers, by its streams and by the day that it is named for."""
    from covey.core.package.reader import Snapshot  # the control process needs no codecs

    named = Period.of_day(day) if (day := _date(package)) else None
    try:
        spans = list(Snapshot(package).spans.values())
    except (InputError, OSError):
        spans = []
    if not spans:
        return named or Period()
    held = Period.of_seconds(min(span.start_s for span in spans), max(span.end_s for span in spans))
    if named is None:
        return held
    if not (named.since and named.until and held.since and held.until):
        return Period()
    # A daily package ends with a marker at midnight, which takes in nothing of the next day.
    until = max(named.until, held.until - timedelta(microseconds=1))
    return Period(since=min(named.since, held.since), until=until)


def usable(directory: RobotDirectory) -> list[Path]:
    """The days that no restriction or hold touches."""
    kept = restrictions.read(directory)
    return [day for day in days(directory) if not (kept.every and kept.cover(period_of(day)))]


def expire(directory: RobotDirectory, today: date, keep_days: int) -> list[Path]:
    """Keep `keep_days` days, today among them. Returns those removed."""
    if keep_days < 1:
        raise InputError(f"keep_days is 1 or more, not {keep_days}")
    old = [
        day for day in usable(directory) if (today - date.fromisoformat(day.name)).days >= keep_days
    ]
    _remove(directory, old)
    for day in old:
        logging.getLogger(__name__).info("the package of %s has expired", day.name)
    return old


def erase(directory: RobotDirectory, period: Period) -> bool:
    """Remove the whole of each day that the period touches. True if a hold spared one."""
    holds = restrictions.read(directory).holds
    covered = {day: period_of(day) for day in days(directory)}
    theirs = [day for day, span in covered.items() if period.overlaps(span)]
    going = [day for day in theirs if not holds.cover(covered[day])]
    _remove(directory, going)
    return going != theirs


def _remove(directory: RobotDirectory, removed: list[Path]) -> None:
    """One rename takes a day from readers and the recorder. The next call clears up after a cut."""
    root = directory.path / DAYS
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


def _date(folder: Path) -> date | None:
    try:
        return date.fromisoformat(folder.name)
    except ValueError:
        return None

"""Which folder Covey may watch, and which files in it are Covey's to delete.

Covey deletes only what it was handed. A folder is handed over if it lies in the robot directory,
if Covey made it or found it empty, or if someone put the mark in it. A file in it is handed over
only if it is a log, or a part of one.
"""

import hashlib
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from pydantic import AwareDatetime

from covey.client.directory import RobotDirectory
from covey.core.errors import InputError
from covey.core.importing.mapping import Map
from covey.core.protocol.gateway import Period
from covey.core.system.files import make_folder, read_toml, remove, write_atomically
from covey.core.values import Value

MARK = ".covey-watch"

_MARK_TEXT = b"Covey imports the logs in this folder, and deletes them when they expire.\n"
_STATEMENT = ".period.toml"
_OWN_FOLDERS = "days", "imports", "logs", "outbox", "cuts", "policies", "trusted", "spare"


class _Statement(Value):
    since: AwareDatetime
    until: AwareDatetime


def folder_of(directory: RobotDirectory) -> Path | None:
    watch = directory.settings.logs.watch
    return directory.path / os.path.expanduser(watch) if watch else None  # noqa: PTH111


def refusal(directory: RobotDirectory, folder: Path) -> str | None:
    """Why the folder is not watched, if it is not."""
    root, real = directory.path.resolve(), folder.resolve()
    if root.is_relative_to(real) or any(real.is_relative_to(root / own) for own in _OWN_FOLDERS):
        return f"{folder} holds Covey's own files; name another folder in logs.watch"
    if real.is_relative_to(root) or (folder / MARK).exists():
        return None
    if any(entry.name != "lost+found" for entry in folder.glob("*")):
        return (
            f"{folder} is not watched, for it had files already, and Covey deletes the logs that "
            f"it watches; name a new or empty folder in logs.watch, or hand this one over with "
            f"`touch {folder / MARK}`"
        )
    return None


def claim(directory: RobotDirectory) -> None:
    """Make the folder, or mark it while it is empty."""
    if (folder := folder_of(directory)) and not refusal(directory, folder):
        make_folder(folder)
        if not folder.resolve().is_relative_to(directory.path.resolve()):
            mark(folder)


def mark(folder: Path) -> None:
    if not (folder / MARK).exists():
        write_atomically(folder / MARK, _MARK_TEXT)


def statement_of(log: Path) -> Path:
    """The file in which whoever hands over a log without dates says when it was recorded."""
    return log.with_name(log.name + _STATEMENT)


def stated_period(log: Path) -> Period | None:
    path = statement_of(log)
    return Period(**dict(read_toml(_Statement, path))) if path.exists() else None


def files_of(log: Path, mapping: Map | None, *, was_read: bool) -> list[Path]:
    """The files that make up a log, and no other that lies in its folder.

    Any document may have a table's name. So a table counts only if it was read as a log, or can be.
    """
    from covey.core.importing import importer, tables  # they load codecs

    if (files := importer.recorded_files(log)) is not None:
        return files
    rules = mapping.channels.values() if mapping and log.is_dir() else ()
    patterns = {(rule.file or "*").lower() for rule in rules if rule.columns} or {"*"}

    def is_log(table: Path) -> bool:
        if was_read:
            return any(fnmatch(table.name.lower(), pattern) for pattern in patterns)
        for attempt in (mapping, None) if mapping else (None,):
            with suppress(InputError):
                return bool(importer.inspect(table, attempt).channels)
        return False

    return [table for table in tables.files_of(log) if table.is_file() and is_log(table)]


def digest_of(files: list[Path]) -> str:
    """Of their bytes alone, so that a copy under other names has the same."""
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:32]


def delete(log: Path, files: list[Path]) -> None:
    """Delete a log's files, and the folders that this leaves empty. A link goes, and no more."""
    if not files:
        return
    if log.is_symlink():
        files = [log]
    # What shows a folder to be a log goes last, so that a deletion that was cut off is finished.
    remove(*sorted(files, key=lambda path: path.name in ("package.json", "info.json")))
    remove(statement_of(log))
    folders = {folder for path in files for folder in path.parents if folder.is_relative_to(log)}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            folder.rmdir()

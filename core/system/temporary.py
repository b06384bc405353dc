"""Temporary files and folders, and the strays that a killed command leaves of them.

The maker holds a lock on each, which the kernel drops when the process dies. One without a lock is
therefore a stray, and the next command that works in its folder clears it.
"""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from covey.core.system import locks

PARTIAL = ".partial-"  # the first release added only random letters, as a user's name might
_PREFIX = f"{PARTIAL}covey-"
_SHREDDED_BYTES = 2**16  # enough for a key; a large file is only deleted


@contextmanager
def temporary_folder(
    parent: Path | None = None, *, linked_from: Path | None = None
) -> Iterator[Path]:
    """Make a private folder that lasts as long as the block, and clear the strays beside it.

    `parent` is the system's temporary folder by default. If the process is killed, clearing the
    folder `linked_from` clears this one too.
    """
    parent = parent or system_folder()
    clear_strays(parent)
    with _held(parent, is_folder=True) as (path, _):
        link = linked_from and linked_from / path.name
        try:
            if link:
                with suppress(OSError):  # it may be mounted read-only
                    link.symlink_to(path.absolute())
            yield path
        finally:
            _delete(path)
            if link and link.is_symlink():
                link.unlink(missing_ok=True)


@contextmanager
def temporary_file(parent: Path) -> Iterator[tuple[Path, int]]:
    """Make a private file, and give its path and descriptor. It goes unless it is renamed."""
    with _held(parent, is_folder=False) as (path, descriptor):
        try:
            yield path, descriptor
        finally:
            shred_file(path)


def system_folder() -> Path:
    return Path(tempfile.gettempdir())


def strays(folder: Path, *, is_coveys: bool = False) -> list[Path]:
    """What killed commands left in a folder.

    Unless it `is_coveys`, it may hold other people's files, so only this user's strays count,
    and not those of the first release.
    """
    try:
        named = list(folder.glob(f"{PARTIAL if is_coveys else _PREFIX}*"))
    except OSError:
        return []
    return [path for path in named if (is_coveys or _is_mine(path)) and _is_abandoned(path)]


def strays_under(root: Path) -> list[Path]:
    """Those at any depth of a folder that only Covey writes to, whichever release left them."""
    paths: list[Path] = []
    for parent, folders, files in os.walk(root):
        paths += [Path(parent, name) for name in folders + files if name.startswith(PARTIAL)]
        folders[:] = [name for name in folders if not name.startswith(PARTIAL)]
    return list(filter(_is_abandoned, paths))


def clear(paths: Iterable[Path]) -> None:
    """Delete strays. One that stays raises `OSError`."""
    for path in paths:
        if not path.is_symlink():
            _delete(path)
            continue
        target = path.readlink()
        if target.name == path.name and not target.is_symlink():
            _delete(target)
        path.unlink(missing_ok=True)


def clear_strays(folder: Path) -> None:
    """Delete a folder's strays, as far as this user may."""
    for path in strays(folder):
        with suppress(OSError):
            clear([path])


def shred_file(path: Path, most_bytes: float = _SHREDDED_BYTES) -> None:
    """Delete a file, and first overwrite it with zeros unless it is larger than `most_bytes`."""
    with suppress(OSError), path.open("r+b", buffering=0) as file:  # it goes in any case
        if (size := os.fstat(file.fileno()).st_size) <= most_bytes:
            file.write(bytes(size))
            os.fsync(file.fileno())
    path.unlink(missing_ok=True)


@contextmanager
def _held(parent: Path, *, is_folder: bool) -> Iterator[tuple[Path, int]]:
    while True:  # until it is locked, another command may take it for a stray
        path = parent / f"{_PREFIX}{secrets.token_hex(8)}"
        if is_folder:
            path.mkdir(0o700)
        try:
            flags = os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT | os.O_EXCL
            descriptor = os.open(path, flags, 0o600)
        except FileNotFoundError:
            if is_folder:
                continue
            raise
        try:
            with suppress(OSError):  # without locks, nothing on this disk is taken for a stray
                locks.lock(descriptor)
            if path.exists():
                yield path, descriptor
                return
        finally:
            os.close(descriptor)


def _is_mine(path: Path) -> bool:
    try:
        return path.lstat().st_uid == os.geteuid()
    except OSError:
        return False


def _is_abandoned(path: Path) -> bool:
    """An empty one is deleted at once, under the lock, since its maker may be about to take it."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:
        return path.is_symlink()
    except PermissionError:  # another user's command left it in Covey's own folder
        return True
    try:
        if not locks.try_lock(descriptor, shared=True):
            return False
        if not (path.is_symlink() or _has_contents(path, descriptor)):
            _delete(path)
            return False
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return os.path.lexists(path)


def _has_contents(path: Path, descriptor: int) -> bool:
    return any(path.iterdir()) if path.is_dir() else os.fstat(descriptor).st_size > 0


def _delete(path: Path) -> None:
    if not path.is_dir():
        shred_file(path)
        return
    shutil.rmtree(path, ignore_errors=True)  # another command may be clearing it too
    if path.exists():
        shutil.rmtree(path)

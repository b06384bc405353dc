"""Locks on names, for slow work that must not hold the writers' lock.

A claim keeps out other threads and processes, and ends with its process. It is a lock on one byte
of an empty file, so it needs no room on the disk. Take it before the writers' lock, never after.
"""

import fcntl
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from covey.core.values import sha256

FILE = "claims.lock"
_RETRY_S = 0.02


@dataclass
class _LockFile:
    """A process opens it once, since closing any descriptor ends all of its POSIX locks."""

    descriptor: int
    users: int = 0
    locked: set[int] = field(default_factory=set)


_guard = threading.Lock()
_files: dict[Path, _LockFile] = {}


@contextmanager
def claim(fleet: Path, names: Collection[str], *, wait: bool = True) -> Iterator[list[str]]:
    """Claim names in a fleet directory. Without `wait`, it gives only those that were free."""
    path, taken = fleet.resolve() / FILE, {}
    with _guard:
        if path not in _files:
            _files[path] = _LockFile(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        file = _files[path]
        file.users += 1
    try:
        for name in sorted(set(names)):  # in one order, so that two callers cannot deadlock
            offset = int(sha256(name.encode())[:15], 16)
            while not (is_taken := _take(file, offset)) and wait:
                time.sleep(_RETRY_S)
            if is_taken:
                taken[name] = offset
        yield list(taken)
    finally:
        with _guard:
            for offset in taken.values():
                fcntl.lockf(file.descriptor, fcntl.LOCK_UN, 1, offset)
                file.locked.remove(offset)
            file.users -= 1
            if not file.users:
                os.close(_files.pop(path).descriptor)


def _take(file: _LockFile, offset: int) -> bool:
    with _guard:
        if offset in file.locked:
            return False
        try:
            fcntl.lockf(file.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            return False
        file.locked.add(offset)
        return True

"""The locks that `filelock.FileLock` cannot give. Use that for an ordinary lock file.

It cannot lock a folder or a file that it may not write, as a full or read-only disk needs. It has
no shared lock. It unlocks on release, even for child processes that inherited the lock. And it
polls, so a busy holder can starve a process that waits.

The kernel drops each of these locks when its last descriptor closes, so a crash leaves none behind.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, *, create: bool = False) -> Iterator[int]:
    """Wait for the lock on a folder or file, and give its descriptor. It cannot be nested."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT if create else os.O_RDONLY, 0o644)
    try:
        lock(descriptor)
        yield descriptor
    finally:
        os.close(descriptor)


def lock(descriptor: int) -> None:
    """Wait for the lock on an open file or folder."""
    fcntl.flock(descriptor, fcntl.LOCK_EX)


def try_lock(descriptor: int, *, shared: bool = False, timeout_s: float = 0.0) -> bool:
    """Lock an open file or folder. Returns False if another still holds it after the timeout."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.02)


def claim(path: Path, timeout_s: float = 0.0) -> int | None:
    """Lock a folder until the returned descriptor is closed. Returns None if another holds it."""
    descriptor = os.open(path, os.O_RDONLY)
    if try_lock(descriptor, timeout_s=timeout_s):
        return descriptor
    os.close(descriptor)
    return None

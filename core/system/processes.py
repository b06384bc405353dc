"""Processes that never outlive the one that started them."""

import logging
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NoReturn

from covey.core.errors import InputError
from covey.core.system import locks, service_log

_log = logging.getLogger(__name__)


def spawn(
    module: str, *arguments: object, environment: Mapping[str, str], keep: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """In its own session, so that Ctrl-C reaches only the parent."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env={**os.environ, **environment},
        pass_fds=keep,
        start_new_session=True,
    )


def end(process: subprocess.Popen[bytes], grace_s: float = 0.0) -> None:
    if grace_s:
        process.terminate()
    try:
        process.wait(grace_s)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    if process.stdin:
        process.stdin.close()


def run_part(name: str, main: Callable[[threading.Event], object]) -> NoReturn:
    """Be a spawned part of the server. `main` returns soon after its event is set."""
    die_with_parent()
    service_log.start(name)
    threading.excepthook = lambda thrown: _log.error("a thread failed", exc_info=thrown.exc_value)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # each robot holds a socket, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        main(until_signalled())
    except Exception:
        _log.exception("it cannot go on; see `covey doctor`")
        os._exit(1)
    os._exit(0)  # whatever other threads are doing can be done again


def die_with_parent() -> None:
    """However the parent ends, its end of the pipe closes."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def give_way() -> None:
    """To the robot's controller. Threads made from now on inherit this."""
    os.nice(19)
    with suppress(AttributeError, OSError):  # Linux only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        Path("/proc/self/oom_score_adj").write_text("1000")


def until_signalled() -> threading.Event:
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup
            signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop


@contextmanager
def sole_owner(path: Path, service: str) -> Iterator[IO[bytes]]:
    """Hold a service's lock file. Processes that are given its descriptor share the lock."""
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+b", buffering=0) as file:
        # A killed service's parts take a moment to follow it.
        if not locks.try_lock(file.fileno(), timeout_s=2):
            raise InputError(f"{path.parent}: `{service}` is already running there")
        yield file


def is_owned(path: Path) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return not locks.try_lock(file.fileno(), shared=True)

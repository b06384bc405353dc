"""What keeps failing on a robot, for its status and its log."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager

from covey.core.errors import InputError, RefusedError

_log = logging.getLogger(__name__)
_EXPECTED = OSError, InputError, RefusedError


class Problems:
    """The last failure of each task. Each is logged once, and kept until the task succeeds."""

    def __init__(self) -> None:
        self.errors: dict[str, Exception] = {}

    @contextmanager
    def attempt(self, task: str) -> Iterator[None]:
        """Run a task whose failure must not stop the next."""
        try:
            yield
        except Exception as error:
            if (text := _describe(task, error)) != self.texts().get(task):
                _log.warning("%s", text, exc_info=not isinstance(error, _EXPECTED))
            self.errors[task] = error
        else:
            self.errors.pop(task, None)

    def texts(self) -> dict[str, str]:
        """By task. Any thread may ask."""
        return {task: _describe(task, error) for task, error in self.errors.copy().items()}


def _describe(task: str, error: Exception) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{task}: its disk is full"
    return f"{task}: {error}" if isinstance(error, _EXPECTED) else f"{task}: {error!r}"

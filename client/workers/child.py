"""A process that the service starts and kills."""

import logging
import subprocess
import time

from covey.client.directory import RobotDirectory
from covey.core.system import processes

_RESTART_S = 10.0  # for one that died by itself
_THREAD_LIMITS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "ARROW_IO_THREADS"


class Child:
    def __init__(self, module: str, directory: RobotDirectory) -> None:
        self._module, self._directory = module, directory
        self._process: subprocess.Popen[bytes] | None = None
        self._not_before_s = 0.0

    @property
    def has_failed(self) -> bool:
        """Whether it died by itself, too recently to be started again."""
        return not self.is_alive() and time.monotonic() < self._not_before_s

    def is_alive(self) -> bool:
        if self._process and (status := self._process.poll()) is not None:
            self.end()
            if status:
                logging.getLogger(__name__).error("%s ended with status %s", self._module, status)
                self._not_before_s = time.monotonic() + _RESTART_S
        return self._process is not None

    def start(self, *arguments: object) -> None:
        if not (self.is_alive() or self.has_failed):
            limits = dict.fromkeys(_THREAD_LIMITS, str(self._directory.settings.threads))
            module, path = f"covey.client.workers.{self._module}", self._directory.path
            self._process = processes.spawn(module, path, *arguments, environment=limits)

    def end(self) -> None:
        if self._process:
            processes.end(self._process)
            self._process = None

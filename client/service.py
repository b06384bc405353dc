"""`covey robot run`. Three threads, so that nothing slow can delay a stop.

One samples the conditions. One talks to the server. The main one only compares the latest of both
with the rules, and starts or kills the executor.
"""

import logging
import shutil
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

from covey.client import status
from covey.client.conditions import Callback, Reason, Sample, Sensor, hindrances
from covey.client.contact import Contact
from covey.client.robot import Robot
from covey.client.settings import Readings
from covey.core import processes
from covey.core.clock import SystemClock

_log = logging.getLogger(__name__)
_SAMPLE_S, _TICK_S = 0.4, 0.1
_FRESH_S = 1.7  # an older sample is unknown. With a tick, that keeps a stop within 2 s
_RESTART_S = 10.0  # for an executor that died by itself
_THREAD_LIMITS = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "ARROW_IO_THREADS"
LEAST_FREE_BYTES = 2**20
READY = Readings(charging=True, idle=True, unmetered=True, battery_percent=100, temperature_c=0)


def run(path: Path, stop: threading.Event, conditions: Callback | None = None) -> None:
    """Until `stop` is set. `conditions` takes the place of the callback in robot.toml."""
    service = _Service(Robot(path, SystemClock()), conditions, stop)
    with processes.sole_owner(path / status.FILE, "covey robot run") as file:
        for work in service.sample, service.contact.keep_up:
            threading.Thread(target=work, daemon=True).start()
        shown = None
        try:
            while True:
                if (live := service.tick()) != shown:
                    with suppress(OSError):
                        status.publish(file, live)
                    if not shown or live.reasons != shown.reasons:
                        _log.info(
                            "training"
                            if live.training
                            else f"not training: {'; '.join(live.reasons)}"
                        )
                    shown = live
                if stop.wait(_TICK_S if live.training else _SAMPLE_S):
                    break
        finally:
            stop.set()
            service.end_executor()
            service.contact.sign_off()


class _Service:
    def __init__(self, robot: Robot, callback: Callback | None, stop: threading.Event) -> None:
        self._directory, self._stop = robot.directory, stop
        self._settings = settings = robot.directory.settings
        self._sensor = Sensor(robot.directory.path, settings.conditions, callback)
        self._sampled = Sample(Readings()), time.monotonic()
        self._executor: subprocess.Popen[bytes] | None = None
        self._not_before_s, self._lock = 0.0, threading.RLock()
        self.contact = Contact(robot, stop, self._is_unmetered, self.end_executor)

    def sample(self) -> None:
        while True:
            began_s = time.monotonic()
            self._sampled = self._sensor.sample(), began_s
            if self._stop.wait(max(began_s + _SAMPLE_S - time.monotonic(), 0.01)):
                return

    def tick(self) -> status.Live:
        sample, contact = self._latest(), self.contact
        with self._lock:
            reasons = contact.hindrances() + hindrances(sample, self._settings.conditions)
            if shutil.disk_usage(self._directory.path).free < LEAST_FREE_BYTES:
                reasons.insert(0, Reason("disk full", "its disk is full"))
            contact.report(reasons)
            texts = [each.text for each in reasons] + contact.idleness()
            if self._executor and self._executor.poll() is not None:
                _log.error("the executor ended with status %s", self._executor.returncode)
                self.end_executor()
                self._not_before_s = time.monotonic() + _RESTART_S
            if not texts and time.monotonic() < self._not_before_s:
                texts = ["its executor died, and starts again soon"]
            if texts:
                self.end_executor()
            elif self._executor is None:
                self._executor = processes.spawn(
                    "covey.client.executor",
                    self._directory.path,
                    contact.ahead_s,
                    environment=dict.fromkeys(_THREAD_LIMITS, str(self._settings.threads)),
                )
        return status.Live(
            training=not texts,
            reasons=tuple(texts),
            problems=tuple(contact.problems.copy().values()),
            conditions=sample.readings,
            checked_in=contact.orders and contact.orders.time.replace(microsecond=0),
        )

    def end_executor(self) -> None:
        with self._lock:
            if self._executor:
                processes.end(self._executor)
                self._executor = None

    def _latest(self) -> Sample:
        sample, began_s = self._sampled
        if time.monotonic() - began_s > _FRESH_S:
            return Sample(Readings(), ("a source of conditions does not answer",))
        return sample

    def _is_unmetered(self) -> bool:
        sample = self._latest()
        return bool(sample.readings.unmetered) and not sample.faults

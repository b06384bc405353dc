"""`covey robot run`. It has threads, so that nothing slow can delay a stop.

One samples the conditions, one looks for new logs and tends the policy slots, and one talks to the
server. The main one only compares what they found with the rules, and starts or kills the executor
and the digester.
"""

import logging
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from covey.client import status
from covey.client.robot import Robot
from covey.client.service.conditions import Callback, Reason, Sample, Sensor, hindrances
from covey.client.service.sync_loop import SyncLoop
from covey.client.settings import Readings
from covey.client.storage import ingest_progress, watched
from covey.client.workers.child import Child
from covey.core.errors import InputError
from covey.core.system import processes
from covey.core.system.clock import SystemClock

_log = logging.getLogger(__name__)
_SAMPLE_S, _TICK_S = 0.4, 0.1
_FRESH_S = 1.7  # an older sample is unknown. With a tick, that keeps a stop within 2 s
_NEWS_S = 2.0
LEAST_FREE_BYTES = 2**20
READY = Readings(charging=True, idle=True, unmetered=True, battery_percent=100, temperature_c=0)


def run(path: Path, stop: threading.Event, conditions: Callback | None = None) -> None:
    """Until `stop` is set. `conditions` takes the place of the callback in robot.toml."""
    (robot := Robot(path, SystemClock())).mender.mend()
    service = _Service(robot, conditions, stop)
    with processes.sole_owner(path / status.FILE, "covey robot run") as file:
        for work in service.sample, service.watch_logs, service.contact.keep_up:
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
            service.end_children()
            service.contact.sign_off()


class _Service:
    def __init__(self, robot: Robot, callback: Callback | None, stop: threading.Event) -> None:
        self._directory, self._slots, self._stop = robot.directory, robot.slots, stop
        self._mender = robot.mender
        self._settings = settings = robot.directory.settings
        self._sensor = Sensor(robot.directory.path, settings.conditions, callback)
        self._sampled = Sample(Readings()), time.monotonic()
        self._executor = Child("training", robot.directory)
        self._digester, self._lock = Child("ingestion", robot.directory), threading.Lock()
        self._staged = False
        self._news: object = False
        self._digested: object = False
        self.contact = SyncLoop(robot, stop, self._is_unmetered, self.end_children)

    def watch_logs(self) -> None:
        while True:
            self._mender.mend()  # before a trial blames a damaged policy
            with suppress(OSError, InputError):
                watched.claim(self._directory)  # before the robot's software fills it
            with suppress(OSError, InputError):
                self._news = ingest_progress.news(self._directory)
            with suppress(OSError, InputError):
                sample = self._latest()
                self._slots.tend(idle=bool(sample.readings.idle) and not sample.faults)
                self._staged = self._slots.index.staged is not None
            if self._stop.wait(_NEWS_S):
                return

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
            if self._staged and (sample.faults or not sample.readings.idle):
                reasons.insert(0, Reason("release awaits idle", "a release waits until it is idle"))
            if shutil.disk_usage(self._directory.path).free < LEAST_FREE_BYTES:
                reasons.insert(0, Reason("disk full", "its disk is full"))
            contact.report(reasons)
            texts = [reason.text for reason in reasons] + contact.idleness()
            if not texts and self._executor.has_failed:
                texts = ["its executor died, and starts again soon"]
            if texts:
                self._executor.end()
            else:
                self._executor.start(contact.ahead_s)
            self._tend_digester()
        return status.Live(
            training=not texts,
            reasons=tuple(texts),
            problems=tuple(contact.problems.copy().values()),
            conditions=sample.readings,
            checked_in=contact.orders and contact.orders.time.replace(microsecond=0),
        )

    def end_children(self) -> None:
        with self._lock:
            self._executor.end()
            self._digester.end()
            self._digested = False

    def _tend_digester(self) -> None:
        if self._digester.has_failed or not self.contact.may_touch_logs:
            self._digester.end()
            self._digested = False
        elif self._news and self._news != self._digested and not self._digester.is_alive():
            self._digester.start()
            self._digested = self._news

    def _latest(self) -> Sample:
        sample, began_s = self._sampled
        if time.monotonic() - began_s > _FRESH_S:
            return Sample(Readings(), ("a source of conditions does not answer",))
        return sample

    def _is_unmetered(self) -> bool:
        sample = self._latest()
        return bool(sample.readings.unmetered) and not sample.faults

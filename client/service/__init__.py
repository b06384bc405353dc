"""`covey robot run`. It has threads, so that nothing slow can delay a stop.

One samples the conditions, one looks for new logs and tends the policy slots, and one talks to the
server. The main one only compares their readings with the rules, and starts or kills the training
and ingestion processes. Start at `run`.
"""

import logging
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from covey.client import status
from covey.client.robot import Robot
from covey.client.service.conditions import Callback, Reason, Sample, Sensor, not_ready_reasons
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
    """Run the robot's service in the directory `path` until `stop` is set: `covey robot run`.

    `conditions` is a function that says whether the robot is idle, charging and so on. It replaces
    the callback in robot.toml. Raises `InputError` if `path` is no robot's, or is already served.

        run(Path("/var/lib/covey"), threading.Event(), lambda: {"idle": robot.is_docked()})
    """
    robot = Robot(path, SystemClock())
    robot.repairer.repair()
    service = _Service(robot, conditions, stop)
    with processes.sole_owner(path / status.FILE, "covey robot run") as file:
        for work in service.sample, service.watch_logs, service.sync_loop.run:
            threading.Thread(target=work, daemon=True).start()
        shown = None
        try:
            while True:
                if (live := service.tick()) != shown:
                    with suppress(OSError):
                        status.publish(file, live)
                    if not shown or live.reasons != shown.reasons:
                        reasons = "; ".join(live.reasons)
                        _log.info("training" if live.training else f"not training: {reasons}")
                    shown = live
                if stop.wait(_TICK_S if live.training else _SAMPLE_S):
                    break
        finally:
            stop.set()
            service.end_children()
            service.sync_loop.sign_off()


class _Service:
    def __init__(self, robot: Robot, callback: Callback | None, stop: threading.Event) -> None:
        self._directory, self._slots, self._stop = robot.directory, robot.slots, stop
        self._robot = robot
        self._sensor = Sensor(robot.directory.path, robot.directory.settings.conditions, callback)
        self._sampled = Sample(Readings()), time.monotonic()
        self._training = Child("training", robot.directory)
        self._ingestion, self._lock = Child("ingestion", robot.directory), threading.Lock()
        self._staged = False
        self._news: object = False
        self._ingested: object = False
        self.sync_loop = SyncLoop(robot, stop, self._is_unmetered, self.end_children)

    def watch_logs(self) -> None:
        while True:
            self._robot.repairer.repair()  # before a trial blames a damaged policy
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
        sample, sync_loop = self._latest(), self.sync_loop
        with self._lock:
            reasons = sync_loop.not_ready_reasons()
            reasons += not_ready_reasons(sample, self._directory.settings.conditions)
            if self._staged and (sample.faults or not sample.readings.idle):
                reasons.insert(0, Reason("release awaits idle", "a release waits until it is idle"))
            if shutil.disk_usage(self._directory.path).free < LEAST_FREE_BYTES:
                reasons.insert(0, Reason("disk full", "its disk is full"))
            sync_loop.report(reasons)
            texts = [reason.text for reason in reasons] + sync_loop.idleness()
            if not texts and self._training.has_failed:
                texts = ["its training process died, and starts again soon"]
            if texts:
                self._training.end()
            else:
                self._training.start(self._robot.clock_ahead.total_seconds())
            self._supervise_ingestion()
        return status.Live(
            training=not texts,
            reasons=tuple(texts),
            problems=tuple(self._robot.problems.texts().values()),
            conditions=sample.readings,
            checked_in=sync_loop.orders and sync_loop.orders.time.replace(microsecond=0),
        )

    def end_children(self) -> None:
        with self._lock:
            self._training.end()
            self._ingestion.end()
            self._ingested = False

    def _supervise_ingestion(self) -> None:
        if self._ingestion.has_failed or not self.sync_loop.may_touch_logs:
            self._ingestion.end()
            self._ingested = False
        elif self._news and self._news != self._ingested and not self._ingestion.is_alive():
            self._ingestion.start()
            self._ingested = self._news

    def _latest(self) -> Sample:
        sample, began_s = self._sampled
        if time.monotonic() - began_s > _FRESH_S:
            return Sample(Readings(), ("a source of conditions does not answer",))
        return sample

    def _is_unmetered(self) -> bool:
        sample = self._latest()
        return bool(sample.readings.unmetered) and not sample.faults

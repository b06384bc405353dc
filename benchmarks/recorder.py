"""How long one call takes a 1 kHz control loop while four cameras run.

The peer is the `mcap` writer, called in the loop, with its default chunks and compression. It is
given telemetry only, and does not sync: the cameras still run, into a Covey recorder, so that both
sides have the same load.
"""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from mcap.writer import Writer

from covey.client.directory import RobotDirectory
from covey.client.recorder import Recorder
from covey.client.settings import RobotSettings
from covey.client.storage import retention
from covey.core import signals
from covey.core.package.reader import Package
from covey.core.protocol.consent import Purpose
from covey.core.values import Array

CAMERAS, FRAME_HZ, LOOP_HZ = 4, 30, 1000
WIDTHS = {
    signals.ORIENTATION: 4,
    signals.ANGULAR_VELOCITY: 3,
    signals.ACCELERATION: 3,
    signals.JOINT_POSITION: 12,
    signals.JOINT_VELOCITY: 12,
    signals.JOINT_TORQUE: 12,
    signals.CONTACT_FORCE: 4,
}


def compare(*, quick: bool) -> dict[str, Any]:
    seconds = 1 if quick else 15
    ours, peer = _measure(seconds, with_mcap=False), _measure(seconds, with_mcap=True)
    return {
        "ours": ours["call_us"]["p99"],
        "peer": peer["call_us"]["p99"],
        "unit": "microseconds a call, 99th percentile",
        "ratio": round(peer["call_us"]["p99"] / ours["call_us"]["p99"], 2),
        "seconds": seconds,
        "covey": ours,
        "mcap": {"call_us": peer["call_us"]},
    }


def _measure(seconds: int, *, with_mcap: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "peer.mcap").open("wb") as file:
        directory = RobotDirectory.create(
            Path(folder, "robot"), RobotSettings(name="a", hardware="a")
        )
        directory.update_state(consent={Purpose.RECORD})
        mcap = Writer(file)
        mcap.start()
        topic = mcap.register_channel("state", "", 0, {"widths": json.dumps(WIDTHS)})

        def to_mcap(**channels: Array) -> None:
            now = time.time_ns()
            rows = (np.asarray(channel, np.float32).tobytes() for channel in channels.values())
            mcap.add_message(topic, now, b"".join(rows), now)

        with Recorder(directory.path) as recorder:
            pictures_ns: list[int] = []
            cameras = [
                threading.Thread(target=_film, args=(recorder, camera, seconds, pictures_ns))
                for camera in range(CAMERAS)
            ]
            for camera in cameras:
                camera.start()
            calls_ns = _control(to_mcap if with_mcap else recorder.log, seconds)
            for camera in cameras:
                camera.join()
        packages = [Package(day) for day in retention.days(directory)]
        rows = sum(
            package.channels[signals.ORIENTATION].rows for package in packages if package.channels
        )
        frames = sum(
            1 for package in packages for at in package.cameras for _ in package.pictures(at)
        )
    return {
        "call_us": _spread(calls_ns),
        "picture_us": _spread(pictures_ns),
        "rows": rows,
        "rows_dropped": len(calls_ns) - rows,
        "frames": frames,
        "frames_dropped": len(pictures_ns) - frames,
    }


def _control(log: Callable[..., None], seconds: int) -> list[int]:
    random, taken = np.random.default_rng(0), []
    for _ in _ticks(LOOP_HZ, seconds):
        channels = {name: random.standard_normal(width) for name, width in WIDTHS.items()}
        before = time.perf_counter_ns()
        log(**channels)
        taken.append(time.perf_counter_ns() - before)
    return taken


def _film(recorder: Recorder, camera: int, seconds: int, taken: list[int]) -> None:
    """A pan across a textured scene with a sensor's noise."""
    random = np.random.default_rng(camera)
    scene = random.integers(0, 250, (30, 80, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    scene += random.integers(0, 6, scene.shape, np.uint8)
    for tick in _ticks(FRAME_HZ, seconds):
        pixels = scene[:, (left := 3 * tick % 640) : left + 640]
        before = time.perf_counter_ns()
        recorder.picture(camera, pixels)
        taken.append(time.perf_counter_ns() - before)


def _ticks(rate_hz: int, seconds: int) -> Iterator[int]:
    start = time.perf_counter()
    for tick in range(rate_hz * seconds):
        time.sleep(max(start + tick / rate_hz - time.perf_counter(), 0))
        yield tick


def _spread(taken_ns: list[int]) -> dict[str, float]:
    levels = {"p50": 50, "p99": 99, "p99.9": 99.9, "max": 100}
    return {name: round(float(np.percentile(taken_ns, at)) / 1e3, 1) for name, at in levels.items()}

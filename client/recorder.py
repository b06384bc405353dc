"""What a control loop calls. A call only copies into shared memory; another process writes."""

import json
import logging
import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Self, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter, ValidationError

from covey.client.directory import RobotDirectory
from covey.client.storage.retention import DAYS
from covey.core.errors import InputError
from covey.core.package.records import EPISODE_END, EPISODE_START, NOTE, Source
from covey.core.package.rings import CAMERAS, CLOUDS, SOUND, TELEMETRY, Kind, Lanes, WriterState
from covey.core.protocol.consent import Purpose
from covey.core.system import service_log
from covey.core.system.processes import end, spawn
from covey.core.values import Array, Label, Name, describe

A = TypeVar("A", bound=ArrayLike)

MAX_ROW_VALUES = 2**16  # in one call
MAX_TEXT = 2**14  # characters
MAX_DEPTH_POINTS = 160 * 120  # a larger depth picture is thinned

_log = logging.getLogger(__name__)
_LAST_S = 1e10
_START_S = 120.0
_RECORDING, _ROW = int(WriterState.RECORDING), int(Kind.ROW)
_NAME = TypeAdapter[str](Name)
_LABEL = TypeAdapter[str](Label)


class Recorder:
    """Records what a robot sees and does, from your control loop, while there is consent.

    Any thread may call. A time is in seconds since 1970, and is now if left out. Arguments of the
    wrong shape raise `InputError`, with or without consent to `record`. No other call raises or
    waits, except to open and to close it. Only one recorder can be open in a robot's directory.

        with Recorder("/var/lib/covey") as recorder:
            robot.apply(recorder.step(observation, policy(observation), robot.operator_action()))
    """

    def __init__(self, robot_directory: str | os.PathLike[str], *, reserve_mb: float = 256) -> None:
        """Waits for the writer to start. It leaves `reserve_mb` of the disk free."""
        path = RobotDirectory(Path(robot_directory).absolute()).path
        (path / DAYS).mkdir(0o700, exist_ok=True)
        memory = os.memfd_create("covey-recorder")
        try:
            self._lanes = Lanes(memory)
            one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self._process = spawn(
                __name__, path, memory, reserve_mb, environment=one_thread, keep=[memory]
            )
        finally:
            os.close(memory)
        self._state, self._rings = self._lanes.state, self._lanes.rings
        self._labels: dict[tuple[object, ...], bytes] = {}
        self._widths: dict[str, int] = {}
        self._missed_writer = False
        deadline = time.monotonic() + _START_S
        while self._state[0] == WriterState.STARTING and self._process.poll() is None:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        if (state := self._state[0]) in (WriterState.STARTING, WriterState.REFUSED):
            end(self._process)
            raise InputError(
                f"{path}: another recorder is running there; share that one, or close it"
                if state == WriterState.REFUSED
                else f"{path}: the recorder's writer did not start; see its log on standard error"
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_recording(self) -> bool:
        """False without consent, and if the writer has ended."""
        return self._state[0] == _RECORDING and self._process.poll() is None

    @property
    def dropped(self) -> dict[str, int]:
        """How much was lost, by lane: `telemetry`, `sound`, `clouds` and `camera_N`."""
        return self._lanes.dropped()

    def log(self, time_s: float | None = None, **channels: ArrayLike) -> None:
        """Record one row of each channel, flattened. A channel keeps its width for the day."""
        try:
            rows = [np.asarray(channel, np.float32).tobytes() for channel in channels.values()]
        except (TypeError, ValueError) as error:
            raise InputError(f"one of {list(channels)} is not numbers ({error})") from None
        layout = (*channels, *map(len, rows))
        if (label := self._labels.get(layout)) is None:
            widths = {name: len(row) // 4 for name, row in zip(channels, rows, strict=True)}
            label = self._labels[layout] = self._label(widths)
        self._put(TELEMETRY, _ROW, time_s, label, b"".join(rows))

    def step(
        self,
        observation: ArrayLike,
        proposed: A,
        operator_action: A | None = None,
        *,
        time_s: float | None = None,
        **channels: ArrayLike,
    ) -> A:
        """Record a step of the policy, and return what to do: the operator's action, if any."""
        action = proposed if operator_action is None else operator_action
        self.log(
            time_s,
            observation=observation,
            proposed=proposed,
            action=action,
            operator=operator_action is not None,
            **channels,
        )
        return action

    def begin_episode(
        self,
        policy_sha256: str | None = None,
        *,
        demonstration: bool = False,
        task: str | None = None,
        time_s: float | None = None,
    ) -> None:
        """Begin an episode of the named policy, or a demonstration, in which a person drives.

        `task` says what is to be done. Runs pick episodes by `demonstration` and `task`, and the
        privacy guarantee does not cover either, so put nothing personal in them.
        """
        if policy_sha256 is not None and not _is_digest(policy_sha256):
            raise InputError(
                f"{policy_sha256!r} is not a SHA-256 digest; "
                "pass `policy.begin_episode().policy_sha256`"
            )
        if task is not None:
            try:
                task = _LABEL.validate_python(task)
            except ValidationError as error:
                raise InputError(f"task: {describe(error)}") from None
        self._mark(
            time_s,
            kind=EPISODE_START,
            policy_sha256=policy_sha256,
            demonstration=bool(demonstration),
            task=task,
        )

    def end_episode(self, succeeded: bool | None, *, time_s: float | None = None) -> None:
        """End the episode, and say whether it succeeded, or None if that is unknown."""
        outcome = None if succeeded is None else bool(succeeded)
        self._mark(time_s, kind=EPISODE_END, succeeded=outcome)

    def note(self, text: str, *, kind: str = NOTE, time_s: float | None = None) -> None:
        """Mark a moment in the log with some text."""
        self._mark(time_s, kind=_text(kind), text=_text(text))

    def command(
        self, source: Source, text: str = "", values: ArrayLike = (), *, time_s: float | None = None
    ) -> None:
        """Record a command from "teleoperation", "autonomy" or "policy", as text or numbers."""
        if source not in get_args(Source):
            raise InputError(f"a command comes from one of {get_args(Source)}, not {source!r}")
        if (numbers := _array("a command's values", values, np.float64)).size > MAX_ROW_VALUES:
            raise InputError(f"a command has at most {MAX_ROW_VALUES:,} values")
        label = json.dumps({"source": source, "text": _text(text)}).encode()
        self._put(TELEMETRY, Kind.COMMAND, time_s, label, numbers.tobytes())

    def picture(self, camera: int, pixels: Array, *, time_s: float | None = None) -> None:
        """Record an RGB frame, as uint8 [height, width, 3]. Call it from the camera's thread.

        A policy's cameras are numbered from 0, in the order of its contract.
        """
        if (lane := f"camera_{camera}") not in self._rings:
            raise InputError(f"cameras are numbered from 0 to {CAMERAS - 1}, not {camera!r}")
        pixels = _array(lane, pixels)
        if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3:
            raise InputError(f"{lane}: give RGB as uint8 [height, width, 3], not {_form(pixels)}")
        self._put_array(lane, Kind.PICTURE, time_s, pixels)

    def sound(self, samples: Array, rate_hz: int, *, time_s: float | None = None) -> None:
        """Record audio [n] or [n, microphones], as int16 or as floats from -1 to 1.

        The samples start at `time_s`, or else end now.
        """
        samples = _array("sound", samples)
        if samples.ndim not in (1, 2) or (samples.dtype != np.int16 and samples.dtype.kind != "f"):
            raise InputError(
                f"give sound as int16 or floats, [n] or [n, microphones], not {_form(samples)}"
            )
        if not 1000 <= rate_hz <= 384_000:
            raise InputError(f"sound has a rate from 1,000 to 384,000 Hz, not {rate_hz}")
        start_s = max(time.time() - len(samples) / rate_hz, 0) if time_s is None else time_s
        self._put_array(SOUND, Kind.SOUND, start_s, samples, rate_hz=int(rate_hz))

    def points(self, points_m: ArrayLike, *, time_s: float | None = None) -> None:
        """Record a point cloud [n, 3], in the body's frame, with z up."""
        points = _array("points", points_m, np.float32)
        if points.ndim != 2 or points.shape[1] != 3:
            raise InputError(f"give points as [n, 3], not {list(points.shape)}")
        self._put_array(CLOUDS, Kind.POINTS, time_s, points)

    def depth(
        self,
        depth_m: Array,
        intrinsics: ArrayLike,
        camera_to_body: ArrayLike,
        *,
        time_s: float | None = None,
    ) -> None:
        """Record a depth picture [height, width] as points. 0 or NaN marks an unknown depth.

        `intrinsics` is (fx, fy, cx, cy) or the 3x3 matrix. `camera_to_body` is 4x4, from a frame
        with x right, y down and z ahead.
        """
        depth_m = _array("depth", depth_m)
        lens = _array("intrinsics", intrinsics, np.float64)
        pose = _array("camera_to_body", camera_to_body, np.float64)
        if depth_m.ndim != 2 or depth_m.dtype.kind != "f":
            raise InputError(
                f"give depth in metres as floats [height, width], not {_form(depth_m)}"
            )
        lens = lens[[0, 1, 0, 1], [0, 1, 2, 2]] if lens.shape == (3, 3) else lens
        if lens.shape != (4,) or not (np.isfinite(lens).all() and lens[0] > 0 and lens[1] > 0):
            raise InputError("give intrinsics as (fx, fy, cx, cy) or 3x3, with fx and fy above 0")
        if pose.shape != (4, 4) or not np.isfinite(pose).all():
            raise InputError("give camera_to_body as a finite 4x4 matrix")
        stride = max(math.ceil(math.sqrt(depth_m.size / MAX_DEPTH_POINTS)), 1)
        thinned, lens = depth_m[::stride, ::stride], lens / stride
        self._put_array(CLOUDS, Kind.DEPTH, time_s, thinned, lens=lens.tolist(), pose=pose.tolist())

    def close(self, *, finish: bool = True) -> None:
        """Wait until all is on disk and, with `finish`, until the day's named files are written."""
        if (orders := self._process.stdin) and not orders.closed:
            self._missed_writer = True
            with suppress(BrokenPipeError), orders:
                orders.write(b"f" if finish else b"-")
            self._process.wait()
            self._state[0] = WriterState.ENDED

    def _label(self, widths: dict[str, int]) -> bytes:
        if sum(widths.values()) > MAX_ROW_VALUES:
            raise InputError(f"one call logs at most {MAX_ROW_VALUES:,} values, not {widths}")
        for name, width in widths.items():
            try:
                _NAME.validate_python(name)
            except ValidationError as error:
                raise InputError(f"channel {name!r}: {describe(error)}") from None
            if not width:
                raise InputError(f"{name} is empty; leave it out of this call")
            if (known := self._widths.get(name, width)) != width:
                raise InputError(f"{name} had {known} values a row, and now has {width}")
        self._widths.update(widths)
        return json.dumps(widths).encode()

    def _mark(self, time_s: float | None, **fields: object) -> None:
        self._put(TELEMETRY, Kind.MARKER, time_s, json.dumps(fields).encode(), b"")

    def _put_array(
        self, lane: str, kind: Kind, time_s: float | None, array: Array, **fields: object
    ) -> None:
        if array.nbytes > (most := self._rings[lane].most_bytes):
            raise InputError(f"{lane}: one call takes up to {most:,} bytes, not {array.nbytes:,}")
        label = json.dumps({"type": array.dtype.str, "shape": array.shape, **fields})
        self._put(lane, kind, time_s, label.encode(), array)

    def _put(
        self, lane: str, kind: int, time_s: float | None, label: bytes, data: bytes | Array
    ) -> None:
        if time_s is None:
            time_s = time.time()
        elif not isinstance(time_s, float | int | np.number) or not 0 <= time_s < _LAST_S:
            raise InputError(f"a time is in seconds since 1970, not {time_s!r}")
        if self._state[0] != _RECORDING or self._rings[lane].put(kind, time_s, label, data):
            return
        if not self._missed_writer and self._process.poll() is not None:
            self._missed_writer = True
            _log.error("the recorder's writer has died; make a new Recorder to record again")


def _array(what: str, values: ArrayLike, dtype: type | None = None) -> Array:
    try:
        return np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what}: not an array of numbers ({error})") from None


def _form(array: Array) -> str:
    return f"{array.dtype} {list(array.shape)}"


def _text(text: str) -> str:
    if not isinstance(text, str) or len(text) > MAX_TEXT:
        raise InputError(f"give text as a string of up to {MAX_TEXT:,} characters")
    return text


def _is_digest(text: object) -> bool:
    return isinstance(text, str) and len(text) == 64 and not text.strip("0123456789abcdef")


def _write(path: Path, memory: int, reserve_mb: float) -> None:
    # It must not inherit a control loop's real-time priority, nor preempt the loop on waking.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when the control process does
    from covey.core.package.writer_process import WriterProcess  # only this process needs codecs

    service_log.start("recorder", private=True)
    directory = RobotDirectory(path)
    writer = WriterProcess(path / DAYS, Lanes(memory), reserve_mb * 1e6)

    def consents() -> bool:
        try:
            return Purpose.RECORD in directory.state.consent
        except (InputError, OSError) as error:
            writer.warn("consent", f"not recording, for consent cannot be read: {error}")
            return False

    writer.serve(consents, sys.stdin.fileno())


if __name__ == "__main__":
    _write(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))

"""The built-in detectors. Each reads the channels that a log has, and passes over the rest."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

import numpy as np
import scipy

from covey.client.settings import Thresholds
from covey.core.episode import OPERATOR
from covey.core.events import Event, Priority, Stretch, where
from covey.core.signals import (
    ACCELERATION,
    ANGULAR_VELOCITY,
    JOINT_POSITION,
    JOINT_TORQUE,
    JOINT_VELOCITY,
    ORIENTATION,
    WRENCH,
    Signal,
)
from covey.core.values import Array

_SETTLE_S = 0.5  # over which acceleration is averaged to find gravity
_UPRIGHT_S = 1.0  # after a fall, for it to be a recovery
_JOLT_S = 0.3
_PAUSE_S = 5.0  # a longer gap in every channel is a robot that was off
_NOISY = ANGULAR_VELOCITY, ACCELERATION, WRENCH  # a working sensor never repeats itself for long
_SENSORS = *_NOISY, ORIENTATION, JOINT_POSITION, JOINT_VELOCITY, JOINT_TORQUE


def detect(stretch: Stretch, limits: Thresholds) -> Iterator[Event]:
    detectors = _posture, _collisions, _interventions, _outcomes, _anomalies
    return chain.from_iterable(detector(stretch, limits) for detector in detectors)


def reads_any(channels: Collection[str], limits: Thresholds) -> bool:
    known = {*_SENSORS, OPERATOR, *limits.floors, *limits.ranges, *limits.full_scale}
    return bool(limits.detectors) or not known.isdisjoint(channels)


def _posture(stretch: Stretch, limits: Thresholds) -> Iterator[Event]:
    for name, floor in limits.floors.items():
        if signal := stretch.signals.get(name):
            yield from where(signal.time_s, signal.values[:, 0] <= floor, "fall", "critical", name)
    if (measured := _tilt_deg(stretch)) is None:
        return
    time_s, tilt = measured
    falls = list(where(time_s, tilt > limits.fall_deg, "fall", "critical", "tilt"))
    yield from falls
    leaning = (tilt > limits.near_fall_deg) & (tilt <= limits.fall_deg)
    yield from where(time_s, leaning, "near_fall", "normal", "tilt")
    upright = list(where(time_s, tilt <= limits.near_fall_deg, "recovery", "low", "", _UPRIGHT_S))
    for fall in falls:
        if up := next((event for event in upright if event.start_s > fall.end_s), None):
            yield _instant(up.start_s + _UPRIGHT_S, "recovery", "low", "it got up")


def _tilt_deg(stretch: Stretch) -> tuple[Array, Array] | None:
    with np.errstate(all="ignore"):  # NaN raises no flag, and is an anomaly
        if (signal := stretch.signals.get(ORIENTATION)) and signal.values.shape[1] == 4:
            squares = np.square(signal.values, dtype=np.float64)
            up = 1 - 2 * squares[:, 1:3].sum(axis=1) / squares.sum(axis=1)
        elif (signal := stretch.signals.get(ACCELERATION)) and signal.values.shape[1] == 3:
            rows = _rows(signal, _SETTLE_S)
            gravity = scipy.ndimage.uniform_filter1d(np.nan_to_num(signal.values), rows, axis=0)
            length = np.linalg.norm(gravity, axis=1)
            up = np.where(length > 5, gravity[:, 2] / length, np.nan)  # some IMUs take gravity out
        else:
            return None
        return signal.time_s, np.degrees(np.arccos(np.clip(up, -1, 1)))


def _collisions(stretch: Stretch, limits: Thresholds) -> Iterator[Event]:
    """A sudden change, so that neither a payload's weight nor a sensor's offset counts."""
    cases = [
        (WRENCH, slice(0, 3), limits.force_change_n, "force"),
        (WRENCH, slice(3, 6), limits.torque_change_nm, "torque"),
        (ACCELERATION, slice(0, 2), limits.jolt_m_s2, "jolt"),
    ]
    for name, columns, most, detail in cases:
        if (signal := stretch.signals.get(name)) and signal.values.shape[1] >= columns.stop:
            whole = np.isfinite(signal.values[:, columns]).all(axis=1)
            values, rows = signal.values[whole, columns].astype(float), _rows(signal, _JOLT_S)
            trailing = {"size": rows, "axis": 0, "origin": (rows - 1) // 2, "mode": "nearest"}
            high = scipy.ndimage.maximum_filter1d(values, **trailing)  # type: ignore[call-overload]
            low = scipy.ndimage.minimum_filter1d(values, **trailing)  # type: ignore[call-overload]
            sudden = np.linalg.norm(high - low, axis=1) > most
            yield from where(signal.time_s[whole], sudden, "collision", "critical", detail)


def _interventions(stretch: Stretch, limits: Thresholds) -> Iterator[Event]:
    if signal := stretch.signals.get(OPERATOR):
        yield from where(signal.time_s, signal.values[:, 0] > 0, "intervention", "high")


def _outcomes(stretch: Stretch, limits: Thresholds) -> Iterator[Event]:
    failed = False
    for marker in stretch.markers:
        if marker.succeeded is False:
            yield _instant(marker.time_s, "task_failure", "normal")
        elif marker.succeeded and failed:
            yield _instant(marker.time_s, "recovery", "low", "the next task succeeded")
        failed = failed if marker.succeeded is None else not marker.succeeded


def _anomalies(stretch: Stretch, limits: Thresholds) -> Iterator[Event]:
    for name in dict.fromkeys([*_SENSORS, *limits.ranges, *limits.full_scale]):
        if (signal := stretch.signals.get(name)) is None:
            continue
        time_s, values = signal.time_s, signal.values
        faults: list[tuple[str, Any, float]] = [("missing", ~np.isfinite(values).all(axis=1), 0.0)]
        if name in _NOISY:
            same = np.r_[False, (values[1:] == values[:-1]).all(axis=1)]
            faults.append(("stuck", same, limits.stuck_s))
        if scale := limits.full_scale.get(name):
            faults.append(("saturated", (np.abs(values) >= 0.999 * scale).any(axis=1), 0.0))
        if bounds := limits.ranges.get(name):
            outside = (values < bounds[0]) | (values > bounds[1])
            faults.append(("out of range", outside.any(axis=1), 0.0))
        for fault, flags, least_s in faults:
            yield from where(time_s, flags, "anomaly", "low", f"{name} {fault}", least_s)
        for start, end in _gaps(stretch, signal, limits):
            gap = _instant(start, "anomaly", "low", f"{name} missing")
            yield gap.model_copy(update={"end_s": end})


def _gaps(stretch: Stretch, signal: Signal, limits: Thresholds) -> Iterator[tuple[float, float]]:
    """A sensor that dies has a gap up to the stretch's end."""
    if len(signal.time_s) < 2:
        return
    clocks = [signal.time_s for signal in stretch.signals.values()]
    times = np.r_[signal.time_s, max(clock[-1] for clock in clocks)]
    steps, longest = np.diff(times), max(limits.gap_s, 10 * _period_s(signal))
    for row in np.flatnonzero(steps > longest).tolist():
        start, end = times[row : row + 2].tolist()
        others = any(
            ((clock > start + longest) & (clock < end - longest)).any() for clock in clocks
        )
        if others or (end - start <= _PAUSE_S and row < len(steps) - 1):
            yield start, end


def _period_s(signal: Signal) -> float:
    return max(float(np.median(np.diff(signal.time_s))), 1e-5) if len(signal.time_s) > 1 else 1.0


def _rows(signal: Signal, seconds: float) -> int:
    return max(round(seconds / _period_s(signal)) + 1, 2)


def _instant(time_s: float, kind: str, priority: Priority, detail: str = "") -> Event:
    return Event(
        kind=kind, priority=priority, start_s=time_s, end_s=time_s, onset_s=time_s, detail=detail
    )

"""Fit a position controller to a log: torque = kp * (delayed target - position) - kd * velocity.

It needs no model of the robot. The first two thirds are fitted, and the last third is held out.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from covey.core import signals
from covey.core.errors import InputError, prefixed
from covey.core.signals import JOINT_POSITION, JOINT_TARGET, JOINT_TORQUE, JOINT_VELOCITY, Signal
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, Value

MAX_ROWS = 100_000
LONGEST_DELAY_S, EARLIEST_S = 0.2, -0.05  # a logger may stamp a command late
_FEWEST_ROWS, _SEARCHED_VALUES, _MOST_DELAYS = 30, 60_000, 251
_STALE_S = 0.25  # after which a command no longer counts
_WELL_EXPLAINED = 0.7
_REQUIRED = JOINT_POSITION, JOINT_TORQUE, JOINT_TARGET


class PdController(Value):
    kp: float  # N m/rad
    kd: float  # N m s/rad
    delay_s: float


class HeldOut(Value):
    """Root mean square errors of the torque, in N m."""

    before: float  # with no model: each joint's mean torque
    without_delay: float  # with the best gains for a delay of zero
    after: float


class Identification(Value):
    parameters: PdController
    error: HeldOut
    explained: float  # the share of the held-out torque's variance
    delay_step_s: float  # the delay cannot be known more finely
    kp_by_joint: tuple[float | None, ...]  # None for a joint that never leaves its target
    undetermined: tuple[str, ...]
    rows: int
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Rows:
    time_s: Array
    position: Array
    velocity: Array
    torque: Array

    def __getitem__(self, rows: slice) -> "_Rows":
        return _Rows(self.time_s[rows], self.position[rows], self.velocity[rows], self.torque[rows])


def identify_log(
    path: Path, map_file: Path | None = None, progress: Progress = silent
) -> Identification:
    """Fit the joints' position controller (`kp`, `kd` and `delay_s`) to a log.

    The log is any that `covey import` reads, with `map_file` to name its columns. Only its first
    `MAX_ROWS` rows are used. Returns the parameters, the held-out errors, and those that the log
    cannot determine. Raises `InputError` if it lacks the joints' positions, torques or targets.

        identify_log(Path("walk.csv"), Path("map.toml")).parameters.kp
    """
    from covey.core.importing import importer, mapping

    column_map = mapping.read_map(map_file) if map_file else None
    with importer.opened(path, column_map, progress, pictures=False) as (log, warnings):
        if missing := [name for name in _REQUIRED if name not in log.channels]:
            raise InputError(f"{path}: has no {', '.join(missing)}; name the columns with --map")
        extent, end_s = log.channels[JOINT_TORQUE], np.inf
        start_s = max(log.channels[name].start_s for name in _REQUIRED) - _STALE_S
        if extent.rows > MAX_ROWS:
            end_s = start_s + (extent.end_s - extent.start_s) * MAX_ROWS / extent.rows
            warnings = [*warnings, f"only the first {end_s - start_s:,.0f} s were used"]
        logged = {
            name: signals.read(log, name, start_s, end_s)
            for name in (*_REQUIRED, JOINT_VELOCITY)
            if name in log.channels
        }
    with prefixed(path):
        position, torque, target = (logged[name] for name in _REQUIRED)
        result = identify(position, torque, target, logged.get(JOINT_VELOCITY))
    return result.model_copy(update={"warnings": (*warnings, *result.warnings)})


def identify(
    position: Signal, torque: Signal, target: Signal, velocity: Signal | None = None
) -> Identification:
    """The signals may have clocks of their own, and gaps. A command holds until the next."""
    rows = _aligned(position, torque, target, velocity)
    split = 2 * len(rows.time_s) // 3
    fitted, held_out = rows[:split], rows[split:]
    sample = fitted[:: max(fitted.torque.size // _SEARCHED_VALUES, 1)]

    step_s = _delay_step_s(rows.time_s, target.time_s)
    delays = step_s * np.arange(np.ceil(EARLIEST_S / step_s), LONGEST_DELAY_S // step_s + 1)
    delays = delays[np.argsort(np.abs(delays), kind="stable")]  # the shorter wins a tie
    errors = np.array([_solve(*_terms(sample, target, delay))[1] for delay in delays])
    delay_s = float(delays[errors.argmin()])
    undetermined = ["delay_s"] if errors[np.isfinite(errors)].max() <= 1.1 * errors.min() else []
    delay_s = 0.0 if undetermined else delay_s

    def held_out_error(delay_s: float) -> float:
        gains, _ = _solve(*_terms(fitted, target, delay_s))
        terms, torques = _terms(held_out, target, delay_s)
        return _rms(terms @ gains - torques)

    terms, torques = _terms(fitted, target, delay_s)
    gains, residual = _solve(terms, torques)
    effects = np.abs(gains) * np.sqrt(np.square(terms).sum(axis=0))
    undetermined += [name for i, name in enumerate(("kp", "kd")) if not effects[i] > 3 * residual]
    position_error = _position_error(held_out, target, delay_s)
    used = np.isfinite(position_error + held_out.velocity + held_out.torque)
    mean = np.nansum(fitted.torque, axis=0) / np.maximum(np.isfinite(fitted.torque).sum(axis=0), 1)
    before, after = _rms((held_out.torque - mean)[used]), held_out_error(delay_s)
    if not before > 0:
        raise InputError("the torque never changes; give a log in which the joints work")

    explained, warnings = 1 - (after / before) ** 2, []
    if explained < _WELL_EXPLAINED:
        undetermined = list(PdController.model_fields)
        warnings.append(
            f"a position controller explains {max(explained, 0):.0%} of the held-out torque, so "
            "do not rely on these values; check the columns' units and order, and that the "
            "commands add no torque of their own"
        )
    return Identification(
        parameters=PdController(kp=gains[0], kd=gains[1], delay_s=round(delay_s, 6)),
        error=HeldOut(before=before, without_delay=held_out_error(0.0), after=after),
        explained=explained,
        delay_step_s=round(step_s, 6),
        kp_by_joint=tuple(
            _joint_kp(*_terms(fitted, target, delay_s, [joint]))
            for joint in range(rows.torque.shape[1])
        ),
        undetermined=tuple(undetermined),
        rows=len(rows.time_s),
        warnings=tuple(warnings),
    )


def _aligned(position: Signal, torque: Signal, target: Signal, velocity: Signal | None) -> _Rows:
    """The rows of the torque at which a command was in force."""
    present = [channel for channel in (position, torque, target, velocity) if channel]
    if len(widths := {signal.values.shape[1] for signal in present}) > 1:
        raise InputError(f"the joint channels have {sorted(widths)} columns; give each the same")
    if min(len(signal.time_s) for signal in present) < 2:
        raise InputError("the joint channels do not overlap in time; check their time columns")

    def at_torque(signal: Signal) -> Array:
        times = torque.time_s, signal.time_s
        return np.column_stack(
            [np.interp(*times, column, np.nan, np.nan) for column in signal.values.T]
        )

    angle = at_torque(position)
    with np.errstate(all="ignore"):
        speed = at_torque(velocity) if velocity else np.gradient(angle, torque.time_s, axis=0)
    rows = _Rows(torque.time_s, angle, speed, torque.values.astype(float))
    useful = np.isfinite(_position_error(rows, target, 0.0) + speed + rows.torque).any(axis=1)
    if useful.sum() < _FEWEST_ROWS:
        raise InputError(
            f"{useful.sum()} rows have a position, a torque and a target; it needs {_FEWEST_ROWS}"
        )
    return _Rows(*(values[useful] for values in (rows.time_s, angle, speed, rows.torque)))


def _delay_step_s(time_s: Array, commanded_s: Array) -> float:
    """Rows that keep time with the commands cannot show less than one row's delay."""
    row_s = float(np.median(np.diff(time_s)))
    finest_s = (LONGEST_DELAY_S - EARLIEST_S) / (_MOST_DELAYS - 1)
    ages_s = time_s - commanded_s[np.searchsorted(commanded_s, time_s + 1e-6) - 1]
    phases = np.exp(2j * np.pi * ages_s / max(row_s, finest_s))
    return max(row_s, finest_s) if abs(phases.mean()) > 0.99 else finest_s


def _position_error(rows: _Rows, target: Signal, delay_s: float) -> Array:
    sent_s = rows.time_s - delay_s + 1e-6
    latest = np.searchsorted(target.time_s, sent_s) - 1
    fresh = (latest >= 0) & (sent_s - target.time_s[latest] < _STALE_S)
    return np.where(fresh[:, None], target.values[latest] - rows.position, np.nan)


def _terms(
    rows: _Rows, target: Signal, delay_s: float, joints: list[int] | slice = slice(None)
) -> tuple[Array, Array]:
    """[values, 2] and [values], where nothing is missing."""
    parts = _position_error(rows, target, delay_s), -rows.velocity, rows.torque
    table = np.column_stack([part[:, joints].ravel() for part in parts])
    table = table[np.isfinite(table).all(axis=1)]
    return table[:, :2], table[:, 2]


def _solve(terms: Array, torques: Array) -> tuple[Array, float]:
    """Reweighted least squares, so that saturated motors and spikes do not decide the gains."""
    if len(torques) < 3:
        return np.zeros(2), np.inf
    weights = np.ones(len(torques))
    for _ in range(6):
        weighted = terms.T * weights
        gains = np.linalg.lstsq(weighted @ terms, weighted @ torques)[0]
        errors = np.abs(terms @ gains - torques)
        weights = 1 / (1 + np.square(errors / (3 * errors.mean() + 1e-12)))
    return gains, float(errors.mean())


def _joint_kp(terms: Array, torques: Array) -> float | None:
    return float(_solve(terms, torques)[0][0]) if len(torques) > 2 and terms[:, 0].any() else None


def _rms(values: Array) -> float:
    return float(np.sqrt(np.square(values).sum() / max(len(values), 1)))

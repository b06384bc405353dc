"""A clip's motion as series to plot, beside what a replay makes of it."""

import numpy as np

from covey.core.data.clip import Clip
from covey.core.values import Array, Value
from covey.simulation.backends.choice import Backend
from covey.simulation.replay.fitting import Fit, Replay
from covey.simulation.robot import RobotKind

_MAX_TRACES = 4


class Trace(Value):
    """A replay restarts from the log after each `window` values."""

    name: str
    seconds: tuple[float, ...]  # from the event
    logged: tuple[float, ...]
    nominal: tuple[float, ...] = ()
    fitted: tuple[float, ...] = ()
    window: int | None = None


def replayed(robot: RobotKind, clip: Clip, fit: Fit, backend: Backend) -> list[Trace]:
    """The values that nominal physics misses most."""
    replay = Replay(robot, clip, backend)
    nominal, fitted = replay.predict({}), replay.predict(fit.conditions | fit.map_errors)
    errors = np.nan_to_num(np.abs(nominal - replay.logged).mean(axis=(0, 1))) / robot.state_noise
    return [
        Trace(
            name=robot.state_names[column],
            seconds=_values((replay.rows - clip.header.event_row) / robot.contract.control_hz),
            logged=_values(replay.logged[..., column]),
            nominal=_values(nominal[..., column]),
            fitted=_values(fitted[..., column]),
            window=replay.rows.shape[1],
        )
        for column in np.argsort(-errors)[:_MAX_TRACES]
    ]


def logged(clip: Clip, control_hz: float) -> list[Trace]:
    """With no simulator: of each channel, the column that moves most."""
    return [
        Trace(
            name=f"{name}[{(column := np.nan_to_num(values).std(axis=0).argmax())}]",
            seconds=_values((np.arange(len(values)) - clip.header.event_row) / control_hz),
            logged=_values(values[:, column]),
        )
        for name, values in sorted(clip.channels.items())
        if values.size
    ]


def _values(values: Array) -> list[float]:
    return list(map(float, np.nan_to_num(values, posinf=0, neginf=0).ravel()))

"""Replay a clip's actions, and fit the conditions under which they give its motion.

A legged robot's open-loop replay soon leaves its log, so the replay restarts from the logged state
every tenth of a second. Every other window is held out of the fit.
"""

import numpy as np
from scipy.optimize import least_squares

from covey.core.clip import Clip
from covey.core.episode import ACTION
from covey.core.values import Array, Value
from covey.simulation.physics import Physics
from covey.simulation.robot import RobotKind
from covey.simulation.scenarios import Conditions

WINDOW_S = 0.1
_EXPLAINED = 2.5  # the sensors' noise alone leaves an error of about 1.7
_FEWEST_WINDOWS = 4
_DIVERGED = 1e3
_GRID = np.array([0.02, 0.1, 0.3, 0.6])  # shares of a parameter's range to start from


class Fit(Value):
    """Errors are mean absolute, on the held-out windows, in units of the sensors' noise."""

    conditions: dict[str, float]
    error_before: float
    error_after: float

    @property
    def explains(self) -> bool:
        """Whether these conditions account for the clip, where the nominal ones do not."""
        return self.error_after < min(_EXPLAINED, 0.75 * self.error_before)


class Replay:
    def __init__(self, robot: RobotKind, clip: Clip) -> None:
        self._robot, self._physics = robot, Physics(robot.model({}))
        steps = max(round(WINDOW_S * robot.contract.control_hz), 1)
        states = robot.physics_state(clip.channels)
        self.rows = np.arange((len(states) - 1) // steps * steps).reshape(-1, steps) + 1
        self.logged = states[self.rows, 1:]  # [windows, steps, state]
        self._starts = states[self.rows[:, 0] - 1]
        self._targets = robot.contract.targets(clip.channels[ACTION][self.rows - 1])

    def predict(self, conditions: Conditions, windows: slice = slice(None)) -> Array:
        starts, robot = self._starts[windows], self._robot
        models = [robot.model(conditions)] * len(starts)
        hz = robot.contract.control_hz
        return self._physics.run(models, starts, self._targets[windows], hz)[0][..., 1:]

    def errors(self, conditions: Conditions, windows: slice) -> Array:
        errors = (
            self.predict(conditions, windows) - self.logged[windows]
        ) / self._robot.state_noise
        return np.asarray(np.nan_to_num(errors.ravel(), nan=_DIVERGED).clip(-_DIVERGED, _DIVERGED))


def fit(robot: RobotKind, clip: Clip) -> Fit:
    replay = Replay(robot, clip) if clip.channels else None
    fitted, held_out = slice(0, None, 2), slice(1, None, 2)
    if replay is None or len(replay.rows) < _FEWEST_WINDOWS:
        return Fit(conditions={}, error_before=_DIVERGED, error_after=_DIVERGED)
    low, nominal, high = np.array([(each.low, each.nominal, each.high) for each in robot.fitted]).T

    def conditions(point: Array) -> dict[str, float]:
        values = (low + (point - 1) * (high - low)).tolist()
        return {each.name: value for each, value in zip(robot.fitted, values, strict=True)}

    def errors(point: Array) -> Array:
        return replay.errors(conditions(point), fitted)

    # Points run from 1 to 2, since SciPy's difference step is relative. Friction has no gradient
    # until a foot slips, hence the search along each axis first.
    point = 1 + (nominal - low) / (high - low)
    for axis in range(len(point)):
        tries = [point, *(np.where(np.arange(len(point)) == axis, 1 + at, point) for at in _GRID)]
        point = min(tries, key=lambda each: np.abs(errors(each)).mean())
    best = least_squares(
        errors, point, bounds=(1, 2), loss="soft_l1", diff_step=[2e-3], max_nfev=15, ftol=1e-4
    )
    before, after = (
        np.abs(replay.errors(each, held_out)).mean() for each in ({}, conditions(best.x))
    )
    return Fit(conditions=conditions(best.x), error_before=before, error_after=after)

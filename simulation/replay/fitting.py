"""Replay a clip's actions, and fit the conditions under which they give its motion.

An open-loop replay of a robot that makes and breaks contact soon leaves its log, so the replay
restarts from the logged state every tenth of a second, or sooner in a short clip. Every third
window is held out of the fit.
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import mujoco
import numpy as np

from covey.core.data.clip import Clip
from covey.core.episode import ACTION, OBSERVATION
from covey.core.values import Array, Value
from covey.simulation import terrain
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.episodes import faults
from covey.simulation.replay import estimation
from covey.simulation.robot import Parameter, RobotKind
from covey.simulation.scenarios import Conditions

WINDOW_S = 0.1
MATCHED = 2.5  # the sensors' noise alone leaves an error of about 1.7
LOST_TRACK = 8.0  # an error at which the replay no longer follows the log
DELAY = Parameter("delay_s", nominal=0.0, low=0.0, high=0.08)
_FEWEST_WINDOWS, _ENOUGH_WINDOWS, _MOST_WINDOWS = 8, 10, 21
_DIVERGED = 1e3
# A map is placed by a logged pose, whose noise would otherwise pass for a change in the physics.
_MAP_ERRORS = (
    Parameter("map_up_m", 0.0, -0.04, 0.04),
    Parameter("map_about_x_rad", 0.0, -0.04, 0.04),
    Parameter("map_about_y_rad", 0.0, -0.04, 0.04),
)


class Fit(Value):
    """Errors are mean absolute, on the held-out windows, in units of the sensors' noise."""

    conditions: dict[str, float]  # none if the clip cannot be replayed
    error_before: float
    error_after: float
    worst_window: float = 0.0  # of all, after the fit; a push shows here and not in the mean
    undetermined: tuple[str, ...] = ()  # these are nominal in `conditions`
    terrain: Literal["flat", "height map"] = "flat"
    map_errors: dict[str, float] = {}  # noqa: RUF012 (pydantic copies it)

    @property
    def matches(self) -> bool:
        """Whether these conditions account for the clip. If not, it is not to be trained on."""
        return self.error_after < MATCHED and self.worst_window < LOST_TRACK

    @property
    def explains(self) -> bool:
        """Whether these conditions account for the clip, where the nominal ones do not."""
        return self.matches and self.error_after < 0.75 * self.error_before


class Replay:
    """A clip, cut into windows. A state's values that the clip lacks start at rest."""

    def __init__(self, robot: RobotKind, clip: Clip, backend: Backend = MUJOCO) -> None:
        self._robot, contract, flat = robot, robot.contract, robot.model({})
        logged = robot.physics_state(clip.channels)
        limit = contract.action_limit or np.inf
        self._targets = contract.targets(np.clip(clip.channels[ACTION], -limit, limit))
        self.states = robot.complete_states(logged, self._targets)
        self._known = ~np.isnan(logged[:, 1:]).any(axis=0)

        ground = terrain.ground_of(clip, flat, self.states, contract.control_hz)
        self.ground = ground if ground and robot.model_on({}, ground) else None
        self._physics = backend.physics(self.model({}))
        steps = max(min(round(WINDOW_S * contract.control_hz), len(logged) // _ENOUGH_WINDOWS), 1)
        self.rows = np.arange((len(logged) - 1) // steps * steps).reshape(-1, steps) + 1
        self.logged = logged[self.rows, 1:]  # [windows, steps, state]

    def model(self, conditions: Conditions) -> mujoco.MjModel:
        physical = dict(faults.physical(conditions))
        errors = [physical.pop(error.name, 0.0) for error in _MAP_ERRORS]
        on_ground = self.ground and self._robot.model_on(physical, self.ground.shifted(*errors))
        return on_ground or self._robot.model(physical)

    def predict(self, conditions: Conditions, windows: slice = slice(None)) -> Array:
        return np.asarray(self._play([conditions], self.rows[windows])[0])

    def errors(
        self, tries: Sequence[Conditions], rows: Array, offsets: Array | None = None
    ) -> Array:
        """[tries, windows, the logged values of each step], in units of the sensors' noise."""
        errors = self._play(tries, rows, offsets) - self.states[rows, 1:]
        errors = errors / self._robot.state_noise
        errors = np.nan_to_num(errors[..., self._known], nan=_DIVERGED).clip(-_DIVERGED, _DIVERGED)
        return np.asarray(errors.reshape(len(tries), len(rows), -1))

    def whitener(self, conditions: Conditions, rows: Array) -> Array:
        """Most of a window's error comes from the noise in its start. This discounts that part."""
        offsets = np.diag(self._robot.state_noise)[self._known]
        offsets = np.vstack([offsets, -offsets])
        ahead, back = np.split(self.errors([conditions] * len(offsets), rows, offsets), 2)
        middle = self.errors([conditions], rows)
        effects = np.concatenate([ahead - middle, back - middle]).transpose(1, 2, 0) / np.sqrt(2)
        directions, sizes, _ = np.linalg.svd(effects, full_matrices=False)
        shrunk = directions * (1 - 1 / np.hypot(1, sizes))[:, None]
        return np.asarray(np.eye(directions.shape[1]) - shrunk @ directions.swapaxes(1, 2))

    def drift(self, tries: Sequence[Conditions]) -> Array:
        """[tries, steps]: the error at each step of one replay that never restarts."""
        errors = np.abs(self.errors(tries, self.rows.reshape(1, -1)))
        return np.asarray(errors.reshape(len(tries), self.rows.size, -1).mean(axis=-1))

    def _play(
        self, tries: Sequence[Conditions], rows: Array, offsets: Array | None = None
    ) -> Array:
        """`offsets` has a change to the starts for each try."""
        hz, models, targets = self._robot.contract.control_hz, [], []
        distinct = {id(conditions): conditions for conditions in tries}
        built = {key: self.model(conditions) for key, conditions in distinct.items()}
        for conditions in tries:
            models += [built[id(conditions)]] * len(rows)
            fraction, whole = np.modf(conditions.get(DELAY.name, 0.0) * hz)
            newer, older = (self._targets[np.maximum(rows - int(whole) - n, 0)] for n in (1, 2))
            targets.append(newer + fraction * (older - newer))
        starts = np.tile(self.states[rows[:, 0] - 1], (len(tries), 1))
        if offsets is not None:
            starts[:, 1:] += np.repeat(offsets, len(rows), axis=0)
        controls = self._robot.controls(np.concatenate(targets))
        states, _ = self._physics.run(models, starts, controls, hz)
        return states[..., 1:].reshape(len(tries), *rows.shape, -1)


def fit(robot: RobotKind, clip: Clip, backend: Backend = MUJOCO) -> Fit:
    """A long clip is fitted and judged on the two seconds around its event."""
    replay = Replay(robot, clip, backend) if _fits_the_robot(robot, clip) else None
    parameters = [*robot.fitted, DELAY]
    if replay is None or len(replay.rows) <= _FEWEST_WINDOWS:
        names = tuple(parameter.name for parameter in parameters)
        return Fit(conditions={}, error_before=_DIVERGED, error_after=_DIVERGED, undetermined=names)
    rows = replay.rows[1:]  # a delay would need actions from before the first window
    nearest = np.argsort(np.abs(rows[:, 0] - clip.header.event_row), kind="stable")
    rows = rows[np.sort(nearest[:_MOST_WINDOWS])]
    held_out = np.arange(len(rows)) % 3 == 1  # every other could keep time with a regular motion
    ground, nuisances = replay.ground, _MAP_ERRORS if replay.ground else ()
    fitted, undetermined = estimation.estimate(
        partial(replay.errors, rows=rows[~held_out]),
        partial(replay.whitener, rows=rows[~held_out]),
        parameters,
        nuisances,
    )
    before, after = np.abs(replay.errors([{}, fitted], rows)).mean(axis=2)
    map_errors = {nuisance.name: fitted.pop(nuisance.name) for nuisance in nuisances}
    return Fit(
        conditions={**fitted, **(robot.conditions_like(ground) if ground else {})},
        error_before=before[held_out].mean(),
        error_after=after[held_out].mean(),
        worst_window=after.max(),
        undetermined=tuple(name for name in undetermined if name in fitted),
        terrain="height map" if ground else "flat",
        map_errors=map_errors,
    )


def _fits_the_robot(robot: RobotKind, clip: Clip) -> bool:
    """A robot that sends a clip chooses its channels' widths."""
    contract, channels = robot.contract, clip.channels
    widths = {ACTION: len(contract.actuators), OBSERVATION: contract.observation_size}
    if not channels or any(channels[n].shape[1] != widths[n] for n in widths.keys() & channels):
        return False
    states = robot.physics_state(channels)
    return states.shape[1] == 1 + len(robot.state_noise) and not np.isnan(states[:, 1:]).all()

"""Copies of a described robot. Its observations come from the channels that it logs."""

from typing import TYPE_CHECKING

import mujoco
import numpy as np

from covey.core import signals
from covey.core.episode import ACTION
from covey.core.errors import InputError
from covey.core.values import Array
from covey.simulation.backends.choice import Backend
from covey.simulation.backends.physics import FULL_STATE, needs_warm_start
from covey.simulation.described import height_scan
from covey.simulation.described.commands import CommandSchedule, clock_time_s, clock_values
from covey.simulation.described.layout import CLEARANCE, HEIGHT, UPRIGHT
from covey.simulation.described.observations import ObservationManager
from covey.simulation.described.terminations import TerminationManager
from covey.simulation.robot import Joints, World
from covey.simulation.scenarios import Conditions
from covey.simulation.terrain import up_in

if TYPE_CHECKING:
    from covey.simulation.backends.physics import Physics
    from covey.simulation.described.robot import DescribedRobot

_FIRST_PUSH_S, _BETWEEN_PUSHES_S = 1.0, 1.4
_STRUCTURE = "nbuffer", "body_pos", "geom_type", "geom_size", "hfield_size", "mesh_vert"


class DescribedWorld(World):
    """Simulates many copies of a `DescribedRobot` side by side, one in each slot.

    A subclass may add to `channels`, or replace `sensed`, `struggling` or `reward`; name it as the
    robot's `world_type`. `given` holds each slot's conditions, and `rng` is for its random draws.

        class Lazy(DescribedWorld):
            def reward(self):
                return super().reward() - 0.001 * np.abs(self.joints().torque).sum(axis=1)
    """

    def __init__(
        self, robot: "DescribedRobot", slots: int, rng: np.random.Generator, backend: Backend
    ) -> None:
        self.robot, self.rng, self._backend = robot, rng, backend
        self._contract, self._columns = robot.contract, robot.layout.columns
        description, model = robot.description, robot.template({})
        self.given = {name: np.full(slots, value) for name, value in robot.nominal.items()}
        self.steps = np.zeros(slots, dtype=int)
        self._models: list[mujoco.MjModel] = [None] * slots
        self._templates: list[mujoco.MjModel] = []
        self._physics: dict[int, Physics] = {}
        self._scratch: dict[int, mujoco.MjData] = {}  # for each structure
        self._structure = np.zeros(slots, dtype=int)  # which template
        self._start, self._state = np.tile(robot.start_state(model), (2, slots, 1))
        self._action, self._last_action, self._torque = np.zeros(
            (3, slots, len(self._contract.actuators))
        )
        if robot.drives.has_formula:  # else MuJoCo works out `_torque`, slot by slot
            self._coefficients = np.repeat(robot.drives.coefficients(model)[:, None], slots, axis=1)
        self._warm_start = np.zeros((slots, model.nv)) if needs_warm_start(model) else None
        self._commands = {
            name: CommandSchedule(command, self._contract, slots)
            for name, command in description.commands.items()
        }
        self._readings = np.zeros((slots, model.nsensordata))
        self._sensors = {
            sensor.name: slice(sensor.adr[0], sensor.adr[0] + sensor.dim[0])
            for sensor in map(model.sensor, range(model.nsensor))
            if sensor.name
        }
        self._success, self._watch = (
            [TerminationManager(rule, self._contract, slots, self._commands) for rule in rules]
            for rules in (description.success, description.watch)
        )
        self._observations = ObservationManager(self._contract, slots)
        self._true: dict[str, Array] = {}  # both are emptied when the state changes
        self._noisy: dict[str, Array] = {}

    def channels(self) -> dict[str, Array]:
        """Every channel's true value, as [slots, width]."""
        channels = {name: self._state[:, columns] for name, columns in self._columns.items()}
        channels[ACTION] = self._action.copy()
        channels[signals.JOINT_TARGET] = self._contract.targets(self._action)
        joints = self.joints()
        channels[signals.JOINT_POSITION] = joints.position
        channels[signals.JOINT_VELOCITY] = joints.velocity
        channels[signals.JOINT_TORQUE] = joints.torque
        if HEIGHT in channels:
            tilt = np.square(channels[signals.ORIENTATION][:, 1:3]).sum(axis=1)
            channels[UPRIGHT] = 1 - 2 * tilt[:, None]
            channels[CLEARANCE] = channels[HEIGHT] - self.robot.ground_m - self._roughness_m() / 2
        commands = {name: command.values(self.steps) for name, command in self._commands.items()}
        added = [*commands.items(), *self._height_scans().items()]
        for name, clock in self.robot.description.clocks.items():
            added.append((name, clock_values(clock, self.time_s, commands)))
        for name, values in added:
            if name in channels:
                raise InputError(f"{name} is already a channel; rename the command, clock or scan")
            channels[name] = values
        return {name: self._readings[:, span] for name, span in self._sensors.items()} | channels

    def sensed(self, name: str, values: Array) -> Array:
        """A channel as the robot's sensors give it. It must draw the same numbers in any state."""
        if noise := self.robot.noise.get(name):
            values = values + noise * self.rng.standard_normal(values.shape, dtype=np.float32)
        return values

    @property
    def time_s(self) -> Array:
        """The time since each slot's episode began."""
        return self.steps / self._contract.control_hz

    def place(self, slots: Array, conditions: Conditions) -> None:
        model, template = self.robot.model(conditions), self.robot.template(conditions)
        for name, value in {**self.robot.nominal, **conditions}.items():
            self.given[name][slots] = value
        self._use(slots, model, template)
        self._start[slots] = self.robot.start_state(model)
        self.restart(slots)

    def restart(self, slots: Array) -> None:
        start, columns = self.robot.description.start, self._columns
        state, uniform = self._start[slots], self.rng.uniform
        noise = uniform(-start.spread, start.spread, self._action[slots].shape)
        state[:, columns[signals.JOINT_POSITION]] += noise * self.robot.start_pose.per_spread
        self.robot.start_pose.settle(state)
        if HEIGHT in columns:
            state[:, columns[HEIGHT]] += self._roughness_m()[slots]
        for name, scatter in start.scatter.items():
            reach = np.array([scatter.x_m, scatter.y_m, scatter.yaw_rad / 2])
            drawn = uniform(-reach, reach, (len(slots), 3))
            state[:, columns[f"{name}_position_m"][:2]] += drawn[:, :2]
            quaternion = columns[f"{name}_{signals.ORIENTATION}"]
            about_z, half_yaw = state[:, quaternion[::-1]] * [-1, -1, 1, 1], drawn[:, 2:]
            rotated = np.cos(half_yaw) * state[:, quaternion] + np.sin(half_yaw) * about_z
            state[:, quaternion] = rotated
        for command in self._commands.values():
            command.draw(slots, self.rng)
        self.steps[slots] = self._action[slots] = 0
        self._begin(slots, state)

    def resume(self, slots: Array, model: mujoco.MjModel, state: Array, observation: Array) -> None:
        self._use(slots, model, model)
        observed = self._observations.channels_in(observation)
        for name in self._commands.keys() & observed.keys():
            self._commands[name].hold(slots, observed[name])
        self._action[slots] = observed.get(ACTION, 0.0)
        clocks = self.robot.description.clocks
        if observed_clocks := sorted(clocks.keys() & observed.keys()):
            slowest = min(observed_clocks, key=lambda name: clocks[name].hz)
            time_s = clock_time_s(clocks[slowest], observed[slowest])
            self.steps[slots] = round(time_s * self._contract.control_hz)
        self._begin(slots, state)
        self._observations.resume(slots, observation)

    def states(self) -> Array:
        return np.array(self._state)

    def joints(self) -> Joints:
        drives = self.robot.drives
        position, velocity = drives.motion(self._state)
        if not drives.has_formula:
            return Joints(position, velocity, self._torque.copy())
        targets = self._contract.targets(self._action)
        torque = drives.formula(self._coefficients, targets, position, velocity)
        return Joints(position, velocity, torque)

    def observe(self) -> Array:
        return self._observations.observation(self._sensed_channels())

    def step(self, action: Array, active: Array) -> None:
        limit, hz = self._contract.action_limit or np.inf, self._contract.control_hz
        self._last_action = self._action
        self._action = np.clip(action, -limit, limit).astype(np.float64)
        self._observations.advance(self._sensed_channels(), self._action)
        self._push(active)
        controls = self.robot.controls(self._contract.targets(self._action))[:, None]
        for structure in np.unique(self._structure[active]).tolist():
            if structure not in self._physics:
                self._physics[structure] = self._backend.physics(self._templates[structure])
            slots = np.flatnonzero(active & (self._structure == structure))
            models = [self._models[slot] for slot in slots.tolist()]
            guess = None if self._warm_start is None else self._warm_start[slots]
            states, readings = self._physics[structure].run(
                models, self._state[slots], controls[slots], hz, guess
            )
            self._state[slots], self._readings[slots] = states[:, 0], readings[:, 0]
            if self._warm_start is not None:
                self._warm_start[slots] = guess
            if not self.robot.drives.has_formula:
                self._evaluate(slots, read_sensors=False)
        self.steps += 1
        self._true, self._noisy = {}, {}
        for rule in *self._success, *self._watch:
            rule.update(self._true_channels(), self.steps, active)

    def fallen(self) -> Array:
        diverged = ~np.isfinite(self._state).all(axis=1)
        return np.asarray(self._contract.fallen(self._true_channels()) | diverged)

    def signals(self) -> dict[str, Array]:
        true = self._true_channels()
        limits = {limit.channel: true[limit.channel] for limit in self._contract.fall_limits}
        logged = self._sensed_channels() | limits
        return {name: logged[name] for name in logged if name not in (ACTION, signals.JOINT_TARGET)}

    def on_task(self) -> Array:
        return np.asarray(np.all([rule.holds & rule.held_before for rule in self._success], axis=0))

    def struggling(self) -> Array:
        broken = [~rule.holds & rule.is_open(self.steps) for rule in self._watch]
        return np.asarray(np.any([np.zeros_like(self.steps), *broken], axis=0))

    def reward(self) -> Array:
        """For staying up, for nearing what the rules ask, and for moving smoothly."""
        success = np.mean([rule.closeness for rule in self._success], axis=0)
        calm = 0.5 * ~self.struggling()
        jerk = np.square(self._action - self._last_action).mean(axis=1)
        total = np.maximum(np.nan_to_num(0.5 + 2 * success + calm - 0.25 * jerk), 0)
        return np.asarray(0.05 * (total - 10 * self.fallen()))

    def privileged(self) -> Array:
        contract, clean = self._contract, self._observations.observation(self._true_channels())
        centred = np.clip(clean - contract.observation_offset, *contract.observation_clip)
        scaled = centred * contract.observation_scale
        given = [
            3 * (self.given[parameter.name] - parameter.nominal) / (parameter.high - parameter.low)
            for parameter in self.robot.parameters
        ]
        rules = [rule.holds for rule in (*self._success, *self._watch)]
        return np.nan_to_num(np.column_stack([scaled, *given, *rules]).astype(np.float32))

    def _use(self, slots: Array, model: mujoco.MjModel, template: mujoco.MjModel) -> None:
        """Each structure costs a back end of its own, with threads or a worker process."""
        alike = (i for i, known in enumerate(self._templates) if _same_structure(known, template))
        self._structure[slots] = index = next(alike, len(self._templates))
        if index == len(self._templates):
            self._templates.append(template)
        for slot in slots:
            self._models[slot] = model
        self._observations.down[slots] = -up_in(model)
        if self.robot.drives.has_formula:
            self._coefficients[:, slots] = self.robot.drives.coefficients(model)[:, None]

    def _begin(self, slots: Array, state: Array) -> None:
        self._state[slots], self._true, self._noisy = state, {}, {}
        self._observations.restart(slots)
        for rule in *self._success, *self._watch:
            rule.restart(slots)
        if self._warm_start is not None:
            self._warm_start[slots] = 0
        if self._sensors or not self.robot.drives.has_formula:
            self._evaluate(slots, read_sensors=True)

    def _evaluate(self, slots: Array, *, read_sensors: bool) -> None:
        """Ask MuJoCo for the torques in the present state. A step gives the sensors by itself."""
        controls = self.robot.controls(self._contract.targets(self._action[slots]))
        self._torque[slots] = np.nan
        for slot, control in zip(slots, controls, strict=True):
            if np.isfinite(self._state[slot]).all():
                model, data = self._models[slot], self._scratch_for(slot)
                mujoco.mj_resetData(model, data)
                mujoco.mj_setState(model, data, self._state[slot], FULL_STATE)
                data.ctrl[:] = control
                mujoco.mj_forward(model, data)
                self._torque[slot] = self.robot.drives.torques(model, data)
                if read_sensors:
                    self._readings[slot] = data.sensordata

    def _scratch_for(self, slot: int) -> mujoco.MjData:
        if (structure := int(self._structure[slot])) not in self._scratch:
            self._scratch[structure] = mujoco.MjData(self._models[slot])
        return self._scratch[structure]

    def _roughness_m(self) -> Array:
        """[slots, 1]. A model's own ground has none."""
        return self.given.get("roughness_m", np.zeros(len(self.steps)))[:, None]

    def _height_scans(self) -> dict[str, Array]:
        grids = self.robot.scan_grids
        scans = {name: np.zeros((len(self.steps), len(grids[name][1]))) for name in grids}
        for slot, model in enumerate(self._models if grids else ()):
            if model is None:  # not placed yet
                continue
            data = self._scratch_for(slot)
            data.qpos[:] = self._state[slot, 1 : 1 + model.nq]
            mujoco.mj_kinematics(model, data)
            for name, (body, points) in grids.items():
                scans[name][slot] = height_scan.heights(model, data, body, points)
        return scans

    def _true_channels(self) -> dict[str, Array]:
        self._true = self._true or self.channels()
        return self._true

    def _sensed_channels(self) -> dict[str, Array]:
        true = self._true_channels()
        self._noisy = self._noisy or {
            name: self.sensed(name, true[name]) for name in self._observations.used
        }
        return self._noisy

    def _push(self, active: Array) -> None:
        if "push_m_s" in self.given:
            hz, heading = self._contract.control_hz, self.rng.uniform(0, 2 * np.pi, len(self.steps))
            since = self.steps - round(_FIRST_PUSH_S * hz)
            due = active & (since >= 0) & (since % round(_BETWEEN_PUSHES_S * hz) == 0)
            kick = self.given["push_m_s"] * due * np.array([np.cos(heading), np.sin(heading)])
            self._state[:, self._columns[signals.LINEAR_VELOCITY][:2]] += kick.T


def _same_structure(first: mujoco.MjModel, second: mujoco.MjModel) -> bool:
    return first is second or all(
        np.array_equal(getattr(first, name), getattr(second, name)) for name in _STRUCTURE
    )

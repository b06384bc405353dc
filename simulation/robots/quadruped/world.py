"""Quadrupeds that follow a velocity command for five seconds."""

import copy

import mujoco
import numpy as np

from covey.core.values import Array
from covey.simulation.backends.choice import Backend
from covey.simulation.backends.physics import Physics
from covey.simulation.robot import Joints, World
from covey.simulation.robots.quadruped import body
from covey.simulation.robots.quadruped.contract import (
    ACTION_LIMIT,
    CONTRACT,
    GAIT_HZ,
    OBSERVATION_NOISE,
    STATE_CHANNELS,
    STATE_NOISE,
    TROT_SIGNS,
    trot,
)
from covey.simulation.scenarios import Conditions

# Columns of the physics state.
_XY, _Z, _QUATERNION, _JOINTS = slice(1, 3), 3, slice(4, 8), slice(8, 20)
_LINEAR, _PLANAR = slice(20, 23), slice(20, 22)
_ANGULAR, _JOINT_RATES = slice(23, 26), slice(26, 38)

_STEP_S = 1 / CONTRACT.control_hz
_OFFSET, _SCALE = CONTRACT.observation_offset, CONTRACT.observation_scale
_TORQUE_LIMITS_NM = np.tile(list(body.TORQUE_LIMITS_NM.values()), len(body.LEGS))
_TARGET_OFFSET, _TARGET_SCALE = np.array([(a.offset, a.scale) for a in CONTRACT.actuators]).T
_UPRIGHT = np.cos(np.radians(15))
_EYE = np.eye(3)
_CROSS = np.cross(_EYE, _EYE[:, None]).reshape(3, 9)  # turns a vector into its cross-product matrix
_SETTLING_STEPS = 25  # left out of the mean velocity
_VELOCITY_TOLERANCE = 0.4  # of the command


class QuadrupedWorld(World):
    def __init__(
        self, slots: int, rng: np.random.Generator, backend: Backend, *, training: bool
    ) -> None:
        self._rng, self._log_rng = rng.spawn(2)
        self._training = training
        self._timestep_s = 0.01 if training else body.TIMESTEP_S
        self._backend = backend
        self._physics: dict[bool, Physics] = {}  # for rough ground and for flat, once it is needed
        self._models: list[mujoco.MjModel] = [None] * slots
        self._conditions = {name: np.zeros(slots) for name in body.NOMINAL}
        self._rough = np.zeros(slots, dtype=bool)
        self._strength = np.ones((slots, 12))
        self._gravity = np.zeros((slots, 3))
        points = body.TERRAIN.points  # only the reward and the critic need the heights
        self._terrain = np.zeros((slots if training else 0, points, points), dtype=np.float32)

        self.steps = np.zeros(slots, dtype=int)
        self._state = np.zeros((slots, 1 + len(STATE_NOISE)))
        self._rotation = np.zeros((slots, 3, 3))
        self._command = np.zeros((slots, 3))
        self._action, self._last_action, self._prior = np.zeros((3, slots, 12))
        self._feet, self._last_feet = np.zeros((2, slots, 4, 3))
        self._contact = np.zeros((slots, 4), dtype=bool)
        self._next_push = np.zeros(slots, dtype=int)
        self._velocity_sum, self._recent_error = np.zeros((2, slots, 2))

    def place(self, slots: Array, conditions: Conditions) -> None:
        model = body.build(conditions, self._timestep_s)
        values = {**body.NOMINAL, **conditions}
        for slot in slots:
            self._models[slot] = model
        for name, value in values.items():
            self._conditions[name][slots] = value
        self._rough[slots] = model.nhfield > 0
        self._strength[slots] = body.joint_strength(values)
        self._gravity[slots] = model.opt.gravity / body.GRAVITY_M_S2
        if self._training and model.nhfield:
            self._terrain[slots] = model.hfield_data.reshape(self._terrain.shape[1:])
        self.restart(slots)

    def restart(self, slots: Array) -> None:
        count, uniform = len(slots), self._rng.uniform
        state = np.zeros((count, self._state.shape[1]))
        state[:, _Z] = body.STANDING_HEIGHT_M + self._conditions["roughness_m"][slots]
        state[:, _QUATERNION] = [1, 0, 0, 0]
        if self._training:
            state[:, _XY] = uniform([-2, -1], [0, 1], (count, 2))
            state[:, _JOINTS] = body.STANCE_RAD + uniform(-0.1, 0.1, (count, 12))
            self._command[slots] = uniform([0.2, -0.3, -0.6], [1.15, 0.3, 0.6], (count, 3))
            self._next_push[slots] = self._rng.integers(30, 80, count)
        else:
            state[:, _JOINTS] = body.STANCE_RAD + uniform(-0.05, 0.05, (count, 12))
            self._command[slots] = uniform([0.5, -0.2, -0.4], [1.0, 0.2, 0.4], (count, 3))
            self._next_push[slots] = 50
        self._state[slots], self._rotation[slots], self._feet[slots] = state, np.eye(3), np.nan
        self.steps[slots] = self._action[slots] = self._contact[slots] = 0
        self._velocity_sum[slots] = self._recent_error[slots] = 0

    def resume(self, slots: Array, model: mujoco.MjModel, state: Array, observation: Array) -> None:
        if model.opt.timestep != self._timestep_s:
            model = copy.copy(model)
            model.opt.timestep = self._timestep_s
        for slot in slots:
            self._models[slot] = model
        self._rough[slots], self._state[slots] = model.nhfield > 0, state
        quaternion = state[_QUATERNION] / np.linalg.norm(state[_QUATERNION])  # a log's has noise
        self._state[slots, _QUATERNION] = quaternion
        self._rotation[slots] = _rotation_matrices(quaternion[None])
        self._gravity[slots] = model.opt.gravity / body.GRAVITY_M_S2
        self._command[slots] = observation[CONTRACT.columns("command")]
        self._action[slots] = observation[CONTRACT.columns("last_action")]
        phase = np.arctan2(*observation[CONTRACT.columns("gait_clock")]) % (2 * np.pi)
        self.steps[slots] = round(phase / (2 * np.pi * GAIT_HZ * _STEP_S))

    def states(self) -> Array:
        return self._state.copy()

    def joints(self) -> Joints:
        position = self._state[:, _JOINTS].copy()
        pull = body.STIFFNESS_NM_PER_RAD * (self._targets() - position)
        torque = self._strength * _clipped(pull, _TORQUE_LIMITS_NM)
        return Joints(position, self._state[:, _JOINT_RATES].copy(), torque)

    def observe(self) -> Array:
        clean = self._observation()
        noise = self._rng.uniform(-1, 1, clean.shape) * OBSERVATION_NOISE
        return np.asarray(clean + noise, dtype=np.float32)

    def step(self, action: Array, active: Array) -> None:
        if self._training:
            self._prior = trot(self._observation())
        self._last_action = self._action
        self._action = _clipped(action, ACTION_LIMIT).astype(np.float64)
        self._last_feet = self._feet.copy()
        self._push()
        targets = self._targets()[:, None]
        for rough in False, True:
            slots = (active & (self._rough == rough)).nonzero()[0]
            if len(slots):
                models = [self._models[slot] for slot in slots.tolist()]
                states, sensors = self._physics_for(rough).run(
                    models, self._state[slots], targets[slots], CONTRACT.control_hz
                )
                self._state[slots] = states[:, 0]
                self._feet[slots] = sensors[:, 0, :12].reshape(-1, 4, 3)
                self._contact[slots] = sensors[:, 0, 12:] > 1.0
        self.steps += 1
        self._rotation = _rotation_matrices(self._state[:, _QUATERNION])

        velocity = self._in_body_frame(self._state[:, _LINEAR])[:, :2]
        self._velocity_sum += velocity * (self.steps > _SETTLING_STEPS)[:, None]
        error = velocity - self._command[:, :2]
        self._recent_error += 0.08 * (error - self._recent_error) * (self.steps >= 15)[:, None]

    def fallen(self) -> Array:
        return CONTRACT.fallen(self._posture())

    def signals(self) -> dict[str, Array]:
        state = self._state[:, 1:]
        noisy = state + self._log_rng.standard_normal(state.shape, dtype=np.float32) * STATE_NOISE
        names, widths, _ = zip(*STATE_CHANNELS, strict=True)
        parts = np.split(noisy, np.cumsum(widths)[:-1], axis=1)
        return dict(zip(names, parts, strict=True)) | self._posture()

    def on_task(self) -> Array:
        mean = self._velocity_sum / np.maximum(self.steps - _SETTLING_STEPS, 1)[:, None]
        command = self._command[:, :2]
        error = np.linalg.norm(mean - command, axis=1) / np.linalg.norm(command, axis=1)
        return np.asarray(error < _VELOCITY_TOLERANCE)

    def struggling(self) -> Array:
        tilted = self._rotation[:, 2, 2] < _UPRIGHT
        lagging = np.sqrt(np.square(self._recent_error).sum(axis=1)) > 0.3
        return np.asarray(tilted | lagging | (self._clearance_m() < 0.2))

    def reward(self) -> Array:
        def squared(values: Array) -> Array:
            return np.asarray(np.square(values).sum(axis=-1))

        velocity, spin = self._in_body_frame(self._state[:, _LINEAR]), self._state[:, _ANGULAR]
        error = squared(velocity[:, :2] - self._command[:, :2])
        swing = np.outer(np.sin(self._phase()), TROT_SIGNS)
        out_of_step = np.where(self._contact, swing > 0.3, swing < -0.3)
        too_low = np.maximum(0.08 * swing - self._foot_heights_m(), 0) * (swing > 0)
        foot_speed = np.nan_to_num(self._feet - self._last_feet)[..., :2] / _STEP_S
        joints = self._state[:, _JOINTS]
        stretch = self._targets() - joints
        total = (
            0.5
            + np.exp(-error / 0.25)
            + 0.5 * np.exp(-error / 0.04)
            + 0.6 * np.exp(-np.square(spin[:, 2] - self._command[:, 2]) / 0.25)
            - 5 * squared(self._rotation[:, 2, :2])
            - 40 * np.square(self._clearance_m() - body.STANDING_HEIGHT_M)
            - 0.5 * np.square(velocity[:, 2])
            - 0.03 * squared(spin[:, :2])
            - 0.1 * out_of_step.sum(axis=1)
            - 25 * squared(too_low)
            - 0.05 * (np.minimum(squared(foot_speed), 4) * self._contact).sum(axis=1)
            - 0.02 * squared(self._action - self._last_action)
            - 0.01 * squared(self._action - self._prior)
            - 0.5 * squared(joints[:, ::3])
            - 1e-4 * squared(body.STIFFNESS_NM_PER_RAD * self._strength * stretch)
        )
        return np.asarray(0.05 * (np.maximum(np.nan_to_num(total), 0) - 10 * self.fallen()))

    def privileged(self) -> Array:
        values = self._conditions
        return np.column_stack(
            [
                (self._observation() - _OFFSET) * _SCALE,
                np.log(values["friction"] / 0.5),
                values["damping"],
                15 * values["roughness_m"],
                values["load_kg"] / 4,
                15 * values["load_x_m"],
                3 * (1 - self._strength[:, ::3]),
                6 * self._rotation[:, 2, :2],
                25 * (self._clearance_m() - 0.28),
                self._contact,
                20 * self._foot_heights_m(),
                values["push_m_s"],
                values["push_m_s"] * np.exp(np.minimum(self.steps - self._next_push, 0) / 20),
            ]
        ).astype(np.float32)

    def _observation(self) -> Array:
        phase = self._phase()[:, None]
        return np.concatenate(
            [
                self._in_body_frame(self._state[:, _LINEAR]),
                self._state[:, _ANGULAR],
                self._in_body_frame(self._gravity),
                self._state[:, _JOINTS] - body.STANCE_RAD,
                self._state[:, _JOINT_RATES],
                self._action,
                self._command,
                np.sin(phase),
                np.cos(phase),
            ],
            axis=1,
        )

    def _push(self) -> None:
        if not len(due := (self.steps >= self._next_push).nonzero()[0]):
            return
        heading = self._rng.uniform(0, 2 * np.pi, len(due))
        kick = self._conditions["push_m_s"][due] * np.array([np.cos(heading), np.sin(heading)])
        self._state[due, _PLANAR] += kick.T
        gap = self._rng.integers(50, 90, len(due)) if self._training else 70
        self._next_push[due] = self.steps[due] + gap

    def _physics_for(self, rough: bool) -> Physics:
        if rough not in self._physics:
            template = body.build({"roughness_m": 0.1 if rough else 0.0}, self._timestep_s)
            self._physics[rough] = self._backend.physics(template)
        return self._physics[rough]

    def _targets(self) -> Array:
        return np.asarray(_TARGET_OFFSET + _TARGET_SCALE * self._action)

    def _phase(self) -> Array:
        return 2 * np.pi * GAIT_HZ * _STEP_S * self.steps

    def _in_body_frame(self, vectors: Array) -> Array:
        return np.asarray(np.einsum("nji,nj->ni", self._rotation, vectors))

    def _clearance_m(self) -> Array:
        return self._state[:, _Z] - self._conditions["roughness_m"] / 2

    def _posture(self) -> dict[str, Array]:
        return {"upright": self._rotation[:, 2, 2:], "clearance_m": self._clearance_m()[:, None]}

    def _foot_heights_m(self) -> Array:
        """Each sole above the ground under it, which is interpolated between terrain points."""
        heights = self._feet[..., 2] - body.FOOT_RADIUS_M
        rough = np.flatnonzero(self._conditions["roughness_m"] > 0)
        cells = body.TERRAIN.points - 1
        across = np.nan_to_num(self._feet[rough, :, :2]) / (2 * body.TERRAIN.half_width_m) + 0.5
        fraction, whole = np.modf(np.clip(across * cells, 0, cells - 0.01))
        column, row = np.moveaxis(whole.astype(int), -1, 0)
        for right, up in np.ndindex(2, 2):
            weight = np.abs(np.array([1 - right, 1 - up]) - fraction).prod(axis=-1)
            heights[rough] -= weight * self._terrain[rough[:, None], row + up, column + right]
        return np.asarray(np.nan_to_num(heights))


def _clipped(values: Array, limit: Array | float) -> Array:
    """As `np.clip`, in a third of its time."""
    return np.asarray(np.minimum(np.maximum(values, -limit), limit))


def _rotation_matrices(quaternions: Array) -> Array:
    """[n, 3, 3] from unit quaternions [n, wxyz]. Unlike SciPy's, it lets a NaN row through."""
    w, axis = quaternions[:, 0, None, None], quaternions[:, 1:]
    cross = (axis @ _CROSS).reshape(-1, 3, 3)
    return np.asarray(_EYE + 2 * (w * cross + cross @ cross))

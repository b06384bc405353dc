"""Go on training a policy in simulation, at home and in what clips reveal.

It never reads the robot's `sites` or `curriculum`, which are what validation tests.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import mujoco
import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from covey.core.data.clip import Clip
from covey.core.episode import ACTION, OBSERVATION, OPERATOR
from covey.core.errors import RefusedError
from covey.core.model.mlp import Mlp
from covey.core.policy.spec import Policy
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, Value
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.episodes import faults
from covey.simulation.replay.fitting import DELAY, Fit, Replay
from covey.simulation.robot import Controller, RobotKind
from covey.simulation.scenarios import Conditions
from covey.simulation.training import ppo

_MOMENTS_S = -0.8, 0.4  # around a clip's event
_RESUMED_S = 1.5  # the length of an episode that begins at one of them
_JITTER = 3.0  # of a logged state, in units of its sensors' noise
_LABELS_A_BATCH = 256
_LABELS_KEPT = 2**15  # of the simulated teleoperator's


class Refining(Value):
    format: Literal[1] = 1
    iterations: int = Field(default=60, ge=1, le=100_000)  # of PPO
    models: int = Field(default=64, ge=2, le=4096)  # four robots run in each
    home_share: float = Field(default=0.2, gt=0, lt=1)  # of the models
    widening: float = Field(default=0.3, ge=0, le=1)  # either way, as a share of a fitted value
    resumed_share: float = Field(default=0.7, ge=0, le=1)  # of the episodes in a clip's conditions
    recovery_bonus: float = Field(default=0.1, ge=0, le=100)  # in the units of the reward
    corrections: float = Field(default=1.0, ge=0, le=1000)  # the weight of the operators' labels
    teleoperator: float = Field(default=0.0, ge=0, le=1000)  # and of the simulated one's
    seed: int = Field(default=0, ge=0, lt=2**32)


@dataclass(frozen=True)
class ClipScenario:
    """What one clip teaches. One without observations has neither moments nor corrections."""

    conditions: Conditions  # those that it determines
    weight: float
    moments: tuple[Array, Array]  # states and observations
    corrections: tuple[Array, Array]  # observations and the operator's actions
    surveyed: mujoco.MjModel | None  # on the clip's height map, where its moments lie


def lesson(robot: RobotKind, clip: Clip, fit: Fit, weight: float) -> ClipScenario:
    channels, contract, replay = clip.channels, robot.contract, Replay(robot, clip)
    seen = channels.get(OBSERVATION)
    if seen is None or seen.shape[1] != contract.observation_size:
        seen = np.zeros((0, contract.observation_size), dtype=np.float32)
    after_event_s = (np.arange(len(seen)) - clip.header.event_row) / contract.control_hz
    near = np.flatnonzero((after_event_s >= _MOMENTS_S[0]) & (after_event_s <= _MOMENTS_S[1]))
    corrected = np.flatnonzero(channels[OPERATOR][: len(seen), 0])
    return ClipScenario(
        conditions={
            name: value for name, value in fit.conditions.items() if name not in fit.undetermined
        },
        weight=weight,
        moments=(replay.states[near], seen[near]),
        corrections=(seen[corrected], channels[ACTION][corrected]),
        surveyed=replay.model(fit.conditions | fit.map_errors) if replay.ground else None,
    )


def widened(
    robot: RobotKind, fitted: Conditions, share: float, rng: np.random.Generator
) -> Conditions:
    """A draw from home, with each fitted value moved by up to `share` of itself."""
    drawn = {**robot.home.draw(rng), **fitted}
    for parameter in *robot.fitted, DELAY:
        if parameter.name in fitted:
            value = fitted[parameter.name] * rng.uniform(1 - share, 1 + share)
            drawn[parameter.name] = float(np.clip(value, parameter.low, parameter.high))
    return drawn


def refine(
    robot: RobotKind,
    start: Policy,
    lessons: Sequence[ClipScenario],
    settings: Refining,
    *,
    teleoperator: Controller | None = None,
    backend: Backend = MUJOCO,
    progress: Progress = silent,
) -> Policy:
    config = ppo.PpoConfig(
        iterations=settings.iterations,
        models=settings.models,
        minibatch=1024,
        step_size=3e-4,
        initial_spread=0.2 * start.architecture.output_scale,
        entropy_bonus=0.002,
        critic_first=settings.iterations // 12,
    )
    course = Practice(robot, lessons, settings, teleoperator, backend)
    refined = ppo.practise(course, start, config, settings.seed, "Refining", progress)
    if not np.isfinite(refined.weights).all():
        raise RefusedError("refinement diverged; try another seed, or lower weights for the labels")
    return refined


class Practice(ppo.Curriculum):
    """A lesson is drawn by its weight, and up to three times as often while the policy falls in it.

    Beginning to struggle costs what recovering earns, so the bonus cannot be farmed.
    """

    def __init__(
        self,
        robot: RobotKind,
        lessons: Sequence[ClipScenario],
        settings: Refining,
        teleoperator: Controller | None,
        backend: Backend,
    ) -> None:
        rng, slots = np.random.default_rng(settings.seed), settings.models * ppo.SLOTS_PER_MODEL
        super().__init__(robot, robot.world(slots, rng, training=True, backend=backend), rng)
        self._lessons, self._settings, self._teleoperator = lessons, settings, teleoperator
        self.lesson_of = np.full(slots, -1)  # at home
        self._weights = np.array([scenario.weight for scenario in lessons])
        self._falls = np.zeros(len(lessons))  # a running share of each one's episodes
        self._placed: dict[int, tuple[Conditions, mujoco.MjModel]] = {}  # by slot
        self._ends = np.full(slots, self.episode_steps)
        contract = robot.contract
        nothing = np.zeros((0, contract.observation_size)), np.zeros((0, len(contract.actuators)))
        self._corrections = _joined(nothing, *(scenario.corrections for scenario in lessons))
        self._labels = _joined(nothing)

    def place(self, slots: Array, place: float, iteration: int) -> None:
        settings, fitted = self._settings, {}
        if self._lessons and place > max(settings.home_share, 1 / settings.models):
            odds = self._weights * (1 + 2 * self._falls)
            self.lesson_of[slots] = drawn = self.rng.choice(len(odds), p=odds / odds.sum())
            fitted = dict(self._lessons[drawn].conditions)
        conditions = widened(self.robot, fitted, settings.widening, self.rng)
        self.body.place(slots, conditions)
        model = self.robot.model(faults.physical(conditions))
        self._placed |= dict.fromkeys(slots.tolist(), (conditions, model))
        self._ends[slots] = self.episode_steps

    def step(self, seen: Array, action: Array) -> Array:
        struggled = self.world.struggling()
        if self._teleoperator and struggled.any():
            labelled = seen[struggled], self._teleoperator(seen[struggled])
            observations, actions = _joined(self._labels, labelled)
            self._labels = observations[-_LABELS_KEPT:], actions[-_LABELS_KEPT:]
        self.body.step(action, np.ones(len(seen), dtype=bool))
        struggles = self.world.struggling() | self.world.fallen()
        bonus = self._settings.recovery_bonus * (struggled.astype(float) - struggles)
        return np.asarray(self.world.reward() + bonus)

    def timed_out(self) -> Array:
        return np.asarray(self.world.steps >= self._ends)

    def restart(self, slots: Array) -> None:
        fell, robot = self.world.fallen(), self.robot
        super().restart(slots)
        self._ends[slots] = self.episode_steps
        for slot in slots[self.lesson_of[slots] >= 0]:
            at = self.lesson_of[slot]
            self._falls[at] += 0.05 * (fell[slot] - self._falls[at])
            (states, seen), surveyed = self._lessons[at].moments, self._lessons[at].surveyed
            conditions, model = self._placed[slot]
            if surveyed:  # the last episode may have left the slot on the map
                self.body.place(np.array([slot]), conditions)
            if len(states) and self.rng.random() < self._settings.resumed_share:
                row = self.rng.integers(len(states))
                jitter = np.r_[0, self.rng.normal(0, _JITTER * robot.state_noise)]
                self.world.resume(
                    np.array([slot]), surveyed or model, states[row] + jitter, seen[row]
                )
                length = round(_RESUMED_S * robot.contract.control_hz)
                self._ends[slot] = min(self.world.steps[slot] + length, self.episode_steps)

    def loss(self, actor: Mlp) -> Tensor | float:
        total: Tensor | float = 0.0
        for weight, (seen, actions) in (
            (self._settings.corrections, self._corrections),
            (self._settings.teleoperator, self._labels),
        ):
            if weight and len(seen):
                rows = self.rng.integers(len(seen), size=_LABELS_A_BATCH)
                miss = actor(torch.from_numpy(seen[rows])) - torch.from_numpy(actions[rows])
                total = total + weight * (miss / actor.architecture.output_scale).square().mean()
        return total


def _joined(*pairs: tuple[Array, Array]) -> tuple[Array, Array]:
    seen, actions = (
        np.concatenate(column, dtype=np.float32) for column in zip(*pairs, strict=True)
    )
    return seen, actions

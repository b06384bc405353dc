"""Go on training a policy in the nominal scenario, and in the conditions fitted to clips.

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
from covey.core.model.graph.module import State
from covey.core.model.onnx_file import to_onnx
from covey.core.policy.spec import Policy, Trainable
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, Value, optional
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.episodes import faults
from covey.simulation.episodes.driver import Driver
from covey.simulation.replay.fitting import DELAY, Fit, Replay
from covey.simulation.robot import Controller, RobotKind
from covey.simulation.scenarios import Conditions
from covey.simulation.training import ppo
from covey.simulation.training.action_units import action_units
from covey.simulation.training.learner import Learner, require_refinable

_STARTS_S = -0.8, 0.4  # around a clip's event
_RESUMED_S = 1.5  # the length of an episode that resumes from a logged state
_JITTER = 3.0  # of a logged state, in units of its sensors' noise
_LABELS_A_BATCH = 256
_LABELS_KEPT = 2**15  # of the simulated teleoperator's
_REFRESH_ITERATIONS = 8  # between two runs of a recurrent policy through the clips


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
    trainable: Trainable = optional(Trainable())  # the weights that are refined


@dataclass(frozen=True)
class ClipScenario:
    """Training material from one clip. Without observations it has no starts or corrections."""

    conditions: Conditions  # those that it determines
    weight: float
    starts: tuple[Array, Array]  # logged states and observations, to resume an episode from
    corrections: tuple[Array, Array]  # observations and the operator's actions
    on_map: mujoco.MjModel | None  # on the clip's height map, where its starts lie
    observations: Array  # all that the clip has, for a recurrent policy's state
    start_rows: Array  # of `starts`, in those
    corrected_rows: Array  # and of `corrections`


def clip_scenario(robot: RobotKind, clip: Clip, fit: Fit, weight: float) -> ClipScenario:
    channels, contract, replay = clip.channels, robot.contract, Replay(robot, clip)
    observed = channels.get(OBSERVATION)
    if observed is None or observed.shape[1] != contract.observation_size:
        observed = np.zeros((0, contract.observation_size), dtype=np.float32)
    after_event_s = (np.arange(len(observed)) - clip.header.event_row) / contract.control_hz
    near = np.flatnonzero((after_event_s >= _STARTS_S[0]) & (after_event_s <= _STARTS_S[1]))
    corrected = np.flatnonzero(channels[OPERATOR][: len(observed), 0])
    determined = [name for name in fit.conditions if name not in fit.undetermined]
    return ClipScenario(
        conditions={name: fit.conditions[name] for name in determined},
        weight=weight,
        starts=(replay.states[near], observed[near]),
        corrections=(observed[corrected], channels[ACTION][corrected]),
        on_map=replay.model(fit.conditions | fit.map_errors) if replay.ground else None,
        observations=observed,
        start_rows=near,
        corrected_rows=corrected,
    )


def widened(
    robot: RobotKind, fitted: Conditions, share: float, rng: np.random.Generator
) -> Conditions:
    """A draw from the nominal scenario, with each fitted value moved by up to `share` of it."""
    drawn = {**robot.nominal_scenario.draw(rng), **fitted}
    for parameter in *robot.fitted, DELAY:
        if parameter.name in fitted:
            value = fitted[parameter.name] * rng.uniform(1 - share, 1 + share)
            drawn[parameter.name] = float(np.clip(value, parameter.low, parameter.high))
    return drawn


def refine(
    robot: RobotKind,
    start: Policy,
    scenarios: Sequence[ClipScenario],
    settings: Refining,
    *,
    teleoperator: Controller | None = None,
    backend: Backend = MUJOCO,
    progress: Progress = silent,
) -> Policy:
    """Raises `InputError` for a policy with chunks, discrete actions or cameras."""
    require_refinable(PolicyRuntime(to_onnx(start)))
    units = action_units(robot, start)
    config = ppo.PpoConfig(
        iterations=settings.iterations,
        models=settings.models,
        minibatch=1024,
        step_size=3e-4,
        initial_std=0.2 * units,
        entropy_bonus=0.002,
        critic_warmup=settings.iterations // 12,
    )
    curriculum = ClipCurriculum(robot, scenarios, settings, teleoperator, backend, units)
    refined = ppo.optimise(curriculum, start, config, settings.seed, "Refining", progress)
    if not np.isfinite(refined.weights).all():
        raise RefusedError("refinement diverged; try another seed, or lower weights for the labels")
    return refined


class ClipCurriculum(ppo.Curriculum):
    """Draws each clip by its weight, and up to three times as often while the policy falls in it.

    Beginning to struggle costs what recovering earns, so the bonus cannot be farmed. A recurrent
    policy takes up a logged moment with the state that the clip's earlier steps give it.
    """

    def __init__(
        self,
        robot: RobotKind,
        scenarios: Sequence[ClipScenario],
        settings: Refining,
        teleoperator: Controller | None,
        backend: Backend,
        units: Array | float = 1.0,  # of the actions
    ) -> None:
        rng, slots = np.random.default_rng(settings.seed), settings.models * ppo.SLOTS_PER_MODEL
        super().__init__(robot, robot.world(slots, rng, training=True, backend=backend), rng)
        self._scenarios, self._settings = scenarios, settings
        self._teleoperator = None if teleoperator is None else Driver(teleoperator, slots)
        self.scenario_of = np.full(slots, -1)  # -1 in the nominal scenario
        self._weights = np.array([scenario.weight for scenario in scenarios])
        self._fall_rates = np.zeros(len(scenarios))  # a running share of each one's episodes
        self._placed: dict[int, tuple[Conditions, mujoco.MjModel]] = {}  # by slot
        self._ends = np.full(slots, self.episode_steps)
        contract = robot.contract
        empty = np.zeros((0, contract.observation_size)), np.zeros((0, len(contract.actuators)))
        self._units = torch.tensor(units, dtype=torch.float32)
        # Each is observations, the actions for them, and then the policy's states before them.
        self._corrections = _joined(empty, *(scenario.corrections for scenario in scenarios))
        self._labels: tuple[Tensor, ...] = ()
        self._start_states: State = ()  # of all the scenarios' starts, one after another
        self._first_starts = np.cumsum([0, *(len(scenario.start_rows) for scenario in scenarios)])

    def follow(self, actor: Learner, iteration: int) -> None:
        if not self.state or (iteration - 1) % _REFRESH_ITERATIONS:
            return
        clips = [scenario.observations for scenario in self._scenarios]
        starts = [scenario.start_rows for scenario in self._scenarios]
        corrected = [scenario.corrected_rows for scenario in self._scenarios]
        self._start_states = actor.states_at(clips, starts)
        self._corrections = *self._corrections[:2], *actor.states_at(clips, corrected)

    def forget(self, slots: Array) -> None:
        super().forget(slots)
        if self._teleoperator:
            self._teleoperator.reset(slots)

    def place(self, slots: Array, kind: float, iteration: int) -> None:
        settings, fitted = self._settings, {}
        if self._scenarios and kind > max(settings.home_share, 1 / settings.models):
            odds = self._weights * (1 + 2 * self._fall_rates)
            self.scenario_of[slots] = drawn = self.rng.choice(len(odds), p=odds / odds.sum())
            fitted = dict(self._scenarios[drawn].conditions)
        conditions = widened(self.robot, fitted, settings.widening, self.rng)
        self.injector.place(slots, conditions)
        model = self.robot.model(faults.physical(conditions))
        self._placed |= dict.fromkeys(slots.tolist(), (conditions, model))
        self._ends[slots] = self.episode_steps

    def step(self, observed: Array, action: Array) -> Array:
        was_struggling = self.world.struggling()
        labels = self._teleoperator.watch(observed, was_struggling) if self._teleoperator else None
        if labels is not None:
            states = (part[was_struggling] for part in self.state)
            parts = [*_joined((observed[was_struggling], labels)), *states]
            if self._labels:
                parts = [torch.cat(pair) for pair in zip(self._labels, parts, strict=True)]
            self._labels = tuple(part[-_LABELS_KEPT:] for part in parts)
        self.injector.step(action, np.ones(len(observed), dtype=bool))
        struggling = self.world.struggling() | self.world.fallen()
        bonus = self._settings.recovery_bonus * (was_struggling.astype(float) - struggling)
        return np.asarray(self.world.reward() + bonus)

    def timed_out(self) -> Array:
        return np.asarray(self.world.steps >= self._ends)

    def restart(self, slots: Array) -> None:
        fell, robot = self.world.fallen(), self.robot
        super().restart(slots)
        self._ends[slots] = self.episode_steps
        for slot in slots[self.scenario_of[slots] >= 0]:
            index = self.scenario_of[slot]
            self._fall_rates[index] += 0.05 * (fell[slot] - self._fall_rates[index])
            states, observed = self._scenarios[index].starts
            on_map = self._scenarios[index].on_map
            conditions, model = self._placed[slot]
            if on_map:  # the last episode may have left the slot on the map
                self.injector.place(np.array([slot]), conditions)
            if len(states) and self.rng.random() < self._settings.resumed_share:
                row = self.rng.integers(len(states))
                jitter = np.r_[0, self.rng.normal(0, _JITTER * robot.state_noise)]
                start = states[row] + jitter
                self.world.resume(np.array([slot]), on_map or model, start, observed[row])
                for part, warmed in zip(self.state, self._start_states, strict=True):
                    part[slot] = warmed[self._first_starts[index] + row]
                length = round(_RESUMED_S * robot.contract.control_hz)
                self._ends[slot] = min(self.world.steps[slot] + length, self.episode_steps)

    def loss(self, actor: Learner) -> Tensor | float:
        total: Tensor | float = 0.0
        for weight, labels in (
            (self._settings.corrections, self._corrections),
            (self._settings.teleoperator, self._labels),
        ):
            if weight and labels and len(labels[0]):
                rows = self.rng.integers(len(labels[0]), size=_LABELS_A_BATCH)
                observed, actions, *state = (part[rows] for part in labels)
                error = actor.step(observed, tuple(state))[0] - actions
                total = total + weight * (error / self._units).square().mean()
        return total


def _joined(*pairs: tuple[Array, Array]) -> tuple[Tensor, ...]:
    columns = zip(*pairs, strict=True)
    return tuple(torch.from_numpy(np.concatenate(parts, dtype=np.float32)) for parts in columns)

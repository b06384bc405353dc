"""Proximal policy optimisation (Schulman et al. 2017). The critic sees privileged state.

A `Curriculum` chooses the training conditions: the robot's own here, and clips' in `refinement`.
A recurrent policy's minibatches are whole slots, unrolled from the states that the rollout stored.
"""

import math
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from covey.core.model.graph.module import State
from covey.core.model.mlp import perceptron
from covey.core.policy.spec import Policy
from covey.core.system.progress import Progress, silent
from covey.core.system.threads import one_thread
from covey.core.values import Array
from covey.simulation.episodes.faults import FaultInjector
from covey.simulation.robot import RobotKind, World
from covey.simulation.training.learner import Learner

SLOTS_PER_MODEL = 4
_MODELS_REDRAWN = 4  # in each iteration


@dataclass(frozen=True, kw_only=True)
class PpoConfig:
    iterations: int = 450
    models: int = 256
    horizon: int = 24
    epochs: int = 4
    minibatch: int = 2048
    discount: float = 0.98
    trace_decay: float = 0.92
    ratio_clip: float = 0.2
    step_size: float = 1e-3
    target_kl: float = 0.02
    entropy_bonus: float = 0.006
    initial_std: float | Array = 0.35  # of the exploration, for all actuators or for each
    curriculum_iterations: int = 100
    critic_warmup: int = 0  # iterations in which the actor stays as it is

    @property
    def slots(self) -> int:
        return self.models * SLOTS_PER_MODEL


class Curriculum(ABC):
    def __init__(self, robot: RobotKind, world: World, rng: np.random.Generator) -> None:
        self.robot, self.world, self.rng = robot, world, rng
        self.injector = FaultInjector(world, robot.contract, rng)
        self.episode_steps = robot.contract.episode_steps or np.iinfo(int).max
        self.state: State = ()  # the policy's in each slot, before the present step

    @abstractmethod
    def place(self, slots: Array, kind: float, iteration: int) -> None:
        """Give the slots new conditions. `kind` in [0, 1) is always the same for them."""

    @abstractmethod
    def step(self, observation: Array, action: Array) -> Array:
        """Act in every slot, and give the rewards."""

    def begin(self) -> None:
        """Stagger the starts, so that the episodes do not all end together."""
        steps = self.world.steps
        steps[:] = self.rng.integers(0, min(self.episode_steps, 1000), len(steps))

    def timed_out(self) -> Array:
        return self.world.steps >= self.episode_steps

    def restart(self, slots: Array) -> None:
        self.injector.restart(slots)
        self.forget(slots)

    def forget(self, slots: Array) -> None:
        """Clear all that is remembered of these slots' episodes."""
        for part in self.state:
            part[slots] = 0

    def follow(self, actor: Learner, iteration: int) -> None:  # noqa: B027
        """Called before each rollout, with the policy as it now is."""

    def loss(self, actor: Learner) -> Tensor | float:
        """Added to that of each minibatch."""
        return 0.0


class _RobotCurriculum(Curriculum):
    """The actor learns a correction to the robot's scripted prior."""

    def __init__(self, robot: RobotKind, config: PpoConfig, rng: np.random.Generator) -> None:
        super().__init__(robot, robot.world(config.slots, rng, training=True), rng)
        self._iterations = config.curriculum_iterations

    def place(self, slots: Array, kind: float, iteration: int) -> None:
        difficulty = min(1.0, 0.4 + 0.6 * iteration / self._iterations)
        self.injector.place(slots, self.robot.curriculum(kind, difficulty, self.rng))

    def step(self, observation: Array, action: Array) -> Array:
        all_slots = np.ones(len(observation), dtype=bool)
        self.injector.step(action + self.robot.prior(observation), all_slots)
        return self.world.reward()


@dataclass(frozen=True)
class _Batch:
    observation: Tensor
    privileged: Tensor
    action: Tensor
    log_density: Tensor
    advantage: Tensor
    value_target: Tensor
    states: State  # each [steps, slots, ...]
    starts: Tensor  # [steps, slots]: an episode ended at the step before


def train(
    robot: RobotKind, start: Policy, config: PpoConfig, seed: int, progress: Progress = silent
) -> Policy:
    """Continue from `start`. The result gives the mean action, less the prior."""
    curriculum = _RobotCurriculum(robot, config, np.random.default_rng(seed))
    return optimise(curriculum, start, config, seed, "Training the teleoperator", progress)


def optimise(
    curriculum: Curriculum,
    start: Policy,
    config: PpoConfig,
    seed: int,
    label: str,
    progress: Progress,
) -> Policy:
    with one_thread(), ThreadPoolExecutor(1) as pool:  # the actor and the critic take a core each
        trainer = _Trainer(curriculum, start, config, seed)
        for iteration in range(1, config.iterations + 1):
            trainer.iterate(iteration, pool)
            progress(label, iteration, config.iterations)
    return replace(start, weights=trainer.actor.weights())


class _Trainer:
    def __init__(self, curriculum: Curriculum, start: Policy, config: PpoConfig, seed: int) -> None:
        self.curriculum, self.world, self.config = curriculum, curriculum.world, config
        self.actor = Learner(start)
        curriculum.state = self.actor.initial_state(config.slots)
        self.generator = torch.Generator().manual_seed(seed)
        self.redraw_order = curriculum.rng.permutation(config.models)
        self._redraw(config.models, iteration=0)
        curriculum.begin()

        log_std = np.full(len(start.contract.actuators), np.log(config.initial_std))
        self.log_std = nn.Parameter(torch.tensor(log_std, dtype=torch.float32))
        self.critic = perceptron([(self.world.privileged().shape[1], 128), (128, 128), (128, 1)])
        linear = [layer for layer in self.critic if isinstance(layer, nn.Linear)]
        for layer, gain in zip(linear, (1.4, 1.4, 0.3), strict=True):
            nn.init.orthogonal_(layer.weight, gain, self.generator)
            nn.init.zeros_(layer.bias)
        trained = [*self.actor.trained, self.log_std]
        self.actor_adam = torch.optim.Adam(trained, config.step_size, fused=True)
        self.critic_adam = torch.optim.Adam(self.critic.parameters(), config.step_size, fused=True)

    def iterate(self, iteration: int, pool: ThreadPoolExecutor) -> None:
        config = self.config
        annealing = max(0.0, (iteration / config.iterations - 0.6) / 0.4)  # 0 to 1 near the end
        self._redraw(_MODELS_REDRAWN, iteration)
        with torch.no_grad():
            self.curriculum.follow(self.actor, iteration)
            batch = self._collect()
        epochs = [self._minibatches(batch) for _ in range(config.epochs)]
        self.critic_adam.param_groups[0]["lr"] = config.step_size * (1 - 0.8 * annealing)
        critic_done = pool.submit(self._fit_critic, batch, epochs)
        if iteration <= config.critic_warmup:
            critic_done.result()
            return
        kl = self._fit_actor(batch, epochs, config.entropy_bonus * (1 - 0.9 * annealing))
        critic_done.result()

        excess = kl / (config.target_kl * (1 - 0.85 * annealing))
        group = self.actor_adam.param_groups[0]
        if excess > 1.3:
            group["lr"] *= 1 / 1.2
        elif excess < 1 / 1.3:
            group["lr"] *= 1.2
        group["lr"] = min(max(group["lr"], 2e-5), 3e-3)

    def _redraw(self, count: int, iteration: int) -> None:
        for model in self.redraw_order[:count]:
            kind = (model + 0.5) / self.config.models
            slots = model * SLOTS_PER_MODEL + np.arange(SLOTS_PER_MODEL)
            self.curriculum.place(slots, kind, iteration)
            self.curriculum.forget(slots)
        self.redraw_order = np.roll(self.redraw_order, -count)

    def _collect(self) -> _Batch:
        world, curriculum, rows = self.world, self.curriculum, []
        remembered = []
        for _ in range(self.config.horizon):
            observation, privileged = curriculum.injector.observe(), world.privileged()
            remembered.append(curriculum.state)
            mean, state = self.actor.step(torch.from_numpy(observation), curriculum.state)
            action = torch.normal(mean, self.log_std.exp(), generator=self.generator)
            reward = curriculum.step(observation, action.numpy())
            fell, curriculum.state = world.fallen(), state
            timed_out = curriculum.timed_out() & ~fell
            row = observation, privileged, action, self._log_density(mean, action), reward
            rows.append([torch.as_tensor(values).float() for values in (*row, fell, timed_out)])
            curriculum.restart(np.flatnonzero(fell | timed_out))
        observations, states, actions, log_densities, rewards, falls, time_outs = (
            torch.stack(column) for column in zip(*rows, strict=True)
        )
        last = torch.from_numpy(world.privileged())[None]
        values = self.critic(torch.cat([states, last]))[..., 0]
        advantage = advantages(rewards, values, falls, time_outs, self.config)
        return _Batch(
            observation=observations.flatten(0, 1),
            privileged=states.flatten(0, 1),
            action=actions.flatten(0, 1),
            log_density=log_densities.flatten(),
            advantage=((advantage - advantage.mean()) / advantage.std()).flatten(),
            value_target=(advantage + values[:-1]).flatten(),
            states=tuple(torch.stack(parts) for parts in zip(*remembered, strict=True)),
            starts=(falls + time_outs).roll(1, dims=0) > 0,
        )

    def _minibatches(self, batch: _Batch) -> tuple[Tensor, ...]:
        """The rows of each. With memory, they are all the steps of some slots, step by step."""
        config = self.config
        if not batch.states:
            order = torch.randperm(len(batch.action), generator=self.generator)
            return torch.split(order, config.minibatch)
        order = torch.randperm(config.slots, generator=self.generator)
        count = math.ceil(len(batch.action) / max(config.minibatch, config.horizon))
        firsts = config.slots * torch.arange(config.horizon)[:, None]
        return tuple((firsts + slots).flatten() for slots in order.tensor_split(count))

    def _log_ratio(self, batch: _Batch, rows: Tensor) -> Tensor:
        """Of each action's probability now, to that when it was taken."""
        if batch.states:
            by_step = rows.reshape(self.config.horizon, -1)
            slots = by_step[0]
            states = tuple(part[:, slots] for part in batch.states)
            means = self.actor.unroll(batch.observation[by_step], states, batch.starts[:, slots])
            mean = means.flatten(0, 1)
        else:
            mean, _ = self.actor.step(batch.observation[rows], ())
        return self._log_density(mean, batch.action[rows]) - batch.log_density[rows]

    def _log_density(self, mean: Tensor, action: Tensor) -> Tensor:
        deviation = (action - mean) / self.log_std.exp()
        return -(deviation.square() / 2 + self.log_std).sum(dim=1)

    def _fit_actor(self, batch: _Batch, epochs: list[tuple[Tensor, ...]], entropy: float) -> float:
        """Returns the last epoch's KL divergence from the policy that collected the batch."""
        clip, divergences = self.config.ratio_clip, []
        for epoch in epochs:
            for rows in epoch:
                log_ratio, advantage = self._log_ratio(batch, rows), batch.advantage[rows]
                ratio = log_ratio.exp()
                gain = torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
                loss = -gain.mean() - entropy * self.log_std.sum()
                _descend(self.actor_adam, loss + self.curriculum.loss(self.actor))
                divergences.append((ratio - 1 - log_ratio).mean().item())
        return float(np.mean(divergences[-len(epochs[-1]) :]))

    def _fit_critic(self, batch: _Batch, epochs: list[tuple[Tensor, ...]]) -> None:
        for epoch in epochs:
            for rows in epoch:
                error = self.critic(batch.privileged[rows])[:, 0] - batch.value_target[rows]
                _descend(self.critic_adam, error.square().mean())


def advantages(
    rewards: Tensor, values: Tensor, falls: Tensor, time_outs: Tensor, config: PpoConfig
) -> Tensor:
    """Generalised advantage estimates [steps, slots], from values [steps + 1, slots].

    A fall is worth nothing afterwards. A time-out is not the robot's doing, so it keeps its value.
    """
    result, later = torch.zeros_like(rewards), torch.zeros_like(rewards[0])
    for step in reversed(range(len(rewards))):
        continues = 1 - falls[step] - time_outs[step]
        ahead = continues * values[step + 1] + time_outs[step] * values[step]
        td_error = rewards[step] + config.discount * ahead - values[step]
        later = result[step] = td_error + config.discount * config.trace_decay * continues * later
    return result


def _descend(adam: torch.optim.Adam, loss: Tensor) -> None:
    adam.zero_grad()
    torch.autograd.backward(loss)
    nn.utils.clip_grad_norm_(adam.param_groups[0]["params"], 1.0)
    adam.step()

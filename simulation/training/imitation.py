"""Teach a policy from an expert's labels on the states that the policy itself visits (DAgger)."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from covey.core.episode import OBSERVATION
from covey.core.model.mlp import Mlp
from covey.core.policy.spec import MlpSpec, Policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress, silent
from covey.core.values import Array
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.episodes.driver import Driver
from covey.simulation.robot import Controller, MakesActors, RobotKind
from covey.simulation.scenarios import Scenario


def _collect(
    robot: RobotKind,
    controller: Controller,
    scenario: Scenario,
    episodes: int,
    rng: np.random.Generator,
) -> list[Array]:
    """The observations [steps, observation] of each episode that a controller runs."""
    conditions = [scenario.draw(rng) for _ in range(episodes)]
    logs = run_episodes(robot, controller, conditions, rng, record=True).logs
    return [log[OBSERVATION] for log in logs]


def public_observations(robot: RobotKind, onnx: bytes) -> list[Array]:
    """What a policy sees in each of some nominal episodes. No robot's data is in it."""
    rng = np.random.default_rng(0)
    return _collect(robot, PolicyRuntime(onnx), robot.nominal_scenario, 24, rng)


def imitate(
    robot: RobotKind,
    expert: Controller,
    start: Policy,
    scenario: Scenario,
    rng: np.random.Generator,
    *,
    passes: Sequence[int] = (15_000, 10_000, 10_000),
    steps: int = 2000,
    progress: Progress = silent,
) -> Policy:
    """Train one of Covey's own perceptrons.

    `passes` gives the control steps of each. The expert drives only the first.
    """
    assert isinstance(start.architecture, MlpSpec)
    network = Mlp(start.architecture, start.weights)
    seen: list[Array] = []
    for done, length in enumerate(passes, start=1):
        episodes = math.ceil(length / (robot.contract.episode_steps or length))
        seen += _collect(robot, network.act if seen else expert, scenario, episodes, rng)
        _fit(network, np.concatenate(seen), _labels(expert, seen), rng, steps)
        progress("Training the base policy", done, len(passes))
    return replace(start, weights=network.weights())


def _labels(expert: Controller, episodes: Sequence[Array]) -> Array:
    """What the expert would do at each step of the episodes, one after another."""
    if not isinstance(expert, MakesActors):
        return expert(np.concatenate(episodes))
    actions = []
    for episode in episodes:
        driver = Driver(expert, 1)
        actions += [driver.act(observation[None]) for observation in episode]
    return np.concatenate(actions)


def _fit(
    network: Mlp, observations: Array, actions: Array, rng: np.random.Generator, steps: int
) -> None:
    inputs = torch.tensor(observations, dtype=torch.float32)
    targets = torch.tensor(actions, dtype=torch.float32)

    def loss(rows: Tensor) -> Tensor:
        return (network.forward(inputs[rows]) - targets[rows]).square().mean()

    minimise(loss, network.parameters(), len(inputs), rng, steps)


def minimise(
    loss: Callable[[Tensor], Tensor],
    parameters: Iterable[Tensor],
    examples: int,
    rng: np.random.Generator,
    steps: int,
) -> None:
    """Minibatch Adam, with all the data in one place. `loss` is given the batch's rows."""
    adam = torch.optim.Adam(parameters, 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    for _ in range(steps):
        adam.zero_grad()
        torch.autograd.backward(loss(torch.from_numpy(rng.integers(examples, size=256))))
        adam.step()
        schedule.step()

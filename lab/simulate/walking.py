"""Learn from a simulated fleet's own episodes, and test in closed loop."""

from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from covey.core.errors import InputError, prefixed
from covey.core.learning.fitting import fitted_task, require_trainable
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.onnx_import import for_contract
from covey.core.policy.spec import ModelSpec
from covey.core.release_file.bundle import read_policy
from covey.core.runtime import PolicyRuntime
from covey.core.system.progress import Progress
from covey.core.task import AdvantageWeighted, Corrections
from covey.core.values import Array
from covey.lab import field
from covey.lab.simulate.problem import Problem, shares, try_task
from covey.lab.simulate.settings import SimulatedRun
from covey.server.training.optimiser import InitialModel
from covey.simulation.evidence.verdicts import Success
from covey.simulation.loading import load_robot
from covey.simulation.training import teaching
from covey.simulation.training.imitation import public_observations
from covey.simulation.validation import QuickCheck
from covey.strategies.base import PublicData


class Walking(Problem):
    def __init__(self, run: SimulatedRun, progress: Progress) -> None:
        settings = run.simulation
        self._robot, self._progress = load_robot(settings.robot), progress
        file = settings.policy or teaching.base_policy(self._robot)
        onnx = for_contract(self._robot.contract, read_policy(file), file)
        with prefixed(file):
            self._policy = policy = from_onnx(onnx, run.trainable)
            self._task = fitted_task(run.task, PolicyRuntime(onnx))
            require_trainable(self._task, policy.contract, policy.architecture, policy.weights)
        run = self.complete(run)
        self._base = to_onnx(self._policy)
        self.start = InitialModel(
            model=self._policy.architecture,
            weights=self._policy.weights,
            public=PublicData.of_observations(public_observations(self._robot, self._base)),
        )
        self.test_episodes = settings.test_episodes * (len(self._robot.sites) + 1)
        seed = settings.seed or 0
        self._trial = QuickCheck(self._robot, self._base, [], seed, settings.test_episodes)
        self.warnings = []

        self._check_task(run)

        rng, most = np.random.default_rng(seed), run.episodes + run.held_out
        sites = field.draw_sites(self._robot, settings.robots, rng)
        policies, now = [PolicyRuntime(self._base)] * len(sites), datetime.now(UTC)
        walked = list(
            field.walk(self._robot, sites, policies, most, now, rng, progress, settings.exploration)
        )
        counts = shares(most * len(sites), settings, rng)
        self.shards = [logs[:count] for logs, count in zip(walked, counts, strict=True)]

    def complete(self, run: SimulatedRun) -> SimulatedRun:
        return run.with_task(self._task)

    def export(self, model: ModelSpec, weights: Array) -> bytes:
        return to_onnx(replace(self._policy, weights=weights))

    def score(self, onnx: bytes, warnings: list[str]) -> Success:
        validation = self._trial.validate(onnx, self._progress)
        if failed := [gate.name for gate in validation.gates if not gate.passed]:
            warnings.append(f"the policy would fail these gates: {'; '.join(failed)}")
        return validation.success

    def _check_task(self, run: SimulatedRun) -> None:
        task, rng = run.configured_task, np.random.default_rng(0)
        site, now = field.draw_sites(self._robot, 1, rng), datetime.now(UTC)
        ((episode,),) = field.walk(self._robot, site, [PolicyRuntime(self._base)], 1, now, rng)
        if try_task(run.task.name, task, episode) != self._robot.contract.observation_size:
            raise InputError(
                f"the task's inputs or outputs are not those of {run.simulation.robot}"
            )
        if isinstance(task, Corrections) and not teaching.operator(self._robot):
            raise InputError(
                f"{run.simulation.robot} has no teleoperator to correct it; "
                'train one with `covey sim teach`, or choose the task "awr"'
            )
        if isinstance(task, AdvantageWeighted) and not run.simulation.exploration:
            raise InputError("awr learns from exploration; set simulation.exploration, say to 0.15")

"""Learn from a recorded dataset, and test on episodes that are held out whole."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from covey.core.data.episode_builder import holding
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError, RefusedError
from covey.core.importing.lerobot.reader import is_dataset
from covey.core.model.factory import from_factory
from covey.core.model.onnx_file import read_policy, to_onnx
from covey.core.model.trainable import model_for
from covey.core.policy.spec import MlpSpec, ModelSpec, Policy
from covey.core.runtime import PolicyRuntime
from covey.core.system import plugins
from covey.core.system.files import check
from covey.core.system.progress import Progress
from covey.core.system.threads import one_thread
from covey.core.task import Task
from covey.core.values import Array
from covey.lab.simulate.problem import ActionErrors, Problem, shares, try_task
from covey.lab.simulate.settings import SimulatedRun, guided, with_steps_for
from covey.lab.simulate.sources import read_episodes
from covey.server.training.normaliser import NewModelSpec
from covey.server.training.optimiser import InitialModel
from covey.simulation.training.imitation import minimise
from covey.strategies.base import PublicData
from covey.strategies.first_policy import fit_first_policy

_CENTRALISED_STEPS = 4000
_FEW_EPISODES = 70
_EASY = 0.25  # of the error of holding position


class Recorded(Problem):
    def __init__(self, run: SimulatedRun, progress: Progress) -> None:
        dataset, episodes = read_episodes(run)
        settings, self._progress = run.simulation, progress
        self._contract, self.warnings = dataset.contract, dataset.warnings
        self._seed, self._choice = settings.seed or 0, run.task
        if dataset.classes and run.task.name == "cloning":
            self._choice = run.task.model_copy(update={"classes": len(dataset.classes)})
        self._task: Task = plugins.configure("tasks", self._choice)
        every = min(settings.test_every, len(episodes))
        self._test = episodes[every - 1 :: every]
        self._train = [episode for index, episode in enumerate(episodes, start=1) if index % every]
        self.test_episodes = len(self._test)

        rng = np.random.default_rng(self._seed)
        if settings.public >= len(self._train):
            raise InputError(
                f"{settings.dataset}: {len(self._train)} episodes train, so fewer than "
                f"{settings.public} can be public"
            )
        ends = np.cumsum(shares(len(self._train) - settings.public, settings, rng))
        public, private = np.split(rng.permutation(len(self._train)), [settings.public])
        self._public, parts = [self._train[index] for index in public], np.split(private, ends[:-1])
        self.shards = [[self._train[index] for index in part] for part in parts]
        self._fitted = bool(self._public) and settings.policy is None
        self.start = self._start(run)

    def complete(self, run: SimulatedRun) -> SimulatedRun:
        given = run.model_dump(exclude_unset=True)
        most = max(max(map(len, self.shards)) - run.held_out, 1)
        fields = {"episodes": most} | given | {"task": self._choice}
        run = check(SimulatedRun, fields, "the dataset")
        return with_steps_for(run, sum(map(len, self.shards)))

    def better_run(self, run: SimulatedRun) -> SimulatedRun | None:
        """Without privacy, a whole network overfits a few demonstrations, and ridge does not.

        That is no risk where half of the episodes already predict the others well.
        """
        path, count = run.simulation.dataset, len(self._train)
        few = 1 < count < _FEW_EPISODES and self._holds()
        if not (few and path and is_dataset(path) and (better := guided(run, count // 2))):
            return None
        states, actions = (_rows(self._train[1::2], name) for name in (OBSERVATION, ACTION))
        policy = PolicyRuntime(to_onnx(fit_first_policy(self._contract, self._train[::2])))
        held = states[:, : actions.shape[1]]
        easy = np.square(policy(states) - actions).sum() < _EASY * np.square(held - actions).sum()
        return None if easy else better

    def _holds(self) -> bool:
        """Whether the task's first inputs are the action that holds position."""
        states = self._train[0].channels[OBSERVATION]
        held = holding(self._contract, states)
        same = held is not None and np.array_equal(held, states[:, : held.shape[1]])
        return same and self._task.inputs[0] == OBSERVATION and not self._task.discrete

    def _start(self, run: SimulatedRun) -> InitialModel | NewModelSpec:
        settings, task, actions = run.simulation, self._task, _rows(self._train, ACTION)
        outputs = task.outputs(actions.shape[1])
        if task.discrete and (actions.shape[1] > 1 or not np.isin(actions, range(outputs)).all()):
            raise InputError(
                f"{settings.dataset}: a discrete action is one whole number from 0 to {outputs - 1}"
            )
        inputs = try_task(run.task.name, task, self._train[0]).shape[1]
        if settings.factory:
            model, weights = from_factory(settings.factory, task.inputs)
            tried = PolicyRuntime(self.export(model, weights))(task.observe(self._train[0])[:1])
            if tried.shape != (1, outputs):
                raise InputError(
                    f"{settings.factory.name} gives {tried.shape[1:]}; the task needs {outputs}"
                )
            return InitialModel(model=model, weights=weights)
        public = PublicData.of(task, self._public, run.examples) if self._public else None
        if self._fitted:
            needed = self._contract.observation_size, actions.shape[1]
            if task.discrete or (inputs, outputs) != needed:
                raise InputError(
                    "a first policy maps one state to one action; with another task, give "
                    "simulation.policy, or make no episodes public"
                )
            first = fit_first_policy(self._contract, self._public)
            return InitialModel(model=first.architecture, weights=first.weights, public=public)
        if settings.policy is None:
            return NewModelSpec(
                inputs=inputs,
                outputs=outputs,
                hidden=settings.hidden,
                regression=not task.discrete,
                seed=self._seed,
                holds=self._holds(),
            )
        policy = read_policy(settings.policy)
        sizes = policy.architecture.inputs, policy.architecture.outputs
        if sizes != (inputs, outputs):
            raise InputError(
                f"{settings.policy}: its inputs and outputs number {sizes}, "
                f"but the dataset and task need {inputs, outputs}"
            )
        self._contract = policy.contract  # with its limit on actions
        return InitialModel(model=policy.architecture, weights=policy.weights, public=public)

    def export(self, model: ModelSpec, weights: Array) -> bytes:
        return to_onnx(Policy(self._contract, model, weights))

    def score(self, onnx: bytes, warnings: list[str]) -> ActionErrors:
        states, actions = (_rows(self._test, name) for name in (OBSERVATION, ACTION))
        taught, discrete = _rows(self._train, ACTION), self._task.discrete

        def error(guess: Array) -> float:
            with np.errstate(all="ignore"):
                value = float(np.mean(guess != actions if discrete else np.square(guess - actions)))
            if not np.isfinite(value):
                raise RefusedError(
                    "a policy's actions overflow; "
                    "check the learning rates, and the data for huge values"
                )
            return value

        def policy_error(file: bytes) -> float:
            run = PolicyRuntime(file)
            outputs = np.concatenate([run(self._task.observe(episode)) for episode in self._test])
            return error(
                outputs.argmax(axis=1)[:, None] if discrete else outputs[:, : actions.shape[1]]
            )

        usual = np.bincount(taught[:, 0].astype(int)).argmax() if discrete else taught.mean(axis=0)
        held = holding(self._contract, states)
        held = states if held is None and states.shape == actions.shape else held
        start = self.start if isinstance(self.start, InitialModel) else None
        errors = ActionErrors(
            start=start and policy_error(self.export(start.model, start.weights)),
            discrete=discrete,
            federated=policy_error(onnx),
            centralised=policy_error(self._centralised),
            mean_action=error(np.asarray(usual)),
            hold_position=None if held is None or discrete else error(held),
        )
        if (actions == actions[0]).all():
            warnings.append("the held-out actions never change, so the errors say nothing")
        elif errors.federated >= errors.trivial:
            warnings.append("the policy is no better than a baseline that learns nothing")
        return errors

    @cached_property
    def _centralised(self) -> bytes:
        if self._fitted:
            return to_onnx(fit_first_policy(self._contract, self._train))
        self._progress("Training the centralised baseline", 0, 1)
        examples = [self._task.examples(episode) for episode in self._train]
        inputs = np.concatenate([example.inputs for example in examples])
        targets = np.concatenate([example.targets for example in examples])
        rng, start = np.random.default_rng(self._seed), self.start
        if isinstance(start, NewModelSpec):
            architecture = _exactly_normalised(start, inputs, targets)
            start = InitialModel(model=architecture, weights=architecture.initial_weights(rng))
        model = model_for(start.model)
        model.load(start.weights)
        encoded, wanted = model.encode(inputs), torch.tensor(targets, dtype=torch.float32)

        def loss(rows: Tensor) -> Tensor:
            return self._task.loss(model(encoded[rows]), wanted[rows]).mean() * model.loss_scale

        with one_thread():
            minimise(loss, model.trained, len(inputs), rng, _CENTRALISED_STEPS)
        self._progress("Training the centralised baseline", 1, 1)
        return self.export(start.model, model.weights())


def _exactly_normalised(spec: NewModelSpec, inputs: Array, targets: Array) -> MlpSpec:
    spread, sizes = inputs.std(axis=0, dtype=np.float64), {False: 1.0}
    if spec.regression:
        sizes = {False: _root_mean_square(targets)}
        if spec.outputs == targets.shape[1] <= spec.inputs:
            sizes[True] = _root_mean_square(targets.astype(float) - inputs[:, : spec.outputs])
    residual = min(sizes, key=sizes.__getitem__)
    return MlpSpec(
        input_offset=tuple(inputs.mean(axis=0, dtype=np.float64)),
        input_scale=tuple(1 / np.maximum(spread, 0.05 * spread.mean() or 1.0)),
        hidden=spec.hidden,
        outputs=spec.outputs,
        output_scale=sizes[residual] or 1.0,
        residual=residual,
    )


def _root_mean_square(values: Array) -> float:
    return float(np.sqrt(np.square(values, dtype=np.float64).mean()))


def _rows(episodes: Sequence[Episode], channel: str) -> Array:
    return np.concatenate([episode.channels[channel] for episode in episodes], dtype=np.float64)

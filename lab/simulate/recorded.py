"""Learn from a recorded dataset, and test on episodes that are held out whole."""

from dataclasses import replace

import numpy as np

from covey.core.data.dataset import cut
from covey.core.data.episode_builder import holding
from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError, prefixed
from covey.core.importing.lerobot.reader import is_dataset
from covey.core.learning.fitting import fitted_task, require_trainable
from covey.core.model.factory import from_factory, traced
from covey.core.model.onnx_file import OPSET, from_onnx, to_onnx, with_header
from covey.core.onnx_import import for_contract
from covey.core.policy.signature import GraphInput, Signature, readable
from covey.core.policy.spec import FactorySpec, MlpSpec, ModelSpec, Policy, Trainable
from covey.core.runtime import INPUT, OUTPUT, PolicyHeader, PolicyRuntime
from covey.core.system import plugins
from covey.core.system.files import check
from covey.core.system.progress import Progress
from covey.core.task import Imitation, Task
from covey.core.values import Array
from covey.lab.simulate.centralised import train_centralised
from covey.lab.simulate.problem import ActionErrors, Problem, shares, try_task
from covey.lab.simulate.scoring import HeldOutEpisodes, joined
from covey.lab.simulate.settings import SimulatedRun, guided, with_steps_for
from covey.lab.simulate.sources import GivenPolicy, read_episodes
from covey.server.training.normaliser import NewModelSpec
from covey.server.training.optimiser import InitialModel
from covey.strategies.base import PublicData
from covey.strategies.first_policy import fit_first_policy

_FEW_EPISODES = 70
_EASY = 0.25  # of the error of holding position


class Recorded(Problem):
    def __init__(self, run: SimulatedRun, progress: Progress) -> None:
        settings, self._progress, self._run = run.simulation, progress, run
        if run.trainable != Trainable() and not settings.policy:
            raise InputError(
                "trainable chooses weights of simulation.policy; give one, or remove it"
            )
        given = GivenPolicy.read(settings.policy) if settings.policy else None
        dataset, episodes = read_episodes(run, given)
        self._contract, self.warnings = dataset.contract, dataset.warnings
        self._seed, self._choice = settings.seed or 0, run.task
        self._policy: Policy | None = None
        if given and not given.is_plain_perceptron:
            onnx = for_contract(self._contract, given.data, settings.policy)
            with prefixed(settings.policy):
                self._choice = fitted_task(run.task, PolicyRuntime(onnx))
                self._policy = policy = from_onnx(onnx, run.trainable)
                require_trainable(
                    self._choice, policy.contract, policy.architecture, policy.weights
                )
        elif dataset.classes and run.task.name == "cloning":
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
        self._inputs = try_task(run.task.name, self._task, self._train[0])
        self._can_play = True
        self._baseline: float | None = None
        self._signature: Signature | None = None
        self.start = self._continued(self._policy) if self._policy else self._start(given)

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
        states, actions = (joined(self._train[1::2], name) for name in (OBSERVATION, ACTION))
        policy = PolicyRuntime(to_onnx(fit_first_policy(self._contract, self._train[::2])))
        held = states[:, : actions.shape[1]]
        easy = np.square(policy(states) - actions).sum() < _EASY * np.square(held - actions).sum()
        return None if easy else better

    def export(self, model: ModelSpec, weights: Array) -> bytes:
        if self._policy:
            return to_onnx(replace(self._policy, weights=weights))
        if isinstance(model, FactorySpec) and not self._can_play:
            header = PolicyHeader(contract=self._contract, architecture=model)
            return with_header(traced(model, weights, self._inputs, OPSET), header)
        return to_onnx(Policy(self._contract, model, weights, signature=self._signature))

    def score(self, onnx: bytes, warnings: list[str]) -> ActionErrors:
        test = HeldOutEpisodes(self._test, self._contract, self._task, self._can_play)
        start = self.start if isinstance(self.start, InitialModel) else None
        errors = ActionErrors(
            start=start and test.of_policy(self.export(start.model, start.weights)),
            discrete=self._task.discrete,
            federated=test.of_policy(onnx),
            centralised=self._centralised(test) if self._run.simulation.centralised else None,
            mean_action=test.of_usual_action(joined(self._train, ACTION)),
            hold_position=test.of_holding_position(),
        )
        if (test.actions == test.actions[0]).all():
            warnings.append("the held-out actions never change, so the errors say nothing")
        elif errors.federated >= errors.trivial:
            warnings.append("the policy is no better than a baseline that learns nothing")
        return errors

    def _holds(self) -> bool:
        """Whether the task's first inputs are the action that holds position."""
        states = self._train[0].channels[OBSERVATION]
        held = holding(self._contract, states)
        same = held is not None and np.array_equal(held, states[:, : held.shape[1]])
        return same and self._task.inputs[0] == OBSERVATION and not self._task.discrete

    def _continued(self, policy: Policy) -> InitialModel:
        public = None
        if self._public:
            public = PublicData.of(self._task, self._public, self._run.examples)
        return InitialModel(model=policy.architecture, weights=policy.weights, public=public)

    def _start(self, given: GivenPolicy | None) -> InitialModel | NewModelSpec:
        """A perceptron or a module, whose inputs and outputs are those that the task says."""
        settings, task, actions = self._run.simulation, self._task, joined(self._train, ACTION)
        sizes = self._inputs, (outputs := task.outputs(actions.shape[1]))
        is_numbered = actions.shape[1] == 1 and np.isin(actions, range(outputs)).all()
        if task.discrete and not (is_numbered or getattr(task, "choices", ())):
            raise InputError(
                f"{settings.dataset}: a discrete action is one whole number from 0 to {outputs - 1}"
            )
        is_plain = not task.discrete and sizes == (
            self._contract.observation_size,
            actions.shape[1],
        )
        if given:
            return self._given_perceptron(given, sizes, is_plain)
        self._describe(outputs)
        if settings.factory:
            model, weights = from_factory(settings.factory, task.inputs)
            tried = PolicyRuntime(self.export(model, weights))
            if self._can_play:
                shape = (tried.sample_output.size,)
            else:
                shape = tried(task.observe(cut(self._train[:1], 1)[0])).shape[1:]
            if shape != (outputs,):
                raise InputError(f"{settings.factory.name} gives {shape}; the task needs {outputs}")
            return InitialModel(model=model, weights=weights)
        if self._fitted:
            if not is_plain:
                raise InputError(
                    "a first policy maps one state to one action; with another task, give "
                    "simulation.policy, or make no episodes public"
                )
            return self._continued(fit_first_policy(self._contract, self._public))
        return NewModelSpec(
            inputs=self._inputs,
            outputs=outputs,
            hidden=settings.hidden,
            regression=not task.discrete,
            seed=self._seed,
            holds=self._holds(),
        )

    def _given_perceptron(
        self, given: GivenPolicy, needed: tuple[int, int], is_plain: bool
    ) -> InitialModel:
        with prefixed(self._run.simulation.policy):
            if given.sizes != needed:
                raise InputError(
                    f"its inputs and outputs number {given.sizes}, but the dataset and task need "
                    f"{needed}"
                )
            policy = from_onnx(given.data, self._run.trainable)
        limited = self._contract.model_copy(update={"action_limit": policy.contract.action_limit})
        self._contract = policy.contract if is_plain else limited
        self._describe(needed[1])
        if not isinstance(policy.architecture, MlpSpec):  # some of its weights were chosen
            self._policy = policy
        return self._continued(policy)

    def _describe(self, outputs: int) -> None:
        """Give the policy the signature by which a robot runs it, if a robot can."""
        task, contract, sizes = self._task, self._contract, readable(self._contract)
        chunk = task.chunk if isinstance(task, Imitation) else 1
        self._can_play = (
            type(task).observe is Task.observe
            and set(task.inputs) <= {OBSERVATION, *(camera.name for camera in contract.cameras)}
            and self._inputs == sum(sizes[name] for name in task.inputs)
            and outputs == (len(contract.choices) or chunk * len(contract.actuators))
            and task.discrete == bool(contract.choices)
        )
        if not self._can_play:
            self.warnings.append(
                "no robot can run this policy, for the task's inputs or outputs are not the "
                "contract's observation, cameras and actions"
            )
        elif chunk > 1 or task.discrete or task.inputs != (OBSERVATION,):
            inputs = (GraphInput(name=INPUT, shape=(1, self._inputs), reads=task.inputs),)
            self._signature = Signature(inputs=inputs, action=OUTPUT, scaled=False, batched=True)

    def _centralised(self, test: HeldOutEpisodes) -> float:
        """A sweep's runs share it."""
        if self._baseline is None:
            if self._fitted:
                onnx = to_onnx(fit_first_policy(self._contract, self._train))
            else:
                trained = train_centralised(
                    self.start, self._task, self._train, self._run, self._progress
                )
                onnx = self.export(trained.model, trained.weights)
            self._baseline = test.of_policy(onnx)
        return self._baseline

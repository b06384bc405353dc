"""A training run: survey the data if need be, train, and evaluate the result, under one epsilon."""

from collections.abc import Callable, Mapping

import numpy as np

from covey.core.errors import RefusedError
from covey.core.model.whitening import Whitening
from covey.core.policy.spec import ModelSpec
from covey.core.system.progress import Progress, silent
from covey.core.values import Array
from covey.privacy.dp.plan import Plan
from covey.privacy.jobs.base import Job
from covey.privacy.jobs.survey import Survey
from covey.server.training.checkpoint import Findings, RunCheckpoint
from covey.server.training.federated_run import ActiveJob, ClientPool, FederatedRun, RunCallbacks
from covey.server.training.normaliser import NewModelSpec
from covey.server.training.optimiser import InitialModel, Optimiser
from covey.server.training.queries import Queries
from covey.server.training.run_file import RunFile
from covey.server.training.turnout import Affordability, require_episodes

_EVALUATION = "evaluation"


class Training(FederatedRun):
    """After `run`, `model` and `weights` are the result, and `findings` says how good it is.

    `evaluation` is given the trained weights, and makes the job that judges them. With
    `affordability`, as on a real fleet, it counts its episodes and fails if it learned only noise.
    """

    def __init__(
        self,
        run: RunFile,
        start: InitialModel | NewModelSpec,
        pool: ClientPool,
        progress: Progress = silent,
        callbacks: RunCallbacks | None = None,
        evaluation: Callable[[Array], Job] | None = None,
        affordability: Affordability | None = None,
    ) -> None:
        super().__init__(run, pool, progress, callbacks)
        self.settings, self._start, self._evaluation = run, start, evaluation
        self._affordability = affordability
        self._optimiser: Optimiser | None = None
        self.findings: Findings | None = None
        if isinstance(start, InitialModel):
            self._optimiser = Optimiser(run, start, self.cohorts, self.history)

    @property
    def model(self) -> ModelSpec:
        assert self._optimiser
        return self._optimiser.model

    @property
    def weights(self) -> Array:
        assert self._optimiser
        return self._optimiser.weights

    @property
    def steps(self) -> int:
        return self._optimiser.steps if self._optimiser else 0

    def checkpoint(self) -> RunCheckpoint:
        state = self._optimiser.state() if self._optimiser else {}
        return super().checkpoint().model_copy(update=state)

    def arrays(self) -> dict[str, Array]:
        return self._optimiser.arrays() if self._optimiser else {}

    def restore(self, checkpoint: RunCheckpoint, arrays: Mapping[str, Array]) -> None:
        super().restore(checkpoint, arrays)
        if self._optimiser:
            self._optimiser.restore(checkpoint, arrays)

    def _plan_for(self, robots: int) -> Plan:
        run = self.settings
        surveys = self._survey(self._start).sums if isinstance(self._start, NewModelSpec) else 0
        evaluated, counted = self._evaluation is not None, self._affordability is not None
        plan = run.plan(robots, surveys, evaluated=evaluated, counted=counted)
        run.configured_strategy.check_cohort(run.strategy.name, robots)
        return plan

    def _preconditioner(self) -> Whitening | None:
        return self._optimiser.whitening if self._optimiser else None

    def _carry_out(self, run_job: Callable[[ActiveJob], None]) -> None:
        if isinstance(self._start, NewModelSpec):
            start = self._surveyed(self._start, run_job)
            self._optimiser = Optimiser(self.settings, start, self.cohorts, self.history)
        assert self._optimiser
        if not any(record.job == _EVALUATION for record in self.history):
            run_job(self._optimiser)
        self._optimiser.finish()
        if not self.steps:
            raise RefusedError(f"no round was completed: {self._first_failure()}")
        if self._affordability:
            require_episodes(self.plan, self.history, self._affordability)
        if self._evaluation and self.plan.evaluations:
            job = self._evaluation(self.weights)
            queries = Queries(self, _EVALUATION, job, held_out=self.plan.held_out > 0)
            if sums := queries.carry_out(run_job):
                self.findings = queries.findings(sums)

    def _survey(self, spec: NewModelSpec) -> Survey:
        run = self.settings
        return Survey(
            task=run.task, inputs=spec.inputs, examples=run.examples, episodes=run.episodes
        )

    def _surveyed(self, spec: NewModelSpec, run_job: Callable[[ActiveJob], None]) -> InitialModel:
        """Each survey that fails takes the place of a round."""
        survey = self._survey(spec)
        sums = Queries(self, "survey", survey).carry_out(run_job)
        if len(sums) < survey.sums:
            raise RefusedError(f"the surveys could not be completed: {self._first_failure()}")
        architecture = spec.sized(survey.result(sums))
        weights = architecture.initial_weights(np.random.default_rng(spec.seed))
        return InitialModel(model=architecture, weights=weights)

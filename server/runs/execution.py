"""Carry out a recorded run, from its checkpoint if it has one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from flwr.serverapp import ServerApp
from sqlalchemy import select

from covey.compliance.ledger.log import Ledger
from covey.core.episode import Episode
from covey.core.errors import RefusedError
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.system import plugins
from covey.core.system.files import check
from covey.core.system.progress import Progress, silent
from covey.core.values import Array, sha256
from covey.privacy.jobs.base import Job
from covey.server import policies as policy_store
from covey.server import releases, runs
from covey.server.fleet import Fleet
from covey.server.public import datasets, lineage, ranges
from covey.server.robots import roster
from covey.server.runs import (
    Run,
    RunState,
    accountant,
    defaults,
    evaluations,
    journal,
    public_data,
    starting,
)
from covey.server.runs.job_settings import EvaluationRun, JobRun
from covey.server.staging import production
from covey.server.storage.tables.runs import participants as participants_table
from covey.server.storage.tables.runs import run_arrays as run_arrays_table
from covey.server.training import checkpoint
from covey.server.training.checkpoint import Findings, RunCheckpoint
from covey.server.training.federated_run import ClientPool, FederatedRun, RunCallbacks, server_app
from covey.server.training.optimiser import InitialModel
from covey.server.training.queries import SingleJob
from covey.server.training.rounds import Training
from covey.server.training.run_file import RunFile

Serve: TypeAlias = Callable[[ServerApp], None]
"""Runs an app on the robots' Grid."""


class CheckpointCallback(RunCallbacks):
    """Writes each checkpoint in one transaction with the ledger's entries about it."""

    def __init__(self, fleet: Fleet, run: int) -> None:
        self.fleet, self.run, self._note = fleet, run, ""
        self.public: tuple[str, ...] = ()  # the ids of the public episodes that guide the run

    def waiting(self, reason: str) -> None:
        if reason != self._note:
            with self.fleet.transaction() as ledger:
                runs.update(ledger.connection, self.run, note=reason)
            self._note = reason

    def asking(self, run: FederatedRun) -> None:
        with self.fleet.transaction() as ledger:
            state = self._save(ledger, run)
            journal.record(ledger, self.run, state, self._join(ledger, run))

    def summed(self, run: FederatedRun) -> None:
        arrays = {"run": self.run, "arrays": checkpoint.pack(run.arrays())}
        with self.fleet.transaction() as ledger:
            connection, last = ledger.connection, run.history[-1]
            self._save(ledger, run)
            connection.execute(run_arrays_table.delete().filter_by(run=self.run))
            connection.execute(run_arrays_table.insert(), arrays)
            self._join(ledger, run)
            facts = {"robots": last.robots, "steps": run.steps, "job": last.job}
            ledger.append("training.summed", run=self.run, **facts)

    def end(
        self, ledger: Ledger, run: FederatedRun, findings: Findings | None, policy: str | None
    ) -> None:
        """A run with a policy is left to be validated."""
        self._save(ledger, run)
        runs.update(
            ledger.connection,
            self.run,
            state=RunState.VALIDATING if policy else RunState.FINISHED,
            policy_sha256=policy,
            findings=findings and findings.model_dump(mode="json"),
        )
        ledger.connection.execute(run_arrays_table.delete().filter_by(run=self.run))
        facts = {"robots": len(run.participants), "privacy": run.spend and run.spend.model_dump()}
        ledger.append("training.ended", run=self.run, policy_sha256=policy, **facts)

    def _join(self, ledger: Ledger, run: FederatedRun) -> list[str]:
        """Record every robot that has been asked, since it may pay and never be heard."""
        connection = ledger.connection
        known = set(connection.scalars(select(participants_table.c.robot).filter_by(run=self.run)))
        new = run.asked_robots.union(run.participants) - known
        for robot in sorted(new):
            connection.execute(participants_table.insert(), {"run": self.run, "robot": robot})
            roster.note(ledger, "training.joined", robot, run=self.run, purpose=run.purpose)
        return sorted(known | new)

    def _save(self, ledger: Ledger, run: FederatedRun) -> RunCheckpoint:
        state = run.checkpoint().model_copy(update={"public": self.public})
        self._note, spend = "", state.spend
        runs.update(
            ledger.connection,
            self.run,
            note="",
            privacy=spend and spend.model_dump(),
            checkpoint=state.model_dump(mode="json"),
        )
        return state


def submit(
    fleet: Fleet,
    run: RunFile,
    *,
    scheduled: bool = False,
    start: int | None = None,
    release: int | None = None,
    left_out: Sequence[str] | None = None,
) -> Run:
    """Queue a training run from run `start`'s candidate, from a release, or from production."""
    parent = release or runs.parent_release(fleet, start, run.select)
    run, _ = starting.prepared(fleet, run, starting.policy_file(fleet, start, parent))
    settings: dict[str, Any] = run.spelled_out().model_dump(mode="json", exclude={"simulation"})
    return runs.queue(
        fleet, settings, run.select, parent, scheduled=scheduled, start=start, left_out=left_out
    )


def train(
    callbacks: CheckpointCallback, pool: ClientPool, serve: Serve, progress: Progress = silent
) -> tuple[bytes, Training]:
    """Carry out a training run, and give its candidate."""
    fleet, run = callbacks.fleet, runs.find(callbacks.fleet, callbacks.run)
    settings = check(RunFile, run.settings, f"run {run.id}")
    public = _public_episodes(callbacks, run)
    before = starting.policy_file(fleet, run.start, run.parent)
    policy = from_onnx(before, settings.trainable)

    def candidate_with(weights: Array) -> bytes:
        return to_onnx(ranges.limited_to(replace(policy, weights=weights), public))

    def evaluation(weights: Array) -> Job:
        """Against the policy that it would replace, which need not be the one that it began as."""
        version = run.parent if run.left_out is None else None
        version = version or production.production_version(fleet, run.selection)
        compared = [
            (f"run {run.id}", candidate_with(weights)),
            (f"release {version}", releases.policy(fleet, version)),
        ]
        sums = training.plan.evaluations
        return evaluations.evaluation(fleet, compared, settings.task, public, sums=sums)

    guide = public_data.for_training(fleet, before, settings, public)
    start = InitialModel(model=policy.architecture, weights=policy.weights, public=guide)
    robots = list(pool.nodes())
    plan = settings.plan(settings.cohorts.size or len(robots) or 1)
    affordability = accountant.affordability(fleet, plan, robots, apart_from=run.id)
    if affordability.refusal and not run.checkpoint:
        raise RefusedError(affordability.refusal)
    training = Training(settings, start, pool, progress, callbacks, evaluation, affordability)
    _serve(callbacks, run, training, serve)

    candidate = candidate_with(training.weights)
    policy_store.keep(fleet, candidate)
    name = sha256(candidate)
    with fleet.transaction() as ledger:
        lineage.record_use(ledger, name, callbacks.public, "guided")
        callbacks.end(ledger, training, training.findings, name)
    return candidate, training


def answer(
    callbacks: CheckpointCallback, pool: ClientPool, serve: Serve, progress: Progress = silent
) -> Run:
    """Carry out an evaluation or another job, and give the run with its findings."""
    fleet, run = callbacks.fleet, runs.find(callbacks.fleet, callbacks.run)
    settings: EvaluationRun | JobRun
    if run.kind == "evaluation":
        settings = check(EvaluationRun, run.settings, f"run {run.id}")
        stored = [(row.name, policy_store.read(fleet, row.sha256)) for row in settings.policies]
        task, public = settings.task or defaults.usual_task(fleet), _public_episodes(callbacks, run)
        name = "evaluation"
        job: Job = evaluations.evaluation(fleet, stored, task, public, by_joint=settings.by_joint)
    else:
        settings = check(JobRun, run.settings, f"run {run.id}")
        name, job = settings.job.name, plugins.configure("jobs", settings.job)
    with fleet.reading() as connection:
        sites = {robot.name: robot.site for robot in roster.enrolled(connection)}
    single = SingleJob(
        settings, name, job, pool, progress, callbacks, sites if settings.by_site else None
    )
    _serve(callbacks, run, single, serve)
    with fleet.transaction() as ledger:
        callbacks.end(ledger, single, single.findings, None)
    return runs.find(fleet, run.id)


def _serve(callbacks: CheckpointCallback, run: Run, federated: FederatedRun, serve: Serve) -> None:
    if run.checkpoint:
        with callbacks.fleet.reading() as connection:
            arrays = connection.scalar(select(run_arrays_table.c.arrays).filter_by(run=run.id))
        federated.restore(run.checkpoint, checkpoint.unpack(arrays) if arrays else {})
    serve(server_app(federated))


def _public_episodes(callbacks: CheckpointCallback, run: Run) -> list[Episode]:
    """A run that resumes must have the very episodes that it began with."""
    episodes = datasets.usable(callbacks.fleet).train
    if run.checkpoint:
        by_id = {episode.id: episode for episode in episodes}
        if not by_id.keys() >= set(run.checkpoint.public):
            raise RefusedError(
                "public episodes that guided it may no longer be used; start a new run"
            )
        episodes = [by_id[name] for name in run.checkpoint.public]
    callbacks.public = tuple(episode.id for episode in episodes)
    return episodes

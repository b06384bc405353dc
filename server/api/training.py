"""Training runs."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator
from sqlalchemy import String, cast, func, select

from covey.core.policy.spend import Composed
from covey.core.values import Label, Value
from covey.server import forecast, retraining, runs
from covey.server.access.roles import Scope
from covey.server.api.call import Id, Listing, One, call
from covey.server.console.routing import Page
from covey.server.fleet import Fleet
from covey.server.forecast import Forecast
from covey.server.lineage import Ancestry
from covey.server.retraining import Retraining
from covey.server.runs import Run, accountant
from covey.server.storage.tables.runs import runs as table
from covey.server.training.checkpoint import RunCheckpoint, SumRecord
from covey.server.training.run_file import RunFile


class RunReport(Run):
    """A run, with its progress in place of its checkpoint."""

    checkpoint: RunCheckpoint | None = Field(default=None, exclude=True)
    rounds: int
    rounds_done: int
    robots: int
    planned_sums: int  # over all its cohorts, once they have formed
    sums: tuple[SumRecord, ...]
    composed_privacy: Composed  # with the runs that its policy descends from

    @classmethod
    def of(cls, fleet: Fleet, run: Run) -> Self:
        return cls.of_all(fleet, [run])[0]

    @classmethod
    def of_all(cls, fleet: Fleet, listed: Sequence[Run]) -> list[Self]:
        with fleet.reading() as connection:
            ancestry = Ancestry(connection)
            return [
                cls(**run.summary(), composed_privacy=accountant.of_run(ancestry, run))
                for run in listed
            ]

    @property
    def is_active(self) -> bool:
        return self.state in runs.ACTIVE

    @property
    def progress(self) -> str:
        if not self.makes_policy:
            return f"{len(self.sums)} sum{'s' * (len(self.sums) != 1)}"
        return "refined" if self.is_refinement else f"{self.rounds_done} of {self.rounds}"


class Launch(Value):
    run: RunFile = Field(default_factory=RunFile)
    start: Id | None = None  # the run whose candidate it continues
    without: Label | None = None  # a subject, whose data is to have no part in the policy

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.start and self.without:
            raise ValueError("a run without a subject finds its own start; name no earlier run")
        return self


class RunEstimate(Forecast):
    without: Retraining | None = None


class CandidateFile(Value):
    onnx: bytes


@call("GET", "/runs", Scope.TRAINING_READ)
def list_runs(fleet: Fleet, asked: Listing) -> Page[RunReport]:
    """Newest first. `q` searches numbers, kinds, states and notes."""
    words = cast(table.c.id, String) + " " + table.c.kind + " " + table.c.state + " " + table.c.note
    matching = words.icontains(asked.q.strip(), autoescape=True)
    query = select(table).where(matching).order_by(table.c.id.desc())
    with fleet.reading() as connection:
        total = connection.scalars(select(func.count()).where(matching)).one()
        rows = connection.execute(query.offset(asked.offset).limit(asked.size)).all()
    found = [Run.model_validate(row._asdict()) for row in rows]
    return asked.holding(RunReport.of_all(fleet, found), total)


@call("GET", "/runs/show", Scope.TRAINING_READ)
def show_run(fleet: Fleet, asked: One) -> RunReport:
    """One run, round by round."""
    return RunReport.of(fleet, runs.find(fleet, asked.id))


@call("GET", "/runs/policy", Scope.TRAINING_READ)
def candidate(fleet: Fleet, asked: One) -> CandidateFile:
    """A run's policy, as ONNX in URL-safe base64."""
    return CandidateFile(onnx=runs.candidate(fleet, runs.find(fleet, asked.id)))


@call("POST", "/runs/forecast", Scope.TRAINING_WRITE)
def forecast_run(fleet: Fleet, asked: Launch) -> RunEstimate:
    """The eligible robots, the privacy cost and the duration. It asks no robot."""
    if asked.without:
        plan = retraining.plan(fleet, asked.run, asked.without)
        return RunEstimate(**dict(plan.forecast), without=plan)
    origin = None
    if asked.start:
        origin = runs.starting_point(fleet, asked.start, asked.run.select).policy_sha256
    return RunEstimate(**dict(forecast.forecast(fleet, asked.run, policy_sha256=origin)))


@call("POST", "/runs/start", Scope.TRAINING_WRITE)
def start_run(fleet: Fleet, asked: Launch) -> RunReport:
    """Queue a run. `run` has the fields of a run file."""
    if asked.without:
        return RunReport.of(fleet, retraining.start(fleet, asked.run, asked.without))
    return RunReport.of(fleet, forecast.start(fleet, asked.run, start=asked.start))


@call("POST", "/runs/stop", Scope.TRAINING_WRITE)
def stop_run(fleet: Fleet, asked: One) -> RunReport:
    """Stop a run after its round, or set aside a policy that awaits a signature."""
    return RunReport.of(fleet, runs.stop(fleet, asked.id))


@call("POST", "/runs/resume", Scope.TRAINING_WRITE)
def resume_run(fleet: Fleet, asked: One) -> RunReport:
    """Go on with a run that stopped or failed, from its last round."""
    return RunReport.of(fleet, runs.resume(fleet, asked.id))

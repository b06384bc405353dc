"""Training runs."""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator
from sqlalchemy import String, cast, select

from covey.core.policy.spend import Composed
from covey.core.values import Label, Value
from covey.server import forecast, retraining, runs
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, Id, Requires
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
    declined: dict[str, int]  # how many robots would not run its policy, by their reason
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
            return "1 sum" if len(self.sums) == 1 else f"{len(self.sums)} sums"
        return "refined" if self.is_refinement else f"{self.rounds_done} of {self.rounds}"


class RunId(Value):
    id: Annotated[Id, Argument(metavar="RUN")]


class RunRequest(Value):
    run: RunFile = Field(default_factory=RunFile)
    start: Id | None = None  # the run whose candidate it continues
    # A subject, whose data is to have no part in the policy. Naming one shows their robots.
    without: Annotated[Label | None, Requires(Scope.SUBJECTS_READ)] = None

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.start and self.without:
            raise ValueError("a run without a subject finds its own start; name no earlier run")
        return self


class RunEstimate(Forecast):
    without: Retraining | None = None


class CandidateFile(Value):
    onnx: bytes


_COLUMNS = {"RUN": "id", "STATE": "state", "ROUNDS": "progress", "FOR": "selection", "NOTE": "note"}
_PAGE = "/runs/show?id={result.id}"


@operation(
    "GET",
    "/runs",
    Scope.TRAINING_READ,
    command=CliCommand(
        "train list", help="Show every run.", list_name="runs", columns=_COLUMNS, reverse=True
    ),
)
def list_runs(caller: Caller, request: PageParams) -> Page[RunReport]:
    """Newest first. `q` searches numbers, kinds, states and notes."""
    words = cast(table.c.id, String) + " " + table.c.kind + " " + table.c.state + " " + table.c.note
    matching = words.icontains(request.q.strip(), autoescape=True)
    query = select(table).where(matching).order_by(table.c.id.desc())
    with caller.fleet.reading() as connection:
        page = request.of_query(connection, query, lambda row: Run.model_validate(row._asdict()))
    return request.with_items(RunReport.of_all(caller.fleet, page.items), page.total)


@operation("GET", "/runs/show", Scope.TRAINING_READ)
def show_run(caller: Caller, request: RunId) -> RunReport:
    """One run, round by round."""
    return RunReport.of(caller.fleet, runs.find(caller.fleet, request.id))


@operation("GET", "/runs/policy", Scope.TRAINING_READ)
def candidate(caller: Caller, request: RunId) -> CandidateFile:
    """A run's policy, as ONNX in URL-safe base64."""
    return CandidateFile(onnx=runs.candidate(caller.fleet, runs.find(caller.fleet, request.id)))


@operation("POST", "/runs/forecast", Scope.TRAINING_WRITE)
def forecast_run(caller: Caller, request: RunRequest) -> RunEstimate:
    """The eligible robots, the privacy cost and the duration. It asks no robot."""
    if request.without:
        plan = retraining.plan(caller.fleet, request.run, request.without)
        return RunEstimate(**dict(plan.forecast), without=plan)
    origin = None
    if request.start:
        origin = runs.starting_point(caller.fleet, request.start, request.run.select).policy_sha256
    return RunEstimate(**dict(forecast.forecast(caller.fleet, request.run, policy_sha256=origin)))


@operation("POST", "/runs/start", Scope.TRAINING_WRITE)
def start_run(caller: Caller, request: RunRequest) -> RunReport:
    """Queue a run. `run` has the fields of a run file."""
    if request.without:
        run = retraining.start(caller.fleet, request.run, request.without)
    else:
        run = forecast.start(caller.fleet, request.run, start=request.start)
    return RunReport.of(caller.fleet, run)


@operation(
    "POST",
    "/runs/stop",
    Scope.TRAINING_WRITE,
    command=CliCommand("train stop", "Run {result.id} is {result.state}"),
    form=Form(_PAGE, "It was told to stop"),
)
def stop_run(caller: Caller, request: RunId) -> RunReport:
    """Stop a run after its round, or set aside a policy that awaits a signature."""
    return RunReport.of(caller.fleet, runs.stop(caller.fleet, request.id))


@operation("POST", "/runs/resume", Scope.TRAINING_WRITE, form=Form(_PAGE, "It was resumed"))
def resume_run(caller: Caller, request: RunId) -> RunReport:
    """Go on with a run that stopped or failed, from its last round."""
    return RunReport.of(caller.fleet, runs.resume(caller.fleet, request.id))

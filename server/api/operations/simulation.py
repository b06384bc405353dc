"""Simulation on the server: validating, refining and replaying."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from covey.core.data.clip import Clip
from covey.core.errors import InputError, give
from covey.core.onnx_import import for_contract
from covey.core.release_file.bundle import MAX_POLICY_BYTES
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import check, read_limited
from covey.core.system.progress import Progress
from covey.core.values import Value, without_none
from covey.server import candidates, dossiers, lineage, refinement, runs
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import Form, operation
from covey.server.api.operations.clips import ClipName, ClipSelection
from covey.server.api.operations.training import RunReport
from covey.server.api.parameters import By, Id, LocalPath, Option, Requires, Upload
from covey.server.clips import data_engine
from covey.server.clips.curation import catalogue
from covey.server.dossiers import DossierRecord, fleet_evidence
from covey.server.lineage import Lineage
from covey.server.releases.preparation import for_fleet
from covey.server.robots.selection import EVERYONE
from covey.simulation import inquest, replay_report, validation
from covey.simulation.backends import parallel
from covey.simulation.backends.choice import MUJOCO, Backend
from covey.simulation.inquest import Inquest
from covey.simulation.robot import Controller, RobotKind
from covey.simulation.training.refinement import Refining

Seed = Annotated[int, Field(ge=0, lt=2**32), Option("Chooses the episodes.")]


class SimulatorChoice(Value):
    backend: Annotated[
        Literal["mujoco", "isaaclab"] | None,
        Option("The simulator. [default: the fleet's, or mujoco]"),
    ] = None
    python: Annotated[LocalPath | None, Option("The Python of Isaac Lab.", "FILE")] = None
    device: Annotated[str | None, Option("Isaac Lab's: cpu, or cuda:N (untested).", "DEVICE")] = (
        None
    )

    def over(self, usual: Backend = MUJOCO) -> Backend:
        """What is given here, and otherwise the `usual` setting."""
        given = without_none(name=self.backend, python=self.python, device=self.device)
        backend = check(Backend, usual.model_dump() | given, "the simulator")
        if backend.name == "mujoco" and (self.python or self.device not in (None, "cpu")):
            raise InputError(
                "only Isaac Lab takes a Python or a device", give("add {} isaaclab", "backend")
            )
        return backend


class PolicyFile(Value):
    name: str = Field(default="the policy", max_length=4096)  # for messages
    onnx: bytes  # in URL-safe base64

    def for_robot(self, robot: RobotKind) -> PolicyRuntime:
        onnx = for_contract(robot.contract, self.onnx, self.name)
        return validation.checked(robot, onnx, self.name)


class ValidationOptions(SimulatorChoice):
    scenarios: Annotated[
        tuple[LocalPath, ...], Option("Add a scenario file, or a folder.", "PATH")
    ] = ()
    episodes: Annotated[
        int | None, Field(ge=1, le=10_000), Option("In each nominal or site scenario.")
    ] = None
    seed: Seed = 0


class ValidationRequest(ValidationOptions):
    run: Id | None = None
    file: PolicyFile | None = None

    @model_validator(mode="after")
    def _has_one_policy(self) -> Self:
        if (self.run is None) == (self.file is None):
            raise ValueError("give either a run or a file")
        return self


class PolicyUpload(Value):
    file: Upload


class RefinementRequest(SimulatorChoice, ClipSelection):
    settings: Refining = Refining()
    start: Id | None = None  # the run whose candidate it continues
    gates: bool = True  # whether to validate the result


class RefinementReport(RunReport):
    clips: int
    corrected_steps: int  # by operators, in those clips
    lineage: Lineage


class ReplayOptions(SimulatorChoice):
    seed: Seed = 0
    by: By = None


class ReplayRequest(ReplayOptions, ClipName):
    policy: Annotated[PolicyFile | None, Requires(Scope.TRAINING_WRITE)] = None
    report: bool = False


class ReplayResult(Value):
    inquest: Inquest
    report: str | None  # as HTML


@operation("POST", "/dossiers/validate", Scope.TRAINING_WRITE, slow=True)
def validate_policy(caller: Caller, request: ValidationRequest) -> DossierRecord:
    """Judge a run's policy, or a file, by the gates, and keep the verdict."""
    fleet, file = caller.fleet, request.file
    if file:
        run, name, candidate = None, file.name, for_fleet(fleet, file.onnx, file.name)
    else:
        run = runs.find(fleet, request.run or 0)
        name, candidate = f"run {run.id}", runs.candidate(fleet, run)
    selection = run.selection if run else EVERYONE
    if not (cause := dossiers.why_not_simulated(fleet, candidate, selection)):
        validation.checked(data_engine.simulated(fleet), candidate, name)
    elif caller.ray is not None:
        raise InputError(f"{cause}, so nothing can run on Ray", give("leave out {}", "ray"))
    else:
        fleet_evidence.checked(fleet, candidate, name)
    is_chosen = request.backend or request.python or request.device
    backend = request.over(fleet.settings.simulator) if is_chosen else None
    with parallel.over(caller.ray) as map_:
        return dossiers.validate(
            fleet,
            candidate,
            request.seed,
            selection=selection,
            scenarios=request.scenarios,
            episodes=request.episodes,
            must_improve=not run or run.left_out is None,
            backend=backend,
            map_=map_,
            progress=caller.progress,
        )


@operation(
    "POST",
    "/dossiers/upload",
    Scope.TRAINING_WRITE,
    form=Form("/dossiers/show?id={result.id}", "Validated {request.file}"),
    slow=True,
)
def validate_upload(caller: Caller, request: PolicyUpload) -> DossierRecord:
    """Judge an uploaded ONNX file by the gates, with the fleet's settings, and keep the verdict."""
    file = PolicyFile(name=request.file.name, onnx=read_limited(request.file, MAX_POLICY_BYTES))
    return validate_policy(caller, ValidationRequest(file=file))


@operation("POST", "/runs/refine", Scope.TRAINING_WRITE, slow=True)
def refine_policy(caller: Caller, request: RefinementRequest) -> RefinementReport:
    """Go on training the policy in production, in the conditions that clips reveal."""
    fleet, progress = caller.fleet, caller.progress
    wanted, backend = request.checked(fleet), request.over(fleet.settings.simulator)
    with parallel.over(caller.ray) as map_:
        refined = refinement.refine(
            fleet,
            request.settings,
            start=request.start,
            wanted=wanted,
            backend=backend,
            map_=map_,
            progress=progress,
        )
        if request.gates:
            candidates.validate(
                fleet, refined.run.id, progress=progress, backend=backend, map_=map_
            )
    run = RunReport.of(fleet, runs.find(fleet, refined.run.id))
    with fleet.reading() as connection:
        origin = lineage.of(connection, run.policy_sha256 or "")
    return RefinementReport(
        **dict(run), clips=refined.clips, corrected_steps=refined.corrected_steps, lineage=origin
    )


@operation("POST", "/clip/replay", Scope.CLIPS_VIEW, slow=True)
def replay_clip(caller: Caller, request: ReplayRequest) -> ReplayResult:
    """Replay a clip, and fit its physics. To try a policy in it takes training:write too."""
    fleet, file = caller.fleet, request.policy
    robot, backend = data_engine.simulated(fleet), request.over(fleet.settings.simulator)
    policy = file.for_robot(robot) if file else None
    by = caller.person_or_login(request.by)
    clip = catalogue.view(fleet, request.name, by=by, reported=request.report)
    return replayed(robot, clip, policy, request.seed, backend, request.report, caller.progress)


def replayed(
    robot: RobotKind,
    clip: Clip,
    policy: Controller | None,
    seed: int,
    backend: Backend,
    with_report: bool,
    progress: Progress,
) -> ReplayResult:
    """The replay of any clip, whether or not a fleet holds it."""
    result = inquest.hold(robot, clip, policy, seed=seed, backend=backend, progress=progress)
    page = replay_report.page(robot, clip, result, backend) if with_report else None
    return ReplayResult(inquest=result, report=page)

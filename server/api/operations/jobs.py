"""Federated jobs. Evaluations, statistics and the like are shown, stopped and resumed as runs."""

from pydantic import Field

from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import operation
from covey.server.api.operations.training import RunReport
from covey.server.jobs import launch
from covey.server.jobs.launch import JobForecast, PolicySource
from covey.server.runs.job_settings import EvaluationRun, JobRun


class EvaluationRequest(Value):
    policies: tuple[PolicySource, ...]
    run: EvaluationRun = Field(default_factory=EvaluationRun)


@operation("POST", "/evaluations/forecast", Scope.TRAINING_WRITE)
def forecast_evaluation(caller: Caller, request: EvaluationRequest) -> JobForecast:
    """The eligible robots, the privacy cost and the precision. It asks no robot."""
    return launch.forecast_evaluation(caller.fleet, request.policies, request.run)


@operation("POST", "/evaluations/start", Scope.TRAINING_WRITE)
def start_evaluation(caller: Caller, request: EvaluationRequest) -> RunReport:
    """Queue a comparison of policies on the robots' stored episodes."""
    return RunReport.of(
        caller.fleet, launch.start_evaluation(caller.fleet, request.policies, request.run)
    )


@operation("POST", "/jobs/forecast", Scope.TRAINING_WRITE)
def forecast_job(caller: Caller, request: JobRun) -> JobForecast:
    """The eligible robots, the privacy cost and the noise. It asks no robot."""
    return launch.forecast_job(caller.fleet, request)


@operation("POST", "/jobs/start", Scope.TRAINING_WRITE)
def start_job(caller: Caller, request: JobRun) -> RunReport:
    """Queue an installed job, such as `statistic`."""
    return RunReport.of(caller.fleet, launch.start_job(caller.fleet, request))

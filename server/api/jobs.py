"""Evaluations, statistics and other federated jobs. They are shown, stopped and resumed as runs."""

from pydantic import Field

from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.api.call import call
from covey.server.api.training import RunReport
from covey.server.fleet import Fleet
from covey.server.jobs import launch
from covey.server.jobs.launch import JobForecast, PolicySource
from covey.server.runs.job_settings import EvaluationRun, JobRun


class Evaluate(Value):
    policies: tuple[PolicySource, ...]
    run: EvaluationRun = Field(default_factory=EvaluationRun)


@call("POST", "/evaluations/forecast", Scope.TRAINING_WRITE)
def forecast_evaluation(fleet: Fleet, asked: Evaluate) -> JobForecast:
    """The eligible robots, the privacy cost and the precision. It asks no robot."""
    return launch.forecast_evaluation(fleet, asked.policies, asked.run)


@call("POST", "/evaluations/start", Scope.TRAINING_WRITE)
def start_evaluation(fleet: Fleet, asked: Evaluate) -> RunReport:
    """Queue a comparison of policies on the robots' stored episodes."""
    return RunReport.of(fleet, launch.start_evaluation(fleet, asked.policies, asked.run))


@call("POST", "/jobs/forecast", Scope.TRAINING_WRITE)
def forecast_job(fleet: Fleet, asked: JobRun) -> JobForecast:
    """The eligible robots, the privacy cost and the noise. It asks no robot."""
    return launch.forecast_job(fleet, asked)


@call("POST", "/jobs/start", Scope.TRAINING_WRITE)
def start_job(fleet: Fleet, asked: JobRun) -> RunReport:
    """Queue an installed job, such as `statistic`."""
    return RunReport.of(fleet, launch.start_job(fleet, asked))

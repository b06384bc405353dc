"""Forecast and start the runs that make no policy."""

from collections.abc import Sequence
from functools import partial

from covey.core.errors import InputError
from covey.core.system import plugins
from covey.core.system.plugins import Choice
from covey.core.values import Value, sha256
from covey.privacy.dp.plan import Plan
from covey.privacy.jobs.base import Job
from covey.privacy.jobs.comparison import fewest_episodes
from covey.privacy.jobs.estimates import Z
from covey.privacy.jobs.evaluation import MAX_POLICIES, Evaluation
from covey.privacy.jobs.scales import Scales
from covey.server import forecast, releases, runs
from covey.server import policies as policy_store
from covey.server.fleet import Fleet
from covey.server.forecast import Forecast
from covey.server.public import datasets
from covey.server.releases.preparation import for_fleet
from covey.server.runs import Run, defaults, evaluations
from covey.server.runs.job_settings import EvaluationRun, JobRun, NamedPolicy
from covey.server.staging import production
from covey.server.training.queries import job_plan, next_query

_EPISODE_COUNTS = 30, 100, 300, 1000, 3000


class PolicySource(Value):
    """A policy to evaluate: an ONNX file, a run's candidate, a release, or else production."""

    name: str | None = None  # of the file
    onnx: bytes | None = None
    run: int | None = None
    release: int | None = None


class Precision(Value):
    """Half the width of the 95% intervals, if this many episodes take part."""

    episodes: int
    error_share: float  # of an error
    wins: float  # of the share of episodes that one policy wins
    difference: float | None  # of the first pair's, in the data's units, if public data sizes it


class JobForecast(Forecast):
    count_noise: float  # the half-width of the 95% interval of a count, from one sum
    fewest_episodes: int | None = None  # below which an evaluation gives no error
    precision: tuple[Precision, ...] = ()


def forecast_evaluation(
    fleet: Fleet, policies: Sequence[PolicySource], run: EvaluationRun
) -> JobForecast:
    """Say what an evaluation would spend, and how precise it would be. It asks no robot."""
    run, job, _ = _prepare(fleet, policies, run)
    return _forecast_precision(fleet, run, job)


def _forecast_precision(fleet: Fleet, run: EvaluationRun, job: Evaluation) -> JobForecast:
    estimate, plan = _forecast(fleet, run, job)
    noise = plan.job_noise(plan.cohort)
    fewest = fewest_episodes(noise, job.measurements)
    most = len(estimate.eligible) * run.episodes
    scales = job.scales or Scales(
        centres=(1.0,) * len(job.names), sizes=(1.0,) * len(job.encoding.design)
    )
    precision = []
    for episodes in sorted({count for count in (*_EPISODE_COUNTS, most) if count <= most}):
        if expected := job.encoding.expected(episodes, noise, scales, job.measurements):
            error, difference = expected.means[0], expected.means[len(job.names)]
            precision.append(
                Precision(
                    episodes=episodes,
                    error_share=error.high / error.value - 1,
                    wins=expected.wins[0].high - 0.5,
                    difference=difference.high - difference.value if job.scales else None,
                )
            )
    changes = {"fewest_episodes": fewest, "precision": tuple(precision), "task": job.task.name}
    if estimate.too_small is None and most < fewest:
        changes["too_small"] = (
            f"its noise would drown the {most} episodes that can take part, and it takes {fewest}"
        )
    return estimate.model_copy(update=changes)


def start_evaluation(fleet: Fleet, policies: Sequence[PolicySource], run: EvaluationRun) -> Run:
    """Queue an evaluation. A lone policy is compared with the one in production."""
    run, job, files = _prepare(fleet, policies, run)
    _forecast_precision(fleet, run, job).require_enough()
    for onnx in files:
        policy_store.keep(fleet, onnx)
    return _queue(fleet, run, "evaluation", job)


def forecast_job(fleet: Fleet, run: JobRun) -> JobForecast:
    """Say whom a job would ask, and what it would spend. It asks no robot."""
    return _forecast(fleet, *_configured(fleet, run))[0]


def start_job(fleet: Fleet, run: JobRun) -> Run:
    """Queue an installed job."""
    run, job = _configured(fleet, run)
    _forecast(fleet, run, job)[0].require_enough()
    return _queue(fleet, run, "job", job)


def _configured(fleet: Fleet, run: JobRun) -> tuple[JobRun, Job]:
    """A job that has a field `control_hz` is given the fleet's."""
    choice = run.job
    if choice.name in ("evaluation", "survey"):
        raise InputError(f"the job {choice.name} is part of an evaluation or of training")
    if "control_hz" in getattr(plugins.load("jobs", choice.name), "model_fields", ()):
        fields = choice.model_dump() | {"control_hz": fleet.contract.control_hz}
        choice = Choice.model_validate(fields)
    job: Job = plugins.configure("jobs", choice)
    if next_query(choice.name, job, []) is None:
        raise InputError(f"{choice.name} has no first query")
    return defaults.without_needless_selection(fleet, run.model_copy(update={"job": choice})), job


def _prepare(
    fleet: Fleet, sources: Sequence[PolicySource], run: EvaluationRun
) -> tuple[EvaluationRun, Evaluation, list[bytes]]:
    """Give the run with its defaults filled in, its job, and the policies' files."""
    if not 1 <= len(sources) <= MAX_POLICIES:
        raise InputError(f"an evaluation takes from 1 to {MAX_POLICIES} policies")
    run = defaults.without_needless_selection(fleet, run)
    by_hash: dict[str, tuple[str, bytes]] = {}
    if len(sources) == 1:
        sources = [*sources, PolicySource()]
    for source in sources:
        name, onnx = _read(fleet, source, run)
        if any(name == taken for taken, _ in by_hash.values()):
            name = f"{name[:180]} ({sha256(onnx)[:8]})"
        by_hash.setdefault(sha256(onnx), (name, onnx))
    policies, task = list(by_hash.values()), run.task or defaults.last_task(fleet)
    job = evaluations.evaluation(
        fleet, policies, task, datasets.usable(fleet).train, by_joint=run.by_joint
    )
    if len(job.names) < 2:
        raise InputError("there is only one policy here, and nothing to compare it with")
    changes = {
        "policies": tuple(NamedPolicy(name=name, sha256=sha) for sha, (name, _) in by_hash.items()),
        "task": task,
        "filter": defaults.usual_filter(run.filter, task),
    }
    return run.model_copy(update=changes), job, [onnx for _, onnx in policies]


def _read(fleet: Fleet, source: PolicySource, run: EvaluationRun) -> tuple[str, bytes]:
    if source.onnx is not None:
        name = (source.name or "a file")[-180:]
        return name, for_fleet(fleet, source.onnx, name)
    if source.run is not None:
        return f"run {source.run}", runs.candidate(fleet, runs.find(fleet, source.run))
    version = source.release
    if version is None:
        version = production.production_version(fleet, run.select)
    return f"release {version}", releases.policy(fleet, version)


def _forecast(fleet: Fleet, run: EvaluationRun | JobRun, job: Job) -> tuple[JobForecast, Plan]:
    estimate, plan = forecast.forecast_cohort(fleet, run, partial(job_plan, run, job))
    return JobForecast(**dict(estimate), count_noise=Z * plan.job_noise(plan.cohort)), plan


def _queue(fleet: Fleet, run: EvaluationRun | JobRun, kind: runs.Kind, job: Job) -> Run:
    parent, settings = production.production_version(fleet, run.select), run.model_dump(mode="json")
    return runs.queue(fleet, settings, run.select, parent, kind=kind, purpose=job.purpose)

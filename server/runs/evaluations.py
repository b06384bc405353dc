"""Make the job that evaluates a fleet's policies, and find what such jobs have shown."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.core.data.filter import EVERY_EPISODE, EpisodeFilter
from covey.core.episode import Episode
from covey.core.system.plugins import Choice
from covey.privacy.jobs.comparison import ErrorComparison
from covey.privacy.jobs.evaluation import EvaluatedPolicy, Evaluation
from covey.server import runs
from covey.server.fleet import Fleet
from covey.server.robots.selection import Selection
from covey.server.runs import Run, defaults
from covey.server.training.offers import require_sendable
from covey.server.training.settings import RunSettings

_USUAL_EPISODES = RunSettings().episodes


@dataclass(frozen=True)
class StoredEvaluation:
    """An evaluation on the robots' stored episodes."""

    run: Run
    comparison: ErrorComparison

    @property
    def task(self) -> Choice:
        return Choice.model_validate(self.run.settings["task"])

    @property
    def is_representative(self) -> bool:
        """A training run judges on what it chose to learn. Nobody may pick another's episodes."""
        settings = self.run.settings
        usual = defaults.usual_filter(EVERY_EPISODE, self.task)
        whole = EpisodeFilter.model_validate(settings["filter"]) == usual
        return self.run.kind == "federated" or (whole and settings["episodes"] >= _USUAL_EPISODES)

    def shows_worse(self, candidate: str, current: str) -> bool:
        ours, theirs = self.comparison.of(candidate), self.comparison.of(current)
        pair = self.comparison.between(ours, theirs) if ours and theirs else None
        return bool(pair and pair.difference and pair.difference.low > 0)

    @property
    def episodes(self) -> float:
        """How many its errors rest on: none, if it has no errors."""
        counted = self.comparison.episodes
        return counted.value if counted and not self.comparison.problem else 0.0


def evaluation(
    fleet: Fleet,
    policies: Sequence[tuple[str, bytes]],
    task: Choice,
    public: Sequence[Episode] = (),
    *,
    sums: int = 4,
    by_joint: bool = False,
) -> Evaluation:
    """The job that compares these named ONNX files in `sums` sums, and one more if by joint."""
    compared = [EvaluatedPolicy.of(name, onnx) for name, onnx in policies]
    job = Evaluation(policies=compared, contract=fleet.contract, task=task, by_joint=by_joint)
    require_sendable(job.policy_files().values())
    job.require_fit()
    job = job.scaled_by(public)
    return job.model_copy(update={"measurements": max(sums - (job.scales is None), 1)})


def deciding(
    fleet: Fleet, candidate: str, current: str, selection: Selection
) -> StoredEvaluation | None:
    """The evaluation that the gates rest on, among those of these policies on just these robots.

    It is one that shows the candidate to be worse, if there is any, so that a later one cannot
    undo that. Otherwise it is the representative one with the most episodes.
    """
    representative = []
    for run in reversed(runs.listed(fleet)):
        same_robots = run.selection.covers(selection) and selection.covers(run.selection)
        if not (run.findings and run.kind != "job" and same_robots):
            continue
        stored = StoredEvaluation(run, ErrorComparison.model_validate(run.findings.overall))
        if stored.shows_worse(candidate, current):
            return stored
        has_both = stored.comparison.of(candidate) and stored.comparison.of(current)
        if has_both and stored.is_representative:
            representative.append(stored)
    return max(representative, key=lambda stored: stored.episodes, default=None)

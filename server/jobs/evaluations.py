"""Make the job that evaluates a fleet's policies, and find what such jobs have shown."""

from collections.abc import Sequence
from dataclasses import dataclass

from covey.core.episode import Episode
from covey.core.errors import InputError
from covey.core.onnx_file import from_onnx
from covey.core.plugins import Choice
from covey.core.values import sha256
from covey.privacy.jobs.comparison import Comparison
from covey.privacy.jobs.evaluation import MAX_PARAMETERS, Contender, Evaluation
from covey.server import runs
from covey.server.fleet import Fleet
from covey.server.runs import Run
from covey.server.selection import Selection


@dataclass(frozen=True)
class Stored:
    """An evaluation on the robots' stored episodes."""

    run: Run
    comparison: Comparison

    @property
    def task(self) -> Choice:
        return Choice.model_validate(self.run.settings["task"])

    @property
    def trained_on(self) -> bool:
        """Whether it ended a training run, and measured on the episodes that this had used."""
        return self.run.kind == "federated" and not self.run.settings["held_out"]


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
    contenders = [Contender.of(name, sha256(onnx), from_onnx(onnx)) for name, onnx in policies]
    if (size := sum(policy.architecture.parameters for policy in contenders)) > MAX_PARAMETERS:
        raise InputError(
            f"the policies have {size:,} parameters in all, and an evaluation takes "
            f"{MAX_PARAMETERS:,}; compare fewer at once"
        )
    job = Evaluation(
        policies=tuple(contenders), contract=fleet.contract, task=task, by_joint=by_joint
    ).scaled_by(public)
    return job.model_copy(update={"measurements": max(sums - (job.scales is None), 1)})


def latest(fleet: Fleet, candidate: str, current: str, selection: Selection) -> Stored | None:
    """The newest evaluation of the policies with these hashes, on just these robots."""
    for run in reversed(runs.listed(fleet)):
        if run.findings and run.kind != "job" and _same(run.selection, selection):
            comparison = Comparison.model_validate(run.findings.overall)
            if comparison.of(candidate) and comparison.of(current):
                return Stored(run, comparison)
    return None


def _same(first: Selection, second: Selection) -> bool:
    return first.covers(second) and second.covers(first)

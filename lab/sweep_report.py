"""A sweep's runs as means with intervals: a table and a plot."""

import csv
import io
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from covey.core.pages.plotting import GREY, new_axes, svg
from covey.core.policy.spend import Spend
from covey.core.values import Value
from covey.lab.simulate.problem import ActionErrors
from covey.simulation.evidence.verdicts import Success


class SweepRun(Value):
    variant: str
    strategy: str
    epsilon: float | None
    seed: int
    failure: str | None = None
    privacy: Spend | None = None
    error: ActionErrors | None = None
    success: Success | None = None
    fleet_hours: float | None = None
    warnings: tuple[str, ...] = ()
    policy: Path | None = None


class SweepSummary(Value):
    variant: str
    strategy: str
    epsilon: float | None
    delta: float | None = None
    unit: str | None = None
    mode: str | None = None
    seeds: int  # whose runs finished
    failed: int
    metric: str | None = None
    mean: float | None = None
    low: float | None = None  # Student's 95% interval over the seeds
    high: float | None = None
    baseline: float | None = None  # the base policy's success, or the error without learning
    warnings: str = ""

    @property
    def label(self) -> str:
        return f"{self.variant} {self.strategy}".strip()


def summarise(runs: Sequence[SweepRun]) -> tuple[SweepSummary, ...]:
    groups = defaultdict(list)
    for run in runs:
        groups[run.variant, run.strategy, run.epsilon].append(run)
    summaries = []
    for (variant, strategy, epsilon), group in groups.items():
        scores = [(run.success.after, run.success.before) for run in group if run.success]
        metric = "success" if scores else "error"
        scores += [(run.error.federated, run.error.trivial) for run in group if run.error]
        fields: dict[str, object] = {"variant": variant, "strategy": strategy, "epsilon": epsilon}
        count = len(scores)
        fields |= {"seeds": count, "failed": len(group) - count}
        warnings = dict.fromkeys(warning for run in group for warning in run.warnings)
        fields["warnings"] = "; ".join(warnings)
        if privacy := next((run.privacy for run in group if run.privacy), None):
            fields |= privacy.model_dump(include={"delta", "unit", "mode"})
        if scores:
            mean, baseline = np.mean(scores, axis=0)
            fields |= {"metric": metric, "mean": mean, "baseline": baseline}
        if count > 1:
            margin = stdtrit(count - 1, 0.975) * np.std(scores, axis=0, ddof=1)[0] / count**0.5
            highest = 1.0 if metric == "success" else math.inf
            fields |= {"low": max(mean - margin, 0.0), "high": min(mean + margin, highest)}
        summaries.append(SweepSummary.model_validate(fields))
    return tuple(summaries)


def table(summaries: Sequence[SweepSummary]) -> str:
    """CSV. A name that a spreadsheet would run as a formula gets an apostrophe."""
    sink = io.StringIO()
    writer = csv.writer(sink)
    writer.writerow(SweepSummary.model_fields)
    for summary in summaries:
        writer.writerow(
            f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
            for _, cell in summary
        )
    return sink.getvalue()


def plot(summaries: Sequence[SweepSummary]) -> str:
    axes, scored = new_axes(8, 4), [summary for summary in summaries if summary.mean is not None]
    epsilons = sorted({row.epsilon for row in scored}, key=lambda epsilon: epsilon or math.inf)
    labels = list(dict.fromkeys(row.label for row in scored))
    for number, label in enumerate(labels):
        line = [row for row in scored if row.label == label]
        line.sort(key=lambda row: epsilons.index(row.epsilon))
        shift = 0.3 * (number - (len(labels) - 1) / 2) / len(labels)
        low, mean, high = np.array([(row.low, row.mean, row.high) for row in line], float).T
        positions = [epsilons.index(row.epsilon) + shift for row in line]
        text = label.replace("$", r"\$")  # or it would be read as mathematics
        axes.errorbar(positions, mean, [mean - low, high - mean], marker="o", capsize=3, label=text)
    if scored:
        baseline = sum(row.baseline or 0.0 for row in scored) / len(scored)
        axes.axhline(baseline, color=GREY, linestyle="--", label="without training")
        axes.set_ylabel(f"Mean {scored[0].metric}, with its 95% interval")
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    ticks = [f"{epsilon:g}" if epsilon else "none" for epsilon in epsilons]
    axes.set_xticks(range(len(epsilons)), ticks)
    axes.set_xlabel("Epsilon")
    return svg(axes)

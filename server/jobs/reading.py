"""A run's findings as tables, for the command line and the console."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from covey.privacy.jobs.comparison import ErrorComparison
from covey.privacy.jobs.estimates import Estimate
from covey.privacy.jobs.statistic import Bin, StatisticResult
from covey.server.training.checkpoint import Findings

_BAR = 30  # characters


@dataclass(frozen=True)
class Section:
    title: str
    note: str
    header: list[str]
    rows: list[list[str]]


def sections(kind: str, settings: Mapping[str, Any], findings: Findings) -> list[Section]:
    """`kind` and `settings` are the run's."""
    tables: list[Section] = []
    job = settings.get("job", {})
    for site, result in [(None, findings.overall), *sorted(findings.sites.items())]:
        where = f" at {site}" if site else ""
        if kind != "job":
            tables += _comparison(ErrorComparison.model_validate(result), where)
        elif job["name"] == "statistic":
            tables.append(_statistic(StatisticResult.model_validate(result), job, where))
        else:
            rows = [[name, json.dumps(value)] for name, value in result.items()]
            tables.append(Section(f"{job['name']}{where}", "", ["Field", "Value"], rows))
    return tables


def _comparison(comparison: ErrorComparison, where: str) -> Iterator[Section]:
    note = "Mean squared action error in open loop, with 95% intervals."
    if comparison.episodes and comparison.capped:
        note += (
            f" Episodes: {comparison.episodes:.0f}, of which {comparison.capped:.0%} were capped."
        )
    if comparison.problem:
        note += f" But {comparison.problem}."
    rows = [[policy.name, _shown(policy.error)] for policy in comparison.policies]
    yield Section(f"Errors{where}", note, ["Policy", "Error"], rows)
    if comparison.pairs:
        rows = [
            [pair.first, pair.second, _shown(pair.difference, "+.2g"), _shown(pair.wins, ".0%")]
            for pair in comparison.pairs
        ]
        note = "A negative difference favours the first."
        header = ["First", "Second", "Difference", "Episodes that the first wins"]
        yield Section(f"Pairs{where}", note, header, rows)
    if by_joint := [policy.joints for policy in comparison.policies if policy.joints]:
        rows = [[joint, *(f"{errors[joint]:.2g}" for errors in by_joint)] for joint in by_joint[0]]
        header = ["Joint", *(policy.name for policy in comparison.policies)]
        yield Section(f"Errors by joint{where}", "", header, rows)


def _statistic(result: StatisticResult, job: Mapping[str, Any], where: str) -> Section:
    title = f"{job['statistic'].capitalize()} of {job.get('quantity') or 'episodes'}{where}"
    note = "With 95% intervals. Only episodes with consent and enough budget left take part."
    if result.problem:
        note += f" But {result.problem}."
    if result.bins:
        most = max(*(part.count.value for part in result.bins), 1)
        rows = [
            [_span(part), f"{part.count:.0f}", "#" * round(_BAR * part.count.value / most)]
            for part in result.bins
        ]
        return Section(title, note, ["Range", "Episodes", "Share"], rows)
    rows = [["Episodes", f"{result.count:.0f}"]]
    if job["statistic"] == "mean":
        rows.append(["Mean", _shown(result.mean)])
        rows.append(["Outside the range", _shown(result.outside, ".0%")])
    return Section(title, note, ["Figure", "Value"], rows)


def _span(part: Bin) -> str:
    if part.low is None or part.high is None:
        return f"under {part.high:g}" if part.low is None else f"over {part.low:g}"
    return f"{part.low:g} to {part.high:g}"


def _shown(estimate: Estimate | None, style: str = ".3g") -> str:
    return "unknown" if estimate is None else format(estimate, style)

"""Watch and compare runs."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Annotated, Any

from fastapi import Query, Response

from covey.core.errors import InputError
from covey.server.access.roles import Scope
from covey.server.api.operations import training
from covey.server.api.operations.training import RunId, RunReport
from covey.server.console.actions import add_page
from covey.server.console.context import Context
from covey.server.console.learning.plots import COLOURS, Plot, Series, plot
from covey.server.console.routing import Router
from covey.server.jobs import reading

router = Router()
add_page(router, training.list_runs, "learning/runs.html", "runs")
_BY_ROUND = {
    "score": "Held-out loss, with validation noise",
    "robots": "Robots in each sum",
    "clip_norm": "Clipping norm",
}


@router.page("/runs/show", Scope.TRAINING_READ)
def run_page(context: Context, request: Annotated[RunId, Query()]) -> Response:
    run = training.show_run(context.caller, request)
    settings = dict(_flat(run.settings))
    sections = reading.sections(run.kind, run.settings, run.findings) if run.findings else []
    plots = _by_round([run]) if run.makes_policy else []
    return context.page(
        "learning/run.html", run=run, plots=plots, settings=settings, sections=sections
    )


@router.page("/runs/compare", Scope.TRAINING_READ)
def compare_page(context: Context, run: Annotated[tuple[int, ...], Query()] = ()) -> Response:
    if not 1 <= len(chosen := sorted(set(run))) <= len(COLOURS):
        raise InputError(f"tick 1 to {len(COLOURS)} runs in the list to compare them")
    runs = [training.show_run(context.caller, RunId(id=run_id)) for run_id in chosen]
    settings = [dict(_flat(run.settings)) for run in runs]
    rows = {name: [table.get(name) for table in settings] for name in chain(*settings)}
    return context.page(
        "learning/compare.html",
        runs=runs,
        plots=[*filter(None, [_success_by_epsilon(runs)]), *_by_round(runs)],
        differences=[(name, values) for name, values in rows.items() if len(set(values)) > 1],
    )


def _by_round(runs: Sequence[RunReport]) -> list[Plot]:
    plots = []
    for field, title in _BY_ROUND.items():
        series = [
            Series(f"Run {run.id}", colour, _points(run, field))
            for run, colour in zip(runs, COLOURS, strict=False)
        ]
        plots.append(plot(title, "Steps taken", series, whole=True, floor=field != "score"))
    return list(filter(None, plots))


def _points(run: RunReport, field: str) -> list[tuple[float, float]]:
    values = ((record.steps, getattr(record, field)) for record in run.sums if not record.failure)
    return [(steps, value) for steps, value in values if value is not None]


def _success_by_epsilon(runs: Sequence[RunReport]) -> Plot | None:
    series = [
        Series(f"Run {run.id}", colour, [(run.privacy.epsilon, 100 * validation.success.after)])
        for run, colour in zip(runs, COLOURS, strict=False)
        if run.privacy and (validation := run.validation) and validation.success.episodes
    ]
    return plot("Success at the sites, in percent", "Epsilon", series, floor=True)


def _flat(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in table.items():
        if name == "policies":
            yield name, ", ".join(policy["name"] for policy in value)
        elif isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif isinstance(value, float):
            yield prefix + name, f"{value:g}"
        elif value not in (None, []) and name != "format":
            yield prefix + name, ", ".join(map(str, value if isinstance(value, list) else [value]))

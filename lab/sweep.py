"""Compare strategies, epsilons and other settings over several seeds."""

import math
import shutil
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from covey.core.errors import InputError, RefusedError
from covey.core.system.files import check, claim_folder, load_toml, read_json, write_atomically
from covey.core.system.plugins import Choice
from covey.core.system.progress import Progress, silent
from covey.core.values import Name, Value, sha256
from covey.lab import sweep_report
from covey.lab.simulate import settings, simulation
from covey.lab.simulate.hosts import Host, this_process
from covey.lab.simulate.problem import Problem
from covey.lab.simulate.settings import SimulatedRun
from covey.lab.simulate.simulation import SimulationResult
from covey.lab.sweep_report import SweepRun, SweepSummary

MAX_RUNS = 10_000
_OF_THE_PROBLEM = {"simulation", "task", "episodes", "held_out", "trainable", "window"}
_MARK = ".covey-sweep"


class SweepFile(Value):
    format: Literal[1] = 1
    run: Path | dict[str, Any] = Field(default_factory=dict)  # a run file, or its tables
    strategies: tuple[Name | Choice, ...] = ()
    epsilons: tuple[float | Literal["none"], ...] = ()
    seeds: Annotated[tuple[int, ...], Field(min_length=1)] = (1, 2, 3)
    variants: dict[str, dict[str, Any]] = Field(default_factory=dict)  # changes to the run


class Sweep(Value):
    runs: tuple[SweepRun, ...]
    summary: tuple[SweepSummary, ...]
    table: Path
    plot: Path


def sweep(
    path: Path, out: Path, *, progress: Progress = silent, host: Host = this_process
) -> Sweep:
    """Simulate each combination of strategy, epsilon, variant and seed in the sweep file `path`.

    Writes the runs, table.csv and plot.svg into `out`, and returns each run and their summary. Runs
    that `out` already holds are not repeated, and a refused run is listed with its `failure`.
    Raises `InputError`, before anything runs, if a combination is not a valid run.

        sweep(Path("sweep.toml"), Path("sweep")).table
    """
    planned = _plan(path)
    if not (out / _MARK).exists():
        claim_folder(out)
        write_atomically(out / _MARK, b"1\n")
    problems: dict[str, Problem] = {}
    runs: list[SweepRun] = []
    for labels, run in planned:
        progress("Runs", len(runs), len(planned))
        folder = out.absolute() / "runs" / sha256(run.to_json())[:16]
        try:
            if not (folder / "result.json").exists():
                shutil.rmtree(folder, ignore_errors=True)  # of a run that was interrupted
                key = run.model_dump_json(include=_OF_THE_PROBLEM)
                problems = {key: problems.get(key) or simulation.load_problem(run)}
                simulation.simulate(run, folder, host=host, problem=problems[key])
            result = read_json(SimulationResult, folder / "result.json")
        except RefusedError as error:
            runs.append(SweepRun(**labels, failure=str(error)))
        else:
            fields = result.model_dump(include=set(SweepRun.model_fields))
            runs.append(SweepRun(**labels, **fields | {"policy": folder / "policy.onnx"}))
    progress("Runs", len(runs), len(planned))
    summary = sweep_report.summarise(runs)
    table, plot = out.absolute() / "table.csv", out.absolute() / "plot.svg"
    write_atomically(table, sweep_report.table(summary).encode())
    write_atomically(plot, sweep_report.plot(summary).encode())
    return Sweep(runs=tuple(runs), summary=summary, table=table, plot=plot)


def _plan(path: Path) -> list[tuple[dict[str, Any], SimulatedRun]]:
    """Every run is checked before the first starts. Runs that share their data come together."""
    file = check(SweepFile, load_toml(path), path)
    if isinstance(file.run, Path):
        source = path.parent / file.run
        base = settings.anchored(load_toml(source), source.parent)
    else:
        base = settings.anchored(file.run, path.parent)
    strategies = [Choice(name=item) if isinstance(item, str) else item for item in file.strategies]
    axes: list[list[Any]] = [
        list(dict.fromkeys(file.seeds)),
        list(file.variants.items()) or [("", {})],
        list(strategies) or [None],
        list(dict.fromkeys(file.epsilons)) or [None],
    ]
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"{path}: {count:,} runs; the limit is {MAX_RUNS:,}")
    planned = []
    for seed, (variant, changes), strategy, epsilon in product(*axes):
        chosen: dict[str, Any] = {"simulation": {"seed": seed}}
        if strategy:
            chosen["strategy"] = strategy.model_dump()
        if epsilon is not None:
            chosen["privacy"] = False if epsilon == "none" else {"epsilon": epsilon}
        varied = settings.merged(base, settings.anchored(changes, path.parent))
        run = settings.resolve(settings.merged(varied, chosen), f"{path} {variant}".strip())
        options = [f"{key}={value}" for key, value in strategy.options.items()] if strategy else []
        labels = {
            "variant": variant,
            "strategy": " ".join([run.strategy.name, *options]),
            "epsilon": run.privacy.epsilon if run.privacy else None,
            "seed": seed,
        }
        planned.append((labels, run))
    return planned

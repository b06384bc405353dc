"""covey simulate."""

from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli.shared.options import Json, Ray, Seed, unused_folder
from covey.cli.shared.output import emit, progress_bars, warn
from covey.core.values import without_none


def simulate(
    run_file: Annotated[Path | None, typer.Argument(metavar="[RUN.toml]")] = None,
    dataset: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="LeRobot, a CSV, or a log. Else robots are simulated."),
    ] = None,
    robot: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Installed, or a folder. [default: quadruped]"),
    ] = None,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An ONNX file to go on training.")
    ] = None,
    robots: Annotated[
        int | None, typer.Option(metavar="N", help="How many share the data.")
    ] = None,
    public: Annotated[
        int | None,
        typer.Option(metavar="N", help="So many of the dataset's episodes need no privacy."),
    ] = None,
    strategy: Annotated[str | None, typer.Option(metavar="NAME")] = None,
    epsilon: Annotated[float | None, typer.Option(metavar="E", help="[default: 8]")] = None,
    no_privacy: Annotated[bool, typer.Option("--no-privacy", help="Add no noise.")] = False,
    no_centralised: Annotated[
        bool, typer.Option("--no-centralised", help="Skip a dataset's centralised baseline.")
    ] = False,
    seed: Seed = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder. [default: covey-simulation]")
    ] = None,
    ray: Ray = None,
    as_json: Json = False,
) -> None:
    """Train on virtual robots, and score the policy. Options override the run file."""
    if no_privacy and epsilon is not None:
        raise typer.BadParameter("give --epsilon or --no-privacy, not both")
    from covey.lab.simulate import hosts, settings, simulation

    if robot and "/" in robot:
        robot = str(Path(robot).absolute())
    dataset = dataset and dataset.absolute()
    table = without_none(dataset=dataset, robot=robot, robots=robots, public=public, seed=seed)
    table |= without_none(policy=policy and policy.absolute())
    if no_centralised:
        table["centralised"] = False
    changes: dict[str, Any] = {"simulation": table}
    if strategy is not None:
        changes["strategy"] = {"name": strategy}
    if no_privacy or epsilon is not None:
        changes["privacy"] = False if no_privacy else {"epsilon": epsilon}
    run = settings.read_run(run_file, changes)
    with progress_bars() as progress, hosts.chosen(ray) as host:
        out = out or unused_folder("covey-simulation")
        result = simulation.simulate(run, out, progress=progress, host=host)
    warn(*result.warnings)
    seeded = ", from the seed, so not secret" if result.seeded_noise else ""
    rows: dict[str, object] = {
        "Episodes": f"{result.episodes.train} to train, {result.episodes.test} to test",
        "Privacy": f"{result.privacy or 'none'}{seeded}",
        "Training": f"{result.steps} steps, in {result.fleet_hours:.2g} hours of the fleet's time",
    }
    if result.success:
        rows["Success"] = result.success
    if result.error:
        errors = result.error.model_dump(exclude={"discrete"}, exclude_none=True)
        rows["Error"] = "share of wrong actions" if result.error.discrete else "mean squared"
        rows |= {f"  {name.replace('_', ' ')}": f"{value:.3g}" for name, value in errors.items()}
    emit(as_json, result, rows | {"Policy": result.policy})

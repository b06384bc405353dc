"""covey refine."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.options import Ray
from covey.cli.shared.output import show
from covey.core.system.files import check, load_toml, make_folder, refuse_existing, write_atomically
from covey.server.api.operations import simulation, training
from covey.server.api.operations.clips import Chosen
from covey.simulation.training.refinement import Refining


@fleet_command
def refine(
    client: ApiClient,
    clips: Chosen,
    simulator: simulation.SimulatorChoice,
    settings_file: Annotated[Path | None, typer.Argument(metavar="[SETTINGS.toml]")] = None,
    start: Annotated[
        int | None, typer.Option("--from", metavar="RUN", help="Start from this run's candidate.")
    ] = None,
    iterations: Annotated[int | None, typer.Option(metavar="N", help="Of PPO.")] = None,
    teleoperator: Annotated[
        bool, typer.Option("--teleoperator", help="Take labels from the robot's simulated one.")
    ] = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Of its episodes.")] = None,
    validate: Annotated[bool, typer.Option(help="Put the result through the gates.")] = True,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the policy too.")] = None,
    ray: Ray = None,
) -> None:
    """Go on training the policy in production, in the conditions that clips reveal."""
    fields = {"teleoperator": 1.0} if teleoperator else {}
    fields |= load_toml(settings_file) if settings_file else {}
    given = {"iterations": iterations, "seed": seed}
    fields |= {name: value for name, value in given.items() if value is not None}
    settings = check(Refining, fields, settings_file or "the options")
    parameters = dict(clips, **dict(simulator), settings=settings, start=start, gates=validate)
    request = check(simulation.RefinementRequest, parameters, "the options")
    if out:
        refuse_existing(out)
        make_folder(out.parent)
    run = client.run(simulation.refine_policy, request, ray=ray)
    if out:
        write_atomically(out, client(training.candidate, id=run.id).onnx)
    if client.as_json:
        print(run.model_dump_json())
    else:
        _print_run(run, settings)
    raise typer.Exit(1 if run.validation and not run.validation.passed else 0)


def _print_run(run: simulation.RefinementReport, settings: Refining) -> None:
    labels = f"{run.corrected_steps} operators' steps" if settings.corrections else "no clip's"
    if settings.teleoperator:
        labels += ", and the simulated teleoperator"
    rows: list[tuple[str, object]] = [
        (f"Run {run.id}", f"{run.state}: {run.note}"),
        ("For", f"{run.selection}, from {run.origin}"),
        ("Clips", f"{run.clips}, which no epsilon covers"),
        ("Labels", labels),
    ]
    for ancestor in run.lineage.federated:
        rows.append(("Ancestor", f"run {ancestor.run}: {ancestor.privacy or 'no privacy'}"))
    rows.append(("With ancestors", run.composed_privacy))
    if run.validation:
        rows.append(("Success", run.validation.success))
    show(rows)

"""covey refine."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.options import Ray
from covey.cli.shared.output import Rows, emit
from covey.core.system.files import check, load_toml, make_folder, refuse_existing, write_atomically
from covey.core.values import without_none
from covey.server.api.operations import simulation, training
from covey.server.api.operations.clips import ClipSelection
from covey.simulation.training.refinement import Refining


@fleet_command
def refine(
    client: ApiClient,
    clips: ClipSelection,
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
    fields |= without_none(iterations=iterations, seed=seed)
    settings = check(Refining, fields, settings_file or "the options")
    parameters = dict(clips, **dict(simulator), settings=settings, start=start, gates=validate)
    request = check(simulation.RefinementRequest, parameters, "the options")
    if out:
        refuse_existing(out)
        make_folder(out.parent)
    run = client.run(simulation.refine_policy, request, ray=ray)
    if out:
        write_atomically(out, client(training.candidate, id=run.id).onnx)
    emit(client.as_json, run, _rows(run, settings))
    raise typer.Exit(1 if run.validation and not run.validation.passed else 0)


def _rows(run: simulation.RefinementReport, settings: Refining) -> Rows:
    labels = f"{run.corrected_steps} operators' steps" if settings.corrections else "no clip's"
    if settings.teleoperator:
        labels += ", and the simulated teleoperator"
    rows: Rows = [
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
    return rows

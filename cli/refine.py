"""covey refine."""

import json
from pathlib import Path
from typing import Annotated

import typer

from covey.cli import console
from covey.cli.console import FleetFolder, Json, Ray, progress_bars
from covey.cli.sim import BackendName, Device, IsaacPython, backend_of


def refine(
    settings_file: Annotated[Path | None, typer.Argument(metavar="[SETTINGS.toml]")] = None,
    start: Annotated[
        int | None, typer.Option("--from", metavar="RUN", help="Start from this run's candidate.")
    ] = None,
    site: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only these.")] = None,
    hardware: Annotated[list[str] | None, typer.Option(metavar="MODEL", help="Only these.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only clips from this day on.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only clips up to this day.")
    ] = None,
    iterations: Annotated[int | None, typer.Option(metavar="N", help="Of PPO.")] = None,
    teleoperator: Annotated[
        bool, typer.Option("--teleoperator", help="Take labels from the robot's simulated one.")
    ] = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Of its episodes.")] = None,
    validate: Annotated[bool, typer.Option(help="Put the result through the gates.")] = True,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the policy too.")] = None,
    backend: BackendName = None,
    python: IsaacPython = None,
    device: Device = None,
    ray: Ray = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Go on training the policy in production, in the conditions that clips reveal."""
    from covey.core.system.files import check, load_toml, make_folder, refuse_existing
    from covey.server import candidates, lineage, refinement, runs
    from covey.server.api.operations.clips import Chosen
    from covey.server.api.parameters import as_typed
    from covey.server.fleet import Fleet
    from covey.server.runs import accountant
    from covey.simulation.backends import parallel
    from covey.simulation.training.refinement import Refining

    fields = {"teleoperator": 1.0} if teleoperator else {}
    fields |= load_toml(settings_file) if settings_file else {}
    given = {"iterations": iterations, "seed": seed}
    fields |= {name: value for name, value in given.items() if value is not None}
    settings, opened = check(Refining, fields, settings_file or "the options"), Fleet(fleet)
    typed = {"site": site, "hardware": hardware, "since": since, "until": until}
    wanted = check(Chosen, as_typed(Chosen, typed), "the options").checked(opened)
    simulator = backend_of(backend, python, device, opened.settings.simulator)
    if out:
        refuse_existing(out)
        make_folder(out.parent)
    with parallel.over(ray) as map_, progress_bars() as progress:
        made = refinement.refine(
            opened,
            settings,
            start=start,
            wanted=wanted,
            backend=simulator,
            map_=map_,
            progress=progress,
        )
        if out:
            runs.export(opened, made.run, out)
        if validate:
            candidates.validate(
                opened, made.run.id, progress=progress, backend=simulator, map_=map_
            )
    run = runs.find(opened, made.run.id)
    with opened.reading() as connection:
        ancestry = lineage.Ancestry(connection)
        found, composed = ancestry.of(run.policy_sha256 or ""), accountant.of_run(ancestry, run)
    if as_json:
        used = {"clips": made.clips, "corrected_steps": made.corrected_steps}
        origin = {"lineage": found.model_dump(mode="json"), "composed_privacy": dict(composed)}
        print(json.dumps(run.summary() | used | origin))
    else:
        labels = f"{made.corrected_steps} operators' steps" if settings.corrections else "no clip's"
        spent = [
            f"run {ancestor.run}: {ancestor.privacy or 'no privacy'}"
            for ancestor in found.federated
        ]
        console.show(
            [
                (f"Run {run.id}", f"{run.state}: {run.note}"),
                ("For", f"{run.selection}, from {run.origin}"),
                ("Clips", f"{made.clips}, which no epsilon covers"),
                (
                    "Labels",
                    labels + ", and the simulated teleoperator" * bool(settings.teleoperator),
                ),
                *(("Ancestor", spend) for spend in spent),
                ("With ancestors", composed),
                *([("Success", run.validation.success)] if run.validation else []),
            ]
        )
    raise typer.Exit(1 if run.validation and not run.validation.passed else 0)

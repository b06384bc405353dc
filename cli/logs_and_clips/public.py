"""covey public."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.derived import add_commands, printer
from covey.cli.shared.options import Dataset, Episodes, FleetFolder, Json, Subjects
from covey.cli.shared.output import emit, json_fields, progress_bars, table, warn
from covey.cli.shared.target import local_only
from covey.server.api.operations import public
from covey.server.api.paging import Page
from covey.server.fleet import Fleet
from covey.server.public import datasets

app = typer.Typer()
add_commands(app, "public", public)


@app.command()
@local_only("it reads a folder of any size")
def add(
    dataset: Dataset,
    episodes: Episodes = None,
    subject: Subjects = None,
    test: Annotated[
        bool, typer.Option("--test", help="Keep them to test policies, and fit nothing to them.")
    ] = False,
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="By default the folder's.")
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Add a dataset's episodes to the fleet, checked against its contract."""
    server = Fleet(fleet)
    new = datasets.prepare(
        dataset, server.contract, name=name, episodes=episodes, subjects=subject or (), test=test
    )
    with progress_bars() as progress:
        added = datasets.store(server, new, progress)
    warn(*new.warnings)
    use = " as a test set" if test else ""
    text = f"Added {added.name}{use}. Episodes: {added.episodes:,}. Steps: {added.steps:,}."
    emit(as_json, json_fields(added, warnings=new.warnings), text)


@printer(public.list_public)
def _print_datasets(page: Page[datasets.PublicDataset]) -> None:
    rows = []
    for dataset in page.items:
        use, subjects = "test" if dataset.test else "train", ", ".join(dataset.subjects) or None
        state = f"not used: {dataset.obstacle}" if dataset.obstacle else "in use"
        counts = dataset.episodes, dataset.steps
        rows.append((dataset.name, use, *counts, dataset.added, subjects, state))
    table(("NAME", "USE", "EPISODES", "STEPS", "ADDED", "SUBJECTS", "STATE"), rows)

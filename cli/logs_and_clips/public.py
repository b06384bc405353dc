"""covey public."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command, printer
from covey.cli.shared.options import Episodes, FleetFolder, Json, Subjects
from covey.cli.shared.output import answer, progress_bars, table, tell
from covey.cli.shared.target import local_only
from covey.core.values import Value
from covey.server.api.operations import public
from covey.server.api.paging import Page
from covey.server.fleet import Fleet
from covey.server.public import datasets

app = typer.Typer()
add_commands(app, "public", public)


@app.command()
@local_only("it reads a folder of any size")
def add(
    dataset: Annotated[
        Path, typer.Argument(metavar="DATASET", help="A LeRobot v2 or v3 dataset. It is copied.")
    ],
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
    for warning in new.warnings:
        tell("warning", warning)
    answer(
        as_json,
        added.model_dump(mode="json") | {"warnings": new.warnings},
        f"Added {added.name}{' as a test set' if test else ''}. "
        f"Episodes: {added.episodes:,}. Steps: {added.steps:,}.",
    )


@printer(public.list_public)
def _print_datasets(page: Page[datasets.PublicDataset]) -> None:
    table(
        ("NAME", "USE", "EPISODES", "STEPS", "ADDED", "SUBJECTS", "STATE"),
        (
            (
                dataset.name,
                "test" if dataset.test else "train",
                dataset.episodes,
                dataset.steps,
                dataset.added,
                ", ".join(dataset.subjects) or None,
                f"not used: {dataset.obstacle}" if dataset.obstacle else "in use",
            )
            for dataset in page.items
        ),
    )


@app.command()
@fleet_command
def refit(
    client: ApiClient,
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="It must not exist.")],
) -> None:
    """Fit a new policy to the public episodes in use. It descends from no earlier policy."""
    fitted = client.run(public.refit, Value(), out)
    text = f"Wrote {out}. Episodes: {fitted.episodes:,}. Next, run `covey validate {out}`."
    answer(client.as_json, {"file": out} | dict(fitted), text)

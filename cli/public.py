"""covey public."""

import json
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, progress_bars, table, tell
from covey.server.fleet import Fleet

app = typer.Typer(
    help="Your own demonstrations, which the server may read without privacy.", no_args_is_help=True
)

Episodes = Annotated[
    str | None,
    typer.Option(metavar="NUMBERS", help="Such as 0-4,9, by episode_index. All, if left out."),
]
Subjects = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Who demonstrated, for erasure. Repeat it for several."),
]


@app.command()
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
    from covey.server.public import datasets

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


@app.command("list")
def list_datasets(fleet: FleetFolder = Path(), as_json: Json = False) -> None:
    """List the public datasets, whose they are, and whether they may be used."""
    from covey.server.public import datasets

    server = Fleet(fleet)
    with server.reading() as connection:
        found = datasets.listed(server, connection)
    if as_json:
        print(json.dumps({"datasets": [dataset.model_dump(mode="json") for dataset in found]}))
        return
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
            for dataset in found
        ),
    )


@app.command()
def remove(
    name: Annotated[str, typer.Argument(metavar="NAME", help="From `covey public list`.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Destroy a public dataset, in backups too. Policies keep what they learned from it."""
    from covey.server.public import datasets

    count = datasets.remove(Fleet(fleet), name)
    answer(as_json, {"name": name, "episodes": count}, f"Removed {name}. Episodes: {count:,}.")


@app.command()
def refit(
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="It must not exist.")],
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Fit a new policy to the public episodes in use. It descends from no earlier policy."""
    from covey.server.public import refitting

    fitted = refitting.refit(Fleet(fleet), out)
    answer(
        as_json,
        fitted.model_dump(mode="json"),
        f"Wrote {out}. Episodes: {fitted.episodes:,}. Next, run `covey validate {out}`.",
    )

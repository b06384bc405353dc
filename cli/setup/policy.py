"""covey policy."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.setup import server
from covey.cli.shared.options import Episodes, Json, Subjects
from covey.cli.shared.output import progress_bars, show, table, tell
from covey.cli.shared.signing import PassphraseFile, new_passphrase
from covey.cli.shared.target import local_only

app = typer.Typer()


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    hz: Annotated[float, typer.Option(help="The policy's control rate.")] = 50.0,
    as_json: Json = False,
) -> None:
    """Make a perceptron in ONNX trainable, with its normaliser."""
    from covey.core.onnx_import import import_policy

    imported = import_policy(file, out, hz)
    if as_json:
        print(imported.model_dump_json())
        return
    error = f"{imported.max_error:.1e}, against onnxruntime on the original"
    show(
        [("Network", imported.architecture), ("Largest error", error), ("Policy", imported.policy)]
    )


@app.command()
@local_only("it makes a new fleet directory")
def adopt(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="From `covey policy import`.")],
    fleet: Annotated[
        Path, typer.Option(metavar="DIR", envvar="COVEY_FLEET", help="A new or empty folder.")
    ] = Path(),
    simulated_as: Annotated[
        str | None, typer.Option(metavar="ROBOT", help="A robot's folder, or an installed robot.")
    ] = None,
    contract: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="For a robot with no simulator.")
    ] = None,
    dataset: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The LeRobot dataset that it was fitted to. It is copied."
        ),
    ] = None,
    dataset_episodes: Episodes = None,
    subject: Subjects = None,
    episodes: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, help="In each scenario, now and later. [default: 60]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the scenarios.")] = 0,
    address: server.Address = server.ADDRESS,
    hardware: server.Hardware = None,
    database: server.Database = None,
    store: server.Store = None,
    passphrase_file: PassphraseFile = None,
    as_json: Json = False,
) -> None:
    """Make a fleet whose first release is a policy that its robots already run."""
    from covey.server import adoption

    passphrase = new_passphrase(passphrase_file)
    with progress_bars() as progress:
        adopted = adoption.adopt(
            file,
            fleet,
            simulated_as=simulated_as,
            contract=contract,
            dataset=dataset,
            dataset_episodes=dataset_episodes,
            subjects=subject or (),
            episodes=episodes,
            seed=seed,
            address=address,
            hardware=hardware or (),
            database=database,
            store=store,
            passphrase=passphrase,
            progress=progress,
        )
    for warning in adopted.warnings:
        tell("warning", warning)
    if not (simulated_as or dataset):
        tell("warning", "with no simulator there are no scenarios and no public observations")
    if simulated_as and not as_json:
        table(("SCENARIO", "SUCCESS"), ((n, f"{s:.0%}") for n, s in adopted.baseline.items()))
        print()
    server.report_founded(
        adopted.fleet,
        passphrase,
        as_json,
        policy_sha256=adopted.policy_sha256,
        baseline=adopted.baseline,
        public_observations=adopted.public_observations,
        public_episodes=adopted.public_episodes,
    )

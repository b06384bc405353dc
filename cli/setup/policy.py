"""covey policy."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.setup import server
from covey.cli.shared.options import Episodes, Json, OutFolder, Subjects
from covey.cli.shared.output import emit, progress_bars, table, warn
from covey.cli.shared.signing import PassphraseFile, new_passphrase
from covey.cli.shared.target import local_only
from covey.core.onnx_import import import_policy

app = typer.Typer()


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    out: OutFolder,
    hz: Annotated[float, typer.Option(help="The policy's control rate.")] = 50.0,
    as_json: Json = False,
) -> None:
    """Make a perceptron in ONNX trainable, with its normaliser."""
    imported = import_policy(file, out, hz)
    rows = {"Action": imported.signature.action, "Policy": imported.policy}
    emit(as_json, imported, rows)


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
    warn(*adopted.warnings)
    if not (simulated_as or dataset):
        warn("with no simulator there are no scenarios and no public observations")
    if simulated_as and not as_json:
        rows = [(scenario, f"{share:.0%}") for scenario, share in adopted.baseline.items()]
        table(("SCENARIO", "SUCCESS"), rows)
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

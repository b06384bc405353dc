"""covey policy."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.setup import server
from covey.cli.shared.derived import add_commands, printer
from covey.cli.shared.options import Episodes, Json, OutFile, OutFolder, Subjects, plugin_options
from covey.cli.shared.output import emit, progress_bars, table, warn
from covey.cli.shared.signing import PassphraseFile, new_passphrase
from covey.cli.shared.target import local_only
from covey.core.onnx_import import ImportedPolicy, import_policy
from covey.core.policy.contract import PolicyContract
from covey.core.system.files import check, read_toml
from covey.core.system.plugins import Choice
from covey.server.api.operations import policies

app = typer.Typer()


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(metavar="FILE.onnx")],
    out: OutFolder,
    hz: Annotated[float, typer.Option(help="The policy's control rate.")] = 50.0,
    contract: Annotated[
        Path | None, typer.Option(metavar="FILE.toml", help="Give it this contract now.")
    ] = None,
    signature: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Says what the graph's names and shapes do not."),
    ] = None,
    execute: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Steps of each chunk to execute. [default: all]"),
    ] = None,
    ensemble: Annotated[
        float | None,
        typer.Option(metavar="C", help="Average overlapping chunks. ACT's coefficient is 0.01."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show how an ONNX export will run and what of it can train, and write it as one file."""
    imported = import_policy(
        file, out, hz, contract=contract, signature=signature, execute=execute, ensemble=ensemble
    )
    warn(*imported.warnings)
    emit(
        as_json,
        imported,
        [*_how_it_runs(imported), *_what_trains(imported), ("Policy", imported.policy)],
    )


@app.command("from-lerobot")
def from_lerobot(
    checkpoint: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="Its folder.")],
    python: Annotated[
        Path, typer.Option(metavar="PATH", help="Of an environment with lerobot and onnx.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.onnx", help="A new file.")],
    dataset: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Gives the robot's type, its joints' names and the rate."),
    ] = None,
    hz: Annotated[
        float | None, typer.Option(help="The control rate, if there is no dataset.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Export a LeRobot ACT checkpoint to one ONNX file, and check it against lerobot."""
    from covey.core.importing.lerobot.act import export_checkpoint

    exported = export_checkpoint(checkpoint, out, python, dataset=dataset, control_hz=hz)
    warn(*exported.warnings)
    contract, signature = exported.contract, exported.signature
    use = f"of which {signature.execute} are executed"
    if signature.ensemble is not None:
        use = f"ensembled with {signature.ensemble:g}"
    rows: list[tuple[str, object]] = [
        ("Robot", f"{contract.hardware}, at {contract.control_hz:g} Hz"),
        *(("Input", f"{tensor.name} {list(tensor.shape[1:])}") for tensor in signature.inputs),
        ("Action", f"a chunk of {exported.chunk} by {len(contract.actuators)} values, {use}"),
        ("Largest error", f"{exported.max_error:.1e}, between lerobot and this file"),
        ("Policy", str(exported.policy)),
    ]
    emit(as_json, exported, rows)


def _how_it_runs(imported: ImportedPolicy) -> Iterator[tuple[str, str]]:
    signature = imported.signature
    for tensor in signature.inputs:
        reads = ", ".join(tensor.reads)
        if set(tensor.reads) & set(imported.cameras):
            reads = f"the camera {reads}, as {tensor.layout} from 0 to {tensor.white:g}"
        yield "Input", f"{tensor.name} {list(tensor.shape)} reads {reads}"
    for state in signature.state:
        yield "State", f"{state.input} {list(state.shape)} comes from {state.output}"
    action = f"{imported.outputs} values"
    if imported.discrete:
        action = f"one of {imported.outputs} choices"
    elif signature.ensemble is not None:
        action = f"a chunk of {imported.chunk} by {action}, ensembled with {signature.ensemble:g}"
    elif imported.chunk > 1:
        executed = signature.execute or "all"
        action = f"a chunk of {imported.chunk} by {action}, of which {executed} are executed"
    yield "Action", f"{signature.action} gives {action}"


def _what_trains(imported: ImportedPolicy) -> Iterator[tuple[str, str]]:
    if imported.cannot_train:
        yield "Trains", f"nothing: {imported.cannot_train}"
        return
    for name, shape in imported.trainable.items():
        yield "Trains", f"{name} {list(shape)}"
    yield "Largest error", f"{imported.max_error:.1e}, between training and onnxruntime"


@app.command()
def build(
    factory: Annotated[str, typer.Argument(metavar="NAME", help="Its entry point's name.")],
    contract: Annotated[Path, typer.Option(metavar="FILE.toml", help="The robot's contract.")],
    out: OutFile,
    option: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="For the factory, as in TOML.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME", help="observation or a camera. By default all."),
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(metavar="FILE", exists=True, dir_okay=False, help="A safetensors state dict."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write the first ONNX file of an installed torch module."""
    from covey.core.learning.first_file import build_policy  # it loads torch

    choice = check(Choice, plugin_options(option or []) | {"name": factory}, "the factory")
    robot = read_toml(PolicyContract, contract)
    built = build_policy(choice, robot, out, inputs=inputs or (), weights=weights)
    rows = {
        "Takes": ", ".join(built.inputs),
        "Actions at a time": built.chunk,
        "Weights that train": f"{built.trained_parameters:,}",
        "Policy": built.policy,
    }
    emit(as_json, built, rows)


@app.command()
@local_only("it makes a new fleet directory")
def adopt(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An ONNX file, as exported.")],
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
        typer.Option(min=1, max=10_000, help="In each scenario; later at least 32. [default: 60]"),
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


def _unproven(exported: policies.ExportedPolicy) -> Iterator[str]:
    if exported.standing in ("shadow only", "overridden"):
        yield f"release {exported.version} did not pass its gates ({exported.standing})"


printer(policies.export_policy, warnings=_unproven)
add_commands(app, "policy", policies)

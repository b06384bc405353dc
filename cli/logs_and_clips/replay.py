"""covey replay."""

import re
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import fleet_command
from covey.cli.shared.output import Rows, emit, progress_bars, warn
from covey.core.errors import InputError
from covey.core.release_file.bundle import read_policy
from covey.core.system.files import refuse_existing, write_atomically
from covey.server.api.operations.simulation import PolicyFile, ReplayOptions, replay_clip, replayed
from covey.server.clips import data_engine
from covey.simulation import inquest
from covey.simulation.backends.choice import MUJOCO
from covey.simulation.loading import load_robot


@fleet_command
def replay(
    client: ApiClient,
    name: Annotated[
        str, typer.Argument(metavar="CLIP", help="A file, or the hash of one of the fleet's clips.")
    ],
    options: ReplayOptions,
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Would this ONNX policy have fallen here?")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report with plots.")
    ] = None,
    robot: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="Of a file. [default: the fleet directory's, or quadruped]"
        ),
    ] = None,
) -> None:
    """Replay a clip in simulation, and fit the physics that gives its motion."""
    is_stored = not Path(name).exists() and re.fullmatch(r"([\w.-]+/)?[0-9a-fA-F]{4,64}", name)
    if is_stored and robot:
        raise InputError("--robot goes with a file; a fleet's clips are of its own robot")
    if out:
        refuse_existing(out)
    file = PolicyFile(name=str(policy), onnx=read_policy(policy)) if policy else None
    if is_stored:
        result = client(replay_clip, **dict(options), name=name, policy=file, report=bool(out))
    else:
        if robot is None and (fleet := client.fleet_if_any):
            kind, usual = data_engine.simulated(fleet), fleet.settings.simulator
        else:
            kind, usual = load_robot(robot or "quadruped"), MUJOCO
        candidate = file.for_robot(kind) if file else None
        backend, clip = options.over(usual), inquest.read_clip(Path(name), kind)
        with progress_bars() as progress:
            result = replayed(kind, clip, candidate, options.seed, backend, bool(out), progress)
    if out and result.report:
        write_atomically(out, result.report.encode(), private=True)
    warn(*result.inquest.warnings)
    rows: Rows = [*result.inquest.sentences()]
    fit = result.inquest.fit
    for key, value in fit.conditions.items():
        rows.append((key, "cannot be determined" if key in fit.undetermined else f"{value:.3f}"))
    if out:
        rows.append(("Report", out))
    emit(client.as_json, result.inquest.summary() | {"report": out}, rows)

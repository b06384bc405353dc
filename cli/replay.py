"""covey replay and covey identify."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import By, FleetFolder, Json, progress_bars, show, tell
from covey.cli.sim import BackendName, Device, IsaacPython, backend_of
from covey.core.errors import InputError


def replay(
    name: Annotated[
        str, typer.Argument(metavar="CLIP", help="A file, or the hash of one of the fleet's clips.")
    ],
    policy: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Would this ONNX policy have fallen here?")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Write a report with plots.")
    ] = None,
    robot: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Of a file. [default: the fleet's, or quadruped]"),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Of the policy's runs.")] = 0,
    backend: BackendName = None,
    python: IsaacPython = None,
    device: Device = None,
    by: By = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Replay a clip in simulation, and fit the physics that gives its motion."""
    from covey.core.system.files import refuse_existing, write_atomically
    from covey.simulation import inquest, validation
    from covey.simulation.loading import load_robot

    stored = not Path(name).exists() and re.fullmatch(r"([\w.-]+/)?[0-9a-fA-F]{4,64}", name)
    if stored and robot:
        raise InputError("--robot goes with a file; a fleet's clips are of its own robot")
    if out:
        refuse_existing(out)
    if stored or (robot is None and (fleet / "fleet.toml").exists()):
        from covey.server.api.caller import Caller
        from covey.server.clips import data_engine, replays
        from covey.server.fleet import Fleet

        server = Fleet(fleet)
        kind, usual = data_engine.simulated(server), server.settings.simulator
    else:
        kind, usual = load_robot(robot or "quadruped"), None
    simulator = backend_of(backend, python, device, usual)
    candidate = validation.checked(kind, policy.read_bytes(), policy) if policy else None
    if stored:
        clip = replays.view(
            server, name, by=Caller(server).person_or_login(by), reported=out is not None
        )
    else:
        clip = inquest.read_clip(Path(name), kind)
    with progress_bars() as progress:
        found = inquest.hold(kind, clip, candidate, seed=seed, backend=simulator, progress=progress)
    if out:
        from covey.lab import replay_report

        write_atomically(
            out, replay_report.page(kind, clip, found, simulator).encode(), private=True
        )
    for warning in found.warnings:
        tell("warning", warning)
    if as_json:
        print(json.dumps(found.summary() | {"report": out and str(out)}))
        return
    fitted = [
        (key, "cannot be determined" if key in found.fit.undetermined else f"{value:.3f}")
        for key, value in found.fit.conditions.items()
    ]
    show([*found.sentences(), *fitted, *([("Report", out)] if out else [])])


def identify(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="Anything that `covey import` reads.")],
    map_file: Annotated[
        Path | None, typer.Option("--map", metavar="MAP.toml", help="Names the joints' columns.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the gains and the command delay of a robot's joint controllers, from a log."""
    from covey.simulation.actuators import identify_log

    with progress_bars() as progress:
        found = identify_log(log, map_file, progress)
    for warning in found.warnings:
        tell("warning", warning)
    if as_json:
        print(found.model_dump_json())
        return
    fitted, error = found.parameters, found.error
    values = {
        "kp": f"{fitted.kp:.4g} N m/rad",
        "kd": f"{fitted.kd:.3g} N m s/rad",
        "delay_s": f"{fitted.delay_s:g}, to the nearest {found.delay_step_s:g}",
    }
    show(
        [
            *(values | dict.fromkeys(found.undetermined, "cannot be determined")).items(),
            (
                "Held-out error",
                f"{error.after:.2f} N m; {error.without_delay:.2f} with no delay, "
                f"and {error.before:.2f} with no model",
            ),
            ("Rows", f"{found.rows:,}, of which the last third was held out"),
        ]
    )

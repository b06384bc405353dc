"""covey identify."""

from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.options import Json
from covey.cli.shared.output import progress_bars, show, tell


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

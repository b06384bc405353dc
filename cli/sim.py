"""covey sim."""

import json
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import Json, progress_bars, show

app = typer.Typer(help="Work with a simulated robot.", no_args_is_help=True)


@app.command()
def teach(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    robot: Annotated[str, typer.Option(metavar="NAME")] = "quadruped",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 1,
    iterations: Annotated[int, typer.Option(min=1, help="Of PPO.")] = 450,
    as_json: Json = False,
) -> None:
    """Train a robot's stand-in teleoperator and its base policy from scratch."""
    from covey.core.files import claim_folder
    from covey.simulation import teaching
    from covey.simulation.ppo import PpoConfig
    from covey.simulation.robot import load_robot

    kind = load_robot(robot)
    claim_folder(out)
    with progress_bars() as progress:
        teaching.teach(kind, out, seed, PpoConfig(iterations=iterations), progress)
        scores = teaching.examine(kind, out, progress)
    if as_json:
        print(json.dumps({"success": scores}))
    else:
        show(
            (name, ", ".join(f"{site} {share:.0%}" for site, share in each.items()))
            for name, each in scores.items()
        )

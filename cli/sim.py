"""covey sim."""

import json
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.console import Json, RobotFolder, answer, progress_bars, show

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


@app.command()
def walk(
    folder: RobotFolder = Path(),
    episodes: Annotated[int, typer.Option(min=1, max=1000)] = 16,
    robot: Annotated[str, typer.Option(metavar="NAME")] = "quadruped",
    as_json: Json = False,
) -> None:
    """Record simulated episodes in a robot directory, to try a fleet without hardware."""
    from covey.lab import rehearsal

    with progress_bars() as progress:
        site, unaided = rehearsal.walk(folder, episodes, robot, progress)
    text = f"Recorded {episodes} episodes at a site with {site}; {unaided} needed no operator"
    answer(as_json, {"episodes": episodes, "site": site, "unaided": unaided}, text)

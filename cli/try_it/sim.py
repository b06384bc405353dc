"""covey sim."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from covey.cli.shared.options import Json, OutFolder, RobotFolder
from covey.cli.shared.output import emit, print_json, print_line, progress_bars, report_checks, warn
from covey.core.errors import InputError
from covey.core.system.files import claim_folder

app = typer.Typer()


@app.command()
def setup(
    simulator: Annotated[Literal["mujoco", "isaaclab"], typer.Argument(metavar="isaaclab")],
    folder: Annotated[
        Path | None,
        typer.Option(
            "--dir", metavar="DIR", help="[default: COVEY_ISAACLAB, or ~/.cache/covey/isaaclab]"
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Install Isaac Lab for the CPU, in an environment of its own."""
    from covey.simulation.backends.choice import Backend
    from covey.simulation.backends.isaac import install

    if simulator == "mujoco":
        raise InputError("MuJoCo comes with Covey; only isaaclab needs setting up")
    with progress_bars() as progress:
        python = install.setup(folder or install.default_folder(), progress)
    version = Backend(name="isaaclab", python=python).version()
    usage = "--backend isaaclab" + (f" --python {python}" if folder else "")
    text = f"{version} is ready. Use {usage}. Its first run compiles kernels, which takes minutes"
    emit(as_json, {"python": python, "version": version}, text)


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    model: Annotated[Path, typer.Option(metavar="FILE", help="The robot's MJCF or URDF.")],
    configuration: Annotated[
        Path,
        typer.Option(
            "--from",
            metavar="CONFIG",
            help="The deployment YAML of unitree_rl_lab or unitree_rl_gym, or mjlab's ONNX.",
        ),
    ],
    control_hz: Annotated[
        float | None,
        typer.Option(min=1, max=10_000, help="For mjlab, which does not say. [default: 50]"),
    ] = None,
    joints: Annotated[
        str,
        typer.Option(
            metavar="A,B,...", help="The model's joints, in the order that CONFIG counts."
        ),
    ] = "",
    as_json: Json = False,
) -> None:
    """Describe a simulated robot, from its model and its policy's configuration."""
    from covey.simulation.deployments.new_robot import new_robot

    order = joints.replace(",", " ").split()
    robot = new_robot(folder, model, configuration, control_hz=control_hz, joints=order)
    if as_json:
        print_json({"folder": folder, **asdict(robot)})
        return
    print_line(
        f"Wrote {folder}: {robot.actuators} actuators and {robot.observation} observation values, "
        f"at {robot.control_hz:g} Hz. It assumes:"
    )
    for assumption in robot.assumed:
        print_line(f"- {assumption}")
    print_line(f"Try it with `covey sim play POLICY --robot {folder}`")


@app.command()
def check(
    robot: Annotated[str, typer.Argument(metavar="ROBOT", help="A folder, or an installed name.")],
    policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="An ONNX policy to try, in place of the robot's own."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Try a simulated robot, and say what is wrong with it."""
    from covey.simulation.checkup import check_robot

    report_checks(as_json, check_robot(robot, policy), "healthy")


@app.command()
def play(
    policy: Annotated[Path, typer.Argument(metavar="POLICY", help="An ONNX file, as exported.")],
    robot: Annotated[str, typer.Option(metavar="NAME", help="Or a folder.")] = "quadruped",
    episodes: Annotated[int, typer.Option(min=1, max=10_000)] = 20,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 0,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="By default the nominal scenario.")
    ] = None,
    video: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A new .mp4 or .gif, of the first episode."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Run a policy on a simulated robot, and say how it did."""
    from covey.simulation.loading import load_robot
    from covey.simulation.play import play

    kind = load_robot(robot)
    with progress_bars() as progress:
        result = play(
            policy,
            kind,
            episodes=episodes,
            seed=seed,
            site=site,
            video_file=video,
            progress=progress,
        )
    warn(*result.warnings)
    played = "1 episode" if episodes == 1 else f"{episodes} episodes"
    rows = {"Success": f"{result.success:.0%} of {played}", "Falls": str(result.falls)}
    if result.distance_m is not None:
        rows["Distance"] = f"{result.distance_m:.2f} m an episode"
    if video:
        rows["Video"] = str(video)
    emit(as_json, asdict(result), rows)


@app.command()
def teach(
    out: OutFolder,
    robot: Annotated[str, typer.Option(metavar="NAME", help="Or a folder.")] = "quadruped",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1)] = 1,
    iterations: Annotated[int, typer.Option(min=1, help="Of PPO.")] = 450,
    as_json: Json = False,
) -> None:
    """Train a robot's stand-in teleoperator and its base policy from scratch."""
    from covey.simulation.loading import load_robot
    from covey.simulation.training import teaching
    from covey.simulation.training.ppo import PpoConfig

    kind = load_robot(robot)
    claim_folder(out)
    with progress_bars() as progress:
        teaching.teach(kind, out, seed, PpoConfig(iterations=iterations), progress)
        scores = teaching.examine(kind, out, progress)
    rows = {
        name: ", ".join(f"{site} {share:.0%}" for site, share in by_site.items())
        for name, by_site in scores.items()
    }
    emit(as_json, {"success": scores}, rows)


@app.command()
def walk(
    folder: RobotFolder = Path(),
    episodes: Annotated[int, typer.Option(min=1, max=1000)] = 16,
    robot: Annotated[str, typer.Option(metavar="NAME", help="Or a folder.")] = "quadruped",
    exploration: Annotated[
        float, typer.Option(min=0, max=10, help="Noise on the actions, for the task awr.")
    ] = 0.0,
    as_json: Json = False,
) -> None:
    """Record simulated episodes in a robot directory, to try a fleet without hardware."""
    from covey.lab import synthetic_episodes

    with progress_bars() as progress:
        site, succeeded, unaided = synthetic_episodes.walk(
            folder, episodes, robot, progress, exploration
        )
    text = (
        f"Recorded {episodes} episodes at the site {site}; "
        f"{succeeded} succeeded, and {unaided} needed no operator"
    )
    emit(
        as_json,
        {"episodes": episodes, "site": site, "succeeded": succeeded, "unaided": unaided},
        text,
    )

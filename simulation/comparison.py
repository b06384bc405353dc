"""Validate one policy file against another, on a simulated robot and with no fleet."""

from collections.abc import Sequence
from pathlib import Path

from covey.core.onnx_import import for_contract
from covey.core.release_file.bundle import read_policy
from covey.core.system.progress import Progress
from covey.simulation import validation
from covey.simulation.backends.choice import Backend
from covey.simulation.backends.parallel import ParallelMap
from covey.simulation.evidence import suites
from covey.simulation.evidence.settings import ValidationSettings, read_table
from covey.simulation.loading import load_robot


def compare_files(
    robot_name: str,
    candidate: Path,
    current: Path | None,
    *,
    settings: Path | None,
    scenarios: Sequence[Path],
    episodes: int | None,
    seed: int,
    backend: Backend,
    map_: ParallelMap,
    progress: Progress,
) -> validation.ValidationResult:
    """`current` is by default the robot's base policy. `settings` has a [validation] table."""
    robot = load_robot(robot_name)

    def read(path: Path) -> bytes:
        onnx = for_contract(robot.contract, read_policy(path), path)
        validation.checked(robot, onnx, path)
        return onnx

    new = read(candidate)
    if current is None:
        from covey.simulation.training.teaching import base_policy  # it loads torch

        current = base_policy(robot)
    limits = read_table(settings) if settings else ValidationSettings()
    return validation.validate(
        robot,
        new,
        read(current),
        settings=limits.with_episodes(episodes),
        seed=seed,
        scenarios=suites.read(robot, [*limits.scenarios, *scenarios]),
        backend=backend,
        map_=map_,
        progress=progress,
    )

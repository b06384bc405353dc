"""Open the dataset that a run names, whatever its format."""

from dataclasses import replace
from pathlib import Path

from covey.core.data.dataset import Dataset, cut
from covey.core.episode import Episode
from covey.core.errors import InputError
from covey.core.importing import episode_table
from covey.core.importing.lerobot import reader
from covey.core.policy.contract import Camera
from covey.core.text import delimited
from covey.lab.simulate.logs import holds_recordings, read_logs
from covey.lab.simulate.settings import SimulatedRun

_TABLE_EPISODE_STEPS = 50


def read_episodes(run: SimulatedRun) -> tuple[Dataset, list[Episode]]:
    settings, path, steps = run.simulation, run.simulation.dataset, run.simulation.episode_steps
    assert path is not None
    if settings.map or settings.contract or holds_recordings(path):
        dataset = read_logs(settings)
    elif file := _only_table(path):
        dataset = episode_table.read_table(file, settings.classes)
        steps = steps or (_TABLE_EPISODE_STEPS if len(dataset.episodes) == 1 else None)
    else:
        dataset, size = reader.read_dataset(path), settings.image_size
        names = [
            name for name in run.configured_task.inputs if name in reader.read_info(path).cameras
        ]
        if cameras := [Camera(name=name, height=size, width=size) for name in names]:
            from covey.core.importing.lerobot.cameras import with_cameras  # it loads FFmpeg

            dataset = with_cameras(dataset, path, cameras)
    if settings.classes and not dataset.classes:
        raise InputError(f"{path}: simulation.classes is only for a table's actions; remove it")
    if dataset.classes and run.privacy and not settings.classes:
        raise InputError(
            f"{path}: its actions are words. The policy names its classes, and no epsilon covers "
            'names that are taken from the data. List the public ones as classes = ["...", "..."] '
            "under [simulation] in a run file, or give --no-privacy"
        )
    episodes = list(dataset.episodes.values())
    warnings = dataset.warnings + dataset.constant_columns()
    if steps:
        episodes = cut(episodes, steps)
        warnings.append(
            f"an episode here is a piece of {steps} steps: privacy covers one piece, "
            "and held-out pieces lie next to trained ones"
        )
    if len(episodes) < 2:
        raise InputError(
            f"{path}: one episode, and it takes two to hold one out; "
            "set simulation.episode_steps to cut it"
        )
    return replace(dataset, warnings=warnings), episodes


def _only_table(path: Path) -> Path | None:
    if path.is_file():
        return path
    tables = [child for child in path.glob("[!.]*") if child.suffix.lower() in delimited.SUFFIXES]
    return tables[0] if len(tables) == 1 and not (path / "meta").exists() else None

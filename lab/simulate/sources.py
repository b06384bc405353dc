"""Open the dataset that a run names, whatever its format, as its policy and its task need it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from covey.core.data.dataset import Dataset, cut
from covey.core.episode import ACTION, Episode
from covey.core.errors import InputError, prefixed
from covey.core.importing import episode_table
from covey.core.importing.lerobot import reader
from covey.core.importing.lerobot.demonstrations import cameras_for, read_demonstrations
from covey.core.onnx_import import own_contract, stated_contract
from covey.core.policy.contract import Camera, DiscreteAction, PolicyContract
from covey.core.policy.spec import MlpSpec
from covey.core.release_file.bundle import read_policy
from covey.core.runtime import PolicyRuntime
from covey.core.task import Imitation
from covey.core.text import delimited
from covey.lab.simulate.logs import holds_recordings, read_logs
from covey.lab.simulate.settings import SimulatedRun

_TABLE_EPISODE_STEPS = 50


@dataclass(frozen=True)
class GivenPolicy:
    """The file that a run starts from."""

    data: bytes
    stated: PolicyContract | None  # the contract of its robot
    shown: PolicyContract | None  # or else what its graph shows of one
    sizes: tuple[int, int] | None  # its inputs and outputs, if it is a plain perceptron

    @classmethod
    def read(cls, path: Path) -> Self:
        data, shown, sizes = read_policy(path), None, None
        stated = stated_contract(data, path)
        with suppress(InputError):  # the dataset's contract may settle what its graph leaves open
            shown = stated or own_contract(data, path)
            header = PolicyRuntime(data).header
            if isinstance(header.architecture, MlpSpec) and not header.signature:
                sizes = header.architecture.inputs, header.architecture.outputs
        return cls(data, stated, shown, sizes)

    @property
    def is_plain_perceptron(self) -> bool:
        """Covey made it, and only the task says what its inputs and outputs mean."""
        return self.sizes is not None


def read_episodes(
    run: SimulatedRun, policy: GivenPolicy | None = None
) -> tuple[Dataset, list[Episode]]:
    settings, path, steps = run.simulation, run.simulation.dataset, run.simulation.episode_steps
    assert path is not None
    graph = policy if policy and not policy.is_plain_perceptron else None
    if settings.map or settings.contract or holds_recordings(path):
        dataset = read_logs(settings, policy.stated if policy else None)
    elif file := _only_table(path):
        dataset = _read_table(file, run, graph.stated if graph else None)
        steps = steps or (_TABLE_EPISODE_STEPS if len(dataset.episodes) == 1 else None)
    elif graph and graph.stated:
        dataset = read_demonstrations(path, graph.stated)
    else:
        dataset = _read_lerobot(path, run, graph.shown if graph else None)
    if settings.classes and not dataset.classes:
        raise InputError(f"{path}: simulation.classes is only for a table's actions; remove it")
    dataset = _with_choices(dataset, run, graph.shown if graph else None)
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


def _read_lerobot(folder: Path, run: SimulatedRun, shown: PolicyContract | None) -> Dataset:
    """With the cameras that an export takes, at its sizes, or else those of the task's inputs."""
    dataset, recorded = reader.read_dataset(folder), reader.read_info(folder).cameras
    names = [name for name in run.configured_task.inputs if name in recorded]
    size = run.simulation.image_size
    height, width = (size, size) if isinstance(size, int) else size
    cameras = [Camera(name=name, height=height, width=width) for name in names]
    if shown and shown.cameras:
        with prefixed(folder):
            cameras = cameras_for(shown.cameras, names or recorded)
    if not cameras:
        return dataset
    from covey.core.importing.lerobot.cameras import with_cameras  # it loads FFmpeg

    return with_cameras(dataset, folder, cameras)


def _read_table(file: Path, run: SimulatedRun, stated: PolicyContract | None) -> Dataset:
    """A table says little of its robot, so it is held only to the sizes of a stated contract."""
    listed = run.simulation.classes
    dataset = episode_table.read_table(file, listed)
    if dataset.classes and stated and stated.choices:
        dataset = episode_table.read_table(file, [choice.name for choice in stated.choices])
        actions = np.array([choice.action for choice in stated.choices], np.float32)
        episodes = {}
        for number, episode in dataset.episodes.items():
            chosen = actions[episode.channels[ACTION][:, 0].astype(int)]
            episodes[number] = replace(episode, channels={**episode.channels, ACTION: chosen})
        names = [actuator.name for actuator in stated.actuators]
        dataset = replace(dataset, episodes=episodes, action_names=names)
    elif dataset.classes and run.privacy and not listed:
        raise InputError(
            f"{run.simulation.dataset}: its actions are words. The policy names its classes, and "
            "no epsilon covers names that are taken from the data. List the public ones as "
            'classes = ["...", "..."] under [simulation] in a run file, or give --no-privacy'
        )
    if not stated:
        return dataset
    sizes = len(dataset.state_names), len(dataset.action_names)
    if stated.cameras or sizes != (stated.observation_size, len(stated.actuators)):
        raise InputError(
            f"{file}: its states and actions have {sizes[0]} and {sizes[1]} values, and the policy "
            f"needs {stated.observation_size} and {len(stated.actuators)}, with "
            f"{len(stated.cameras)} cameras; use a dataset of that robot"
        )
    return replace(dataset, given_contract=stated)


def _with_choices(dataset: Dataset, run: SimulatedRun, shown: PolicyContract | None) -> Dataset:
    """Where the action is a class, the contract lists a choice for each."""
    task, contract = run.configured_task, dataset.contract
    if contract.choices:
        return dataset
    names = dataset.classes
    if not names and task.discrete:
        names = [str(number) for number in range(task.outputs(len(contract.actuators)))]
    elif not names and shown:
        names = [choice.name for choice in shown.choices]
    numbered = [(number,) for number in range(len(names))]
    actions = task.choices if isinstance(task, Imitation) and task.choices else numbered
    if len(names) < 2 or {len(action) for action in actions} != {len(contract.actuators)}:
        return dataset
    pairs = zip(names, actions, strict=False)
    choices = tuple(DiscreteAction(name=name, action=action) for name, action in pairs)
    return replace(dataset, given_contract=contract.model_copy(update={"choices": choices}))


def _only_table(path: Path) -> Path | None:
    if path.is_file():
        return path
    tables = [child for child in path.glob("[!.]*") if child.suffix.lower() in delimited.SUFFIXES]
    return tables[0] if len(tables) == 1 and not (path / "meta").exists() else None

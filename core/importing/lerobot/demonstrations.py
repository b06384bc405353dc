"""Read a LeRobot dataset as demonstrations for one policy."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from covey.core.data.columns import camera_named, match
from covey.core.data.dataset import Dataset
from covey.core.episode import ACTION, OBSERVATION, Episode, Origin
from covey.core.errors import InputError, prefixed
from covey.core.importing.lerobot import reader
from covey.core.policy.contract import Camera, PolicyContract


def read_demonstrations(folder: Path, contract: PolicyContract | None = None) -> Dataset:
    """Read a LeRobot v2 or v3 dataset, with every episode marked as a demonstration.

    With a contract, the robot's type, the rate and the joints' names are checked against it, and
    the episodes hold its observations and actions, in its order, and its cameras' pictures.
    InputError says what does not fit.
    """
    dataset = reader.read_dataset(folder)
    if contract is None:
        return dataset
    with prefixed(folder):
        matched = match(dataset.columns, contract)
    if contract.cameras:
        from covey.core.importing.lerobot.cameras import with_cameras  # it loads FFmpeg

        dataset = with_cameras(dataset, folder, contract.cameras)

    episodes = {}
    for number, episode in dataset.episodes.items():
        converted = {
            OBSERVATION: matched.observations(episode.channels[OBSERVATION]),
            ACTION: matched.actions(episode.channels[ACTION]),
        }
        header = episode.header.model_copy(update={"origin": Origin(source=episode.id)})
        episodes[number] = Episode(header, {**episode.channels, **converted})
    state_names = [dataset.state_names[column] for column in matched.state_order]
    if matched.builds_terms:
        state_names = [
            state_names[column]
            for term in contract.observation
            for frame in term.frames
            for column in frame.columns or range(len(state_names))
        ]
    return replace(
        dataset,
        hardware=contract.hardware,
        control_hz=contract.control_hz,
        state_names=state_names,
        action_names=[actuator.name for actuator in contract.actuators],
        episodes=episodes,
        warnings=dataset.warnings + matched.warnings,
        given_contract=contract,
    )


def cameras_for(taken: Sequence[Camera], recorded: Sequence[str]) -> list[Camera]:
    """The dataset's cameras for an export's picture inputs, at the sizes of those inputs.

    They are paired by name, unless there is only one of each. InputError if that fails.
    """
    if len(taken) == len(recorded) == 1:
        return [taken[0].model_copy(update={"name": recorded[0]})]
    return [
        camera.model_copy(update={"name": camera_named(camera.name, recorded)}) for camera in taken
    ]


def choose_episodes(dataset: Dataset, numbers: str) -> Dataset:
    """Keep the episodes that a list such as "0-6,9" names. InputError if one is not there."""
    chosen: set[int] = set()
    for part in numbers.split(","):
        span = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not span or int(span[1]) > int(span[2] or span[1]):
            raise InputError(f"episodes {numbers!r}: give numbers and rising ranges, as in 0-6,9")
        for number in range(int(span[1]), int(span[2] or span[1]) + 1):
            if number not in dataset.episodes:
                raise InputError(
                    f"the dataset has no episode {number}; its {len(dataset.episodes):,} are "
                    f"numbered from {min(dataset.episodes)} to {max(dataset.episodes)}"
                )
            chosen.add(number)
    return replace(
        dataset, episodes={number: dataset.episodes[number] for number in sorted(chosen)}
    )

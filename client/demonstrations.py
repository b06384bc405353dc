"""Put a LeRobot dataset on a robot, as demonstrations to train on.

Such episodes have no dates. Consent is judged at the moment of the import, and they expire from
that moment. For erasures, restrictions and holds they may be from any time.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

from covey.client import restraints
from covey.client.directory import RobotDirectory, State
from covey.client.episodes import EpisodeStore, Log
from covey.client.retention import DAYS
from covey.client.slots import Slots
from covey.core.clock import Clock, SystemClock
from covey.core.consent import Purpose
from covey.core.data.demonstrations import choose_episodes, read_demonstrations
from covey.core.episode import Episode
from covey.core.errors import InputError, RefusedError
from covey.core.files import remove
from covey.core.lerobot import FRAME, is_dataset
from covey.core.progress import Progress, silent
from covey.core.values import Value


class Imported(Value):
    added: int
    already_there: int
    trainable: int  # of both, those that consent allows training on now, budget aside
    keep_days: int
    warnings: tuple[str, ...]


def import_demonstrations(
    dataset: Path,
    robot_directory: Path,
    *,
    episodes: str | None = None,
    clock: Clock | None = None,
    progress: Progress = silent,
) -> Imported:
    """Copy a LeRobot dataset's episodes onto a robot. Its service may be running.

    `episodes` chooses some by number, as in "0-6,9". An episode is known by its content, so a
    second import neither doubles it nor renews its privacy budget. Raises InputError if the dataset
    does not fit the installed policy's contract, and RefusedError without consent to `record`.
    """
    clock = clock or SystemClock()
    directory = RobotDirectory(robot_directory, clock=clock)
    _require_consent(directory.state)
    slots, store = Slots(directory.policies), EpisodeStore(directory)
    if slots.active is None:
        raise RefusedError(
            "the robot has no release to check the dataset against; see `covey robot status`"
        )
    found = read_demonstrations(dataset, slots.runtime().header.contract)
    if episodes is not None:
        found = choose_episodes(found, episodes)

    chosen = list(found.episodes.values())
    ids = {episode.id for episode in chosen}
    added = store_demonstrations(directory, chosen, clock, progress)
    state = directory.state
    _require_consent(state)  # it may have ended while the dataset was read

    warnings = list(found.warnings)
    if repeats := len(chosen) - len(ids):
        warnings.append(f"left out {repeats} episodes that repeat another")
    trainable = len(ids & {log.id for log in store.usable_logs()})
    if Purpose.TRAIN not in state.consent:
        trainable = 0
        warnings.append("there is no consent to train; once there is, import the dataset again")
    elif trainable < len(ids):
        warnings.append(
            f"{len(ids) - trainable} of them cannot be trained on now, because of a legal hold, "
            "a restriction, or a gap in consent when the robot recorded them"
        )
    return Imported(
        added=added,
        already_there=len(ids) - added,
        trainable=trainable,
        keep_days=directory.settings.logs.keep_days,
        warnings=tuple(warnings),
    )


def store_demonstrations(
    directory: RobotDirectory,
    episodes: Sequence[Episode],
    clock: Clock,
    progress: Progress = silent,
) -> int:
    """Keep a dataset's episodes on a robot, and say how many were new to it."""
    # A clock that is a little slow must not place the import before the consent that allowed it.
    received = max([clock.now(), *directory.state.granted.values()])
    _drop_outdated_copies(directory, {episode.id for episode in episodes})
    stored = (_as_stored(episode, received) for episode in episodes)
    return EpisodeStore(directory).record(*stored, progress=progress)


def check_destination(log: Path, out: Path) -> list[str]:
    """Refuse to make a dataset one of a robot's daily packages, and warn for any other log."""
    days = out.resolve().parent
    if days.name != DAYS or not (days.parent / "robot.toml").is_file():
        return []
    if is_dataset(log):
        raise InputError(
            f"{out}: a robot takes only dated recordings there, and a LeRobot dataset has no "
            f"dates; run `covey robot import {log} --dir {days.parent}`"
        )
    return [
        "from a daily package the robot keeps only episodes that are dated after its consent to "
        "record; put a log without dates in the folder that logs.watch names"
    ]


def _require_consent(state: State) -> None:
    if Purpose.RECORD not in state.consent:
        raise RefusedError(
            "the robot has no consent to record; grant it with `covey consent grant`, and let "
            "`covey robot run` check in"
        )


def _as_stored(episode: Episode, received: datetime) -> Episode:
    channels = {name: rows for name, rows in episode.channels.items() if name != FRAME}
    return replace(
        episode, header=episode.header.model_copy(update={"received": received}), channels=channels
    )


def _drop_outdated_copies(directory: RobotDirectory, ids: set[str]) -> None:
    """Make way for new copies of undated episodes. Their budgets stay as they are.

    A copy goes if it came in a gap of consent, came under an earlier owner, or is not marked as a
    demonstration.
    """
    store = EpisodeStore(directory)
    with store.locked():
        if Purpose.TRAIN not in directory.state.consent or restraints.read(directory).every:
            return
        usable = set(store.usable_logs())
        undated = [log for log in store.logs() if log.id in ids and log.lasted().since is None]
        remove(*(log.path for log in undated if not (log in usable and _is_demonstration(log))))


def _is_demonstration(log: Log) -> bool:
    try:
        return log.read().header.demonstration
    except (InputError, FileNotFoundError):
        return False

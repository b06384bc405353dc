"""Put a LeRobot dataset on a robot, as demonstrations to train on.

Such episodes have no dates. Their importer may state the period in which they were recorded, and
has to if consent has ever had a gap. Without one they may be from any time. They expire from the
moment of the import.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path

from covey.client.directory import RobotDirectory, RobotState
from covey.client.storage import restrictions
from covey.client.storage.episodes import EpisodeStore, StoredEpisode, import_period
from covey.client.storage.retention import DAYS
from covey.client.updates.slots import Slots
from covey.core.episode import Episode
from covey.core.errors import InputError, RefusedError, prefixed
from covey.core.importing.lerobot.demonstrations import choose_episodes, read_demonstrations
from covey.core.importing.lerobot.reader import FRAME, is_dataset
from covey.core.pictures import as_pictures, compressed
from covey.core.policy.contract import Camera
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Period
from covey.core.system.clock import Clock, SystemClock
from covey.core.system.progress import Progress, silent
from covey.core.values import Value

_HOW = "with --since and --until"


class ImportedDemonstrations(Value):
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
    period: Period | None = None,
    clock: Clock | None = None,
    progress: Progress = silent,
) -> ImportedDemonstrations:
    """Copy a LeRobot dataset's episodes onto a robot, and count them. Its service may be running.

    `episodes` chooses some by number, as in "0-6,9". `period` is when they were recorded. An
    episode is known by its source and content, so a second import neither doubles it nor renews its
    privacy budget. Raises `InputError` if the dataset does not fit the installed policy's contract
    or needs a period, and `RefusedError` without consent to `record`.

        import_demonstrations(Path("demos"), Path("/var/lib/covey"), episodes="0-6,9").added
    """
    clock = clock or SystemClock()
    directory = RobotDirectory(robot_directory, clock=clock)
    _require_consent(directory.state)
    slots, store = Slots(directory.policies), EpisodeStore(directory)
    if (active := slots.active) is None:
        raise RefusedError(
            "the robot has no release to check the dataset against; see `covey robot status`"
        )
    with prefixed(dataset):
        import_period(directory.state, period, _now(directory, clock), _HOW)
    imported = read_demonstrations(dataset, active.contract)
    if episodes is not None:
        imported = choose_episodes(imported, episodes)

    chosen = list(imported.episodes.values())
    ids = {episode.id for episode in chosen}
    added = store_demonstrations(directory, chosen, clock, progress, period=period)
    state = directory.state
    _require_consent(state)  # it may have ended while the dataset was read

    warnings = list(imported.warnings)
    if repeats := len(chosen) - len(ids):
        warnings.append(f"left out {repeats} episodes that repeat another")
    stored = ids & {log.id for log in store.logs()}
    if copies := len(ids) - len(stored):
        warnings.append(
            f"left out {copies} episodes that the robot has had with other rounding, or under "
            "another contract"
        )
    trainable = len(ids & {log.id for log in store.usable_logs()})
    if Purpose.TRAIN not in state.consent:
        trainable = 0
        warnings.append("there is no consent to train")
    elif trainable < len(stored):
        warnings.append(
            f"{len(stored) - trainable} of them cannot be trained on now, because of a legal hold, "
            "a restriction, or a gap in consent when they may have been recorded"
        )
    return ImportedDemonstrations(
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
    *,
    period: Period | None = None,
) -> int:
    """Keep a dataset's episodes on a robot, and say how many were new to it."""
    received = _now(directory, clock)
    period = import_period(directory.state, period, received, _HOW)
    _drop_outdated_copies(directory, {episode.id: episode for episode in episodes}, period)
    store = EpisodeStore(directory)
    if not any(map(_cameras, episodes)):
        stored = [_as_stored(episode, received, period) for episode in episodes]
        return store.take_in(stored, progress=progress)
    # Decoding video is slow, so it is not done under the store's lock, which an erasure needs.
    known, added = {log.id for log in store.logs()}, 0
    for done, episode in enumerate(episodes, start=1):
        if episode.id not in known:
            added += store.take_in([_as_stored(episode, received, period)])
        progress("Storing episodes", done, len(episodes))
    return added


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


def _require_consent(state: RobotState) -> None:
    if Purpose.RECORD not in state.consent:
        raise RefusedError(
            "the robot has no consent to record; grant it with `covey consent grant`, and let "
            "`covey robot run` check in"
        )


def _now(directory: RobotDirectory, clock: Clock) -> datetime:
    """A slightly slow clock must not place the import before the consent that allowed it."""
    return max([clock.now(), *directory.state.granted.values()])


def _as_stored(episode: Episode, received: datetime, period: Period | None) -> Episode:
    channels = {name: compressed(rows) for name, rows in episode.channels.items() if name != FRAME}
    header = episode.header
    if not header.is_dated:
        header = header.model_copy(update={"received": received, "period": period})
    return Episode(header, channels)


def _cameras(episode: Episode) -> set[Camera]:
    channels = map(as_pictures, episode.channels.values())
    return {pictures.camera for pictures in channels if pictures is not None}


def _drop_outdated_copies(
    directory: RobotDirectory, new: Mapping[str, Episode], period: Period | None
) -> None:
    """Make way for new copies of undated episodes. Their budgets stay as they are.

    A copy goes if it is damaged, came under an earlier owner, is not marked as a demonstration, or
    lacks the period that is now stated, or the pictures that now come with it.
    """

    def is_outdated(log: StoredEpisode) -> bool:
        try:
            copy = log.read()
        except (InputError, FileNotFoundError):
            return True
        header, lacks_pictures = copy.header, _cameras(new[log.id]) - _cameras(copy)
        is_restated = period is not None and header.period != period
        is_inherited = log.number <= state.inherited
        lacks_something = is_restated or bool(lacks_pictures) or not header.demonstration
        return not header.is_dated and (lacks_something or is_inherited)

    store, state = EpisodeStore(directory), directory.state
    with store.locked():
        kept = restrictions.read(directory)
        copies = (log for log in store.logs() if log.id in new and not log.is_under(kept))
        store.discard(list(filter(is_outdated, copies)))

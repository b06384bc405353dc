"""Add, list, read and remove a fleet's public datasets.

Each episode is an object, under a key of its own. `catalogue` has the rules of their use.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import count
from pathlib import Path

import numpy as np
from sqlalchemy import Connection

from covey.compliance.ledger.log import Ledger
from covey.compliance.requests import spellings
from covey.core.episode import ACTION, OBSERVATION, Episode, pack, unpack_episode
from covey.core.errors import InputError, RefusedError, Remedy, see
from covey.core.importing.lerobot.demonstrations import choose_episodes, read_demonstrations
from covey.core.policy.contract import PolicyContract
from covey.core.system.files import check
from covey.core.system.progress import Progress, silent
from covey.core.text.names import short_list
from covey.core.values import Label, Name, Value
from covey.server.clips import encrypted_objects
from covey.server.fleet import Fleet
from covey.server.public import catalogue, lineage
from covey.server.public.catalogue import EpisodeEntry, Permissions
from covey.server.storage import erasure_rules
from covey.server.storage.tables.public import public_episodes
from covey.server.storage.vault import ErasedError

MAX_EPISODES = 2_000  # in all of a fleet's datasets
MAX_VALUES = 2**27  # of observations and actions: 512 MiB, which every use holds in memory
MAX_PIXELS = 2**32  # about 2 GiB as JPEG, which is how every use holds them


@dataclass(frozen=True)
class PublicEpisodes:
    train: list[Episode]
    test: list[Episode]


@dataclass(frozen=True, kw_only=True)
class NewDataset:
    """Episodes that `prepare` has checked, and that no fleet holds yet."""

    contract: PolicyContract
    episodes: dict[int, Episode]  # by their number in the source
    source: str  # for messages, and for a name if none is given
    name: str | None
    subjects: tuple[str, ...]
    test: bool
    warnings: tuple[str, ...]

    @property
    def ids(self) -> list[str]:
        return [episode.id for episode in self.episodes.values()]


class PublicDataset(Value):
    name: str
    episodes: int
    steps: int
    test: bool
    added: date
    subjects: tuple[str, ...]
    obstacle: str | None  # why it may not be used now


class _Names(Value):
    name: Name | None
    subject: tuple[Label, ...]


def prepare(
    source: Path | Sequence[Episode],
    contract: PolicyContract | None = None,
    *,
    name: str | None = None,
    episodes: str | Collection[int] | None = None,
    subjects: Sequence[str] = (),
    test: bool = False,
) -> NewDataset:
    """Read and check demonstrations, and return them for `init` to found a fleet on.

    `source` is a LeRobot folder, which gives the contract if there is none, or episodes in memory.
    `episodes` picks some of a folder's, by their numbers or by a list such as "0-4,9". `subjects`
    are the people whose demonstrations they are. A `test` set is kept out of all fitting. Raises
    `InputError` if there are no episodes, or they do not fit the contract.

        init(Path("my-fleet"), dataset=prepare(Path("demos"), episodes="0-4", subjects=["ada"]))
    """
    check(_Names, {"name": name, "subject": subjects}, "the options")
    if isinstance(source, Path):
        dataset = read_demonstrations(source, contract)
        if episodes is not None:
            numbers = episodes if isinstance(episodes, str) else ",".join(map(str, episodes))
            dataset = choose_episodes(dataset, numbers)
        contract, all_episodes = dataset.contract, dataset.episodes
        warnings = list(dataset.warnings)
        label = str(source.absolute())
    elif contract is None or episodes is not None:
        raise InputError("episodes in memory need a contract, and cannot be picked by number")
    else:
        all_episodes, warnings, label = dict(enumerate(source)), [], "episodes"
    if not subjects:
        warnings.append(
            "no --subject is named, so no erasure request will find these episodes or the policies "
            "that they shape"
        )

    chosen, first_numbers = {}, dict[str, int]()
    for number, episode in all_episodes.items():
        _check_episode(episode, contract, f"{label}: episode {number}")
        first = first_numbers.setdefault(episode.id, number)
        if first == number:
            chosen[number] = episode
        else:
            warnings.append(f"episode {number} is a copy of episode {first}, and is left out")
    if not chosen:
        raise InputError(f"{label}: there are no episodes to add")
    new = NewDataset(
        contract=contract,
        episodes=chosen,
        source=label,
        name=name,
        subjects=tuple(sorted(set(subjects))),
        test=test,
        warnings=tuple(warnings),
    )
    _check_size(new, [])
    return new


def add(
    fleet: Fleet,
    source: Path | Sequence[Episode],
    *,
    name: str | None = None,
    episodes: str | Collection[int] | None = None,
    subjects: Sequence[str] = (),
    test: bool = False,
) -> PublicDataset:
    """Store demonstrations in a fleet as a public dataset, and describe it. See `prepare`.

    Also raises `InputError` if the name is taken, or the fleet already holds one of the episodes.

        add(fleet, Path("demos"), name="held-out", episodes="5-9", subjects=["ada"], test=True)
    """
    new = prepare(
        source, fleet.contract, name=name, episodes=episodes, subjects=subjects, test=test
    )
    return store(fleet, new)


def store(fleet: Fleet, new: NewDataset, progress: Progress = silent) -> PublicDataset:
    """Encrypt and hold all of a prepared dataset, or none of it."""
    if new.contract.differences(fleet.contract):
        raise InputError(f"{new.source}: it was read for another contract than the fleet's")
    with fleet.reading() as connection:
        new = replace(new, subjects=tuple(sorted(spellings.of_all(connection, new.subjects))))
        _check_admissible(fleet, connection, new)
    names = [f"{erasure_rules.PUBLIC}/{episode.id}" for episode in new.episodes.values()]
    with encrypted_objects.claimed(fleet, names):
        staged = []
        for name, episode in zip(names, new.episodes.values(), strict=True):
            data = pack(episode.header, episode.channels)
            staged.append(encrypted_objects.stage(fleet, name, data))
            progress("Storing episodes", len(staged), len(names))
        with encrypted_objects.keys_ahead(fleet, staged), fleet.transaction() as ledger:
            return _insert(fleet, ledger, new, staged)


def _check_admissible(fleet: Fleet, connection: Connection, new: NewDataset) -> str:
    """Refuse a dataset that may not be held now, or give the name that it gets."""
    if obstacle := Permissions(connection, fleet.clock.now()).obstacle(new.subjects):
        raise RefusedError(f"{obstacle}", see("consent show"))
    held = catalogue.listed(connection)
    _check_new(connection, new, held)
    _check_size(new, held)
    return _free_name(new, {episode.dataset for episode in held})


def _insert(
    fleet: Fleet, ledger: Ledger, new: NewDataset, staged: Sequence[encrypted_objects.Staged]
) -> PublicDataset:
    connection, today = ledger.connection, fleet.clock.now().date()
    name = _check_admissible(fleet, connection, new)
    shared = {"dataset": name, "test": new.test, "added": today, "subjects": new.subjects}
    for stored, (number, episode) in zip(staged, new.episodes.items(), strict=True):
        encrypted_objects.keep(fleet, connection, stored, ())
        steps = len(episode.channels[ACTION])
        row = {"id": episode.id, "holding": stored.name, "number": number, "steps": steps}
        connection.execute(public_episodes.insert(), row | shared)
    lineage.attribute_to(connection, new.ids, new.subjects)
    (added,) = (summary for summary in listed(fleet, connection) if summary.name == name)
    _record(ledger, "public.added", added.subjects, name, added.episodes, test=added.test)
    return added


def listed(fleet: Fleet, connection: Connection) -> list[PublicDataset]:
    """Describe each public dataset. Its `obstacle` says why it may not be used now, if it may not.

    with fleet.reading() as connection:
        names = [dataset.name for dataset in listed(fleet, connection)]
    """
    permissions = Permissions(connection, fleet.clock.now())
    return [
        PublicDataset(
            name=name,
            episodes=len(episodes),
            steps=sum(episode.steps for episode in episodes),
            test=episodes[0].test,
            added=episodes[0].added,
            subjects=episodes[0].subjects,
            obstacle=permissions.obstacle(episodes[0].subjects),
        )
        for name, episodes in _by_dataset(catalogue.listed(connection)).items()
    ]


def usable(fleet: Fleet) -> PublicEpisodes:
    """The episodes that may be used now, by dataset and number. Both lists may be empty."""
    with fleet.reading() as connection:
        allowed = catalogue.usable(connection, fleet.clock.now())
    split = PublicEpisodes(train=[], test=[])
    for entry in allowed:
        with suppress(ErasedError):  # it went after the rows were read
            data = encrypted_objects.read(fleet, entry.holding)
            episode = unpack_episode(data, f"public dataset {entry.dataset}")
            (split.test if entry.test else split.train).append(episode)
    return split


def remove(fleet: Fleet, name: str) -> int:
    """Destroy a dataset, in backups too, and return its number of episodes. Its lineage stays.

    Raises `InputError` for an unknown name, and `RefusedError` while a request or a hold keeps it.

        remove(fleet, "held-out")
    """
    with fleet.transaction() as ledger:
        episodes = _by_dataset(catalogue.listed(ledger.connection)).get(name)
        if not episodes:
            raise InputError(f"there is no public dataset {name!r}", see("public list"))
        if Permissions(ledger.connection, fleet.clock.now()).must_be_kept(episodes[0]):
            raise RefusedError(
                f"{name} must be kept while a request or a legal hold restricts its subject",
                Remedy("command", "see {} and {}", ("erasure list", "hold list")),
            )
        _drop(fleet, ledger, episodes, "removed")
    return len(episodes)


def remove_withdrawn(fleet: Fleet) -> None:
    """Destroy the episodes that have lost a subject's consent. None goes for its age."""
    with fleet.reading() as connection:
        if not _withdrawn(fleet, connection):
            return
    with fleet.transaction() as ledger:
        for episodes in _by_dataset(_withdrawn(fleet, ledger.connection)).values():
            _drop(fleet, ledger, episodes, "consent")


def _withdrawn(fleet: Fleet, connection: Connection) -> list[EpisodeEntry]:
    permissions = Permissions(connection, fleet.clock.now())
    return list(filter(permissions.must_be_deleted, catalogue.listed(connection)))


def _drop(fleet: Fleet, ledger: Ledger, episodes: Sequence[EpisodeEntry], cause: str) -> None:
    encrypted_objects.drop(fleet, ledger.connection, [episode.holding for episode in episodes])
    first = episodes[0]
    _record(ledger, "public.removed", first.subjects, first.dataset, len(episodes), cause=cause)


def _record(
    ledger: Ledger, kind: str, subjects: Sequence[str], name: str, episodes: int, **facts: object
) -> None:
    """A dataset's name may say whose it is, so it is filed under its subjects, if it has any."""
    if not subjects:
        ledger.append(kind, dataset=name, episodes=episodes, **facts)
    for subject in subjects:
        ledger.append(kind, subject, dataset=name, episodes=episodes, **facts)


def _by_dataset(episodes: Sequence[EpisodeEntry]) -> dict[str, list[EpisodeEntry]]:
    grouped = defaultdict(list)
    for episode in episodes:
        grouped[episode.dataset].append(episode)
    return dict(grouped)


def _check_episode(episode: Episode, contract: PolicyContract, label: str) -> None:
    steps = len(episode.channels.get(ACTION, ()))
    for name, width in (OBSERVATION, contract.observation_size), (ACTION, len(contract.actuators)):
        values = episode.channels.get(name)
        if values is None or not steps or values.shape != (steps, width):
            raise InputError(f"{label}: its {name} needs {width} values at each step")
        if not np.isfinite(values).all():
            raise InputError(f"{label}: its {name} is not all finite; leave it out with --episodes")
    for camera in contract.cameras:
        values = episode.channels.get(camera.name)
        if values is None or values.shape != (steps, camera.size):
            raise InputError(
                f"{label}: it needs a picture from {camera.name} at each step, as "
                f"[3, {camera.height}, {camera.width}] flattened"
            )


def _check_new(connection: Connection, new: NewDataset, held: Sequence[EpisodeEntry]) -> None:
    numbers = {episode.id: number for number, episode in new.episodes.items()}
    if copies := [episode for episode in held if episode.id in numbers]:
        raise InputError(
            f"{new.source}: the fleet already holds episode "
            f"{_some([numbers[episode.id] for episode in copies])}, in {copies[0].dataset}; "
            "pick others with --episodes"
        )
    if new.test and (used := lineage.used_episodes(connection) & numbers.keys()):
        raise InputError(
            f"{new.source}: episode {_some([numbers[name] for name in used])} went into a policy, "
            "and so cannot test one; pick others with --episodes"
        )


def _check_size(new: NewDataset, held: Sequence[EpisodeEntry]) -> None:
    steps = [len(episode.channels[ACTION]) for episode in new.episodes.values()]
    steps += [episode.steps for episode in held]
    values = sum(steps) * (new.contract.observation_size + len(new.contract.actuators))
    pixels = sum(steps) * sum(camera.size for camera in new.contract.cameras) // 3
    if pixels > MAX_PIXELS:
        raise InputError(
            f"{new.source}: the fleet would hold pictures of {pixels:,} pixels in all, and the "
            f"limit is {MAX_PIXELS:,}; pick fewer with --episodes"
        )
    if len(steps) > MAX_EPISODES or values > MAX_VALUES:
        raise InputError(
            f"{new.source}: the fleet would hold {len(steps):,} public episodes with {values:,} "
            f"values, and the limits are {MAX_EPISODES:,} and {MAX_VALUES:,}; "
            "pick fewer with --episodes"
        )


def _free_name(new: NewDataset, taken: Collection[str]) -> str:
    if new.name in taken:
        raise InputError(f"there is a public dataset {new.name} already; give another --name")
    if new.name:
        return new.name
    stem = re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(new.source).name).strip("_.-")[:56] or "public"
    names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
    return next(name for name in names if name not in taken)


def _some(numbers: Collection[int]) -> str:
    return short_list([str(number) for number in sorted(numbers)], 5)

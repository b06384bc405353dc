"""A dataset from one log, or from a folder of logs."""

from pathlib import Path

import numpy as np

from covey.core.data import episode_builder
from covey.core.data.dataset import MAX_VALUES, Dataset
from covey.core.episode import ACTION, OBSERVATION, OPERATOR, PROPOSED, Episode, pack, read_episode
from covey.core.errors import InputError, prefixed
from covey.core.importing.importer import is_log, is_recording, opened
from covey.core.importing.mapping import read_map
from covey.core.package.reader import Package
from covey.core.policy.contract import Actuator, PolicyContract, Term
from covey.core.system.files import read_toml
from covey.core.system.temporary import temporary_folder
from covey.lab.simulate.settings import Simulation


def holds_recordings(path: Path) -> bool:
    return any(map(is_recording, _logs(path)))


def read_logs(settings: Simulation, of_policy: PolicyContract | None) -> Dataset:
    """The contract is the run's, else its policy's, else made to fit recorded observations."""
    assert settings.dataset is not None
    mapping = read_map(settings.map) if settings.map else None
    contract = read_toml(PolicyContract, settings.contract) if settings.contract else of_policy
    cameras = {camera.name for camera in contract.cameras} if contract else set()
    episodes: dict[str, Episode] = {}
    warnings, room, repeats = [], MAX_VALUES, 0
    unseen = 0
    for log in _logs(settings.dataset):
        with opened(log, mapping, pictures=bool(cameras)) as (package, noted):
            warnings += [f"{log.name}: {warning}" for warning in noted]
            contract = contract or _fitted(package, log)
            assumed = {OPERATOR, PROPOSED} - package.channels.keys()
            with prefixed(log):
                for _, _, episode in episode_builder.episodes(package, contract):
                    if not cameras <= episode.channels.keys():
                        unseen += 1
                        continue
                    kept = {
                        key: rows for key, rows in episode.channels.items() if key not in assumed
                    }
                    repeats += episode.id in episodes
                    episodes.setdefault(
                        episode.id, _on_disk(Episode(episode.header, kept), cameras)
                    )
                    if (room := room - sum(kept[name].size for name in kept.keys() - cameras)) < 0:
                        raise InputError(f"the dataset passes {MAX_VALUES:,} values; use a part")
    if unseen and not episodes:
        raise InputError(
            f"{settings.dataset}: no episode has pictures from {', '.join(sorted(cameras))} all "
            "through it; a log numbers its cameras from 0, in the order of the contract"
        )
    if unseen:
        warnings.append(f"left out {unseen} episodes that lack pictures")
    if not (episodes and contract):
        raise InputError(f"{settings.dataset}: no step has a whole observation and action")
    if repeats:
        warnings.append(f"left out {repeats} episodes that repeat another")
    return Dataset(
        hardware=contract.hardware,
        control_hz=contract.control_hz,
        state_names=[
            f"{term.name}[{i}]" for term in contract.observation for i in range(term.width)
        ],
        action_names=[actuator.name for actuator in contract.actuators],
        episodes=dict(enumerate(episodes.values())),
        warnings=warnings,
        given_contract=contract,
    )


def _on_disk(episode: Episode, cameras: set[str]) -> Episode:
    """Its pictures are mapped from a file, which outlasts its name for as long as they are used."""
    if not cameras:
        return episode
    with temporary_folder() as folder:
        (path := folder / "episode.parquet").write_bytes(pack(episode.header, episode.channels))
        return read_episode(path)


def _logs(path: Path) -> list[Path]:
    return [path] if is_log(path) else [*filter(is_log, sorted(path.glob("[!.]*/")))] or [path]


def _fitted(package: Package, log: Path) -> PolicyContract:
    if columns := episode_builder.dataset_columns(package):
        return columns.contract
    channels = package.channels
    if not {OBSERVATION, ACTION} <= channels.keys():
        raise InputError(
            f"{log}: it recorded no observations and actions; give simulation.contract in a run "
            "file, to build them from its channels"
        )
    steps_s = np.diff(next(package.blocks(OBSERVATION)).time_s)
    return PolicyContract(
        hardware="unknown",
        control_hz=float(f"{1 / np.median(steps_s):.3g}") if len(steps_s) else 1.0,
        observation=(Term(name="state", offset=(0.0,) * channels[OBSERVATION].width),),
        actuators=tuple(Actuator(name=str(i)) for i in range(channels[ACTION].width)),
    )

"""The public data that guides training: public episodes, or a simulator's observations."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt

from covey.core.episode import OBSERVATION, Episode, pack, unpack
from covey.core.errors import InputError
from covey.core.runtime import PolicyRuntime
from covey.core.values import Array, Value, optional
from covey.server.fleet import Fleet
from covey.server.training.run_file import RunFile
from covey.simulation.loading import load_robot
from covey.simulation.training.imitation import public_observations
from covey.strategies.base import PublicData

FILE = Path("public-observations.parquet")


class _Header(Value):
    format: Literal[1] = 1
    lengths: tuple[PositiveInt, ...] = optional(())  # of its episodes; else it is read as one


def to_bytes(episodes: Sequence[Array]) -> bytes:
    """The file for the observations of these episodes."""
    header = _Header(lengths=tuple(map(len, episodes)))
    return pack(header, {OBSERVATION: np.concatenate(episodes)})


def for_training(
    fleet: Fleet, policy: bytes, run: RunFile, episodes: Sequence[Episode]
) -> PublicData | None:
    """What these public episodes give a run. With none, what the policy sees in a simulator."""
    if episodes:
        with suppress(KeyError):  # they lack a channel that the task needs
            return PublicData.of(run.configured_task, episodes, run.examples)
    seen = observations(fleet, policy)
    return PublicData.of_observations(seen) if seen else None


def observations(fleet: Fleet, policy: bytes) -> list[Array]:
    """By episode: those stored at adoption, or else what this policy sees in any simulator."""
    if not (path := fleet.path / FILE).exists():
        if not (simulated := fleet.settings.simulated_as) or PolicyRuntime(policy).cameras:
            return []
        return public_observations(load_robot(simulated), policy)
    header, channels = unpack(_Header, path.read_bytes(), path)
    rows = channels.get(OBSERVATION, np.zeros((0, 0)))
    has_right_shape = len(rows) and rows.shape[1] == fleet.contract.observation_size
    if not (has_right_shape and sum(header.lengths) in (0, len(rows)) and np.isfinite(rows).all()):
        raise InputError(f"{path}: does not hold this fleet's observations; delete it")
    return np.split(rows, np.cumsum(header.lengths, dtype=int)[:-1])

"""The public data that guides training: public episodes, or a simulator's observations."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np

from covey.core.episode import OBSERVATION, Episode, pack, unpack
from covey.core.errors import InputError
from covey.core.values import Array, Value
from covey.server.fleet import Fleet
from covey.server.training.run_file import RunFile
from covey.simulation.loading import load_robot
from covey.simulation.training.imitation import public_observations
from covey.strategies.base import PublicData

FILE = Path("public-observations.parquet")


class _Header(Value):
    format: Literal[1] = 1


def to_bytes(observations: Array) -> bytes:
    return pack(_Header(), {OBSERVATION: observations})


def for_training(
    fleet: Fleet, policy: bytes, run: RunFile, episodes: Sequence[Episode]
) -> PublicData | None:
    """What these public episodes give a run. With none, what the policy sees in a simulator."""
    if episodes:
        with suppress(KeyError):  # they lack a channel that the task needs
            return PublicData.of(run.configured_task, episodes, run.examples)
    rows = observations(fleet, policy)
    return None if rows is None else PublicData(observations=rows)


def observations(fleet: Fleet, policy: bytes) -> Array | None:
    """Those stored at adoption; else what this policy sees in the simulator, if there is one."""
    if not (path := fleet.path / FILE).exists():
        simulated = fleet.settings.simulated_as
        return public_observations(load_robot(simulated), policy) if simulated else None
    rows = unpack(_Header, path.read_bytes(), path)[1].get(OBSERVATION, np.zeros((0, 0)))
    has_right_shape = len(rows) and rows.shape[1] == fleet.contract.observation_size
    if not (has_right_shape and np.isfinite(rows).all()):
        raise InputError(f"{path}: does not hold this fleet's observations; delete it")
    return rows

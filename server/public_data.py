"""The public observations that precondition a fleet's training. No robot's data is in them."""

from pathlib import Path
from typing import Literal

import numpy as np

from covey.core.episode import OBSERVATION, pack, unpack
from covey.core.errors import InputError
from covey.core.values import Array, Value
from covey.server.fleet import Fleet
from covey.simulation.imitation import public_observations
from covey.simulation.robot import load_robot

FILE = Path("public-observations.parquet")


class _Header(Value):
    format: Literal[1] = 1


def to_bytes(observations: Array) -> bytes:
    return pack(_Header(), {OBSERVATION: observations})


def observations(fleet: Fleet, policy: bytes) -> Array | None:
    """Those stored at adoption; else what this policy sees in the simulator, if there is one."""
    if not (path := fleet.path / FILE).exists():
        simulated = fleet.settings.simulated_as
        return public_observations(load_robot(simulated), policy) if simulated else None
    found = unpack(_Header, path.read_bytes(), path)[1].get(OBSERVATION, np.zeros((0, 0)))
    if not (
        len(found)
        and found.shape[1] == fleet.contract.observation_size
        and np.isfinite(found).all()
    ):
        raise InputError(f"{path}: does not hold this fleet's observations; delete it")
    return found

"""When virtual robots answer: their charging hours, slowness and drop-outs."""

from datetime import datetime, timedelta

import numpy as np

from covey.lab.grid import Arrival, node_id
from covey.lab.simulate.settings import Simulation

_DAY_S = 86_400


def arrivals(settings: Simulation, rng: np.random.Generator) -> Arrival:
    nodes = [node_id(index) for index in range(settings.robots)]
    slow = set(rng.permutation(nodes)[: round(settings.stragglers * len(nodes))].tolist())
    shift_s = {
        node: at % settings.shifts * _DAY_S / settings.shifts for at, node in enumerate(nodes)
    }

    def arrival(node: int, now: datetime) -> datetime | None:
        if rng.random() < settings.dropouts:
            return None
        into_shift_s = (now.timestamp() - shift_s[node]) % _DAY_S
        wait_s = 0.0 if into_shift_s < 3600 * settings.charging_hours else _DAY_S - into_shift_s
        delay_s = rng.exponential(settings.straggler_s) if node in slow else 0.0
        return now + timedelta(seconds=wait_s + settings.answer_s + delay_s)

    return arrival


def shares(total: int, settings: Simulation, rng: np.random.Generator) -> list[int]:
    """How many of `total` episodes each robot holds."""
    weights = np.exp(settings.unequal * rng.standard_normal(settings.robots))
    ends = np.rint(np.cumsum(weights) / weights.sum() * total).astype(int)
    counts: list[int] = np.diff(ends, prepend=0).tolist()
    return counts

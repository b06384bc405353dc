"""Which recorded seconds already have a privacy budget, however they are read.

An episode's id changes with the rounding, the map and the contract. So a robot takes in no episode
that repeats one that it keeps, or one that was charged and has since gone. An episode with a date
is known by its time. One without is known by its place in its source, and a sketch of its values.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal

import numpy as np

from covey.client.directory import RobotDirectory
from covey.core.episode import ACTION, OBSERVATION, Episode, Origin
from covey.core.errors import InputError
from covey.core.protocol.gateway import Period
from covey.core.system.files import read_json
from covey.core.values import Value

FILE = "spent.json"

_CALENDAR = "calendar"  # the source of all that has a date
_ROUNDING_S = 1e-3
_SHORTEST_S = 4e-3  # that an episode counts as lasting, so that one step can overlap its copy
_SKETCHED_STEPS = 8
_ALIKE = 0.02  # of the values' standard deviation over the episode
_LEAST_SPREAD = 0.005  # of their size, for a robot that hardly moves
_DAY_S = 86_400


class _Spent(Value):
    format: Literal[1] = 1
    origins: tuple[Origin, ...] = ()


class Origins:
    """A set of origins, to compare new episodes with."""

    def __init__(self, origins: Iterable[Origin]) -> None:
        self._spans = defaultdict[str, list[tuple[float, float]]](list)
        self._sketches = defaultdict[int, list[tuple[float, ...]]](list)
        for origin in origins:
            self.add(origin)

    def add(self, origin: Origin) -> None:
        self._spans[origin.source].append(_span(origin))
        if origin.sketch:
            self._sketches[origin.steps].append(origin.sketch)

    def repeats(self, origin: Origin) -> bool:
        start_s, end_s = _span(origin)
        return any(
            min(end_s, other_end_s) - max(start_s, other_start_s) > _ROUNDING_S
            for other_start_s, other_end_s in self._spans[origin.source]
        ) or any(_is_alike(origin.sketch, other) for other in self._sketches[origin.steps])


def dated(period: Period) -> Origin:
    since, until = (end.timestamp() if end else 0.0 for end in (period.since, period.until))
    return Origin(source=_CALENDAR, start_s=since, end_s=until)


def undated(episode: Episode) -> Origin:
    """Its header's origin, with its sketch. With no other source, it is its own."""
    steps, sketch = len(episode.channels[ACTION]), list[float]()
    for name in (OBSERVATION, ACTION) if steps else ():
        values = np.nan_to_num(episode.channels[name]).astype(np.float64)
        rows = np.linspace(0, steps - 1, _SKETCHED_STEPS).astype(int)
        spread = max(values.std(axis=0).mean(), _LEAST_SPREAD * np.abs(values).mean())
        sketch += [float(spread), *values[rows].mean(axis=1).tolist()]
    origin = episode.header.origin or Origin(source=episode.id)
    return origin.model_copy(update={"steps": steps, "sketch": tuple(sketch)})


def spent(directory: RobotDirectory) -> list[Origin]:
    """Those of the charged episodes that have gone. If the file is damaged, all up to then are."""
    path = directory.path / FILE
    try:
        return list(read_json(_Spent, path).origins)
    except FileNotFoundError:
        return []
    except InputError:
        return [Origin(source=_CALENDAR, end_s=path.stat().st_mtime)]


def remember(directory: RobotDirectory, going: Iterable[Origin]) -> None:
    """Of each day, only its first and last charged second is kept, as this outlasts erasure."""
    before, days, others = spent(directory), dict[float, tuple[float, float]](), list[Origin]()
    for origin in dict.fromkeys([*before, *going]):
        if origin.source == _CALENDAR:
            start_s, end_s = _span(origin)
            day = start_s // _DAY_S
            first_s, last_s = days.get(day, (start_s, end_s))
            days[day] = min(first_s, start_s), max(last_s, end_s)
        else:
            others.append(origin)
    hulls = [Origin(source=_CALENDAR, start_s=first, end_s=last) for first, last in days.values()]
    if (after := [*hulls, *others]) != before:
        with suppress(OSError):  # a full disk must not stop an erasure
            directory.spares.write(
                directory.path / FILE, _Spent(origins=after).to_json(), private=True
            )


def _span(origin: Origin) -> tuple[float, float]:
    return origin.start_s, max(origin.end_s, origin.start_s + _SHORTEST_S)


def _is_alike(sketch: tuple[float, ...], other: tuple[float, ...]) -> bool:
    """Each half of a sketch is the values' spread, and then the means of a few steps."""
    half = _SKETCHED_STEPS + 1
    return len(sketch) == len(other) and all(
        abs(value - other[index]) <= _ALIKE * sketch[index // half * half] + 1e-6
        for index, value in enumerate(sketch)
    )

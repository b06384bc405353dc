"""Events in a log, and what a detector of them is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np

from covey.core.package.records import Marker
from covey.core.signals import Signal
from covey.core.values import Array, Name, Value

Priority: TypeAlias = Literal["critical", "high", "normal", "low"]
PRIORITIES: tuple[Priority, ...] = get_args(Priority)


class Event(Value):
    """Merged events take the kind, priority and `onset_s` of the gravest, and list the others."""

    kind: Name
    priority: Priority
    start_s: float
    end_s: float
    onset_s: float
    detail: str = ""  # it stays on the robot
    also: tuple[Name, ...] = ()

    @property
    def rank(self) -> tuple[int, bool, float]:
        """The gravest is least."""
        return PRIORITIES.index(self.priority), self.kind != "fall", self.onset_s


@dataclass(frozen=True)
class Stretch:
    """About a minute of a log. Stretches overlap, so a detector keeps no state."""

    signals: Mapping[str, Signal]  # none is empty
    markers: Sequence[Marker]


class Detector(Value, ABC):
    """Finds events in a log. Subclass it, and install it under the entry point `covey.detectors`.

    Its fields are its options in the settings.

        class Hot(Detector):
            def detect(self, stretch):
                if motor := stretch.signals.get("motor_c"):
                    yield from where(motor.time_s, motor.values[:, 0] > 80, "overheating", "high")
    """

    @abstractmethod
    def detect(self, stretch: Stretch) -> Iterable[Event]:
        """Give the events in about a minute of a log. Stretches overlap, so keep no state."""


def where(
    time_s: Array, flags: Array, kind: str, priority: Priority, detail: str = "", least_s: float = 0
) -> Iterator[Event]:
    """Turn each run of true `flags` that lasts at least `least_s` into an event, for a `Detector`.

    `time_s` and `flags` have one value for each row. Every event gets the same `kind`, `priority`
    and `detail`.

        where(motor.time_s, motor.values[:, 0] > 80, "overheating", "high", least_s=2)
    """
    edges = np.flatnonzero(np.diff(flags.astype(np.int8), prepend=0, append=0)).reshape(-1, 2)
    starts, ends = time_s[edges[:, 0]], time_s[edges[:, 1] - 1]
    for start, end in np.column_stack([starts, ends])[ends - starts >= least_s].tolist():
        yield Event(
            kind=kind, priority=priority, start_s=start, end_s=end, onset_s=start, detail=detail
        )

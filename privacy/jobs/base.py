"""What a federated job is. The same class runs on the server and on each robot."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

from covey.core.episode import Episode
from covey.core.protocol.consent import Purpose
from covey.core.values import Array, Value

MAX_SIZE = 65_536  # values in one contribution
Query: TypeAlias = dict[str, Any]
"""Public JSON that the server sends with each request for a sum."""


@dataclass(frozen=True)
class Sum:
    """The robots' answer to one query, as a `Job` is given it.

    `total` is in the units of the clipped contributions, so undo any scaling that the job applied.

        def result(self, sums: Sequence[Sum]):
            return {"episodes": sums[0].total[0], "noise": sums[0].noise}
    """

    query: Query
    total: Array  # [size]: the sum of the episodes' contributions, plus noise
    noise: float  # the standard deviation of the noise in each value
    robots: int


class Job(Value, ABC):
    """A question about the robots' episodes. Subclass it, and install it under `covey.jobs`.

    Its fields are its options. Covey clips each contribution to length 1, adds the noise, charges
    the budget and sums securely, so a job cannot weaken the guarantee by what it returns. It must
    keep no state between calls: the server resumes a run from the sums alone.

        class CountEpisodes(Job):
            def size(self, query): return 1
            def contribution(self, episode, query): return np.ones(1)
            def result(self, sums): return {"episodes": sums[0].total[0]}
    """

    purpose: ClassVar[Purpose] = Purpose.STATISTICS
    """The consent that it needs: `statistics` or `train`."""

    @property
    def sums(self) -> int:
        """The most queries that it asks. The run's epsilon is divided among them."""
        return 1

    def next_query(self, sums: Sequence[Sum]) -> Query | None:
        """On the server: what to ask after these sums, or None to end early."""
        return {}

    def policy_files(self) -> dict[str, bytes]:
        """On the server: the ONNX files that it runs, by hash. Robots get those that they lack."""
        return {}

    def with_policy_files(self, file: Callable[[str], bytes]) -> Self:
        """On a robot: the job with those files in it. `file` gives one by its hash."""
        return self

    @abstractmethod
    def size(self, query: Query) -> int:
        """How many values a contribution has."""

    @abstractmethod
    def contribution(self, episode: Episode, query: Query) -> Array | None:
        """On a robot: one episode's vector. None, an error or a NaN counts as zeros."""

    @abstractmethod
    def result(self, sums: Sequence[Sum]) -> Value | dict[str, Any]:
        """On the server: the answer, as JSON. There is at least one sum."""


def add_sums(sums: Sequence[Sum]) -> Sum:
    """Add up sums that answer the same query."""
    return Sum(
        query=sums[0].query,
        total=sum((part.total for part in sums[1:]), sums[0].total),
        noise=math.hypot(*(part.noise for part in sums)),
        robots=sum(part.robots for part in sums),
    )

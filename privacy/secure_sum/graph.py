"""Who masks with whom."""

import hashlib
from dataclasses import dataclass
from functools import cached_property, lru_cache

from covey.privacy.dp.plan import SPARE_DELTA, Plan

_LOST_SUMS = 1e-9  # the chance that allowed drop-outs leave some secret with too few shares


@dataclass(frozen=True)
class SessionShape:
    """The public sizes of a session."""

    cohort: int
    survivors: int  # the fewest vectors in a sum that may be unmasked
    neighbours: int  # of each robot
    threshold: int  # the shares that rebuild a secret
    sums: int


def shape_for(plan: Plan) -> SessionShape:
    assert plan.guarantee is not None
    sizes = plan.cohort, plan.survivors, plan.guarantee.colluders
    neighbours, threshold = _sparsest(*sizes, plan.guarantee.delta * SPARE_DELTA / 2 / plan.sums)
    return SessionShape(plan.cohort, plan.survivors, neighbours, threshold, plan.sums)


@lru_cache(maxsize=64)
def _sparsest(cohort: int, survivors: int, colluders: int, risk: float) -> tuple[int, int]:
    """The fewest neighbours, and their threshold, for which the honest survivors stay connected.

    Robots stand on a shuffled ring and pair with the nearest on both sides. The ring is cut only
    where a whole side's run has dropped out or colludes (Bell et al., lemma 3.3).
    """
    from scipy.stats import hypergeom  # it takes a second to load

    absent = (cohort - survivors + colluders) / cohort
    for neighbours in range(2, survivors - 1, 2):
        if cohort * absent ** (neighbours // 2) <= risk:
            present = hypergeom(cohort - 1, survivors - 1, neighbours)
            if (threshold := int(present.ppf(_LOST_SUMS / cohort))) > colluders:
                return neighbours, threshold
    return cohort - 1, survivors


@dataclass(frozen=True)
class Graph:
    shape: SessionShape
    members: tuple[str, ...]
    binding: bytes  # a hash of the session and its plan

    def holders(self, robot: str) -> tuple[str, ...]:
        """A robot and its neighbours, in the order of the shares that it deals."""
        ring, reach = self._ring, self.shape.neighbours // 2
        if self.shape.neighbours >= len(ring) - 1:
            return ring
        place = self._places[robot]
        return tuple(ring[(place + step) % len(ring)] for step in range(-reach, reach + 1))

    def share_index(self, dealer: str, holder: str) -> int:
        """`holders(dealer).index(holder)`, in constant time."""
        if self.shape.neighbours >= len(self.members) - 1:
            return self._places[holder]
        ahead = self._places[holder] - self._places[dealer]
        return (ahead + self.shape.neighbours // 2) % len(self.members)

    @cached_property
    def _ring(self) -> tuple[str, ...]:
        def shuffled_place(name: str) -> bytes:
            return hashlib.sha256(self.binding + name.encode()).digest()

        return tuple(sorted(self.members, key=shuffled_place))

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self._ring)}

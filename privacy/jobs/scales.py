"""Guess where policies' errors lie, from public episodes or a noised sum, to set the caps.

A poor guess widens the intervals or makes the cap rise. It does not move the estimates.
"""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
from pydantic import PositiveFloat

from covey.core.values import Array, Value
from covey.privacy.jobs.magnitudes import typical

EXPONENTS = np.arange(-44, 23, 2)  # of the histograms' bins
_SPREAD = 0.6  # of episodes' errors, as a share of their mean, unless more is seen
_TINY = 1e-12


class Scales(Value):
    centres: tuple[float, ...]  # of each policy's error
    # Of each error's distance from its centre, and then of each pair's difference.
    sizes: tuple[PositiveFloat, ...]

    def times(self, factor: float) -> "Scales":
        return Scales(centres=self.centres, sizes=tuple(factor * size for size in self.sizes))


def from_public(errors: Array, apart: Sequence[float], holds: bool) -> Scales:
    """`errors` is [episodes, policies], and `apart` is how far each pair's actions lie, squared.

    A policy may have been fitted to these episodes, and err far less on them than elsewhere. So no
    error is taken to be much under that of holding position, which is last if `holds`. And the size
    of a difference comes from how far apart the two policies act, which needs no true action.
    """
    centres = np.maximum(errors.mean(axis=0), 0.8 * errors[:, -1].mean() if holds else -np.inf)
    sizes = np.maximum(errors.std(axis=0), _SPREAD * np.abs(centres)).clip(_TINY).tolist()
    for (first, second), distance in zip(combinations(centres, 2), apart, strict=True):
        least = max(min(abs(first), abs(second)), _TINY)
        sizes.append(max(math.sqrt(distance * least), abs(first - second), 1e-6 * least))
    return Scales(centres=centres.tolist(), sizes=tuple(sizes))


def from_votes(votes: Array, noise: float, policies: int) -> Scales | None:
    """`votes` has a histogram for each error and each difference. None if noise drowns them."""
    histograms = votes.reshape(-1, len(EXPONENTS))
    typical_sizes = [typical(histogram, noise, EXPONENTS) for histogram in histograms]
    if not (largest := max(filter(None, typical_sizes[:policies]), default=None)):
        return None
    centres = [1.1 * (size or largest) for size in typical_sizes[:policies]]
    sizes = [0.9 * centre for centre in centres]
    for pair, size in zip(combinations(centres, 2), typical_sizes[policies:], strict=True):
        sizes.append(min(max(2 * size, 1e-6 * max(pair)), max(pair)) if size else max(pair) / 2)
    return Scales(centres=tuple(centres), sizes=tuple(sizes))

"""Find the rough size of a private quantity, from a histogram of its logarithm."""

import numpy as np

from covey.core.values import Array

_SIGNIFICANCE = 3.0  # deviations by which the votes around the peak must exceed their noise


def vote(value: float, exponents: Array) -> Array:
    """A 1 at the power of two, among these, that is nearest to the value's size."""
    nearest = np.abs(exponents - np.log2(abs(value) + 1e-300)).argmin()
    return np.asarray(np.arange(len(exponents)) == nearest, dtype=float)


def typical(votes: Array, noise: float, exponents: Array) -> float | None:
    """The size that most episodes voted for, or None where the noise drowns the votes."""
    peak = int(np.convolve(votes, [1, 2, 1], "same").argmax())
    near = slice(max(peak - 1, 0), peak + 2)
    weights = np.maximum(votes[near] - noise, 0)
    if weights.sum() <= _SIGNIFICANCE * noise:
        return None
    return float(2 ** np.average(exponents[near], weights=weights))

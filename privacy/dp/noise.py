"""Add Gaussian noise, then round to a grid of integers.

Rounding after the noise is post-processing, and hides the low bits by which floating-point noise
betrays what it was added to. For a sum of rounded shares the same holds up to an error of
exp(-pi^2 s^2 / 2) a value, where s is one share's standard deviation in grid steps: by Poisson
summation, the sum is distributed as the noisy total plus independent rounding errors. Wrapping
around at 2^32 is post-processing too; the grid leaves room so that it does not happen.
"""

import numpy as np

from covey.core.errors import InputError
from covey.core.values import Array
from covey.privacy.dp.plan import Plan
from covey.privacy.randomness import Keystream

_FINEST_STEPS = 4096  # in one standard deviation; finer would strain the sampler's 53 bits
_COARSEST_STEPS = 16  # the error above is then below 1e-500
_TAIL = 12  # standard deviations that a sum's noise never reaches


def grid_steps(plan: Plan) -> float:
    """Grid steps in a length of 1."""
    deviation = plan.robot_noise or plan.noise_multiplier
    steps = _FINEST_STEPS / deviation
    if plan.secure:
        largest = plan.cohort * plan.robot_bound + _TAIL * plan.sum_noise(plan.cohort)
        steps = min(steps, (2**31 - 1 - plan.cohort) / largest)
    if steps * deviation < _COARSEST_STEPS:
        raise InputError(
            "32-bit sums cannot hold this many episodes beside so little noise; "
            "use a smaller epsilon, fewer episodes or smaller cohorts"
        )
    return steps


def noised(vector: Array, deviation: float, plan: Plan, stream: Keystream) -> Array:
    """The vector with its noise, in whole grid steps."""
    return np.rint((vector + deviation * stream.normal(len(vector))) * grid_steps(plan))


def to_words(steps: Array) -> Array:
    return steps.astype(np.int64).astype(np.uint32)


def from_words(words: Array, plan: Plan) -> Array:
    return np.asarray(words.view(np.int32) / grid_steps(plan))


def plausible_length(plan: Plan, robots: int, size: int, noise: float) -> float:
    """A bound on the length of honest robots' sum with this noise in each value."""
    return float(1.001 * robots * plan.robot_bound + 1.001 * noise * (size**0.5 + _TAIL))

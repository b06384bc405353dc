"""Confidence intervals. Each end is a one-sided bound at 95%, since a gate looks at one end."""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import bdtr, betaincinv, ndtri, stdtrit

from covey.core.values import Array

ALPHA = 0.05


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def paired_difference(won: int, lost: int, pairs: int) -> Interval:
    """Of two shares: the score interval of Tango (Statistics in Medicine 17, 1998)."""
    if not pairs:
        return Interval(0.0, -1.0, 1.0)
    low, high = _lower_bound(won, lost, pairs), -_lower_bound(lost, won, pairs)
    return Interval((won - lost) / pairs, low, high)


def share(count: int, total: int, alpha: float = ALPHA) -> Interval:
    """Clopper and Pearson's exact interval."""
    low = betaincinv(count, total - count + 1, alpha) if count else 0.0
    high = betaincinv(count + 1, total - count, 1 - alpha) if count < total else 1.0
    return Interval(count / max(total, 1), float(low), float(high))


def mean(values: Array) -> Interval:
    """Student's interval, for two values or more."""
    centre, count = float(values.mean()), len(values)
    half = float(stdtrit(count - 1, 1 - ALPHA) * values.std(ddof=1) / np.sqrt(count))
    return Interval(centre, centre - half, centre + half)


def ratio(after: Array, before: Array) -> Interval:
    """The geometric mean of paired ratios."""
    tiny = 1e-9  # so that two zeros are equal
    return Interval(*np.exp(mean(np.log((after + tiny) / (before + tiny)))).tolist())


def sign_test(more: int, fewer: int) -> float:
    """The one-sided p-value: the chance that a fair coin would favour one side this much."""
    return float(bdtr(fewer, more + fewer, 0.5))


def _lower_bound(won: int, lost: int, pairs: int) -> float:
    def excess(difference: float) -> float:
        linear = (2 * pairs - won + lost) * difference - won - lost
        spread = difference * (1 - difference)
        losing = (np.sqrt(max(linear**2 + 8 * pairs * lost * spread, 0)) - linear) / (4 * pairs)
        deviation = np.sqrt(max(pairs * (2 * losing + spread), 0))
        return float(won - lost - pairs * difference - ndtri(1 - ALPHA) * deviation)

    if lost == pairs:
        return -1.0
    return float(brentq(excess, -1, (won - lost) / pairs - 1e-9))

"""Exact accounting for Gaussian noise without sampling (Dong, Roth and Su 2022).

A release with noise multiplier z costs 1 / z^2, and costs add up. A total cost c is mu-Gaussian
differential privacy with mu = sqrt(c), which gives an epsilon for each delta.
"""

import math
from functools import lru_cache

import scipy  # which loads its parts on first use: they take half a second


def delta_for(cost: float, epsilon: float) -> float:
    """Corollary 2.13 of the paper, in logarithms so that a large epsilon cannot overflow."""
    mu = math.sqrt(cost)
    first = scipy.special.log_ndtr(mu / 2 - epsilon / mu)
    second = epsilon + scipy.special.log_ndtr(-mu / 2 - epsilon / mu)
    return -math.exp(first) * math.expm1(min(second - first, 0.0))


def epsilon_for(cost: float, delta: float) -> float:
    if cost == 0 or delta_for(cost, 0.0) <= delta:
        return 0.0
    above = cost / 2 + math.sqrt(-2 * cost * math.log(delta)) + 1  # the concentrated-DP bound
    return float(
        scipy.optimize.brentq(lambda epsilon: delta_for(cost, epsilon) - delta, 0.0, above)
    )


def rounded_up(epsilon: float) -> float:
    """To three decimals, for a report. What is only the solver's error does not round up."""
    return math.ceil(1000 * epsilon - 1e-6) / 1000


@lru_cache(maxsize=256)
def affordable_cost(epsilon: float, delta: float) -> float:
    """The largest total cost that still gives (epsilon, delta)."""
    log_cost = scipy.optimize.brentq(
        lambda x: delta_for(math.exp(x), epsilon) - delta, -40, 20, xtol=1e-13
    )
    return math.exp(log_cost)

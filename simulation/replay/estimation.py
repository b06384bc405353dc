"""Find the parameters that make errors small, and say which of them the errors cannot determine.

A parameter is undetermined if its nominal value fits as well as the best one, and so would values
far from it. Every question is asked about many points at once, since a simulator is quicker so.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from covey.core.values import Array
from covey.simulation.robot import Parameter
from covey.simulation.scenarios import Conditions

Errors: TypeAlias = Callable[[Sequence[Conditions]], Array]
"""[tries, windows, values], in units of the noise."""

# Points are shares of each parameter's range. The `origin` is the point of the nominal values.
_GRID = 0.02, 0.07, 0.13, 0.21, 0.35, 0.55, 0.85
_PROBE, _FAR = 0.004, 0.2
_DAMPINGS = 0.001, 0.1, 3.0
_ROUGH_STEPS, _STEPS = 3, 10
_SETTLED, _AS_WELL = 0.002, (0.02, 0.15)  # shares of the cost; the least and the most
_STANDARD_ERRORS = 1.5


def estimate(
    errors: Errors,
    whitener: Callable[[Conditions], Array],
    parameters: Sequence[Parameter],
    nuisance: Sequence[Parameter] = (),
) -> tuple[dict[str, float], list[str]]:
    """The best values, with the undetermined ones nominal; and the names of those.

    `whitener` gives a matrix for each window that makes its errors independent, near those values.
    The `nuisance` parameters are known to lie near nominal, so their ranges are not searched.
    """
    searched, parameters = range(len(parameters)), [*parameters, *nuisance]
    names = [parameter.name for parameter in parameters]
    low, nominal, high = np.array(
        [(parameter.low, parameter.nominal, parameter.high) for parameter in parameters]
    ).T

    def values(point: Array) -> dict[str, float]:
        exact = np.where(point == origin, nominal, low + point * (high - low))
        return dict(zip(names, exact.tolist(), strict=True))

    def errors_at(points: Array) -> Array:
        return errors([values(point) for point in points])

    origin, free = (nominal - low) / (high - low), np.ones(len(names), dtype=bool)
    rough, _ = _descend(errors_at, _search_axes(errors_at, origin, searched), free, _ROUGH_STEPS)
    whitening = whitener(values(rough))

    def whitened(points: Array) -> Array:
        return np.asarray((errors_at(points).swapaxes(0, 1) @ whitening).swapaxes(0, 1))

    best, std_errors = _descend(whitened, _search_axes(whitened, rough, searched), free, _STEPS)
    if (undetermined := _undetermined(whitened, best, origin, std_errors)).any():
        start = np.where(undetermined, origin, best)
        best, _ = _descend(whitened, start, ~undetermined, _ROUGH_STEPS)
    return values(best), [names[axis] for axis in np.flatnonzero(undetermined)]


def _cost(errors: Array) -> Array:
    """Soft L1, so that a contact that comes one step early does not decide the fit."""
    return np.asarray(np.hypot(1, errors).reshape(len(errors), -1).mean(axis=1) - 1)


def _moved(point: Array, axis: int, shares: Sequence[float]) -> Array:
    points = np.tile(point, (len(shares), 1))
    points[:, axis] = shares
    return points


def _search_axes(errors_at: Callable[[Array], Array], point: Array, axes: range) -> Array:
    """Friction has no gradient until something slips, so each axis is tried first.

    An axis that does nothing by itself, such as a slope's direction, is tried with each other one.
    """
    tries = np.vstack([point, *(_moved(point, axis, _GRID) for axis in axes)])
    costs = _cost(errors_at(tries))
    idle = (costs[1:].reshape(len(axes), -1) == costs[0]).all(axis=1)
    if idle.any() and not idle.all():
        pairs = np.repeat(np.vstack([_moved(point, a, [0.3]) for a in axes])[~idle], 3, axis=0)
        pairs[:, np.flatnonzero(idle)] = np.resize([0.02, 0.25, 0.75], (len(pairs), 1))
        tries, costs = np.vstack([tries, pairs]), np.append(costs, _cost(errors_at(pairs)))
    return np.asarray(tries[costs.argmin()])


def _descend(
    errors_at: Callable[[Array], Array], point: Array, free: Array, steps: int
) -> tuple[Array, Array]:
    """Levenberg-Marquardt within bounds. Also returns each parameter's standard error."""
    std_errors, axes = np.full(len(point), np.inf), np.flatnonzero(free)
    for _ in range(steps if len(axes) else 0):
        probes = np.where(point[axes] + _PROBE > 1, -_PROBE, _PROBE)
        errors = errors_at(np.vstack([point, point + np.eye(len(point))[axes] * probes[:, None]]))
        flat = errors.reshape(len(errors), -1)
        slopes = (flat[1:] - flat[0]) / probes[:, None]
        weighted = slopes / np.hypot(1, flat[0])
        curvature, gradient = weighted @ slopes.T + np.eye(len(axes)), weighted @ flat[0]
        std_errors[axes] = np.sqrt(np.diag(np.linalg.inv(curvature)))

        moves = ~((point[axes] <= 0) & (gradient > 0) | (point[axes] >= 1) & (gradient < 0))
        inner, tries = curvature[np.ix_(moves, moves)], []
        for damping in _DAMPINGS:
            step = np.zeros(len(point))
            damped = inner + damping * np.diag(np.diag(inner))
            step[axes[moves]] = np.linalg.solve(damped, -gradient[moves])
            tries.append(point + step)
            if damping == _DAMPINGS[0]:
                tries.append(point + 2 * step)
        points, before = np.clip(tries, 0, 1), _cost(errors[:1])[0]
        costs = _cost(errors_at(points))
        if costs.min() < before:
            point = points[costs.argmin()]
        if costs.min() > (1 - _SETTLED) * before:
            break
    return point, std_errors


def _undetermined(
    errors_at: Callable[[Array], Array], best: Array, origin: Array, std_errors: Array
) -> Array:
    tries = [
        _moved(best, axis, [origin[axis], best[axis] - _FAR, best[axis] + _FAR])
        for axis in range(len(best))
    ]
    shares = np.array([tried[:, axis] for axis, tried in enumerate(tries)])
    costs = np.hypot(1, errors_at(np.clip(np.vstack([best, *tries]), 0, 1))).mean(axis=2) - 1
    losses = costs[1:] - costs[0]  # in each window
    by_chance = losses.std(axis=1, ddof=1) / np.sqrt(len(costs[0])) * _STANDARD_ERRORS
    margin = np.clip(by_chance, *(share * costs[0].mean() for share in _AS_WELL))
    as_well = (losses.mean(axis=1) <= margin).reshape(len(best), 3)
    level = (as_well & (shares >= 0) & (shares <= 1))[:, 1:].any(axis=1)
    return np.asarray(as_well[:, 0] & (level | (2 * std_errors > _FAR)))

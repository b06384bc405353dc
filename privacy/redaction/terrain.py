"""The `terrain` level: the shape of the ground, with no pixels and nothing above knee height."""

import math

import numpy as np

from covey.core.errors import InputError
from covey.core.values import Array

KNEE_M = 0.5
MIN_CELL_M = 0.02  # a finer map could show a face that lies near the floor
MAX_SIDE = 2048


def height_map(
    points: Array, cell_m: float = 0.05, reach_m: float = 3.0, *, floor_m: float | None = None
) -> Array:
    """The highest z in each cell around the robot, as float32 [side, side]; NaN where unknown.

    `points` [n, 3] are in metres, with z up and the robot at the origin. Rows follow x and columns
    follow y, from -reach_m. Points more than KNEE_M above the floor are left out. `floor_m` is the
    floor's z; without it, the floor is the low end of the nearer points below the origin.
    """
    if points.ndim != 2 or points.shape[1] != 3:
        raise InputError(f"the points have shape {points.shape}; give (n, 3)")
    if not (cell_m >= MIN_CELL_M and 1 <= 2 * reach_m / cell_m <= MAX_SIDE):
        raise InputError(
            f"cell_m is {cell_m} and reach_m is {reach_m}; "
            f"use cells of {MIN_CELL_M} m or more, and 1 to {MAX_SIDE} of them a side"
        )
    side = math.ceil(round(2 * reach_m / cell_m, 6))
    points = points[np.isfinite(points).all(1) & (np.abs(points[:, :2]) < reach_m).all(1)]
    points = points[points[:, 2] <= (_floor_m(points) if floor_m is None else floor_m) + KNEE_M]
    cells = np.minimum((points[:, :2] + reach_m) / cell_m, side - 1).astype(int)
    heights = np.full((side, side), np.nan, np.float32)
    np.fmax.at(heights, (cells[:, 0], cells[:, 1]), points[:, 2].astype(np.float32))
    return heights


def _floor_m(points: Array) -> float:
    """Never above the origin, so that a view of nothing but a person cannot raise the cut."""
    if not len(below := points[points[:, 2] <= 0]):
        return 0.0
    distance_m = np.hypot(below[:, 0], below[:, 1])
    return float(np.percentile(below[distance_m <= np.median(distance_m), 2], 10))

"""Turn vectors by quaternions, w first."""

import numpy as np

from covey.core.values import Array


def to_body(orientation: Array, vector: Array) -> Array:
    """[rows, 4] and [rows, 3]. NaN where the quaternion is zero."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        unit = orientation / np.linalg.norm(orientation, axis=1, keepdims=True)
        twice = 2 * _cross(vector, unit[:, 1:])
        return np.asarray(vector + unit[:, :1] * twice + _cross(twice, unit[:, 1:]))


def to_world(orientation: Array, vector: Array) -> Array:
    return to_body(orientation * np.array([1, -1, -1, -1]), vector)


def _cross(first: Array, second: Array) -> Array:
    """As `np.cross`, whose checks take most of its time on a few rows."""
    ahead, behind = [1, 2, 0], [2, 0, 1]
    first, second = np.asarray(first), np.asarray(second)
    return np.asarray(
        first[..., ahead] * second[..., behind] - first[..., behind] * second[..., ahead]
    )

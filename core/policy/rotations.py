"""Turn vectors by quaternions, w first."""

import numpy as np

from covey.core.values import Array


def to_body(orientation: Array, vector: Array) -> Array:
    """[rows, 4] and [rows, 3]. NaN where the quaternion is zero."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        unit = orientation / np.linalg.norm(orientation, axis=1, keepdims=True)
        twice = 2 * np.cross(vector, unit[:, 1:])
        return np.asarray(vector + unit[:, :1] * twice + np.cross(twice, unit[:, 1:]))


def to_world(orientation: Array, vector: Array) -> Array:
    return to_body(orientation * np.array([1, -1, -1, -1]), vector)

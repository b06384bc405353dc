"""From a depth picture to points."""

import numpy as np

from covey.core.errors import InputError
from covey.core.values import Array


def points_from_depth(
    depth_m: Array, intrinsics: tuple[float, float, float, float], camera_to_body: Array
) -> Array:
    """Points [n, 3] in the body's frame, from a pinhole camera's depth [h, w] and fx, fy, cx, cy.

    The camera's x points right, its y down and its z ahead. Depths of zero, NaN or infinity are
    unknown.
    """
    fx, fy, cx, cy = intrinsics
    pose = np.asarray(camera_to_body, float)
    if depth_m.ndim != 2:
        raise InputError(f"the depth picture has shape {depth_m.shape}; give (h, w)")
    if not (np.isfinite(intrinsics).all() and fx > 0 and fy > 0):
        raise InputError(f"the intrinsics are {intrinsics}; give fx and fy above 0, then cx and cy")
    if pose.shape != (4, 4) or not np.isfinite(pose).all():
        raise InputError("camera_to_body is not a finite 4 by 4 matrix; give one")
    rows, columns = np.nonzero(np.isfinite(depth_m) & (depth_m > 0))
    rays = np.stack([(columns - cx) / fx, (rows - cy) / fy, np.ones(len(rows))], 1)
    points: Array = (rays * depth_m[rows, columns, None]) @ pose[:3, :3].T + pose[:3, 3]
    return points

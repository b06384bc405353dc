"""Measure the ground under a body, as Isaac Lab's and mjlab's `height_scan` do."""

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from covey.core.values import Array
from covey.simulation.described.description import HeightScan
from covey.simulation.terrain import ray_distance, up_in

MISSED_M = 5.0  # what a point with no ground under it reads, as in mjlab
_ABOVE_M = 2.0  # rays start this far above the body, to find ground that is higher than it


def grid(scan: HeightScan) -> Array:
    """Points [n, 2] about the body: from back to front in each row, and rows from right to left."""
    step = scan.resolution_m
    forwards, leftwards = (np.arange(-side / 2, side / 2 + 1e-9, step) for side in scan.size_m)
    return np.stack(np.meshgrid(forwards, leftwards), axis=-1).reshape(-1, 2)


def heights(model: mujoco.MjModel, data: mujoco.MjData, body: int, points: Array) -> Array:
    """The body's height above the ground at each point, after `mj_kinematics`.

    Height is measured against gravity, because a slope is a level floor under tilted gravity.
    The ground is all that is solid and fixed to the world.
    """
    if not np.isfinite(data.xpos[body]).all() or not np.isfinite(data.xmat[body]).all():
        return np.full(len(points), np.nan)
    up = up_in(model)
    level = Rotation.align_vectors(up, [0, 0, 1])[0].as_matrix()
    facing = level.T @ data.xmat[body].reshape(3, 3)[:, 0]
    yaw = np.arctan2(facing[1], facing[0])
    axes = np.array([[np.cos(yaw), np.sin(yaw), 0], [-np.sin(yaw), np.cos(yaw), 0]]) @ level.T
    starts = data.xpos[body] + points @ axes + _ABOVE_M * up

    solid = (model.geom_contype | model.geom_conaffinity) != 0
    solid[[*model.pair_geom1, *model.pair_geom2]] = True
    fixed = model.body_weldid[model.geom_bodyid] == 0
    own = model.body_rootid[model.geom_bodyid] == model.body_rootid[body]
    distances = np.full(len(points), np.inf)
    for geom in np.flatnonzero(solid & fixed & ~own).tolist():
        distances = np.minimum(distances, _distances(model, data, geom, starts, -up))
    return np.where(np.isfinite(distances), distances - _ABOVE_M, MISSED_M)


def _distances(
    model: mujoco.MjModel, data: mujoco.MjData, geom: int, starts: Array, down: Array
) -> Array:
    """From each start to one geom. Infinite where the ray misses it."""
    offsets, distances = data.geom_xpos[geom] - starts, np.full(len(starts), -1.0)
    if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_PLANE:  # it collides beyond its drawn size
        normal = data.geom_xmat[geom].reshape(3, 3)[:, 2]
        if normal @ down < 0:
            distances = offsets @ normal / (normal @ down)
    else:
        near = np.linalg.norm(np.cross(offsets, down), axis=1) <= model.geom_rbound[geom]
        distances[near] = [ray_distance(model, data, geom, start, down) for start in starts[near]]
    return np.where(distances >= 0, distances, np.inf)

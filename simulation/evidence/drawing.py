"""Draw an episode from the model's geoms, as outlines. It needs neither a GPU nor OpenGL."""

import math
from collections.abc import Sequence
from itertools import product

import mujoco
import numpy as np
from scipy.spatial import ConvexHull

from covey.core.values import Array, Value

WIDTH, HEIGHT = 400, 260
FRAMES_A_SECOND = 25
_MOST_FRAMES, _MOST_GEOMS = 150, 80
_GRID_LINES = 40
_AZIMUTH, _ELEVATION = np.radians([25, 16])
_CORNERS = np.array(list(product((-1, 1), repeat=3)))
_Geom = mujoco.mjtGeom
_GROUND = _Geom.mjGEOM_PLANE, _Geom.mjGEOM_HFIELD


class Outline(Value):
    """An SVG path for each frame, or one for all. It is stroked with round ends, and filled."""

    paths: tuple[str, ...]
    width: float
    nearness: float  # 0 for the farthest shape and 1 for the nearest
    moves: bool


class Film(Value):
    seconds: float
    camera: tuple[str, ...]  # a translation for each frame
    ground: str
    shapes: tuple[Outline, ...]  # from back to front


def film(model: mujoco.MjModel, states: Array, control_hz: float) -> Film:
    """From physics states [steps, state]. Down is where gravity points."""
    stride = max(round(control_hz / FRAMES_A_SECOND), math.ceil(len(states) / _MOST_FRAMES), 1)
    frames = states[np.isfinite(states).all(axis=1)][::stride]
    data, rows = mujoco.MjData(model), []
    for state in frames:
        data.qpos[:] = state[1 : 1 + model.nq]
        mujoco.mj_kinematics(model, data)
        rows.append((data.geom_xpos.copy(), data.geom_xmat.reshape(-1, 3, 3).copy()))
    centres, axes = (np.stack(column) for column in zip(*rows, strict=True))

    kinds = [_Geom(geom_type) for geom_type in model.geom_type]
    solid = [i for i, kind in enumerate(kinds) if kind not in _GROUND and model.geom_rgba[i, 3]]
    solid = sorted(solid, key=lambda i: -model.geom_rbound[i])[:_MOST_GEOMS]
    seconds = len(frames) * stride / control_hz
    if not solid:  # a URDF may have nothing but inertias
        return Film(seconds=seconds, camera=("0 0",), ground="", shapes=())
    moving = [i for i in solid if model.body_weldid[model.geom_bodyid[i]]] or solid
    root = 1 + int(model.body_subtreemass[1:].argmax())
    floating = model.body_dofnum[root] == 6  # then the camera follows it
    own = [i for i in moving if model.body_rootid[model.geom_bodyid[i]] == root] or moving
    view = _view(model.opt.gravity)
    if floating:
        aims = centres[:, own].mean(axis=1)
        aims[:, 2] = aims[0, 2]
        reach = np.linalg.norm(centres[0, own] - aims[0], axis=1) + model.geom_rbound[own]
    else:
        aims = np.tile(centres[:, moving].mean(axis=(0, 1)), (len(frames), 1))
        reach = np.linalg.norm(centres[:, moving] - aims[0], axis=2) + model.geom_rbound[moving]
    radius_m = float(reach.max())
    scale = 0.42 * HEIGHT / radius_m
    project = view[:, :2] * scale

    depth = (centres[0] @ view[:, 2]).tolist()
    order = sorted(solid, key=lambda i: (i in moving, depth[i]))
    shapes = []
    for rank, i in enumerate(order):
        points, width_m = _outline(model, i)
        flat = (centres[:, i, None] + np.einsum("fij,pj->fpi", axes[:, i], points)) @ project
        paths = [_closed(outline) for outline in (flat if i in moving else flat[:1])]
        width, nearness = round(max(width_m * scale, 1), 1), round(rank / len(order), 2)
        shapes.append(
            Outline(paths=tuple(paths), width=width, nearness=nearness, moves=i in moving)
        )

    grounds = [i for i, kind in enumerate(kinds) if kind in _GROUND]
    lines = [line for i in grounds for line in _grid(model, i, centres[0, i], aims, radius_m)]
    return Film(
        seconds=seconds,
        camera=tuple(f"{x:.0f} {y:.0f}" for x, y in [WIDTH / 2, HEIGHT / 2] - aims @ project),
        ground="".join(_path(line @ project) for line in lines),
        shapes=tuple(shapes),
    )


def _view(gravity: Array) -> Array:
    """Its columns point right, down and at the viewer."""
    up = -gravity / np.linalg.norm(gravity) if gravity.any() else np.array([0.0, 0, 1])
    right = np.cross(up, [np.sin(_AZIMUTH), -np.cos(_AZIMUTH), 0])
    right /= np.linalg.norm(right)
    near = np.cos(_ELEVATION) * np.cross(right, up) + np.sin(_ELEVATION) * up
    return np.column_stack([right, np.cross(right, near), near])


def _outline(model: mujoco.MjModel, geom: int) -> tuple[Array, float]:
    """Points in the geom's frame, and the width of the pen that draws round them."""
    (radius, half, _), kind = model.geom_size[geom], _Geom(model.geom_type[geom])
    if kind == _Geom.mjGEOM_SPHERE:
        return np.zeros((2, 3)), 2 * radius
    if kind == _Geom.mjGEOM_CAPSULE:
        return np.array([[0, 0, -half], [0, 0, half]]), 2 * radius
    if kind == _Geom.mjGEOM_CYLINDER:
        turns = np.linspace(0, 2 * np.pi, 10, endpoint=False)
        rim = radius * np.column_stack([np.cos(turns), np.sin(turns)])
        return np.array([(*point, z) for point in rim for z in (-half, half)]), 0
    centre, size = model.geom_aabb[geom].reshape(2, 3)  # a mesh is drawn as its box
    return centre + size * _CORNERS, 0


def _grid(
    model: mujoco.MjModel, geom: int, origin: Array, aims: Array, radius_m: float
) -> Sequence[Array]:
    """Lines [points, 3] on a level plane or height field, wherever the camera goes."""
    low, high = aims[:, :2].min(axis=0) - 2.5 * radius_m, aims[:, :2].max(axis=0) + 2.5 * radius_m
    if _Geom(model.geom_type[geom]) == _Geom.mjGEOM_PLANE:
        gap = max(radius_m / 2, (high - low).max() / _GRID_LINES)
        xs, ys = (np.arange(low[axis], high[axis] + gap, gap) for axis in (0, 1))
        mesh = np.dstack([*np.meshgrid(xs, ys), np.full((len(ys), len(xs)), origin[2])])
        return [*mesh[:, [0, -1]], *mesh[[0, -1]].swapaxes(0, 1)]
    field = model.hfield(int(model.geom_dataid[geom]))
    (half_x, half_y, top, _), (rows, columns) = field.size, field.data.shape
    xs, ys = np.linspace(-half_x, half_x, columns), np.linspace(-half_y, half_y, rows)
    mesh = origin + np.dstack([*np.meshgrid(xs, ys), top * field.data])
    mesh = mesh[(low[1] <= mesh[:, 0, 1]) & (mesh[:, 0, 1] <= high[1])]
    mesh = mesh[:, (low[0] <= xs + origin[0]) & (xs + origin[0] <= high[0])]
    stride = max(mesh.shape[:2]) // (2 * _GRID_LINES) + 1
    mesh = mesh[::stride, ::stride]
    return [*mesh, *mesh.swapaxes(0, 1)] if mesh.size else []


def _closed(points: Array) -> str:
    hull = points[ConvexHull(points, qhull_options="QJ").vertices] if len(points) > 2 else points
    return _path(hull) + "Z"


def _path(points: Array) -> str:
    return "M" + " ".join(map(str, points.round().astype(int).ravel().tolist()))

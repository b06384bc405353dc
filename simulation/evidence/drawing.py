"""Draw an episode from the model's geoms, as outlines. It needs neither a GPU nor OpenGL."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import mujoco
import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from covey.core.values import Array, Value
from covey.simulation.terrain import up_in

WIDTH, HEIGHT = 400, 260
FRAMES_A_SECOND = 25
_MOST_FRAMES, _MOST_GEOMS = 150, 80
_GRID_LINES = 40
_STEADY_FRAMES = 4  # over which the camera smooths the base's sway
_BOX_SHARE = 0.8  # a link's mass lies at its ends, so a solid box of its inertia is too long
_DIRECTIONS = np.array([way for way in product((-1, 0, 1), repeat=3) if any(way)])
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


@dataclass(frozen=True)
class Shape:
    """The convex hull of some points, drawn round with a pen."""

    points: Array  # [frames, points, 3], in the world
    width_m: float
    moves: bool


@dataclass(frozen=True)
class EpisodeScene:
    """What there is to draw in each frame of an episode, and where the camera looks."""

    frame_s: float
    shapes: list[Shape]
    aims: Array  # [frames, 3]
    radius_m: float  # about the aim, within which the robot lies
    view: Array  # its columns point right, down and at the viewer
    grounds: dict[int, Array]  # the origin of each plane and height field, by its geom


def scene(
    model: mujoco.MjModel, states: Array, control_hz: float, most_frames: int
) -> EpisodeScene:
    """From physics states [steps, state]. Down is where gravity points."""
    stride = max(round(control_hz / FRAMES_A_SECOND), math.ceil(len(states) / most_frames), 1)
    frames = states[np.isfinite(states).all(axis=1)][::stride]
    data, rows = mujoco.MjData(model), []
    for state in frames:
        data.qpos[:] = state[1 : 1 + model.nq]
        mujoco.mj_kinematics(model, data)
        rows.append((data.xpos.copy(), data.xmat.reshape(-1, 3, 3).copy()))
    origins, axes = (np.stack(column) for column in zip(*rows, strict=True))

    is_ground = np.isin(model.geom_type, [int(kind) for kind in _GROUND])
    visible = np.flatnonzero(~is_ground & (model.geom_rgba[:, 3] > 0)).tolist()
    visible = sorted(visible, key=lambda geom: -model.geom_rbound[geom])[:_MOST_GEOMS]
    parts = [(model.geom_bodyid[geom], *_geom_outline(model, geom)) for geom in visible]
    parts += _stand_ins(model, visible)
    shapes = [
        Shape(
            points=origins[:, body, None] + np.einsum("fij,pj->fpi", axes[:, body], points),
            width_m=width_m,
            moves=bool(model.body_weldid[body]),
        )
        for body, points, width_m in parts
    ]

    root, floating = main_body(model)  # the camera follows one that floats
    framed = [
        shape
        for shape, (body, _, _) in zip(shapes, parts, strict=True)
        if shape.moves and (model.body_rootid[body] == root or not floating)
    ]
    points = np.concatenate([origins[:, [root]], *(shape.points for shape in framed)], axis=1)
    if floating:
        aims = gaussian_filter1d(origins[:, root], _STEADY_FRAMES, axis=0, mode="nearest")
        aims[:, 2] = (points[0, :, 2].min() + points[0, :, 2].max()) / 2
        points = points[:1]
    else:
        aims = np.tile((points.min(axis=(0, 1)) + points.max(axis=(0, 1))) / 2, (len(frames), 1))
    pen_m = max((shape.width_m for shape in framed), default=0.0)
    radius_m = max(float(np.linalg.norm(points - aims[0], axis=2).max()) + pen_m / 2, 0.01)
    grounds = {int(geom): data.geom_xpos[geom].copy() for geom in np.flatnonzero(is_ground)}
    return EpisodeScene(stride / control_hz, shapes, aims, radius_m, _view(up_in(model)), grounds)


def main_body(model: mujoco.MjModel) -> tuple[int, bool]:
    """The root of the heaviest tree of bodies, and whether it has a free joint."""
    root = 1 + int(model.body_subtreemass[1:].argmax())
    return root, bool(model.body_dofnum[root] == 6)


def film(model: mujoco.MjModel, states: Array, control_hz: float) -> Film:
    """An animation for a page, from physics states [steps, state]."""
    drawn = scene(model, states, control_hz, _MOST_FRAMES)
    scale = 0.42 * HEIGHT / drawn.radius_m
    project, nearer = drawn.view[:, :2] * scale, drawn.view[:, 2]
    order = sorted(drawn.shapes, key=lambda shape: (shape.moves, (shape.points[0] @ nearer).mean()))
    outlines = [
        Outline(
            paths=tuple(
                map(_closed, (shape.points if shape.moves else shape.points[:1]) @ project)
            ),
            width=round(max(shape.width_m * scale, 1), 1),
            nearness=round(rank / len(order), 2),
            moves=shape.moves,
        )
        for rank, shape in enumerate(order)
    ]
    lines = [
        line
        for geom, origin in drawn.grounds.items()
        for line in _grid(model, geom, origin, drawn.aims, drawn.radius_m)
    ]
    shifts = [WIDTH / 2, HEIGHT / 2] - drawn.aims @ project
    return Film(
        seconds=len(drawn.aims) * drawn.frame_s,
        camera=tuple(f"{x:.0f} {y:.0f}" for x, y in shifts),
        ground="".join(_path(line @ project) for line in lines),
        shapes=tuple(outlines),
    )


def field_points(model: mujoco.MjModel, geom: int, origin: Array, low: Array, high: Array) -> Array:
    """The points [rows, columns, 3] of a level height field that lie between two corners."""
    field = model.hfield(int(model.geom_dataid[geom]))
    (half_x, half_y, top, _), (rows, columns) = field.size, field.data.shape
    xs, ys = np.linspace(-half_x, half_x, columns), np.linspace(-half_y, half_y, rows)
    mesh = origin + np.dstack([*np.meshgrid(xs, ys), top * field.data])
    mesh = mesh[(low[1] <= mesh[:, 0, 1]) & (mesh[:, 0, 1] <= high[1])]
    mesh = mesh[:, (low[0] <= xs + origin[0]) & (xs + origin[0] <= high[0])]
    stride = max(mesh.shape[:2]) // (2 * _GRID_LINES) + 1
    return np.asarray(mesh[::stride, ::stride])


def _stand_ins(model: mujoco.MjModel, visible: list[int]) -> list[tuple[int, Array, float]]:
    """For each moving body with little to show, as in a model without its meshes: a box that has
    its inertia, and a link to each of its children.
    """
    parts: list[tuple[int, Array, float]] = []
    for body in np.flatnonzero(model.body_weldid).tolist():
        inertia, mass_kg = model.body_inertia[body], max(model.body_mass[body], 1e-9)
        half_m = np.sqrt(np.maximum(1.5 * (inertia.sum() - 2 * inertia) / mass_kg, 0))
        own = [model.geom_rbound[geom] for geom in visible if model.geom_bodyid[geom] == body]
        if own and max(own) >= np.linalg.norm(half_m) / 2:
            continue
        box = _rotation(model.body_iquat[body]).apply(_BOX_SHARE * half_m * _CORNERS)
        parts.append((body, model.body_ipos[body] + box, 0.0))
        for child in np.flatnonzero(model.body_parentid == body):
            link = np.array([np.zeros(3), model.body_pos[child]])
            parts.append((body, link, float(min(half_m.min(), np.linalg.norm(link) / 3))))
    return parts


def _geom_outline(model: mujoco.MjModel, geom: int) -> tuple[Array, float]:
    """As `_outline`, in the frame of the geom's body."""
    points, width_m = _outline(model, geom)
    return model.geom_pos[geom] + _rotation(model.geom_quat[geom]).apply(points), width_m


def _rotation(quaternion: Array) -> Rotation:
    return Rotation.from_quat(quaternion, scalar_first=True)


def _view(up: Array) -> Array:
    """Its columns point right, down and at the viewer."""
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
    if kind == _Geom.mjGEOM_MESH:  # its outermost vertices
        mesh = model.geom_dataid[geom]
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        return vertices[np.unique((vertices @ _DIRECTIONS.T).argmax(axis=0))].astype(float), 0
    centre, size = model.geom_aabb[geom].reshape(2, 3)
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
    mesh = field_points(model, geom, origin, low, high)
    return [*mesh, *mesh.swapaxes(0, 1)] if mesh.size else []


def _closed(points: Array) -> str:
    hull = points[ConvexHull(points, qhull_options="QJ").vertices] if len(points) > 2 else points
    return _path(hull) + "Z"


def _path(points: Array) -> str:
    return "M" + " ".join(map(str, points.round().astype(int).ravel().tolist()))

"""A clip's height map as ground for MuJoCo, and the height map of a simulated robot.

A map is in the robot's frame, so the height field takes the pose that the robot had when it looked.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import mujoco
import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.spatial.transform import Rotation

from covey.core.data.clip import Clip
from covey.core.values import Array

DEPTH_M = 8.0  # a map's heights lie within half of this above or below the robot
MAX_SIDE = 512
_FEWEST_CELLS = 16


class HeightField(NamedTuple):
    """The size of a MuJoCo height field."""

    points: int = 101  # a side
    half_width_m: float = 6.0  # to the centres of the outer cells
    height_m: float = 1.0

    def add_to(self, spec: mujoco.MjSpec, floor: mujoco.MjsGeom) -> None:
        """Turn the geom `floor` into a level height field of this size, named "terrain"."""
        size = [self.half_width_m, self.half_width_m, self.height_m, 0.5]
        heights = np.zeros(self.points**2)
        spec.add_hfield("terrain", size=size, nrow=self.points, ncol=self.points, userdata=heights)
        floor.type, floor.hfieldname = mujoco.mjtGeom.mjGEOM_HFIELD, "terrain"


@dataclass(frozen=True)
class Ground:
    heights_m: Array  # [side, side] with no gaps; rows follow x
    cell_m: float
    roughness_m: float  # a robust standard deviation of the seen heights about their plane
    position_m: Array
    rotation: Rotation

    @property
    def height_field(self) -> HeightField:
        points = len(self.heights_m)
        return HeightField(points, (points - 1) * self.cell_m / 2, DEPTH_M)

    def roughness_like(self, most_m: float) -> dict[str, float]:
        """Between points that are uniform up to r, heights spread by r / sqrt(24)."""
        roughness_m = min(float(np.sqrt(24) * self.roughness_m), most_m)
        return {"roughness_m": roughness_m} if roughness_m > 0.01 else {}

    def shifted(self, up_m: float, about_x_rad: float, about_y_rad: float) -> Self:
        tilt = Rotation.from_rotvec([about_x_rad, about_y_rad, 0])
        position_m = self.position_m + np.array([0, 0, up_m])
        return replace(self, position_m=position_m, rotation=tilt * self.rotation)

    def write_to(self, model: mujoco.MjModel, geom: str) -> None:
        """Write this map into a geom, whose size must be `height_field`."""
        floor = model.geom(geom)
        field = model.hfield(floor.dataid[0])
        lowest_m = self.heights_m.min()
        field.data[:] = (self.heights_m.T - lowest_m) / DEPTH_M
        floor.pos[:] = self.position_m + self.rotation.apply([0, 0, lowest_m])
        floor.quat[:], floor.sameframe[:] = self.rotation.as_quat(scalar_first=True), 0


def tilt_gravity(model: mujoco.MjModel, slope_deg: float, uphill_rad: float) -> None:
    """Simulate a slope as a level floor under tilted gravity."""
    slope = np.radians(slope_deg)
    up = [np.sin(slope) * np.cos(uphill_rad), np.sin(slope) * np.sin(uphill_rad), np.cos(slope)]
    sideways = model.opt.gravity * [1, 1, 0]  # a model may have tilted it already
    if sideways.any():
        level = np.array([-np.sin(uphill_rad), np.cos(uphill_rad), 0])
        sideways = Rotation.from_rotvec(slope * level).apply(sideways)
    model.opt.gravity[:] = model.opt.gravity[2] * np.array(up) + sideways


def up_in(model: mujoco.MjModel) -> Array:
    """The unit vector against gravity, or along z if there is none."""
    gravity = model.opt.gravity
    return np.asarray(-gravity / np.linalg.norm(gravity) if gravity.any() else [0.0, 0.0, 1.0])


def ground_of(clip: Clip, model: mujoco.MjModel, states: Array, control_hz: float) -> Ground | None:
    """None if the clip has no map to use. An unseen cell takes the height of the nearest seen."""
    heights, cell_m = clip.terrain, clip.header.terrain_cell_m
    if heights is None or cell_m is None or not 0.001 <= cell_m <= 1:
        return None
    seen = np.abs(heights) < DEPTH_M / 2
    if not heights.shape[0] == heights.shape[1] <= MAX_SIDE or seen.sum() < _FEWEST_CELLS:
        return None
    nearest = distance_transform_edt(~seen, return_distances=False, return_indices=True)
    plane = np.column_stack([np.argwhere(seen), np.ones(seen.sum())])
    bumps = heights[seen] - plane @ np.linalg.lstsq(plane, heights[seen])[0]
    roughness_m = 1.4826 * float(np.median(np.abs(bumps - np.median(bumps))))
    row = min(round((clip.header.terrain_s or 0) * control_hz), len(states) - 1)
    return Ground(heights[tuple(nearest)], cell_m, roughness_m, *_pose(model, states[row]))


def with_height_map(
    clip: Clip, model: mujoco.MjModel, state: Array, *, cell_m: float = 0.05, side: int = 120
) -> Clip:
    """Return a simulated clip with the height map that a perfect depth camera would have seen.

    `state` is MuJoCo's state at the clip's first row. The map has `side` by `side` cells of
    `cell_m`, centred on the robot, and shows only the parts of `model` that cannot move.

        clip = with_height_map(clip, robot.model({"roughness_m": 0.1}), states[0])
    """
    data, (position_m, rotation) = mujoco.MjData(model), _pose(model, state)
    mujoco.mj_kinematics(model, data)
    centres = (np.arange(side) - (side - 1) / 2) * cell_m
    above = np.stack(np.meshgrid(centres, centres, [DEPTH_M / 2], indexing="ij"), -1)
    down, heights = rotation.apply([0, 0, -1.0]), np.full(side * side, np.nan, np.float32)
    for geom in np.flatnonzero(model.geom_bodyid == 0).tolist():
        for cell, start in enumerate(position_m + rotation.apply(above.reshape(-1, 3))):
            if (distance_m := ray_distance(model, data, geom, start, down)) >= 0:
                heights[cell] = np.fmax(heights[cell], DEPTH_M / 2 - distance_m)
    redaction = clip.header.redaction
    if redaction.video == "none":
        redaction = redaction.model_copy(update={"video": "terrain"})
    changes = {"terrain_cell_m": cell_m, "terrain_s": 0.0, "redaction": redaction}
    header = clip.header.model_copy(update=changes)
    return replace(clip, header=header, terrain=heights.reshape(side, side))


def ray_distance(
    model: mujoco.MjModel, data: mujoco.MjData, geom: int, start: Array, direction: Array
) -> float:
    """How far a ray goes to a geom. Negative if it misses."""
    kind = model.geom_type[geom]
    if kind == mujoco.mjtGeom.mjGEOM_HFIELD:
        return float(mujoco.mj_rayHfield(model, data, geom, start, direction))
    if kind == mujoco.mjtGeom.mjGEOM_MESH:
        return float(mujoco.mj_rayMesh(model, data, geom, start, direction))
    shape = data.geom_xpos[geom], data.geom_xmat[geom], model.geom_size[geom]
    return float(mujoco.mju_rayGeom(*shape, start, direction, kind))


def _pose(model: mujoco.MjModel, state: Array) -> tuple[Array, Rotation]:
    """Of the robot's base, which is fixed at the origin unless the first joint is free."""
    if model.jnt_type[0] != mujoco.mjtJoint.mjJNT_FREE or not np.linalg.norm(state[4:8]) > 0:
        return np.zeros(3), Rotation.identity()
    return np.array(state[1:4], dtype=float), Rotation.from_quat(state[4:8], scalar_first=True)

"""The depth camera in the hand. It looks straight down, and its picture leaves out the fingers."""

from dataclasses import dataclass

import numpy as np

from covey.core.policy.rotations import to_body
from covey.core.values import Array

PIXELS = 8  # a side
LINK_M = 0.25
HEIGHT_M = 0.19  # above the table, with the lift at zero

_ACROSS = 0.55 * (2 * (np.arange(PIXELS) + 0.5) / PIXELS - 1)
# [pixels, 3] in the hand's frame. Each falls by one, so that distance along it is depth.
RAYS = np.stack(np.broadcast_arrays(_ACROSS[:, None], _ACROSS, -1.0), axis=-1).reshape(-1, 3)


@dataclass(frozen=True)
class Solid:
    round: bool  # an upright cylinder; else a box
    half_m: tuple[float, float, float]


def hand(joints: Array) -> tuple[Array, Array]:
    """The camera's position [n, 3] and heading [n]."""
    angles = np.cumsum(joints[:, :2], axis=1)
    reach = LINK_M * np.column_stack([np.cos(angles).sum(axis=1), np.sin(angles).sum(axis=1)])
    return np.column_stack([reach, HEIGHT_M + joints[:, 2]]), angles[:, 1]


def picture(joints: Array, position: Array, rotation: Array, round_: Array, half_m: Array) -> Array:
    """True depths [n, pixels] of the table, and of one solid at `position`, with `rotation`."""
    origin, heading = hand(joints)
    cos, sin, zero = np.cos(heading), np.sin(heading), np.zeros_like(heading)
    axes = (cos, sin, zero), (-sin, cos, zero), (zero, zero, zero + 1)
    frame = np.stack([to_body(rotation, np.column_stack(axis)) for axis in axes], axis=1)
    # In these units the solid fills the cube from -1 to 1.
    start = (to_body(rotation, origin - position) / half_m)[:, None]
    rays = RAYS @ frame / half_m[:, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        middle, half = -start / rays, 1 / np.abs(rays)
        enters, leaves = (middle - half).max(axis=2), (middle + half).min(axis=2)
        # A cylinder is the part of that cube within one of its axis.
        square = rays[..., 0] ** 2 + rays[..., 1] ** 2
        nearest = -(start[..., 0] * rays[..., 0] + start[..., 1] * rays[..., 1]) / square
        inside = np.sqrt(nearest**2 - (start[..., 0] ** 2 + start[..., 1] ** 2 - 1) / square)
        enters = np.where(round_[:, None], np.maximum(enters, nearest - inside), enters)
        leaves = np.where(round_[:, None], np.minimum(leaves, nearest + inside), leaves)
    hits, table = (enters > 0) & (enters <= leaves), origin[:, 2:]
    return np.where(hits, np.minimum(enters, table), table)

"""Compare frames on a coarse grid, allowing for what moved."""

import cv2
import numpy as np

from covey.core.values import Array
from covey.privacy.redaction.vision.light import curve

CELLS = 192  # along the longer side
MIN_CELLS = 32  # optical flow needs them
CHANGE = 24  # of 255, after brightening


def shrink(picture: Array) -> Array:
    scale = CELLS / max(picture.shape[:2])
    size = [max(MIN_CELLS, round(side * scale)) for side in picture.shape[1::-1]]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA)


def origins(small: Array, other: Array) -> Array:
    """For each cell of `small`, its place [h, w, 2] in `other`."""
    table = curve(other)
    first, second = (
        cv2.LUT(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), table) for picture in (small, other)
    )
    tracker = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    tracker.setFinestScale(1)
    places: Array = tracker.calc(first, second, np.zeros((*first.shape, 2), np.float32))
    places[..., 0] += np.arange(small.shape[1])
    places[..., 1] += np.arange(small.shape[0])[:, None]
    return places


def carry(grid: Array, places: Array) -> Array:
    columns, rows = cv2.split(places)
    return cv2.remap(grid, columns, rows, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def unseen(small: Array, other: Array) -> Array:
    """The cells of `small` that `other` shows neither in place nor moved."""
    table = curve(other)
    now, before = cv2.LUT(small, table), cv2.LUT(other, table)
    new = _differs(now, before)
    if new.any():
        new &= _differs(now, carry(before, origins(small, other)))
    solid: Array = cv2.morphologyEx(new.view(np.uint8), cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
    return solid > 0


def _differs(now: Array, before: Array) -> Array:
    """From all of a cell's neighbours, so that an edge may shift by one."""
    near = np.ones((3, 3), np.uint8)
    above = cv2.subtract(now, cv2.dilate(before, near))
    below = cv2.subtract(cv2.erode(before, near), now)
    differs: Array = cv2.inRange(cv2.max(above, below), (0,) * 3, (CHANGE,) * 3) == 0
    return differs

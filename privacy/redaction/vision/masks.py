"""Decide what to cover in every frame, from searches of a few key frames.

- A key frame is the first, the last, one that shows something new, or one after MAX_GAP_S.
- What a search finds is covered for HOLD_S before and after, and at least as far as the key frames
  on either side: both where it was found and where optical flow carries it.
- What neither of the key frames around a frame shows was never searched, so it is covered too.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeAlias

import cv2
import numpy as np

from covey.core.errors import InputError
from covey.core.values import Array
from covey.privacy.redaction.vision.media import Frame
from covey.privacy.redaction.vision.motion import carry, origins, shrink, unseen

HOLD_S = 1.5
MIN_GAP_S, MAX_GAP_S = 0.4, 1.5
ALL_TURNS_GAP_S = 1.0
NEW_CELLS = 12  # so many make a key frame
MARGIN_CELLS = 4
MAX_HELD_BYTES = 2**31
FILL = 128

Find: TypeAlias = Callable[[Array, Callable[[Array], bool]], Array]
"""Boxes for a picture. Its second argument says, of a first set of boxes, whether to look again."""


@dataclass
class _BufferedFrame:
    frame: Frame
    small: Array
    cover: Array
    new: Array  # cells that the key frame before it does not show
    onward: Array | None = None  # where its cells lie in the next frame


@dataclass
class _Trail:
    time_s: float
    detected: Array
    carried: Array


def covers(frames: Iterable[Frame], find: Find) -> Iterator[tuple[Frame, Array]]:
    """Each frame, with a coarse grid that is true where it must be covered."""
    window = _Window(find)
    for frame in frames:
        window.add(frame)
        yield from window.settled()
    yield from window.rest()


def fill(picture: Array, cover: Array) -> tuple[Array, float]:
    """The picture with solid grey wherever the grid is true, and the share of it that is."""
    size = picture.shape[1::-1]
    where = cv2.resize(cover.view(np.uint8), size, interpolation=cv2.INTER_NEAREST_EXACT)
    filled = cv2.copyTo(np.full_like(picture, FILL), where, picture.copy())
    return filled, cv2.countNonZero(where) / where.size


def paint(boxes: Array, shape: tuple[int, ...]) -> Array:
    """A grid that is true in every cell that a box touches."""
    grid = np.zeros(shape[:2], bool)
    for left, top, right, bottom in np.clip(boxes, 0, 1) * np.tile(shape[1::-1], 2):
        grid[int(top) : int(np.ceil(bottom)), int(left) : int(np.ceil(right))] = True
    return grid


class _Window:
    """The frames that a later key frame can still reach."""

    def __init__(self, find: Find) -> None:
        self._find = find
        self._held: deque[_BufferedFrame] = deque()
        self._trails: list[_Trail] = []
        self._key: _BufferedFrame | None = None
        self._all_turns_s = -np.inf
        self._has_unboxed = True

    def add(self, frame: Frame) -> None:
        if len(self._held) * frame.pixels.nbytes > MAX_HELD_BYTES:
            raise InputError(
                f"{HOLD_S} s of this video take over {MAX_HELD_BYTES // 2**30} GiB of memory; "
                "lower its size or its frame rate"
            )
        small = shrink(frame.pixels)
        new = unseen(small, self._key.small) if self._key else np.ones(small.shape[:2], bool)
        current = _BufferedFrame(frame, small, np.zeros_like(new), new)
        self._hold_forwards(current)
        self._held.append(current)
        gap_s = frame.time_s - self._key.frame.time_s if self._key else np.inf
        if gap_s >= MAX_GAP_S or (gap_s >= MIN_GAP_S and (new & ~current.cover).sum() >= NEW_CELLS):
            self._search(current)

    def settled(self) -> Iterator[tuple[Frame, Array]]:
        oldest_s = self._held[-1].frame.time_s - HOLD_S
        while self._held[0] is not self._key and self._held[0].frame.time_s < oldest_s:
            oldest = self._held.popleft()
            yield oldest.frame, oldest.cover

    def rest(self) -> Iterator[tuple[Frame, Array]]:
        if self._held and self._held[-1] is not self._key:
            self._search(self._held[-1])
        return ((held.frame, held.cover) for held in self._held)

    def _search(self, current: _BufferedFrame) -> None:
        boxes = self._find(
            current.frame.pixels, lambda boxes: self._needs_all_turns(current, boxes)
        )
        detected = paint(boxes, current.small.shape)
        current.cover |= detected
        for held in list(self._held)[-2::-1]:
            if held is self._key:
                break
            if (held.new & ~held.cover).any():
                held.cover |= _boxed(held.new & unseen(held.small, current.small))
        if detected.any():
            self._hold_backwards(detected)
            self._trails.append(_Trail(current.frame.time_s, detected, detected.astype(np.float32)))
        self._key = current

    def _needs_all_turns(self, current: _BufferedFrame, boxes: Array) -> bool:
        """Whether something new had no box, and a search of all four turns is due."""
        self._has_unboxed |= bool(
            (current.new & ~paint(boxes, current.new.shape)).sum() >= NEW_CELLS
        )
        if not self._has_unboxed or current.frame.time_s - self._all_turns_s < ALL_TURNS_GAP_S:
            return False
        self._has_unboxed, self._all_turns_s = False, current.frame.time_s
        return True

    def _hold_forwards(self, current: _BufferedFrame) -> None:
        if not self._key:
            return
        oldest_s = min(current.frame.time_s - HOLD_S, self._key.frame.time_s)
        self._trails = [trail for trail in self._trails if trail.time_s >= oldest_s]
        if self._trails:
            places = origins(current.small, self._held[-1].small)
            for trail in self._trails:
                trail.carried = carry(trail.carried, places)
                current.cover |= _reached(trail.detected, trail.carried)

    def _hold_backwards(self, detected: Array) -> None:
        carried = detected.astype(np.float32)
        for later, earlier in pairwise(reversed(self._held)):
            if earlier.onward is None:
                earlier.onward = origins(earlier.small, later.small)
            carried = carry(carried, earlier.onward)
            earlier.cover |= _reached(detected, carried)


def _reached(detected: Array, carried: Array) -> Array:
    """Where it was and where it went, the latter with a margin, because flow lags at edges."""
    reached: Array = detected | (_widened((carried > 0.4) & ~detected) > 0)
    return reached


def _widened(cells: Array) -> Array:
    return cv2.dilate(cells.view(np.uint8), np.ones((2 * MARGIN_CELLS + 1,) * 2, np.uint8))


def _boxed(cells: Array) -> Array:
    """Rectangles with a margin, because an outline would show a figure."""
    patches = cv2.connectedComponentsWithStats(_widened(cells))[2][1:]
    grid = np.zeros_like(cells)
    for left, top, width, height, _ in patches:
        grid[top : top + height, left : left + width] = True
    return grid

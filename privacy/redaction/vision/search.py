"""Run every layer on a picture, whichever way up it is.

The person detector misses people who lie sideways or upside down in the picture. So all four
quarter turns are tried now and then, and the turn with the surest box leads until the next time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from covey.core.values import Array
from covey.privacy.redaction.vision.detectors import Faces, Objects, People, Text
from covey.privacy.redaction.vision.light import brighten, too_dark

LEAD_SCORE = 0.3
SCREEN_SCORE = 0.8  # any dim rectangle looks a little like one
OTHER_SCORE = 0.8  # a picture the wrong way up brings false alarms


@dataclass(frozen=True)
class Pixels:
    """The most that each layer works on."""

    people: int
    faces: int
    text: int


VIDEO = Pixels(people=512 * 288, faces=960 * 544, text=768 * 448)
PICTURE = Pixels(people=800 * 608, faces=1920 * 1088, text=1280 * 960)


@dataclass
class Search:
    people: People
    faces: Faces | None
    text: Text | None
    pixels: Pixels
    lead: int = 0  # quarter turns, anticlockwise

    def __call__(self, picture: Array, needs_all_turns: Callable[[Array], bool]) -> Array:
        """Boxes from every layer. `needs_all_turns` is given those of the leading turn."""
        if too_dark(picture):
            return np.array([[0.0, 0.0, 1.0, 1.0]])
        bright = brighten(picture)
        objects = self.people(turned := _turn(bright, self.lead), self.pixels.people)
        boxes = _turn_back(self._all_layers(turned, objects), self.lead)
        if not needs_all_turns(boxes):
            return boxes
        return np.vstack([boxes, *self._other_turns(bright, objects)])

    def _other_turns(self, picture: Array, leading: Objects) -> Iterator[Array]:
        others = {
            turn: self.people(_turn(picture, turn), self.pixels.people)
            for turn in range(4)
            if turn != self.lead
        }
        best = max(others, key=lambda turn: _evidence(others[turn]))
        if _evidence(others[best]) > _evidence(leading) + 1:
            self.lead = best
            yield _turn_back(self._all_layers(_turn(picture, best), others[best]), best)
        for turn, objects in others.items():
            yield _turn_back(objects.boxes[objects.bodies > OTHER_SCORE], turn)

    def _all_layers(self, picture: Array, objects: Objects) -> Array:
        boxes = [objects.boxes[(objects.bodies > LEAD_SCORE) | (objects.screens > SCREEN_SCORE)]]
        if self.faces:
            boxes.append(self.faces(picture, self.pixels.faces))
        if self.text:
            boxes.append(self.text(picture, self.pixels.text))
        return np.vstack(boxes)


def _evidence(objects: Objects) -> float:
    """The surest box alone counts, because a turned person often gets several weaker ones."""
    sure = objects.bodies.max(initial=OTHER_SCORE)
    return float(-np.log(max(1 - sure, 1e-4)))


def _turn(picture: Array, turns: int) -> Array:
    return np.ascontiguousarray(np.rot90(picture, turns))


def _turn_back(boxes: Array, turns: int) -> Array:
    for _ in range(turns):
        left, top, right, bottom = boxes.T
        boxes = np.stack([1 - bottom, left, 1 - top, right], 1)
    return boxes

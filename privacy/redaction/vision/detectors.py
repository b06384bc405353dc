"""Find people, faces and text in one picture.

Each detector takes RGB [h, w, 3] and the most pixels that it may work on. Boxes are [n, 4]: left,
top, right and bottom, as shares of the picture, with a margin already added.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import onnxruntime

from covey.core.errors import InputError
from covey.core.inference.session import session_options
from covey.core.values import Array

STRIDE = 32

# COCO's numbers.
PERSON, VEHICLES, SCREENS = [1], [2, 3, 4, 6, 7, 8], [72, 73, 77]

FACE_SCORE, TEXT_SCORE = 0.3, 0.2
BODY_MARGIN, FACE_MARGIN = 0.1, 0.3  # of the box, on each side
TEXT_MARGIN = 1.0  # of a line's thickness, because the network marks only its core


@dataclass(frozen=True)
class Objects:
    boxes: Array
    bodies: Array  # [n], the chance that a box holds a person or a vehicle
    screens: Array  # [n]


class People:
    def __init__(self, path: Path, threads: int) -> None:
        self._network = _Network(path, threads, ranks=[2, 2])

    def __call__(self, picture: Array, pixels: int) -> Objects:
        classes, boxes = self._network(_fit(picture, pixels) / np.float32(255))
        centre, half = boxes[:, :2], boxes[:, 2:] * (0.5 + BODY_MARGIN)
        bodies, screens = classes[:, PERSON + VEHICLES].sum(1), classes[:, SCREENS].sum(1)
        return Objects(np.hstack([centre - half, centre + half]), bodies, screens)


class Faces:
    def __init__(self, path: Path) -> None:
        try:
            self._network = cv2.FaceDetectorYN.create(str(path), "", (STRIDE, STRIDE), FACE_SCORE)
            self(np.zeros((64, 64, 3), np.uint8), 64**2)
        except cv2.error as error:
            raise _unusable(path, error.err) from None

    def __call__(self, picture: Array, pixels: int) -> Array:
        small = cv2.cvtColor(_fit(picture, pixels), cv2.COLOR_RGB2BGR)
        self._network.setInputSize(size := (small.shape[1], small.shape[0]))
        faces: Array | None = self._network.detect(small)[1]
        if faces is None:
            return np.empty((0, 4))
        corner, extent = faces[:, :2] / size, faces[:, 2:4] / size
        return np.hstack([corner - FACE_MARGIN * extent, corner + (1 + FACE_MARGIN) * extent])


class Text:
    def __init__(self, path: Path, threads: int) -> None:
        self._network = _Network(path, threads, ranks=[4])

    def __call__(self, picture: Array, pixels: int) -> Array:
        small = _fit(picture, pixels)[..., ::-1] / np.float32(255)
        chance = self._network((small - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))[0][0, 0]
        marked = (chance > TEXT_SCORE).astype(np.uint8)
        lines = cv2.connectedComponentsWithStats(marked)[2][1:]
        corner, extent = lines[:, :2], lines[:, 2:4]
        margin = 2 + TEXT_MARGIN * lines[:, 4:] / extent.max(1, keepdims=True)
        size = chance.shape[::-1]
        return np.hstack([(corner - margin) / size, (corner + extent + margin) / size])


class _Network:
    def __init__(self, path: Path, threads: int, *, ranks: list[int]) -> None:
        options = session_options(threads)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._path, self._ranks = path, ranks
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class
            raise _unusable(path, error) from None

    def __call__(self, picture: Array) -> list[Array]:
        batch = np.ascontiguousarray(picture.transpose(2, 0, 1)[None], np.float32)
        try:
            outputs: list[Array] = self._session.run(
                None, {self._session.get_inputs()[0].name: batch}
            )
        except Exception as error:
            raise _unusable(self._path, error) from None
        if [output.ndim for output in outputs] != self._ranks:
            raise _unusable(self._path, "its outputs have other shapes")
        if not all(np.isfinite(output).all() for output in outputs):  # NaN passes no threshold
            raise _unusable(self._path, "its outputs are not finite")
        return outputs


def _fit(picture: Array, pixels: int) -> Array:
    """Within about `pixels`, at most doubled, and with sides that the networks can divide."""
    height, width = picture.shape[:2]
    scale = min(math.sqrt(pixels / (height * width)), 2)
    size = [max(2, round(side * scale / STRIDE)) * STRIDE for side in (width, height)]
    return cv2.resize(picture, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)


def _unusable(path: Path, cause: object) -> InputError:
    cause = str(cause).strip().partition("\n")[0]
    return InputError(
        f"{path}: not the model that belongs here ({cause}); delete it and run `covey models fetch`"
    )

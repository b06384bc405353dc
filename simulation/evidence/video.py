"""Paint an episode's scene as a video. It needs no display, GPU or OpenGL."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import cv2
import mujoco
import numpy as np
from PIL import Image

from covey.core.errors import InputError
from covey.core.system.files import refuse_existing, staged
from covey.core.values import Array
from covey.privacy.redaction.vision.media import Frame, write_video
from covey.simulation.evidence.drawing import EpisodeScene, field_points, scene

WIDTH, HEIGHT = 640, 400
_MOST_FRAMES = 1500
_END_S = 1.0  # for which the last frame stays
_DISTANCE = 5.0  # of the camera, in the scene's radii
_REACH = 4.0  # of the ground about the robot, in the same
_SUBPIXEL_BITS = 4
_SKY, _TILES = np.array([240, 244, 248]), np.array([[214, 220, 227], [188, 197, 208]])
_FAR, _NEAR, _FIXED = np.array([20, 62, 120]), np.array([110, 170, 235]), np.array([205, 195, 175])
_INK, _SHADOW = np.array([25, 38, 56]), np.array([150, 160, 173])


def check_destination(out: Path) -> None:
    if out.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"{out}: a video's name must end in .mp4 or .gif")
    refuse_existing(out)


def write_episode(
    out: Path, model: mujoco.MjModel, states: Array, control_hz: float, captions: Sequence[str]
) -> None:
    """Write an MP4 or a GIF of physics states [steps, state], with a caption for each step."""
    drawn = scene(model, states, control_hz, _MOST_FRAMES)
    frames = _frames(model, drawn, control_hz, captions)
    if out.suffix.lower() == ".mp4":
        write_video(frames, out)
        return
    pictures = (Image.fromarray(frame.pixels) for frame in frames)
    palette = next(pictures).quantize(128)  # one for all is far quicker, and does not flicker
    others = (picture.quantize(palette=palette, dither=Image.Dither.NONE) for picture in pictures)
    with staged(out) as partial:
        duration_ms = 1000 * drawn.frame_s
        palette.save(
            partial, "GIF", save_all=True, append_images=others, duration=duration_ms, loop=0
        )


def _frames(
    model: mujoco.MjModel, drawn: EpisodeScene, control_hz: float, captions: Sequence[str]
) -> Iterator[Frame]:
    count = len(drawn.aims)
    for frame in range(count):
        pixels = _Painter(drawn, frame).paint(model)
        step = -1 if frame == count - 1 else round(frame * drawn.frame_s * control_hz)
        font = cv2.FONT_HERSHEY_SIMPLEX
        cv2.putText(pixels, captions[step], (12, 24), font, 0.5, _INK.tolist(), 1, cv2.LINE_AA)
        yield Frame(frame * drawn.frame_s, pixels)
    for frame in range(count, count + round(_END_S / drawn.frame_s)):
        yield Frame(frame * drawn.frame_s, pixels)


class _Painter:
    """Paints one frame in perspective, from back to front."""

    def __init__(self, drawn: EpisodeScene, frame: int) -> None:
        self._scene, self._frame, self._aim = drawn, frame, drawn.aims[frame]
        self._scale = 0.36 * HEIGHT / drawn.radius_m  # pixels to a metre, at the aim
        self._pixels = np.full((HEIGHT, WIDTH, 3), _SKY, np.uint8)

    def paint(self, model: mujoco.MjModel) -> Array:
        drawn, frame = self._scene, self._frame
        for geom, origin in drawn.grounds.items():
            self._ground(model, geom, origin)
        depths = [self._local(shape.points[frame])[:, 2].mean() for shape in drawn.shapes]
        for depth, shape in sorted(
            zip(depths, drawn.shapes, strict=True), key=lambda pair: (pair[1].moves, pair[0])
        ):
            nearness = np.clip(0.5 + 2 * depth / drawn.radius_m, 0, 1)
            colour = _FAR + nearness * (_NEAR - _FAR) if shape.moves else _FIXED
            pen = shape.width_m * self._scale
            self._hull(shape.points[frame], 0.6 * colour, pen + 2)
            self._hull(shape.points[frame], colour, pen)
        return self._pixels

    def _ground(self, model: mujoco.MjModel, geom: int, origin: Array) -> None:
        """Tiles that stay where they are in the world, and fade with distance from the robot."""
        reach_m = _REACH * self._scene.radius_m
        low, high = self._aim[:2] - reach_m, self._aim[:2] + reach_m
        is_plane = model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_PLANE
        if is_plane:
            tile_m = 2.0 ** np.round(np.log2(reach_m / 6))
            xs, ys = (np.arange(low[axis] // tile_m, high[axis] / tile_m + 1) for axis in (0, 1))
            heights = np.full((len(ys), len(xs)), origin[2])
            mesh = np.dstack([*np.meshgrid(tile_m * xs, tile_m * ys), heights])
        else:
            mesh = field_points(model, geom, origin, low, high)
        if min(mesh.shape[:2]) < 2:
            return
        corners = mesh[:-1, :-1], mesh[:-1, 1:], mesh[1:, 1:], mesh[1:, :-1]
        tiles = np.stack(corners, axis=2).reshape(-1, 4, 3)
        centres, sides_m = tiles.mean(axis=1), (mesh[1, 1] - mesh[0, 0])[:2]
        numbers = np.floor(centres[:, :2] / sides_m + 0.25).astype(int)  # centres may lie on edges
        colours = _TILES[numbers.sum(axis=1) % 2]
        fades = np.linalg.norm(centres[:, :2] - self._aim[:2], axis=1) / reach_m
        colours = colours + np.minimum(fades, 1)[:, None] ** 3 * (_SKY - colours)
        projected, order = self._project(tiles), np.argsort(self._local(centres)[:, 2])
        for tile in order[fades[order] < 1]:
            self._fill(projected[tile], colours[tile])
        for shape in self._scene.shapes if is_plane else ():
            if shape.moves:
                shadow = shape.points[self._frame].copy()
                shadow[:, 2] = origin[2]
                self._hull(shadow, _SHADOW, shape.width_m * self._scale)

    def _local(self, points: Array) -> Array:
        return np.asarray((points - self._aim) @ self._scene.view)

    def _project(self, points: Array) -> Array:
        local = self._local(points)
        distance = np.maximum(1 - local[..., 2:] / (_DISTANCE * self._scene.radius_m), 0.1)
        pixels = local[..., :2] * self._scale / distance + [WIDTH / 2, HEIGHT / 2]
        return np.asarray(np.clip(pixels, -1e4, 1e4) * 2**_SUBPIXEL_BITS).astype(np.int32)

    def _hull(self, points: Array, colour: Array, pen: float) -> None:
        hull = cv2.convexHull(self._project(points))
        self._fill(hull, colour)
        if pen >= 1:
            outline = np.concatenate([hull, hull[:1]])  # so that a single point is drawn too
            width = min(round(pen), WIDTH)
            cv2.polylines(
                self._pixels, [outline], False, colour.tolist(), width, cv2.LINE_AA, _SUBPIXEL_BITS
            )

    def _fill(self, polygon: Array, colour: Array) -> None:
        cv2.fillPoly(self._pixels, [polygon], colour.tolist(), cv2.LINE_AA, _SUBPIXEL_BITS)

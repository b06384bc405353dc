"""Pictures and points from ROS 2 messages."""

from typing import Any

import cv2
import numpy as np

from covey.core.importing.decoding import UndecodableError
from covey.core.importing.mapping import Mount
from covey.core.values import Array

MAX_POINTS = 2**16  # a denser cloud is thinned evenly
DEPTH = {"16UC1": ("u2", 1e-3), "32FC1": ("f4", 1.0)}  # with metres for each unit

# ROS names a Bayer pattern by its first row, and OpenCV by its second.
_COLOURS = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "8UC1": (1, cv2.COLOR_GRAY2RGB),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "bayer_rggb8": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr8": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg8": (1, cv2.COLOR_BayerGB2RGB),
}


def pixels(message: Any) -> Array:
    """RGB, from an Image or a CompressedImage."""
    if hasattr(message, "format"):
        bgr = cv2.imdecode(message.data, cv2.IMREAD_COLOR) if len(message.data) else None
        if bgr is None:
            raise UndecodableError(f"no JPEG or PNG picture, with format {message.format!r}")
        image: Array = bgr[:, :, ::-1]
    elif message.encoding in _COLOURS:
        depth, conversion = _COLOURS[message.encoding]
        image = _grid(message, message.step, depth)
        image = image if conversion is None else cv2.cvtColor(image, conversion)
    else:
        raise UndecodableError(f"the encoding {message.encoding} is not read; record 8-bit colour")
    if not all(2 <= side <= 8192 for side in image.shape[:2]):
        raise UndecodableError("a picture's sides need 2 to 8,192 pixels")
    return np.ascontiguousarray(image)


def cloud_points(message: Any) -> Array:
    """[n, 3] in the sensor's frame, from a PointCloud2."""
    rows = _grid(message, message.row_step, message.point_step).reshape(-1, message.point_step)
    fields, columns = {field.name: field for field in message.fields}, []
    for name in "xyz":
        if name not in fields or fields[name].datatype not in (7, 8):
            raise UndecodableError("its points lack x, y and z as floats")
        start, size = fields[name].offset, 4 if fields[name].datatype == 7 else 8
        columns.append(rows[:, start : start + size].copy().view(f"{_order(message)}f{size}"))
    points = np.hstack(columns)
    return _upright(points) if "optical" in message.header.frame_id else points


def depth_points(message: Any, intrinsics: Array) -> Array:
    """[n, 3] in the camera's frame with x forward, from a depth Image and CameraInfo's matrix."""
    kind, metres = DEPTH[message.encoding]
    raw = _grid(message, message.step, int(kind[1])).view(_order(message) + kind)[:, :, 0]
    rows, columns = np.nonzero(np.isfinite(raw) & (raw > 0))
    (fx, _, cx), (_, fy, cy), _ = intrinsics.reshape(3, 3)
    if not (fx > 0 and fy > 0):
        raise UndecodableError("its camera is not calibrated")
    depth = raw[rows, columns] * metres
    return _upright(np.column_stack([(columns - cx) / fx * depth, (rows - cy) / fy * depth, depth]))


def in_body(points: Array, mount: Mount | None) -> Array:
    points = points[np.isfinite(points).all(axis=1)]
    points = points[:: len(points) // (MAX_POINTS + 1) + 1]
    if mount:
        for axis, angle in zip(np.eye(3), np.radians(mount.roll_pitch_yaw_deg), strict=True):
            points = points @ cv2.Rodrigues(axis * angle)[0].T
        points = points + mount.position_m
    return points.astype(np.float32)


def _grid(message: Any, step: int, size: int) -> Array:
    """Bytes [height, width, size], without the padding after each row."""
    rows = message.data.reshape(message.height, step)[:, : message.width * size]
    return np.ascontiguousarray(rows).reshape(message.height, message.width, size)


def _order(message: Any) -> str:
    return ">" if message.is_bigendian else "<"


def _upright(optical: Array) -> Array:
    """An optical frame has z forward and y down."""
    return np.asarray(optical[:, [2, 0, 1]] * (1, -1, -1))

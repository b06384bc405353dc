"""Resize a picture, one axis after another."""

import numpy as np
import torch
from torch import Tensor

from covey.core.model.graph.operators.tensors import Operators, bounded
from covey.core.values import Array


def _resize(
    x: Tensor,
    roi: list[float] | None = None,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    *,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    """`roi` and `extrapolation_value` apply only to tf_crop_and_resize, which is refused."""
    for index, axis in enumerate(axes or range(x.ndim)):
        old = x.shape[axis]
        scale = sizes[index] / old if sizes else (scales or [])[index]
        new = sizes[index] if sizes else int(np.float32(old) * np.float32(scale))
        if scale == 1:
            continue
        moved = x.movedim(axis, -1)
        bounded([*moved.shape[:-1], new])
        positions = _positions(old, new, scale, coordinate_transformation_mode)
        if mode == "nearest":
            nearest = _nearest(positions, nearest_mode).clip(0, old - 1)
            x = x.index_select(axis, torch.from_numpy(nearest).long())
            continue
        taps, weights = _taps(positions, mode, cubic_coeff_a)
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < old))
            weights /= weights.sum(axis=0)
        pairs = zip(torch.tensor(taps.clip(0, old - 1)).long(), torch.tensor(weights), strict=True)
        parts = [moved.index_select(-1, tap) * weight.float() for tap, weight in pairs]
        x = sum(parts[1:], parts[0]).movedim(-1, axis).type_as(x)
    return x


def _positions(old: int, new: int, scale: float, mode: str) -> Array:
    """Where each new pixel lies among the old ones. In float32, so that ties fall as on a robot."""
    pixels, factor = np.arange(new, dtype=np.float32), np.float32(scale)
    centred: Array = (pixels + 0.5) / factor - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + old / 2 * (1 - new / (scale * old))
        case "pytorch_half_pixel":
            return centred if new > 1 else pixels
        case "align_corners":
            return pixels * (old - 1) / max(new - 1, 1)
        case "asymmetric":
            return pixels / factor
        case "tf_half_pixel_for_nn":
            return (pixels + 0.5) / factor
    raise ValueError(f"coordinate_transformation_mode = {mode} is not implemented")


def _nearest(positions: Array, mode: str) -> Array:
    rounded: dict[str, Array] = {
        "round_prefer_floor": np.ceil(positions - 0.5),
        "round_prefer_ceil": np.floor(positions + 0.5),
        "floor": np.floor(positions),
        "ceil": np.ceil(positions),
    }
    return rounded[mode]


def _taps(positions: Array, mode: str, a: float) -> tuple[Array, Array]:
    """The old pixels [taps, new] that each new one mixes, and their weights (Keys 1981)."""
    taps = np.floor(positions) + np.array({"linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode])[:, None]
    gap = np.abs(positions - taps)
    if mode == "linear":
        return taps, 1 - gap
    near, far = ((a + 2) * gap - a - 3) * gap**2 + 1, a * (((gap - 5) * gap + 8) * gap - 4)
    return taps, np.where(gap <= 1, near, far)


OPERATORS: Operators = {"Resize": _resize}

"""Give each step of an episode the picture that a camera had last recorded in a package."""

import numpy as np

from covey.core.package.reader import Package
from covey.core.package.video import TICKS_HZ
from covey.core.pictures import JpegList, picture_channel, to_jpeg
from covey.core.policy.contract import Camera
from covey.core.values import Array

MAX_AGE_S = 0.5
_TICK_S = 1 / TICKS_HZ  # to which a video's times are rounded


def pictures_at(
    package: Package, number: int, camera: Camera, start_s: float, time_s: Array
) -> Array | None:
    """The channel for steps at these times, or None unless each has a picture that is fresh.

    No picture is from before `start_s`, where the episode begins. Its first steps take the next.
    """
    if number not in package.cameras:
        return None
    first_s = max(start_s, time_s[0] - MAX_AGE_S) - _TICK_S
    taken_s, jpegs = [], []
    for picture in package.pictures(number, first_s, time_s[-1] + _TICK_S):
        taken_s.append(picture.time_s)
        jpegs.append(to_jpeg(picture.pixels, camera))
    if not jpegs:
        return None
    numbers = (np.searchsorted(taken_s, time_s + _TICK_S, side="right") - 1).clip(0)
    if np.abs(time_s - np.array(taken_s)[numbers]).max() > MAX_AGE_S + _TICK_S:
        return None
    return picture_channel(JpegList(camera, jpegs), numbers)

"""Brighten a dark picture for the detectors, as whoever receives it could."""

import math

import cv2
import numpy as np

from covey.core.values import Array

MAX_GAIN = 16
DIM_MEDIAN = 0.3


def curve(picture: Array) -> Array:
    """A table [256] that stretches the highlights to white, then lifts a dim median."""
    median, top = np.percentile(_sample(picture), (50, 99))
    top = max(top, 255 / MAX_GAIN)
    middle = float(np.clip(median / top, 0.05, DIM_MEDIAN))
    power = math.log(DIM_MEDIAN) / math.log(middle)
    table: Array = np.rint(255 * np.minimum(np.arange(256) / top, 1) ** power).astype(np.uint8)
    return table


def brighten(picture: Array) -> Array:
    table = curve(picture)
    if table[32] > 96:  # so much gain lifts the sensor's noise too
        picture = cv2.GaussianBlur(picture, (0, 0), 1)
    return cv2.LUT(picture, table)


def too_dark(picture: Array) -> bool:
    """No detector can be trusted on it."""
    return bool(np.percentile(_sample(picture), 99) < 255 / MAX_GAIN)


def _sample(picture: Array) -> Array:
    step = max(1, min(picture.shape[:2]) // 64)
    brightest: Array = picture[::step, ::step].max(2)
    return brightest

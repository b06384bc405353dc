"""The rules in time. The subject is a red patch, so that every leaked pixel can be counted."""

import cv2
import numpy as np
import pytest

from covey.core.errors import InputError
from covey.privacy.redaction.vision import masks
from covey.privacy.redaction.vision.masks import covers, fill
from covey.privacy.redaction.vision.media import Frame

NOISE = np.random.default_rng(0).uniform(40, 200, (12, 100)).astype(np.uint8)
WALL = np.dstack([cv2.resize(NOISE, (1600, 108), interpolation=cv2.INTER_CUBIC)] * 3)


def film(times, place, pan=lambda time_s: 0):
    for time_s in times:
        pixels = WALL[:, (left := round(pan(time_s))) : left + 192].copy()
        if (x := place(time_s)) is not None:
            patch = pixels[30:70, max(round(x), 0) : max(round(x) + 16, 0)]
            patch[:] = 255, 0, 0
        yield Frame(time_s, pixels)


def red(pixels):
    return (pixels[..., 0] > 250) & (pixels[..., 1] < 5)


class Finder:
    def __init__(self, misses=()):
        self.misses, self.searches, self.surveys = misses, 0, 0

    def __call__(self, pixels, doubt):
        x, y, width, height = cv2.boundingRect(red(pixels).view(np.uint8))
        boxes = np.array([[x - 3, y - 3, x + width + 3, y + height + 3]]) / (192, 108, 192, 108)
        if not width or self.searches in self.misses:
            boxes = boxes[:0]
        self.searches += 1
        self.surveys += doubt(boxes)
        return boxes


def run(frames, find):
    """Red pixels left, and the share covered in each frame."""
    filled = [fill(frame.pixels, cover) for frame, cover in covers(frames, find)]
    return sum(red(pixels).sum() for pixels, _ in filled), [share for _, share in filled]


@pytest.mark.parametrize("missed", range(4))
def test_one_missed_key_frame_leaks_nothing_of_a_walker(missed):
    find = Finder([missed])
    leaked, shares = run(film(np.arange(0, 5, 0.1), lambda time_s: 10 + 25 * time_s), find)
    assert find.searches > missed
    assert leaked == 0
    assert max(shares) < 0.4


def test_a_detector_that_finds_nothing_does_leak():
    assert run(film(np.arange(0, 1, 0.1), lambda _: 50), Finder(range(99)))[0] > 0


@pytest.mark.parametrize("missed", range(3))
def test_a_mask_follows_a_panning_camera_through_a_miss(missed):
    frames = film(np.arange(0, 2, 0.05), lambda time_s: 170 - 80 * time_s, lambda at_s: 80 * at_s)
    assert run(frames, Finder([missed]))[0] == 0


def test_what_crosses_between_two_key_frames_is_covered_unseen():
    frames = film(np.arange(0, 1, 1 / 30), lambda at_s: 600 * at_s if 0 < at_s < 0.3 else None)
    leaked, shares = run(frames, Finder(range(99)))
    assert leaked == 0
    assert shares[0] == shares[-1] == 0


@pytest.mark.parametrize("missed", range(3))
def test_masks_reach_the_next_frame_however_late_it_comes(missed):
    assert run(film([0, 10, 60], lambda _: 50), Finder([missed]))[0] == 0


def test_a_mask_lifts_and_a_still_scene_is_searched_seldom():
    find = Finder()
    leaked, shares = run(film(np.arange(0, 9, 0.1), lambda at_s: 50 if at_s < 1 else None), find)
    assert leaked == 0
    assert shares[14] > 0 == max(shares[35:])
    assert find.searches <= 8
    assert find.surveys <= 2


def test_something_new_without_a_box_brings_a_survey():
    seen, missed = Finder(), Finder(range(99))
    for find in seen, missed:
        run(film(np.arange(0, 3, 0.1), lambda time_s: 50 if time_s > 2 else None), find)
    assert (seen.surveys, missed.surveys) == (1, 2)


def test_only_two_seconds_are_held_however_long_the_video():
    read = []
    frames = (
        read.append(frame.time_s) or frame for frame in film(np.arange(0, 20, 0.2), lambda _: 5)
    )
    lags_s = [read[-1] - frame.time_s for frame, _ in covers(frames, Finder())]
    assert len(lags_s) == 100
    assert max(lags_s) < 2


def test_a_video_too_dense_to_hold_is_refused(monkeypatch):
    monkeypatch.setattr(masks, "MAX_HELD_BYTES", 10 * 192 * 108 * 3)
    with pytest.raises(InputError, match="lower its size or its frame rate"):
        run(film(np.arange(0, 1, 0.01), lambda _: None), Finder())

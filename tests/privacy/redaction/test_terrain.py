import numpy as np
import pytest

from covey.core.errors import InputError
from covey.core.package.depth import points_from_depth
from covey.privacy.redaction.terrain import KNEE_M, height_map

FLOOR_M = -0.3


def ground(floor_m=FLOOR_M):
    x, y = np.meshgrid(np.arange(0.31, 2.5, 0.02), np.arange(-0.99, 1, 0.02))
    return np.stack([x.ravel(), y.ravel(), np.full(x.size, floor_m)], 1)


def figure(floor_m, low_m=0.0, high_m=1.8):
    low, high = (0.9, -0.2, floor_m + low_m), (1.2, 0.2, floor_m + high_m)
    return np.random.default_rng(0).uniform(low, high, (20_000, 3))


def at(heights, x, y):
    return heights[int((x + 3) / 0.05), int((y + 3) / 0.05)]


def test_a_step_and_a_hole_show_where_they_are():
    points = ground()
    points[(points[:, 0] > 1.5) & (points[:, 1] > 0), 2] += 0.17
    points[(points[:, 0] > 2) & (points[:, 1] < -0.5), 2] -= 1.0
    heights = height_map(points)
    assert heights.shape == (120, 120)
    found = [at(heights, *place) for place in [(1, 0), (1.8, 0.5), (1.8, -0.5), (2.3, -0.8)]]
    assert found == pytest.approx([-0.3, -0.13, -0.3, -1.3])
    assert np.isnan(at(heights, -1, 0))


@pytest.mark.parametrize("floor_m", [0.0, -0.3, -0.95])
def test_nothing_of_a_person_shows_above_the_knee(floor_m):
    heights = height_map(np.vstack([ground(floor_m), figure(floor_m)]))
    assert floor_m + 0.4 < np.nanmax(heights) <= floor_m + KNEE_M + 1e-6
    upper_body = np.vstack([ground(floor_m), figure(floor_m, low_m=0.55)])
    np.testing.assert_array_equal(height_map(upper_body), height_map(ground(floor_m)))


def test_a_view_of_nothing_but_an_upper_body_gives_an_empty_map():
    assert np.isnan(height_map(figure(-0.3, low_m=0.9))).all()
    assert np.isnan(height_map(figure(-0.95, low_m=0.6), floor_m=-0.95)).all()


def test_far_and_broken_points_are_left_out():
    points = np.array([[9, 0, 0], [np.nan, 0, 0], [0, 0, -np.inf], [-3.01, 0, 0], [0, 1e300, 0]])
    assert np.isnan(height_map(points)).all()
    assert np.isnan(height_map(np.empty((0, 3)))).all()


def test_a_camera_that_looks_at_the_floor_maps_it_flat():
    rows = np.arange(48)[:, None] + np.zeros(64)
    with np.errstate(divide="ignore"):
        depth_m = 0.4 * 50 / (rows - 24)  # negative, then infinite, above the horizon
    ahead = np.array([[0, 0, 1, 0.2], [-1, 0, 0, 0], [0, -1, 0, 0.1], [0, 0, 0, 1]])
    points = points_from_depth(depth_m, (40, 50, 32, 24), ahead)
    assert len(points) == 23 * 64
    assert points[:, 2] == pytest.approx(-0.3)
    assert points[-64] == pytest.approx([0.2 + 20 / 23, 0.8 * 20 / 23, -0.3])


@pytest.mark.parametrize(
    "call",
    [
        lambda: height_map(np.zeros((4, 2))),
        lambda: height_map(ground(), cell_m=0.005, reach_m=1),
        lambda: height_map(ground(), cell_m=float("nan")),
        lambda: height_map(ground(), reach_m=1e6),
        lambda: points_from_depth(np.ones((4, 4, 3)), (1, 1, 0, 0), np.eye(4)),
        lambda: points_from_depth(np.ones((4, 4)), (0, 1, 0, 0), np.eye(4)),
        lambda: points_from_depth(np.ones((4, 4)), (1, 1, 0, 0), np.eye(3)),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(InputError):
        call()

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.client import events
from covey.client.events import EpisodeLog
from covey.client.settings import Thresholds
from covey.core.episode import OPERATOR, Episode, EpisodeHeader
from covey.core.events import PRIORITIES, Detector, Event, where
from covey.core.package.reader import Package
from covey.core.package.records import Marker
from covey.core.package.writer import PackageWriter
from covey.core.signals import ACCELERATION, ANGULAR_VELOCITY, ORIENTATION, WRENCH, Signal
from covey.core.system import plugins
from tests.support import MORNING, rolled

HZ, SECONDS = 100, 200
TIME = np.arange(SECONDS * HZ) / HZ


def between(start, end):
    return (start <= TIME) & (end > TIME)


def noise(width, mean=0):
    return (mean + np.random.default_rng(0).normal(0, 0.1, (len(TIME), width))).astype(np.float32)


def found(channels, hz=HZ, **limits):
    log = EpisodeLog(Episode(EpisodeHeader(started=MORNING), channels), hz)
    return events.search(log, Thresholds(**limits))


def brief(listed):
    return [(event.kind, round(event.start_s), round(event.end_s)) for event in listed]


def test_a_stumble_a_fall_across_two_stretches_and_getting_up():
    degrees = 40 * between(10, 11) + 40 * between(54, 130) + 50 * between(55, 130)
    stumble, fall, recovery = listed = found({ORIENTATION: rolled(degrees)})
    assert brief(listed) == [("near_fall", 10, 11), ("fall", 54, 130), ("recovery", 131, 131)]
    assert (fall.priority, fall.onset_s, fall.also) == ("critical", 55, ("near_fall",))
    assert (stumble.priority, recovery.priority) == ("normal", "low")


def test_a_fall_shows_in_gravity_where_there_is_no_orientation():
    gravity = noise(3) + np.where(between(20, 30)[:, None], [9.8, 0, 0], [0, 0, 9.8])
    assert brief(found({ACCELERATION: gravity}))[0] == ("fall", 20, 30)
    assert found({ACCELERATION: noise(3)}) == []


def test_a_takeover_that_ends_in_a_collision_is_one_event():
    wrench = noise(6, mean=500) + 80 * between(41, 41.1)[:, None]
    (event,) = found({WRENCH: wrench, OPERATOR: between(40, 42)[:, None]})
    assert (event.kind, event.start_s, event.onset_s, event.also) == (
        "collision",
        40,
        41,
        ("intervention",),
    )
    assert found({WRENCH: wrench}, force_change_n=200, torque_change_nm=200) == []


@pytest.mark.parametrize(
    ("value", "detail"),
    [(np.nan, "missing"), (0.5, "stuck"), ([35, 0, 0], "saturated"), ([0, -9, 0], "out of range")],
)
def test_sensor_anomalies(value, detail):
    gyro, rows = noise(3), between(70, 73)
    gyro[rows] = value + (gyro[rows] if isinstance(value, list) else 0)
    limits = {"full_scale": {ANGULAR_VELOCITY: 34}, "ranges": {ANGULAR_VELOCITY: (-5, 99)}}
    (event,) = found({ANGULAR_VELOCITY: gyro}, **limits)
    assert (*brief([event]), event.detail) == (("anomaly", 70, 73), f"{ANGULAR_VELOCITY} {detail}")


def test_a_sensors_gap_is_an_anomaly_and_a_robot_that_is_off_is_not(tmp_path):
    years = np.where(TIME >= 150, 1e9, 0)
    with PackageWriter(tmp_path / "log") as package:
        package.add(WRENCH, Signal(TIME + years, noise(6)))
        package.add(
            ANGULAR_VELOCITY, Signal((TIME + years)[kept := ~between(20, 28)], noise(3)[kept])
        )
        for time_s, succeeded in (100, False), (125, True), (140, True):
            package.mark(Marker(time_s, "episode_end", succeeded=succeeded))
    listed = events.search(Package(tmp_path / "log"), Thresholds())
    assert brief(listed) == [
        ("anomaly", 20, 28),
        ("task_failure", 100, 100),
        ("recovery", 125, 125),
    ]


class Hot(Detector):
    above: float

    def detect(self, stretch):
        signal = stretch.signals["motor_c"]
        return where(signal.time_s, signal.values[:, 0] > self.above, "overheating", "high")


def test_a_users_detector(monkeypatch):
    monkeypatch.setattr(
        plugins, "load", lambda group, name: {("detectors", "hot"): Hot}[group, name]
    )
    listed = found(
        {"motor_c": 90.0 * between(5, 70)[:, None]}, detectors=[{"name": "hot", "above": 80}]
    )
    assert brief(listed) == [("overheating", 5, 70)]


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20), st.sampled_from(PRIORITIES))))
def test_merging_loses_no_moment_and_no_gravity(spans):
    given = [
        Event(kind=rank, priority=rank, start_s=at, end_s=at + long, onset_s=at)
        for at, long, rank in spans
    ]
    merged = events.merge(given, 0.5)
    brief_ones = [event for event in merged if event.priority == "critical"]
    assert all(first.end_s + 0.5 < then.start_s for first, then in pairwise(brief_ones))
    for event in given:
        assert any(
            one.start_s <= event.start_s <= event.end_s <= one.end_s
            and one.rank <= event.rank
            and event.kind in (one.kind, *one.also)
            for one in merged
        )


def test_a_long_takeover_or_a_dead_sensor_hides_no_fall():
    degrees = 90 * (between(20, 20.5) | between(100, 100.5) | between(106, 106.5))
    listed = found(
        {
            ORIENTATION: rolled(degrees),
            OPERATOR: between(0, 200)[:, None],
            WRENCH: np.nan * noise(6),
        }
    )
    assert [event.onset_s for event in listed if event.kind == "fall"] == [20, 100, 106]
    assert sorted(event.kind for event in listed if event.end_s > 199) == [
        "anomaly",
        "intervention",
    ]


@pytest.mark.real_data
def test_recall_and_false_alarms_on_simulated_falls_real_forces_and_real_routine(data):
    from benchmarks import events as measured

    figures = measured.compare(quick=True)
    falls, forces = figures["simulated"], figures["lp4"]
    assert falls["found"] >= 0.95 * falls["falls"] > 50
    assert (forces["normal"], forces["failures"]) == (24, 93)
    assert forces["found"] >= 0.9 * 93
    assert forces["false_alarms"] <= 0.1 * 24
    assert [
        (figures[name]["logs"], figures[name]["events"].get("fall")) for name in ("go2", "husky")
    ] == [(4, None), (5, None)]

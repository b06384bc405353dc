"""The robot's service as a real process, on bad days."""

import errno
import json
import signal
import subprocess
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from covey.client.directory import Pass
from covey.client.recorder import Recorder
from covey.client.status import status
from covey.core.protocol import tls
from covey.core.system.clock import SimulatedClock
from covey.lab import recording
from covey.server import erasures, membership, releases
from covey.server.clips import data_engine
from covey.server.clips import inventory as stored_clips
from covey.server.fleet import Fleet
from covey.server.releases import assignments
from covey.server.storage.tables.rollout import health as health_table
from tests.live import ALL_DAY, Live, eventually, in_namespace, raise_loopback
from tests.services import program
from tests.support import CONTRACT, covey, episode, owner, sent, toy_policy

NOW = datetime.now(UTC)
LOCAL = {"rounds": 2, "evaluations": 0, "privacy": {"epsilon": 2, "mode": "local"}}


@pytest.fixture
def live(tmp_path):
    with Live(tmp_path) as made:
        yield made.serve()


def fall(robot, *seeds, days_ago=0):
    """In a package that has just ended, on a robot that has long had consent."""
    granted = dict.fromkeys(robot.directory.state.granted, NOW - timedelta(weeks=10))
    robot.directory.update_state(granted=granted)
    start = datetime.now(UTC) - timedelta(days=days_ago, seconds=11 * len(seeds))
    policy = robot.slots.active.policy_sha256
    falls = [episode(seed, fall_at=30, policy=policy) for seed in seeds]
    recording.record(robot.directory, falls, CONTRACT.control_hz, start)


def clips(live):
    return len(data_engine.usable_clips(live.fleet))


@pytest.mark.full_size
def test_no_clip_is_lost_or_doubled_when_either_side_is_killed_in_an_upload(live):
    robot = live.add_robot(outbox=ALL_DAY | {"rate_kb_s": 1})
    fall(robot, *range(5))
    service, uploads = live.run_robot(robot), live.fleet.path / "uploads"
    for victim in service, live.server:
        held = clips(live)
        eventually(lambda held=held: clips(live) > held and any(uploads.glob("*/*")))
        victim.end(signal.SIGKILL)
        victim.start()
    eventually(lambda: robot.outbox.backlog().items == 0)
    assert clips(live) == live.fleet.verify_ledger().kinds["clip.received"] == 5
    assert service.end(signal.SIGINT) == 0


@pytest.mark.full_size
def test_a_robot_catches_up_after_weeks_offline(live):
    cable = live.cable()
    robot = live.add_robot(server=cable.address, logs={"keep_days": 90})
    then = Fleet(live.fleet.path, SimulatedClock(NOW - timedelta(weeks=9)))
    old = Pass(authority=then.authority.certificate, certificate=membership.renew(then, robot.name))
    robot.directory.keep(old)
    for day in range(63, 0, -1):
        fall(robot, day, days_ago=day)
    version = releases.create(live.fleet, toy_policy(1), None, override="test").version
    with live.fleet.transaction() as ledger:
        assignments.assign(live.fleet, ledger, [robot.name], version)

    cable.cut(stay=True)
    live.run_robot(robot)
    live.says(robot, cable.address)
    eventually(lambda: robot.outbox.backlog().items == 3 * 63)
    cable.is_cut = False
    eventually(lambda: robot.outbox.backlog().items == 0)
    with live.fleet.reading() as connection:
        assert len(connection.execute(health_table.select()).all()) == 63
    assert clips(live) == 63
    eventually(lambda: robot.slots.active.version == 2)
    assert tls.expiry(robot.directory.fleet_pass.certificate) > NOW + timedelta(days=179)

    doctor = covey("doctor", robot.directory.path, "--json")
    assert {check["verdict"] for check in json.loads(doctor.stdout)["checks"]} == {"ok"}
    robot.directory.budget.unlink()
    live.says(robot, "cannot train without its budget")
    assert covey("doctor", robot.directory.path).returncode == 1


def test_what_a_control_loop_records_becomes_an_episode_and_a_clip_and_is_erased(live):
    robot = live.add_robot(clips={"before_s": 1, "after_s": 0.5})
    live.run_robot(robot)
    with Recorder(robot.directory.path) as recorder:
        recorder.begin_episode(robot.slots.active.policy_sha256)
        for step in range(30):
            seen = np.full(3, step)
            recorder.step(seen, seen[:2], position=step, upright=step < 20, secret=4711)
            time.sleep(0.1)
        recorder.end_episode(False)
        (stored,) = eventually(lambda: data_engine.usable_clips(live.fleet))
        clip = stored_clips.read(live.fleet, robot.name, stored.sha256)
        assert (clip.header.kind, sorted(clip.channels)) == (
            "fall",
            ["action", "operator", "position"],
        )
        assert clip.channels["action"][clip.header.event_row].tolist() == [20, 20]
        (log,) = eventually(robot.episodes.logs)
        assert len(log.read().channels["observation"]) == 30

        erasures.request(live.fleet, owner(robot))
        eventually(lambda: recorder.log(secret=1) or erasures.run(live.fleet)[0].completed)
    assert [
        file for name in ("days", "logs") for file in robot.directory.path.glob(f"{name}/*")
    ] == []


def faked(offset):
    library = program("lib/faketime/libfaketimeMT.so.1")
    return {
        "LD_PRELOAD": str(library),
        "FAKETIME": offset,
        "DONT_FAKE_MONOTONIC": "1",
        "NO_FAKE_STAT": "1",
    }


@pytest.mark.services
def test_a_wrong_clock_is_named_and_erasure_still_arrives(live):
    faults = {
        "+400d": "400 days ahead of",
        "-15000d": "15000 days behind",
        "+20m": "20 minutes ahead of",
    }
    for offset in faults:
        live.run_robot(live.add_robot(episodes=2), **faked(offset))
    for robot, words in zip(live.robots, faults.values(), strict=True):
        live.says(robot, f"its clock is {words} the server's")
        assert len(robot.episodes.logs()) == 2
        erasures.request(live.fleet, owner(robot))
    eventually(lambda: all(request.completed for request in erasures.run(live.fleet)))
    assert [robot.episodes.logs() for robot in live.robots] == [[], [], []]


@pytest.mark.services
def test_a_clock_that_is_a_little_wrong_does_not_matter(live):
    for offset in "+2m", "-2m":
        live.run_robot(live.add_robot(episodes=4), **faked(offset))
    run = live.finished(live.train(**LOCAL, cohorts={"deadline_s": 60}))
    assert [record.robots for record in run.checkpoint.history] == [2, 2]


@contextmanager
def full(folder):
    with (folder / "ballast").open("wb", buffering=0) as file, pytest.raises(OSError) as raised:
        while True:
            file.write(bytes(2**16))
    assert raised.value.errno == errno.ENOSPC
    yield
    (folder / "ballast").unlink()


@pytest.mark.services
def test_full_disks_lose_nothing(request, tmp_path):
    if not in_namespace(request):
        return
    raise_loopback()
    for name in "server", "robot":
        (tmp_path / name).mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=32m", name, tmp_path / name], check=True
        )
    with Live(tmp_path, home=tmp_path / "server") as live:
        robot = live.serve().add_robot(home=tmp_path / "robot", episodes=4)
        live.run_robot(robot)
        number = live.train(**LOCAL | {"rounds": 60, "retries": 6})
        eventually(lambda: live.rounds(number) >= 1)

        with full(tmp_path / "server"):
            done = live.rounds(number)
            fall(robot, 99)
            live.says(robot, "is its disk full?")
            assert (live.health()["disk"], robot.outbox.backlog().items, clips(live)) == (
                False,
                2,
                0,
            )
            eventually(lambda: "cannot store its work" in live.server.log.read_text())
        eventually(lambda: clips(live) == 1 and live.rounds(number) > done)

        with full(tmp_path / "robot"):
            live.says(robot, "its disk is full")
            assert not status(robot.directory.path).training
        run = live.finished(number)
        assert (run.state, run.checkpoint.rounds) == ("finished", 60), run.note
        vectors = sum(line["kind"] == "Contribution" for line in sent(robot))
        cost = run.checkpoint.cohorts[0].plan.release_cost("episode")
        assert max(robot.session.budget.account().episodes.values()) >= vectors * cost * (1 - 1e-9)

        with full(tmp_path / "robot"):
            done = covey("robot", "withdraw", "--dir", robot.directory.path, "--json")
            assert json.loads(done.stdout)["consent"] == []
            assert json.loads((robot.directory.path / "state.json").read_text())["consent"] == []
            erasures.request(live.fleet, owner(robot))
            eventually(lambda: erasures.run(live.fleet)[0].completed)
        assert (robot.episodes.logs(), clips(live)) == ([], 0)
        live.fleet.verify_ledger()

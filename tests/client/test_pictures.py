"""A policy's cameras in a robot's episodes: how they get there, and how they go."""

import os
import time

import numpy as np
import pytest
import torch
from torch import nn

from covey.client.consent import erasing
from covey.client.demonstrations import store_demonstrations
from covey.client.recorder import Recorder
from covey.client.storage import restrictions
from covey.client.storage.budget import Account
from covey.client.storage.ingest_progress import problems
from covey.core.errors import InputError
from covey.core.importing.lerobot.demonstrations import read_demonstrations
from covey.core.policy.contract import Camera
from covey.core.policy.signature import GraphInput, Signature
from covey.core.protocol.gateway import ErasureOrder, Period, RestrictedPeriod
from covey.core.system.files import scratch_writes
from covey.server import erasures
from covey.server.public import datasets
from tests.client.logs.test_ingest import ZERO, configured, ingest
from tests.client.test_demonstrations import imported, toy_dataset
from tests.graphs import exported, with_signature
from tests.server.erasures.support import hours
from tests.support import CONTRACT, MORNING, World, episode, owner, sent
from tests.videos import filmed, grey, numbers_shown

SEEING = CONTRACT.model_copy(update={"cameras": (Camera(name="top", height=8, width=12),)})
JPEG = b"\xff\xd8\xff\xe0"


@pytest.fixture
def world(tmp_path):
    file = exported(nn.Linear(288, 2), {"top": torch.zeros(1, 288)}, ["actions"])
    inputs = [GraphInput(name="top", shape=(1, 288), reads=["top"])]
    policy = with_signature(file, SEEING, Signature(inputs=inputs, action="actions"))
    with scratch_writes():
        yield World(tmp_path / "fleet", policy)


def dataset_in(folder, dtype="video"):
    filmed(toy_dataset(folder), dtype)
    for path in folder, *folder.rglob("*"):
        os.utime(path, (ZERO + 1, ZERO + 1))
    return folder


def record(robot):
    """Two episodes of 20 steps. The camera runs at half the rate, and fails in the second."""
    with Recorder(robot.directory.path, reserve_mb=1) as recorder:
        for start_s, pictures in (ZERO + 1, 20), (ZERO + 5, 8):
            recorder.begin_episode(demonstration=True, time_s=start_s)
            for step in range(20):
                time_s = start_s + step / 10
                if step % 2 == 0 and step < pictures:
                    recorder.picture(0, grey(step), time_s=time_s)
                recorder.step([start_s - ZERO, step, 0], np.ones(2), time_s=time_s)
            recorder.end_episode(True, time_s=start_s + 2)


def files_with_pictures(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if path.suffix == ".mp4" or JPEG in path.read_bytes()]


def test_recorded_pictures_join_their_steps_stay_on_the_robot_and_are_erased(world):
    robot = configured(world)
    record(robot)
    ingest(world, robot, 86_400)
    whole, gapped = (log.read() for log in robot.episodes.logs())
    assert whole.channels["top"].shape == (20, 288)
    np.testing.assert_allclose(numbers_shown(whole.channels["top"]), np.arange(20) // 2 * 2, atol=1)
    assert "top" not in gapped.channels and len(gapped.channels["action"]) == 20
    assert "lacks pictures from top" in " ".join(problems(robot.directory))
    assert {entry["kind"] for entry in sent(robot)} <= {"health"}
    assert files_with_pictures(robot.directory.logs) and not files_with_pictures(world.fleet.path)

    erasures.request(world.fleet, owner(robot))
    world.sync()
    assert [request.status for request in erasures.run(world.fleet)] == ["completed"]
    assert files_with_pictures(robot.directory.path) == []


@pytest.mark.parametrize("dtype", ["video", "image"])
def test_a_watched_dataset_gives_the_pictures_that_an_import_does(world, dtype):
    robot = configured(world, logs={"watch": "bags"})
    dataset = dataset_in(robot.directory.path / "bags" / "demos", dtype)
    ingest(world, robot)
    for log in robot.episodes.logs():
        np.testing.assert_allclose(numbers_shown(log.read().channels["top"]), range(20), atol=1)
    assert imported(world, robot, dataset).already_there == 4


def test_pictures_change_neither_an_episodes_id_nor_its_budget(world, tmp_path):
    [robot] = world.add_robots(1)
    with pytest.raises(InputError, match="camera top, and the dataset has no camera"):
        imported(world, robot, toy_dataset(tmp_path / "blind"))
    blind = list(read_demonstrations(tmp_path / "blind", CONTRACT).episodes.values())
    store_demonstrations(robot.directory, blind, world.clock)
    spent = Account(episodes={log.id: 1e9 for log in robot.episodes.logs()})
    robot.directory.budget.write_bytes(spent.to_json())
    assert imported(world, robot, dataset_in(tmp_path / "filmed")).added == 4
    assert {log.id for log in robot.episodes.logs()} == spent.episodes.keys()
    assert (len(files_with_pictures(robot.directory.path)), robot.budget_tenths()) == (4, 0)


def test_imported_pictures_expire_and_a_hold_keeps_them_from_an_erasure(world, tmp_path):
    [robot] = world.add_robots(1)
    imported(world, robot, dataset_in(tmp_path / "filmed"))
    os.utime(robot.episodes.logs()[0].path, (time.time() - 31 * 86_400,) * 2)
    robot.episodes.expire(30)
    order = ErasureOrder(id="a", periods=[Period(since=MORNING)])
    restrictions.keep(robot.directory, (RestrictedPeriod(period=hours(50, 51), hold=True),), 0.1)
    assert erasing.carry_out(robot.directory, order, 0.1).held
    assert len(files_with_pictures(robot.directory.path)) == 3
    restrictions.keep(robot.directory, (), 0.1)
    erasing.carry_out(robot.directory, order, 0.1)
    assert files_with_pictures(robot.directory.path) == []


def test_a_public_dataset_keeps_its_pictures_encrypted_until_its_subject_is_erased(world, tmp_path):
    with pytest.raises(InputError, match="needs a picture from top"):
        datasets.add(world.fleet, [episode(0)])
    datasets.add(world.fleet, dataset_in(tmp_path / "filmed"), subjects=["ada"])
    first, *_ = datasets.usable(world.fleet).train
    np.testing.assert_allclose(numbers_shown(first.channels["top"]), range(20), atol=1)
    assert files_with_pictures(world.fleet.path) == []
    erasures.request(world.fleet, "ada")
    assert [request.status for request in erasures.run(world.fleet)] == ["completed"]
    assert datasets.usable(world.fleet).train == []

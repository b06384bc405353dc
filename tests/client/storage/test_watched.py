"""Logs in the watched folder: the time that they cover, their budget, and what may be deleted."""

import json
import os
from datetime import timedelta

import numpy as np
import pytest

from covey.client.consent import erasing
from covey.client.logs.inbox import Inbox
from covey.client.storage import restrictions, watched
from covey.client.storage.budget import Account
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import UNKNOWN_DAY, ErasureOrder, Period, RestrictedPeriod
from covey.server import erasures
from tests.client.logs.test_ingest import ZERO, configured, ingest, ingest_after_a_check_in
from tests.client.test_demonstrations import toy_dataset
from tests.server.erasures.support import carried_out, clips_of, hours, rows
from tests.support import MORNING

MIDNIGHT_S = ZERO + 16 * 3600
MAP = """
[channels.observation]
columns = ["a", "b", "c"]
[channels.action]
columns = ["left", "right"]
[channels.upright]
columns = ["up"]
"""


def watching(world, folder="bags"):
    robot = configured(world, logs={"watch": str(folder), "map": "map.toml", "settle_s": 0})
    (robot.directory.path / "map.toml").write_text(MAP)
    watched.claim(robot.directory)
    return robot


def hand_over(world, robot, name, start_s, *, seconds=50, seed=0, decimals=8, fall_s=999):
    """A table at 10 Hz, written now."""
    time_s = np.arange(10 * seconds) / 10
    values = np.random.default_rng(seed).normal(size=(len(time_s), 5))
    table = np.column_stack([start_s + time_s, values, time_s < fall_s])
    (path := Inbox(robot.directory).folder / name).parent.mkdir(exist_ok=True)
    header = "time,a,b,c,left,right,up"
    np.savetxt(path, table, f"%.{decimals}f", ",", header=header, comments="")
    for written in path, path.parent:
        os.utime(written, (world.clock.now().timestamp(),) * 2)
    return path


def erase_visit(robot, visit):
    return erasing.carry_out(robot.directory, ErasureOrder(id="a", periods=(), visits=[visit]), 0.1)


def test_a_visit_after_midnight_takes_the_clip_of_a_log_that_began_before(embedded):
    robot = watching(embedded)
    embedded.clock.sleep(17 * 3600)
    hand_over(embedded, robot, "night.csv", MIDNIGHT_S - 20, seconds=110, fall_s=100)
    [clip] = ingest(embedded, robot)
    [incident] = rows(embedded, "incidents")
    assert clip.header.covers == incident.day == MORNING.date() + timedelta(days=1)
    visit = hours(16 + 1 / 60, 16.5)
    request = erasures.request(embedded.fleet, "visitor", site="home", visit=visit)
    assert carried_out(embedded, request).status == "completed"
    assert (clips_of(embedded, robot), [*robot.directory.path.glob("bags/*")]) == (set(), [])
    assert max(log.lasted().until for log in robot.episodes.logs()) < visit.since


def test_all_that_comes_of_a_log_without_dates_lies_in_every_visit(embedded):
    robot = watching(embedded)
    hand_over(embedded, robot, "boot.csv", 0, fall_s=40)
    [clip] = ingest(embedded, robot)
    assert (clip.header.covers, len(robot.episodes.usable_logs())) == (UNKNOWN_DAY, 2)
    carried_out(embedded, erasures.request(embedded.fleet, "x", site="home", visit=hours(-99, -98)))
    assert not (clips_of(embedded, robot) or robot.episodes.logs())
    assert [*robot.directory.path.glob("bags/*")] == []


def test_after_a_gap_of_consent_a_log_without_dates_waits_for_its_period(embedded):
    robot = watching(embedded)
    for decide in embedded.withdraw, embedded.grant:
        embedded.clock.sleep(3600)
        decide(robot, Purpose.TRAIN)
    embedded.clock.sleep(7200)
    embedded.sync()
    logs = [hand_over(embedded, robot, f"{seed}.csv", 0, seed=seed) for seed in range(2)]
    ingest(embedded, robot)
    assert robot.episodes.logs() == []
    assert "0.csv.period.toml" in Inbox(robot.directory).problems()[0]
    for log, period in zip(logs, (hours(1.5, 3), hours(2.5, 3)), strict=True):
        text = f"since = {period.since.isoformat()}\nuntil = {period.until.isoformat()}\n"
        watched.statement_of(log).write_text(text)
    ingest(embedded, robot)
    assert len(robot.episodes.logs()) == 4
    assert [log.lasted() for log in robot.episodes.usable_logs()] == [hours(2.5, 3)] * 2
    erase_visit(robot, hours(1.6, 1.7))
    assert sorted(os.listdir(logs[0].parent)) == ["1.csv", "1.csv.period.toml"]  # noqa: PTH208


@pytest.mark.parametrize("start_s", [ZERO, 0])
@pytest.mark.parametrize("gone", [False, True])
def test_the_same_seconds_get_no_second_budget(embedded, start_s, gone):
    robot = watching(embedded)
    embedded.clock.sleep(200)
    hand_over(embedded, robot, "first.csv", start_s)
    ingest(embedded, robot)
    charged = {log.id: 1.0 for log in robot.episodes.logs()}
    robot.directory.budget.write_bytes(Account(episodes=charged).to_json())
    robot.episodes.expire(-1 if gone else 30)

    def new_episodes():
        ingest(embedded, robot)
        return len({log.id for log in robot.episodes.logs()} - charged.keys())

    hand_over(embedded, robot, "rounded.csv", start_s, decimals=4)
    assert (len(charged), new_episodes()) == (2, 0)
    (robot.directory.path / "map.toml").write_text(MAP.replace('"left", "right"', '"a", "a"'))
    hand_over(embedded, robot, "remapped.csv", start_s)
    assert new_episodes() == 0
    hand_over(embedded, robot, "next.csv", start_s and start_s + 50, seed=1)
    assert new_episodes() == 2


def test_an_episode_that_lacks_steps_covers_all_its_time(embedded):
    robot = watching(embedded)
    embedded.clock.sleep(200)
    lines = (log := hand_over(embedded, robot, "log.csv", ZERO, seconds=25)).read_text().split("\n")
    log.write_text("\n".join(lines[:20] + lines[200:]))
    os.utime(log, (ZERO + 200,) * 2)
    ingest(embedded, robot)
    assert erase_visit(robot, hours(22 / 3600, 23 / 3600)).episodes == 1


def test_a_hold_on_another_time_does_not_keep_new_logs_waiting(embedded):
    robot = watching(embedded)
    embedded.clock.sleep(200)
    hand_over(embedded, robot, "log.csv", ZERO)
    restrictions.keep(robot.directory, (RestrictedPeriod(period=hours(-2, -1), hold=True),), 0.1)
    ingest(embedded, robot)
    assert len(robot.episodes.logs()) == 2


@pytest.mark.parametrize("cause", ["erasure", "age"])
def test_only_logs_are_deleted(embedded, tmp_path, cause):
    robot = watching(embedded, folder := tmp_path / "outside")
    embedded.clock.sleep(200)
    hand_over(embedded, robot, "run/walk.csv", ZERO)
    toy_dataset(folder / "dataset")
    others = {
        "notes.txt": "Ring the supplier\n",
        "project/parts.csv": "part,supplier\nbolt,Acme\n",
        "project/thesis.docx": "PK",
        "run/report.docx": "PK",
        "bag/README.md": "A walk",
        "dataset/meta/paper.pdf": "%PDF",
    }
    for name, text in (others | {"bag/bag_0.mcap": "junk", "bag/metadata.yaml": ""}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    ingest(embedded, robot)
    hand_over(embedded, robot, "unread.csv", ZERO + 50)
    if cause == "erasure":
        erasing.erase(robot.directory, Period(), "a")
    else:
        for days in 1, 31:
            ingest_after_a_check_in(embedded, robot, days)
    left = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert left == {*others, watched.MARK}


@pytest.mark.parametrize("handed_over", [None, "by its mark", "to the first release"])
def test_a_folder_that_was_in_use_is_watched_only_once_handed_over(embedded, tmp_path, handed_over):
    (bag := tmp_path / "archive" / "old.mcap").parent.mkdir()
    bag.write_bytes(b"junk")
    robot = watching(embedded, bag.parent)
    assert "touch" in Inbox(robot.directory).problems()[0]
    if handed_over == "by its mark":
        (bag.parent / watched.MARK).touch()
    elif handed_over:
        seen = {"noticed": MORNING.isoformat(), "began": MORNING.isoformat()}
        register = {"format": 1, "bags": {bag.name: seen}}
        (robot.directory.path / "inbox.json").write_text(json.dumps(register))
    ingest(embedded, robot)
    erasing.erase(robot.directory, Period(), "a")
    assert bag.exists() == (handed_over is None)


@pytest.mark.parametrize("folder", [".", "..", "logs", "days/2030-01-07"])
def test_the_robots_own_files_are_never_watched(embedded, folder):
    assert "own files" in Inbox(watching(embedded, folder).directory).problems()[0]

"""Demonstrations on a robot: imported, watched for or recorded."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from covey.client.consent import erasing
from covey.client.demonstrations import (
    check_destination,
    import_demonstrations,
    store_demonstrations,
)
from covey.client.recorder import Recorder
from covey.client.storage import restrictions
from covey.client.storage.budget import Account
from covey.client.storage.episodes import EpisodeStore
from covey.client.storage.ingest_progress import problems
from covey.core.data.dataset import UNDATED
from covey.core.episode import OPERATOR, Episode
from covey.core.errors import InputError, RefusedError
from covey.core.importing.importer import import_log
from covey.core.importing.lerobot.demonstrations import read_demonstrations
from covey.core.package.records import Marker
from covey.core.package.writer import PackageWriter
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import ErasureOrder, Period, RestrictedPeriod
from covey.core.signals import ORIENTATION, Signal
from tests.client.logs.test_ingest import ZERO, configured, ingest
from tests.server.erasures.support import hours, rows
from tests.support import CONTRACT, MORNING, covey, episode, rolled, sent, write_dataset


def toy_dataset(folder, joints=("left", "right"), **info):
    features = {"action": {"names": list(joints)}}
    write_dataset(folder, 4, 20, **{"fps": 10, "robot_type": "toy", "features": features} | info)
    for path in folder.glob("data/*/*.parquet"):
        columns = pq.read_table(path).to_pydict()
        columns["action"] = [row[:2] for row in columns["action"]]
        pq.write_table(pa.table(columns), path)
    for path in folder, *folder.rglob("*"):
        os.utime(path, (ZERO + 1, ZERO + 1))
    return folder


@pytest.fixture
def dataset(tmp_path):
    return toy_dataset(tmp_path / "dataset")


def imported(world, robot, dataset, **options):
    return import_demonstrations(dataset, robot.directory.path, clock=world.clock, **options)


def test_an_import_is_trainable_and_a_second_adds_only_what_is_new(embedded, dataset):
    [robot] = embedded.add_robots(1)
    before = {path: path.stat().st_mtime_ns for path in dataset.rglob("*")}
    assert imported(embedded, robot, dataset, episodes="0-1,3").added == 3
    again = imported(embedded, robot, dataset)
    assert (again.added, again.already_there, again.trainable) == (1, 3, 4)
    assert [log.read().kind for log in robot.episodes.usable_logs()] == ["demonstration"] * 4
    assert {path: path.stat().st_mtime_ns for path in dataset.rglob("*")} == before


def test_nothing_is_stored_without_consent_or_from_a_wrong_dataset(embedded, dataset, tmp_path):
    robot = embedded.add_robot(Purpose.TRAIN)
    with pytest.raises(RefusedError, match="no consent to record"):
        imported(embedded, robot, dataset)
    embedded.grant(robot, Purpose.RECORD)
    embedded.sync()
    with pytest.raises(InputError, match="30 frames a second"):
        imported(embedded, robot, toy_dataset(tmp_path / "fast", fps=30))
    assert robot.episodes.logs() == []


def test_after_a_gap_of_consent_an_import_needs_its_period(embedded, dataset):
    [robot] = embedded.add_robots(1)
    imported(embedded, robot, dataset, episodes="0")
    embedded.next_day()
    embedded.withdraw(robot, Purpose.TRAIN)
    embedded.next_day()
    embedded.grant(robot, Purpose.TRAIN)
    embedded.next_day()
    for period in None, Period(since=MORNING), hours(2, 1), hours(80, 81):
        with pytest.raises(InputError, match="--since and --until"):
            imported(embedded, robot, dataset, period=period)
    assert len(robot.episodes.logs()) == len(robot.episodes.usable_logs()) == 1
    assert imported(embedded, robot, dataset, episodes="1-3", period=hours(20, 30)).trainable == 0
    again = imported(embedded, robot, dataset, episodes="1-3", period=hours(50, 60))
    assert (again.added, again.trainable, len(robot.episodes.logs())) == (3, 3, 4)
    erasing.carry_out(robot.directory, ErasureOrder(id="a", periods=[], visits=[hours(1, 2)]), 0.1)
    assert [log.lasted() for log in robot.episodes.logs()] == [hours(50, 60)] * 3


@pytest.mark.parametrize("expired", [False, True])
def test_other_rounding_or_another_contract_gets_no_new_budget(embedded, dataset, expired):
    [robot] = embedded.add_robots(1)
    imported(embedded, robot, dataset, episodes="0-2")
    spent = Account(episodes={log.id: 1e9 for log in robot.episodes.logs()})
    robot.directory.budget.write_bytes(spent.to_json())
    robot.episodes.expire(keep_days=-1 if expired else 30)
    *_, unseen = read = list(read_demonstrations(dataset, CONTRACT).episodes.values())
    rounded = [
        Episode(UNDATED, {name: rows.round(3) for name, rows in found.channels.items()})
        for found in read
    ]
    rescaled = [
        replace(found, channels={name: 2 * rows for name, rows in found.channels.items()})
        for found in read[:3]
    ]
    assert store_demonstrations(robot.directory, rounded + rescaled, embedded.clock) == 1
    assert store_demonstrations(robot.directory, [unseen], embedded.clock) == 0


def test_importing_again_renews_no_budget_even_after_expiry(embedded, dataset):
    [robot] = embedded.add_robots(1)
    imported(embedded, robot, dataset)
    spent = Account(episodes={log.id: 1e9 for log in robot.episodes.logs()})
    robot.directory.budget.write_bytes(spent.to_json())
    robot.episodes.expire(keep_days=-1)
    assert imported(embedded, robot, dataset).added == 4
    assert robot.budget_tenths() == 0


def test_a_copy_that_is_unmarked_or_damaged_is_replaced(embedded, dataset):
    [robot] = embedded.add_robots(1)
    unmarked = UNDATED.model_copy(update={"format": 1})
    first, second, *_ = read_demonstrations(dataset).episodes.values()
    robot.episodes.record(replace(first, header=unmarked), second)
    robot.episodes.logs()[1].path.write_bytes(b"torn")
    assert imported(embedded, robot, dataset).added == 4
    assert [log.read().kind for log in robot.episodes.logs()] == ["demonstration"] * 4


def test_the_next_owner_does_not_inherit_an_import(embedded, dataset):
    [robot] = embedded.add_robots(1)
    imported(embedded, robot, dataset)
    embedded.clock.sleep(60)
    robot.directory.update_state(handovers=[(embedded.clock.now(), robot.episodes.last_number)])
    assert robot.episodes.usable_logs() == []
    assert imported(embedded, robot, dataset, episodes="2").trainable == 1


@pytest.mark.parametrize(
    "scope", [{"periods": [Period(since=MORNING)]}, {"periods": [], "visits": [hours(-9, -8)]}]
)
def test_an_undated_episode_lies_in_every_hold_and_every_erasure(embedded, dataset, scope):
    [robot] = embedded.add_robots(1)
    imported(embedded, robot, dataset)
    order = ErasureOrder(id="a", **scope)
    restrictions.keep(robot.directory, (RestrictedPeriod(period=hours(50, 51), hold=True),), 0.1)
    assert erasing.carry_out(robot.directory, order, 0.1).held
    assert (len(robot.episodes.logs()), robot.episodes.usable_logs()) == (4, [])
    restrictions.keep(robot.directory, (), 0.1)
    erasing.carry_out(robot.directory, order, 0.1)
    assert robot.episodes.logs() == []


def test_an_import_expires_from_the_day_it_came(embedded, dataset):
    [robot] = embedded.add_robots(1)
    imported(embedded, robot, dataset)
    os.utime(robot.episodes.logs()[0].path, (time.time() - 31 * 86_400,) * 2)
    robot.episodes.expire(30)
    assert len(robot.episodes.logs()) == 3


def test_writers_at_the_same_time_never_share_a_number(embedded):
    [robot] = embedded.add_robots(1)
    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(
            lambda n: EpisodeStore(robot.directory).record(episode(n // 2)), range(40)
        )
    assert sum(counts) == 20
    assert [log.number for log in robot.episodes.logs()] == list(range(1, 21))


def test_an_import_is_in_no_health_report_and_does_not_split_a_day(embedded, dataset):
    [robot] = embedded.add_robots(1)
    embedded.work(robot, 2)
    imported(embedded, robot, dataset)
    embedded.clock.sleep(60)
    embedded.work(robot, 3)
    embedded.next_day()
    [report] = sent(robot)
    assert (report["content"]["episodes"], report["content"]["interventions"]) == (5, 0)


def test_a_watched_dataset_is_checked_and_marked_as_an_import_is(embedded, dataset):
    robot = configured(embedded, logs={"watch": "bags"})
    toy_dataset(robot.directory.path / "bags" / "good")
    toy_dataset(robot.directory.path / "bags" / "other", joints=("hip", "knee"))
    assert ingest(embedded, robot) == []
    [problem] = problems(robot.directory)
    assert "joints hip, knee, where the policy has left, right" in problem
    kept = [log.read() for log in robot.episodes.usable_logs()]
    assert all(e.header.demonstration and e.channels[OPERATOR].all() for e in kept)
    assert imported(embedded, robot, dataset).already_there == len(kept) == 4


def test_a_dataset_is_never_silently_lost_among_the_daily_packages(embedded, dataset, tmp_path):
    robot = configured(embedded)
    day = robot.directory.path / "days" / str(MORNING.date())
    assert check_destination(dataset, tmp_path / "package") == []
    with pytest.raises(InputError, match="covey robot import"):
        check_destination(dataset, day)
    import_log(dataset, day)
    ingest(embedded, robot)
    [problem] = problems(robot.directory)
    assert "covey robot import" in problem


@pytest.mark.parametrize("declared", [True, False])
def test_a_person_driving_is_an_intervention_only_outside_demonstrations(embedded, declared):
    robot = configured(embedded)
    policy, time_s = robot.slots.active.policy_sha256, ZERO + np.arange(400) / 10
    with PackageWriter(robot.directory.path / "days" / str(MORNING.date())) as package:
        for name, values in episode(0, steps=400, takeover=slice(0, 200)).channels.items():
            package.add(name, Signal(time_s, values))
        package.add(ORIENTATION, Signal(time_s, rolled(90 * (np.abs(time_s - ZERO - 18) < 1))))
        package.mark(Marker(ZERO, "episode_start", policy_sha256=policy, demonstration=declared))
        package.mark(Marker(ZERO + 20, "episode_end", succeeded=False))
        package.mark(Marker(ZERO + 20, "episode_start", policy_sha256=policy))
        package.mark(Marker(ZERO + 40, "episode_end", succeeded=True))
    clips = ingest(embedded, robot, 86_400)
    [report] = (SimpleNamespace(**row.figures) for row in rows(embedded, "health"))
    kinds, incidents = {clip.header.kind for clip in clips}, rows(embedded, "incidents")
    assert "fall" in kinds
    if declared:
        assert (report.episodes, report.successes, report.interventions) == (1, 1, 0)
        assert (kinds - {"fall", "recovery"}, incidents) == (set(), [])
    else:
        assert (report.episodes, report.successes, report.interventions) == (2, 1, 1)
        assert "intervention" in kinds and len(incidents) == 1


def test_the_manuals_examples_give_episodes_of_each_kind(embedded, monkeypatch):
    robot = configured(embedded)
    page = (Path(__file__).parents[2] / "docs" / "recording.md").read_text()
    monkeypatch.setattr(time, "time", lambda: embedded.clock.now().timestamp())

    class Body:
        steps = 0

        def is_working(self):
            self.steps += 1
            embedded.clock.sleep(0.1)
            return self.steps % 10 != 0

        def observe(self):
            return np.full(3, self.steps, np.float32)

        def operator_action(self):
            return np.ones(2) if self.steps > 4 else None

        def apply(self, action):
            assert len(action) == 2

    names = {"robot": Body()}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example.replace("/var/lib/covey", str(robot.directory.path)), names)
    monkeypatch.undo()
    ingest(embedded, robot, 86_400)
    kept = [log.read() for log in robot.episodes.logs()]
    assert [(e.kind, e.header.task, e.header.policy_sha256) for e in kept] == [
        ("takeover", None, robot.slots.active.policy_sha256),
        ("demonstration", "Pick up the bottle", None),
    ]
    with Recorder(robot.directory.path) as recorder, pytest.raises(InputError, match="one line"):
        recorder.begin_episode(task="two\nlines")


@pytest.mark.full_size
def test_the_command_says_what_it_added(embedded, dataset):
    [robot] = embedded.add_robots(1)
    command = "robot", "import", dataset, "--dir", robot.directory.path
    assert "added: 2. Already there: 0." in covey(*command, "--episodes", "0-1").stdout
    assert json.loads(covey(*command, "--json").stdout)["already_there"] == 2
    assert covey(*command, "--episodes", "9").returncode == 2
    period = "--since", "2025-03-01", "--until", "2025-03-02T12:00Z"
    assert json.loads(covey(*command, *period, "--json").stdout)["added"] == 4
    assert {str(log.lasted().since.date()) for log in robot.episodes.logs()} == {"2025-03-01"}

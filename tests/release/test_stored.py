"""All that release cde70fb stored opens whole. write_stored.py says what the archive holds."""

import json
import os
import sqlite3
import tarfile
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest

from covey.client.robot import Robot
from covey.core.errors import InputError
from covey.core.protocol.consent import FIRST_PURPOSES, Purpose
from covey.core.system.clock import SimulatedClock
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.lab import in_process
from covey.server import erasures, forecast, policies, releases, runs, subjects
from covey.server.backup import dumps, restore
from covey.server.clips import inventory
from covey.server.fleet import Fleet
from covey.server.robots import versions
from covey.server.storage.database import Database
from covey.server.storage.vault import Vault
from covey.server.training.run_file import RunFile
from tests.proof.search import postgresql_files
from tests.release.stored_support import covey, describe_robot, digests, work
from tests.support import World, owner, sent

ARCHIVE = Path(__file__).with_name("stored.tar.xz")
STOPPED = 2  # the run that was stopped after two of its four rounds
_SAFELY = {"filter": "tar"} if hasattr(tarfile, "tar_filter") else {}  # since Python 3.11.4


class Stored(World):
    """The archive, unpacked in the current folder, at the time when it was written."""

    def __init__(self):
        with tarfile.open(ARCHIVE) as archive:
            for member in archive:
                archive.extract(member, **_SAFELY)
                os.utime(member.name, follow_symlinks=False)  # logs expire by this time
        self.expected = json.loads(Path("expected.json").read_text())
        answers = self.expected["answers"]  # which gave a stopped run's plan as what it had spent
        for run in answers["train list"]["runs"][STOPPED - 1], answers[f"train show {STOPPED}"]:
            run["privacy"] |= {"epsilon": 4.651, "releases": 2}
        answers["release verify 3.release"]["pinned"] = True  # by the fleet's root
        self.clock = SimulatedClock(datetime.fromisoformat(self.expected["time"]))
        self.schema_before = schema("fleet/fleet.db")
        self.fleet = Fleet(Path("fleet"), self.clock)
        self.robots = [Robot(Path(name), self.clock) for name in self.expected["robots"]]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COVEY_FLEET", "fleet")
    with scratch_writes():
        made = Stored()
        monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: made.clock)
        with closing(made.fleet.database):
            yield made


def schema(database):
    """Each table's columns, with their types and whether they may be empty."""
    with closing(sqlite3.connect(database)) as connection:
        return set(
            connection.execute(
                'SELECT tables.name, columns.name, columns.type, columns."notnull" '
                "FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns"
            )
        )


def differences(released, current, place):
    """Where today's answer lacks or changes something of the release's. It may have more fields."""
    if isinstance(released, dict) and isinstance(current, dict):
        for key, value in released.items():
            if key in current:
                yield from differences(value, current[key], f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif isinstance(released, list) and isinstance(current, list) and len(released) == len(current):
        for index, (before, after) in enumerate(zip(released, current, strict=True)):
            yield from differences(before, after, f"{place}[{index}]")
    elif current != (pytest.approx(released) if isinstance(released, float) else released):
        yield f"{place} was {released!r}, and is {current!r}"


def changed_answers(answers):
    return [
        difference
        for question, answer in answers.items()
        for difference in differences(answer, covey(question), f"`covey {question}`")
    ]


def assert_holds_the_clips_and_policies(fleet, expected):
    assert len(expected["clips"]) == 21
    for robot, name, channels in expected["clips"]:
        assert digests(inventory.read(fleet, robot, name).channels) == channels
    digested = [sha256(releases.policy(fleet, version)) for version in (1, 2, 3)]
    assert digested == expected["policies"]


def test_only_an_added_field_is_no_difference():
    released = {"runs": [{"id": 1, "epsilon": 8.0}], "total": 1}
    grown = {"runs": [{"id": 1, "epsilon": 8.0, "job": "training"}], "total": 1}
    assert list(differences(released, grown, "")) == []
    assert list(differences(released, {"runs": [{"id": 1, "epsilon": 4.0}]}, "")) == [
        ".runs[0].epsilon was 8.0, and is 4.0",
        ".total is gone",
    ]
    assert list(differences([1], [1, 2], "runs")) == ["runs was [1], and is [1, 2]"]


def test_the_database_is_migrated_to_that_of_a_new_fleet(stored):
    World(Path("new")).fleet.database.close()
    assert stored.schema_before != schema("fleet/fleet.db") == schema("new/fleet.db")


def test_the_commands_answer_as_the_release_did(stored):
    """They cover consent, runs, dossiers, releases, erasure, the ledger and the exported bundle."""
    assert changed_answers(stored.expected["answers"]) == []


def test_clips_and_policies_are_unchanged(stored):
    assert_holds_the_clips_and_policies(stored.fleet, stored.expected)


def test_a_dossier_keeps_its_private_scores_and_the_bytes_that_were_committed_to(stored):
    covey("dossier export 1 --out again")
    for name in "dossier.json", "dossier.salt":
        assert Path("again", name).read_bytes() == Path("dossier", name).read_bytes()
    verdicts = (json.loads(Path(at, "validation.json").read_text()) for at in ("dossier", "again"))
    assert list(differences(*verdicts, "validation.json")) == []
    scores = json.loads(Path("dossier/dossier.json").read_text())["scores"]
    page = Path("again/dossier.html").read_text()
    assert all(f"{scores[when]['mean']:.3g}" in page for when in ("before", "after"))


def test_robots_keep_their_episodes_budgets_and_policies(stored):
    found = {robot.name: describe_robot(robot) for robot in stored.robots}
    for name, released in stored.expected["robots"].items():
        assert found[name] == released | {"action": pytest.approx(released["action"])}


def test_the_migration_leaves_no_name_or_policy_in_the_clear(stored):
    assert b"owner-" not in Path("fleet/fleet.db").read_bytes()
    plain = {path.stem: path.read_bytes() for path in Path("fleet/policies").glob("*.onnx")}
    assert plain and all(sha256(data) == name for name, data in plain.items())
    erasures.sweep(stored.fleet)
    for name, data in plain.items():
        assert data[:64] not in Path(f"fleet/policies/{name}.onnx").read_bytes()
        assert policies.read(stored.fleet, name) == data
    covey("train export 1 --out candidate.onnx")
    assert Path("candidate.onnx").read_bytes() in plain.values()


@pytest.mark.services
def test_a_backup_that_is_migrated_on_postgresql_leaves_no_name_in_its_tables(
    stored, real_services, monkeypatch
):
    database, load = real_services()["database"], dumps.load

    def load_and_analyse(connection, *arguments):
        """Autovacuum does so at a moment of its own, and keeps samples of the names."""
        load(connection, *arguments)
        connection.exec_driver_sql("ANALYZE")

    monkeypatch.setattr(dumps, "load", load_and_analyse)
    places = Path("fleet.backup"), Path("restored"), Path("fleet/vault")
    restore(*places, database=database, take_over=True, clock=stored.clock)
    with closing((restored := Fleet(Path("restored"), stored.clock)).database):
        assert subjects.standing(restored, "Owner-0").subject == "owner-0"
        restored.verify_ledger()
        assert not any(b"owner-" in data for data in postgresql_files(restored, "base/{}"))


def test_a_database_is_not_encrypted_under_the_keys_of_another_fleet(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extract("fleet/fleet.db", tmp_path, **_SAFELY)
    before = (database := tmp_path / "fleet/fleet.db").read_bytes()
    with pytest.raises(InputError, match="holds a fleet whose vault is not"):
        Database(database, Vault(tmp_path / "vault"))
    assert database.read_bytes() == before


def test_statistics_starts_off(stored):
    stored.sync()
    assert stored.robots[0].directory.state.consent == FIRST_PURPOSES
    for robot in stored.robots:
        assert Purpose.STATISTICS not in robot.directory.state.consent
        assert Purpose.STATISTICS not in subjects.standing(stored.fleet, owner(robot)).purposes


def test_the_backup_restores(stored, monkeypatch):
    monkeypatch.setenv("COVEY_FLEET", "restored")
    [gap] = covey("restore fleet.backup --vault fleet/vault --take-over")["gaps"]
    assert gap.startswith("release 3 was in canary")  # any restore pauses a rollout
    answers = stored.expected["answers"]
    trial, released_trial = covey("rollout status")["trial"], answers.pop("rollout status")["trial"]
    assert (trial["paused"], trial["robots"]) == (True, released_trial["robots"])
    ledger, released = covey("ledger verify"), answers.pop("ledger verify")
    assert ledger["kinds"] == released["kinds"] | {"fleet.restored": 1, "rollout.paused": 1}
    assert changed_answers(answers) == []
    assert schema("restored/fleet.db") == schema("fleet/fleet.db")
    with closing((restored := Fleet(Path("restored"), stored.clock)).database):
        assert_holds_the_clips_and_policies(restored, stored.expected)


def test_an_upgraded_robot_checks_in_and_sends_what_waited_in_its_outbox(stored):
    robot, before = stored.robots[0], len(sent(stored.robots[0]))
    assert all(listed["outdated"] for listed in covey("fleet list")["robots"])
    stored.sync([robot])
    kinds = sorted(entry["kind"] for entry in sent(robot)[before:])
    assert kinds == ["Clip", "HealthReport", "Incident"]
    assert covey("clips list")["unexamined"] == len(stored.expected["clips"]) + 1
    upgraded = [row["name"] for row in covey("fleet list")["robots"] if not row["outdated"]]
    assert upgraded == [robot.name]
    stored.fleet.verify_ledger()


def test_a_stopped_run_resumes_and_spends_no_more_than_it_planned(stored):
    released = stored.expected["answers"][f"train show {STOPPED}"]
    stored.sync()
    in_process.train(stored.fleet, stored.robots, runs.resume(stored.fleet, STOPPED))

    run = covey(f"train show {STOPPED}")
    assert (released["rounds_done"], run["rounds_done"], run["robots"]) == (2, 4, 10)
    assert list(differences(released["sums"], run["sums"][:2], "sums")) == []
    assert run["privacy"] == pytest.approx(released["privacy"] | {"epsilon": 8, "releases": 5})
    assert run["policy_sha256"] not in (None, *stored.expected["policies"])
    for robot in stored.robots[:-1]:  # the last one's owner was erased
        before = stored.expected["robots"][robot.name]["spent"]
        after = robot.session.budget.account().episodes
        assert all(after[episode] >= cost for episode, cost in before.items())
        assert sum(after.values()) > sum(before.values())
        assert max(after.values()) <= max(before.values()) * (1 + 1e-6)  # all of epsilon 8
    stored.fleet.verify_ledger()


def test_upgraded_robots_train_in_a_new_run_but_not_on_spent_episodes(stored):
    asked = RunFile.model_validate({"rounds": 2, "episodes": 20, "privacy": {"epsilon": 8}})
    assert forecast.forecast(stored.fleet, asked).left_out[versions.LEFT_OUT] == 10
    stored.sync()
    work(stored, 10)  # enough for their count to show through the noise
    run = forecast.start(stored.fleet, asked)
    in_process.train(stored.fleet, stored.robots, run)

    shown = covey(f"train show {run.id}")
    assert (shown["rounds_done"], shown["robots"]) == (2, 10)
    robot = stored.robots[0]
    before = stored.expected["robots"][robot.name]["spent"]
    after = robot.session.budget.account().episodes
    assert {episode: after[episode] for episode in before} == before
    assert {log.id for log in robot.episodes.logs()[-2:]} <= after.keys() - before.keys()


def test_an_erasure_reaches_what_the_release_stored(stored):
    robot = stored.robots[0]
    request = erasures.request(stored.fleet, owner(robot))
    erasures.run(stored.fleet)
    stored.sync([robot])
    erasures.run(stored.fleet)

    shown = covey(f"erasure show {request.id}")
    assert shown["robots"][robot.name]["state"] == "erased"
    assert shown["stores"]["clips"]["erased"] == 2
    assert (robot.episodes.logs(), list(Path("fleet/clips").glob("robot-0/*"))) == ([], [])
    stored.fleet.verify_ledger()

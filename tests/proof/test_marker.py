"""Plant markers in two subjects' data, run the whole loop, erase one, and search everything."""

import logging
import struct
from dataclasses import replace

import numpy as np
import pytest

from covey.compliance.consent.decisions import Terms
from covey.core.data.clip import Redaction, TranscriptLine
from covey.core.episode import ACTION, Episode, EpisodeHeader
from covey.core.package.records import Marker
from covey.core.package.writer import PackageWriter
from covey.core.protocol.consent import Purpose
from covey.core.runtime import PolicyRuntime
from covey.core.signals import Signal
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.lab import in_process
from covey.server import dossiers, erasures, refinement, subjects
from covey.server.backup import backup, restore
from covey.server.clips import data_engine, encrypted_objects
from covey.server.clips.curation import catalogue, datasets
from covey.server.fleet import Fleet
from covey.server.rights import certificates, signed
from covey.server.runs.execution import submit
from covey.server.training.run_file import RunFile
from covey.simulation.episodes.closed_loop import run_episodes
from covey.simulation.robot import BASE_FILE
from covey.simulation.training.refinement import Refining
from tests import support
from tests.proof.search import Search, files, postgresql_files
from tests.server.dossiers.test_dossiers import LOOSE
from tests.simulation import policies
from tests.support import World, clip_at, owner, whole_chunk

CLIP = {"motion", "words", "video"}
ROWS = {"note", "health", "hash"}
BEFORE = {
    "robot's logs": {"motion", "health"},
    "robot's days": {"motion", "words"},
    "robot's outbox": CLIP,
    "robot's sent.jsonl": {"words", "health"},
    "uploads": {"words"},
    "cold": CLIP,
    "findings": {"fit"},
    "datasets": {"motion", "hash"},
    "dossiers": {"fit", "hash"},
    "database": ROWS,
    "backups": CLIP | ROWS | {"fit"},
}


def live(world, quadruped, seed):
    """A robot, and a marker in each thing that it records or sends."""
    robot, now = world.add_robot(*Purpose, a_day=0), world.clock.now()
    driver, rng = PolicyRuntime(policies.teleoperator(quadruped)), np.random.default_rng(seed)
    (log,) = run_episodes(quadruped, driver, [{"friction": 0.05}], rng, record=True).logs
    words, video, note = (rng.bytes(12).hex() for _ in range(3))
    energy = float(f"7.31e-3{seed}")  # a report rounds it to three digits
    subjects.grant(world.fleet, owner(robot), [Purpose.RECORD], Terms(note=note))
    policy = robot.slots.active.policy_sha256
    episode = Episode(EpisodeHeader(started=now, policy_sha256=policy, energy_j=energy), log)
    robot.episodes.record(episode)
    clip = clip_at(episode, 2, quadruped.contract)
    with PackageWriter(robot.directory.path / "days" / str(now.date())) as package:
        times = now.timestamp() + np.arange(len(log[ACTION])) / quadruped.contract.control_hz
        package.add(ACTION, Signal(times, log[ACTION]))
        package.mark(Marker(now.timestamp(), "note", text=words))
    changes = {
        "lines": (TranscriptLine(time_s=1, source="speech", text=words),),
        "redaction": Redaction(video="masked", layers=("people",)),
    }
    clip = replace(clip, header=clip.header.model_copy(update=changes), videos={0: video.encode()})
    robot.outbox.add(clip)
    markers = {
        "motion": [clip.channels[ACTION][20, :4].tobytes()],
        "words": [words.encode()],
        "video": [video.encode()],
        "note": [note.encode()],
        "health": [repr(energy).encode(), *(struct.pack(f"{e}d", energy) for e in "<>")],
        "hash": [sha256(clip.to_bytes()).encode()],
    }
    return robot, clip, markers


def leave_under_way(world, robot, clip):
    """A second clip waits in the outbox, and the server has all but its last byte."""
    robot.outbox.add(clip := replace(clip, videos={1: clip.videos[0]}))
    chunk = whole_chunk(clip.to_bytes())
    world.gateway(robot).upload_clip(chunk.model_copy(update={"data": chunk.data[:-1]}))


def places(world, root):
    """Each file under the root, each object and each file of the database is in one of them."""
    fleet, found = world.fleet, {}
    for path, data in files(root).items():
        top, second = (*path.relative_to(root).parts, "")[:2]
        name = f"robot's {second}" if top.startswith("robot") else second
        name = top if top in ("backups", "mirror", "log") else name
        found.setdefault("database" if name == "fleet.db" else name, []).append(data)
    if fleet.settings.database:
        found["database"] = postgresql_files(fleet, "base/{}")
        for folder in "cold", "policies", *encrypted_objects.KINDS:
            found[folder] = list(map(fleet.store.get, fleet.store.keys(folder)))
    return found


def sightings(world, root, markers, more=None):
    search = Search(data for data in files(root).values() if len(data) == 32)
    every = places(world, root) | (more or {})
    return {at: seen for at, blobs in every.items() if (seen := search.found(markers, blobs))}


def missing(expected, seen):
    return {at: rest for at, names in expected.items() if (rest := names - seen.get(at, set()))}


def journal(fleet):
    """SQLite's lasts as long as a transaction, so one that changes the personal rows is undone."""
    if fleet.settings.database:
        return []
    with fleet.database.writing() as connection:
        for table in "consent_remarks", "holdings":
            connection.exec_driver_sql(f"DELETE FROM {table}")
        data = (fleet.path / "fleet.db-journal").read_bytes()
        connection.rollback()
    return [data]


@pytest.fixture
def walkers(quadruped, tmp_path, stores, monkeypatch):
    base = (quadruped.policies / BASE_FILE).read_bytes()
    monkeypatch.setattr(support, "toy_policy", lambda: base)
    monkeypatch.setattr(type(quadruped), "sites", quadruped.sites[:1])
    settings = {"simulated_as": "quadruped", "validation": LOOSE, **stores()}
    with scratch_writes():
        yield (world := World(tmp_path / "fleet", vault_mirror=tmp_path / "mirror", **settings))
    world.fleet.database.close()


@pytest.mark.full_size
@pytest.mark.both_stores
def test_after_an_erasure_no_key_that_remains_finds_a_marker_anywhere(
    walkers, quadruped, stores, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG, "covey")
    world, fleet, backups = walkers, walkers.fleet, tmp_path / "backups"
    lives = [live(world, quadruped, seed) for seed in (1, 2)]
    (leaver, _, theirs), (stayer, _, others) = lives
    world.next_day()
    data_engine.fit_new_clips(fleet)
    backup(fleet, backups / "warm")
    for (_, _, markers), clip in zip(lives, data_engine.usable_clips(fleet), strict=True):
        markers["fit"] = [repr(clip.fit.conditions["friction"]).encode()]
        catalogue.show(fleet, clip.sha256, "an engineer")
    datasets.build(fleet, "ice")
    dossiers.validate(fleet, policies.teleoperator(quadruped), episodes=1)
    refinement.refine(fleet, Refining(iterations=1, models=2))
    run = submit(fleet, RunFile(rounds=1, episodes=1, privacy={"epsilon": 1, "mode": "local"}))
    assert in_process.train(fleet, world.robots, run)[1].participants == [leaver.name, stayer.name]
    backup(fleet, backups / "cold")
    for robot, clip, _ in lives:
        leave_under_way(world, robot, clip)

    def seen(markers):
        """A bucket with versioning would still have the old objects."""
        more = {"log": [caplog.text.encode()], "journal": journal(world.fleet), "old": old}
        return sightings(world, tmp_path, markers, more)

    old = [
        fleet.store.get(key)
        for at in ("cold", *encrypted_objects.KINDS)
        for key in fleet.store.keys(at)
    ]
    logging.getLogger("covey.server").debug(
        "no line holds a marker, so here is one: %s", "c0ffee42"
    )
    assert "log" in seen({"control": [b"c0ffee42"]})
    expected = BEFORE | {"old": CLIP, "journal": set() if fleet.settings.database else {"note"}}
    assert missing(expected, seen(theirs)) == missing(expected, seen(others)) == {}
    untouched = files(stayer.directory.path)

    request = erasures.request(fleet, owner(leaver))
    world.sync([leaver])
    assert [request.status for request in erasures.run(fleet)] == ["completed"]
    certificate = signed.as_html(fleet, certificates.issue(fleet, request.id))
    backup(fleet, backups / "after")
    # PostgreSQL's old pages keep a clip's hash, which is not sealed and opens nothing.
    left = {"database": {"hash"}} if fleet.settings.database else {}
    assert missing(seen(theirs), left) == {}
    assert not Search([]).found(theirs, [certificate])
    assert missing(BEFORE, seen(others)) == {"dossiers": BEFORE["dossiers"]}  # it used both clips
    assert files(stayer.directory.path) == untouched
    if fleet.settings.database:
        logged = {"wal": postgresql_files(fleet, "pg_wal")}
        assert sightings(world, tmp_path, theirs, logged).get("wal", set()) <= {"hash"}

    for name in "cold", "warm":
        world.fleet.database.close()
        path = tmp_path / f"restored-{name}"
        restore(
            backups / name, path, tmp_path / "mirror", take_over=True, clock=world.clock, **stores()
        )
        world.fleet = Fleet(path, world.clock)
        assert seen(theirs) == {}
        (clip,) = data_engine.usable_clips(world.fleet)
        assert (clip.robot, bool(clip.fit)) == (stayer.name, True)
        world.fleet.verify_ledger()

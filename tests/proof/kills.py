"""Kill backups, restores and erasures at random points, run them again, and search for markers.

    python -m tests.proof.kills [KILLS] [SEED]

Each trial takes a tiny fleet through all of `STEPS`. One of them runs in a forked process, which
gets SIGKILL just before one of its writes to a file or to the database.
"""

import json
import os
import random
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

from sqlalchemy import Engine, event

from covey.client.robot import Robot
from covey.compliance.consent.decisions import Terms
from covey.compliance.requests import subject_requests
from covey.core.data.clip import Clip, TranscriptLine
from covey.core.protocol.consent import Purpose
from covey.core.system.clock import SimulatedClock
from covey.core.system.files import scratch_writes
from covey.lab import in_process
from covey.server import erasures, subjects
from covey.server.backup import backup, consent_recovery, restore
from covey.server.fleet import Fleet
from covey.server.service.fleet_gateway import FleetGateway
from tests.proof.search import Search, files
from tests.support import CONTRACT, MORNING, World, fall_clip, owner, whole_chunk

STEPS = "backup", "rehearsal", "request", "erasure", "restore"
_CHANGES = "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.chmod"


def markers_of(number):
    return {kind: [f"{kind}-c0ffee-{number}".encode()] for kind in ("note", "words")}


class Trial:
    """The owner of robot 0 is erased, and the owner of robot 1 stays."""

    def __init__(self, root):
        self.root, self.clock = root, SimulatedClock(MORNING)
        self.file, self.mirror = root / "backups" / "monday.zip", root / "mirror"

    def plant(self):
        (self.root / "tmp").mkdir(parents=True)
        world = World(self.root / "fleet", vault_mirror=self.mirror)
        for number, robot in enumerate(world.add_robots(2)):
            note, words = (spellings[0].decode() for spellings in markers_of(number).values())
            subjects.grant(world.fleet, owner(robot), [Purpose.RECORD], Terms(note=note))
            clip = Clip.checked(fall_clip(number), CONTRACT)
            said = {"lines": (TranscriptLine(time_s=1, source="speech", text=words),)}
            clip = replace(clip, header=clip.header.model_copy(update=said))
            world.gateway(robot).upload_clip(whole_chunk(clip.to_bytes()))
        world.fleet.database.close()

    @contextmanager
    def fleet(self, name="fleet"):
        with closing((opened := Fleet(self.root / name, self.clock)).database):
            yield opened

    def backup(self):
        if not self.file.exists():  # or it was killed with its work done
            with self.fleet() as fleet:
                backup(fleet, self.file)

    def rehearsal(self):
        restore(self.file, self.root / "unused", self.mirror, clock=self.clock)

    def request(self):
        with self.fleet() as fleet:
            consent_recovery.settle(fleet)
            with fleet.reading() as connection:
                is_filed = bool(subject_requests.listed(connection))
            if not is_filed:
                erasures.request(fleet, "owner-0")
            erasures.run(fleet)

    def answer(self):
        with self.fleet() as fleet:
            in_process.sync(
                Robot(self.root / "robot-0", self.clock), FleetGateway(fleet, "robot-0")
            )

    def erasure(self):
        with self.fleet() as fleet:
            assert [request.status for request in erasures.run(fleet)] == ["completed"]

    def restore(self):
        restore(self.file, self.root / "new", self.mirror, take_over=True, clock=self.clock)

    def found(self, number, place=""):
        """Every file of 32 bytes is tried as a key, wherever it lies."""
        search = Search(data for data in files(self.root).values() if len(data) == 32)
        return search.found(markers_of(number), files(self.root / place).values())

    def run(self, killed, point, *, postponed=False):
        """With `postponed`, the erasure comes between a killed rehearsal and the next one."""
        for step in STEPS:
            if step == killed:
                assert forked(getattr(self, step), point) is None, "it ended before the kill"
            if step != "rehearsal" or (step == killed and not postponed):
                getattr(self, step)()
            if step == "request":
                self.answer()
            if step == "erasure":
                assert self.found(0) == set()
        if killed == "rehearsal" and postponed:
            self.rehearsal()
        assert self.found(0) == set()
        assert self.found(1, "new") == set(markers_of(1))
        assert not (strays := list(self.root.rglob(".partial-*"))), strays
        with self.fleet("new") as fleet:
            fleet.verify_ledger()
            assert [request.status for request in erasures.run(fleet)] == ["completed"]

    def count_writes(self):
        writes = {}
        for step in STEPS:
            writes[step] = forked(getattr(self, step), None)
            if step == "backup":
                assert self.found(0, "backups") == set(markers_of(0))  # the search can find them
            if step == "request":
                self.answer()
        return writes


def forked(work, point):
    """Give the number of its writes, or none if it was killed at the one numbered `point`."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            ticks = _kill_at(point)
            work()
            os.write(writing, str(next(ticks)).encode())
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with os.fdopen(reading) as pipe:
        return None if status == -signal.SIGKILL else int(pipe.read())


def _kill_at(point):
    ticks = count()

    def tick(*_):
        if next(ticks) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(name, details):
        opens = name == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (opens or name in _CHANGES) and "__pycache__" not in str(details[0]):
            tick()

    def statement(_connection, _cursor, text, *_):
        if text.startswith(("INSERT", "UPDATE", "DELETE", "BEGIN IMMEDIATE")):
            tick()

    sys.addaudithook(audit)
    event.listen(Engine, "before_cursor_execute", statement)
    event.listen(Engine, "commit", tick)
    return ticks


def run(folder, kills, seed):
    """Gives the number of kills in each step, and the number of writes that each step has."""
    rng, done, trial = random.Random(seed), Counter(), Trial(folder / "trial")

    def afresh():
        shutil.rmtree(trial.root)
        shutil.copytree(folder / "planted", trial.root)

    with scratch_writes(), patch.object(tempfile, "tempdir", str(trial.root / "tmp")):
        trial.plant()
        shutil.copytree(trial.root, folder / "planted")
        writes = trial.count_writes()
        for number in range(kills):
            step = STEPS[number % len(STEPS)]
            point, postponed = rng.randrange(writes[step]), rng.random() < 0.5
            afresh()
            try:
                trial.run(step, point, postponed=postponed)
            except Exception as error:
                error.add_note(f"after a kill at write {point} of the {step}")
                raise
            done[step] += 1
    return {"kills": dict(done), "writes": writes}


if __name__ == "__main__":
    given = list(map(int, sys.argv[1:]))
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(run(Path(scratch), *given, *(200, 0)[len(given) :])))

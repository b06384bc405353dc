"""Drive a fleet and the model through the same acts, and compare what the fleet uses and keeps."""

import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import ClassVar
from unittest.mock import patch

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from sqlalchemy import Engine, event

from covey.client import consent as on_robot
from covey.client.learner import Learner
from covey.compliance import requests
from covey.core.consent import Purpose
from covey.core.episode import ACTION
from covey.core.errors import RefusedError
from covey.core.files import scratch_writes
from covey.lab import unwired
from covey.server import clips, consent_memory, erasures, store, subjects, vault
from covey.server.backup import backup, restore
from covey.server.curation import datasets
from covey.server.fleet import Fleet
from covey.server.rights import holds, records
from covey.server.training.execution import submit
from covey.server.training.run_file import RunFile
from tests.proof.model import Recording, Subject
from tests.server.erasure_support import clips_of, hold, rows
from tests.support import World, episode, owner

RECORD, TRAIN, CLIPS, ALL = Purpose.RECORD, Purpose.TRAIN, Purpose.CLIPS, frozenset(Purpose)
RUN = RunFile(rounds=1, episodes=8, privacy={"epsilon": 0.1, "mode": "local"})

whom = st.sampled_from([0, 0, 0, 1])
which = st.sampled_from([ALL, *({each} for each in (RECORD, TRAIN, CLIPS, Purpose.MONITORING))])
crashes = st.one_of(st.none(), st.none(), st.integers(0, 18))
late_crashes = st.one_of(st.none(), st.integers(0, 60))


class Crash(BaseException):
    """No handler in Covey carries on after it."""


@contextmanager
def crashing(point):
    """At that write, counting those to the database, the store and the vault, and commits."""
    left, writers = [point], set()

    def tick(*_):
        left[0] -= 1
        if left[0] == -1:
            raise Crash

    def statement(connection, _cursor, text, *_):
        if text.startswith(("INSERT", "UPDATE", "DELETE")):
            writers.add(connection)
            tick()

    def commit(connection):
        if connection in writers:
            tick()

    def ticking(write):
        return lambda *given, **named: tick() or write(*given, **named)

    with ExitStack() as stack:
        for name, listener in ("before_cursor_execute", statement), ("commit", commit):
            event.listen(Engine, name, listener)
            stack.callback(event.remove, Engine, name, listener)
        for module in store, vault:
            for name in "write_atomically", "remove":
                stack.enter_context(patch.object(module, name, ticking(getattr(module, name))))
        yield


class Machine(RuleBasedStateMachine):
    seen: ClassVar = Counter()  # over all runs, so that a test can tell that its checks had work

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(scratch_writes())
        self.world = World(self.root / "fleet", vault_mirror=self.root / "mirror")
        self.robots = [self.world.add_robot(*Purpose, a_day=9) for _ in range(2)]
        self.subjects = [Subject(), Subject()]
        self.by_action, self.sources, self.backups, self.arrived = {}, {}, [], set()
        for who in 0, 1:
            self.record(who)
            self.sync(who)
        self.back_up()

    def teardown(self):
        self.fleet.database.close()
        self.stack.close()

    @property
    def fleet(self):
        return self.world.fleet

    def attempt(self, crash, work):
        """False if it crashed. Then the server starts again, and does its first chores."""
        self.world.clock.sleep(10)
        try:
            with ExitStack() if crash is None else crashing(crash):
                work()
        except Crash:
            self.seen["crashes"] += 1
        else:
            return True
        self.fleet.database.close()
        self.world.fleet = Fleet(self.fleet.path, self.world.clock)
        consent_memory.settle(self.fleet)
        return False

    def shown(self, who):
        """After a crash the officer looks. Whatever Covey shows then, it must keep to."""
        return set(subjects.standing(self.fleet, owner(self.robots[who])).purposes)

    def asked(self, who):
        with self.fleet.reading() as connection:
            return requests.listed(connection, subject=owner(self.robots[who]))

    def hold_shown(self, who):
        with self.fleet.reading() as connection:
            listed = records.listed_holds(connection)
        return next((each.id for each in listed if each.subject == owner(self.robots[who])), None)

    def source(self, clip):
        if clip not in self.sources:
            last = clips.read(self.fleet, *clip).channels[ACTION][-1]
            self.sources[clip] = self.by_action[last.tobytes()]
        return self.sources[clip]

    def used(self, name, purpose):
        (subject,) = (each for each in self.subjects if name in each.recordings)
        assert not (faults := subject.objection(name, purpose)), f"{purpose}, despite {faults}"
        self.seen[purpose] += 1

    @initialize(purposes=st.one_of(st.none(), which))
    def begin(self, purposes):
        """Often with a gap in the past, since a short run may draw none."""
        if purposes:
            self.record_in_a_gap(0, purposes)

    @rule(who=whom, purposes=which, crash=crashes)
    def grant(self, who, purposes, crash=None):
        name = owner(self.robots[who])
        if any(request.is_open for request in self.asked(who)):
            with pytest.raises(RefusedError, match="their erasure"):
                subjects.grant(self.fleet, name, sorted(purposes))
        elif self.attempt(crash, lambda: subjects.grant(self.fleet, name, sorted(purposes))):
            self.subjects[who].grant(purposes)

    @rule(who=whom, purposes=which, crash=crashes)
    def withdraw(self, who, purposes, crash=None):
        name = owner(self.robots[who])
        done = self.attempt(crash, lambda: subjects.withdraw(self.fleet, name, sorted(purposes)))
        if done or not purposes & self.shown(who):
            self.subjects[who].withdraw(purposes)

    @rule(who=whom, purposes=which)
    def withdraw_offline(self, who, purposes):
        self.world.clock.sleep(10)
        on_robot.withdraw(self.robots[who].directory, self.world.clock, purposes)
        self.subjects[who].withdraw_on_robot(purposes)

    @rule(who=whom)
    def record(self, who):
        self.world.clock.sleep(10)
        robot, subject, now = self.robots[who], self.subjects[who], self.world.clock.now()
        policy = robot.slots.active.policy_sha256
        made = episode(len(self.by_action), fall_at=30, started=now, policy=policy)
        self.by_action |= {row.tobytes(): made.id for row in made.channels[ACTION]}
        subject.recordings[made.id] = Recording(now.date(), frozenset(subject.wishes))
        robot.episodes.record(made)
        robot.review()

    @rule(who=whom, purposes=which)
    def record_in_a_gap(self, who, purposes):
        """Acts that chance alone would seldom put in a row."""
        self.withdraw(who, purposes)
        self.record(who)
        self.grant(who, ALL)
        self.sync(who)

    @rule(who=whom, crash=crashes)
    def sync(self, who, crash=None):
        robot, subject = self.robots[who], self.subjects[who]
        crash = None if subject.unheard else crash  # the model could not tell if it was heard
        if self.attempt(crash, lambda: self.world.sync([robot])):
            subject.is_heard()
            subject.is_erased_from("robot")
            if TRAIN in robot.directory.state.consent:  # a round could begin now
                for log in robot.episodes.usable_logs():
                    assert not (faults := subject.objection(log.id, TRAIN)), faults
        for clip in clips_of(self.world, robot) - self.arrived:
            self.used(self.source(clip), CLIPS)
            self.arrived.add(clip)

    @rule()
    def train(self):
        """A robot takes part only after a check-in."""
        for who in 0, 1:
            self.sync(who)
        read, begin = [], Learner.__init__

        def watched(learner, invitation, training, held_out, stream):
            read.extend(each().id for each in (*training, *held_out))
            begin(learner, invitation, training, held_out, stream)

        with patch.object(Learner, "__init__", watched), suppress(RefusedError):
            unwired.train(self.fleet, self.robots, submit(self.fleet, RUN))
        for name in read:
            self.used(name, TRAIN)

    @rule(crash=late_crashes)
    def use_in_a_dataset(self, crash=None):
        with suppress(RefusedError):
            self.attempt(crash, lambda: datasets.build(self.fleet, "falls"))
        for version in datasets.listed(self.fleet):
            for part in datasets.show(self.fleet, str(version)).parts:
                self.used(self.source((part.robot, part.clip)), CLIPS)
                self.seen["parts"] += 1

    @rule(who=whom, crash=crashes)
    def hold_or_release(self, who, crash=None):
        robot, subject = self.robots[who], self.subjects[who]
        if was := subject.hold:
            done = self.attempt(crash, lambda: holds.release(self.fleet, was, "settled"))
        else:
            done = self.attempt(crash, lambda: hold(self.world, subject=owner(robot)))
        subject.hold = self.hold_shown(who)
        assert not done or bool(subject.hold) != bool(was)
        subject.held_clips = clips_of(self.world, robot) if subject.hold else set()

    @precondition(lambda self: len(self.asked(0)) + len(self.asked(1)) < 3)
    @rule(who=whom, crash=crashes)
    def ask_erasure(self, who, crash=None):
        name, before = owner(self.robots[who]), len(self.asked(who))
        if any(request.is_open for request in self.asked(who)):
            with pytest.raises(RefusedError, match="entered already"):
                erasures.request(self.fleet, name)
            return
        done = self.attempt(crash, lambda: erasures.request(self.fleet, name))
        if done or len(self.asked(who)) > before:
            self.subjects[who].ask_erasure()
        elif not self.shown(who):
            self.subjects[who].withdraw(ALL)

    @rule(crash=late_crashes)
    def sweep(self, crash=None):
        if self.attempt(crash, lambda: erasures.run(self.fleet)):
            for subject in self.subjects:
                subject.is_erased_from("server")

    @rule(crash=late_crashes)
    def back_up(self, crash=None):
        file = self.root / f"backup-{len(self.backups)}"
        if self.attempt(crash, lambda: backup(self.fleet, file)):
            self.backups.append(file)
            for each in self.subjects:
                each.in_backups.append(set(each.on_server))

    @rule(back=st.integers(1, 3))
    def restore(self, back=1):
        """The fleet's disk is lost, and the mirror is left."""
        self.world.clock.sleep(10)
        number, path = max(len(self.backups) - back, 0), self.fleet.path
        self.fleet.database.close()
        shutil.rmtree(path)
        restore(
            self.backups[number], path, self.root / "mirror", take_over=True, clock=self.world.clock
        )
        self.world.fleet = Fleet(path, self.world.clock)
        for each in self.subjects:
            each.on_server, each.held_clips = set(each.in_backups[number]), set()
        self.seen["restores"] += 1

    @rule(hours=st.sampled_from([5, 24, 24, 31 * 24]))
    def wait(self, hours):
        self.world.clock.sleep(hours * 3600)

    @rule()
    def come_to_rest(self):
        """With the robots online and no crash, every erasure that is not held completes."""
        for _ in range(2):
            for who in 0, 1:
                self.sync(who)
            self.sweep()
        for who, subject in enumerate(self.subjects):
            assert subject.hold or {each.status for each in self.asked(who)} <= {"completed"}
        self.fleet.verify_ledger()

    @invariant()
    def the_server_shows_what_was_decided(self):
        for who, subject in enumerate(self.subjects):
            standing = subjects.standing(self.fleet, owner(self.robots[who]))
            reasons = {f"request:{each.id}" for each in self.asked(who) if each.is_open}
            assert set(standing.purposes) == subject.on_server
            assert self.hold_shown(who) == subject.hold
            assert set(standing.restrictions) - reasons == {
                f"hold:{each}" for each in filter(None, [subject.hold])
            }

    @invariant()
    def erased_data_stays_gone_and_held_data_stays(self):
        for robot, subject in zip(self.robots, self.subjects, strict=True):
            stored = clips_of(self.world, robot)
            present = {
                "server": set(map(self.source, stored)),
                "robot": {log.id for log in robot.episodes.logs()},
            }
            for name, recording in subject.recordings.items():
                for place in recording.gone_from:
                    assert name not in present[place], f"erased data is on the {place}"
                    self.seen["erased"] += 1
            assert subject.held_clips <= stored

    @invariant()
    def reports_count_only_what_was_agreed(self):
        for robot, subject in zip(self.robots, self.subjects, strict=True):
            for row in rows(self.world, "health", robot=robot.name):
                assert row.figures["episodes"] <= sum(
                    each.day == row.day
                    and {RECORD, Purpose.MONITORING} <= each.agreed
                    and "server" not in each.gone_from
                    for each in subject.recordings.values()
                )
                self.seen["reports"] += 1

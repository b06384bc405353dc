"""A fleet of two robots beside its model, and the means to act on both."""

import os
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest.mock import patch

from hypothesis.stateful import RuleBasedStateMachine

from covey.client.demonstrations import store_demonstrations
from covey.client.robot import Robot
from covey.client.settings.floor import Floor
from covey.client.storage import episodes as stored_episodes
from covey.client.storage.timekeeping import Timekeeper
from covey.compliance.requests import records, subject_requests
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import Period
from covey.core.system.files import scratch_writes
from covey.server import subjects
from covey.server.backup import consent_recovery
from covey.server.clips import inventory
from covey.server.fleet import Fleet
from tests.proof.crashes import Crash, crashing
from tests.proof.model import ALL, RECORD, Life, Recording, Span
from tests.support import World, demonstration, episode, owner

FLOOR = Floor(epsilon=0.12)  # an episode can pay for one run, so any refund shows


def period_of(span):
    return Period(since=span.since, until=span.until)


class Body:
    """A machine on which a robot's service has just started. Its clock can be set wrong."""

    def __init__(self, path, true_clock):
        self.true_clock, self.ahead, self.path = true_clock, timedelta(), path
        self.robot = Robot(path, self)
        self.timekeeper = Timekeeper(self.robot.directory)

    def now(self):
        return self.true_clock.now() + self.ahead

    def sleep(self, seconds):
        self.true_clock.sleep(seconds)

    def episodes(self):
        return {log.id for log in self.robot.episodes.logs()}

    def store(self, work):
        """True if it added an episode, whose file is then dated by this machine's clock."""
        before = set(self.robot.episodes.logs())
        try:
            work()
        finally:
            for log in (new := set(self.robot.episodes.logs()) - before):
                os.utime(log.path, (self.now().timestamp(),) * 2)
        return bool(new)

    def expire(self):
        self.timekeeper.tick(self.now(), self.true_clock.now().timestamp())
        with patch.object(stored_episodes, "time", SimpleNamespace(time=self.now().timestamp)):
            self.robot.episodes.expire(self.robot.directory.settings.logs.keep_days)


class Harness(RuleBasedStateMachine):
    """Two robots at two sites. `who` is a robot's number, and `former` means its previous owner."""

    seen: ClassVar = Counter()  # over all runs, so that a test can tell that its checks had work

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(scratch_writes())
        self.world = World(self.root / "fleet", vault_mirror=self.root / "mirror")
        self.bodies, self.lives, self.images, self.clones = [], [], {}, {}
        self.by_action, self.by_id, self.sources, self.backups, self.arrived = {}, {}, {}, [], set()
        for who in 0, 1:
            robot = self.world.add_robot(*Purpose, a_day=9, floor=FLOOR, site=f"site-{who}")
            self.bodies.append(Body(robot.directory.path, self.world.clock))
            self.lives.append(Life(owner(robot)))
            self.subject(who).grant(ALL, self.now)

    def teardown(self):
        self.fleet.database.close()
        self.stack.close()

    @property
    def fleet(self):
        return self.world.fleet

    @property
    def now(self):
        return self.world.clock.now()

    def robot(self, who):
        return self.bodies[who].robot

    def subject(self, who, former=False):
        return self.lives[who].owners[-2 if former else -1 :][0]

    def attempt(self, crash, work):
        """False if it crashed. Then the server starts again, and does its first scheduled task."""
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
        consent_recovery.settle(self.fleet)
        return False

    def shown(self, subject):
        """After a crash the officer looks. Whatever Covey shows then, it must keep to."""
        return set(subjects.standing(self.fleet, subject.name).purposes)

    def asked(self, **where):
        with self.fleet.reading() as connection:
            return subject_requests.listed(connection, **where)

    def holds_shown(self):
        with self.fleet.reading() as connection:
            return {listed.id for listed in records.listed_holds(connection)}

    def source(self, clip):
        if clip not in self.sources:
            last = inventory.read(self.fleet, *clip).channels[ACTION][-1]
            self.sources[clip] = self.by_action[last.tobytes()]
        return self.sources[clip]

    def used(self, recording, purpose, *, by_robot=True):
        (life,) = (life for life in self.lives if recording in life.recordings)
        faults = life.objections(recording, purpose, by_robot=by_robot)
        assert not faults, f"{purpose}, despite {faults}: {recording}"

    def part_of_a_recording(self, who, back, part):
        self.world.clock.sleep(10)
        return Span.around(self.lives[who].recordings[-back:][0].started, *part)

    def new_recording(self, who, started, form):
        seed = len(self.by_action)
        actions = episode(seed).channels[ACTION]
        self.lives[who].recordings.append(
            recording := Recording(seed, started, form, marker=actions[29:31].tobytes())
        )
        self.by_action |= {row.tobytes(): recording for row in actions}
        return recording

    def bring_in(self, who, recording, decimals=None):
        """As `covey robot import` does, or for a log with dates as the watched folder does."""
        body, robot = self.bodies[who], self.robot(who)
        if recording.form in ("recorded", "dated"):
            made = episode(recording.seed, fall_at=30, started=recording.started)
            header = made.header.model_copy(update={"period": period_of(recording.span)})
        else:
            made = demonstration(recording.seed, started=datetime.fromtimestamp(0, UTC))
            header = made.header
        seen = made.channels[OBSERVATION]
        made = Episode(
            header, made.channels | {OBSERVATION: seen.round(decimals) if decimals else seen}
        )
        self.by_id[made.id] = recording

        def work():
            if not header.is_dated:
                stated = period_of(recording.span) if recording.form == "stated" else None
                with suppress(InputError):  # it needs a period, or has one that is not allowed
                    store_demonstrations(robot.directory, [made], body, period=stated)
            elif robot.directory.state.allowed_from_s(RECORD) <= recording.started.timestamp():
                robot.episodes.take_in([made], 0.1)

        if is_stored := body.store(work):
            self.seen[f"{recording.form} imports"] += 1
        return is_stored

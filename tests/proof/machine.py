"""Drive a fleet and the model through the same acts, and compare what the fleet uses and keeps."""

import os
import shutil
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest.mock import patch

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from covey.client import withdrawal
from covey.client.demonstrations import store_demonstrations
from covey.client.robot import Robot
from covey.client.settings.floor import Floor
from covey.client.storage import episodes as stored_episodes
from covey.client.storage.budget import Budget
from covey.client.storage.timekeeping import Timekeeper
from covey.client.training.local_update import LocalUpdate
from covey.compliance.requests import filing, holds, records, subject_requests
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn, Period
from covey.core.system.files import scratch_writes
from covey.lab import in_process
from covey.privacy.dp.accounting import epsilon_for
from covey.server import erasures, membership, subjects
from covey.server.backup import backup, consent_recovery, restore
from covey.server.clips import inventory
from covey.server.clips.curation import datasets
from covey.server.erasures import clock_jumps
from covey.server.fleet import Fleet
from covey.server.rights import profile
from covey.server.robots.roster import Placement
from covey.server.runs.execution import submit
from covey.server.training.run_file import RunFile
from tests.proof.crashes import Crash, crashing
from tests.proof.model import ALL, CLIPS, RECORD, TRAIN, Hold, Life, Recording, Span, Subject
from tests.proof.search import Search, files
from tests.server.erasures.support import clips_of, hold, rows
from tests.support import World, demonstration, episode, owner

RUN = RunFile(rounds=1, episodes=8, evaluations=0, privacy={"epsilon": 0.1, "mode": "local"})
FLOOR = Floor(epsilon=0.12)  # an episode can pay for one run, so any refund shows
DAY_S = 86_400

WHO = 0, 0, 0, 1
PURPOSES = ALL, *({purpose} for purpose in (RECORD, TRAIN, CLIPS, Purpose.MONITORING))
CRASHES = (None,) * 38 + tuple(range(19))
LATE_CRASHES = (None,) * 61 + tuple(range(61))
SOMETIMES, EITHER, BACK = (False, False, True), (False, True), (1, 1, 2, 3)
PARTS = (-1, 6), (2.5, 3.5), (4.5, 6), (-1, 1), (-40, 6)  # seconds from a recording's start
ACTS = {}  # each rule's name, with the values that its arguments may have


def act(**choices):
    def register(method):
        ACTS[method.__name__] = choices
        return rule(**{name: st.sampled_from(values) for name, values in choices.items()})(method)

    return register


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


class Machine(RuleBasedStateMachine):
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
            self.record(who)
            self.sync(who)
        self.back_up()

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

    # Consent

    @act(who=WHO, purposes=(ALL, ALL, *PURPOSES), crash=CRASHES, former=SOMETIMES)
    def grant(self, who, purposes, crash=None, former=False):
        self.enter_grant(self.subject(who, former), purposes, crash)

    def enter_grant(self, subject, purposes, crash=None):
        def work():
            subjects.grant(self.fleet, subject.name, sorted(purposes))

        if any(request.is_open for request in self.asked(subject=subject.name)):
            with pytest.raises(RefusedError, match="their erasure"):
                work()
        elif self.attempt(crash, work):
            subject.grant(purposes, self.now)

    @act(who=WHO, purposes=PURPOSES, crash=CRASHES, former=SOMETIMES)
    def withdraw(self, who, purposes, crash=None, former=False):
        self.enter_withdrawal(self.subject(who, former), purposes, crash)

    def enter_withdrawal(self, subject, purposes, crash=None):
        name = subject.name
        done = self.attempt(crash, lambda: subjects.withdraw(self.fleet, name, sorted(purposes)))
        if done or not purposes & self.shown(subject):
            subject.withdraw(purposes, self.now)

    @act(who=WHO, purposes=PURPOSES)
    def withdraw_offline(self, who, purposes):
        self.world.clock.sleep(10)
        withdrawal.withdraw(self.robot(who).directory, self.bodies[who], purposes)
        self.subject(who).withdraw_on_robot(purposes, self.now)

    @act(who=WHO, back=BACK, part=PARTS, consents=EITHER)
    def tie_a_shift(self, who, back=1, part=(-1, 6), consents=False):
        life, shift = self.lives[who], self.part_of_a_recording(who, back, part)
        if not (life.operators and life.operators[-1].shifts):
            life.operators.append(Subject(f"operator-{who}-{len(life.operators)}", None))
        operator = life.operators[-1]
        filing.tie(self.fleet, operator.name, [self.robot(who).name], period_of(shift))
        operator.shifts.append(shift)
        if consents:
            self.enter_grant(operator, {TRAIN})

    @act(who=WHO, decision=("grant", "withdraw", "erase"))
    def decide_as_teleoperator(self, who, decision):
        life = self.lives[who]
        if not (life.operators and life.operators[-1].shifts):
            self.tie_a_shift(who)
        operator = life.operators[-1]
        if decision == "erase":
            self.world.clock.sleep(10)
            request = erasures.request(self.fleet, operator.name)
            operator.withdraw(ALL, self.now)
            while operator.shifts:
                life.erase(operator.shifts.pop(), request.id, is_owners=False)
        else:
            (self.enter_grant if decision == "grant" else self.enter_withdrawal)(operator, {TRAIN})

    # Logs

    @act(who=WHO)
    def record(self, who):
        self.world.clock.sleep(10)
        robot, recording = self.robot(who), self.new_recording(who, self.now, "recorded")
        policy = robot.slots.active and robot.slots.active.policy_sha256
        made = episode(recording.seed, fall_at=30, started=self.now, policy=policy)
        self.by_id[made.id] = recording
        self.bodies[who].store(lambda: self.world.record(robot, made))

    @act(who=WHO, before_s=(2, 4))
    def record_across_midnight(self, who, before_s=2):
        """The fall comes a second after midnight, or a second before."""
        self.world.clock.sleep(-(self.now.timestamp() + 10 + before_s) % DAY_S)
        self.record(who)

    @act(who=WHO, purposes=PURPOSES)
    def record_in_a_gap(self, who, purposes):
        """Acts that chance alone would seldom put in a row."""
        self.withdraw(who, purposes)
        self.record(who)
        self.grant(who, ALL)
        self.sync(who)

    @act(who=WHO, form=("dated", "stated", "undated"), age_s=(6, 13, 27, 43, 95, DAY_S))
    def import_a_log(self, who, form, age_s=6):
        """Whoever states no period at least brings a log from the present owner's time."""
        self.world.clock.sleep(10)
        started = self.now - timedelta(seconds=age_s)
        if form == "undated":
            started = max(started, self.subject(who).tenure.since)
        self.bring_in(who, self.new_recording(who, started, form))

    @act(who=WHO, back=(1, 2, 3, 99), decimals=(None, 3, 4))
    def import_again(self, who, back=1, decimals=None):
        self.world.clock.sleep(10)
        recording = self.lives[who].recordings[-back:][0]
        is_theirs = recording.started >= self.subject(who).tenure.since
        if (is_theirs or recording.form != "undated") and self.bring_in(who, recording, decimals):
            recording.comes_back()

    # Uses

    @act(who=WHO, crash=CRASHES)
    def sync(self, who, crash=None):
        body, robot, life = self.bodies[who], self.robot(who), self.lives[who]
        if any(subject.unheard for subject in life.owners):
            crash = None  # or the model could not tell if it was heard
        before = body.episodes()
        if self.attempt(crash, lambda: body.store(lambda: self.world.sync([robot]))):
            for subject in () if life.revoked else life.owners:
                subject.is_heard(self.now)
            if not life.revoked:
                life.behind.clear()
            for held in life.holds:
                held.episodes |= {name for name in before if held.covers(self.by_id[name].span)}
            life.is_erased_from("robot")
            before = body.episodes()
            body.expire()
            self.seen["expired"] += len(before - body.episodes())
            if TRAIN in robot.directory.state.consent:  # a round could begin now
                for log in robot.episodes.usable_logs():
                    self.used(self.by_id[log.id], TRAIN)
        for clip in clips_of(self.world, robot) - self.arrived:
            self.used(self.source(clip), CLIPS)
            self.arrived.add(clip)
            self.seen[CLIPS] += 1

    @act()
    def train(self):
        """A robot takes part only after a check-in."""
        for who in 0, 1:
            self.sync(who)
        read, begin, charge = [], LocalUpdate.__init__, Budget.charge

        def watched(learner, invitation, training, held_out, stream):
            read.extend(reader().id for reader in (*training, *held_out))
            begin(learner, invitation, training, held_out, stream)

        def counted(budget, plan, names, releases):
            charge(budget, plan, names, releases)
            read.extend(names)
            for name in names:
                self.by_id[name].paid += releases * plan.release_cost("episode")

        with (
            patch.object(LocalUpdate, "__init__", watched),
            patch.object(Budget, "charge", counted),
            suppress(RefusedError),
        ):
            in_process.train(self.fleet, [self.robot(0), self.robot(1)], submit(self.fleet, RUN))
        for name in set(read):
            self.used(self.by_id[name], TRAIN)
            self.seen[TRAIN] += 1
        self.check_the_epsilon_shown()

    @act(crash=LATE_CRASHES)
    def use_in_a_dataset(self, crash=None):
        with suppress(RefusedError):
            self.attempt(crash, lambda: datasets.build(self.fleet, "falls"))
        for version in datasets.listed(self.fleet):
            for part in datasets.show(self.fleet, str(version)).parts:
                self.used(self.source((part.robot, part.clip)), CLIPS, by_robot=False)
                self.seen["parts"] += 1

    # Holds and erasures

    @act(who=WHO, crash=CRASHES, former=SOMETIMES, part=(None, None, None, *PARTS), back=BACK)
    def hold_or_release(self, who, crash=None, former=False, part=None, back=1):
        """A hold is on an owner, or on the `part` of a robot's time around a recording."""
        life, robot, before = self.lives[who], self.robot(who), self.holds_shown()
        if life.holds:
            done = self.attempt(crash, lambda: holds.release(self.fleet, life.holds[0].id, "over"))
            life.holds = [held for held in life.holds if held.id in self.holds_shown()]
        else:
            span = part and self.part_of_a_recording(who, back, part)
            subject = None if part else self.subject(who, former)
            scope = (
                {"robots": [robot.name], "within": period_of(span)}
                if span
                else {"subject": subject.name}
            )
            done = self.attempt(crash, lambda: hold(self.world, **scope))
            life.holds = [Hold(name, span, subject) for name in self.holds_shown() - before]
            for held in life.holds:
                stored = clips_of(self.world, robot)
                held.clips = {clip for clip in stored if held.covers(self.source(clip).fall)}
        assert not done or self.holds_shown() != before

    @act(who=WHO, crash=CRASHES, former=SOMETIMES)
    def ask_erasure(self, who, crash=None, former=False):
        subject = self.subject(who, former)
        if any(request.is_open for request in self.asked(subject=subject.name)):
            with pytest.raises(RefusedError, match="entered already"):
                erasures.request(self.fleet, subject.name)
            return
        before = {request.id for request in self.asked()}
        done = self.attempt(crash, lambda: erasures.request(self.fleet, subject.name))
        new = {request.id for request in self.asked()} - before
        assert new or not done
        for name in new:
            self.lives[who].erase(subject.tenure, name, is_owners=True)
        if new or not self.shown(subject):
            subject.withdraw(ALL, self.now)

    @act(who=WHO, back=BACK, part=PARTS)
    def erase_a_visit(self, who, back=1, part=(-1, 6)):
        visit, name = self.part_of_a_recording(who, back, part), f"visitor-{len(self.asked())}"
        request = erasures.request(self.fleet, name, site=f"site-{who}", visit=period_of(visit))
        self.lives[who].erase(visit, request.id, is_owners=False)

    @act(crash=LATE_CRASHES)
    def sweep(self, crash=None):
        if self.attempt(crash, lambda: erasures.run(self.fleet)):
            completed = {request.id for request in self.asked() if request.completed}
            for life in self.lives:
                life.is_erased_from("clips", "reports", completed=completed)

    # A robot's life

    @act(who=WHO, keep_data=SOMETIMES)
    def hand_over(self, who, keep_data=False):
        life = self.lives[who]
        if life.revoked:
            self.enrol_again(who)
        self.world.clock.sleep(10)
        name = f"owner-{who}-{len(life.owners)}"
        membership.move(self.fleet, self.robot(who).name, subjects=[name], keep_data=keep_data)
        life.hand_over(name, self.now)
        if not keep_data:
            life.wipe()
        self.grant(who, ALL)

    @act(who=(0, 1))
    def revoke(self, who):
        self.world.clock.sleep(10)
        membership.revoke(self.fleet, self.robot(who).name)
        if not self.lives[who].revoked:
            self.lives[who].revoked = True
            self.lives[who].wipe()

    @act(who=WHO)
    def enrol_again(self, who):
        """With new keys, in its own folder. Copies with the old keys are deleted."""
        self.world.clock.sleep(10)
        if clone := self.clones.pop(who, None):
            shutil.rmtree(clone.path)
        if image := self.images.pop(who, None):
            shutil.rmtree(image)
        self.robot(who).directory.make_keys()
        self.bodies[who] = Body(self.bodies[who].path, self.world.clock)
        place = Placement(site=f"site-{who}", hardware="toy", subjects=(self.subject(who).name,))
        in_process.enrol(self.fleet, self.robot(who), place)
        self.lives[who].revoked = False
        self.sync(who)

    # Copies

    def copy_of(self, who):
        return shutil.copytree(self.bodies[who].path, Path(tempfile.mkdtemp(dir=self.root), "copy"))

    def may_leave_behind(self, who):
        """A withdrawal that the server never had would be lost with the directory that holds it."""
        if any(subject.unheard for subject in self.lives[who].owners):
            self.sync(who)
        return not any(subject.unheard for subject in self.lives[who].owners)

    @act(who=WHO)
    def image_or_put_back(self, who):
        if who not in self.images:
            self.images[who] = self.copy_of(who)
        elif self.may_leave_behind(who):
            shutil.rmtree(path := self.bodies[who].path)
            shutil.copytree(self.images[who], path)
            self.bodies[who] = Body(path, self.world.clock)
            self.lives[who].is_put_back("robot")
            self.seen["robots put back"] += 1

    @act(who=WHO)
    def clone_or_change_machines(self, who):
        """Two machines run one robot's directory in turns."""
        if who not in self.clones:
            self.clones[who] = Body(self.copy_of(who), self.world.clock)
        elif self.may_leave_behind(who):
            self.bodies[who], self.clones[who] = self.clones[who], self.bodies[who]
            self.lives[who].is_put_back("robot")
            self.seen["turns of clones"] += 1

    @act(crash=LATE_CRASHES)
    def back_up(self, crash=None):
        file = self.root / "backups" / str(len(self.backups))
        file.parent.mkdir(exist_ok=True)
        if self.attempt(crash, lambda: backup(self.fleet, file)):
            self.backups.append(file)
            for life in self.lives:
                for subject in life.subjects:
                    subject.in_backups[file] = set(subject.on_server)

    @act(back=(1, 2, 3), elsewhere=EITHER)
    def restore(self, back=1, elsewhere=False):
        """The fleet's disk is lost, or a server `elsewhere` takes over while the old one lives."""
        self.world.clock.sleep(10)
        file, old = self.backups[-back:][0], self.fleet
        path = Path(tempfile.mkdtemp(dir=self.root), "fleet") if elsewhere else old.path
        if not elsewhere:
            old.database.close()
            shutil.rmtree(path)
        restore(file, path, self.root / "mirror", take_over=True, clock=self.world.clock)
        if elsewhere:
            with pytest.raises((RefusedError, InputError), match="took over"):
                self.world.gateway(self.robot(0)).check_in(CheckIn())
            old.database.close()
            shutil.rmtree(old.path)
        self.world.fleet = Fleet(path, self.world.clock)
        for life in self.lives:
            life.is_put_back("server")
            for subject in life.subjects:
                subject.on_server = set(subject.in_backups.get(file, ()))
        self.seen["restores"] += 1
        self.check_the_epsilon_shown()

    # Time

    @act(hours=(5, 24, 24, 31 * 24))
    def wait(self, hours):
        self.world.clock.sleep(hours * 3600)

    @act(who=WHO, days=(40, 4000, -4000), restarts=EITHER, online=EITHER)
    def jump_a_robots_clock(self, who, days, restarts=False, online=False):
        self.sync(who)  # so that nothing is due by the true time
        if restarts:
            self.bodies[who] = Body(self.bodies[who].path, self.world.clock)
        body, robot, before = self.bodies[who], self.robot(who), self.bodies[who].episodes()
        for body.ahead in timedelta(days=days), timedelta():
            if online:
                gateway = self.world.gateway(robot)
                robot.obey(gateway, robot.check_in(gateway, CheckIn()))
            body.expire()
            assert body.episodes() == before, "a jump of the clock deleted episodes"
        self.seen["episodes through a jump"] += len(before)

    @act(days=(40, 4000))
    def jump_the_servers_clock(self, days):
        def kept():
            return [len(rows(self.world, table)) for table in ("clips", "health", "requests")]

        for _ in range(2):  # so that nothing is due by the true time
            self.sweep()
        before, boot_s = kept(), clock_jumps.boot_time_s()
        for ahead_s, step_s in (days * DAY_S, days * DAY_S), (0, -days * DAY_S):
            self.world.clock.sleep(step_s)
            with patch.object(clock_jumps, "boot_time_s", return_value=boot_s + ahead_s):
                erasures.run(self.fleet)
            assert kept() == before, "a jump of the clock deleted rows"
        self.seen["clips through a jump"] += before[0]

    @act()
    def come_to_rest(self):
        """With the robots online and no crash, every erasure that is not held completes."""
        for _ in range(2):
            for who in 0, 1:
                self.sync(who)
            self.sweep()
        for who, life in enumerate(self.lives):
            statuses = {request.status for request in self.asked(robot=self.robot(who).name)}
            assert life.holds or statuses <= {"completed"}
        self.fleet.verify_ledger()
        self.search_for_markers()

    # Checks that take too long for every step

    def search_for_markers(self):
        server = self.fleet.path, self.root / "mirror", self.root / "backups"
        blobs = [data for folder in server for data in files(folder).values()]
        search = Search(data for data in blobs if len(data) == 32)
        for body, life in zip(self.bodies, self.lives, strict=True):
            markers = {recording: [recording.marker] for recording in life.recordings}
            for recording in search.found(markers, blobs):
                assert "clips" not in recording.gone_from, f"the server has a marker: {recording}"
                self.seen["markers on the server"] += 1
            for recording in search.found(markers, files(body.path).values()):
                is_gone = "robot" in recording.gone_from and (recording.wiped or recording.requests)
                assert not is_gone, f"the robot has a marker: {recording}"
                self.seen["markers on a robot"] += 1

    def check_the_epsilon_shown(self):
        for life in self.lives:
            for subject in life.owners:
                theirs = (one for one in life.recordings if subject.tenure.meets(one.span))
                if paid := max((recording.paid for recording in theirs), default=0):
                    total = profile.of(self.fleet, subject.name).models.composed_privacy
                    shown = total.episode_epsilon
                    assert shown and shown >= epsilon_for(paid, total.delta), "too little is shown"
                    self.seen["totals"] += 1

    # Checks after every step

    def check(self):
        self.the_server_shows_what_was_decided()
        self.erased_data_stays_gone_and_held_data_stays()
        self.reports_count_only_what_was_agreed()
        self.no_episode_pays_more_than_its_floor()

    @invariant()
    def the_server_shows_what_was_decided(self):
        reasons = {f"request:{request.id}" for request in self.asked() if request.is_open}
        assert self.holds_shown() == {held.id for life in self.lives for held in life.holds}
        for life in self.lives:
            for subject in (*life.owners, *(one for one in life.operators if one.shifts)):
                standing = subjects.standing(self.fleet, subject.name)
                assert set(standing.purposes) == subject.on_server, subject.name
                assert set(standing.restrictions) - reasons == {
                    f"hold:{held.id}" for held in life.holds if held.subject is subject
                }

    @invariant()
    def erased_data_stays_gone_and_held_data_stays(self):
        for body, life in zip(self.bodies, self.lives, strict=True):
            stored, episodes = clips_of(self.world, body.robot), body.episodes()
            present = {
                "clips": set(map(self.source, stored)),
                "robot": {self.by_id[name] for name in episodes},
            }
            for recording in life.recordings:
                for place in recording.gone_from & present.keys():
                    assert recording not in present[place], f"erased data is back: {recording}"
                    self.seen[f"erased from {place}"] += 1
            for held in life.holds:
                assert held.clips <= stored, "a held clip is gone"
                assert held.episodes <= episodes, "a held episode is gone"
                self.seen["held clips"] += len(held.clips)
                self.seen["held episodes"] += len(held.episodes)

    @invariant()
    def reports_count_only_what_was_agreed(self):
        for body, life in zip(self.bodies, self.lives, strict=True):
            for row in rows(self.world, "health", robot=body.robot.name):
                assert row.figures["episodes"] <= sum(
                    recording.started.date() == row.day
                    and {RECORD, Purpose.MONITORING} <= subject.agreed_during(recording.span)
                    and "reports" not in recording.gone_from
                    for recording in life.recordings
                    for subject in life.owners
                    if recording.form == "recorded" and subject.tenure.meets(recording.span)
                ), f"the report of {row.day} counts too much"
                self.seen["reports"] += 1

    @invariant()
    def no_episode_pays_more_than_its_floor(self):
        for life in self.lives:
            for recording in life.recordings:
                is_within = recording.paid <= FLOOR.most * (1 + 1e-9)
                assert is_within or recording.may_pay_again, f"past its floor: {recording}"

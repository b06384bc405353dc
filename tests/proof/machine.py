"""Drive a fleet and the model through the same acts, and compare what the fleet uses and keeps."""

import shutil
import tempfile
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import rule

from covey.client import withdrawal
from covey.client.storage.budget import Budget
from covey.client.training.local_update import LocalUpdate
from covey.compliance.requests import filing, holds
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn
from covey.lab import in_process
from covey.server import erasures, membership, subjects
from covey.server.backup import backup, restore
from covey.server.clips.curation import datasets
from covey.server.erasures import clock_jumps
from covey.server.fleet import Fleet
from covey.server.robots.roster import Placement
from covey.server.runs.execution import submit
from covey.server.training.run_file import RunFile
from tests.proof.harness import Body, period_of
from tests.proof.invariants import Invariants
from tests.proof.model import ALL, CLIPS, RECORD, TRAIN, Hold, Subject
from tests.server.erasures.support import clips_of, hold, rows
from tests.support import episode

RUN = RunFile(rounds=1, episodes=8, evaluations=0, privacy={"epsilon": 0.1, "mode": "local"})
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


class Machine(Invariants):
    """The acts. It begins with a recording on each robot, and a backup."""

    def __init__(self):
        super().__init__()
        for who in 0, 1:
            self.record(who)
            self.sync(who)
        self.back_up()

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

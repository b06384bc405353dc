import copy
import json
import shutil
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from covey.cli.releases import rollout as commands
from covey.client.robot import Robot
from covey.compliance.consent import decisions
from covey.compliance.ledger.log import size
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.protocol.health import FailureCount, HealthReport, Incident
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.server import backup, candidates, erasures, membership, releases, rollout, subjects
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.releases import assignments
from covey.server.robots import roster
from covey.server.settings.rollout import Rules, Stage
from covey.server.staging import production, reports
from covey.server.staging.judge import Verdict
from covey.server.staging.status import status
from covey.server.storage.tables.robots import check_ins
from covey.simulation.evidence.verdicts import Gate, SuccessComparison, Validation
from tests.support import CONTRACT, World, back_up, owner, sent, toy_policy

DAY = timedelta(days=1)
RULES = {"beta": {"robots": 3, "margin": 0.2}}


def validation(candidate, current=None, passed=True):
    return Validation(
        candidate_sha256=sha256(candidate),
        current_sha256=sha256(current or toy_policy()),
        comparisons=(),
        gates=(Gate(name="only", passed=passed, detail=""),),
    )


@pytest.mark.parametrize(
    "evidence",
    [
        None,
        validation(toy_policy(1), passed=False),
        validation(toy_policy(2)),
        validation(toy_policy(1), current=toy_policy(3)),
        validation(toy_policy(1)).model_copy(update={"gates": ()}),
    ],
)
def test_only_the_very_file_that_passed_is_released(world, evidence):
    with pytest.raises(RefusedError, match="has not passed"):
        releases.create(world.fleet, toy_policy(1), evidence)
    assert releases.create(world.fleet, toy_policy(1), evidence, override="drill").overridden


def test_no_override_releases_a_policy_with_another_contract(world):
    other = toy_policy(contract=CONTRACT.model_copy(update={"control_hz": 99.0}))
    with pytest.raises(RefusedError, match="contract"):
        releases.create(world.fleet, other, None, override="drill")


class Field:
    """A fleet with three days of history. The tests write its robots' reports, which is quick."""

    def __init__(self, world, hashes):
        self.world, self.fleet, self.clock, self.hashes = world, world.fleet, world.clock, hashes
        self.robots = {robot.name: robot for robot in world.robots}

    def copy(self, path):
        """Enrolling robots takes most of a test's time."""
        shutil.copytree(self.fleet.path.parent, path)
        world = copy.copy(self.world)
        world.clock = copy.copy(self.clock)
        world.fleet = Fleet(path / "fleet", world.clock)
        world.robots = [Robot(path / name, world.clock) for name in self.robots]
        return Field(world, dict(self.hashes))

    def rule(self, **changes):
        rules = Rules.model_validate(RULES | changes)
        self.fleet.settings = self.fleet.settings.model_copy(update={"rollout": rules})

    def monitor_only(self, count):
        for robot in self.world.robots[count:]:
            self.world.withdraw(robot, Purpose.MONITORING)

    def release(self, **options):
        policy, parent = toy_policy(len(self.hashes)), production.production_version(self.fleet)
        sites = SuccessComparison(name="all", group="site", episodes=100, before=90, won=6, lost=1)
        passed = validation(policy, toy_policy(parent - 1))
        passed = passed.model_copy(update={"comparisons": (sites,)})
        version = releases.create(self.fleet, policy, passed, **options).version
        self.hashes[version] = sha256(policy)
        return version

    def start(self, **options):
        rollout.start(self.fleet, self.release(), **options)
        return self.trial.robots

    def day(self, new=None, old=None, own=None, silent=()):
        """Robots on release 1 report `old`, and others `new`. `own` is by robot."""
        today, versions = self.clock.now().date(), self.versions
        self.clock.sleep(DAY.total_seconds())
        with self.fleet.transaction() as ledger:
            for name in reports.monitored(ledger.connection, self.clock.now()) - set(silent):
                fields = {"episodes": 400, "successes": 384, "falls": 0, "energy_j": 50.0}
                fields |= {"day": today, "policy_sha256": self.hashes[versions[name]]}
                fields |= (old if versions[name] == 1 else new) or {}
                reports.store(
                    ledger.connection, name, HealthReport(**fields | (own or {}).get(name, {}))
                )
        return rollout.advance(self.fleet)

    def to_production(self):
        self.start()
        assert [self.day().stage for _ in range(2)] == [Stage.BETA, Stage.PRODUCTION]

    def incident(self, name, kind, version=2):
        incident = Incident(
            day=self.clock.now().date(), policy_sha256=self.hashes[version], kind=kind
        )
        self.world.gateway(self.robots[name]).report_incident(incident)

    def on(self, version):
        return sorted(name for name, its in self.versions.items() if its == version)

    @property
    def versions(self):
        with self.fleet.reading() as connection:
            return {robot.name: robot.version for robot in roster.enrolled(connection)}

    @property
    def trial(self):
        return status(self.fleet).trial

    @property
    def needs(self):
        return "; ".join(self.trial.decision.needs)

    @property
    def alerts(self):
        with self.fleet.reading() as connection:
            return [notification.kind for notification in notifications.listed(connection)][::-1]

    def in_ledger(self, kind):
        with self.fleet.transaction() as ledger:
            entries = list(ledger.entries(0, size(ledger.connection)))
        return [
            json.loads(entry.body) for entry in entries if json.loads(entry.leaf)["kind"] == kind
        ]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    with scratch_writes():
        world = World(
            tmp_path_factory.mktemp("field") / "fleet", rollout=Rules.model_validate(RULES)
        )
        for site in "abababab":
            world.add_robot(Purpose.MONITORING, Purpose.RECORD, site=site)
        field = Field(world, {1: sha256(toy_policy())})
        for _ in range(3):
            field.day()
    return field


@pytest.fixture
def field(original, tmp_path):
    with scratch_writes():
        yield (made := original.copy(tmp_path / "field"))
    made.fleet.database.close()


def test_a_good_release_reaches_every_robot_though_the_fleet_has_a_bad_week(field):
    unmonitored = field.world.add_robot(Purpose.RECORD)
    canaries, storm = field.start(), {"successes": 368}
    assert (len(canaries), field.on(2), field.trial.controls) == (2, list(canaries), 6)
    assert field.day(storm, storm).stage is Stage.BETA
    assert {*canaries} < {*field.on(2)} - {unmonitored.name}
    while not (step := field.day(storm, storm)).settled:
        pass
    assert step.reason.startswith("no worse in beta: unaided success 92% to 92%")
    field.world.sync()
    assert {robot.slots.active.version for robot in field.world.robots} == {2}
    assert field.alerts == ["rollout.canary", "rollout.beta", "rollout.production"]
    (prediction,) = status(field.fleet).predictions.releases
    assert (prediction.predicted, prediction.observed) == pytest.approx((0.05, 0), abs=0.002)


def test_a_bad_release_is_rolled_back_and_needs_a_reason_to_start_again(field):
    field.start()
    step = field.day(new={"successes": 200})
    assert step.reason.startswith("worse than before: unaided success 96% to 50%")
    assert (step.stage, step.robots, field.on(2)) == (Stage.ROLLED_BACK, 2, [])
    assert field.in_ledger("rollout.stage")[-1]["reason"] == "worse than before"
    with pytest.raises(RefusedError, match="--again"):
        rollout.start(field.fleet, 2)
    assert rollout.start(field.fleet, 2, again="the floor was wet").stage is Stage.CANARY
    with pytest.raises(RefusedError, match="still in canary"):
        rollout.start(field.fleet, 2)


def test_a_robot_that_runs_the_old_policy_again_is_noticed(field):
    """hawkBit #3185: a rollout went on while devices had fallen back."""
    canary, _ = field.start()
    rollout.pause(field.fleet)
    field.day()
    field.day(own={canary: {"policy_sha256": field.hashes[1]}})
    assert rollout.resume(field.fleet).stage is Stage.CANARY
    assert field.trial.missing == {canary: "no longer runs the new policy"}


def test_an_install_is_not_a_success(field):
    """rauc-hawkbit-updater #161: success was reported before the new image had run."""
    canaries = field.start()
    field.world.sync()
    assert {field.robots[name].slots.active.version for name in canaries} == {2}
    rollout.approve(field.fleet, "in a hurry", waive=["evidence", "missing", "concerns"])
    assert {field.day(silent=canaries).stage for _ in range(2)} == {Stage.CANARY}
    assert field.needs == "a day's work under the new policy"


def test_a_robot_that_never_returns_blocks_promotion_and_not_for_ever(field):
    """hawkBit #693: such a device stayed in progress, and nobody was told."""
    lost = field.start()[:1]
    stages = [field.day(silent=lost).stage for _ in range(11)]
    assert (set(stages), field.trial.missing) == ({Stage.CANARY}, {lost[0]: "silent"})
    assert field.alerts.count("rollout.waiting") == 1
    assert "lacked reports from 1 of its robots" in field.day(silent=lost).reason
    assert field.on(2) == []


def test_a_rare_failure_that_the_old_policy_never_had_needs_a_person(field):
    """Kayenta #426: sparse errors passed against a baseline with none."""
    canary, _ = field.start()
    field.day(own={canary: {"failures": (FailureCount(kind="anomaly", episodes=1),)}})
    assert field.needs == "a person's view, since a new kind of failure: anomaly"
    assert rollout.approve(field.fleet).stage is Stage.CANARY
    step = rollout.approve(field.fleet, "a loose cable", waive=["concerns"], by="the test")
    assert (step.stage, step.reason[:18]) == (Stage.BETA, "approved in canary")
    assert field.in_ledger("rollout.approved")[-1]["waived"] == ["concerns"]


def test_a_look_that_fails_promotes_nothing(field, monkeypatch):
    """Argo Rollouts #4393: an analysis succeeded although its job had failed."""
    field.start()
    with monkeypatch.context() as patch:
        patch.setattr(reports, "tally", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            field.day()
    assert (field.trial.looks, field.trial.decision.verdict) == ((), Verdict.WAIT)
    assert rollout.advance(field.fleet).stage is Stage.BETA


def erase(field, robot):
    erasures.request(field.fleet, owner(robot))
    field.world.sync([robot])
    erasures.run(field.fleet)


@pytest.mark.parametrize(
    ("leave", "why"),
    [
        (lambda field, robot: field.world.withdraw(robot, Purpose.MONITORING), "no consent"),
        (lambda field, robot: membership.isolate(field.fleet, robot.name), "isolated"),
        (erase, None),
    ],
)
def test_a_canary_cannot_quietly_leave_the_evidence(field, leave, why):
    canary, _ = field.start()
    leave(field, field.robots[canary])
    assert field.day().stage is Stage.CANARY
    assert "reports from 1 of its robots" in field.needs
    assert why in field.trial.missing[canary] if why else field.trial.erased == 1
    assert field.versions[canary] == (2 if why == "isolated" else 1)
    assert rollout.approve(field.fleet, "gone", waive=["missing", "evidence"]).stage is Stage.BETA
    assert canary not in field.trial.robots


def test_a_safety_event_stops_at_once_unless_it_is_routine(field):
    field.rule(routine_events=["fall"])
    canary, _ = field.start()
    rollout.pause(field.fleet)
    field.incident(canary, "fall")
    field.incident(canary, "collision", version=1)
    field.incident(field.on(1)[0], "collision")
    assert len(field.on(2)) == 2
    field.incident(canary, "collision")
    assert (field.on(2), status(field.fleet).stages[-1].reason) == ([], "a safety event: collision")


@pytest.mark.parametrize("event", ["fall", "reverted"])
def test_a_robot_reports_a_fall_or_a_revert_the_same_day(field, event):
    canary = field.robots[field.start()[0]]
    field.world.sync([canary])
    if event == "fall":
        field.world.work(canary, 1, fall_at=10)
    else:
        canary.slots.report(field.hashes[2], "faulted")
    for _ in range(2):
        field.world.sync([canary])
    assert [line["content"]["kind"] for line in sent(canary) if line["kind"] == "Incident"] == [
        event
    ]
    assert (field.on(2), canary.slots.active.version) == ([], 1)


def test_a_restart_and_new_settings_change_nothing(field):
    field.start()
    rollout.pause(field.fleet, "the weekend")
    field.day()
    again = Fleet(field.fleet.path, field.clock)
    strict = Rules.model_validate({"canary": {"approval": True}})
    again.settings = again.settings.model_copy(update={"rollout": strict})
    before = field.trial
    assert (rollout.advance(again).stage, status(again).trial) == (Stage.CANARY, before)
    assert (len(before.looks), before.decision.needs) == (1, ("to be resumed",))
    assert rollout.resume(again).stage is Stage.BETA
    assert [len(field.in_ledger(f"rollout.{kind}")) for kind in ("paused", "resumed")] == [1, 1]


def test_an_approval_is_waited_for_and_cannot_shorten_a_stage(field):
    field.rule(canary={"approval": True, "hours": 30})
    field.start()
    field.day()
    assert field.needs == "an approval; 6.0 more hours"
    assert rollout.approve(field.fleet).stage is Stage.CANARY
    field.clock.sleep(6 * 3600)
    assert rollout.advance(field.fleet).stage is Stage.BETA


def test_a_release_goes_site_by_site_and_comes_back_so(field):
    field.rule(beta={"robots": 2, "margin": 0.3})
    a, b = sorted(field.robots)[::2], sorted(field.robots)[1::2]
    version = field.release()
    for site, on in ("a", a), ("b", sorted(a + b)):
        rollout.start(field.fleet, version, sites=[site])
        assert {*field.trial.robots} <= {*(a if site == "a" else b)}
        assert ([field.day().stage for _ in range(2)][-1], field.on(2)) == (Stage.PRODUCTION, on)
    assert rollout.roll_back(field.fleet, 2, "too slow there", sites=["a"]).robots == 4
    assert (field.on(2), field.world.add_robot(site="a").slots.active.version) == (b, 1)
    with pytest.raises(RefusedError, match="neither on trial nor in production at those sites"):
        rollout.roll_back(field.fleet, 2, sites=["a"])
    with pytest.raises(InputError, match="its sites are: a, b"):
        rollout.roll_back(field.fleet, 2, sites=["c"])


def test_production_is_rolled_back_by_hand_with_the_trial_that_builds_on_it(field):
    field.to_production()
    field.start()
    rollout.roll_back(field.fleet, 2, "complaints", by="the test")
    assert field.in_ledger("rollout.stage")[-2]["words"] == "by hand: complaints"
    assert (len(field.on(1)), field.trial, production.production_version(field.fleet)) == (
        8,
        None,
        1,
    )
    with pytest.raises(InputError, match="name the release"):
        rollout.roll_back(field.fleet)
    with pytest.raises(RefusedError, match="no other release"):
        rollout.roll_back(field.fleet, 1)


def test_production_is_watched(field):
    field.to_production()
    first, *_ = field.robots
    old, fallen = {"policy_sha256": field.hashes[1]}, {"successes": 0, "falls": 400}
    field.day(own={"robot-1": old, "robot-2": fallen, "robot-3": {"successes": 0}})
    running = status(field.fleet).production[0]
    assert (running.assigned, running.updated) == (8, 5)
    assert running.behind == {"robot-1": "reports another policy"} | dict.fromkeys(
        ("robot-2", "robot-3"), "runs it, and had no success on its last day"
    )
    for _ in range(2):
        field.incident(first, "collision")
    for _ in range(3):
        assert field.day(new={"successes": 300}).stage is Stage.PRODUCTION
    assert field.alerts[-2:] == ["production.incident", "production.worse"]
    assert field.day(new={"successes": 0}).reason.startswith("worse in production")
    assert field.on(2) == []


def test_a_revoked_release_ends_its_rollout(field):
    field.start()
    releases.revoke(field.fleet, [2], "a test")
    assert (rollout.advance(field.fleet).reason, field.on(2)) == ("it was revoked", [])


@pytest.mark.parametrize("dossier", [False, True])
def test_a_shadow_is_run_on_the_robots_and_moves_none(field, dossier):
    if dossier:
        rollout.start(field.fleet, field.release(), shadow=True)
    else:
        releases.create(field.fleet, toy_policy(1), None, shadow_only=True)
        rollout.start(field.fleet, 2)
    robots = [field.robots[name] for name in field.trial.robots]
    field.world.sync(robots)
    for robot in robots:
        assert (robot.slots.active.version, robot.slots.shadow.version) == (1, 2)
        field.world.work(robot, 2)
    field.world.next_day(robots)
    step = rollout.advance(field.fleet)
    assert "the shadow agreed in 100% of steps" in step.reason
    assert (step.stage, len(field.on(2))) == ((Stage.CANARY, 2) if dossier else (Stage.SHADOWED, 0))
    sums = reports.shadow_of(field.fleet, sha256(toy_policy(1)))
    with field.fleet.reading() as connection:
        assert {assignments.assigned(connection, name)[1] for name in field.robots} == {None}
    assert [day_sums.steps for day_sums in sums.values()] == [100] * (2 if dossier else 8)


@pytest.mark.parametrize("rolled_back", [None, "on trial", "in production"])
def test_a_restore_undoes_no_rollback_and_pauses_a_trial(field, tmp_path, rolled_back):
    field.to_production() if rolled_back == "in production" else field.start()
    back_up(field.fleet, tmp_path / "backup")
    if rolled_back:
        rollout.roll_back(field.fleet)
    restored = backup.restore(
        tmp_path / "backup", tmp_path / "new", vault=field.fleet.vault.path, take_over=True
    )
    field.fleet = Fleet(tmp_path / "new", field.clock)
    assert ("is again" if rolled_back else "it is paused") in str(restored)
    assert field.on(2) == [] if rolled_back else field.trial.paused


@pytest.mark.parametrize("how", ["everywhere", "at a site", "after a promotion"])
def test_robots_do_not_get_a_rolled_back_release_again_from_a_restore(field, tmp_path, how):
    field.start() if how == "after a promotion" else field.to_production()
    robots, vault = field.world.robots[:2], field.fleet.vault.path
    field.world.sync(robots)
    back_up(field.fleet, tmp_path / "backup")
    if how == "after a promotion":
        assert [field.day().stage for _ in range(2)][-1] is Stage.PRODUCTION
    rollout.roll_back(field.fleet, 2, sites=["a"] * (how == "at a site"))
    field.world.sync(robots[1:])  # the first hears of it only from the restored server
    for name in "new", "newer":
        backup.restore(
            tmp_path / "backup", tmp_path / name, vault=vault, take_over=True, clock=field.clock
        )
        field.fleet = field.world.fleet = Fleet(tmp_path / name, field.clock)
        field.world.sync(robots)
        assert [robot.slots.active.version for robot in robots] == [1, 1 + (how == "at a site")]
        assert len(field.on(2)) == 4 * (how == "at a site")
    with pytest.raises(RefusedError):
        rollout.start(field.fleet, 2)


def test_a_restore_says_if_it_leaves_no_release_in_production(field, tmp_path):
    back_up(field.fleet, tmp_path / "backup")
    field.to_production()
    with pytest.raises(RefusedError, match="production: 2; name them too"):
        releases.revoke(field.fleet, [1], "a test")
    releases.revoke(field.fleet, [1], "a test", keep_descendants=True)
    restored = backup.restore(
        tmp_path / "backup", tmp_path / "new", vault=field.fleet.vault.path, take_over=True
    )
    assert "none to assign" in str(restored)


def test_a_policy_is_signed_anew_once_production_has_left_its_parent(field, tmp_path):
    def sign():
        return candidates.release_run_or_file(field.fleet, str(file), override="a test")

    (file := tmp_path / "late.onnx").write_bytes(toy_policy(9))
    assert (sign().version, sign().version) == (2, 2)
    field.to_production()
    with pytest.raises(RefusedError, match="sign it as a new release"):
        rollout.start(field.fleet, 2)
    assert (sign().version, sign().parent) == (4, 3)
    assert rollout.start(field.fleet, 4).stage is Stage.CANARY
    rollout.roll_back(field.fleet)
    releases.revoke(field.fleet, [4], "a test")
    with pytest.raises(RefusedError, match="revoked"):
        rollout.power_analyses(field.fleet, 4)


def test_a_robot_that_is_never_idle_is_told_from_a_silent_one(field):
    waits, silent = field.start()
    with field.fleet.transaction() as ledger:
        row = {"robot": waits, "time": field.clock.now(), "ready": False, "ready_hours": {}}
        ledger.connection.execute(check_ins.delete())
        ledger.connection.execute(check_ins.insert(), row | {"hindrance": "release awaits idle"})
    assert field.trial.missing == {waits: reports.AWAITS_IDLE, silent: "silent"}


def test_a_small_fleet_is_told_before_the_start_and_may_approve(field, monkeypatch):
    field.monitor_only(3)
    field.rule(beta={"robots": 2})
    monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: field.clock)

    def covey(*arguments):
        return CliRunner().invoke(commands.app, [*arguments, "--fleet", str(field.fleet.path)])

    refused = covey("start", str(field.release()))
    assert (type(refused.exception), field.trial) == (RefusedError, None)
    assert "it takes 4 robots that have reported lately, and 3 have" in refused.stderr
    assert covey("start", "2", "--dry-run").stdout.startswith("canary: 2 robots and 1 controls")
    assert (
        covey("start", "2", "--approve", "a pilot").stdout
        == "Release 2 is in canary, on 2 robots\n"
    )
    assert [entry["stage"] for entry in field.in_ledger("rollout.approved")] == ["canary", "beta"]
    assert "still needs reports from 2 of its robots" in covey("approve").stdout
    refused = covey("approve", "--waive", "time")
    assert refused.exit_code == 2
    assert all(waiver in refused.stderr for waiver in ("evidence", "missing", "concerns"))
    assert "Missing" in covey("status").stdout
    assert [covey(verb).exit_code for verb in ("pause", "pause", "resume")] == [0, 1, 0]
    assert [field.day().reason[:8] for _ in range(2)] == ["approved"] * 2
    assert "validation said +5 points, and beta showed" in covey("status").stdout
    assert json.loads(covey("rollback", "--json").stdout)["stage"] == "rolled back"
    assert json.loads(covey("status", "--json").stdout)["production"][0]["step"]["version"] == 1


def test_reading_the_whole_fleet_at_once_gives_the_same_status(embedded, monkeypatch):
    world, robots = embedded, embedded.add_robots(4)
    for robot in robots:
        world.work(robot, 3)
    world.next_day()
    world.withdraw(robots[0], Purpose.MONITORING)
    membership.move(world.fleet, robots[1].name, subjects=["buyer"])
    subjects.grant(world.fleet, "buyer", [Purpose.MONITORING])
    (one_by_one,) = status(world.fleet).production
    assert (one_by_one.monitored, one_by_one.updated) == (3, 3)
    with world.fleet.transaction() as ledger:
        decisions.restrict(ledger, "owner-1", "a-test")
    (one_by_one,) = status(world.fleet).production
    assert one_by_one.behind == {robots[1].name: "silent"}
    monkeypatch.setattr(roster, "MANY", 0)
    assert status(world.fleet).production == (one_by_one,)
    (brief,) = status(world.fleet, brief=True).production
    assert (brief.assigned, brief.updated) == (4, None)

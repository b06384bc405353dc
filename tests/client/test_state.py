"""A robot's directory that is damaged, on a full disk, copied, or put back from a copy."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

from covey.client import status, withdrawal
from covey.client.consent import erasing, ledger_monitor
from covey.client.directory import RobotDirectory
from covey.client.robot import Robot
from covey.client.settings.floor import Floor
from covey.client.storage import origins, restrictions
from covey.compliance.requests import subject_requests
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import wire
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import REPORT_INCIDENT, CheckIn, Period, RestrictedPeriod
from covey.core.protocol.health import Incident
from covey.core.system.checkup import Caution
from covey.core.system.files import scratch_writes
from covey.lab import in_process
from covey.privacy.dp.messages import (
    Accepted,
    Contribution,
    Declined,
    ReadinessProbe,
    Ready,
    SessionInvitation,
    TrainingRequest,
)
from covey.privacy.dp.plan import Plan
from covey.server import erasures, membership, subjects
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.robots import folders
from covey.server.robots.roster import Placement
from covey.server.service.fleet_gateway import FleetGateway
from covey.server.storage.tables.robots import folders as folders_table
from tests.compliance.ledger.test_ledger import rewrite
from tests.server.erasures.support import carried_out, hours
from tests.support import LINEAR, MORNING, TRUTH, World, episode, over_the_wire, owner, sent

ALL = set(Purpose)
LOCAL = Floor(epsilon=1000)  # pays for many of the tests' sessions
PLAN = Plan(
    task={"name": "corrections"},
    guarantee={"epsilon": 8, "mode": "local"},
    cohort=12,
    episodes=3,
    rounds=2,
)
DAMAGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "missing": lambda path: path.unlink(),
}


@pytest.fixture
def robot(embedded):
    return equipped(embedded)


def equipped(world):
    made = world.add_robot(*Purpose, floor=LOCAL)
    made.server = world.gateway(made)
    world.work(made, 2)
    return made


def started(world, path):
    """A new start of the service, after its first check-in."""
    robot = Robot(path, world.clock)
    robot.server = world.gateway(robot)
    world.sync([robot])
    return robot


def copy_of(robot, name="copy"):
    return shutil.copytree(robot.directory.path, robot.directory.path.with_name(name))


def put_back(copy, robot):
    shutil.rmtree(robot.directory.path)
    return shutil.copytree(copy, robot.directory.path)


def ask(robot, request):
    reply = robot.answer(wire.encode(request))
    return type(wire.decode(reply, [Ready, Accepted, Contribution, Declined]))


def trains(robot):
    ask(robot, SessionInvitation(session=(session := os.urandom(32)), plan=PLAN))
    fields = {"model": LINEAR, "weights": 0 * TRUTH, "train": True, "clip_norm": 0.01}
    return (
        ask(robot, TrainingRequest(session=session, index=0, score_cap=1, **fields)) is Contribution
    )


def usable(robot):
    names = [log.id for log in robot.session.unretired_logs()]
    return len(robot.session.budget.affordable(PLAN, names))


def told(world):
    with world.fleet.reading() as connection:
        return {alert.kind for alert in notifications.listed(connection) if "robots." in alert.kind}


def faults(world, robot):
    with world.fleet.reading() as connection:
        return set(folders.find(connection, robot.name).faults)


@contextmanager
def full_disk():
    """No file may grow, or even be written. Names can still be made and removed."""
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """A robot with every file, a charge, and a withdrawal of which its server has not heard."""
    with scratch_writes():
        world = World(tmp_path_factory.mktemp("used") / "fleet")
        robot = equipped(world)
        world.clock.sleep(60)
        carried_out(world, erasures.request(world.fleet, "x", site="home", visit=hours(0, 0.01)))
        world.clock.sleep(60)
        world.work(robot, 1, fall_at=30)
        world.sync()
        assert trains(robot)
        restrictions.keep(
            robot.directory, (RestrictedPeriod(period=hours(-9, -8), hold=True),), 0.1
        )
        robot.outbox.add(Incident(day=MORNING.date(), policy_sha256="0" * 64, kind="fall"))
        robot.slots.report(robot.slots.active.policy_sha256, "succeeded")
        withdrawal.withdraw(robot.directory, world.clock, [Purpose.TRANSCRIPTS])
        for name, field in ("tally.json", "days"), ("inbox.json", "bags"):
            (robot.directory.path / name).write_text(json.dumps({"format": 1, field: {}}))
        origins.remember(robot.directory, [origins.dated(hours(-5, -4))])
        robot.repairer.repair()
    world.fleet.database.close()
    return world


def files_of(robot):
    root = robot.directory.path
    return sorted(path.relative_to(root) for path in root.rglob("*") if path.is_file())


@contextmanager
def another(used, folder):
    world = object.__new__(World)
    shutil.copytree(used.fleet.path.parent, folder, symlinks=True)
    world.clock = type(used.clock)(used.clock.now())
    world.fleet, world.robots = Fleet(folder / "fleet", world.clock), []
    with scratch_writes():
        yield world, folder / used.robots[0].name
    world.fleet.database.close()
    shutil.rmtree(folder)


def assert_recovers(world, path, whole):
    """It checks in, has no more consent and no more budget than before, and can be erased."""
    with mock.patch.object(status, "SystemClock", lambda: world.clock):
        shown = status.status(path)
    assert Purpose.TRANSCRIPTS not in shown.consent
    world.robots = [robot := started(world, path)]
    assert robot.directory.settings.floor == LOCAL
    assert robot.outbox.backlog().sent_today >= whole.outbox.backlog().sent_today > 0
    if shown.epsilon_spent is None:
        assert "covey robot new-budget" in shown.problems[0]
        assert not trains(robot)
    else:
        assert robot.session.budget.account() == whole.session.budget.account()
    world.sync()
    granted = set(subjects.standing(world.fleet, owner(robot)).purposes)
    assert robot.directory.state.consent == granted == ALL - {Purpose.TRANSCRIPTS}
    assert robot.slots.runtime().sha256 == whole.slots.active.policy_sha256
    assert "robots.copied" not in told(world)
    heard = faults(world, robot)
    erasures.request(world.fleet, owner(robot))
    world.sync()
    assert robot.episodes.logs() == []
    with world.fleet.reading() as connection:
        assert subject_requests.listed(connection)[0].robots[robot.name].state == "erased"
    return heard


@pytest.mark.full_size
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_robot_recovers_from_any_one_damaged_file(used, tmp_path, damage):
    (whole,) = used.robots
    names = files_of(whole)
    untested = {*erasing.FILES} - {name.parts[0] for name in names}
    assert untested <= {
        *("days", "imports", "keys.next.json", "service.lock", "conditions.json"),
        ledger_monitor.CONFLICT,
    }
    for name in names:
        with another(used, tmp_path / "world") as (world, path):
            DAMAGES[damage](path / name)
            heard = assert_recovers(world, path, whole)
            is_vital = whole.directory.spares.of(name).exists() or name.name == "budget.json"
            is_damaged = damage != "missing" and name.suffix == ".json" and len(name.parts) == 1
            if (is_vital and name.parts[0] != "spare") or is_damaged:
                assert heard == {name.name}, name
                assert told(world) == {"robots.damaged"}
            elif name.suffix == ".onnx":
                assert heard == {"policy"}


@pytest.mark.full_size
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_file_without_its_spare_is_replaced_safely_or_names_the_remedy(used, tmp_path, damage):
    (whole,) = used.robots
    spared = [name for name in files_of(whole) if whole.directory.spares.of(name).exists()]
    for name in (name for name in spared if name.parts[0] != "spare"):
        with another(used, tmp_path / "world") as (world, path):
            shutil.rmtree(path / "spare")
            DAMAGES[damage](path / name)
            if name.name in ("robot.toml", "keys.json", "pass.json", "enrolment.json"):
                with pytest.raises(InputError, match=f"{name}.*fleet invite ROBOT --again"):
                    directory = RobotDirectory(path)
                    _ = directory.fleet_pass, directory.tls_secret, directory.enrolment
            else:
                assert_recovers(world, path, whole)


def test_settings_that_were_cut_between_two_lines_come_back_and_an_edit_stays(robot):
    path = robot.directory.path / "robot.toml"
    whole = path.read_text()
    path.write_text(whole[: whole.index("[floor]")])
    assert RobotDirectory(path.parent).settings.floor == LOCAL
    robot.repairer.repair()
    path.write_text(edited := whole[: whole.rindex("quota_mb")])
    RobotDirectory(path.parent)
    assert path.read_text() == edited


def test_lost_restraints_hold_everything_until_the_next_orders(embedded, robot):
    (robot.directory.path / restrictions.FILE).write_bytes(b"")
    robot.repairer.repair()
    assert robot.episodes.usable_logs() == []
    embedded.sync()
    assert len(robot.episodes.usable_logs()) == 2


def test_a_new_budget_pays_only_for_later_episodes(embedded, robot):
    budget, names = robot.session.budget, [log.id for log in robot.episodes.logs()]
    with pytest.raises(InputError, match="never renewed"):
        budget.replace_lost(names, embedded.clock.now())
    robot.directory.budget.unlink()
    budget.replace_lost(names, embedded.clock.now())
    embedded.clock.sleep(60)
    embedded.work(robot, 1)
    assert (usable(robot), trains(robot)) == (1, True)


@pytest.mark.parametrize("inodes", [True, False])
def test_a_withdrawal_holds_on_a_full_disk(embedded, robot, monkeypatch, inodes):
    def no_inode(path):
        raise OSError(28, "No space left on device")

    stale = embedded.gateway(robot).check_in(CheckIn())
    with monkeypatch.context() as patch, full_disk():
        if not inodes:
            patch.setattr(Path, "touch", no_inode)
        for purpose in Purpose.TRAIN, Purpose.CLIPS:
            withdrawal.withdraw(robot.directory, embedded.clock, [purpose])
        left = RobotDirectory(robot.directory.path, clock=embedded.clock).state.consent
    robot.obey(embedded.gateway(robot), stale)
    assert left == robot.directory.state.consent == ALL - {Purpose.TRAIN, Purpose.CLIPS}
    for _ in range(2):
        embedded.sync()
    assert set(subjects.standing(embedded.fleet, owner(robot)).purposes) == left
    assert not list(robot.directory.path.glob("withdrawal*"))


def test_an_erasure_is_acknowledged_when_there_is_no_room_to_list_it(embedded, robot, monkeypatch):
    def no_room(*file, **options):
        raise OSError(28, "No space left on device")

    embedded.clock.sleep(60)
    request = erasures.request(embedded.fleet, "x", site="home", visit=hours(0, 0.01))
    monkeypatch.setattr(robot.directory.spares, "write", no_room)
    robot.directory.change_state = lambda changes: None  # a visit changes no consent
    assert carried_out(embedded, request).completed
    assert robot.episodes.logs() == []


@pytest.mark.parametrize("is_full", [False, True])
def test_all_the_seconds_of_an_erased_episode_stay_spent(embedded, robot, monkeypatch, is_full):
    def write_once_there_is_room(path, data, **options):
        if is_full and robot.episodes.logs():
            raise OSError(28, "No space left on device")
        write(path, data, **options)

    embedded.sync()
    assert trains(robot)
    began, write = robot.episodes.logs()[-1].header.started, robot.directory.spares.write
    monkeypatch.setattr(robot.directory.spares, "write", write_once_there_is_room)
    robot.episodes.erase(Period(), "erasure")
    cut_anew, later = (  # 50 steps take 5 s
        episode(seconds, started=began + timedelta(seconds=seconds)) for seconds in (2, 5)
    )
    assert [robot.episodes.take_in([made], 0.1) for made in (cut_anew, later)] == [0, 1]


def test_a_robot_knows_its_control_step_before_any_erasure_or_gap(embedded):
    robot = embedded.add_robot(Purpose.RECORD, Purpose.TRAIN)
    embedded.sync()
    assert (robot.directory.state.gaps, robot.directory.state.step_s) == ((), 0.1)


def test_other_programs_see_a_withdrawal_that_found_no_room(embedded, robot, monkeypatch):
    def no_room(**place):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("tempfile.mkstemp", no_room)
    withdrawal.withdraw(robot.directory, embedded.clock, ALL)
    assert json.loads((robot.directory.path / "state.json").read_text())["consent"] == []


@pytest.mark.parametrize("restarts", [True, False])
def test_a_directory_that_was_put_back_gets_no_refund(embedded, robot, restarts):
    """It is copied in the middle of a session, and put back before any check-in."""
    assert trains(robot)
    copy = copy_of(robot)
    robot.episodes.record(late := episode(7))
    assert trains(robot)
    path = put_back(copy, robot)
    robot = started(embedded, path) if restarts else robot
    assert restarts or not trains(robot)
    robot.episodes.record(late)
    assert usable(robot) == 0
    assert status.status(path).epsilon_spent == pytest.approx(LOCAL.epsilon, rel=0.01)
    embedded.clock.sleep(60)
    embedded.work(robot, 1)
    embedded.sync([robot])
    assert (usable(robot), trains(robot), told(embedded)) == (1, True, {"robots.put_back"})


def test_a_copy_that_missed_nothing_keeps_its_budget(embedded, robot):
    assert trains(robot)
    copy = copy_of(robot)
    for _ in range(3):
        started(embedded, robot.directory.path)
        embedded.sync([robot := started(embedded, put_back(copy, robot))])
    assert (usable(robot), trains(robot), told(embedded)) == (2, True, set())


def test_the_count_of_charges_does_not_depend_on_episodes(embedded, robot):
    empty = embedded.add_robot(*Purpose, floor=LOCAL)
    assert trains(robot)
    assert trains(empty)
    assert {its.session.budget.account().charges for its in (robot, empty)} == {1}


def test_a_server_that_was_restored_harms_no_sound_robot(embedded, robot):
    with embedded.fleet.reading() as connection:
        backed_up = connection.execute(folders_table.select()).one()._asdict()
    robot = started(embedded, robot.directory.path)
    assert trains(robot)
    with embedded.fleet.transaction() as ledger:
        ledger.connection.execute(folders_table.update().values(backed_up))
        folders.forget_starts(embedded.fleet, ledger)
    assert trains(robot)
    embedded.sync([robot])
    assert (usable(robot), told(embedded)) == (2, set())
    assert embedded.gateway(robot).check_in(CheckIn()).charges == 2


@pytest.mark.parametrize("visit", [False, True])
def test_a_copy_gets_the_erasure_that_it_lacks_before_it_trains(embedded, robot, visit):
    copy, place = copy_of(robot), {"site": "home", "visit": hours(0, 1)} if visit else {}
    embedded.clock.sleep(7200)
    carried_out(embedded, erasures.request(embedded.fleet, "x" if visit else "owner-0", **place))
    embedded.grant(robot, *Purpose)
    put_back(copy, robot)
    assert (len(robot.episodes.logs()), trains(robot)) == (2, False)
    embedded.sync()
    assert robot.episodes.logs() == []
    embedded.clock.sleep(60)
    embedded.work(robot, 1)
    embedded.sync()
    assert (len(robot.episodes.logs()), told(embedded)) == (1, {"robots.put_back"})


@pytest.mark.parametrize("step", ["handover", "revocation"])
def test_a_copy_gets_the_wipe_that_it_lacks(embedded, robot, step):
    copy = copy_of(robot)
    embedded.clock.sleep(60)
    if step == "handover":
        membership.move(embedded.fleet, robot.name, subjects=["buyer"])
    else:
        membership.revoke(embedded.fleet, robot.name)
    embedded.sync()
    robot = started(embedded, put_back(copy, robot))
    assert robot.episodes.logs() == []
    assert robot.check_in(robot.server, CheckIn()).erasures == ()


@pytest.mark.parametrize("protocol", [1, 2])
def test_an_erasure_that_may_have_been_done_spares_what_came_after(embedded, robot, protocol):
    """The first release keeps no list of erasures, so its robots have none after an upgrade."""
    logs = shutil.copytree(robot.directory.logs, robot.directory.path.with_name("logs"))
    embedded.clock.sleep(60)
    carried_out(embedded, erasures.request(embedded.fleet, owner(robot)))
    embedded.grant(robot, *Purpose)
    embedded.next_day()
    shutil.copytree(logs, robot.directory.logs, dirs_exist_ok=True)
    began = embedded.clock.now()
    embedded.work(robot, 1)
    robot.directory.spares.remove(robot.directory.path / "continuity.json")
    connection, state = FleetGateway(embedded.fleet, robot.name, set()), CheckIn(protocol=protocol)
    check_in = connection.check_in if protocol == 1 else lambda its: robot.check_in(connection, its)
    robot.obey(connection, check_in(state))
    assert [log.header.started for log in robot.episodes.logs()] == [began]
    assert check_in(state).erasures == ()


def test_a_copy_gets_the_withdrawal_that_it_lacks_before_it_sends(embedded, robot):
    embedded.work(robot, 1, fall_at=30)
    copy = copy_of(robot)
    embedded.clock.sleep(60)
    withdrawal.withdraw(robot.directory, embedded.clock, [Purpose.CLIPS])
    embedded.sync()
    robot = started(embedded, put_back(copy, robot))
    assert Purpose.CLIPS not in robot.directory.state.consent
    assert "Clip" not in {entry["kind"] for entry in sent(robot)}


@pytest.mark.parametrize("at_once", [True, False])
def test_two_machines_with_one_key_are_stopped_until_one_has_new_keys(embedded, robot, at_once):
    paths = robot.directory.path, copy_of(robot)
    twin = started(embedded, paths[1])
    for _ in range(2):
        robot, twin = (robot, twin) if at_once else (started(embedded, path) for path in paths)
        embedded.sync([robot, twin])
    assert (trains(robot), trains(twin), told(embedded)) == (False, False, {"robots.copied"})
    incident = Incident(day=MORNING.date(), policy_sha256="0" * 64, kind="fall")
    with pytest.raises(RefusedError, match="two machines"):
        twin.door.send(twin.server, REPORT_INCIDENT, incident)
    with pytest.raises(Caution, match=f"{robot.name} .* --again"):
        folders.examine(embedded.fleet)
    embedded.clock.sleep(60)
    carried_out(embedded, erasures.request(embedded.fleet, "x", site="home", visit=hours(0, 0.01)))
    embedded.sync([robot, twin])
    assert robot.episodes.logs() == twin.episodes.logs() == []

    robot.directory.make_keys()
    renewed = Robot(paths[0], embedded.clock)
    in_process.enrol(
        embedded.fleet, renewed, Placement(site="home", hardware="toy", subjects=["owner-0"])
    )
    assert trains(started(embedded, paths[0]))
    assert "none" in folders.examine(embedded.fleet)


def test_the_reports_cross_the_wire(embedded, robot):
    state = CheckIn(folder=robot._continuity.report())
    assert over_the_wire(state) == state


def test_a_rewritten_ledger_pauses_a_robot_until_a_person_clears_it(embedded, robot, tmp_path):
    def kinds():
        return {entry["kind"] for entry in sent(robot)}

    size = embedded.fleet.verify_ledger().entries
    embedded.grant(robot, Purpose.RECORD)
    embedded.next_day()
    rewrite(embedded, size)
    embedded.work(robot, 1, fall_at=30)
    withdrawal.withdraw(robot.directory, embedded.clock, [Purpose.TRANSCRIPTS])
    for damage in lambda path: None, *DAMAGES.values():
        with pytest.raises(RefusedError, match="clear-conflict"):
            embedded.next_day()
        damage(robot.directory.path / ledger_monitor.CONFLICT)
    assert ledger_monitor.PAUSED in status.status(robot.directory.path).problems
    robot.flush(robot.server, lambda: True)
    assert (ask(robot, ReadinessProbe()), "Incident" in kinds(), "Withdrawal" in kinds()) == (
        Declined,
        False,
        True,
    )
    assert "robots.ledger_conflict" in told(embedded)

    ledger_monitor.clear_conflict(robot.directory, proof := tmp_path / "proof")
    embedded.sync()
    assert {path.name for path in proof.iterdir()} == {ledger_monitor.KEPT, ledger_monitor.CONFLICT}
    assert (ask(robot, ReadinessProbe()), "Incident" in kinds()) == (Ready, True)


@pytest.mark.parametrize("existing", [False, True])
def test_other_users_cannot_enter_a_robots_or_a_fleets_folder(embedded, robot, existing):
    paths = robot.directory.path, embedded.fleet.path
    if existing:
        for path in paths:
            path.chmod(0o755)
        RobotDirectory(paths[0])
        Fleet(paths[1]).database.close()
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o700]

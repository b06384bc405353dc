import json
import os
import shutil
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from securesystemslib.signer import CryptoSigner

from covey.client.control import Controller
from covey.client.updates.updater import update
from covey.core.errors import RefusedError
from covey.core.inference.actor import Actor
from covey.core.policy.signature import GraphInput, Signature
from covey.core.protocol.gateway import CHUNK_BYTES, CheckIn, FileChunk
from covey.core.release_file import bundle
from covey.core.runtime import PolicyRuntime
from covey.core.system.files import scratch_writes
from covey.server import releases
from covey.server.robots.selection import Selection
from covey.server.signing import ceremony, keys, repository
from tests.graphs import exported, lstm_policy, with_signature
from tests.policy_kinds import Function, chunk_of_four
from tests.releasing import assign, holds, install, sign
from tests.support import CONTRACT, World, download, toy_policy

DAY_S = 86_400


@pytest.fixture
def robot(embedded):
    return embedded.add_robot()


def serving(files, gateway):
    """The robot's gateway, with some files replaced."""

    def call(call, request):
        return FileChunk(data=files.get(request.path) or download(gateway, request.path))

    return SimpleNamespace(call=call)


def directed(world, robot, assignment, others=None):
    """What the online key could serve by itself."""
    data = assignment if isinstance(assignment, bytes) else assignment.to_json()
    files = {bundle.assignment_target(robot.name): data} | (others or {})
    with world.fleet.reading() as connection:
        signed = repository.online_roles(world.fleet, connection, files, 99)
    return serving(signed, world.gateway(robot))


def wrapped(world, robot, version):
    key = (world.fleet.path / "keys" / f"bundle-{version}.key").read_bytes()
    return bundle.assign(robot.name, robot.directory.identity.wrapping_key, version, key)


def fetch(world, robot, gateway=None, ahead=timedelta()):
    files = robot.door.downloads(gateway or world.gateway(robot))
    update(robot.directory, files, world.clock.now() + ahead)


def refused(world, robot, message, gateway=None, ahead=timedelta()):
    before = robot.slots.index.held
    with pytest.raises(RefusedError, match=message):
        fetch(world, robot, gateway, ahead)
    assert robot.slots.index.held == before
    assert Controller(robot.directory.path).begin_episode() == robot.slots.active


def test_a_robot_installs_what_it_is_assigned_and_no_other_does(world):
    robot, other = world.add_robots(2)
    assign(world, robot)
    world.sync()
    assert robot.slots.runtime()([[1, 0, 0]]).tolist() == [pytest.approx([0.5, 0.2])]
    assert (holds(robot), holds(other)) == ((2, 1), (1, None))


def test_it_keeps_two_slots_and_a_rollback_leaves_no_newer_fallback(embedded, robot):
    for scale in 1, 2:
        install(embedded, robot, sign(embedded, scale))
    files = sorted(assignment.name for assignment in robot.directory.policies.glob("*.onnx"))
    assert (holds(robot), files) == ((3, 2), ["2.onnx", "3.onnx"])
    assign(embedded, robot, 1)
    fetch(embedded, robot)
    assert holds(robot) == (1, None)


def test_a_new_release_takes_over_only_when_the_robot_is_idle(embedded, robot):
    assign(embedded, robot)
    robot.install(gateway := embedded.gateway(robot), gateway.check_in(CheckIn()))
    robot.slots.tend(idle=False)
    assert holds(robot) == (1, None)
    assert robot.slots.notices() == ["release 2 waits until the robot is idle"]
    robot.slots.tend(idle=True)
    assert (holds(robot), robot.slots.notices()) == ((2, 1), [])


def test_a_shadow_only_proposes_and_goes_with_the_next_assignment(embedded, robot):
    install(embedded, robot, version := sign(embedded, shadow_only=True), shadow=True)
    assert holds(robot) == (1, None)
    assert robot.slots.shadow_runtime()([[1, 0, 0]]).tolist() == [pytest.approx([0.5, 0.2])]
    install(embedded, robot, 1)
    assert robot.slots.shadow_runtime() is None
    with pytest.raises(RefusedError, match="shadow running only"):
        assign(embedded, robot, version)
    gateway = directed(embedded, robot, wrapped(embedded, robot, version))
    refused(embedded, robot, "shadow running only", gateway)


def test_the_server_holds_no_policy_in_the_clear(world):
    files = [path.read_bytes() for path in world.fleet.path.rglob("*") if path.is_file()]
    assert b"weight_0" in toy_policy()
    assert not any(b"weight_0" in data for data in files)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "hash"),
        (lambda data: data[:-1], "length"),
        (lambda data: data + bytes(3 * CHUNK_BYTES), "exceeding the maximum"),
    ],
    ids=["altered", "cut short", "oversized"],
)
def test_a_bundle_that_is_not_the_signed_one_is_refused(embedded, robot, change, message):
    path = repository.bundle_file(embedded.fleet, assign(embedded, robot))
    path.write_bytes(change(path.read_bytes()))
    refused(embedded, robot, message)


def test_the_online_key_cannot_make_a_robot_download_without_end(embedded, robot):
    refused(embedded, robot, "larger than 4,096", directed(embedded, robot, bytes(5000)))


def test_replayed_metadata_cannot_take_a_robot_back(embedded, robot):
    gateway = embedded.gateway(robot)
    old = {"metadata/timestamp.json": download(gateway, "metadata/timestamp.json")}
    install(embedded, robot)
    refused(embedded, robot, "version", serving(old, gateway))


def test_a_revoked_release_is_refused_whatever_the_online_key_says(embedded, robot):
    releases.revoke(embedded.fleet, [version := sign(embedded)], "test")
    gateway = directed(embedded, robot, wrapped(embedded, robot, version))
    refused(embedded, robot, "release 2 is revoked", gateway)


def test_a_release_for_another_robot_is_refused(embedded, robot):
    theirs = wrapped(embedded, embedded.add_robot(), sign(embedded))
    for reversion in theirs, theirs.model_copy(update={"robot": robot.name}):
        shutil.rmtree(robot.directory.trusted)
        refused(embedded, robot, "for another robot", directed(embedded, robot, reversion))


def test_a_release_for_other_hardware_is_refused(embedded, robot):
    version = sign(embedded, selection=Selection(hardware=("toy-2",)))
    assign(embedded, robot, version)
    refused(embedded, robot, "is for toy-2, not toy")


def test_another_fleets_repository_is_refused(embedded, robot, tmp_path):
    other = World(tmp_path / "other" / "fleet")
    refused(embedded, robot, "signed by 0/1", other.gateway(other.add_robot()))


def test_the_online_key_cannot_approve_a_bundle(embedded, robot):
    forged = bundle.assign(robot.name, robot.directory.identity.wrapping_key, 7, bytes(32))
    gateway = directed(embedded, robot, forged, {bundle.bundle_target(7): b"unapproved"})
    refused(embedded, robot, "has not signed release 7", gateway)


def test_approvals_signed_by_the_online_key_alone_are_refused(embedded, robot):
    assign(embedded, robot)
    with embedded.fleet.reading() as connection:
        signed = repository.published(connection)
    online = repository.online_key(embedded.fleet, signed.root.signed)
    (targets := signed.targets).sign(CryptoSigner(online))
    files = {f"metadata/{targets.signed.version}.targets.json": targets.to_bytes()}
    refused(embedded, robot, "targets was signed by 0/1", serving(files, embedded.gateway(robot)))


def test_a_release_that_acts_otherwise_here_fails_its_self_test_once(embedded, robot, monkeypatch):
    assign(embedded, robot)
    act = Actor.act
    monkeypatch.setattr(Actor, "act", lambda *given: 1.01 * act(*given))
    refused(embedded, robot, "fails its self-test: an action is")
    fetch(embedded, robot)
    assert [(assignment.version, assignment.cause) for assignment in robot.slots.reverted] == [
        (2, "fault")
    ]


def test_the_self_test_holds_a_policy_to_the_signed_contract(embedded, robot):
    other = toy_policy(contract=CONTRACT.model_copy(update={"control_hz": 50}))
    manifest = robot.slots.active.model_copy(update={"policy_sha256": PolicyRuntime(other).sha256})
    with pytest.raises(bundle.SelfTestError, match="contract"):
        bundle.self_tested(bundle.seal(manifest, other, bytes(32)), bytes(32))


def test_a_release_with_a_contract_that_the_controller_does_not_speak_is_refused(embedded, robot):
    embedded.fleet.contract = faster = CONTRACT.model_copy(update={"control_hz": 50})
    signed = releases.create(embedded.fleet, toy_policy(1, faster), None, override="test")
    assign(embedded, robot, signed.version)
    refused(embedded, robot, "another contract .* differ in control_hz")
    fetch(embedded, robot)  # it does not download the bundle again
    assert "its contract or its gains" in robot.slots.notices()[0]


def test_a_release_with_other_gains_than_the_running_one_is_refused(embedded, robot):
    def sign_with(stiffness):
        actuators = [
            joint.model_copy(update={"stiffness": stiffness}) for joint in CONTRACT.actuators
        ]
        embedded.fleet.contract = CONTRACT.model_copy(update={"actuators": tuple(actuators)})
        onnx = toy_policy(1, embedded.fleet.contract)
        return releases.create(embedded.fleet, onnx, None, override="test").version

    install(embedded, robot, sign_with(40.0))  # the first policy states none
    assert robot.slots.active.servos == "position control, with stiffness 40"
    assign(embedded, robot, sign_with(50.0))
    refused(embedded, robot, "differ in actuators or their gains")


def test_an_older_controller_is_kept_from_a_file_that_it_would_run_wrongly(embedded, robot):
    file = exported(Function(chunk_of_four), {"observation": torch.zeros(1, 3)}, ["action"])
    signature = Signature(inputs=[GraphInput(name="observation", shape=(1, 3))], action="action")
    lookalike = with_signature(file, CONTRACT, signature)
    for onnx, written in (lookalike, 2), (lstm_policy(CONTRACT), 1):
        version = releases.create(embedded.fleet, onnx, None, override="test").version
        install(embedded, robot, version)
        assert (robot.slots.active.version, robot.slots.index.format) == (version, written)
    install(embedded, robot, 1)
    assert b"lookalikes" not in robot.slots.index.to_json()


def test_a_policy_whose_actions_are_not_numbers_is_not_signed(embedded):
    with pytest.raises(RefusedError, match="not numbers"):
        sign(embedded, np.nan)


def test_expired_approvals_block_installs_until_they_are_renewed(embedded, robot):
    assign(embedded, robot)
    embedded.clock.sleep(366 * DAY_S)
    refused(embedded, robot, "targets is expired")
    ceremony.renew(embedded.fleet)
    embedded.sync()
    assert holds(robot) == (2, 1)


def test_months_offline_leave_no_expiry_deadlock(embedded, robot):
    """aktualizr #1185: expired metadata blocked updates until a reboot."""
    assign(embedded, robot)
    gateway = embedded.gateway(robot)
    stale = {"metadata/timestamp.json": download(gateway, "metadata/timestamp.json")}
    embedded.clock.sleep(62 * DAY_S)
    refused(embedded, robot, "timestamp.json is expired", serving(stale, gateway))
    embedded.sync()
    assert holds(robot) == (2, 1)


def test_metadata_that_expires_between_download_and_switch_changes_nothing(embedded, robot):
    """aktualizr #1548."""
    assign(embedded, robot)
    robot.install(gateway := embedded.gateway(robot), gateway.check_in(CheckIn()))
    embedded.clock.sleep(400 * DAY_S)
    refused(embedded, robot, "expired")
    robot.slots.tend(idle=True)
    controller = Controller(robot.directory.path)
    assert controller.begin_episode().version == 2
    controller.end_episode("faulted")
    assert controller.begin_episode().version == 1


@pytest.mark.parametrize(("days", "message"), [(-22_000, "its clock says 1969"), (9_000, "clock")])
def test_a_wrong_clock_blocks_installs_only_while_it_is_wrong(embedded, robot, days, message):
    """meta-lmp #836: an unsynced clock at boot."""
    assign(embedded, robot)
    refused(embedded, robot, message, ahead=timedelta(days))
    embedded.sync()
    assert holds(robot) == (2, 1)


def test_a_new_online_key_frees_robots_from_a_server_whose_clock_ran_ahead(embedded, robot):
    embedded.clock.sleep(300 * DAY_S)
    fetch(embedded, robot)
    embedded.clock.sleep(-300 * DAY_S)
    assign(embedded, robot)
    refused(embedded, robot, "version")
    ceremony.rotate(embedded.fleet, "online")
    embedded.sync()
    assert holds(robot) == (2, 1)


def test_a_robot_catches_up_across_rotations_and_expired_roots(embedded, robot):
    fleet, folder = embedded.fleet, embedded.fleet.path / keys.OFFLINE_KEYS
    for turn in range(2):
        embedded.clock.sleep(3000 * DAY_S)
        retired = list(folder.iterdir())
        for role in "root", "release":
            keys.generate(path := folder / f"{role}-{turn}", None)
            assert not ceremony.rotate(fleet, role, [path]).missing
        for path in retired:
            path.unlink()
        assert not ceremony.rotate(fleet, "online").missing
    install(embedded, robot)
    trusted = json.loads((robot.directory.trusted / "root.json").read_bytes())
    assert (holds(robot), trusted["signed"]["version"]) == ((2, 1), 7)
    assert holds(embedded.add_robot()) == (1, None)


def test_a_retired_online_key_is_refused(embedded, robot):
    old = directed(embedded, robot, wrapped(embedded, robot, sign(embedded)))
    ceremony.rotate(embedded.fleet, "online")
    refused(embedded, robot, "timestamp was signed by 0/1", old)


def test_a_power_cut_at_any_write_leaves_a_working_policy(tmp_path, monkeypatch):
    """The disk is copied around every sync, rename and removal, and each copy is booted."""
    with scratch_writes():
        robot = (world := World(tmp_path / "fleet")).add_robot()
        install(world, robot)
        ceremony.rotate(world.fleet, "online")
        assign(world, robot, sign(world, 2))
    home, cuts, unsynced, synced = robot.directory.path, [], set(), set()

    def cut():
        files = [file for file in home.glob("[pt]*/**/*") if file.is_file()]
        if (disk := {file: file.read_bytes() for file in files}) not in cuts:
            cuts.append(disk)

    def fsync(descriptor):
        synced.add(inode := os.fstat(descriptor).st_ino)
        unsynced.discard(inode)
        cut()

    def replace(source, target, real=os.replace):
        synced.remove(Path(source).stat().st_ino)  # or the new name could hold nothing
        assert not unsynced  # or renames could reach the disk out of order
        real(source, target)
        unsynced.add(Path(target).parent.stat().st_ino)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        patch.setattr(os, "replace", replace)
        patch.setattr(os, "unlink", lambda *a, real=os.unlink, **k: (real(*a, **k), cut()))
        fetch(world, robot)
        robot.slots.tend(idle=True)
        (controller := Controller(home)).begin_episode()
        controller.end_episode("faulted")
    assert (holds(robot), unsynced) == ((2, None), set())
    booted = set()
    with scratch_writes():
        for disk in cuts:
            for folder in robot.directory.policies, robot.directory.trusted:
                shutil.rmtree(folder)
            for path, data in disk.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            booted.add(version := (controller := Controller(home)).begin_episode().version)
            assert controller([1, 0, 0])[0] == pytest.approx(0.5 * (version - 1))
            fetch(world, robot)
            robot.slots.tend(idle=True)
            assert holds(robot) == ((2, None) if robot.slots.reverted else (3, 2))
    assert booted == {2, 3} and len(cuts) > 20


@pytest.mark.parametrize("name", ["2.onnx", "slots.json"])
def test_what_is_damaged_on_disk_does_not_run_and_is_fetched_again(embedded, robot, name):
    install(embedded, robot)
    (robot.directory.policies / name).write_bytes(toy_policy(9))
    if name == "2.onnx":
        with pytest.raises(RefusedError, match="not the policy that was signed"):
            robot.slots.runtime()
        assert Controller(robot.directory.path).begin_episode().version == 1
    robot.install(gateway := embedded.gateway(robot), gateway.check_in(CheckIn()))
    robot.slots.tend(idle=True)
    assert robot.slots.runtime().sha256 == PolicyRuntime(toy_policy(1)).sha256


def test_a_robot_downloads_nothing_but_releases_and_its_own_assignment(world):
    robot, other = world.add_robots(2)
    timestamp = json.loads(download(world.gateway(other), "metadata/timestamp.json"))["signed"]
    listed = download(world.gateway(other), f"metadata/{timestamp['version']}.assignments.json")
    ((_, target),) = json.loads(listed)["signed"]["targets"].items()
    theirs = f"targets/assignments/{target['hashes']['sha256']}.{other.name}.json"
    assert download(world.gateway(other), theirs)
    for path in theirs, "../keys/bundle-1.key", "metadata/../../fleet.toml":
        assert download(world.gateway(robot), path) is None

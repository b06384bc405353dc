import json
import subprocess
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest

from covey.client.updater import update
from covey.core import bundle
from covey.core.errors import RefusedError
from covey.server import releases
from covey.server.repository import directions
from tests.support import toy_policy


def assign(world, robot, version=None):
    version = version or releases.create(world.fleet, toy_policy(1), None, override="test").version
    with world.fleet.transaction() as ledger:
        releases.assign(world.fleet, ledger, [robot.name], version)


def serving(files, gateway):
    """The robot's gateway, with some files replaced."""
    return SimpleNamespace(download=lambda path, offset: files.get(path) or gateway.download(path))


def refused(world, robot, message, gateway=None):
    version = robot.slots.active.version
    with pytest.raises(RefusedError, match=message):
        update(robot.directory, gateway or world.gateway(robot), world.clock.now())
    assert robot.slots.active.version == version


def test_a_robot_installs_what_it_is_assigned_and_no_other_does(world):
    robot, other = world.add_robots(2)
    assign(world, robot)
    world.sync()
    assert robot.slots.runtime()([[1, 0, 0]]).tolist() == [pytest.approx([0.5, 0.2])]
    assert other.slots.active.version == 1


def test_the_repository_holds_no_policy_in_the_clear(world):
    files = [path.read_bytes() for path in world.fleet.path.rglob("*") if path.is_file()]
    assert b"weight_0" in toy_policy()
    assert not any(b"weight_0" in data for data in files)


def test_a_changed_bundle_is_refused(world):
    assign(world, robot := world.add_robot())
    (path,) = world.fleet.path.glob("repository/2.bundle")
    path.write_bytes(path.read_bytes()[::-1])
    refused(world, robot, "hash")


def test_old_metadata_cannot_take_a_robot_back(world):
    robot = world.add_robot()
    old = {"metadata/timestamp.json": world.gateway(robot).download("metadata/timestamp.json")}
    assign(world, robot)
    world.sync()
    refused(world, robot, "version", serving(old, world.gateway(robot)))


def test_another_fleets_repository_is_refused(world, tmp_path):
    robot, other = world.add_robot(), type(world)(tmp_path / "other" / "fleet")
    refused(world, robot, "signed by 0/1", other.gateway(other.add_robot()))


def test_the_online_key_cannot_approve_a_bundle(world):
    robot = world.add_robot()
    forged = bundle.assign(robot.name, robot.directory.identity.wrapping_key, 7, bytes(32))
    files = {
        bundle.bundle_target(7): b"evil",
        bundle.assignment_target(robot.name): forged.to_json(),
    }
    gateway = serving(directions(world.fleet, files, 9), world.gateway(robot))
    refused(world, robot, "has not signed release 7", gateway)


def test_expired_metadata_is_refused_and_the_server_never_serves_it(world):
    assign(world, robot := world.add_robot())
    with pytest.raises(RefusedError, match="expired"):
        update(robot.directory, world.gateway(robot), world.clock.now() + timedelta(days=15))
    world.clock.sleep(60 * 86_400)
    world.sync()
    assert robot.slots.active.version == 2


def test_a_release_for_other_hardware_is_not_installed(world):
    assert world.add_robot(hardware="arm").slots.active is None


def test_a_policy_changed_on_disk_does_not_run(world):
    robot = world.add_robot()
    (robot.directory.policies / "1.onnx").write_bytes(toy_policy(1))
    with pytest.raises(RefusedError, match="not the policy that was signed"):
        robot.slots.runtime()


def test_a_robot_downloads_nothing_but_releases_and_its_own_assignment(world):
    robot, other = world.add_robots(2)
    version = json.loads(world.gateway(other).download("metadata/timestamp.json"))["signed"][
        "version"
    ]
    listed = world.gateway(other).download(f"metadata/{version}.assignments.json")
    ((_, target),) = json.loads(listed)["signed"]["targets"].items()
    theirs = f"targets/assignments/{target['hashes']['sha256']}.{other.name}.json"
    assert world.gateway(other).download(theirs)
    for path in theirs, "../keys/root.key", "metadata/../../fleet.toml":
        assert world.gateway(robot).download(path) is None


def test_the_control_loop_loads_no_heavy_library_and_telemetry_is_off():
    script = (
        "import os, sys, covey.client.recorder, covey.client.slots;"
        "print({'torch', 'flwr'} & set(sys.modules), os.environ['ORT_DISABLE_TELEMETRY']);"
        "from flwr.supercore import telemetry; print(telemetry.FLWR_TELEMETRY_ENABLED)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set() 1\n0\n"

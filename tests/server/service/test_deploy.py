"""The files in deploy/. `tests/sandbox.py` applies a unit's restrictions without systemd."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from covey.client.directory import RobotDirectory
from covey.core.protocol.consent import Purpose
from covey.core.system.clock import SimulatedClock
from covey.core.system.files import write_toml
from covey.server import subjects
from covey.server.settings import FleetSettings
from tests import sandbox
from tests.support import World, owner

DEPLOY = Path(__file__).parents[3] / "deploy"
YESTERDAY = datetime.now(UTC) - timedelta(days=1)
WITHDRAW = """
import sys
from pathlib import Path
from covey.cli.main import main
from covey.server.fleet import Fleet

with (fleet := Fleet(Path(sys.argv[1]))).transaction():
    fleet.vault.mend()
sys.argv = ["covey", "consent", "withdraw", "owner-0", "--purpose", "train", "--fleet", sys.argv[1]]
main()
"""
IMPORT = """
import os, sys
from datetime import UTC, datetime
from pathlib import Path
from covey.client.directory import RobotDirectory
from covey.client.logs.inbox import Inbox
from covey.core.protocol.gateway import Period

inbox, now = Inbox(RobotDirectory(Path(sys.argv[1]))), datetime.now(UTC)
inbox.take(now)
rows = (f"{now.timestamp() - 200 + row / 50:.2f},1,0,0,0\\n" for row in range(100))
(log := inbox.folder / "walk.csv").write_text("time,w,x,y,z\\n" + "".join(rows))
os.utime(log, (now.timestamp() - 190,) * 2)
inbox.take(now)
assert (inbox.problems(), len(inbox.packages())) == ([], 1)
inbox.erase(Period())
"""


@pytest.fixture
def machine(tmp_path):
    for name in *sandbox.STAND_INS, "var/lib/covey", "mnt/disk", "home/robot":
        (tmp_path / name).mkdir(parents=True)
    return tmp_path


@pytest.fixture
def enrolled(machine, monkeypatch):
    monkeypatch.setattr("tests.support.SimulatedClock", lambda _: SimulatedClock(YESTERDAY))
    world = World(machine / "var/lib/covey/fleet")
    return world.fleet, world.add_robot(*Purpose)


def under(unit, machine, *command):
    start = "unshare", "-rm", sys.executable, sandbox.__file__, unit, machine
    return subprocess.run([*start, *command], capture_output=True, text=True, check=False)


def python_under(unit, machine, program):
    folder = sandbox.directives(unit)["ExecStart"][-1]
    done = under(unit, machine, sys.executable, "-P", "-c", program, folder)
    assert done.returncode == 0, done.stderr


@pytest.mark.services
def test_consent_is_withdrawn_with_a_vault_mirror_in_the_servers_sandbox(machine, enrolled):
    fleet, robot = enrolled
    mirrored = fleet.settings.model_copy(update={"vault_mirror": Path("/mnt/disk/vault")})
    write_toml(fleet.path / "fleet.toml", mirrored)
    python_under(DEPLOY / "covey-server.service", machine, WITHDRAW)
    assert Purpose.TRAIN not in subjects.standing(fleet, owner(robot)).purposes
    own, mirror = (
        {path.relative_to(vault): path.read_bytes() for path in vault.glob("notes/*/*")}
        for vault in (fleet.path / "vault", machine / "mnt/disk/vault")
    )
    assert own == mirror != {}


@pytest.mark.services
def test_a_watched_log_is_imported_and_erased_in_the_robots_sandbox(machine, enrolled):
    directory = RobotDirectory(enrolled[1].directory.path.rename(machine / "var/lib/covey/robot"))
    logs = {"logs": {"watch": "/home/robot/bags", "map": "map.toml"}}
    settings = directory.settings.model_validate(dict(directory.settings) | logs)
    write_toml(directory.path / "robot.toml", settings)
    mapping = '[channels.orientation]\ncolumns = ["w", "x", "y", "z"]\n'
    (directory.path / "map.toml").write_text(mapping)
    (bags := machine / "home/robot/bags").mkdir()
    python_under(DEPLOY / "covey-robot.service", machine, IMPORT)
    assert list(bags.glob("*.csv")) == []


@pytest.mark.services
def test_the_sandbox_shuts_out_what_a_unit_says(machine):
    def writable(unit):
        places = "/etc /usr /home /mnt/disk /var/lib/covey /tmp"
        script = f"for place in {places}; do test -w $place && echo $place; done; true"
        done = under(unit, machine, "sh", "-c", script)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    shipped, strict = DEPLOY / "covey-server.service", machine / "strict.service"
    strict.write_text(shipped.read_text().replace("ProtectSystem=full", "ProtectSystem=strict"))
    assert writable(shipped) == ["/mnt/disk", "/var/lib/covey", "/tmp"]
    assert writable(strict) == ["/var/lib/covey", "/tmp"]


def test_under_compose_the_console_and_metrics_are_on_the_hosts_loopback():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    server, settings = services["server"], FleetSettings(name="fleet", hardware=("toy",))
    assert server["network_mode"] == "host" and settings.is_trial
    assert server["extra_hosts"] == ["database:127.0.0.1"]
    assert services["database"]["ports"] == [f"127.0.0.1:{server['environment']['PGPORT']}:5432"]

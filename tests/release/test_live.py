"""Today's server, and a robot process that runs the code of release cde70fb."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.core.model.onnx_file import from_onnx, to_onnx
from covey.core.policy.manifest import Range
from covey.core.protocol.consent import FIRST_PURPOSES, Purpose
from covey.server import erasures, membership, overview, releases, subjects
from covey.server.alerts import notifications
from covey.server.releases import assignments
from covey.server.robots import folders, versions
from covey.server.signing import ceremony
from tests.graphs import lstm_policy
from tests.live import COVEY, Live, Service, eventually
from tests.releasing import verdict
from tests.support import CONTRACT, toy_policy

RELEASE = "cde70fb"
REPLACED = re.compile(r"metadata/\d+\.(snapshot|assignments)\.json does not exist")
ROBOT, OWNER = "robot-0", "owner-0"
RUN = 'rounds = 1\nepisodes = 4\n[privacy]\nepsilon = 8\nmode = "local"\n'
RECORD_A_FALL = """
from datetime import UTC, datetime
from covey.client.directory import RobotDirectory
from covey.client.episodes import EpisodeStore
from covey.client.slots import Slots
from tests.support import episode

directory = RobotDirectory(path)
policy = Slots(directory.policies).active.policy_sha256
fall = episode(0, takeover=None, fall_at=30, started=datetime.now(UTC), policy=policy)
(store := EpisodeStore(directory)).record(fall)
print(len(store.logs()))
"""
ACT = """
import json, numpy
from covey.client import control

controller = control.Controller(path)
version = controller.begin_episode().version
print(json.dumps([control.__file__, version, controller(numpy.ones(3, "float32")).tolist()]))
"""


class OldRobot:
    """A robot directory that only the release's code writes to."""

    def __init__(self, repository, folder):
        self.code, self.path = folder / RELEASE, folder / ROBOT
        archive = subprocess.run(["git", "archive", RELEASE], cwd=repository, capture_output=True)
        if archive.returncode:
            pytest.fail(
                f"this test needs commit {RELEASE}: run it in a clone with the whole history "
                f"(`git fetch --unshallow`). Git said: {archive.stderr.decode().strip()}"
            )
        self.code.mkdir()
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=self.code, check=True)
        self.environment = {"PYTHONPATH": str(self.code / ".typing")}

    def command(self, *arguments):
        return self._answer(COVEY, "robot", *arguments, "--dir", self.path, "--json")

    def python(self, program):
        start = f"from pathlib import Path; path = Path({str(self.path)!r})"
        return self._answer(sys.executable, "-c", start + program)

    def sent(self):
        lines = (self.path / "sent.jsonl").read_text().splitlines()
        return {json.loads(line)["kind"] for line in lines}

    def release(self):
        return json.loads((self.path / "policies/slots.json").read_text())["active"]["version"]

    def _answer(self, *command):
        environment = os.environ | self.environment
        done = subprocess.run(command, cwd=self.code, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)


def assign_a_release_with_ranges(fleet):
    """Unclamped, it would give 0.2 and -0.1 for an observation of ones."""
    limits = Range(low=(-0.05, -1), high=(0.05, 1))
    onnx = to_onnx(replace(from_onnx(toy_policy(1)), action_range=limits))
    validation = verdict(onnx, certified={"low": (-4,) * 3, "high": (4,) * 3})
    version = releases.create(fleet, onnx, validation).version
    with fleet.transaction() as ledger:
        assignments.assign(fleet, ledger, [ROBOT], version)


def alerts_of(fleet, kind):
    with fleet.reading() as connection:
        return [alert for alert in notifications.listed(connection) if alert.kind == kind]


@pytest.mark.full_size
def test_a_robot_of_the_release_does_all_but_train(request, tmp_path):
    old = OldRobot(request.config.rootpath, tmp_path)
    with Live(tmp_path) as live:
        fleet, token = live.serve().fleet, live.invite()
        subjects.grant(fleet, OWNER, list(Purpose))
        subjects.withdraw(fleet, OWNER, [Purpose.STATISTICS])  # a gap, which it could not parse
        subjects.grant(fleet, OWNER, [Purpose.STATISTICS])
        live.run_robot(live.add_robot(episodes=4))  # this one runs today's code

        # It enrols, checks in, and reports a fall.
        old.command("enroll", token.text())
        arguments = "robot", "run", "--dir", old.path, "--assume-ready"
        service = Service(tmp_path / "old.log", *arguments, environment=old.environment).start()
        live.callback(service.close)
        assert old.python(RECORD_A_FALL) == 1
        eventually(lambda: list(fleet.path.glob(f"clips/{ROBOT}/*")))
        eventually(lambda: alerts_of(fleet, "production.incident"))
        assert overview.find(fleet, ROBOT).outdated == versions.ADVICE

        # A run goes ahead without it, and says why.
        (run_file := tmp_path / "run.toml").write_text(RUN)
        start = ["train", "start", str(run_file), "--fleet", str(fleet.path)]
        forecast = CliRunner().invoke(app, [*start, "--dry-run"]).stdout
        assert f"1 {versions.LEFT_OUT}" in " ".join(forecast.split())
        assert CliRunner().invoke(app, start).exit_code == 0

        # Meanwhile it takes a root and a release that have what only today's server adds.
        ceremony.rotate_authority(fleet)
        assign_a_release_with_ranges(fleet)
        eventually(lambda: old.release() == 2)
        source, version, action = old.python(ACT)
        assert Path(source).is_relative_to(old.code)
        assert (version, action) == (2, pytest.approx([0.05, -0.1]))

        # A recurrent policy passes it over. It would warn if it had tried to fetch that.
        version = releases.create(fleet, lstm_policy(CONTRACT), None, override="test").version
        with fleet.transaction() as ledger:
            assignments.assign(fleet, ledger, [ROBOT], version)
        assert overview.find(fleet, ROBOT).release == 2

        run = live.finished(1).summary()
        assert (run["rounds_done"], run["robots"]) == (1, 1)
        # The robot with today's code had that answer counted, and mends a file as it runs.
        (path := live.robots[1].directory.path).joinpath("state.json").write_bytes(b"")
        eventually(lambda: alerts_of(fleet, "robots.damaged"))
        with fleet.reading() as connection:
            counted = folders.find(connection, path.name).charges
        assert counted == live.robots[1].session.budget.account().charges > 0
        assert old.sent() == {"Identity", "CheckIn", "Incident", "Clip"}

        # It withdraws all that it knows of, which ends statistics too.
        assert set(subjects.standing(fleet, OWNER).purposes) == set(Purpose)
        assert set(old.command("withdraw")["withdrawn"]) == FIRST_PURPOSES
        eventually(lambda: subjects.standing(fleet, OWNER).purposes == ())

        # It erases, and the server accepts its receipt.
        assert list(old.path.glob("logs/*"))
        logs = shutil.copytree(old.path / "logs", tmp_path / "logs")
        erasures.request(fleet, OWNER)
        eventually(lambda: erasures.run(fleet)[0].completed)
        assert erasures.run(fleet)[0].robots[ROBOT].state == "erased"
        assert [*old.path.glob("logs/*"), *fleet.path.glob(f"clips/{ROBOT}/*")] == []

        # Its logs come back from a disk image, and it erases them again.
        service.end()
        shutil.copytree(logs, old.path / "logs", dirs_exist_ok=True)
        service.start()
        eventually(lambda: not list(old.path.glob("logs/*")))

        # Metadata that is replaced while a robot reads it is fetched again at the next check-in.
        warnings = [event["event"] for event in service.events() if event["level"] != "info"]
        assert [text for text in warnings if not REPLACED.search(text)] == []
        eventually(lambda: alerts_of(fleet, "robots.outdated"))
        assert len(alerts_of(fleet, "robots.outdated")) == 1

        # Isolated, it drops a revoked release. Revoked, it is wiped.
        subjects.grant(fleet, OWNER, [Purpose.RECORD])
        eventually(lambda: "record" in json.loads((old.path / "state.json").read_text())["consent"])
        assert old.python(RECORD_A_FALL) == 1
        membership.isolate(fleet, ROBOT)
        releases.revoke(fleet, [2], "a test")
        eventually(lambda: old.release() == 1)
        membership.revoke(fleet, ROBOT)
        eventually(lambda: overview.find(fleet, ROBOT).wipe.confirmed)
        assert list(old.path.glob("logs/*")) == []
        fleet.verify_ledger()

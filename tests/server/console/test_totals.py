"""The pages and the commands show one and the same composed epsilon."""

import json

from typer.testing import CliRunner

from covey.cli.main import app
from covey.core.protocol.consent import Purpose
from covey.server import candidates, erasures
from covey.server.robots import presence
from tests.server.console.support import Site
from tests.server.runs.test_epsilon import local, train, working


def test_pages_and_commands_show_the_total_of_two_runs(embedded, tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_FLEET", str(embedded.fleet.path))
    monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: embedded.clock)
    working(embedded, 1)
    candidates.validate(embedded.fleet, train(embedded, local(3), train(embedded, local(3)).id).id)

    def covey(command):
        return CliRunner().invoke(app, command.split(), catch_exceptions=False).stdout

    made = json.loads(covey("release create 2 --override toy --json"))
    assert (made["privacy"]["epsilon"], made["composed_privacy"]["epsilon"]) == (3, 4.464)
    covey(f"release export 2 --out {tmp_path}/file")
    verify = f"release verify {tmp_path}/file"
    assert json.loads(covey(f"{verify} --json"))["composed_privacy"] == made["composed_privacy"]
    for command in verify, "release list", "train show 2", "subject show owner-0":
        assert "4.464" in covey(command), command
    user = Site(embedded.fleet).user("engineer", "officer")
    for page in "/releases", "/runs/show?id=2", "/subject?name=owner-0":
        assert "4.46" in user.get(page).text, page


def test_what_a_robot_told_of_its_budget_goes_with_its_consent_to_monitoring(embedded):
    (robot,) = working(embedded, 1)

    def told():
        with embedded.fleet.reading() as connection:
            return presence.latest(connection)[robot.name].epsilon_left

    embedded.sync()
    assert told() == 8
    embedded.withdraw(robot, Purpose.MONITORING)
    erasures.sweep(embedded.fleet, expire=True)
    assert told() is None

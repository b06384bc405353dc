import pytest

from covey.client.control import Controller
from covey.client.status import status
from covey.server import overview
from covey.server.staging import reports
from tests.live import Live, eventually
from tests.releasing import assign, holds


def hindrance(live, robot):
    return overview.find(live.fleet, robot.name).hindrance


def waiting_for_idle(live):
    with live.fleet.reading() as connection:
        return reports.waiting_for_idle(connection)


@pytest.mark.services  # it starts the server and the robot as processes
def test_the_service_switches_when_idle_and_reverts_with_its_server_gone(tmp_path):
    with Live(tmp_path) as live:
        robot = live.serve().add_robot()
        live.set_conditions(robot, idle=False)
        live.run_robot(robot)
        assert eventually(lambda: hindrance(live, robot)) != "release awaits idle"
        assert waiting_for_idle(live) == set()
        assign(live, robot)
        live.says(robot, "release 2 waits until the robot is idle")
        eventually(lambda: hindrance(live, robot) == "release awaits idle")
        assert waiting_for_idle(live) == {robot.name}
        live.set_conditions(robot, idle=None)  # unknown is not idle
        eventually(lambda: status(robot.directory.path).conditions.idle is None)
        live.says(robot, "a release waits until it is idle")
        live.server.close()
        assert holds(robot) == (1, None)
        live.set_conditions(robot)
        eventually(lambda: holds(robot) == (2, 1))
        robot.slots.report(robot.slots.active.policy_sha256, "faulted")
        live.says(robot, "gave up release 2")
        assert Controller(robot.directory.path).begin_episode().version == 1

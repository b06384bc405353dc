import pytest

from covey.client.control import Controller
from tests.live import Live, eventually
from tests.releasing import assign, holds


@pytest.mark.services  # it starts the server and the robot as processes
def test_the_service_switches_when_idle_and_reverts_with_its_server_gone(tmp_path):
    with Live(tmp_path) as live:
        robot = live.serve().add_robot()
        live.set_conditions(robot, idle=False)
        live.run_robot(robot)
        assign(live, robot)
        live.says(robot, "release 2 waits until the robot is idle")
        live.server.close()
        assert holds(robot) == (1, None)
        live.set_conditions(robot)
        eventually(lambda: holds(robot) == (2, 1))
        robot.slots.report(robot.slots.active.policy_sha256, "faulted")
        live.says(robot, "gave up release 2")
        assert Controller(robot.directory.path).begin_episode().version == 1

"""A check-in, which is the same for virtual and real robots."""

from datetime import timedelta

from covey.client.robot import Robot
from covey.core.protocol import tls
from covey.core.protocol.consent import Purpose
from covey.core.system.clock import SimulatedClock
from covey.server import membership
from tests.releasing import assign
from tests.support import sent


def test_a_robot_with_a_wrong_clock_neither_installs_nor_uploads(embedded):
    robot = embedded.add_robot(*Purpose)
    embedded.work(robot, 1, fall_at=30)
    assign(embedded, robot)
    wrong = SimulatedClock(embedded.clock.now() + timedelta(minutes=20))
    embedded.sync([Robot(robot.directory.path, wrong)])
    assert (robot.slots.active.version, sent(robot)) == (1, [])
    embedded.sync()
    assert (robot.slots.active.version, len(sent(robot))) == (2, 2)


def test_a_check_in_renews_an_ageing_certificate(embedded):
    robot = embedded.add_robot()
    first = tls.expiry(robot.directory.fleet_pass.certificate)
    embedded.clock.sleep(40 * 86_400)
    embedded.sync()
    assert tls.expiry(robot.directory.fleet_pass.certificate) == first + timedelta(days=40)


def test_a_robot_notices_that_the_fleet_lists_other_hardware(embedded):
    robot = embedded.add_robot()
    membership.move(embedded.fleet, robot.name, hardware="toy-2")
    embedded.sync()
    assert "the fleet lists it as toy-2" in robot.problems.texts()["hardware"]

import threading

import pytest

from covey.client import service
from covey.client.service.conditions import Sample
from covey.client.settings import Readings
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn
from covey.server import overview
from covey.server.staging import reports
from tests.releasing import assign


@pytest.mark.parametrize("idle", [None, False, True])
def test_a_monitored_robot_tells_that_a_release_waits_for_it_to_be_idle(
    embedded, monkeypatch, idle
):
    robot, stop = embedded.add_robot(Purpose.MONITORING), threading.Event()
    gateway = embedded.gateway(robot)
    assign(embedded, robot)
    robot.install(gateway, robot.door.check_in(gateway, CheckIn()))
    monkeypatch.setattr("covey.client.service.sync_loop.Remote.of", lambda _: gateway)
    monkeypatch.setattr(service._Service, "_latest", lambda _: Sample(Readings(idle=idle)))
    monkeypatch.setattr(service._Service, "_tend_digester", lambda _: None)
    running = service._Service(robot, None, stop)
    stop.set()
    running.watch_logs()
    running.tick()
    robot.door.check_in(gateway, running.contact._state)
    with embedded.fleet.reading() as connection:
        assert reports.waiting_for_idle(connection) == (set() if idle else {robot.name})
    shown = overview.find(embedded.fleet, robot.name).hindrance
    assert (shown == "release awaits idle") == (not idle)

"""Withdrawal between real processes."""

import json

import pytest

from covey.client.status import status
from covey.core.protocol.consent import Purpose
from covey.server import subjects
from tests.live import Live, eventually, is_gone
from tests.support import covey, sent

FLOOR = {"smallest_cohort": 1, "colluders": 0, "epsilon": 1000}


@pytest.mark.full_size
def test_a_robot_that_is_cut_off_stops_training_and_tells_the_server_later(tmp_path):
    with Live(tmp_path) as live:
        cable = live.serve().cable()
        robot = live.add_robot(episodes=4, floor=FLOOR, server=cable.address)
        service, path = live.run_robot(robot), robot.directory.path
        run = live.train(rounds=500, privacy={"epsilon": 100, "mode": "local"}, cohorts={"size": 1})
        eventually(lambda: live.rounds(run) >= 1)
        executor = service.part("training")
        cable.cut(stay=True)
        done = covey("robot", "withdraw", "--purpose", "train", "--dir", path, "--json")
        assert json.loads(done.stdout)["delivered"] is False
        eventually(lambda: is_gone(executor))
        live.says(robot, "withdrawn on this robot")
        before = len(sent(robot))
        assert Purpose.TRAIN in subjects.standing(live.fleet, "owner-0").purposes

        service.end()
        cable.cut()
        service.start()
        eventually(lambda: robot.directory.state.heard)
        assert Purpose.TRAIN not in subjects.standing(live.fleet, "owner-0").purposes
        assert {line["kind"] for line in sent(robot)[before:]} == {"Withdrawal"}

        subjects.grant(live.fleet, "owner-0", [Purpose.TRAIN])
        eventually(lambda: Purpose.TRAIN in status(path).consent)
        service.end()
        assert json.loads(covey("robot", "withdraw", "--dir", path, "--json").stdout)["delivered"]
        assert subjects.standing(live.fleet, "owner-0").purposes == ()

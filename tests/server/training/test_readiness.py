"""The roll call of an asynchronous run."""

from datetime import timedelta

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from flwr.app import Message

from covey.core.protocol import wire
from covey.core.system.clock import SimulatedClock
from covey.lab.grid import VirtualGrid, node_id
from covey.privacy.dp.messages import Ready
from covey.server.training.federated_run import ClientPool, FederatedRun, server_app
from covey.server.training.settings import RunSettings
from tests.support import MORNING


class Gathering(FederatedRun):
    def _plan_for(self, robots):
        return self._settings.plan_with(robots, surveys=1)

    def _carry_out(self, lead):
        pass


def gather(hours, size, buffer=1, offline=()):
    """Robot n answers after `hours[n]`, or never. Gives each cohort's hours, and the wait."""
    clock, nodes = SimulatedClock(MORNING), {str(n): node_id(n) for n in range(len(hours))}
    delays = dict(zip(nodes.values(), hours, strict=True))
    pool = ClientPool(
        nodes=lambda: nodes,
        present=lambda: nodes,
        fleet_key=Ed25519PrivateKey.generate().public_key().public_bytes_raw(),
        clock=clock,
        seen_within=lambda seconds: nodes.keys() - set(map(str, offline)),
    )
    run = Gathering(RunSettings(cohorts={"size": size, "buffer": buffer}), pool)
    grid = VirtualGrid(
        lambda calls: [Message(wire.encode(Ready()), reply_to=call) for call in calls],
        nodes.values(),
        clock,
        lambda node, now: None if delays[node] is None else now + timedelta(hours=delays[node]),
    )
    grid.serve(server_app(run))
    cohorts = [[hours[int(robot)] for robot in cohort.robots] for cohort in run.cohorts]
    return cohorts, (clock.now() - MORNING) / timedelta(hours=1)


@pytest.mark.parametrize(
    ("hours", "cohorts", "waited"),
    [
        ([0] * 7 + [12] * 5, [[0] * 7, [12] * 5], 12),
        ([0] * 3 + [12] * 9, [[12] * 9], 12),
        ([0] * 9 + [12] * 3, [[0] * 9], 0.5),
        ([0] * 10 + [None], [[0] * 5] * 2, 0),
        ([0] * 9 + [0.2], [[0] * 5, [0] * 4 + [0.2]], 0.2),
        ([0, 2, 4, 6, 8], [[0, 2, 4, 6, 8]], 8),
    ],
)
def test_cohorts_follow_the_shifts_and_wait_only_while_another_can_form(hours, cohorts, waited):
    assert gather(hours, size=5) == (cohorts, pytest.approx(waited, abs=0.05))


def test_robots_that_have_not_been_seen_for_a_day_are_not_waited_for():
    assert gather([0, 0, None, None], size=2)[1] == pytest.approx(24, abs=0.05)
    assert gather([0, 0, None, None], size=2, offline=[2, 3])[1] < 0.05

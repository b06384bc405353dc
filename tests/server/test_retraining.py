import numpy as np
import pytest

from covey.compliance.requests import scope
from covey.core.errors import InputError
from covey.core.model.onnx_file import from_onnx
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn
from covey.lab import in_process
from covey.server import candidates, erasures, lineage, retraining, rollout, runs
from covey.server.rights import affected_models
from covey.server.runs.execution import submit
from covey.server.staging import production
from covey.server.training.run_file import RunFile
from tests.support import owner

RUN = RunFile(rounds=2, episodes=2, privacy={"epsilon": 2, "mode": "local"})


def trained(world, run):
    policy, training = in_process.train(world.fleet, world.robots, run)
    candidates.validate(world.fleet, run.id)
    return from_onnx(policy).weights, training.participants


def ship(world, run):
    version = candidates.release(world.fleet, run.id, override="a toy").version
    step = rollout.start(world.fleet, version, approval="a toy")
    while not step.settled:
        world.sync()
        for robot in world.robots:
            world.work(robot, 5)
        world.next_day()
        step = rollout.advance(world.fleet)
    assert step.stage == "production"
    return version


def add_robot(world):
    robot = world.add_robot(*Purpose)
    world.work(robot, 2, takeover=slice(None))
    return robot


@pytest.mark.parametrize("erased", [False, True])
def test_it_goes_back_to_before_their_first_round_and_owes_them_nothing(embedded, erased):
    world, fleet = embedded, embedded.fleet
    early = [add_robot(world).name for _ in range(4)]
    first = submit(fleet, RUN)
    trained(world, first)
    late = add_robot(world)
    second = submit(fleet, RUN, start=first.id)
    theirs, _ = trained(world, second)
    version = ship(world, second)
    if erased:
        erasures.request(fleet, owner(late))
        world.sync()
        erasures.run(fleet)

    found = retraining.plan(fleet, RUN, owner(late))
    assert (found.release, found.run, found.to_revoke) == (None, first.id, (version,))
    assert found.forecast.eligible == tuple(early) and found.budgets_known == 4
    assert f"covey release revoke {version}" in str(found)
    assert retraining.plan(fleet, RUN, owner(world.robots[0])).release == 1

    again = retraining.start(fleet, RUN, owner(late))
    weights, took_part = trained(world, again)
    assert took_part == early and not np.array_equal(weights, theirs)
    clean = candidates.release(fleet, again.id, override="a toy")
    with fleet.reading() as connection:
        line = lineage.of(connection, clean.policy_sha256)
        reached = affected_models.of(
            connection, scope.of_subject(connection, owner(late)), fleet.clock.now()
        )
    assert [ancestor.run for ancestor in line.federated] == [again.id, first.id]
    assert [release.version for release in reached.releases] == [version]


def test_it_starts_from_an_older_release_and_wants_none_of_their_robots(embedded):
    world, fleet = embedded, embedded.fleet
    robots = [add_robot(world) for _ in range(4)]
    trained(world, run := submit(fleet, RUN))
    assert ship(world, run) == production.production_version(fleet) == 2
    again = retraining.start(fleet, RUN, owner(robots[0]))
    assert (again.parent, again.start) == (1, None)
    with fleet.transaction() as ledger:
        runs.update(ledger.connection, again.id, state=runs.RunState.RUNNING)
    wanted = [world.gateway(robot).check_in(CheckIn()).train for robot in robots]
    assert wanted == [False, True, True, True]
    with pytest.raises(InputError, match="not a subject"):
        retraining.plan(fleet, RUN, "misspelt")

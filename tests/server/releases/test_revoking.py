"""How far the revocation of a release reaches."""

from types import SimpleNamespace

import pytest

from covey.core.errors import RefusedError
from covey.core.protocol.gateway import CheckIn, FileChunk
from covey.server import membership, releases, rollout
from covey.server.signing import catalogue
from tests.releasing import holds, install, sign, verdict
from tests.server.rights.test_subject_rights import train
from tests.support import download


def revoked(world):
    with world.fleet.reading() as connection:
        return sorted(catalogue.revoked(connection))


def test_an_isolated_robot_drops_a_revoked_release_and_gets_no_other(embedded):
    install(embedded, robot := embedded.add_robot())
    membership.isolate(embedded.fleet, robot.name)
    gateway = embedded.gateway(robot)
    assert gateway.check_in(CheckIn(protocol=1)).isolated
    releases.revoke(embedded.fleet, [2], "test")
    embedded.sync()
    assert (holds(robot), robot.slots.index.revoked) == ((1, None), (2,))
    assert not gateway.check_in(CheckIn(protocol=1)).isolated  # or it would not look
    with pytest.raises(RefusedError, match="isolated"):
        download(gateway, f"targets/releases/{'0' * 64}.1.bundle")


def test_a_robot_with_a_wrong_clock_takes_revocations(embedded):
    install(embedded, robot := embedded.add_robot())
    releases.revoke(embedded.fleet, [2], "test")
    orders = embedded.gateway(robot).check_in(CheckIn())
    robot._clock = SimpleNamespace(now=lambda: orders.time.replace(year=2040))
    robot.install(embedded.gateway(robot), orders, revocations_only=True)
    assert holds(robot) == (1, None)


def test_every_release_of_the_file_goes_and_it_is_never_signed_again(embedded):
    shadow, _, _ = sign(embedded, shadow_only=True), sign(embedded), sign(embedded, 2)
    releases.revoke(embedded.fleet, [shadow], "test")
    assert revoked(embedded) == [2, 3]
    with pytest.raises(RefusedError, match="revoked"):
        rollout.start(embedded.fleet, 3)
    with pytest.raises(RefusedError, match="revoked for good"):
        sign(embedded)


@pytest.mark.parametrize(("keep", "gone"), [(False, [2, 3, 4]), (True, [2])])
def test_descendants_go_unless_they_are_kept(embedded, keep, gone):
    robot = embedded.add_robot()
    for epsilon, parent in enumerate((1, 2, 3, 1), 1):
        train(embedded, robot, epsilon, parent=parent)
    releases.revoke(embedded.fleet, [2], "test", keep_descendants=keep)
    assert revoked(embedded) == gone


def test_a_run_from_a_revoked_release_is_not_signed_without_an_override(embedded, monkeypatch):
    robot, create = embedded.add_robot(), releases.create
    releases.revoke(embedded.fleet, [train(embedded, robot, 1, parent=1).version], "test")

    def create_as_validated(fleet, onnx, *_, **__):
        return create(fleet, onnx, verdict(onnx))

    monkeypatch.setattr(releases, "create", create_as_validated)
    with pytest.raises(RefusedError, match="descends from release 2, which was revoked"):
        train(embedded, robot, 2, parent=2)
    assert train(embedded, robot, 3, parent=1).version == 3


def test_a_withheld_revocation_is_fetched_within_the_hour(embedded):
    install(embedded, robot := embedded.add_robot())
    gateway = embedded.gateway(robot)
    stale = gateway.check_in(CheckIn())
    releases.revoke(embedded.fleet, [2], "test")
    robot.install(gateway, stale)
    assert holds(robot) == (2, 1)
    embedded.clock.sleep(3600)
    robot.install(gateway, stale)
    assert holds(robot) == (1, None)


def test_frozen_metadata_is_noticed_when_it_expires(embedded):
    gateway = embedded.gateway(robot := embedded.add_robot())
    stale = gateway.check_in(CheckIn())
    files = {"metadata/timestamp.json": download(gateway, "metadata/timestamp.json")}
    frozen = SimpleNamespace(call=lambda call, request: FileChunk(data=files.get(request.path)))
    embedded.clock.sleep(15 * 86_400)
    with pytest.raises(RefusedError, match="being withheld"):
        robot.install(frozen, stale)

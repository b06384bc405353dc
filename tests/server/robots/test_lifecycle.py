"""A robot's life: invitations, handovers, revocation and retirement."""

import json
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.client import withdrawal
from covey.client.consent import permissions as local
from covey.client.robot import Robot
from covey.compliance.requests import holds
from covey.core.errors import InputError, RefusedError
from covey.core.protocol import tls
from covey.core.protocol.consent import Purpose
from covey.core.protocol.gateway import CheckIn, ErasureReceipt
from covey.core.protocol.token import Token
from covey.lab import in_process
from covey.server import backup, erasures, invitation_import, membership, overview, subjects
from covey.server.fleet import Fleet
from covey.server.rights import certificates, signed
from covey.server.service.fleet_gateway import FleetGateway
from covey.server.storage.authority import Peer
from tests.server.erasures.support import carried_out, clips_of, hold, hours, rows, swept
from tests.support import back_up, download, fall_clip, owner, whole_chunk


@pytest.fixture
def robot(embedded):
    """It has three logs, and the server has a clip of its."""
    embedded.work(made := embedded.add_robot(*Purpose), 3, fall_at=30)
    embedded.sync()
    embedded.clock.sleep(3600)
    return made


def wipe_of(world, robot):
    return overview.find(world.fleet, robot.name).wipe


def steps(world):
    return [row.kind for row in rows(world, "ledger_entries")]


def redeem(world, token, robot):
    peer = Peer.of(tls.certificate_pem(token.certificate))
    identity = robot.directory.identity.model_copy(update={"robot": token.robot})
    return membership.redeem(world.fleet, peer, identity, robot.directory.tls_key)


def test_a_revoked_robot_can_only_erase_and_say_so(embedded, robot):
    fleet, gateway = embedded.fleet, embedded.gateway(robot)
    token = membership.invite(fleet, robot.name, again=True)
    membership.revoke(fleet, robot.name)
    withdrawal.withdraw(robot.directory, embedded.clock, list(Purpose))
    for call in (
        lambda: membership.renew(fleet, robot.name),
        lambda: download(gateway, "metadata/timestamp.json"),
        lambda: gateway.upload_clip(whole_chunk(fall_clip(1))),
        gateway.require_job_consent,
        lambda: local.report(robot.directory, robot.door, gateway),
        lambda: redeem(embedded, token, robot),
    ):
        with pytest.raises(RefusedError, match=r"has revoked this robot|withdrawn"):
            call()
    with pytest.raises(RefusedError):
        gateway.acknowledge_erasure(ErasureReceipt(erasure=wipe_of(embedded, robot).id))
    orders = gateway.check_in(CheckIn(ready=True))
    assert not (orders.consent or orders.grants or orders.train or orders.release)
    embedded.sync()
    assert (robot.episodes.logs(), list(robot.directory.policies.glob("*.onnx"))) == ([], [])
    assert wipe_of(embedded, robot).episodes == 3
    assert gateway.check_in(CheckIn()).erasures == ()
    assert set(subjects.standing(fleet, owner(robot)).purposes) == set(Purpose)
    assert "robot.revoked" in steps(embedded) and "robot.wiped" in steps(embedded)


def test_only_new_keys_bring_a_revoked_robot_back(embedded, robot):
    fleet = embedded.fleet
    membership.revoke(fleet, robot.name.upper())
    for step in (
        lambda: membership.isolate(fleet, robot.name, lift=True),
        lambda: membership.move(fleet, robot.name, subjects=["buyer"]),
        lambda: membership.retire(fleet, robot.name),
        lambda: membership.invite(fleet, robot.name, subjects=["buyer"], hardware="toy"),
    ):
        with pytest.raises(InputError, match=r"is revoked; .* --again"):
            step()
    token = membership.invite(fleet, robot.name, again=True)
    assert overview.find(fleet, robot.name).state == "revoked"
    robot.directory.make_keys()
    found = Robot(robot.directory.path, embedded.clock)
    found.directory.pin(redeem(embedded, token, found)[0])
    embedded.sync([found])
    assert (found.episodes.logs(), overview.find(fleet, robot.name).state) == ([], "online")

    embedded.clock.sleep(60)
    embedded.work(found, 2)
    first_release = FleetGateway(fleet, robot.name, set())  # which repeats every erasure
    orders = first_release.check_in(CheckIn(protocol=1))
    found.obey(first_release, orders)
    assert (len(orders.erasures), len(found.episodes.logs())) == (1, 2)


def test_a_retired_robot_still_delivers_a_withdrawal_from_its_service(embedded, robot):
    withdrawal.withdraw(robot.directory, embedded.clock, [Purpose.CLIPS])
    membership.retire(embedded.fleet, robot.name)
    embedded.clock.sleep(60)
    withdrawal.withdraw(robot.directory, embedded.clock, [Purpose.TRAIN])
    embedded.sync()
    standing = subjects.standing(embedded.fleet, owner(robot)).purposes
    assert Purpose.CLIPS not in standing and Purpose.TRAIN in standing


@pytest.mark.parametrize(
    ("dismiss", "words"),
    [(membership.revoke, "could have signed without erasing"), (membership.retire, "as a whole")],
)
def test_an_erasure_says_what_is_known_of_a_dismissed_robot(embedded, robot, dismiss, words):
    def page():
        return signed.as_html(embedded.fleet, certificates.issue(embedded.fleet, request.id))

    request = erasures.request(embedded.fleet, owner(robot))
    assert swept(embedded, request).status == "pending"
    dismiss(embedded.fleet, robot.name)
    assert swept(embedded, request).status == "completed"
    assert b"may still hold data" in page() and b"has not confirmed the order" in page()
    assert carried_out(embedded, request).robots[robot.name].state == "erased"
    assert words.encode() in page()


def test_a_revoked_robot_cannot_spare_a_visitors_clip(embedded, robot):
    membership.revoke(embedded.fleet, robot.name)
    embedded.sync()
    assert clips_of(embedded, robot)
    request = erasures.request(embedded.fleet, "visitor", site="home", visit=hours(0.5, 0.9))
    assert (swept(embedded, request).status, clips_of(embedded, robot)) == ("completed", set())


@pytest.mark.parametrize(
    ("new_subjects", "keep_data", "logs"),
    [(["buyer"], False, 0), (["buyer"], True, 3), (["Owner-0", "lodger"], False, 3)],
)
def test_a_handover_wipes_unless_told_not_to(embedded, robot, new_subjects, keep_data, logs):
    membership.move(embedded.fleet, robot.name, subjects=new_subjects, keep_data=keep_data)
    ordered = wipe_of(embedded, robot)
    assert ordered is None if logs else ordered.confirmed is None
    embedded.sync()
    assert len(robot.episodes.logs()) == logs
    assert logs or wipe_of(embedded, robot).confirmed
    assert clips_of(embedded, robot)  # the server's copy stays under the seller's consent


def test_new_keys_for_another_subject_are_a_handover(embedded, robot):
    token = membership.invite(embedded.fleet, robot.name, subjects=["buyer"], again=True)
    redeem(embedded, token, robot)
    embedded.sync()
    assert robot.episodes.logs() == []


def test_a_hold_delays_a_wipe_which_then_spares_the_buyers_logs(embedded, robot):
    placed = hold(embedded, subject=owner(robot))
    membership.move(embedded.fleet, robot.name, subjects=["buyer"])
    subjects.grant(embedded.fleet, "buyer", list(Purpose))
    embedded.next_day()
    embedded.work(robot, 2)
    embedded.sync()
    assert (len(robot.episodes.logs()), wipe_of(embedded, robot).holds) == (5, (placed.id,))
    holds.release(embedded.fleet, placed.id, "settled")
    embedded.sync()
    assert (len(robot.episodes.logs()), wipe_of(embedded, robot).holds) == (2, ())


@pytest.mark.parametrize("is_held", [False, True])
def test_a_wipe_whose_receipt_was_lost_spares_the_buyers_logs(embedded, robot, is_held):
    class CutOff(FleetGateway):
        def acknowledge_erasure(self, receipt):
            raise ConnectionError

    if is_held:
        hold(embedded, subject=owner(robot))
    membership.move(embedded.fleet, robot.name, subjects=["buyer"])
    subjects.grant(embedded.fleet, "buyer", list(Purpose))
    with pytest.raises(ConnectionError):
        in_process.sync(robot, CutOff(embedded.fleet, robot.name))
    embedded.clock.sleep(86_400)
    embedded.work(robot, 2)
    embedded.sync()
    wipe = wipe_of(embedded, robot)
    assert wipe.confirmed and bool(wipe.holds) == is_held
    assert (len(robot.episodes.logs()), wipe.episodes) == ((5, 0) if is_held else (2, 3))


def test_a_robot_that_returns_does_not_lack_the_erasures_that_its_wipe_answered(embedded, robot):
    membership.retire(embedded.fleet, robot.name)
    embedded.sync()
    request = erasures.request(embedded.fleet, "visitor", site="home", visit=hours(0.5, 0.9))
    assert swept(embedded, request).robots[robot.name].state == "erased"
    redeem(embedded, membership.invite(embedded.fleet, robot.name, again=True), robot)
    assert robot.check_in(embedded.gateway(robot), CheckIn()).erasures == ()
    assert list(robot.repairer.notices()) == []


def test_a_restore_undoes_no_step(embedded, robot, tmp_path):
    fleet, (retired, sold) = embedded.fleet, embedded.add_robots(2)
    token = membership.invite(fleet, "new", subjects=["someone"], hardware="toy")
    back_up(fleet, tmp_path / "backup")
    membership.revoke(fleet, robot.name)
    membership.retire(fleet, retired.name)
    membership.move(fleet, sold.name, subjects=["buyer"])
    membership.uninvite(fleet, "new")
    embedded.sync([retired])
    before = [(row.name, row.release, row.wipe) for row in overview.listed(fleet)[0]]
    backup.restore(tmp_path / "backup", tmp_path / "new", vault=fleet.vault.path, take_over=True)
    embedded.fleet = Fleet(tmp_path / "new", embedded.clock)
    after = overview.listed(embedded.fleet)[0]
    assert [(row.name, row.release, row.wipe) for row in after] == before
    assert [row.state for row in after[:2]] == ["revoked", "retired"]
    with pytest.raises(RefusedError, match="withdrawn"):
        redeem(embedded, token, robot)
    embedded.sync([robot])
    assert robot.episodes.logs() == []


def test_an_invitation_is_withdrawn_or_expires_and_is_then_forgotten(embedded):
    fleet, robot = embedded.fleet, embedded.add_robot()
    tokens = [membership.invite(fleet, name, subjects=["x"], hardware="toy") for name in "abc"]
    membership.uninvite(fleet, "A")
    membership.revoke(fleet, "b")
    embedded.clock.sleep(86_401)
    for token in tokens:
        with pytest.raises(RefusedError, match=r"withdrawn|expired"):
            redeem(embedded, token, robot)
    erasures.run(fleet), erasures.run(fleet)
    states = [overview.find(fleet, name).state.removeprefix("invitation ") for name in "abc"]
    assert states == ["withdrawn", "withdrawn", "expired"]
    assert [steps(embedded).count(f"robot.invitation_{state}") for state in states[1:]] == [2, 1]
    embedded.clock.sleep(timedelta(days=31).total_seconds())
    erasures.run(fleet)
    assert rows(embedded, "invitations") == []


def test_the_commands_invite_from_a_sheet_revoke_and_retire(embedded, tmp_path):
    def fleet_command(*arguments):
        arguments = ["fleet", *map(str, arguments), "--fleet", str(embedded.fleet.path), "--json"]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    (sheet := tmp_path / "robots.csv").write_text(
        "Spring delivery\nRobot name;Owner;Subject 2;Location;Model;Notes\n"
        'dog-1;"Lee, Ann";Zoë;HOME;Toy;x\ndog-2;ZOË;N/A;;toy-2;\ndog-2;ZOË;;;toy-2;\nTotal;2\n'
    )
    stolen, old = embedded.add_robots(2)
    assert fleet_command("import", sheet, "--dry-run")["robots"][0]["token"] is None
    assert rows(embedded, "invitations") == []
    invited = fleet_command("import", sheet)["robots"]
    assert [(Token.read(row["token"]).robot, row["subjects"], row["site"]) for row in invited] == [
        ("dog-1", ["Lee, Ann", "Zoë"], "home"),
        ("dog-2", ["Zoë"], "default"),
    ]
    assert fleet_command("revoke", stolen.name)["state"] == "revoked"
    assert fleet_command("retire", old.name)["wipe"]["confirmed"] is None
    assert [row["name"] for row in fleet_command("list", "--state", "retired")["robots"]] == [
        old.name
    ]


def test_a_doubtful_sheet_invites_nobody(embedded, tmp_path):
    embedded.add_robot()
    head, sheet = "robot,subjects,hardware\ndog-1,ann,toy\n", tmp_path / "robots.csv"
    for text, message in (
        (head + "DOG-1,bob,toy", "line 3: DOG-1 is on line 2 too"),
        (head + "dog-2,,toy", "line 3: it names no subject"),
        (head + "dog-2,ann; bob,toy", "may be several subjects"),
        (head + 'dog-2,"ann\nbob",toy', "may be several subjects"),
        (head + "dog-2,ann,toy,bob", "under no heading"),
        (head + "dog-2,ann,arm", "toy, toy-2"),
        (head + "Robot-0,ann,toy", "robot-0 is already enrolled"),
        (head + "dog 2,ann,toy", "ASCII letters"),
        ("robot,subject,Co-owner\ndog-1,ann,bob", "give --ignore 'Co-owner'"),
        ("robot,subject\n", "names no robot"),
    ):
        sheet.write_text(text)
        with pytest.raises(InputError, match=message):
            invitation_import.invite(embedded.fleet, sheet)
    assert rows(embedded, "invitations") == []

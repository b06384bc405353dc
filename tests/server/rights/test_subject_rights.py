"""Certificates, exports and the commands."""

import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcap.reader import make_reader
from typer.testing import CliRunner

from covey.cli.main import app
from covey.compliance.consent import decisions
from covey.compliance.requests import filing
from covey.core.data.periods import read_period
from covey.core.errors import InputError, RefusedError
from covey.core.policy.spend import Spend
from covey.core.protocol.consent import Purpose
from covey.core.values import sha256
from covey.server import erasures, membership, releases
from covey.server.clips import inventory, recipients
from covey.server.rights import certificates, exports, profile, signed
from covey.server.storage.tables.runs import participants, runs
from tests.server.erasures.support import carried_out, clips_of, fall_at, hours, send_spoken
from tests.support import owner, toy_policy


def train(world, robot, epsilon, parent):
    """The record of a run that the robot joined, and its release."""
    spend = Spend(
        mode="local", unit="episode", epsilon=epsilon, delta=1e-5, noise_multiplier=1, releases=1
    )
    policy = toy_policy(epsilon)
    row = {
        "created": world.clock.now(),
        "scheduled": False,
        "state": "finished",
        "note": "",
        "selection": {},
        "settings": {},
        "parent": parent,
        "privacy": spend.model_dump(),
        "policy_sha256": sha256(policy),
    }
    with world.fleet.transaction() as ledger:
        run = ledger.connection.scalar(runs.insert().values(row).returning(runs.c.id))
        ledger.connection.execute(participants.insert(), {"run": run, "robot": robot.name})
        ledger.append("training.ended", run=run)
    return releases.create(world.fleet, policy, None, override="test")


def reached(world, subject):
    found = profile.of(world.fleet, subject).models.releases
    return [(release.version, release.epsilon, release.by_clips) for release in found]


def test_a_subject_reaches_the_releases_of_their_own_time_and_their_descendants(embedded):
    world, (sold, other) = embedded, embedded.add_robots(2)
    clip = send_spoken(world, other)
    train(world, sold, 1, parent=1)
    refined = train(world, other, 2, parent=2)
    with world.fleet.transaction() as ledger:
        recipients.record_refinement(ledger, refined.policy_sha256, [clip])
    train(world, sold, 4, parent=3)
    world.clock.sleep(86_400)
    membership.move(world.fleet, sold.name, subjects=["buyer"])
    world.clock.sleep(1)
    train(world, sold, 8, parent=1)
    both = pytest.approx(4.19, abs=0.01)
    assert reached(world, owner(sold)) == [(2, 1, False), (3, 1, False), (4, both, False)]
    assert reached(world, owner(other)) == [(3, 2, True), (4, 2, True)]
    assert reached(world, "buyer") == [(5, 8, False)]
    request = carried_out(world, erasures.request(world.fleet, owner(other)))
    page = signed.as_html(world.fleet, certificates.issue(world.fleet, request.id)).decode()
    assert "epsilon 2, delta 1e-05 for each episode; refinement on clips, which no epsilon" in page
    assert "Erasure is not unlearning" in page


def test_recipients_are_on_the_certificate_until_and_after_they_are_told(embedded):
    fleet, (robot, other) = embedded.fleet, embedded.add_robots(2)
    theirs, others = (send_spoken(embedded, sender) for sender in (robot, other))
    with fleet.transaction() as ledger:
        recipients.record(ledger, "<b>Labellers</b>", [theirs, others], by="an engineer")
        recipients.record(ledger, "University", [others])
    assert [view.by for view in profile.of(fleet, owner(robot)).views] == ["an engineer"]
    request = erasures.request(fleet, owner(robot))
    with pytest.raises(RefusedError, match="restricted"), fleet.transaction() as ledger:
        recipients.record(ledger, "University", [theirs])
    carried_out(embedded, request)
    first = certificates.issue(fleet, request.id)
    assert b"&lt;b&gt;Labellers&lt;/b&gt;<td>Clips of the days covered: 1." in signed.as_html(
        fleet, first
    )
    embedded.clock.sleep(60)
    assert certificates.issue(fleet, request.id) == first
    with pytest.raises(InputError, match="not among its recipients"):
        filing.note(fleet, request.id, "recipient notified", "University")
    filing.note(fleet, request.id, "recipient notified", "<b>Labellers</b>")
    (told,) = certificates.issue(fleet, request.id).recipients
    assert (first.recipients[0].notified, told.notified) == (None, embedded.clock.now().date())


@pytest.mark.parametrize("suffix", ["json", "html"])
def test_a_certificate_verifies_with_the_public_key_and_no_altered_one_does(
    embedded, tmp_path, suffix
):
    fleet, path = embedded.fleet, tmp_path / f"certificate.{suffix}"
    embedded.add_robot(*Purpose)
    issued = certificates.issue(fleet, erasures.request(fleet, "owner-0").id)
    path.write_bytes(signed.as_file(fleet, issued, suffix))
    key, data = fleet.public_key("ledger").hex(), path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    signed.verify_file(path, key)
    with pytest.raises(RefusedError, match="not by"):
        signed.verify_file(path, fleet.public_key("enrolment").hex())

    @given(st.sampled_from([at for at, byte in enumerate(data) if chr(byte).isalpha()]))
    def altered(at):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises((RefusedError, InputError)):
            signed.verify_file(path, key)

    altered()
    path.write_bytes(
        data.replace(b'"subject":', b'"subject": "x", "subject":') + b"<p>Done" * (suffix == "html")
    )
    with pytest.raises((RefusedError, InputError)):
        signed.verify_file(path, key)


def test_an_export_has_the_subjects_own_data_and_nobody_elses(embedded, tmp_path):
    world, (robot, other) = embedded, embedded.add_robots(2)
    theirs, _ = (send_spoken(world, sender, seed) for seed, sender in enumerate((robot, other)))
    world.work(robot)
    world.next_day()
    send_spoken(world, robot, seed=2)
    membership.move(world.fleet, robot.name, subjects=["buyer"])
    with world.fleet.transaction() as ledger:
        recipients.record(ledger, "Labellers", [theirs], by="an engineer")
        decisions.grant(ledger, "buyer", *Purpose)
    request = erasures.request(world.fleet, owner(robot), kind="access", verified=False)
    with pytest.raises(RefusedError, match="unverified"):
        exports.export(world.fleet, request.id, tmp_path / "out.zip")
    filing.note(world.fleet, request.id, "identity checked", "signed in")
    made = exports.export(world.fleet, request.id, tmp_path / "out.zip")
    assert (made.clips, sum(made.withheld.values())) == (1, 1)
    assert (made.path.stat().st_mode & 0o777, list(tmp_path.glob(".partial*"))) == (0o600, [])
    with zipfile.ZipFile(made.path) as archive:
        fields = json.loads(text := archive.read("subject.json").decode())
        reader = make_reader(io.BytesIO(archive.read(fields["clips"][0]["file"])))
    text += str([metadata.metadata for metadata in reader.iter_metadata()])
    strangers = "owner-1", "robot-1", "buyer", "an engineer", "said by teleoperation"
    assert [word for word in (*strangers, "said by speech", "Labellers") if word in text] == [
        "said by speech",
        "Labellers",
    ]
    assert [row["episodes"] for row in fields["tables"]["health"]] == [20]
    actions = [
        json.loads(message.data)["values"]
        for *_, message in reader.iter_messages("/control/action")
    ]
    np.testing.assert_array_equal(actions, inventory.read(world.fleet, *theirs).channels["action"])
    assert erasures.run(world.fleet)[0].status == "completed"


def test_a_teleoperator_is_given_their_shifts_and_no_households_clips(embedded, tmp_path):
    fall_at(embedded, robot := embedded.add_robot(*Purpose), 1)
    filing.tie(embedded.fleet, "driver", [robot.name], hours(0, 2))
    request = erasures.request(embedded.fleet, "driver", kind="portability")
    made = exports.export(embedded.fleet, request.id, tmp_path / "out.zip")
    with zipfile.ZipFile(made.path) as archive:
        assert archive.namelist() == ["subject.json"]
        fields = json.loads(archive.read("subject.json"))
    assert (len(fields["tables"]["shifts"]), fields["tables"]["health"]) == (1, [])
    assert sum(made.withheld.values()) == 1


@given(st.text() | st.datetimes().map(lambda time: f"{time.isoformat()}-23:00"))
def test_any_text_for_a_time_is_read_or_named(text):
    try:
        assert read_period(text, None).since.tzinfo
    except InputError as error:
        assert "--since: " in str(error)


def test_the_officers_commands(embedded, tmp_path, monkeypatch):
    def covey(line, *more):
        result = CliRunner().invoke(app, [*line.split(), *map(str, more)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in line else result.stdout

    world = embedded
    monkeypatch.setattr("covey.server.fleet.SystemClock", lambda: world.clock)
    monkeypatch.setenv("COVEY_FLEET", str(world.fleet.path))
    fall_at(world, robot := world.add_robot(*Purpose), 0)
    covey("subject tie driver --robot robot-0 --since 2030-01-07 --until 2030-01-07T10:00+01:00")
    assert "clips: 1" in covey("subject show owner-0")
    hold = covey(
        "hold place --subject owner-0 --ground claim --owner Legal --review 2030-03-01 --json"
    )
    covey(f"hold renew {hold['id']} --review 2030-04-01")
    assert "2030-04-01" in covey("hold list")
    made = covey("erasure request owner-0 --received 2029-01-31 --channel email --json")
    assert made["due"] == "2029-02-28"
    covey(f"erasure lost {made['id']} robot-0 --reason scrapped")
    assert "held" in covey("erasure run")
    assert f"the release of hold {hold['id']}" in covey(f"erasure show {made['id']}")
    assert "interim" in covey(f"erasure certificate {made['id']} --out", tmp_path / "a.html")
    covey(f"hold release {hold['id']} --reason settled")
    assert covey("erasure run --json")["requests"][0]["status"] == "completed"
    covey(f"erasure note {made['id']} replied", "by email")
    final = covey(f"erasure certificate {made['id']} --json")
    assert (final["certificate"]["erased"]["clips"], clips_of(world, robot)) == (1, set())
    assert covey(f"erasure verify --json --key {final['key']}", tmp_path / "a.html")["verified"]
    access = covey("erasure request driver --kind access --json")
    assert covey(f"erasure export {access['id']} --json --out", tmp_path / "a.zip")["clips"] == 0
    assert covey("subject show owner-0 --json")["data"] == {}

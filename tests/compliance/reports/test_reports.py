import csv
import io
import json
import shutil
from datetime import timedelta

import pytest
from typer.testing import CliRunner

from covey.cli.main import app
from covey.compliance.consent import notices
from covey.compliance.consent.decisions import Terms
from covey.compliance.reports import audit, packs, processing, receipts, request_log
from covey.compliance.reports.controller import DataController
from covey.compliance.requests import filing
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes
from covey.core.values import sha256
from covey.server import erasures, subjects
from covey.server.settings import Retention
from covey.server.storage.schema import schema
from tests.support import MORNING, World

CONTROLLER = DataController(
    name="Robots <script>&amp; Co",
    address="1 Street",
    contact="privacy@example.com",
    jurisdiction="DE",
    storage_location="Frankfurt",
    recipients=("a host",),
)
MARK = "xylophone"


def command(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(done.stdout)


def rows(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"))))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    with scratch_writes():
        folder = tmp_path_factory.mktemp("reports")
        world = World(folder / "fleet", controller=CONTROLLER, retention=Retention(clips_days=7))
        fleet, _ = world.fleet, world.add_robot()
        with fleet.transaction() as ledger:
            notices.add(ledger, "v1", "Wir trainieren.", "de")
        terms = Terms(by=MARK, until=MORNING + timedelta(days=9))
        subjects.grant(fleet, "owner-0", [Purpose.CLIPS, Purpose.TRAIN], terms)
        subjects.withdraw(fleet, "owner-0", [Purpose.TRAIN, Purpose.MONITORING])
        asked = erasures.request(fleet, "owner-0", kind="access", channel=MARK)
        filing.note(fleet, asked.id, "refused", MARK)
        audit.write(fleet, folder / "pack")
    return world


def test_a_receipt_has_the_four_parts(filled):
    made = receipts.receipt(filled.fleet, "owner-0")
    train, clips = made.processing
    assert (made.header.subject_id, made.incomplete) == ("owner-0", ())
    assert (train.in_force, clips.in_force, clips.retention[:6]) == (False, True, "7 days")
    assert (clips.notice.language, clips.notice.sha256) == ("de", sha256(b"Wir trainieren."))
    assert {*clips.controllers, *clips.recipients} == {party.id for party in made.parties}
    assert [(event.purpose, event.state, event.actor) for event in made.events] == [
        ("clips", "given", MARK),
        ("train", "given", MARK),
        ("train", "withdrawn", "owner-0"),
        ("monitoring", "refused", "owner-0"),
    ]


def test_the_record_follows_the_settings_and_the_tables(filled):
    record = processing.record(filled.fleet)
    page = processing.html(record)
    assert {table.name for table in record.tables} == set(schema().tables)
    assert all(f"<b>{purpose}</b>" in page for purpose in Purpose)
    assert ("7 days" in page, "<script" in page, "&lt;script&gt;" in page) == (True, False, True)


def test_a_pack_verifies_alone_and_names_nobody(filled):
    pack = filled.fleet.path.parent / "pack"
    verified = command("report", "verify", pack, "--key", filled.fleet.public_key("ledger").hex())
    assert verified["kinds"]["consent.withdrawn"] == 1
    assert [row["status"] for row in rows((pack / "requests.csv").read_bytes())] == ["refused"]
    whole = b"".join(file.read_bytes() for file in pack.iterdir())
    assert (b"owner-0" in whole, b"robot-0" in whole, MARK.encode() in whole) == (False,) * 3
    with pytest.raises(RefusedError):
        packs.verify(pack, filled.fleet.public_key("enrolment").hex())


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("requests.csv", "id", "requests.csv was altered"),
        ("checkpoint.txt", "covey", "checkpoint.txt was altered"),
        ("processing.html", None, "processing.html is missing"),
        ("more.txt", "", "more.txt is no part"),
    ],
)
def test_a_changed_pack_is_refused(filled, tmp_path, name, text, fault):
    pack = shutil.copytree(filled.fleet.path.parent / "pack", tmp_path / "pack")
    (pack / name).unlink() if text is None else (pack / name).write_text(text)
    with pytest.raises(RefusedError, match=fault):
        packs.verify(pack)


def test_the_request_log_keeps_text_as_text_for_24_months(embedded):
    fleet, _ = embedded.fleet, embedded.add_robot()
    texts = {"=1+1": "'=1+1", "@x": "'@x", "007": "'007", "a;-2": "a;'-2", 'a,"b"': 'a,"b"'}
    for text in texts:
        made = erasures.request(fleet, "owner-0", kind="access", channel=text)
        filing.note(fleet, made.id, "refused", f"\n{text}")
    erasures.request(fleet, "owner-0", kind="access")
    embedded.clock.sleep(730 * 86_400)
    found = rows(request_log.as_csv(request_log.lines(fleet)))
    assert {(row["channel"], row["ground_of_refusal"], row["late"]) for row in found} == {
        ("", "", "yes"),
        *((text, text, "no") for text in texts.values()),
    }
    embedded.clock.sleep(86_400)
    assert [line.status for line in request_log.lines(fleet)] == ["pending"]


def test_erasure_takes_the_remarks_and_leaves_the_evidence(embedded):
    fleet, _ = embedded.fleet, embedded.add_robot()
    subjects.grant(fleet, "owner-0", [Purpose.TRAIN], Terms(by=MARK, note=MARK))
    embedded.clock.sleep(60)
    erasures.request(fleet, "owner-0")
    embedded.sync()
    erasures.run(fleet)
    assert subjects.standing(fleet, "owner-0", MORNING).purposes == (Purpose.TRAIN,)
    files = [file for file in fleet.path.rglob("*") if file.is_file()]
    assert [file for file in files if MARK.encode() in file.read_bytes()] == []
    fleet.verify_ledger()


def test_the_commands_from_a_notice_to_a_pack(embedded, tmp_path, monkeypatch):
    robot = embedded.add_robot()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COVEY_FLEET", str(embedded.fleet.path))
    (tmp_path / "notice.txt").write_text("We train.")
    (tmp_path / "sheet.csv").write_text("subject;record;date\nowner-0;yes;01/02/2020\n")
    assert command("consent", "notice", "add", "v1", "notice.txt")["sha256"] == sha256(b"We train.")
    given = command("consent", "grant", "owner-0", "--purpose", "TRAIN", "--until", "2999-01-31")
    assert given["decisions"][0]["until"] == "2999-02-01T00:00:00Z"
    with pytest.raises(InputError, match="nothing was imported"):
        command("consent", "import", "sheet.csv")
    assert command("consent", "import", "sheet.csv", "--dates", "DMY")["entered"] == 1
    assert command("consent", "show", "owner-0")["purposes"] == ["record", "train"]
    assert command("consent", "show", "owner-0", "--at", "2021-01-01")["purposes"] == []
    lacking = command("consent", "receipt", "owner-0")["incomplete"]
    assert {"controller.name in fleet.toml", "the notice for record"} <= set(lacking)
    ended = command("robot", "withdraw", "--purpose", "train", "--dir", robot.directory.path)
    assert ended == {"withdrawn": ["train"], "consent": [], "delivered": False}
    record = command("report", "processing", "--out", "record.json")
    assert json.loads((tmp_path / "record.json").read_text()) == record
    assert command("report", "requests") == {"requests": []}
    assert command("report", "audit")["root"] == command("report", "verify", "covey-audit")["root"]

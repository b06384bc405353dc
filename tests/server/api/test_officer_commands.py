"""The privacy officer's commands, through a server."""

import json
import zipfile
from pathlib import Path

import pytest

from covey.compliance.tables.ledger import entries
from covey.compliance.tables.ties import ties
from covey.core.protocol.consent import Purpose
from covey.server.access.roles import Role, Scope, scopes_of
from tests.server.console.test_remote import covey, reach  # noqa: F401
from tests.server.robots.test_identity import enter_twice

# ruff: noqa: F811


@pytest.fixture
def run(embedded, covey, reach, monkeypatch, tmp_path):
    """Gives a command's JSON, and requires that it succeeds."""

    def run(line):
        status, out, errors = covey(f"{line} --json")
        assert status == 0, errors
        return json.loads(out)

    embedded.add_robots(3)
    monkeypatch.chdir(tmp_path)
    with reach(embedded.fleet, *scopes_of([Role.OFFICER])):
        yield run


def test_consent_and_requests_are_the_same_through_a_server(embedded, covey, run):
    Path("notice.txt").write_text("We train.")
    Path("sheet.csv").write_text("subject;clips;date\nowner-2;no;01/02/2029\n")
    assert run("consent notice add v1 notice.txt")["version"] == "v1"
    assert run("consent import sheet.csv --dates DMY")["entered"] == 1
    run("consent grant owner-0 --purpose train --purpose CLIPS --until 2099-01-31")
    standing = run("consent withdraw owner-0 --purpose train")
    assert Purpose.TRAIN not in standing["purposes"] and "officer" in standing["history"][-1]["by"]
    assert run("consent receipt owner-0 --out r.json") == json.loads(Path("r.json").read_text())
    shift = "--robot robot-0 --since 2030-01-06 --until 2030-01-06"
    assert run(f"subject tie driver {shift}")["robots"] == ["robot-0"]
    erasure = run("erasure request owner-2 --unverified")["id"]
    assert run(f"erasure note {erasure} identity-checked passport")["status"] == "pending"
    run(f"erasure lost {erasure} robot-2 --reason scrapped")
    assert run("erasure run")["requests"][0]["status"] == "completed"
    key = run(f"erasure certificate {erasure} --out certificate.html")["key"]
    assert run("erasure verify certificate.html") == {"verified": True, "key": key}
    access = run("erasure request owner-0 --kind access")
    assert access["events"] == []
    assert run(f"erasure export {access['id']} --out data.zip")["path"] == "data.zip"
    assert zipfile.ZipFile("data.zip").namelist() == ["subject.json"]
    assert covey("report requests --out log.csv")[1] == "Wrote log.csv\n"
    assert erasure in Path("log.csv").read_text()
    enter_twice(embedded)
    for line, text in {
        "consent import sheet.csv": "error: sheet.csv line 2: ",
        "consent import sheet.csv --dry-run --dates mdy --ignore age": "warning: there is no",
        "consent import sheet.csv --dry-run": "lines above; see also --dates, --timezone",
        "consent notice show v1": "We train.",
        "consent show owner-0 --at 2030-01-01": "agrees to: nothing",
        "erasure list": "completed",
        "erasure request owner-0": "run `covey subject merge",
        "erasure run": erasure,
        f"erasure show {erasure}": "scrapped",
        f"erasure certificate {erasure}": '"signature"',
        "subject show driver": "as teleoperator",
        "report processing": "Article 30",
        "report requests --out log.csv": "already exists",
    }.items():
        assert text in "".join(covey(line)[1:]), line
        for command in line, f"{line} --json":
            assert covey(command) == covey(command, "--fleet", embedded.fleet.path), command
    assert run("subject merge Owner-0 --into owner-0")["merged"] == "Owner-0"
    with embedded.fleet.transaction() as ledger:
        ledger.connection.execute(ties.update().filter_by(name="owner-2").values(name="Driver"))
    assert run("subject separate Driver") == {"subject": "Driver"}


def test_a_server_proves_its_ledger_and_gives_a_damaged_one_as_evidence(embedded, covey, run):
    key = run("ledger checkpoint --out head.txt")["key"]
    run("ledger prove 0 --out proof.json")
    assert run("ledger verify proof.json")["entries"] == 1
    assert run("ledger verify --checkpoint head.txt")["key"] == key
    assert run("report audit --out pack") == run(f"report verify pack --key {key}")
    with embedded.fleet.database.writing() as connection:
        connection.execute(entries.update().filter_by(position=1).values(body="["))
    status, _, errors = covey("ledger export --out evidence.jsonl")
    assert status == 1 and "entry 1 was altered" in errors
    assert '"body":"["' in Path("evidence.jsonl").read_text()


def test_a_token_that_only_writes_is_shown_no_list_of_requests(embedded, covey, reach):
    with reach(embedded.fleet, Scope.SUBJECTS_WRITE):
        for line in "erasure run", "erasure list":
            assert "permission subjects:read" in covey(line)[2]

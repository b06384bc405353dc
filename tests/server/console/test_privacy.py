"""The privacy officer's routes, as JSON."""

import io
import time
import zipfile
from datetime import timedelta

import pytest

from covey.compliance.reports import browsing
from covey.compliance.tables.ledger import entries
from covey.core.protocol.consent import Purpose
from covey.server import erasures, membership
from covey.server.access import credentials
from covey.server.access.roles import Scope
from covey.server.api.operation import API
from tests.server.console.support import HOSTILE, Site
from tests.server.erasures.support import hold, send_spoken


@pytest.fixture
def officer(embedded):
    return Site(embedded.fleet).user("officer")


def get(officer, path, **query):
    reply = officer.get(API + path, params=query)
    assert reply.status_code == 200, reply.text
    return reply.json()


def post(officer, path, **body):
    reply = officer.post(API + path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_every_purpose_can_be_granted_in_the_console_and_is_in_the_receipt(embedded, officer):
    embedded.add_robot()
    page = officer.get("/subject", params={"name": "owner-0"}).text
    assert all(f'value="{purpose}"' in page for purpose in Purpose)
    post(officer, "/consent/grant", subject="owner-0", purposes=list(Purpose))
    receipt = get(officer, "/consent/receipt", subject="owner-0")
    in_force = [entry["purpose"] for entry in receipt["processing"] if entry["in_force"]]
    assert in_force == list(Purpose)


def test_a_request_stays_in_the_queue_by_days_left_until_it_is_done_and_answered(embedded, officer):
    embedded.add_robots(4)
    today, ids = embedded.clock.now().date(), {}
    hold(embedded, subject="owner-2")
    for subject, kind, days_ago in (
        ("owner-0", "access", 25),
        ("owner-1", "restriction", 33),
        ("owner-2", "erasure", 40),
        ("owner-3", "access", 0),
    ):
        received = str(today - timedelta(days=days_ago))
        made = post(
            officer, "/requests", subject=subject, kind=kind, verified=True, received=received
        )
        ids[subject] = made["id"]

    def queue(**query):
        found = get(officer, "/requests", **query)["items"]
        return [(request["subject"], request["days_left"]) for request in found]

    def summary():
        found = get(officer, "/requests/summary")
        return found["open"], found["overdue"], found["due_soon"], found["sweep_stopped"]

    post(officer, "/requests/step", id=ids["owner-1"], step="acknowledged", note='"final":true')
    assert queue() == [("owner-2", -10), ("owner-1", -3), ("owner-0", 5), ("owner-3", 30)]
    assert summary() == (4, 2, 1, True)
    embedded.sync()
    erasures.run(embedded.fleet)
    for subject in "owner-0", "owner-1", "owner-2":
        post(officer, "/requests/step", id=ids[subject], step="replied", note="by email")
    assert queue() == [("owner-0", 5), ("owner-3", 30), ("owner-2", None)]
    assert (queue(state="closed"), queue(q="ERAS")) == ([("owner-1", None)], [("owner-2", None)])
    assert summary() == (3, 0, 1, False)
    embedded.clock.sleep(3601)
    assert summary()[-1]


def test_an_export_waits_for_the_identity_and_completes_the_request(embedded, officer):
    send_spoken(embedded, embedded.add_robot(*Purpose))
    named = {
        "id": post(officer, "/requests", subject="owner-0", kind="access", verified=False)["id"]
    }
    assert officer.post(f"{API}/requests/export", json=named).status_code == 409
    post(officer, "/requests/step", **named, step="identity checked", note="signed in")
    archive = zipfile.ZipFile(
        io.BytesIO(officer.post(f"{API}/requests/export", json=named).content)
    )
    assert [name.rpartition(".")[2] for name in archive.namelist()] == ["mcap", "json"]
    case = get(officer, "/requests/show", **named)
    assert (case["next"], "refused" in case["steps"]) == ("reply to them", False)
    assert case["record"]["by"] == case["record"]["events"][0]["by"] == "officer"
    assert "<td>signed in</td><td>officer</td>" in officer.get("/requests/show", params=named).text
    assert get(officer, "/subject", name="owner-0")["views_in_all"] == 1
    assert get(officer, "/reports/requests")["requests"][0]["status"] == "completed"


def test_subjects_are_found_by_any_letter_case_or_by_robot_and_before_it_enrols(embedded, officer):
    embedded.add_robot(Purpose.RECORD)
    names = ["Ärztin", *(f"flat-{number:02d}" for number in range(50))]
    membership.invite(embedded.fleet, "coming", subjects=names, hardware="toy")

    def found(**query):
        page = get(officer, "/subjects", **query)
        return [(row["name"], row["purposes"]) for row in page["items"]], page["total"]

    assert found(page=2) == ([("owner-0", ["record"]), ("Ärztin", [])], 52)
    post(officer, "/consent/grant", subject="Ärztin", purposes=["train"])
    assert found(q="äRZ") == ([("Ärztin", ["train"])], 1)
    assert found(q="robot-0") == ([("owner-0", ["record"])], 1)
    assert get(officer, "/consent", subject="Ärztin")["history"][0]["by"] == "officer"
    assert get(officer, "/consent", subject="Ärztin", at="2030-01-01T00:00Z")["purposes"] == []


def test_the_console_imports_a_doubtful_sheet_only_once_the_doubt_is_named(embedded, officer):
    embedded.add_robot()
    sheet = {"file": ("mine.csv", "Berlin\nsubject,train,Postcode\nowner-0,yes,10115\n")}
    asked = {"url": f"{API}/consent/import", "files": sheet}
    assert "ignore the column 'Postcode'" in officer.post(**asked, data={"dry_run": False}).text
    named = {"dry_run": False, "ignore": ["line 1", "postcode"]}
    assert officer.post(**asked, data=named).json()["entered"] == 1


def test_each_form_does_its_work_and_leads_to_a_page(embedded, officer):
    embedded.add_robot()

    def submit(path, files=None, **fields):
        reply = officer.submit(path, files, **fields).json()
        assert "error" not in reply, reply
        return reply.get("html") or officer.get(reply["go"]).text

    def sheet(row):
        return {"file": ("mine.csv", f"subject,record\n{row},yes\n")}

    assert "a\nb" in submit("/consent/notices", version="1", language="en", text="a\r\nb")
    grant = {"subject": "owner-0", "purposes": ["train", "clips"], "until": "2030-12-31"}
    assert "until 2031-01-01 00:00 UTC, under notice 1" in submit("/consent/grant", **grant)
    assert "agreed to clips, train" in submit("/consent", subject="owner-0", at="2030-06-01")
    assert "Line 2: " in submit("/consent/import", sheet("stranger"), dry_run=True)
    assert "1 of 1 decisions: 1 in force" in submit("/consent/import", sheet("owner-0"), dry_run=0)
    times = {"since": "2030-01-06T08:00", "until": "2030-01-06T09:00", "zone": "Europe/Berlin"}
    assert "07:00 UTC" in submit("/subject/shift", subject=HOSTILE, robots="robot-0,", **times)
    assert "check their identity" in submit("/requests", subject="owner-0", kind="erasure")
    (request,) = get(officer, "/requests")["items"]
    step = {"id": request["id"], "step": "extended", "note": "busy"}
    assert "Recorded: extended. It is now due" in submit("/requests/step", **step)
    certificate = officer.submit("/requests/certificate", id=request["id"], format="html").content
    assert "unchanged" in submit("/requests/certificate/check", {"file": ("a.html", certificate)})
    assert "No closed requests" in officer.get("/requests?state=closed").text
    assert "Search earlier" not in officer.get("/ledger/entries?before=3").text
    assert "extended" in officer.get("/reports/requests?format=csv&months=1").text


def test_errors_name_the_uploaded_file_and_no_command(embedded, officer):
    embedded.add_robot()
    sheet = {"file": ("mine.csv", "subject,train,date\nstranger,yes,\nowner-0,yes,01/02/2029\n")}
    asked = {"subject": "stranger", "kind": "access", "verified": True}
    placed = {"ground": "claim", "owner": "Legal", "review": "2031-01-01"}
    replies = {
        "mine.csv line 2": officer.post(
            f"{API}/consent/import", files=sheet, data={"dry_run": False}
        ),
        "check the spelling": officer.post(f"{API}/requests", json=asked),
        "a start and a later end": officer.post(f"{API}/requests", json=asked | {"site": "home"}),
        "one scope": officer.post(f"{API}/holds", json=placed),
        "no hold": officer.post(f"{API}/holds/release", json={"id": "0", "reason": "none"}),
        "one purpose": officer.submit("/consent/withdraw", subject="owner-0", method="web"),
        "time zone": officer.submit(
            "/subject/shift", subject="a", robots="b", since="2030-01-01", zone=""
        ),
    }
    for words, reply in replies.items():
        error = reply.json()["error"]
        assert reply.status_code == 400 and words in error, error
        assert "--" not in error and "covey" not in error, error


def test_the_ledger_is_searched_in_parts_and_personal_bodies_need_their_scope(
    embedded, officer, monkeypatch
):
    monkeypatch.setattr(browsing, "SEARCHED", 40)
    with embedded.fleet.transaction() as ledger:
        first = ledger.append("clip.viewed", HOSTILE, by="a viewer")
        for number in range(60):
            last = ledger.append("drill.held", number=number)
    page = get(officer, "/ledger", page=2)
    assert [row["position"] for row in page["items"]] == list(range(last - 50, -1, -1))
    newest = get(officer, "/ledger", q="drill")
    older = get(officer, "/ledger", q="drill", before=newest["earlier"])
    assert (newest["total"], older["total"], older["earlier"]) == (40, 20, None)
    assert get(officer, "/ledger", q="drill.held")["total"] == 60
    assert get(officer, "/ledger", q=HOSTILE)["items"][0]["facts"]["by"] == "a viewer"
    token = credentials.create_token(embedded.fleet, "officer", "auditor", [Scope.LEDGER_READ])
    officer.headers["authorization"] = f"Bearer {token}"
    (entry,) = get(officer, "/ledger", q=first)["items"]
    assert (entry["body"], entry["subject"], entry["facts"]) == ("withheld", None, None)
    for words in HOSTILE, "a viewer":
        assert get(officer, "/ledger", q=words, before=first + 1)["total"] == 0


def test_an_altered_ledger_is_named_and_its_export_is_kept_as_evidence(embedded, officer):
    with embedded.fleet.database.writing() as connection:
        connection.execute(entries.update().filter_by(position=1).values(body="["))
    assert get(officer, "/ledger", q=1)["items"][0]["body"] == "unreadable"
    assert officer.post(f"{API}/ledger/jobs", data={"task": "export"}).status_code == 200
    while (job := get(officer, "/ledger/jobs")[0])["state"] == "running":
        time.sleep(0.2)
    assert job["state"] == "refused" and "entry 1 was altered" in job["error"]
    assert '"body":"["' in officer.get(f"{API}/ledger/file", params={"task": "export"}).text
    assert officer.get(f"{API}/ledger/file", params={"task": "audit"}).status_code == 409


def test_the_ends_of_the_calendar_and_broken_text_are_bad_input(embedded, officer):
    embedded.add_robot()
    first, last, now = "0001-01-01T00:00+14:00", "9999-12-31T23:59-12:00", embedded.clock.now()
    placed = {"ground": "claim", "owner": "Legal", "review": "2031-01-01"}
    visitor = {"kind": "erasure", "verified": True, "site": "home"}
    early = {"since": first, "until": now.isoformat()}
    for path, body in (
        ("/holds", placed | {"within": early}),
        ("/holds", placed | {"within": {"until": last}}),
        ("/subject/shift", {"robots": ["robot-0"], "period": early}),
        ("/requests", visitor | {"visit": early}),
        ("/consent/grant", {"purposes": ["train"], "until": last}),
    ):
        reply = officer.post(API + path, json=body | {"subject": "owner-0"})
        assert reply.status_code == 400 and "give a year" in reply.text, path
    broken, kind = rb'{"version": "1", "text": "\ud800"}', {"content-type": "application/json"}
    assert officer.post(f"{API}/consent/notices", content=broken, headers=kind).status_code == 400

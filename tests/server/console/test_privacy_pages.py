"""The privacy officer's work, from start to finish, in Chromium."""

import json
import zipfile
from datetime import timedelta

import pytest

from covey.compliance import exports
from covey.compliance.reports import packs
from covey.core.protocol.consent import Purpose
from covey.server import erasures, membership, subjects
from covey.server.clips import recipients
from tests.server.console.support import HOSTILE
from tests.server.erasures.support import clips_of, send_spoken
from tests.server.rights.test_subject_rights import train

pytestmark = pytest.mark.browser


def choose(tab, label, value):
    tab.page.get_by_label(label).first.select_option(value)


def unfold(tab, summary):
    tab.page.locator("summary", has_text=summary).first.click()


def downloaded(tab, name, folder):
    with tab.page.expect_download() as coming:
        tab.page.get_by_role("main").get_by_text(name, exact=True).first.click()
    coming.value.save_as(path := folder / coming.value.suggested_filename)
    return path


def record_step(tab, step):
    choose(tab, "What happened", step)
    tab.fill("How or why", HOSTILE)
    tab.press("Record step")
    tab.sees(f"Recorded: {step}")


def test_an_officer_takes_requests_from_filing_to_reply(served, browse, tmp_path):
    fleet, (robot, other), lost = served.fleet, served.add_robots(2), served.add_robot(*Purpose)
    membership.move(fleet, lost.name, subjects=["owner-0"])
    clip, _ = (send_spoken(served, sender, seed) for seed, sender in enumerate((robot, other)))
    train(served, robot, 2.5, parent=1)
    with fleet.transaction() as ledger:
        recipients.record(ledger, HOSTILE, [clip], by="an engineer")
    tab, today = browse(fleet, "officer"), served.clock.now().date()
    tab.sees("The sweep has not run yet")

    tab.follow("File a request")
    tab.follow("It is from a visitor")
    tab.fill("Visitor", HOSTILE)
    tab.fill("Site", "home")
    tab.fill("From", "2030-01-06T14:00")
    tab.page.locator("[name=until]").fill("2030-01-06T15:00")
    choose(tab, "Time zone", "Europe/Berlin")
    choose(tab, "They ask for", "restriction")
    tab.fill("Received on", today - timedelta(days=25))
    tab.look("filing")
    tab.press("File request")
    tab.sees("From 2030-01-06 13:00 UTC")
    record_step(tab, "extended")
    record_step(tab, "refused")

    tab.page.goto("/requests/new?subject=owner-1")
    tab.page.get_by_label("I have checked").check()
    tab.fill("Received on", today - timedelta(days=33))
    tab.press("File request")
    assert len(zipfile.ZipFile(downloaded(tab, "Download their data", tmp_path)).namelist()) == 2

    tab.follow("Subjects")
    tab.look("subjects")
    tab.follow("owner-0")
    tab.sees("an engineer")
    tab.sees("epsilon 2.5")
    tab.look("subject")
    tab.follow("Place a hold")
    tab.fill("Ground", HOSTILE)
    tab.fill("Review on", today)
    tab.press("Place hold")
    tab.sees("The hold is in place")
    tab.follow("Requests")
    tab.follow("File a request")
    tab.fill("Subject", "owner-0")
    choose(tab, "They ask for", "erasure")
    tab.press("File request")
    tab.sees("Next: check their identity")
    tab.follow("Requests")
    tab.sees("1 legal hold")
    assert "3 days overdue" in tab.page.locator("tbody tr").first.inner_text()
    tab.look("requests")
    tab.follow("Erasure")
    tab.fill("How you checked it", "signed in")
    tab.press("Confirm identity")
    tab.sees("wait for 2 robots")
    served.sync([robot])
    erasures.run(fleet)
    tab.sees("Some data is kept under")  # with no reload
    tab.look("request")
    assert downloaded(tab, "As JSON", tmp_path).name.startswith("interim-")
    choose(tab, "Lost robot", lost.name)
    tab.fill("Reason", "scrapped")
    tab.press("Close as lost")
    tab.sees("no longer waits")
    tab.press("Mark as told")
    tab.sees("Told on")

    page = tab.page.url
    tab.follow("Holds")
    unfold(tab, "Renew or release")
    tab.look("holds")
    tab.fill("Next review", "2030-06-01")
    tab.press("Renew")
    tab.sees("Review on 2030-06-01")
    assert clips_of(served, robot) == {clip}
    unfold(tab, "Renew or release")
    tab.fill("Reason for release", "settled")
    tab.press("Release")
    tab.sees("The hold is released")
    served.sync([robot])
    erasures.run(fleet)
    tab.page.goto(page)
    tab.sees("Next: reply to them")
    assert not clips_of(served, robot)
    certificate = downloaded(tab, "Download certificate", tmp_path)
    record_step(tab, "replied")
    tab.follow("Ledger and reports")
    assert "refused" in downloaded(tab, "Download request log", tmp_path).read_text()
    tab.page.get_by_label("Certificate of erasure").set_input_files(certificate)
    tab.press("Check signature")
    tab.sees("it is unchanged")


def test_an_officer_keeps_consent_and_proves_it_to_an_auditor(served, browse, tmp_path):
    fleet, robot = served.fleet, served.add_robot()
    tab, sheet = browse(fleet, "officer"), tmp_path / "forms.csv"
    tab.follow("Ledger and reports")
    checkpoint = downloaded(tab, "Download checkpoint", tmp_path)
    tab.follow("Subjects")
    tab.follow("Notices")
    tab.fill("Version name", "2030-1")
    tab.fill("Text", f"What we do:\n{HOSTILE}")
    tab.press("Add notice")
    unfold(tab, "2030-1")
    tab.sees(HOSTILE)

    tab.follow("Consent import")
    sheet.write_text("subject;record;train;date\nowner-0;yes;yes;05/01/2030\nflat 4;yes;;\n")
    tab.page.get_by_label("Spreadsheet").set_input_files(sheet)
    tab.press("Dry run")
    tab.sees("Line 2: ")
    tab.sees("accept new subjects")
    choose(tab, "Order of dates", "dmy")
    tab.page.get_by_label("Accept new subjects").check()
    tab.press("Dry run")
    tab.sees("would enter 3 of 3")
    tab.look("import")
    assert subjects.standing(fleet, "owner-0").purposes == ()
    tab.press("Import")
    tab.sees("Entered 3 of 3")

    served.clock.sleep(3600)
    tab.follow("Subjects")
    tab.follow("Record a teleoperator's shift")
    tab.fill("Teleoperator", HOSTILE)
    tab.fill("Robots", robot.name)
    tab.fill("From", "2030-01-07T08:00")
    tab.fill("Until", "2030-01-07T09:00")
    choose(tab, "Time zone", "UTC")
    tab.press("Record shift")
    tab.sees("The shift is recorded")
    tab.page.get_by_label("clips Redacted").check()
    tab.fill("Last day", "2030-12-31")
    tab.press("Record consent")
    tab.sees("until 2031-01-01 00:00 UTC, under notice 2030-1")
    tab.follow("Subjects")
    tab.follow("owner-0")
    tab.page.get_by_label("train Model").check()
    tab.press("Withdraw")
    tab.sees("The withdrawal is recorded")
    assert subjects.standing(fleet, "owner-0").purposes == ("record",)
    unfold(tab, "Was it valid")
    unfold(tab, "History")
    tab.fill("Date and time", "2030-01-07 09:30+01:00")
    tab.press("Look up")
    tab.sees("they agreed to record, train")
    tab.look("consent")
    assert "withdrawn" in downloaded(tab, "Download receipt", tmp_path).read_text()

    key = fleet.public_key("ledger").hex()
    tab.follow("Their ledger entries")
    tab.sees("consent.withdrawn")
    tab.look("entries")
    assert exports.verify_export(downloaded(tab, "Proof", tmp_path), key).entries == 1
    tab.follow("Ledger and reports")
    tab.page.get_by_label("Earlier checkpoint").set_input_files(checkpoint)
    tab.press("Verify")
    tab.sees("has only grown since your checkpoint")
    tab.press("Make audit pack")
    tab.sees("Download audit pack")
    tab.look("ledger")
    zipfile.ZipFile(downloaded(tab, "Download audit pack", tmp_path)).extractall(tmp_path)
    assert packs.verify(tmp_path / "audit-pack", key, checkpoint).kinds["consent.withdrawn"] == 1
    assert json.loads(downloaded(tab, "As JSON", tmp_path).read_text())["fleet"] == "test"
    assert "Article 30" in downloaded(tab, "Download record", tmp_path).read_text()

"""What a request means for consent, and when its deadline stops."""

import io
import json
from contextlib import nullcontext
from datetime import date, timedelta

import pytest
import typer

from covey.cli.main import app
from covey.compliance.consent import decisions
from covey.compliance.consent.decisions import Terms
from covey.compliance.ledger.log import size
from covey.compliance.reports import request_log
from covey.compliance.requests import deadlines, filing, queue, subject_requests
from covey.core.errors import InputError, RefusedError
from covey.core.protocol.consent import Purpose
from covey.server import erasures, subjects
from covey.server.alerts import notifications
from covey.server.erasures import watchdog
from tests.server.erasures.support import carried_out, hold, hours
from tests.support import MORNING

TRAIN, DAY_S = Purpose.TRAIN, 86_400


def lateness(world):
    """What the request log, the queue and the alerts each say."""
    watchdog.warn_of_deadlines(world.fleet)
    with world.fleet.reading() as connection:
        told = "request.overdue" in {alert.kind for alert in notifications.listed(connection)}
    (line,) = request_log.lines(world.fleet)
    return line.late, bool(queue.summary(world.fleet).overdue), told


def test_no_consent_is_recorded_while_an_erasure_is_open(embedded):
    embedded.add_robot(TRAIN)
    request = erasures.request(embedded.fleet, "owner-0")
    with pytest.raises(RefusedError, match=request.id):
        subjects.grant(embedded.fleet, "owner-0", [TRAIN])
    assert carried_out(embedded, request).status == "completed"
    assert subjects.grant(embedded.fleet, "owner-0", [TRAIN]).purposes == (TRAIN,)


def test_a_grant_that_the_first_release_took_meanwhile_does_not_outlive_an_erasure(embedded):
    robot = embedded.add_robot()
    request = erasures.request(embedded.fleet, "owner-0")
    embedded.grant(robot, TRAIN)  # straight into the table, past the check of `subjects.grant`
    assert carried_out(embedded, request).status == "completed"
    assert subjects.standing(embedded.fleet, "owner-0").purposes == ()


def test_the_same_erasure_is_not_filed_twice(embedded):
    embedded.add_robot()
    embedded.clock.sleep(DAY_S)
    for where in {}, {"site": "home", "visit": hours(1, 2)}, {"site": "home", "visit": hours(3, 4)}:
        first = erasures.request(embedded.fleet, "owner-0", **where)
        with pytest.raises(RefusedError, match=first.id):
            erasures.request(embedded.fleet, "Owner-0", **where)


def test_confirming_a_consent_keeps_its_beginning_and_a_break_does_not(embedded):
    def granted_a_day_later(**terms):
        embedded.clock.sleep(DAY_S)
        since = subjects.grant(embedded.fleet, "owner-0", [TRAIN], Terms(**terms)).since[TRAIN]
        return (since - MORNING).days

    embedded.add_robot(TRAIN)
    assert granted_a_day_later(until=MORNING + timedelta(hours=36)) == 0
    assert [granted_a_day_later(), granted_a_day_later()] == [2, 2]
    with embedded.fleet.transaction() as ledger:
        decisions.withdraw(ledger, "owner-0", TRAIN)
    assert granted_a_day_later() == 4


@pytest.mark.parametrize("kind", ["erasure", "restriction"])
@pytest.mark.parametrize("is_answered", [False, True])
def test_only_a_reply_after_the_work_stops_the_deadline(embedded, kind, is_answered):
    embedded.add_robot()
    request = erasures.request(embedded.fleet, "owner-0", kind=kind, verified=False)
    filing.note(embedded.fleet, request.id, "replied", "asked for ID")
    filing.note(embedded.fleet, request.id, "identity checked", "passport")
    assert carried_out(embedded, request).status == "completed"
    if is_answered:
        filing.note(embedded.fleet, request.id, "replied", "done")
    embedded.clock.sleep(60 * DAY_S)
    erasures.sweep(embedded.fleet)
    assert lateness(embedded) == (not is_answered,) * 3
    with nullcontext() if is_answered else pytest.raises(RefusedError, match="no final reply"):
        deadlines.examine(embedded.fleet)


@pytest.mark.parametrize(("law", "late"), [("gdpr", True), ("ccpa", False)])
def test_an_extension_gives_no_more_time_to_refuse_under_the_gdpr(embedded, law, late):
    embedded.add_robot()
    request = erasures.request(embedded.fleet, "owner-0", law, kind="access")
    filing.note(embedded.fleet, request.id, "extended", "it is complex")
    embedded.clock.sleep(50 * DAY_S)
    assert lateness(embedded) == (False, False, False)
    filing.note(embedded.fleet, request.id, "refused", "unfounded")
    assert lateness(embedded)[0] == late


@pytest.mark.parametrize(("day", "answered"), [(8, None), (9, date(2030, 1, 9))])
def test_a_reply_in_format_1_is_final_from_the_day_of_completion(day, answered):
    record = {"format": 1, "id": "a", "kind": "access", "subject": "a", "law": "gdpr"}
    record |= {"received": "2030-01-07", "entered": MORNING, "due": "2030-02-06"}
    record |= {"events": [{"step": "replied", "day": date(2030, 1, day), "note": "sent"}]}
    request = subject_requests.Request.model_validate(record | {"completed": "2030-01-09T12:00Z"})
    assert request.answered == answered


@pytest.mark.parametrize(
    ("typed", "options", "status", "is_checked"),
    [
        (None, [], "pending", False),
        (None, ["--identity-checked", "passport"], "pending", True),
        ("", ["--yes"], "pending", False),
        ("passport\ny\n", [], "pending", True),
        ("\ny\n", [], "unverified", False),
        ("passport\n\n", [], None, False),
    ],
)
def test_a_terminal_is_asked_first_and_no_identity_check_is_made_up(
    embedded, monkeypatch, capsys, typed, options, status, is_checked
):
    embedded.add_robot(TRAIN)
    monkeypatch.setattr("sys.stdin", keyboard := io.StringIO(typed or ""))
    monkeypatch.setattr(keyboard, "isatty", lambda: typed is not None)
    monkeypatch.setattr("covey.cli.shared.client.Fleet", lambda _: embedded.fleet)
    with nullcontext() if status else pytest.raises(typer.Abort):
        app(["erasure", "request", "owner-0", "--json", *options], standalone_mode=False)
    printed, shown = capsys.readouterr()
    assert ("the logs of robot-0" in shown) == bool(typed)
    assert status is None or json.loads(printed)["status"] == status
    with embedded.fleet.reading() as connection:
        entries = embedded.fleet.ledger(connection).entries(0, size(connection))
    assert any("identity_checked" in entry.leaf for entry in entries) == is_checked
    assert bool(subjects.standing(embedded.fleet, "owner-0").purposes) == (status != "pending")


@pytest.mark.parametrize(
    ("received", "law", "due"),
    [
        ("2027-01-10", "gdpr", "2027-02-09"),
        ("2027-01-31", "gdpr", "2027-02-28"),
        ("2027-02-10", "gdpr", "2027-03-10"),
        ("2027-02-10", "ccpa", "2027-03-12"),
        ("2027-12-31", "gdpr", "2028-01-30"),
    ],
)
def test_a_request_is_due_in_thirty_days_or_sooner_by_law(received, law, due):
    assert subject_requests.due_date(date.fromisoformat(received), law).isoformat() == due


def test_a_hold_takes_a_robots_name_in_any_case_and_refuses_an_unknown_one(embedded):
    embedded.add_robot()
    assert [span.robot for span in hold(embedded, robots=["ROBOT-0"]).spans] == ["robot-0"]
    for name in "robot-1", "robot-0\0":
        with pytest.raises(InputError, match="no robot is named"):
            hold(embedded, robots=[name])

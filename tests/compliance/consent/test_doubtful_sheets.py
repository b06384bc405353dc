"""No grant is entered from a sheet that was not wholly understood."""

import csv
import io
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.comments import Comment
from openpyxl.styles import Font

from covey.core.errors import InputError
from covey.server import consent_import, erasures, subjects
from covey.server.alerts import notifications
from covey.server.backup import consent_recovery
from covey.server.consent_import import ImportOptions, import_sheet
from tests.compliance.consent.test_import import (
    CLIPS,
    HEADER,
    TRAIN,
    agreed,
    run,
    unchanged,  # noqa: F401
    workbook,
)

YES = "owner-0,train,yes,2029-01-25"
GRANTS = "subject,purpose,date\nowner-0,train,2029-01-25\n"


@pytest.fixture
def fleet_world(unchanged):  # noqa: F811
    return unchanged


def changes(world, content, **options):
    return run(world, content, dry_run=True, **options).changes


def edited(edit):
    rows = ["subject", "train", "withdrawn"], ["owner-0", "yes"], ["owner-0", "yes"]
    edit((book := workbook(*rows)).active)
    return book


@pytest.mark.parametrize(
    ("content", "doubt", "ignore"),
    [
        ("subject,purpose,,date\nowner-0,train,no,2029-01-25", "C has no name", "column C"),
        (workbook(["subject", "train"], ["owner-0", "x", "no"]), "C has no name", "column c"),
        (f"{HEADER[:-1]},Left on\n{YES},2029-02-01", "'Left on' is not understood", "left on"),
        ("subject,purpose,Einverstanden\nowner-0,train,", "name it 'consent'", "Einverstanden"),
        ("subject,record,Train (opt-out)\nowner-0,x,x", "leave only its name", "Train (opt-out)"),
        ("subject,record,Train ✗\nowner-0,x,x", "leave only its name", "column C"),
        ("subject,train,Date (CST)\nowner-0,x,2029-01-25", "time zone", "Date (CST)"),
        (f"Withdrawals\n{GRANTS}", "line 1: 'Withdrawals'", "line 1"),
        (f"Consent valid until 2020\n{HEADER}{YES}", "line 1", "Consent valid until 2020"),
        (",Opted out\nsubject,train\nowner-0,x", "'Opted out'", "line 1"),
        (f"{GRANTS}Abgemeldet\nowner-0,clips,2029-01-25", "line 3: 'Abgemeldet'", "line 3"),
        (f"{GRANTS},,all of these have left", "line 3", "line 3"),
        (f"{HEADER[:-1]},note\n{YES},withdrew by phone", "may take back", "column E"),
        (f"{HEADER[:-1]},note\n{YES},no training please", "may take back", "column E"),
        (f"{HEADER[:-1]},note\n{YES},changed her mind", "may take back", "column E"),
        (f"{HEADER[:-1]},revoked\n{YES},❌", "withdrawn is '❌'", "revoked"),
        ("subject,purpose,signed\nowner-0,train,", "neither a date nor", "signed"),
        ("subject,purpose,consented at\nowner-0,train,n/a", "neither a date nor", "column C"),
        ("subject,record,train\nowner-0,yes,1970-01-01", "for no date", "train"),
        (f"{HEADER[:-1]},until\n{YES},?", r"until: '\?'", "until"),
        (f"{HEADER[:-1]},until\n{YES},n/a", "until: 'n/a'", "until"),
        (f"{HEADER[:-1]},withdrawn\n{YES},?", r"withdrawn is '\?'", "withdrawn"),
        (f"{HEADER[:-1]},withdrawn\n{YES},2029-01-02", "before it was given", "withdrawn"),
        (f"{HEADER}owner-0,train,yes,until 2029-01-25", "not a whole date", "date"),
        (f"{HEADER}{YES} - 2029-02-01", "not a whole date", "date"),
        ("subject,train,clips\nowner-0,✓,x", "may mean no", "clips"),
        ("subject,train,clips\nowner-0,yes,no 25.01.2029", "not a whole date", "clips"),
        ("subject,train,clips,date\nowner-0,yes,2029-01-25", "fewer cells", "clips"),
        ("subject,purpose,revoked on\nowner-0,train,", "neither a date nor", "revoked on"),
        (edited(lambda sheet: setattr(sheet, "title", "Abmeldungen")), "name", "Abmeldungen"),
        (edited(lambda sheet: sheet.parent.create_sheet("B").append(["x"])), "sheet 'B'", "B"),
        (edited(lambda sheet: sheet.merge_cells("C2:C3")), "line 3: it has merged", "merged cells"),
        (
            edited(lambda sheet: setattr(sheet["B2"], "font", Font(strike=True))),
            "line 2: it has struck-out",
            "line 2",
        ),
        (
            edited(lambda sheet: setattr(sheet["B2"], "comment", Comment("took it back", "A"))),
            "cells have comments",
            "cell comments",
        ),
    ],
)
def test_a_doubt_stops_the_import_until_it_is_named(fleet_world, content, doubt, ignore):
    with pytest.raises(InputError, match=doubt):
        changes(fleet_world, content)
    assert {change.act for change in changes(fleet_world, content, ignore=[ignore])} == {"granted"}


@pytest.mark.parametrize("word", ["Withdrawn", "revoked", "opt-out", "TRUE"])
def test_a_word_of_refusal_in_the_column_of_withdrawals_is_a_withdrawal(fleet_world, word):
    found = changes(fleet_world, f"{HEADER[:-1]},withdrawn\n{YES},{word}")
    assert [change.act for change in found if change.effect == "in force"] == ["withdrawn"]


def test_the_column_of_answers_cannot_be_ignored(fleet_world):
    with pytest.raises(InputError, match="cannot be ignored"):
        changes(fleet_world, f"{HEADER}owner-0,train,no,", ignore=["consent"])


def test_a_file_that_is_named_for_withdrawals_gives_no_grants(fleet_world, tmp_path):
    (path := tmp_path / "Opt-outs.csv").write_text(GRANTS)
    with pytest.raises(InputError, match="the file's name"):
        import_sheet(fleet_world.fleet, path, dry_run=True)
    assert import_sheet(
        fleet_world.fleet, path, ImportOptions(ignore=[path.name]), dry_run=True
    ).entered


def test_a_missing_header_names_the_columns_that_were_seen(fleet_world):
    with pytest.raises(InputError, match="seem to be 'Kundennummer', 'Zweck'"):
        changes(fleet_world, "Register\nKundennummer;Zweck\nowner-0;train")


def test_a_withdrawals_column_and_several_notes_are_understood(fleet_world):
    sheet = (
        "Customer ID;Purpose;Consent (Y/N);Date of consent;Date of withdrawal;note;Remarks\n"
        "owner-0;train;Yes;13/04/2029;15/06/2029;form 1;box 2"
    )
    found = [(change.act, change.effect) for change in changes(fleet_world, sheet)]
    assert found == [("granted", "superseded"), ("withdrawn", "in force")]


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("Date (UTC+09:00)", "2029-02-01 15:45"),
        ("Date GMT-3:30", "2029-02-01 03:15"),
        ("Signed on [Asia/Tokyo]", "2029-02-01 15:45"),
        ("timestamp_utc", "2029-02-01 06:45"),
        ("Date (dd/mm/yyyy)", "01/02/2029 07:45"),
    ],
)
def test_a_header_gives_its_columns_zone_and_order(fleet_world, name, cell):
    (change,) = changes(fleet_world, f"subject,train,{name}\nowner-0,no,{cell}", timezone="CET")
    assert change.decided == datetime(2029, 2, 1, 6, 45, tzinfo=UTC)


WORDS = st.sampled_from(["no", "Withdrawn", "opt-out", "✗", "?"]) | st.from_regex(
    r"[bjkw]{3,6}", fullmatch=True
)


@settings(max_examples=150)
@given(st.data(), st.lists(st.booleans(), min_size=1, max_size=3), st.booleans(), WORDS)
def test_a_sheet_is_read_rightly_and_a_stray_word_anywhere_stops_it(
    fleet_world, data, answers, is_wide, word
):
    def pick(*options):
        return data.draw(st.sampled_from(options))

    def read(rows):
        csv.writer(text := io.StringIO(), delimiter=pick(*",;\t|")).writerows(rows)
        found = changes(fleet_world, text.getvalue())
        return {(change.purpose, change.act == "granted") for change in found}

    meant = set(zip(["record", "train", "clips"], answers, strict=False))
    yes, no = pick(("yes", "no"), ("TRUE", "FALSE"), ("1", "0"), ("Ja", "Nein"), ("✓", "✗"))
    said = {purpose: yes if agrees else no for purpose, agrees in sorted(meant)}
    day = pick("2029-01-25", "25.01.2029", "January 25, 2029")
    if is_wide:
        rows = [["Owner", *said, "Signed on", "until"], ["owner-0", *said.values(), day, "never"]]
    else:
        rows = [["subject", "purpose", "consent", "date", "until"]]
        rows += [["owner-0", purpose, cell, day, "never"] for purpose, cell in said.items()]
    order = data.draw(st.permutations(range(len(rows[0]))))
    rows = [[row[at] for at in order] for row in rows]
    assert read([*pick([], [["Consent register"], []]), *rows]) == meant

    line, at = pick(*range(len(rows))), pick(*range(len(order)))
    place = pick("line", "column", "brackets")
    if place == "line":
        rows.insert(pick(0, line + 1), [""] * at + [word])
    elif place == "column":
        name = pick("", "Extra")
        rows = [[*row[:at], word if row is not rows[0] else name, *row[at:]] for row in rows]
    else:
        rows[line][at] += f" ({word})"
    with pytest.raises(InputError):
        read(rows)


def test_an_import_that_is_cut_short_grants_no_more_than_the_whole_and_is_told(
    embedded, monkeypatch
):
    def watch(_label, done, _total):
        consent_recovery.settle(embedded.fleet)
        assert (agreed(embedded), told()) == (set(), [])
        if done == 2:
            raise KeyboardInterrupt

    def told():
        with embedded.fleet.reading() as connection:
            return [alert.kind for alert in notifications.listed(connection)]

    embedded.add_robot()
    monkeypatch.setattr(consent_import, "_BATCH_SIZE", 1)
    (path := embedded.fleet.path.parent / "sheet.csv").write_text(
        f"{HEADER[:-1]},until\nowner-0,clips,yes,2029-01-01,\nowner-0,train,yes,2029-01-01,\n"
        "owner-0,clips,yes,2029-02-01,2029-03-01\nowner-0,train,no,2029-02-01,\n"
    )
    with pytest.raises(KeyboardInterrupt):
        import_sheet(embedded.fleet, path, progress=watch)
    consent_recovery.settle(embedded.fleet)
    assert import_sheet(embedded.fleet, path).entered == 2
    consent_recovery.settle(embedded.fleet)
    assert (agreed(embedded), told()) == (set(), ["consent.import_unfinished"])
    embedded.fleet.verify_ledger()


def test_a_withdrawal_gets_in_during_an_import_and_stands(embedded, monkeypatch):
    embedded.add_robot()
    monkeypatch.setattr(consent_import, "_BATCH_SIZE", 1)
    (path := embedded.fleet.path.parent / "sheet.csv").write_text(
        "subject,record,train,clips\nowner-0,no,yes,yes\n"
    )

    def withdraw(_label, done, _total):
        if done == 1:
            subjects.withdraw(embedded.fleet, "owner-0", [TRAIN])

    import_sheet(embedded.fleet, path, progress=withdraw)
    assert agreed(embedded) == {CLIPS}


def test_an_undated_no_outranks_a_dated_yes_of_its_own_sheet(embedded):
    embedded.withdraw(embedded.add_robot(), TRAIN)
    embedded.clock.sleep(timedelta(days=3).total_seconds())
    sheet = "subject,purpose,date,withdrawn\nowner-0,train,2030-01-08,yes"
    assert (run(embedded, sheet).entered, agreed(embedded)) == (2, set())
    assert run(embedded, sheet).entered == 0


def test_no_yes_is_imported_while_an_erasure_is_open(embedded):
    embedded.add_robot()
    erasures.request(embedded.fleet, "owner-0")
    embedded.clock.sleep(2 * 86_400)
    (change,) = run(embedded, f"{HEADER}owner-0,train,yes,2030-01-08").changes
    assert (change.effect, agreed(embedded)) == ("left out", set())

import json
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.compliance.erasure import due_date
from covey.compliance.verification import verify_export
from covey.core.errors import InputError, RefusedError


@pytest.fixture
def export(world, tmp_path):
    world.add_robots(2)
    with world.fleet.transaction() as ledger:
        ledger.erase("owner-0")
    world.fleet.export_ledger(path := tmp_path / "ledger.jsonl")
    return path


def test_an_export_verifies_alone_and_names_nobody(world, export):
    assert verify_export(export) == world.fleet.verify_ledger()
    assert verify_export(export).erased == 2
    assert "owner-" not in export.read_text()
    assert "robot-" not in export.read_text()


def test_an_export_saved_on_windows_verifies(export):
    before = verify_export(export)
    export.write_bytes(b"\xef\xbb\xbf" + export.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert verify_export(export) == before


def test_an_export_under_another_key_than_the_pinned_one_is_refused(export):
    assert verify_export(export, verify_export(export).key)
    with pytest.raises(RefusedError, match="not signed"):
        verify_export(export, "ab" * 32)


@given(st.data())
def test_no_entry_can_be_dropped_repeated_moved_or_changed(export, data):
    header, *lines = export.read_text().splitlines()
    at = data.draw(st.integers(1, len(lines) - 1))
    match data.draw(st.sampled_from(["drop", "repeat", "move", "change"])):
        case "drop":
            del lines[at]
        case "repeat":
            lines.insert(at, lines[at])
        case "move":
            lines[at - 1], lines[at] = lines[at], lines[at - 1]
        case _:
            entry = json.loads(lines[at])
            field = data.draw(st.sampled_from(sorted(entry)))
            entry[field] = data.draw(st.none() | st.text()) if entry[field] else "e30="
            lines[at] = json.dumps(entry)
    (forged := export.with_name("forged")).write_text("\n".join([header, *lines]))
    with pytest.raises(RefusedError):
        verify_export(forged)


@pytest.mark.parametrize("text", ["", "a,b\n1,2", "{}"])
def test_a_file_that_is_no_export_is_bad_input(tmp_path, text):
    (path := tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match="covey ledger export"):
        verify_export(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("salt = NULL, body = NULL", "no erasure accounts for it"),
        ("body = replace(body, 'record', 'clips')", "not the one committed"),
        ("subject = 'owner-9'", "filed under"),
    ],
)
def test_a_change_to_the_database_is_found(world, change, message):
    world.add_robots(1)
    with world.fleet.transaction() as ledger:
        ledger.connection.exec_driver_sql(
            f"UPDATE ledger_entries SET {change} WHERE subject IS NOT NULL"
        )
    with pytest.raises(RefusedError, match=message):
        world.fleet.verify_ledger()


def test_bytes_that_sqlite_takes_for_a_body_are_found(embedded):
    with embedded.fleet.transaction() as ledger:
        ledger.connection.exec_driver_sql("UPDATE ledger_entries SET body = x'ff'")
    with pytest.raises(RefusedError, match="not text"):
        embedded.fleet.verify_ledger()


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
    assert due_date(date.fromisoformat(received), law).isoformat() == due


def test_an_earlier_export_shows_that_the_newest_entries_were_removed(world, export):
    size = verify_export(export).entries
    world.add_robots(1)
    assert world.fleet.verify_ledger(since=export).entries > size
    with world.fleet.transaction() as ledger:
        ledger.connection.exec_driver_sql(f"DELETE FROM ledger_entries WHERE position >= {size}")
        ledger.connection.exec_driver_sql(f"DELETE FROM ledger_checkpoints WHERE size > {size}")
    world.fleet.export_ledger(cut := export.with_name("cut"))
    world.add_robots(1)
    world.fleet.export_ledger(longer := export.with_name("longer"))
    with pytest.raises(RefusedError, match="does not begin with"):
        verify_export(cut, since=longer)

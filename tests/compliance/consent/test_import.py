import zipfile
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook

from covey.compliance.ledger.log import size
from covey.core.errors import InputError
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes
from covey.core.text import sheets
from covey.server import subjects
from covey.server.consent_import import FaultsError, ImportOptions, import_sheet
from tests.support import MORNING, World

CLIPS, TRAIN = Purpose.CLIPS, Purpose.TRAIN
HEADER = "subject,purpose,consent,date\n"
LONG = f"{HEADER}Zoë,train,yes,2029-03-25\nZoë,clips,no,2029-03-25\nowner-0,clips,yes,2029-04-01\n"
MEANING = {
    ("Zoë", "train", "granted", date(2029, 3, 25)),
    ("Zoë", "clips", "withdrawn", date(2029, 3, 25)),
    ("owner-0", "clips", "granted", date(2029, 4, 1)),
}


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    """For dry runs."""
    with scratch_writes():
        (world := World(tmp_path_factory.mktemp("import") / "fleet")).add_robot()
    return world


def run(world, content, *, dry_run=False, **options):
    path = world.fleet.path.parent / "sheet"
    if isinstance(content, Workbook):
        content.save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return import_sheet(world.fleet, path, ImportOptions(**options), dry_run=dry_run)


def meaning(world, content, **options):
    changes = run(world, content, dry_run=True, new_subjects=True, **options).changes
    return {
        (change.subject, change.purpose, change.act, change.decided.date()) for change in changes
    }


def workbook(*rows):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    return book


def agreed(world, at=None):
    return set(subjects.standing(world.fleet, "owner-0", at).purposes)


def entries(world):
    with world.fleet.reading() as connection:
        return size(connection)


@pytest.mark.parametrize(
    "content",
    [
        LONG,
        LONG.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        LONG.replace(",", "\t").encode("utf-16"),
        f"Consent, spring 2029\n\n{LONG},,,\n{HEADER}Exported by hand\n".encode("utf-8-sig"),
        "Data Subject;Training;Consent to clips;Signed on\r"
        "Zoë;TRUE;Nein;25.03.2029\rOWNER-0 ;;x;01.04.2029\r",
        'Subject|Train|Clips|Date\nZoë|"March 25, 2029"|no|25-Mar-29\nowner-0||47209|\n',
        "subject,purpose,granted on,withdrawn on\n"
        "Zoë,train,2029-03-25,\nZoë,clips,,2029-03-25\nowner-0,clips,20290401,no\n",
        workbook(
            ["Register"],
            [],
            [None, "Subject", "Train", "Clips", "Date"],
            [None, "Zoë", True, 0, date(2029, 3, 25)],
            [None, "owner-0", None, "Yes", "1 April 2029"],
        ),
    ],
)
def test_each_way_to_save_a_sheet_means_the_same(unchanged, content):
    before = entries(unchanged)
    assert meaning(unchanged, content) == MEANING
    assert entries(unchanged) == before


@pytest.mark.both_stores
def test_an_import_is_safe_to_run_twice_and_makes_no_past_lawful(world):
    world.add_robot()
    assert run(world, LONG, new_subjects=True).entered == 3
    assert (agreed(world), agreed(world, MORNING - timedelta(seconds=1))) == ({CLIPS}, set())
    subjects.withdraw(world.fleet, "owner-0", [CLIPS])
    before, again = entries(world), run(world, LONG)
    assert ({change.effect for change in again.changes}, entries(world)) == ({"known"}, before)
    assert agreed(world) == set()
    world.fleet.verify_ledger()


@pytest.mark.parametrize(
    ("row", "effect", "left"),
    [
        ("clips,yes,2030-01-06", "superseded", {TRAIN}),
        ("clips,yes,2030-01-07", "superseded", {TRAIN}),
        ("clips,yes,2030-01-07 08:00", "superseded", {TRAIN}),
        ("clips,yes,", "left out", {TRAIN}),
        ("clips,yes,2030-01-08", "in force", {TRAIN, CLIPS}),
        ("train,yes,", "known", {TRAIN}),
        ("train,no,2030-01-06", "superseded", {TRAIN}),
        ("train,no,2030-01-07", "in force", set()),
        ("train,no,", "in force", set()),
    ],
)
def test_the_later_decision_counts_and_a_withdrawal_wins_a_tie(embedded, row, effect, left):
    embedded.withdraw(embedded.add_robot(TRAIN), CLIPS)
    embedded.clock.sleep(86_400)
    (change,) = run(embedded, f"{HEADER}owner-0,{row}").changes
    assert (change.effect, agreed(embedded)) == (effect, left)
    assert run(embedded, f"{HEADER}owner-0,{row}").entered == 0


def test_terms_are_kept_and_the_last_day_is_whole(embedded):
    embedded.add_robot()
    sheet = (
        "subject,purpose,date,valid until,how,recorded by,notice\n"
        "owner-0,train + clips,2030-01-07 08:30,2030-01-31,Paper form 12,the desk,v3\n"
    )
    run(embedded, sheet, timezone="Europe/Berlin")
    first, _ = subjects.standing(embedded.fleet, "owner-0").decisions
    assert (first.decided, first.since) == (MORNING - timedelta(minutes=30), MORNING)
    assert first.until == datetime(2030, 1, 31, 23, tzinfo=UTC)
    assert (first.method, first.note, first.by, first.notice) == (
        "paper",
        "Paper form 12",
        "the desk",
        "v3",
    )


def test_statistics_is_granted_only_by_name_and_is_withdrawn_with_all(unchanged):
    def purposes(row):
        return {purpose for _, purpose, _, _ in meaning(unchanged, f"{HEADER}{row},2029-03-25\n")}

    assert purposes("Zoë,all,yes") == set(Purpose) - {Purpose.STATISTICS}
    assert purposes("Zoë,all,no") == set(Purpose)
    assert purposes("Zoë,statistics,yes") == {Purpose.STATISTICS}


def test_all_faults_come_at_once_and_nothing_is_entered(unchanged):
    rows = {
        "owner-0,record,yes,2029-01-01": None,
        "owner-0,train,yes,01/02/2029": "'01/02/2029' is ambiguous: 2 January 2029 or 1 February",
        "onwer-0,train,no,2029-01-01": "'onwer-0' is not a subject",
        "owner-0,marketing,yes,2029-01-01": "'marketing' is not a purpose",
        "owner-0,clips,maybe,2029-01-01": "'maybe'; write yes",
        "owner-0,clips,yes,2031-01-01": "still to come",
        "owner-0,record,no,2029-01-01": "line 2 answers otherwise",
        ",clips,no,2029-01-01": "names no subject",
        "owner-0,clips,no,March 2029": "not a whole date",
        "owner-0,clips,no,2029-01-01,x": "more cells",
        "owner-0;clips;no;2029-01-01": "another separator",
    }
    before = entries(unchanged)
    with pytest.raises(FaultsError) as raised:
        run(unchanged, HEADER + "\n".join(rows))
    wanted = [(f"line {line}: ", text) for line, text in enumerate(rows.values(), 2) if text]
    for fault, (line, text) in zip(raised.value.faults, wanted, strict=True):
        assert line in fault
        assert text in fault
    assert entries(unchanged) == before


@pytest.mark.parametrize(("order", "day"), [("dmy", date(2029, 2, 1)), ("mdy", date(2029, 1, 2))])
def test_an_option_says_the_order_of_a_date(unchanged, order, day):
    ((*_, read),) = meaning(unchanged, f"{HEADER}a,train,yes,01/02/2029", order=order)
    assert read == day


def two_sheets():
    book = workbook(["subject", "train"], ["owner-0", "yes"])
    book.copy_worksheet(book.active)
    return book


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        (HEADER, "no row below the header"),
        ("subject,purpose,Antwort\nowner-0,train,nein\n", "name it 'consent'"),
        ("subject,train,training\nowner-0,yes,no\n", "both give the train"),
        ('subject,train,note\nowner-0,yes,"open\nowner-0,no,\n', "never closed"),
        (f"{HEADER}a,train,y,13/01/2029\nb,train,y,01/13/2029\nc,train,y,1/2/2029", "ambiguous"),
        (b"\x89PNG\0\0", "not CSV or xlsx"),
        (b"PK\x03\x04 torn", "not a whole xlsx"),
        pytest.param(b"x" * (sheets.MAX_BYTES + 1), "larger than", id="large"),
        (workbook(["subject", "train"], ["owner-0", '="no"']), "cell B2: a formula with no result"),
        (two_sheets(), "name one with --sheet"),
    ],
)
def test_a_sheet_that_could_be_misread_is_refused(unchanged, content, message):
    with pytest.raises(InputError, match=message):
        run(unchanged, content, dry_run=True)


def test_a_workbook_that_unpacks_without_bound_is_refused(unchanged, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("xl/sharedStrings.xml", bytes(sheets.MAX_UNPACKED_BYTES + 1))
    with pytest.raises(InputError, match="unpacks to over"):
        import_sheet(unchanged.fleet, tmp_path / "a.xlsx")


CELLS = st.sampled_from(["owner-0", "train", "yes", "no", "2029-01-01", "1/2/3", '"']) | st.text()


@given(st.lists(st.lists(CELLS, max_size=7), max_size=3))
def test_no_sheet_crashes_the_import(unchanged, rows):
    text = "subject,purpose,consent,date,until,notice,how\n" + "\n".join(map(",".join, rows))
    with suppress(InputError):
        done = run(unchanged, text, dry_run=True, new_subjects=True)
        assert done.entered <= len(done.changes)

from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from covey.core.errors import InputError
from covey.core.text import dates

SPELLINGS = "%F", "%Y/%m/%d", "%Y%m%d", "%d %B %Y", "%b %d, %Y", "%d-%b-%y", "%A, %d %B %Y"


@settings(max_examples=25)
@given(st.dates(date(2001, 1, 1), date(2060, 1, 1)), st.sampled_from("/.-"))
def test_a_date_is_read_rightly_or_refused(day, mark):
    for spelling in SPELLINGS:
        for order in None, "mdy", "ymd":
            assert dates.read(day.strftime(spelling), order).start.date() == day
    for order, spelling in ("dmy", "%d %m %Y"), ("mdy", "%m %d %y"), ("ymd", "%Y %m %d"):
        text = day.strftime(spelling.replace(" ", mark))
        assert dates.read(text, order).start.date() == day
        with suppress(InputError):
            assert dates.read(text).start.date() == day


@pytest.mark.parametrize(
    "text",
    [
        "2029-07-25T13:30:00Z",
        "2029-07-25 15:30",
        "25.07.2029 15:30:00",
        "7/25/2029 3:30 PM",
        "Wed, 25 Jul 2029 14:30:00 +0100",
        "2029-07-25 14:30 GMT+1",
        "25.07.2029 14:30:00+01",
        "2029年7月25日 15:30",
        "47324.64583333",
        "1879680600",
    ],
)
def test_a_time_is_read_in_its_zone(text):
    moment = dates.read(text, local=ZoneInfo("Europe/Berlin"))
    assert moment.start == moment.end == datetime(2029, 7, 25, 13, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    "text", ["", "2029", "5 May", "2029-02-30", "2029-01-01 9:00 CST", "Monday"]
)
def test_a_part_of_a_date_is_not_completed(text):
    with pytest.raises(InputError, match="not a whole date"):
        dates.read(text)


@pytest.mark.parametrize("text", ["25.01.2029?", "about 25.01.2029", "2029-01-25 ❌", "yesterday"])
def test_a_word_or_mark_beside_a_date_is_not_passed_over(text):
    with pytest.raises(InputError, match="not a whole date"):
        dates.read(text)


@pytest.mark.parametrize(
    ("text", "order"), [("01/02/2030", None), ("25-03-29", None), ("01/02/2030 3:30 PM", "ymd")]
)
def test_an_order_is_never_guessed(text, order):
    with pytest.raises(InputError, match="is ambiguous"):
        dates.read(text, order)


@pytest.mark.parametrize(
    "text", ["01/02-2030", "1 / 2 / 2030", "1/2, 2030", "1st 2nd 2030", "4 March 2030 13:00 AM"]
)
def test_an_odd_spelling_is_not_read_in_an_order_of_the_parsers_choosing(text):
    with pytest.raises(InputError, match="not a whole date"):
        dates.read(text, "mdy")


@pytest.mark.parametrize(
    "spelling", ["%d.%m.%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S.%f GMT"]
)
def test_the_slow_parser_reads_a_day_once_however_many_times_it_has(spelling):
    before = dates._parse_cached.cache_info().misses
    for seconds in range(0, 86_400, 211):
        time = datetime(2029, 7, 25, tzinfo=UTC) + timedelta(seconds=seconds)
        assert dates.read(time.strftime(spelling)).start == time
    assert dates._parse_cached.cache_info().misses - before <= 4


@pytest.mark.parametrize("text", ["25/03/2029-10:00", "2029-03-25 +01:00"])
def test_what_follows_a_day_does_not_move_it_into_another_zone(text):
    with pytest.raises(InputError, match="has a zone and no time"):
        dates.read_day(text, "--received")


def test_a_year_of_two_digits_is_in_this_century():
    assert [dates.read(text).start.year for text in ("1/1/00", "31/12/99")] == [2000, 2099]


def test_a_field_needs_the_zone_of_a_time_and_a_day_has_no_time():
    assert dates.read_day("2027-01-31", "--on") == date(2027, 1, 31)
    with pytest.raises(InputError, match=r"--since: .* has no time zone"):
        dates.read_field("2027-01-31 14:00", "--since")
    with pytest.raises(InputError, match=r"--on: .* is a time"):
        dates.read_day("2027-01-31T23:30-05:00", "--on")

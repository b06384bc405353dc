"""Dates as people and programs write them. One that can be read in two ways is refused."""

import calendar
import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Literal, TypeAlias
from zoneinfo import ZoneInfo

from covey.core.errors import InputError, prefixed

if TYPE_CHECKING:
    from dateparser.date import DateDataParser

Order: TypeAlias = Literal["dmy", "mdy", "ymd"]

_ISO = re.compile(r"\d{4}-?\d\d-?\d\d([T ]\d\d:?\d\d(:?\d\d([.,]\d+)?)?(Z|[-+][\d:]+)?)?")
_NUMERIC = re.compile(r"\b\d\d?([-/. ]) ?\d\d?\1 ?(\d{4}|\d\d?)(?![\d:])")
_YEAR_FIRST = re.compile(r"\b\d{4}([-/. ]) ?\d\d?\1")
_CLOCK = re.compile(r"(?<![\d:+-])(\d\d?):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?(?![\d:])( ?[ap])?")
_EAST_ASIAN = re.compile(r"(\d{4}) ?[年년] ?(\d+) ?[月월] ?(\d+) ?[日일]")
_OFFSET_IN_HOURS = re.compile(r":[\d.]+ ?[-+]\d\d$")
_MONTH = re.compile("|".join(calendar.month_abbr[1:]), re.IGNORECASE)
# dateparser passes over words such as "about" and marks such as "?", and takes CST for one zone
_WORDS = {
    name.lower()[:length]
    for name in (*calendar.month_name, *calendar.day_name)
    for length in (3, 4, None)
} | {"st", "nd", "rd", "th", "of", "at", "t", "h", "a", "p", "m", "am", "pm", "z", "utc", "gmt"}
_SHEET_EPOCH = datetime(1899, 12, 30)  # noqa: DTZ001
_YEARS = range(1970, 9999)


@dataclass(frozen=True)
class Moment:
    """A time, or a whole day. Both ends are in UTC."""

    start: datetime
    end: datetime

    @property
    def last(self) -> datetime:
        """The last instant that lies in it."""
        return max(self.start, self.end - timedelta(microseconds=1))


def zone(name: str | None) -> tzinfo:
    """The time zone with a name such as Europe/Berlin, or UTC if there is no name."""
    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError):
        raise InputError(f"{name!r} is not a time zone; write one such as Europe/Berlin") from None


def read(
    text: str,
    order: Order | None = None,
    local: tzinfo | None = UTC,
    remedy: str = "write YYYY-MM-DD",
) -> Moment:
    """Read a day or a time. Raises `InputError`, with `remedy` if the order is in doubt.

    `order` is for dates that do not begin with the year. `local` is the zone of those that name
    none; if it is None, a day is in UTC and a time must name its zone.
    """
    text, quoted = " ".join(text.split()), repr(text[:60])
    readings = sorted(set(_readings(text, order).values()), key=lambda reading: reading[0].date())
    if len(readings) > 1:
        either = " or ".join(f"{time.day} {time:%B %Y}" for time, _ in readings)
        raise InputError(f"{quoted} is ambiguous: {either}; {remedy}")
    if not readings and order and _readings(text):
        raise InputError(f"{quoted} is not in the order {order}; write YYYY-MM-DD")
    if not readings or readings[0][0].year not in _YEARS:
        raise InputError(f"{quoted} is not a whole date; write YYYY-MM-DD")
    start, has_time = readings[0]
    if start.tzinfo and not has_time:  # the end of 25/03/2030-10:00 may be an hour or a zone
        raise InputError(f"{quoted} has a zone and no time; write YYYY-MM-DD, or YYYY-MM-DD HH:MM")
    if has_time and not (start.tzinfo or local):
        raise InputError(f"{quoted} has no time zone; add Z, or one such as +01:00")
    start = start.replace(tzinfo=start.tzinfo or local or UTC)
    end = start if has_time else start + timedelta(days=1)
    return Moment(start.astimezone(UTC), end.astimezone(UTC))


def read_field(text: str, field: str) -> Moment:
    """Read a day in UTC, or a time with its zone. An error names the option or field."""
    with prefixed(field):
        return read(text, local=None)


def read_day(text: str, field: str) -> date:
    """Read a day, and refuse a time. An error names the option or field."""
    moment = read_field(text, field)
    if moment.start == moment.end:
        raise InputError(f"{field}: {text!r} is a time; write only its day, as in 2027-01-31")
    return moment.start.date()


def only_order(text: str) -> Order | None:
    """The order that a date such as 25/03/2030 shows its writer to use."""
    numeric = _NUMERIC.match(text)
    orders = list(_readings(numeric[0])) if numeric else []
    return orders[0] if orders in (["dmy"], ["mdy"]) else None


def _readings(text: str, order: Order | None = None) -> dict[Order, tuple[datetime, bool]]:
    """What the text means in each order that it could have, and whether that has a time of day."""
    numeric = _NUMERIC.search(text)
    may_begin_with_year = numeric and len(numeric[2]) <= 2
    orders: tuple[Order, ...] = ("dmy", "mdy")
    if not numeric:
        orders = ("dmy",)
    elif order and (order != "ymd" or may_begin_with_year):
        orders = (order,)
    elif may_begin_with_year and numeric[1] == "-":
        orders += ("ymd",)
    return {tried: reading for tried in orders if (reading := _parse(text, tried))}


def _parse(text: str, order: Order) -> tuple[datetime, bool] | None:
    text = _EAST_ASIAN.sub(r"\1-\2-\3", text)
    if re.fullmatch(r"[2-7]\d{4}([.,]\d+)?", text):  # a spreadsheet's count of days
        seconds = round(float(text.replace(",", ".")) * 86_400)
        return _SHEET_EPOCH + timedelta(seconds=seconds), seconds % 86_400 != 0
    if re.fullmatch(r"[12]\d{9}(\d{3})?", text):  # Unix time, in seconds or milliseconds
        return datetime.fromtimestamp(int(text[:10]), UTC), True
    if len(text) > 60 or not _WORDS.issuperset(re.findall(r"[^\d ,./:+-]+", text.lower())):
        return None
    try:
        if iso := _ISO.fullmatch(text):
            return datetime.fromisoformat(text), iso[1] is not None
        if not any(pattern.search(text) for pattern in (_NUMERIC, _YEAR_FIRST, _MONTH)):
            return None  # dateparser would guess the order of 01/02-2030
        text, later = _at_one_oclock(text.lower())
        reading = _parse_cached(_OFFSET_IN_HOURS.sub(r"\g<0>:00", text), order)
        return reading and (reading[0] + later, reading[1])
    except (ValueError, ArithmeticError):
        return None


def _at_one_oclock(text: str) -> tuple[str, timedelta]:
    """The text with its time of day set to 1:00, and how much later the true time is.

    dateparser takes milliseconds. This way it reads each day of a sheet once, and not each row.
    """
    if not (clock := _CLOCK.search(text)):
        return text, timedelta()
    hours, minutes, seconds, am_or_pm = clock.groups("")
    if int(hours) > (12 if am_or_pm else 23):
        raise ValueError
    hour = int(hours) % 12 if am_or_pm else int(hours)
    later = timedelta(hours=hour - 1, minutes=int(minutes), seconds=float(seconds or 0))
    return f"{text[: clock.start()]}01:00:00{am_or_pm}{text[clock.end() :]}", later


@lru_cache(maxsize=2**15)
def _parse_cached(text: str, order: Order) -> tuple[datetime, bool] | None:
    parsed = _parser(order).get_date_data(text)
    return (parsed.date_obj, parsed.period == "time") if parsed.date_obj else None


@cache
def _parser(order: Order) -> "DateDataParser":
    from dateparser.date import DateDataParser

    settings = {
        "DATE_ORDER": order.upper(),
        "STRICT_DATE_ORDER": "all",
        "STRICT_PARSING": True,
        "PARSERS": ["absolute-time"],
        "RETURN_TIME_AS_PERIOD": True,
        "TIMEZONE": "UTC",  # in which a time that names a zone is given; others stay naive
        "RELATIVE_BASE": datetime(1999, 12, 31, 23, 59, 59),  # noqa: DTZ001
        "PREFER_DATES_FROM": "future",  # so the year 75 is 2075
    }
    return DateDataParser(languages=["en"], settings=settings)

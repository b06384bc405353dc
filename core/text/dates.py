"""Dates as people spell them. One that can be read in two ways is refused."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, tzinfo
from typing import Literal, TypeAlias, get_args
from zoneinfo import ZoneInfo

from dateutil import parser, tz

from covey.core.errors import InputError

Order: TypeAlias = Literal["dmy", "mdy", "ymd"]

_NUMERIC = re.compile(r"(\d{1,4})([-/. ]) ?(\d{1,2})\2 ?(\d{1,4})(?![\d:])\.?(.*)", re.ASCII)
_EAST_ASIAN = re.compile(r"(\d{4}) ?[年년] ?(\d+) ?[月월] ?(\d+) ?[日일]")
_TIME_OF_DAY = re.compile(
    r"|[T ,]*(at )?\d[\d:.,hms]* ?([ap]\.?m\.?)? ?(Z|UTC|GMT|[-+]\d\d?(:?\d\d)?)?", re.IGNORECASE
)
_SHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)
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
    try:
        return ZoneInfo(name) if name else UTC
    except (KeyError, ValueError, OSError):
        raise InputError(f"{name!r} is not a time zone; write one such as Europe/Berlin") from None


def read(
    text: str, order: Order | None = None, local: tzinfo = UTC, remedy: str = "write YYYY-MM-DD"
) -> Moment:
    """`order` is for dates that do not begin with the year, and `local` for those with no zone."""
    text = re.sub(r"(GMT|UTC) ?(?=[-+]\d)", "", " ".join(text.split()))  # dateutil turns that sign
    try:
        spelled = _spelled_out(text, order, remedy)
        first, second = (
            parser.parse(spelled, default=default, tzinfos=_known_zone)
            for default in (datetime(2000, 1, 1, 0), datetime(2004, 3, 3, 1))  # noqa: DTZ001
        )
        if first.date() != second.date() or first.year not in _YEARS:
            raise ValueError
        start = first.replace(tzinfo=first.tzinfo or local)
        end = start if first.hour == second.hour else start + timedelta(days=1)
        return Moment(start.astimezone(UTC), end.astimezone(UTC))
    except (ValueError, ArithmeticError):
        raise InputError(f"{text[:60]!r} is not a whole date; write YYYY-MM-DD") from None


def only_order(text: str) -> Order | None:
    """The order that a date such as 25/03/2030 shows its writer to use."""
    readings = _readings(found) if (found := _NUMERIC.fullmatch(text)) else {}
    return next(iter(readings)) if len(readings) == 1 and "ymd" not in readings else None


def _spelled_out(text: str, order: Order | None, remedy: str) -> str:
    """With no number whose meaning dateutil would have to guess."""
    text = _EAST_ASIAN.sub(r"\1-\2-\3", text)
    if found := _NUMERIC.fullmatch(text):
        readings = _readings(found, order)
        if len(days := sorted(set(readings.values()))) > 1:
            either = " or ".join(f"{day.day} {day:%B %Y}" for day in days)
            raise InputError(f"{text[:60]!r} is ambiguous: {either}; {remedy}")
        if not days:
            if order and _readings(found):
                raise InputError(f"{text[:60]!r} is not in the order {order}; write YYYY-MM-DD")
            raise ValueError
        if not _TIME_OF_DAY.fullmatch(found[5]):  # dateutil would take a second date for one
            raise ValueError
        return f"{days[0]}{found[5]}"
    if re.fullmatch(r"[2-7]\d{4}([.,]\d+)?", text):  # a spreadsheet's count of days
        days_s = round(float(text.replace(",", ".")) * 86_400)
        time = _SHEET_EPOCH + timedelta(seconds=days_s)
        return f"{time:%F %T}" if days_s % 86_400 else f"{time:%F}"
    if re.fullmatch(r"[12]\d{9}(\d{3})?", text):
        return datetime.fromtimestamp(int(text[:10]), UTC).isoformat()
    if len(text) > 60 or not re.search(r"^(19|20)\d{6}(T|$)|[A-Za-z]{3}", text):
        raise ValueError
    if re.search(r"\d[-/.]\d+[-/.]\d", text):
        word = re.match(r"([A-Za-z]+)[,.]* ", text)
        if not word or parser.parserinfo().weekday(word[1]) is None:
            raise ValueError
        return _spelled_out(text[word.end() :], order, remedy)
    return text


def _readings(found: re.Match[str], order: Order | None = None) -> dict[Order, date]:
    numbers = found[1], found[3], found[4]
    orders: tuple[Order, ...] = get_args(Order) if found[2] == "-" else ("dmy", "mdy")
    readings = {}
    for field_order in ("ymd",) if len(numbers[0]) == 4 else (order,) if order else orders:
        year, month, day = (numbers[field_order.index(letter)] for letter in "ymd")
        with suppress(ValueError):
            if len(year) in (2, 4) and len(day) <= 2:
                readings[field_order] = date(
                    int(year) + 2000 * (len(year) == 2), int(month), int(day)
                )
    return readings


def _known_zone(name: str | None, offset_s: int | None) -> tzinfo | None:
    """An abbreviation such as CST names several zones."""
    if offset_s is None and name:
        raise ValueError
    return None if offset_s is None else tz.tzoffset(None, offset_s)

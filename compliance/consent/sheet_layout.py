"""What the columns and titles of a consent sheet mean. No I/O.

Any word on a sheet could reverse or date its decisions. So whatever is not understood is a fault,
unless the officer has named it as something to ignore.
"""

import calendar
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import UTC, timedelta, timezone, tzinfo
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from covey.core.protocol.consent import Purpose
from covey.core.text.dates import Order
from covey.core.text.names import folded
from covey.core.text.sheets import Sheet

HEADER = "'subject', and either 'purpose' or a column for each purpose"


def spellings(**names: str) -> dict[str, str]:
    """Each name, and each word that is given for it, with the name that it stands for."""
    return {word: name for name, words in names.items() for word in (name, *words.split())}


PURPOSES = {purpose.value: purpose.value for purpose in Purpose} | spellings(
    record="recording",
    train="training",
    clips="clip",
    transcripts="transcript transcription",
    monitoring="monitor",
)
_ROLES = PURPOSES | spellings(
    subject="subjects subjectid subjectname datasubject datasubjectid owner ownerid person user "
    "userid customer customerid customernumber customerno",
    purpose="purposes",
    answer="consent consented consentgiven granted given decision status agreed action state",
    date="time timestamp when since from validfrom decided signed signedon grantedon grantedat "
    "givenon givenat consentedat consentedon dategiven dategranted datesigned dateof",
    until="validuntil expires expiresat expireson expiry expirydate expiration end enddate",
    withdrawn="withdrawnon withdrawnat withdrawaldate datewithdrawn dateofwithdrawal revoked "
    "revokedon revokedat revocationdate dateofrevocation",
    notice="noticeversion privacynotice version",
    method="how channel",
    by="recordedby takenby givenby actor",
    note="notes comment comments remark remarks reference",
)
_BRACKETS = re.compile(r"\(.*?\)|\[.*?\]")
_ZONE = re.compile(r"(?<![a-z])(?:utc|gmt) ?(?:([-+])(1[0-4]|0?\d)(?::?([0-5]\d))?)?(?![a-z\d])")
_ORDERS: dict[Order, str] = {"dmy": "ddmmyy(yy)?", "mdy": "mmddyy(yy)?", "ymd": "yy(yy)?mmdd"}
_PLAIN_HINT = re.compile(r"|yesno|yn|truefalse|optional|required|id|name|email|iso(8601)?")
_TITLE_WORDS = frozenset(
    """consent consents decisions answers responses register registry record records list log sheet
    table form forms report overview summary export exported generated created printed updated
    saved data subject subjects customer customers owner owners robot robots fleet covey privacy
    gdpr ccpa confidential internal total totals grand rows all the of for on at as by hand and
    in spring summer autumn winter q t z am pm utc sep tabelle feuil hoja blad foglio planilha
    """.split()  # noqa: SIM905
) | {name.lower() for name in (*calendar.month_name, *calendar.month_abbr, *calendar.day_name)}
_REFUSING = re.compile(
    r"withdr|revo[kc]|opt(ed|s)?[\W_]?out|refus|declin|den(y|ied|ial)|reject|object(s|ed|ion)"
    r"|unsubscr|cancel|rescind|widerr|abgelehnt|no[nt]?[\W_]?consent"
)
_LIMITING = re.compile(
    r"expir|lapse|terminat|suspend|pending|eras(e|ure)|delet|remov|invalid|unsigned|n't|said no"
    r"|disagree|oppos|inactive|\bpaus|on hold|chang(e|ed) (\w+ )?mind|\b(against|without|no [a-z])"
    r"|\b(not|never|no longer|no more|until|only|except|unless|void|stop(ped)?|end(s|ed))\b"
)


class Ignored:
    """What the officer has named: a column by its header or letter, a line, or a name."""

    def __init__(self, names: Collection[str]) -> None:
        self._given = {folded(name): name for name in names}
        self._used: set[str] = set()

    def has(self, *names: str) -> bool:
        matches = self._given.keys() & set(map(folded, names))
        self._used |= matches
        return bool(matches)

    def unused(self) -> list[str]:
        return [name for key, name in self._given.items() if key not in self._used]


@dataclass(frozen=True)
class Column:
    index: int
    zone: tzinfo | None = None  # that its header names
    order: Order | None = None  # likewise


@dataclass
class SheetLayout:
    columns: dict[str, Column] = field(default_factory=dict)  # by role, without the notes
    notes: list[int] = field(default_factory=list)
    faults: list[tuple[int, str]] = field(default_factory=list)

    @property
    def lists_grants(self) -> bool:
        """A long sheet with no column of answers."""
        return "purpose" in self.columns and "answer" not in self.columns


def is_header(row: list[str]) -> bool:
    roles = set(map(_role, row))
    return "subject" in roles and bool(roles & {"purpose", *Purpose})


def or_ignore(name: str) -> str:
    """The remedy that every doubt has."""
    return f"or if it changes no decision, ignore the column {name!r}"


def qualifies(text: str) -> bool:
    """Say whether free text has a word that may take back or limit a yes."""
    return refuses(text) or bool(_LIMITING.search(folded(text)))


def refuses(text: str) -> bool:
    return bool(_REFUSING.search(folded(text)))


def is_plain_title(text: str) -> bool:
    """Say whether a title or a footer has only words that say nothing of a decision."""
    rest = re.sub(r"page \d+( ?(of|/) ?\d+)?", "sheet", folded(text))
    words = re.findall(r"[^\W\d_]+|[^\w\s.,:;/#()='\"+*-]", rest)
    return bool(words) and _TITLE_WORDS.issuperset(words) and not re.search(r"[:=] ?0$", rest)


def read(sheet: Sheet, ignored: Ignored) -> SheetLayout:
    """Give each column its role, and list all that is not understood."""
    layout, line = SheetLayout(), sheet.header_line
    unknown, dropped = [], {}
    for index, name in enumerate(sheet.header):
        role, column = _role(name), _column(index, name)
        if ignored.has(name, letters(index)):
            dropped[role] = name
        elif not (role and column):
            unknown.append(index)
        elif role == "note":
            layout.notes.append(index)
        elif (first := layout.columns.setdefault(role, column)) != column:
            both = f"{sheet.header[first.index]!r} and {name!r} both give the {role}"
            layout.faults.append((line, f"{both}; remove one, {or_ignore(letters(index))}"))
    for index in unknown:
        name, cells = sheet.header[index], [row[index] for _, row in sheet.rows if index < len(row)]
        if (any(cells) or (name and layout.lists_grants)) and not _counts_rows(cells):
            layout.faults.append((line, _doubt_of_column(index, name, layout)))
    layout.faults += [
        (line, f"{dropped[role]!r} gives the {role}, and cannot be ignored")
        for role in ("subject", "purpose", "answer")
        if role in dropped and role not in layout.columns
        if role == "subject" or not layout.columns.keys() & set(Purpose)
    ]
    if layout.columns.keys() & set(Purpose) and (
        long := layout.columns.keys() & {"purpose", "answer"}
    ):
        name = sheet.header[layout.columns[min(long)].index]
        both = f"it has {name!r} and a column for a purpose too"
        layout.faults.append((line, f"{both}; keep one of the forms"))
    layout.faults += _doubts_around(sheet, ignored)
    return layout


def doubt_of_text(line: int, row: list[str]) -> Iterator[tuple[int, str]]:
    """Of a line that gives no answer: a title, a heading between rows, or a footer."""
    if not is_plain_title(text := " ".join(filter(None, row))):
        remedy = f"say it in a column, {or_ignore(f'line {line}')}"
        yield line, f"{text[:60]!r} is not understood, and may change what rows mean; {remedy}"


def _doubts_around(sheet: Sheet, ignored: Ignored) -> Iterator[tuple[int, str]]:
    for line, row in sheet.titles:
        if not ignored.has(f"line {line}", " ".join(filter(None, row))):
            yield from doubt_of_text(line, row)
    for line, mark in sheet.marks.items():
        if not ignored.has(f"line {line}", mark):
            yield line, f"it has {mark}; say in a column what is meant, {or_ignore(mark)}"
    line, name = sheet.header_line, sheet.name
    is_plain = not refuses(name) if sheet.was_chosen else is_plain_title(name)
    if name and not (ignored.has(name) or is_plain):
        yield line, f"the sheet's name may change what rows mean; rename it, {or_ignore(name)}"
    for other in sheet.others:
        if not ignored.has(other):
            yield line, f"the sheet {other!r} is not understood; merge it, {or_ignore(other)}"
    if sheet.has_comments and not ignored.has("cell comments"):
        yield line, f"cells have comments; move them to a column, {or_ignore('cell comments')}"


def _doubt_of_column(index: int, name: str, layout: SheetLayout) -> str:
    if not name:
        return f"{letters(index)} has no name; name it, {or_ignore(letters(index))}"
    remedy = "rename it"
    if _role(name):
        remedy = "leave only its name, with any time zone written like (UTC+09:00)"
    elif layout.lists_grants:
        remedy = "if it says yes or no, name it 'consent'"
    return f"the column {name[:60]!r} is not understood; {remedy}, {or_ignore(name[:200])}"


def _role(name: str) -> str | None:
    key = re.sub(r"[\W_]", "", _ZONE.sub("", _BRACKETS.sub("", folded(name))))
    return _ROLES.get(key) or _ROLES.get(re.sub(r"^consent(to)?|consent$", "", key))


def _column(index: int, name: str) -> Column | None:
    """None if its header says more than a role, a time zone and the order of dates."""
    text, zones, order = folded(name), list[tzinfo](), None
    for sign, hours, minutes in _ZONE.findall(text):
        offset = timedelta(hours=int(hours or 0), minutes=int(minutes or 0))
        zones.append(timezone(-offset if sign == "-" else offset) if sign else UTC)
    text = _ZONE.sub("", text)
    for bracket in _BRACKETS.findall(text):
        inside = bracket[1:-1].strip(" ,")
        hint = re.sub(r"[ ,./:-]|hh:mm(:ss)?", "", inside)
        orders = [name for name, pattern in _ORDERS.items() if re.fullmatch(pattern, hint)]
        if orders:
            order = orders[0]
        elif "/" in inside and not _PLAIN_HINT.fullmatch(hint) and inside in _places():
            zones.append(ZoneInfo(_places()[inside]))
        elif not _PLAIN_HINT.fullmatch(hint):
            return None
    if len(zones) > 1 or re.search(r"[^\w .:?*#'-]", _BRACKETS.sub("", text)):
        return None
    return Column(index, zones[0] if zones else None, order)


@cache
def _places() -> dict[str, str]:
    return {place.lower(): place for place in available_timezones()}


def _counts_rows(cells: list[str]) -> bool:
    """An index, as pandas writes one. Fewer than three numbers could be answers."""
    counts = ([str(start + row) for row in range(len(cells))] for start in (0, 1))
    return len(cells) >= 3 and cells in counts


def letters(index: int) -> str:
    """A column, as a spreadsheet names it."""
    name, number = "", index + 1
    while number:
        number, letter = divmod(number - 1, 26)
        name = chr(ord("A") + letter) + name
    return f"column {name}"

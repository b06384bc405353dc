"""Turn the rows of a consent sheet into answers. No I/O.

A long sheet has a column that names the purpose. A wide one has a column for each purpose.
A row that could be read in two ways is a fault, and so is all that `sheet_layout` does not know.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import tzinfo

from covey.compliance.consent import sheet_layout
from covey.compliance.consent.decisions import Terms
from covey.compliance.consent.sheet_layout import PURPOSES, Ignored, SheetLayout, spellings
from covey.core.errors import InputError
from covey.core.protocol.consent import FIRST_PURPOSES, Method, Purpose
from covey.core.system.files import check
from covey.core.text import dates
from covey.core.text.dates import Moment, Order
from covey.core.text.delimited import MISSING
from covey.core.text.names import folded
from covey.core.text.sheets import Sheet

_ANSWERS = spellings(
    yes="y true 1 1.0 x ✓ ✔ ☑ ✅ grant granted given agree agreed accepted consented optin optedin "
    "ja wahr oui vrai sí si verdadero",
    no="n false 0 0.0 ✗ ✘ ❌ withdraw withdrawn withdrew revoke revoked refused declined denied "
    "optout optedout nein falsch non faux falso",
)
_METHODS = spellings(
    app="mobile",
    web="website online portal",
    paper="letter written",
    email="",
    spoken="verbal oral phone telephone",
)
_TICKS = frozenset("✓✔☑✅")
_NOT_WITHDRAWN = frozenset(
    ("no", "n", "false", "0", "0.0", "nein", "falsch", "non", "faux", "falso")
)
_TEXTS = "subject", "notice", "by", "method"
_NO_END = re.compile(r"never$|9999-12-31|(31\D12|12\D31)\D9999")
_DAY_S = 86_400
_DASHES = frozenset(("", "-"))
_BLANK = MISSING - {"#n/a", "?", "none"}  # #N/A is a formula that failed
_NO_LIMIT = _DASHES | {"none", "never"}  # an end that is "not available" may well exist


@dataclass(frozen=True, kw_only=True)
class ConsentAnswer:
    line: int
    subject: str
    purpose: Purpose
    agrees: bool
    when: Moment | None
    terms: Terms


@dataclass
class ConsentRows:
    answers: list[ConsentAnswer] = field(default_factory=list)
    faults: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    silent: dict[int, str] = field(default_factory=dict)  # by line: a subject, or else a heading


def read(
    sheet: Sheet, order: Order | None, local: tzinfo, notice: str | None, ignored: Ignored
) -> ConsentRows:
    """Give a sheet's answers, and all its faults. `notice` is for the rows that name none."""
    layout = sheet_layout.read(sheet, ignored)
    reading = ConsentRows(faults=layout.faults, warnings=list(sheet.warnings))
    kept = [(line, row) for line, row in sheet.rows if not ignored.has(f"line {line}")]
    if layout.faults:
        return reading
    rows = [(line, _cells(layout, row), row) for line, row in kept]
    spelled = {cell for _, cells, _ in rows for role, cell in cells.items() if role not in _TEXTS}
    style = _Style(layout, order, _only_order(spelled), local, _is_cross_unclear(spelled))
    for line, cells, row in rows:
        filled = list(filter(None, row))
        if len(filled) == 1 and len(re.findall(r"[,;\t|]", row[0])) >= len(sheet.header) - 1 > 1:
            reading.faults.append((line, "it has another separator than the header"))
        elif _is_sum(cells):
            reading.warnings.append(f"line {line} is a total, and was left out")
        elif len(filled) == 1 and filled[0] == cells.get("subject"):
            reading.silent[line] = filled[0]
        elif len(filled) == 1 and not ignored.has(filled[0]):
            reading.faults += sheet_layout.doubt_of_text(line, row)
        elif len(filled) > 1:
            _read_row(_Row(line, cells, row, style), len(sheet.header), notice, reading)
    if style.used_order:
        fits = "the only order that fits them all"
        reading.warnings.append(f"dates were read as {style.shown_order}, {fits}")
    return reading


@dataclass
class _Style:
    """What holds for all of a sheet's rows."""

    layout: SheetLayout
    order: Order | None
    shown_order: Order | None  # by its dates
    local: tzinfo
    is_cross_unclear: bool
    used_order: bool = False


def _read_row(row: "_Row", width: int, notice: str | None, reading: ConsentRows) -> None:
    if any(row.texts[width:]):
        row.faults.append("it has more cells than the header; put quotes around text")
    answers = list(row.answers(notice))
    grants = any(answer.agrees for answer in answers)
    if grants and len(row.texts) < width and row.ends_with_dated_yes():
        row.faults.append("it has fewer cells than the header, so its date may be misplaced")
    if grants or not answers:
        row.check_remarks()
    if not (answers or row.faults):
        reading.silent[row.line] = row.cells["subject"]
    reading.answers += answers
    reading.faults += [(row.line, fault) for fault in dict.fromkeys(row.faults)]


@dataclass
class _Row:
    line: int
    cells: dict[str, str]  # those that are filled, by role
    texts: list[str]
    style: _Style
    faults: list[str] = field(default_factory=list)

    def answers(self, notice: str | None) -> Iterator[ConsentAnswer]:
        if not (subject := self.cells.get("subject", "")):
            self.faults.append("it names no subject")
        when, terms = self._moment("date"), self._terms(notice)
        ended, layout = self._read_answer("withdrawn"), self.style.layout
        has_ended = bool(ended and ended[0])
        if is_long := "purpose" in layout.columns:
            answer = (True, None) if layout.lists_grants else self._read_answer("answer")
            by_purpose = dict.fromkeys(self._purposes(needed=bool(answer) or has_ended), answer)
        else:
            by_purpose = {purpose: self._read_answer(purpose) for purpose in Purpose}
        if has_ended and not (is_long or any(by_purpose.values()) or self.faults):
            self.faults.append("it is withdrawn, and names no purpose; write no under each")
        is_dated = layout.columns.keys() & {"date", "withdrawn"}
        if layout.lists_grants and is_dated and not (self._filled("date") or has_ended):
            self.faults.append("it has neither a date nor a withdrawal; add a column 'consent'")
        for purpose, answer in by_purpose.items():
            acts = [(answer[0], answer[1] or when)] if answer else []
            if ended and has_ended and (answer or is_long):
                acts = [(agrees, moment) for agrees, moment in acts if agrees and moment]
                if any(moment and ended[1] and ended[1].last < moment.start for _, moment in acts):
                    self.faults.append("it was withdrawn before it was given; use a row for each")
                acts.append((False, ended[1]))
            if is_long and self._purpose_words() == ["all"] and purpose not in FIRST_PURPOSES:
                acts = [(agrees, moment) for agrees, moment in acts if not agrees]
            for agrees, moment in acts if subject else ():
                yield ConsentAnswer(
                    line=self.line,
                    subject=subject,
                    purpose=purpose,
                    agrees=agrees,
                    when=moment,
                    terms=terms,
                )

    def check_remarks(self) -> None:
        """Free text is kept and not read, so it must not be where the decision is."""
        for text in *self._notes(), *(self.cells.get(role, "") for role in _TEXTS[1:]):
            is_no = _answer(text) == "no" and not text[0].isdigit()
            if is_no or sheet_layout.qualifies(text):
                column = sheet_layout.letters(self.texts.index(text))
                remedy = f"say it in the other columns, {sheet_layout.or_ignore(column)}"
                self.faults.append(f"{text[:60]!r} may take back or limit a yes; {remedy}")

    def ends_with_dated_yes(self) -> bool:
        return any(
            column.index == len(self.texts) - 1
            and role in self.cells
            and not _answer(self.texts[-1])
            for role, column in self.style.layout.columns.items()
            if role in (*Purpose, "answer")
        )

    def _notes(self) -> list[str]:
        return [self.texts[index] for index in self.style.layout.notes if index < len(self.texts)]

    def _purpose_words(self) -> list[str]:
        return re.findall(r"[^\s,;/|+&]+", folded(self.cells.get("purpose", "")))

    def _purposes(self, *, needed: bool) -> list[Purpose]:
        words = self._purpose_words()
        if words == ["all"]:
            return list(Purpose)
        words = [word for word in words if word != "and"]
        if (needed and not words) or not PURPOSES.keys() >= set(words):
            named = self.cells.get("purpose", "")[:60]
            self.faults.append(f"{named!r} is not a purpose; use {', '.join(Purpose)}")
        return [Purpose(PURPOSES[word]) for word in words if word in PURPOSES]

    def _read_answer(self, role: str) -> tuple[bool, Moment | None] | None:
        """Yes, no, or the date of a yes."""
        if (cell := self._filled(role)) is None:
            return None
        if folded(cell) == "x" and self.style.is_cross_unclear:
            self.faults.append(f"{role} is {cell!r}, which may mean no here; write yes or no")
            return None
        answer = _answer(cell)
        if role == "withdrawn" and answer == "no" and folded(cell) not in _NOT_WITHDRAWN:
            if sheet_layout.refuses(cell):  # "revoked" under "Revoked" is no double negative
                return True, None
            answer = None  # a cross may be what marks the withdrawal
        if answer:
            return answer == "yes", None
        if len(re.findall(r"\d", cell)) < 3:
            self.faults.append(f"{role} is {cell[:60]!r}; write yes, no, or leave it empty")
            return None
        return (True, moment) if (moment := self._moment(role)) else None

    def _moment(self, role: str) -> Moment | None:
        cell = self._filled(role)
        if cell is None or (role == "until" and _NO_END.match(folded(cell))):
            return None
        style, column = self.style, self.style.layout.columns[role]
        if not (order := style.order or column.order) and (order := style.shown_order):
            style.used_order = True
        try:
            remedy = "choose the order of dates, dmy or mdy"
            moment = dates.read(cell, order, column.zone or style.local, remedy)
        except InputError as error:
            self.faults.append(f"{role}: {error}")
            return None
        if moment.start.timestamp() < _DAY_S:
            self.faults.append(f"{role} is {cell!r}, which programs write for no date; correct it")
            return None
        return moment

    def _terms(self, notice: str | None) -> Terms:
        how, until = self.cells.get("method", ""), self._moment("until")
        words = re.findall(r"\w+", folded(how).replace("e-mail", "email"))
        method = next((_METHODS[word] for word in words if word in _METHODS), Method.UNSTATED)
        notes = self._notes() if folded(how) == method else [how, *self._notes()]
        fields = {
            "method": method,
            "notice": self._filled("notice") or notice,
            "until": until and until.end,
            "by": self.cells.get("by"),
            "note": "; ".join(filter(None, notes)) or None,
        }
        try:
            return check(Terms, fields, "a cell does not fit")
        except InputError as error:
            self.faults.append(str(error))
            return Terms()

    def _filled(self, role: str) -> str | None:
        cell = self.cells.get(role, "")
        blank = _NO_LIMIT if role in ("until", "withdrawn") else _BLANK
        return None if folded(cell) in blank else cell


def _cells(layout: SheetLayout, row: list[str]) -> dict[str, str]:
    columns = layout.columns.items()
    return {
        role: row[column.index]
        for role, column in columns
        if column.index < len(row) and row[column.index]
    }


def _answer(cell: str) -> str | None:
    return _ANSWERS.get(re.sub(r"(?<=\w)[ _-](?=[a-z])", "", folded(cell)))


def _only_order(cells: set[str]) -> Order | None:
    shown = set(filter(None, map(dates.only_order, cells)))
    return shown.pop() if len(shown) == 1 else None


def _is_cross_unclear(cells: set[str]) -> bool:
    """An x is a yes, unless another mark says yes and the x may be what says no."""
    others = {folded(cell) for cell in cells} - {"x"}
    answers = set(map(_answer, others))
    return bool(others & _TICKS) or ("yes" in answers and "no" not in answers)


def _is_sum(cells: dict[str, str]) -> bool:
    is_named = re.fullmatch(r"(grand )?totals?:?", folded(cells.get("subject", "")))
    return bool(is_named) and not any(map(sheet_layout.qualifies, cells.values()))

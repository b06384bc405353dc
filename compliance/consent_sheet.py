"""Turn the rows of a consent sheet into answers. No I/O.

A long sheet has a column that names the purpose. A wide one has a column for each purpose.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import tzinfo

from covey.compliance.consent import Terms
from covey.core import dates
from covey.core.consent import FIRST_PURPOSES, Method, Purpose
from covey.core.dates import Moment, Order
from covey.core.delimited import MISSING
from covey.core.errors import InputError
from covey.core.files import check
from covey.core.sheets import Sheet
from covey.core.text.names import folded

HEADER = "'subject', and either 'purpose' or a column for each purpose"


def _spellings(**names: str) -> dict[str, str]:
    return {word: name for name, words in names.items() for word in (name, *words.split())}


_PURPOSES = _spellings(
    record="recording",
    train="training",
    clips="clip",
    transcripts="transcript transcription",
    monitoring="monitor",
    statistics="",
)
_COLUMNS = _PURPOSES | _spellings(
    subject="subjects subjectid subjectname datasubject datasubjectid owner ownerid person user",
    purpose="purposes",
    answer="consent consented consentgiven granted given decision status agreed action state",
    date="time timestamp when since from validfrom decided signed signedon grantedon grantedat "
    "givenon givenat consentedat consentedon dategiven dategranted datesigned dateof",
    until="validuntil expires expiresat expireson expiry expirydate expiration end enddate",
    withdrawn="withdrawnon withdrawnat withdrawaldate datewithdrawn revoked revokedon revokedat",
    notice="noticeversion privacynotice version",
    method="how channel",
    by="recordedby takenby givenby actor",
    note="notes comment comments remarks reference",
)
_ANSWERS = _spellings(
    yes="y true 1 1.0 x ✓ ✔ ☑ ✅ grant granted given agree agreed accepted consented optin optedin "
    "ja wahr oui vrai sí si verdadero",
    no="n false 0 0.0 ✗ ✘ ❌ withdraw withdrawn withdrew revoke revoked refused declined denied "
    "optout optedout nein falsch non faux falso",
)
_METHODS = _spellings(
    app="mobile",
    web="website online portal",
    paper="letter written",
    email="",
    spoken="verbal oral phone telephone",
)


@dataclass(frozen=True, kw_only=True)
class Answer:
    line: int
    subject: str
    purpose: Purpose
    agrees: bool
    when: Moment | None
    terms: Terms


@dataclass
class Reading:
    answers: list[Answer] = field(default_factory=list)
    faults: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_header(row: list[str]) -> bool:
    roles = set(map(_role, row))
    return "subject" in roles and bool(roles & {"purpose", *Purpose})


def read(sheet: Sheet, order: Order | None, local: tzinfo, notice: str | None) -> Reading:
    """`notice` is for the rows that name none."""
    columns, reading = _columns(sheet.header), Reading(warnings=list(sheet.warnings))
    if unused := [each for each in sheet.header if each and not _role(each)]:
        if "purpose" in columns and "answer" not in columns:
            raise InputError(f"if one of {unused} says yes or no, name it 'consent'; or add one")
        reading.warnings.append(f"these columns were left out: {', '.join(unused)}")
    rows = [
        (line, {role: row[at] for role, at in columns.items() if at < len(row) and row[at]}, row)
        for line, row in sheet.rows
    ]
    spelled = {cell for _, cells, _ in rows for role, cell in cells.items() if role not in _TEXTS}
    if order is None and len(shown := set(filter(None, map(dates.only_order, spelled)))) == 1:
        order = shown.pop()
        reading.warnings.append(f"dates were read as {order}, the only order that fits them all")
    for line, cells, row in rows:
        if not any(row[1:]) and len(re.findall(r"[,;\t|]", row[0])) >= len(columns) - 1 > 1:
            reading.faults.append((line, "it has another separator than the header"))
            continue
        if _is_remark(row, cells):
            reading.warnings.append(f"line {line} gives no answer, and was left out")
            continue
        reader = _Row(line, cells, order, local)
        if any(row[len(sheet.header) :]):
            reader.faults.append("it has more cells than the header; put quotes around text")
        found = list(reader.answers(notice, implied="answer" not in columns))
        if not (found or reader.faults):
            reading.warnings.append(f"line {line} gives no answer, and was left out")
        reading.answers += found
        reading.faults += [(line, each) for each in dict.fromkeys(reader.faults)]
    return reading


_NO_END = re.compile(r"never$|9999-12-31|(31\D12|12\D31)\D9999")
_TEXTS = "subject", "notice", "by", "note"


@dataclass
class _Row:
    line: int
    cells: dict[str, str]
    order: Order | None
    local: tzinfo
    faults: list[str] = field(default_factory=list)

    def answers(self, notice: str | None, *, implied: bool) -> Iterator[Answer]:
        """`implied` is for a long sheet that lists grants alone."""
        if not (subject := self.cells.get("subject", "")):
            self.faults.append("it names no subject")
        when, terms = self._moment("date"), self._terms(notice)
        ended = self._said("withdrawn")
        said = {each: self._said(each) for each in Purpose}
        is_long = not said.keys() & self.cells.keys()
        if is_long:
            answer = (True, None) if implied else self._said("answer")
            said = dict.fromkeys(self._purposes(needed=bool(answer) and not implied), answer)
        for purpose, answer in said.items():
            found = [(answer[0], answer[1] or when)] if answer else []
            if ended and ended[0] and (answer or "purpose" in self.cells):
                found = [each for each in found if each[0] and each[1]] + [(False, ended[1])]
            if is_long and self._purpose_words() == ["all"] and purpose not in FIRST_PURPOSES:
                found = [(agrees, moment) for agrees, moment in found if not agrees]
            for agrees, moment in found if subject else ():
                yield Answer(
                    line=self.line,
                    subject=subject,
                    purpose=purpose,
                    agrees=agrees,
                    when=moment,
                    terms=terms,
                )

    def _purpose_words(self) -> list[str]:
        return re.findall(r"[^\s,;/|+&]+", folded(self.cells.get("purpose", "")))

    def _purposes(self, *, needed: bool) -> list[Purpose]:
        words = self._purpose_words()
        if words == ["all"]:
            return list(Purpose)
        words = [each for each in words if each != "and"]
        if (needed and not words) or not _PURPOSES.keys() >= set(words):
            named = self.cells.get("purpose", "")[:60]
            self.faults.append(f"{named!r} is not a purpose; use {', '.join(Purpose)}")
        return [Purpose(_PURPOSES[each]) for each in words if each in _PURPOSES]

    def _said(self, role: str) -> tuple[bool, Moment | None] | None:
        """Yes, no, or the date of a yes."""
        if (cell := self._filled(role)) is None:
            return None
        if answer := _ANSWERS.get(re.sub(r"(?<=\w)[ _-](?=[a-z])|\ufe0f", "", folded(cell))):
            return answer == "yes", None
        if len(re.findall(r"\d", cell)) < 3:
            self.faults.append(f"{role} is {cell[:60]!r}; write yes, no, or leave it empty")
            return None
        return (True, moment) if (moment := self._moment(role)) else None

    def _moment(self, role: str) -> Moment | None:
        cell = self._filled(role)
        if cell is None or (role == "until" and _NO_END.match(folded(cell))):
            return None
        try:
            return dates.read(cell, self.order, self.local, "give --dates dmy or --dates mdy")
        except InputError as error:
            self.faults.append(f"{role}: {error}")
            return None

    def _terms(self, notice: str | None) -> Terms:
        how, until = self.cells.get("method", ""), self._moment("until")
        words = re.findall(r"\w+", folded(how).replace("e-mail", "email"))
        method = next((_METHODS[each] for each in words if each in _METHODS), Method.UNSTATED)
        notes = [how] * (folded(how) != method) + [self.cells.get("note")]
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
        return None if folded(cell) in _BLANK else cell


_BLANK = MISSING - {"#n/a"} | {"\N{EN DASH}", "\N{EM DASH}"}  # #N/A is a formula that failed


def _role(name: str) -> str | None:
    key = re.sub(r"\(.*?\)|\[.*?\]|[\W_]", "", folded(name))
    return _COLUMNS.get(key) or _COLUMNS.get(re.sub(r"^consent(to)?|consent$|utc$", "", key))


def _columns(header: list[str]) -> dict[str, int]:
    columns: dict[str, int] = {}
    for at, name in enumerate(header):
        if (role := _role(name)) and columns.setdefault(role, at) != at:
            first = header[columns[role]]
            raise InputError(f"{first!r} and {name!r} both give the {role}; rename or remove one")
    if columns.keys() & set(Purpose) and (long := columns.keys() & {"purpose", "answer"}):
        named = header[columns[min(long)]]
        raise InputError(f"it has {named!r} and a column for a purpose too; keep one of the forms")
    return columns


def _is_remark(row: list[str], cells: dict[str, str]) -> bool:
    """A comment, a footer or a sum."""
    alone = not any(row[1:])
    is_sum = re.fullmatch(r"(grand )?totals?:?", folded(cells.get("subject", "")))
    return bool(is_sum) or alone

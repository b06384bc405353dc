"""Turn the rows of a sheet of invitations into robots and their subjects. No I/O.

The subjects decide whose consent a robot needs. So a column or a cell that might name one, and is
not understood, stops the whole sheet.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from covey.core.errors import InputError, give
from covey.core.text.delimited import MISSING
from covey.core.text.names import folded
from covey.core.text.sheets import Sheet

HEADER = "'robot' and 'subject', and perhaps 'site' and 'hardware'"

_SPELLINGS = {
    "robot": "robot robots robotid robotname",
    "subject": "subject subjects subjectid subjectname datasubject owner owners ownerid ownername",
    "site": "site sitename siteid location",
    "hardware": "hardware hardwaremodel model robotmodel",
    "note": "note notes comment comments remark remarks",
}
_ROLES = {word: role for role, words in _SPELLINGS.items() for word in words.split()}
_TOTALS = "total", "totals", "sum", "count"


@dataclass(frozen=True, kw_only=True)
class InvitationRow:
    line: int = field(compare=False)
    robot: str
    subjects: tuple[str, ...]
    site: str | None
    hardware: str | None


@dataclass
class InvitationRows:
    entries: list[InvitationRow] = field(default_factory=list)
    faults: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def is_header(row: list[str]) -> bool:
    return {"robot", "subject"} <= set(map(_role, row))


def read(sheet: Sheet, ignore: Collection[str] = ()) -> InvitationRows:
    """Read each robot once. `ignore` names the columns to leave out."""
    roles, reading = _roles(sheet, ignore), InvitationRows(warnings=list(sheet.warnings))
    first: dict[str, InvitationRow] = {}
    for line, row in sheet.rows:
        if _is_remark(row):
            reading.warnings.append(f"line {line} names no robot, and was left out")
            continue
        cells: dict[str | None, list[str]] = {}
        for role, cell in zip(roles, row, strict=False):
            if cell.casefold() not in MISSING:
                cells.setdefault(role, []).append(cell)
        entry = InvitationRow(
            line=line,
            robot=cells.get("robot", [""])[0],
            subjects=tuple(cells.get("subject", ())),
            site=next(iter(cells.get("site", ())), None),
            hardware=next(iter(cells.get("hardware", ())), None),
        )
        faults = list(_faults(entry, row, sheet.header, roles))
        earlier = first.setdefault(folded(entry.robot), entry)
        if entry.robot and earlier != entry:
            faults.append(f"{entry.robot} is on line {earlier.line} too; give each robot one row")
        reading.faults += [(line, fault) for fault in faults]
        if earlier is entry and not faults:
            reading.entries.append(entry)
    return reading


def _faults(
    entry: InvitationRow, row: list[str], header: list[str], roles: list[str | None]
) -> Iterator[str]:
    if any(row[len(header) :]) or any(
        cell and not role for role, cell in zip(roles, row, strict=False)
    ):
        yield "a cell lies under no heading; name its column, and put quotes around commas"
    if not entry.robot:
        yield "it names no robot"
    if not entry.subjects:
        yield "it names no subject"
    for heading, role, cell in zip(header, roles, row, strict=False):
        separators = "[;|\n,]" if _letters(heading).endswith("s") else "[;|\n]"
        if role == "subject" and re.search(separators, cell):
            yield f"{cell!r} may be several subjects; give each a column, such as 'subject 2'"


def _roles(sheet: Sheet, ignore: Collection[str]) -> list[str | None]:
    ignored = set(map(folded, ignore))
    roles = ["note" if folded(name) in ignored else _role(name) for name in sheet.header]
    filled = {
        column
        for _, row in sheet.rows
        if not _is_remark(row)
        for column, cell in enumerate(row)
        if cell
    }
    for column, (name, role) in enumerate(zip(sheet.header, roles, strict=True)):
        if name and role is None and column in filled:
            raise InputError(
                f"the column {name!r} is not robot, subject, site or hardware",
                give(f"rename it, or give {{}} {name!r}", "ignore", advice="rename or ignore it"),
            )
        if role not in (None, "subject", "note") and roles.count(role) > 1:
            raise InputError(
                f"two columns give the {role}",
                give(f"remove one, or give {{}} {name!r}", "ignore", advice="remove one"),
            )
    return roles


def _is_remark(row: list[str]) -> bool:
    """A comment, a line of totals, or a sentence that stands alone."""
    first, *others = [cell for cell in row if cell] or [""]
    is_total = folded(first).rstrip(":") in _TOTALS and not any(map(_letters, others))
    is_sentence = " " in first and not others and not re.search("[,;|\t]", first)
    return first.startswith("#") or is_total or is_sentence


def _role(heading: str) -> str | None:
    return _ROLES.get(_letters(heading))


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, folded(text)))

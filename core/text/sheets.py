"""A small table that a person keeps, as CSV or xlsx, read whole and as text."""

import io
import posixpath
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime, time
from typing import Any

from covey.core.errors import InputError, give
from covey.core.system.files import InputFile, read_limited
from covey.core.text import delimited
from covey.core.text.delimited import Row

MAX_BYTES = 2**23
MAX_UNPACKED_BYTES = 2**26
MAX_ROWS = 50_000
_MAX_CELLS = 5_000_000  # with the empty ones
_LAST_ROW = 2**20  # of a worksheet
_HEADER_WITHIN = 100  # rows
_MERGED = re.compile(rb'mergeCell ref="[A-Z]+(\d+):[A-Z]+(\d+)"')


@dataclass(frozen=True, kw_only=True)
class Sheet:
    """A table, with all else in its file that a reader of it would see."""

    header: list[str]
    header_line: int
    rows: list[Row]  # below it
    titles: list[Row]  # above it
    warnings: list[str]
    name: str = ""  # of the worksheet
    was_chosen: bool = False  # by its name
    others: tuple[str, ...] = ()  # worksheets that are not empty
    marks: dict[int, str] = field(default_factory=dict)  # by line, what its text does not show
    has_comments: bool = False


@dataclass
class _Table:
    rows: list[Row]
    is_visible: bool = True
    marks: dict[int, str] = field(default_factory=dict)
    has_comments: bool = False


def read(
    path: InputFile,
    is_header: Callable[[list[str]], bool],
    wanted: str,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Sheet:
    """Titles may stand above the header. `wanted` says what a header has."""
    data = read_limited(path, MAX_BYTES, "split it")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: an old or locked workbook; save it as xlsx with no password")
    notes: list[str] = []
    if data.startswith(b"PK\x03\x04"):
        tables = _worksheets(path, data, sheet)
    else:
        tables = {"": _Table(_text_rows(path, _text(path, data, encoding, notes), is_header))}
    headers = {
        name: positions[0]
        for name, table in tables.items()
        if table.is_visible
        if (positions := [index for index, row in enumerate(_top(table)) if is_header(row)])
    }
    if not headers:
        top = [list(filter(None, row)) for table in tables.values() for row in _top(table)]
        columns = ", ".join(repr(cell[:40]) for cell in max(top, key=len, default=[])[:12])
        hint = f". Its columns seem to be {columns}" if columns else ""
        raise InputError(f"{path}: no header was found; it needs a row with {wanted}{hint}")
    if len(headers) > 1:
        raise InputError(
            f"{path}: the sheets {', '.join(headers)} all fit",
            give("name one with {}", "sheet", advice="name the sheet"),
        )
    ((name, position),) = headers.items()
    table = tables.pop(name)
    (header_line, header), *rows = table.rows[position:]
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path}: more than {MAX_ROWS:,} rows; split it")
    others = tuple(other for other in tables if tables[other].rows)
    notes += [f"the sheet {other} was left out" for other in others]
    return Sheet(
        header=header,
        header_line=header_line,
        rows=[(line, row) for line, row in rows if row != header],
        titles=table.rows[:position],
        warnings=notes,
        name=name,
        was_chosen=sheet is not None,
        others=others,
        marks={line: mark for line, mark in table.marks.items() if line >= header_line},
        has_comments=table.has_comments,
    )


def _top(table: _Table) -> list[list[str]]:
    return [row for _, row in table.rows[:_HEADER_WITHIN]]


def _text_rows(path: InputFile, text: str, is_header: Callable[[list[str]], bool]) -> list[Row]:
    lines = io.StringIO(text, newline=None).readlines()
    top = lines[:_HEADER_WITHIN]
    for separator in delimited.SEPARATORS:  # the header decides, for a cell may hold any of them
        with suppress(InputError):  # under a wrong separator the quotes need not pair up
            if any(is_header(row) for _, row in delimited.rows(path, top, separator)):
                break
    else:
        separator = delimited.detect_separator(lines, typical="".join(top))
    return list(delimited.rows(path, lines, separator))


def _text(path: InputFile, data: bytes, encoding: str | None, notes: list[str]) -> str:
    codec = encoding or delimited.detect_encoding(data)
    if codec == "cp1252" and not encoding:
        notes.append("it is not UTF-8, and was read as cp1252; name its encoding if that is wrong")
    try:
        if codec and "\0" not in (text := data.decode(codec)):
            return text.removeprefix("\ufeff")
    except UnicodeError:
        pass
    except LookupError:
        raise InputError(f"{codec!r} is not an encoding; write one such as cp1250") from None
    raise InputError(
        f"{path}: not CSV or xlsx", give("save it as CSV UTF-8, or name its {}", "encoding")
    )


def _worksheets(path: InputFile, data: bytes, name: str | None) -> dict[str, _Table]:
    from openpyxl import load_workbook

    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
        unpacked = sum(member.file_size for member in archive.infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(f"{path}: unpacks to over {MAX_UNPACKED_BYTES:,} bytes; split it")
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions
            closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as values,
            closing(load_workbook(io.BytesIO(data), read_only=True)) as formulas,
        ):
            shown = [
                worksheet.title
                for worksheet in values.worksheets
                if worksheet.sheet_state == "visible"
            ]
            if name is not None and name not in values.sheetnames:
                raise InputError(f"{path}: no sheet is named {name!r}; it has {', '.join(shown)}")
            return {
                worksheet.title: _table(path, archive, worksheet, formulas[worksheet.title], name)
                for worksheet in values.worksheets
                if name in (None, worksheet.title)
            }
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged file makes its parts raise
        cause = f"{type(error).__name__}: {error}"[:100]
        raise InputError(f"{path}: not a whole xlsx file ({cause}); save it again") from None


def _table(
    path: InputFile, archive: zipfile.ZipFile, values: Any, formulas: Any, chosen: str | None
) -> _Table:
    """A read-only worksheet has no merged cells or comments, so they are looked up in its XML."""
    part, marks = values._worksheet_path, dict[int, str]()
    rows = list(_rows(path, values, formulas, marks))
    width = max((len(row) for _, row in rows), default=0)
    if width * len(rows) > _MAX_CELLS:
        raise InputError(f"{path}: more than {_MAX_CELLS:,} cells; remove the unused ones")
    texts = dict(rows)
    for first, last in _MERGED.findall(archive.read(part)):
        is_banner = first == last and sum(map(bool, texts.get(int(first), ()))) <= 1
        if not is_banner:
            marks[int(last)] = "merged cells"
    links = posixpath.join(posixpath.dirname(part), "_rels", f"{posixpath.basename(part)}.rels")
    return _Table(
        [(line, row + [""] * (width - len(row))) for line, row in rows],
        is_visible=chosen is not None or values.sheet_state == "visible",
        marks=marks,
        has_comments=links in archive.namelist() and b'/comments"' in archive.read(links),
    )


def _rows(path: InputFile, values: Any, formulas: Any, marks: dict[int, str]) -> Iterator[Row]:
    values.reset_dimensions()  # some programs state too few rows
    formulas.reset_dimensions()
    cells = 0
    for line, (row, typed) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        if (cells := cells + len(row)) > _MAX_CELLS or line > _LAST_ROW:
            raise InputError(f"{path}: more than {_MAX_CELLS:,} cells; remove the unused ones")
        for cell, source in zip(row, typed, strict=True):
            if source.data_type == "f" and cell.value is None and cell.data_type == "n":
                raise InputError(
                    f"{path} cell {source.coordinate}: a formula with no result; "
                    "open the file in a spreadsheet, and save it"
                )
        if any(cell.value is not None and cell.font.strike for cell in row):
            marks[line] = "struck-out text"
        if any(texts := [_shown(cell.value) for cell in row]):
            yield line, texts


def _shown(value: object) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()

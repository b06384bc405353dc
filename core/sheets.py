"""A small table that a person keeps, as CSV or xlsx, read whole and as text."""

import codecs
import io
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, time
from pathlib import Path
from typing import Any

from covey.core import delimited
from covey.core.delimited import Row
from covey.core.errors import InputError

MAX_BYTES = 2**23
MAX_UNPACKED_BYTES = 2**26
MAX_ROWS = 50_000
_MAX_CELLS = 5_000_000  # with the empty ones
_LAST_ROW = 2**20  # of a worksheet
_HEADER_WITHIN = 100  # rows


@dataclass(frozen=True)
class Sheet:
    header: list[str]
    rows: list[Row]  # below it
    warnings: list[str]


def read(
    path: Path,
    is_header: Callable[[list[str]], bool],
    wanted: str,
    *,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Sheet:
    """Titles may stand above the header. `wanted` says what a header has."""
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES:,} bytes; split it")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path}: an old or locked workbook; save it as xlsx with no password")
    notes: list[str] = []
    if data.startswith(b"PK\x03\x04"):
        tables = _worksheets(path, data, sheet)
    else:
        tables = {"": delimited.split(path, _text(path, data, encoding, notes), is_header)}
    headers = {
        name: found[0]
        for name, rows in tables.items()
        if (found := [at for at, (_, row) in enumerate(rows[:_HEADER_WITHIN]) if is_header(row)])
    }
    if not headers:
        raise InputError(f"{path}: no header was found; it needs a row with {wanted}")
    if len(headers) > 1:
        raise InputError(f"{path}: the sheets {', '.join(headers)} all fit; name one with --sheet")
    ((name, at),) = headers.items()
    (_, header), *rows = tables[name][at:]
    if len(rows) > MAX_ROWS:
        raise InputError(f"{path}: more than {MAX_ROWS:,} rows; split it")
    notes += [f"the sheet {each} was left out" for each in tables if each != name and tables[each]]
    return Sheet(header, [(line, row) for line, row in rows if row != header], notes)


def _text(path: Path, data: bytes, encoding: str | None, notes: list[str]) -> str:
    """Spreadsheets save UTF-8, UTF-16 with its mark, or the code page of the system."""
    marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for each in [encoding] if encoding else ["utf-16"] if marked else ["utf-8", "cp1252"]:
        try:
            text = data.decode(each)
        except UnicodeError:
            continue
        except LookupError:
            raise InputError(f"{each!r} is not an encoding; write one such as cp1250") from None
        if each == "cp1252" != encoding:
            notes.append("it is not UTF-8, and was read as cp1252; --encoding names another")
        if "\0" not in text:
            return text.removeprefix("\ufeff")
    raise InputError(f"{path}: not CSV or xlsx; save it as CSV UTF-8, or give --encoding")


def _worksheets(path: Path, data: bytes, name: str | None) -> dict[str, list[Row]]:
    from openpyxl import load_workbook

    try:
        unpacked = sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(data)).infolist())
        if unpacked > MAX_UNPACKED_BYTES:
            raise InputError(f"{path}: unpacks to over {MAX_UNPACKED_BYTES:,} bytes; split it")
        with (
            warnings.catch_warnings(action="ignore"),  # about styles and extensions
            closing(load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as values,
            closing(load_workbook(io.BytesIO(data), read_only=True)) as formulas,
        ):
            shown = [each.title for each in values.worksheets if each.sheet_state == "visible"]
            if name is not None and name not in values.sheetnames:
                raise InputError(f"{path}: no sheet is named {name!r}; it has {', '.join(shown)}")
            return {
                each: list(_rows(path, values[each], formulas[each]))
                for each in (shown if name is None else [name])
            }
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever a damaged file makes its parts raise
        cause = f"{type(error).__name__}: {error}"[:100]
        raise InputError(f"{path}: not a whole xlsx file ({cause}); save it again") from None


def _rows(path: Path, values: Any, formulas: Any) -> Iterator[Row]:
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
        if any(texts := [_shown(cell.value) for cell in row]):
            yield line, texts


def _shown(value: object) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).strip()

"""A table of numbers in a CSV file, which is read a block at a time."""

import io
import re
from collections.abc import Iterator
from functools import cached_property
from itertools import dropwhile, islice
from pathlib import Path
from statistics import mode

import numpy as np
import pyarrow as pa
from pyarrow import csv

from covey.core.errors import InputError
from covey.core.importing import times
from covey.core.text import delimited
from covey.core.text.delimited import MISSING, Row
from covey.core.values import Array

MAX_LINE_CHARACTERS = 2**20
BLOCK_CELLS = 2**16
_VALUE = re.compile(r"[-+\u2212]?(inf(inity)?|[.,]?\d+[.,]?(e[-+]?\d+)?|\d+[-.,:/ ']\d.*)", re.I)
_STARTS_NUMBER = re.compile(r"\W?\.?\d")
_DECIMAL_COMMA = re.compile(r"[-+\u2212]?\d*,\d+(e[-+]?\d+)?", re.I)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_SHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|#{3,}")


class TextColumns:
    """Titles and comments may stand above the header, and there need be no header.

    `decimal` is the decimal mark; by default the first rows show it. What is repaired while
    reading is added to `warnings`.
    """

    unit = "line"

    def __init__(self, path: Path, decimal: str | None, warnings: list[str]) -> None:
        self.path, self._warnings = path, warnings
        with path.open("rb") as file:
            head = file.read(MAX_LINE_CHARACTERS)
        self._encoding = delimited.detect_encoding(head.rpartition(b"\n")[0] or head)
        lines = list(islice(self._lines(), delimited.SAMPLE_LINES))
        lines = [line for line in lines if line.strip() and not line.startswith("#")]
        self._separator = delimited.detect_separator(lines, typical="".join(lines[-3:]))
        top = list(islice(self._all_rows(), delimited.SAMPLE_LINES))
        self._header, data = _split_header(top, is_spaced=self._separator == " ")
        if not data:
            raise InputError(f"{path}: no rows of data; is it the right file?")
        self._first_line, sample = data[0][0], [row for _, row in data]
        self.named = self._header is not None
        self.names = self._header or list(map(str, range(mode(map(len, sample)))))
        self._decimal = decimal or self._decimal_mark(sample)
        self._first_cells = [
            [row[column] for row in sample if column < len(row) and row[column]]
            for column in range(len(self.names))
        ]
        self.dated = {
            column
            for column, cells in enumerate(self._first_cells)
            if any(map(times.from_iso, cells[:3]))
        }

    @cached_property
    def numeric(self) -> list[int]:
        """The columns that hold numbers. One that begins late is judged by its first cell."""
        cells, rows = dict(enumerate(self._first_cells)), self.rows()
        empty = [column for column in cells if self.names[column] and not cells[column]]
        while empty and (row := next(rows, (0, None))[1]):
            cells |= {column: [row[column]] for column in empty if row[column]}
            empty = [column for column in empty if not row[column]]
        return [
            column
            for column in cells
            if column not in self.dated and any(map(_STARTS_NUMBER.match, cells[column]))
        ]

    def rows(self) -> Iterator[Row]:
        """The data, without comments and repeated headers. Each row has a cell for each name."""
        rows, width = self._all_rows(), len(self.names)
        for line, row in rows:
            if line < self._first_line or _is_comment(row) or row == self._header:
                continue
            is_short = any(self.names[len(row) :])
            if is_short and all(_is_comment(later) for _, later in rows):  # as after a power cut
                self._warnings.append(f"{self.path.name}: left out line {line}, which is cut short")
            elif is_short or any(row[width:]):
                raise InputError(
                    f"{self.path} line {line}: {len(row)} cells in a table of {width}; "
                    "leave only the header and the data"
                )
            else:
                yield line, row + [""] * (width - len(row))

    def blocks(self, columns: list[int]) -> Iterator[tuple[Array, Array]]:
        """Line numbers, and float64 [rows, columns]. A missing value is NaN."""
        rows = self.rows()
        dated = self.dated.intersection(columns)
        while block := list(islice(rows, BLOCK_CELLS // len(self.names) + 1)):
            for column in dated:
                for _, row in block:
                    row[column] = self._as_seconds(row[column])
            values = _numbers(
                [row[column] for _, row in block for column in columns], self._decimal
            )
            if values is None:
                raise next(self._faults(block, columns))
            yield np.array([line for line, _ in block]), values.reshape(len(block), -1)

    def _as_seconds(self, cell: str) -> str:
        if not (moment := times.from_iso(cell)):
            return cell
        seconds, has_zone = moment
        warning = f"{self.path.name}: its times name no zone; took them as UTC"
        if not has_zone and warning not in self._warnings:
            self._warnings.append(warning)
        return repr(seconds).replace(".", self._decimal)

    def _faults(self, block: list[Row], columns: list[int]) -> Iterator[InputError]:
        for line, row in block:
            if _numbers([row[column] for column in columns], self._decimal) is not None:
                continue
            for column in columns:
                if _numbers([cell := row[column]], self._decimal) is not None:
                    continue
                remedy = "correct it, or leave the column out"
                if _numbers([cell.replace(",", ".")], ".") is not None:
                    remedy = f'use one decimal mark, and give it in a map if not "{self._decimal}"'
                elif re.match(r"\d+[:/-]\d", cell):
                    remedy = "write times as numbers, or as in 2026-01-31T09:30:00.25Z"
                yield InputError(
                    f"{self.path} line {line}: column {self.names[column] or column} is "
                    f"{cell[:40]!r}, which is not a number; {remedy}"
                )

    def _decimal_mark(self, sample: list[list[str]]) -> str:
        commas = [cell for row in sample for cell in row if _DECIMAL_COMMA.fullmatch(cell)]
        if commas and all(map(_THOUSANDS.fullmatch, commas)):
            raise InputError(
                f"{self.path}: the comma in {commas[0]} could mark decimals or thousands; save it "
                'with one decimal mark, the point, and no other, or give decimal = "," in a map'
            )
        return "," if commas else "."

    def _all_rows(self) -> Iterator[Row]:
        return delimited.rows(self.path, self._lines(), self._separator)

    def _lines(self) -> Iterator[str]:
        if not self._encoding:
            raise InputError(f"{self.path}: not a table of text; save it as CSV UTF-8")
        try:
            with self.path.open(encoding=self._encoding) as file:
                while line := file.readline(MAX_LINE_CHARACTERS):
                    if len(line) == MAX_LINE_CHARACTERS:
                        raise InputError(
                            f"{self.path}: a line passes {MAX_LINE_CHARACTERS:,} characters; "
                            "is it the right file?"
                        )
                    yield line.removeprefix("\ufeff")
        except UnicodeError as error:
            raise InputError(f"{self.path}: not text ({error}); save it as CSV UTF-8") from None


def is_word(cell: str) -> bool:
    """Say whether a cell is text, and not a number, a date or a missing value."""
    return cell.lower() not in MISSING and not _VALUE.fullmatch(cell)


def _numbers(cells: list[str], decimal: str) -> Array | None:
    """The cells as float64, or None if any is not a number."""
    text = "\n".join([*cells, ""]).lower().replace("\N{MINUS SIGN}", "-")
    try:
        table = csv.read_csv(
            io.BytesIO(b"number\n" + text.encode()),
            csv.ReadOptions(use_threads=False),
            csv.ParseOptions(delimiter=";", quote_char=False, ignore_empty_lines=False),
            csv.ConvertOptions(
                column_types={"number": pa.float64()}, null_values=MISSING, decimal_point=decimal
            ),
        )
    except pa.ArrowInvalid:
        return None
    return np.array(table["number"]) if len(table) == len(cells) else None


def _split_header(rows: list[Row], *, is_spaced: bool) -> tuple[list[str] | None, list[Row]]:
    """The header, if there is one, and the data. A title fills at most half of the columns."""
    data = [(line, row) for line, row in rows if not _is_comment(row)]
    with_values = [row for _, row in data if not all(map(is_word, filter(None, row)))]
    width = mode(map(_filled_width, with_values or [row for _, row in data] or [[]]))

    def is_title(row: list[str]) -> bool:
        is_sparse = width > 1 and sum(map(bool, row)) <= max(width / 2, 1)
        is_sentence = is_spaced and len(row) != width
        return len(row) < width or ((is_sparse or is_sentence) and any(map(is_word, row)))

    data = list(dropwhile(lambda line_and_row: is_title(line_and_row[1]), data))
    if not data:
        return None, []
    if _is_header(data[0][1], data[1:]):
        return data[0][1], data[1:]
    for line, row in rows:  # NumPy writes the header as a comment
        names = [row[0].lstrip("#").strip(), *row[1:]]
        names = names[1:] if is_spaced and not names[0] else names
        fits = line < data[0][0] and _is_comment(row) and _filled_width(names) == width
        if fits and not is_title(names) and _is_header(names, data):
            return names, data
    return None, data


def _is_header(row: list[str], below: list[Row]) -> bool:
    """A header has a word above a number, or numbers the columns as pandas does."""
    filled = [cell for cell in row if cell]
    if len(filled) > 3 and filled == list(map(str, range(len(filled)))):
        return True
    words = sum(map(is_word, filled))
    if 2 * words < len(filled) and not is_word(row[0]):
        return False  # data with a faulty cell
    return words == len(filled) or any(
        is_word(name) and cell and not is_word(cell)
        for _, other in below
        for name, cell in zip(row, other, strict=False)
    )


def _is_comment(row: list[str]) -> bool:
    """A spreadsheet's errors also start with #."""
    return row[0].startswith("#") and not (any(row[1:]) and _SHEET_ERROR.fullmatch(row[0]))


def _filled_width(row: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(row) if cell), default=0)

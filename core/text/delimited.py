"""Tables of text as people save them: the separator, the header, the rows and their numbers."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeAlias

from covey.core.errors import InputError

SUFFIXES = {".csv", ".tsv", ".data"}
MISSING = {"", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "-", "?"}
MAX_LINE_CHARACTERS = 2**20
_SAMPLE_LINES = 200
_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf(inity)?)", re.ASCII)
_SHEET_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|#{3,}")

Row: TypeAlias = tuple[int, list[str]]  # a line's number, and its cells


@dataclass(frozen=True)
class TextLayout:
    path: Path
    delimiter: str
    names: list[str] | None  # None without a header
    width: int
    first_line: int  # of the data
    sample: list[list[str]]  # the first rows of data

    def rows(self) -> Iterator[Row]:
        """The data, without comments and repeated headers. Rows may be of any length."""
        for line, row in _rows(self.path, _lines(self.path), self.delimiter):
            if line >= self.first_line and not _is_comment(row) and row != self.names:
                yield line, row

    def fitted(self, line: int, row: list[str]) -> list[str]:
        """Exactly `width` cells."""
        unnamed = self.names is not None and not any(self.names[len(row) :])
        if any(row[self.width :]) or (len(row) < self.width and not unnamed):
            raise InputError(
                f"{self.path} line {line}: {len(row)} cells in a table of {self.width}; "
                "leave only the header and the data"
            )
        return row[: self.width] + [""] * (self.width - len(row))


def sniff(path: Path) -> TextLayout:
    """Titles and comments may stand above the header."""
    lines = list(islice(_lines(path), _SAMPLE_LINES))
    delimiter = _delimiter(lines)
    rows = list(_rows(path, lines, delimiter))
    data = [row for _, row in rows if not _is_comment(row)]
    data = [row for row in data if not all(map(_is_word, filter(None, row)))] or data
    width = max(Counter(map(_filled_to, data)).most_common(1), default=(0, 0))[0]
    for at, (line, row) in enumerate(rows):
        below = [row for _, row in rows[at + 1 :] if not _is_comment(row)]
        names = [row[0].lstrip("#").strip(), *row[1:]]
        names = names[1:] if delimiter == " " and not names[0] else names
        exact = _is_comment(row) or delimiter == " "
        fits = _filled_to(names) == width if exact else len(names) >= width
        full = sum(map(bool, names)) > max(width / 2, 1) or width == 1
        above_header = _is_comment(row) and below and _is_header(below[0], below[1:])
        if fits and full and not above_header and _is_header(names, below):
            return TextLayout(path, delimiter, names, len(names), line + 1, below)
        if not _is_comment(row) and (
            (fits and full) or (len(row) >= width and not any(map(_is_word, row)))
        ):
            lengths = Counter(map(len, [row, *below]))
            return TextLayout(
                path, delimiter, None, lengths.most_common(1)[0][0], line, [row, *below]
            )
    return TextLayout(path, delimiter, None, 0, len(lines) + 1, [])


def split(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> list[Row]:
    """The rows of a whole text, by the separator under which it has a header. Else none."""
    lines = io.StringIO(text, newline=None).readlines()
    for delimiter in ",;\t|":
        if any(is_header(row) for _, row in _rows(path, lines[:_SAMPLE_LINES], delimiter)):
            *rows, (_, last) = _rows(path, [*lines, "\n", "end"], delimiter)
            if last != ["end"]:
                line = rows[-1][0] if rows else 0
                raise InputError(f"{path}: a quote after line {line} is never closed; close it")
            return rows
    return []


def number(cell: str, decimal: str) -> float | None:
    """NaN for a missing value, and None for text."""
    text = cell.lower()
    if text in MISSING:
        return math.nan
    text = text.replace(decimal, ".").replace("\N{MINUS SIGN}", "-")
    return float(text) if _NUMBER.fullmatch(text) else None


def _delimiter(lines: list[str]) -> str:
    """Commas come late, because they may be decimal marks."""
    bare = [re.sub(r'"[^"]*"', "x", line) for line in lines if line.strip()]
    bare = [line for line in bare if not line.startswith("#")]
    counts = {mark: sum(mark in line for line in bare) for mark in ";\t|,"}
    for mark, count in counts.items():
        if count > len(bare) / 2:
            return mark
    spaced = sum(" " in line.strip() for line in bare if not _is_word(line.split()[0]))
    return " " if spaced > max(counts.values()) else max(",;\t|", key=counts.__getitem__)


def _is_header(row: list[str], below: list[list[str]]) -> bool:
    """A header has a word above a number, or numbers the columns as pandas does."""
    numbered = [cell for cell in row if cell]
    if len(numbered) > 3 and numbered == [str(at) for at in range(len(numbered))]:
        return True
    words = sum(map(_is_word, numbered))
    if 2 * words < len(numbered) and not _is_word(row[0]):
        return False  # data with a faulty cell
    return words == len(numbered) or any(
        _is_word(name) and cell and not _is_word(cell)
        for other in below
        for name, cell in zip(row, other, strict=False)
    )


def _is_comment(row: list[str]) -> bool:
    """A spreadsheet's errors also start with #."""
    return row[0].startswith("#") and not (any(row[1:]) and _SHEET_ERROR.fullmatch(row[0]))


def _is_word(cell: str) -> bool:
    return number(cell, ",") is None and not re.match(r"[-+]?\d+[-.,:/ ']\d", cell)


def _filled_to(row: list[str]) -> int:
    return max((at + 1 for at, cell in enumerate(row) if cell), default=0)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while line := file.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise InputError(
                        f"{path}: a line passes {MAX_LINE_CHARACTERS:,} characters; "
                        "is it the right file?"
                    )
                yield line
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not a table in UTF-8 ({error}); save it as CSV UTF-8") from None


def _rows(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    if delimiter == " ":
        lines = map(str.strip, lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(row := list(map(str.strip, cells))):
                yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{path} line {reader.line_num}: {error}; check the quotes") from None

"""The one reader of CSV and its kin: bytes become text, and text becomes rows of cells."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TypeAlias

from covey.core.errors import InputError

SUFFIXES = {".csv", ".tsv", ".data"}
SEPARATORS = ",;\t|"
MISSING = {"", "na", "n/a", "#n/a", "nan", "-nan", "null", "none", "-", "?"}
SAMPLE_LINES = 200
_SAMPLE_CHARACTERS = 2**14
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_END = "\0end"

Row: TypeAlias = tuple[int, list[str]]  # a line's number, and its cells


def detect_encoding(data: bytes) -> str | None:
    """The first of UTF-8, UTF-16 and Windows-1252 in which the bytes are text, if any is."""
    from charset_normalizer import from_bytes

    # Its own ranking, by how much a text looks like prose, takes a tick in UTF-8 for Windows-1252.
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=float("inf"))
    encodings = [match.encoding for match in matches if "\0" not in str(match)[:16]]
    return min(encodings, key=_ENCODINGS.index, default=None)


def detect_separator(lines: list[str], typical: str) -> str:
    """The separator of a table's lines, which is one that occurs in its `typical` text.

    That keeps a list or a sentence in a cell from being taken for the columns.
    """
    from clevercsv import Sniffer

    candidates = [mark for mark in SEPARATORS if mark in typical] or [*SEPARATORS, " "]
    sample = "".join(lines[:SAMPLE_LINES])[:_SAMPLE_CHARACTERS].replace("\0", "")
    dialect = Sniffer().sniff(sample, candidates)
    return dialect.delimiter if dialect and dialect.delimiter else candidates[0]


def rows(path: object, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """The rows that are not empty, with no spaces around their cells. `path` is for errors."""
    if separator == " ":
        lines = map(str.strip, lines)
    reader = csv.reader(chain(lines, [_END]), delimiter=separator, skipinitialspace=True)
    first_line = 1
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                raise csv.Error("a quote is never closed")
            if any(row := list(map(str.strip, cells))):
                yield reader.line_num, row
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path} line {first_line}: {error}; check the quotes") from None

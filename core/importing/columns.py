"""The numbers in a CSV or Parquet file, a block at a time."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from covey.core.errors import InputError
from covey.core.importing import times
from covey.core.importing.lerobot.reader import matrix
from covey.core.text import delimited
from covey.core.values import Array

_BLOCK_CELLS = 2**16
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")


class TextColumns:
    unit = "line"

    def __init__(self, path: Path, decimal: str | None, warnings: list[str]) -> None:
        self.path, self._warnings = path, warnings
        self._layout = layout = delimited.sniff(path)
        if not layout.sample:
            raise InputError(f"{path}: no rows of data; is it the right file?")
        self.named = layout.names is not None
        self.names = layout.names or [str(at) for at in range(layout.width)]
        self._decimal = decimal or self._decimal_mark()
        firsts = [
            [row[at] for row in layout.sample if at < len(row) and row[at]]
            for at in range(layout.width)
        ]
        self.dated = {at for at, cells in enumerate(firsts) if any(map(times.from_iso, cells[:3]))}
        self.numeric = [
            at
            for at, cells in enumerate(firsts)
            if any(re.match(r"\W?\.?\d", cell) for cell in cells) and at not in self.dated
        ]

    def blocks(self, wanted: list[int]) -> Iterator[tuple[Array, Array]]:
        """Line numbers, and float64 [rows, wanted]."""
        rows = self._whole_rows()
        while block := list(islice(rows, _BLOCK_CELLS // self._layout.width + 1)):
            lines, cells = zip(*block, strict=True)
            columns = list(zip(*cells, strict=True))
            numbers = [self._column(at, columns[at], lines) for at in wanted]
            yield np.array(lines), np.column_stack(numbers)

    def _whole_rows(self) -> Iterator[delimited.Row]:
        """A power cut may leave the last row short."""
        layout, rows = self._layout, self._layout.rows()
        for line, row in rows:
            if any(self.names[len(row) :]) and next(rows, None) is None:
                self._warnings.append(f"{self.path.name}: left out line {line}, which is cut short")
            else:
                yield line, row if len(row) == layout.width else layout.fitted(line, row)

    def _column(self, at: int, cells: tuple[str, ...], lines: tuple[int, ...]) -> Array:
        text = "\n".join(cells)
        if "_" not in text and (self._decimal == "." or "." not in text):
            try:
                plain = cells if self._decimal == "." else text.replace(",", ".").split("\n")
                return np.array(plain, float).reshape(len(cells))
            except ValueError:
                pass
        return np.array(
            [self._cell(at, *cell_and_line) for cell_and_line in zip(cells, lines, strict=True)]
        )

    def _cell(self, at: int, cell: str, line: int) -> float:
        if at in self.dated and (moment := times.from_iso(cell)):
            warning = f"{self.path.name}: its times name no zone; took them as UTC"
            if not moment[1] and warning not in self._warnings:
                self._warnings.append(warning)
            return moment[0]
        value = delimited.number(cell, self._decimal)
        if value is not None and not (self._decimal == "," and "." in cell):
            return value
        remedy = "correct it, or leave the column out of the map"
        if delimited.number(cell, ",") is not None:
            remedy = f'use one decimal mark, and give it in the map if it is not "{self._decimal}"'
        elif re.match(r"\d+[:/-]\d", cell):
            remedy = "write times as numbers, or as in 2026-01-31T09:30:00.25Z"
        raise InputError(
            f"{self.path} line {line}: column {self.names[at] or at} is {cell[:40]!r}, "
            f"which is not a number; {remedy}"
        )

    def _decimal_mark(self) -> str:
        cells = [cell for row in self._layout.sample for cell in row if "," in cell]
        commas = [cell for cell in cells if delimited.number(cell, ",") is not None]
        if commas and all(map(_GROUPED.fullmatch, commas)):
            raise InputError(
                f"{self.path}: the comma in {commas[0]} could mark decimals or thousands; give "
                'decimal = "," in the map, or save the file without thousands marks'
            )
        return "," if commas else "."


class ParquetColumns:
    """A column of lists counts as the columns NAME[0], NAME[1] and so on."""

    unit, named = "row", True

    def __init__(self, path: Path) -> None:
        self.path, self.names = path, list[str]()
        self.dated, self.numeric = set[int](), list[int]()
        self._places: list[tuple[str, int]] = []
        first = next(self._batches(None, 256), None)
        if first is None:
            raise InputError(f"{path}: no rows of data; is it the right file?")
        for field in first.schema:
            listed = hasattr(field.type, "value_type") and not pa.types.is_dictionary(field.type)
            kind = field.type.value_type if listed else field.type
            numeric = any(
                getattr(pa.types, f"is_{type_name}")(kind)
                for type_name in ("integer", "floating", "boolean", "decimal")
            )
            for at in range(matrix(first, field.name, path).shape[1] if listed and numeric else 1):
                self.numeric += [len(self.names)] * numeric
                if pa.types.is_timestamp(field.type) or pa.types.is_duration(field.type):
                    self.dated.add(len(self.names))
                self.names.append(f"{field.name}[{at}]" if listed else field.name)
                self._places.append((field.name, at))

    def blocks(self, wanted: list[int]) -> Iterator[tuple[Array, Array]]:
        """Row numbers, and float64 [rows, wanted]."""
        places, done = [self._places[at] for at in wanted], 0
        names = list(dict.fromkeys(name for name, _ in places))
        for table in self._batches(names, max(_BLOCK_CELLS // len(wanted), 1)):
            found = {name: self._numbers(table, name) for name in names}
            columns = [found[name][:, at] for name, at in places]
            yield np.arange(len(table)) + done + 1, np.column_stack(columns)
            done += len(table)

    def _numbers(self, table: pa.Table, name: str) -> Array:
        if unit := getattr(table[name].type, "unit", None):
            ticks = table[name].cast(pa.int64()).to_numpy()
            return np.asarray(ticks[:, None] / times.PER_SECOND[unit])
        values = matrix(table, name, self.path)
        width = sum(column_name == name for column_name, _ in self._places)
        if values.shape[1] != width and not np.isnan(values).all():
            raise InputError(
                f"{self.path}: {name} has {width} values in its first rows, and later "
                f"{values.shape[1]}; correct the file"
            )
        return values if values.shape[1] == width else np.full((len(values), width), np.nan)

    def _batches(self, names: list[str] | None, rows: int) -> Iterator[pa.Table]:
        try:
            with pq.ParquetFile(self.path, buffer_size=2**16, pre_buffer=False) as file:
                if len(set(file.schema_arrow.names)) < len(file.schema_arrow.names):
                    raise InputError(f"{self.path}: two columns have one name; rename one")
                for batch in file.iter_batches(rows, columns=names, use_threads=False):
                    yield pa.Table.from_batches([batch])
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{self.path}: not Parquet, or cut short ({error}); copy it again"
            ) from None

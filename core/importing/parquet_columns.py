"""A table of numbers in a Parquet file, which is read a block at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from covey.core.errors import InputError
from covey.core.importing import times
from covey.core.importing.lerobot.reader import matrix
from covey.core.importing.text_columns import BLOCK_CELLS
from covey.core.values import Array

_NUMERIC_KINDS = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal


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
            is_list = hasattr(field.type, "value_type") and not pa.types.is_dictionary(field.type)
            kind = field.type.value_type if is_list else field.type
            is_numeric = any(is_kind(kind) for is_kind in _NUMERIC_KINDS)
            width = matrix(first, field.name, path).shape[1] if is_list and is_numeric else 1
            for index in range(width):
                if is_numeric:
                    self.numeric.append(len(self.names))
                if pa.types.is_timestamp(field.type) or pa.types.is_duration(field.type):
                    self.dated.add(len(self.names))
                self.names.append(f"{field.name}[{index}]" if is_list else field.name)
                self._places.append((field.name, index))

    def blocks(self, wanted: list[int]) -> Iterator[tuple[Array, Array]]:
        """Row numbers, and float64 [rows, wanted]."""
        places, done = [self._places[column] for column in wanted], 0
        names = list(dict.fromkeys(name for name, _ in places))
        for table in self._batches(names, max(BLOCK_CELLS // len(wanted), 1)):
            fields = {name: self._numbers(table, name) for name in names}
            columns = [fields[name][:, index] for name, index in places]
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

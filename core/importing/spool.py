"""Put one channel's rows in order of time, on disk, and say what was wrong with them."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from covey.core.errors import InputError
from covey.core.signals import Signal
from covey.core.values import Array

BUFFER_BYTES = 2**20
_PIECES = 64  # of a buffer; rows in random order need one piece of each buffer in memory
_GAP_STEPS, _GAP_S = 10, 0.1  # a gap is longer than both
_HUGE = 1e9  # no robot measures this; loggers write it for "off"


class Spool:
    """Of rows with the same time, the first is kept."""

    def __init__(self, file: Path, source: str, width: int) -> None:
        self.source, self.width, self.rows = source, width, 0
        self.clashes = 0  # rows that repeat a time with other values
        self._file, self._row = file, np.dtype([("time", "f8"), ("values", "f4", (width,))])
        self._buffer = np.empty(max(BUFFER_BYTES // self._row.itemsize, _PIECES), self._row)
        self._filled = self._written = 0
        self._pieces: list[Array] = []  # each [pieces, 3]: first time, first row and rows
        self._last_s = -math.inf
        self._untimed = self._late = self._repeats = self._incomplete = self._huge = self._gaps = 0
        self._step_back_s = self._longest_gap_s = 0.0

    def add(self, time_s: Array, values: Array) -> None:
        timed = np.isfinite(time_s)
        self._untimed += int((~timed).sum())
        rows = np.empty(timed.sum(), self._row)
        with np.errstate(over="ignore"):
            rows["time"], rows["values"] = time_s[timed], values[timed]
        rows["values"][np.isinf(rows["values"])] = np.nan
        self.rows += len(rows)
        while len(rows):
            count = min(len(rows), len(self._buffer) - self._filled)
            self._buffer[self._filled : self._filled + count] = rows[:count]
            self._filled, rows = self._filled + count, rows[count:]
            if self._filled == len(self._buffer):
                self._flush()

    def drain(self) -> Iterator[Signal]:
        """Call it once, after the last `add`."""
        last_s = -math.inf
        for rows in self._ordered():
            times, values = rows["time"], rows["values"]
            repeated = np.append(False, times[1:] == times[:-1])
            same = (values[1:] == values[:-1]) | (np.isnan(values[1:]) & np.isnan(values[:-1]))
            self._repeats += int(repeated.sum())
            self.clashes += int((repeated[1:] & ~same.all(axis=1)).sum())
            times, values = times[~repeated], values[~repeated]
            self._incomplete += int(np.isnan(values).any(axis=1).sum())
            self._huge += int((np.abs(values) >= _HUGE).any(axis=1).sum())
            steps = np.diff(times) if last_s == -math.inf else np.diff(times, prepend=last_s)
            if len(steps):
                gaps = steps[steps > max(_GAP_STEPS * np.median(steps), _GAP_S)]
                self._gaps += len(gaps)
                self._longest_gap_s = gaps.max(initial=self._longest_gap_s)
            last_s = times[-1]
            yield Signal(times, values)

    def warnings(self) -> list[str]:
        counts = {
            f"left out {self._untimed} rows without a time": self._untimed,
            f"time runs backwards {self._late} times, by up to {self._step_back_s:.3g} s; put the "
            "rows in order, which is wrong if the clock restarted": self._late,
            f"left out {self._repeats} rows that repeat a time": self._repeats,
            f"{self._gaps} gaps, the longest {self._longest_gap_s:.3g} s": self._gaps,
            f"{self._incomplete} rows lack a value": self._incomplete,
            f"{self._huge} rows hold a value past {_HUGE:.0e}; if it is a sentinel, list it under "
            '"missing" in the map': self._huge,
        }
        return [text for text, count in counts.items() if count]

    def require_distinct_times(self) -> None:
        if self.clashes > max(self.rows / 5, 1):
            raise InputError(
                f"{self.source}: {self.clashes} of {self.rows} rows repeat a time with other "
                "values; if the times were rounded, give time.rate_hz in the map, and if the clock "
                "restarted, import each run by itself"
            )

    def _flush(self) -> None:
        rows, self._filled = self._buffer[: self._filled], 0
        if not len(rows):
            return
        steps = np.diff(rows["time"], prepend=self._last_s)
        self._late += int((steps < 0).sum())
        self._step_back_s, self._last_s = max(self._step_back_s, -steps.min()), rows["time"][-1]
        rows = rows[np.argsort(rows["time"], kind="stable")]
        starts = np.arange(0, len(rows), len(self._buffer) // _PIECES)
        counts = np.diff(starts, append=len(rows))
        self._pieces.append(np.column_stack([rows["time"][starts], starts + self._written, counts]))
        with self._file.open("ab") as file:
            file.write(rows.tobytes())
        self._written += len(rows)

    def _ordered(self) -> Iterator[Array]:
        """Read pieces by their first time. Rows before the next piece's first are then final."""
        self._flush()
        if not self._pieces:
            return
        pieces = np.concatenate(self._pieces)
        pieces = pieces[np.argsort(pieces[:, 0], kind="stable")]
        rows, places = np.empty(0, self._row), np.empty(0, int)
        with self._file.open("rb") as file:
            for first in range(0, len(pieces), _PIECES):
                loaded, where = [rows], [places]
                for start, count in pieces[first : first + _PIECES, 1:].astype(int).tolist():
                    file.seek(start * self._row.itemsize)
                    loaded.append(np.frombuffer(file.read(count * self._row.itemsize), self._row))
                    where.append(np.arange(start, start + count))
                rows, places = np.concatenate(loaded), np.concatenate(where)
                order = np.lexsort((places, rows["time"]))
                next_s = pieces[first + _PIECES, 0] if first + _PIECES < len(pieces) else math.inf
                final = np.searchsorted(rows["time"][order], next_s)
                if final:
                    yield rows[order[:final]]
                rows, places = rows[order[final:]], places[order[final:]]

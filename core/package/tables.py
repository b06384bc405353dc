"""Channels and clouds as Parquet: a column of times, and for each channel one of lists.

Channels that share a file share a row where their times agree, and are null elsewhere.
"""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from covey.core.package.records import Cloud
from covey.core.signals import Signal
from covey.core.values import Array

TIME = "time_s"
_POINTS = "points_m"
_GROUP_BYTES = 2**22  # the least that a window has to read


def write_channels(path: Path, channels: Mapping[str, Iterator[Signal]]) -> None:
    _write(path, list(channels), _joined(channels))


def write_clouds(path: Path, clouds: Iterable[Cloud]) -> None:
    rows = (
        {TIME: [cloud.time_s], _POINTS: _lists(cloud.points.reshape(1, -1), np.ones(1, bool))}
        for cloud in clouds
    )
    _write(path, [_POINTS], rows)


def read_channel(path: Path, name: str, start_s: float, end_s: float) -> Iterator[Signal]:
    for times, lists in _groups(path, name, start_s, end_s):
        values = lists.flatten().to_numpy(zero_copy_only=False, writable=True)
        yield Signal(times, values.reshape(len(times), -1))


def read_clouds(path: Path, start_s: float, end_s: float) -> Iterator[Cloud]:
    for times, lists in _groups(path, _POINTS, start_s, end_s):
        for time_s, row in zip(times.tolist(), lists, strict=True):
            points = row.values.to_numpy(zero_copy_only=False, writable=True)
            yield Cloud(time_s, points.reshape(-1, 3))


def _joined(channels: Mapping[str, Iterator[Signal]]) -> Iterator[dict[str, object]]:
    pending = {name: block for name, blocks in channels.items() if (block := next(blocks, None))}
    while pending:
        horizon = min(signal.time_s[-1] for signal in pending.values())
        ends = {
            name: signal.time_s.searchsorted(horizon, "right") for name, signal in pending.items()
        }
        times = np.unique(
            np.concatenate([pending[name].time_s[:end] for name, end in ends.items()])
        )
        columns = {name: pa.nulls(len(times), pa.list_(pa.float32())) for name in channels}
        for name, end in ends.items():
            block, present = pending.pop(name), np.zeros(len(times), bool)
            present[times.searchsorted(block.time_s[:end])] = True
            columns[name] = _lists(block.values[:end], present)
            if end < len(block.time_s):
                pending[name] = Signal(block.time_s[end:], block.values[end:])
            elif following := next(channels[name], None):
                pending[name] = following
        yield {TIME: times, **columns}


def _lists(values: Array, present: Array) -> pa.ListArray:
    offsets = np.concatenate([[0], np.cumsum(present) * values.shape[1]]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, values.ravel(), mask=pa.array(~present))


def _write(path: Path, names: list[str], batches: Iterable[Mapping[str, object]]) -> None:
    schema = pa.schema([(TIME, pa.float64()), *((name, pa.list_(pa.float32())) for name in names)])
    with pq.ParquetWriter(
        path, schema, use_dictionary=False, write_statistics=[TIME], write_page_checksum=True
    ) as writer:
        group, size = [], 0
        for batch in batches:
            group.append(pa.table(batch, schema=schema))
            if (size := size + group[-1].nbytes) >= _GROUP_BYTES or len(group) >= 2**12:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))


def _groups(
    path: Path, name: str, start_s: float, end_s: float
) -> Iterator[tuple[Array, pa.ListArray]]:
    with pq.ParquetFile(path, page_checksum_verification=True) as file:
        metadata = file.metadata
        for group in range(metadata.num_row_groups):
            times_range = metadata.row_group(group).column(0).statistics
            if times_range and (times_range.max < start_s or times_range.min >= end_s):
                continue
            # By number: pyarrow would take the dots in a name for nesting.
            columns = [0, file.schema_arrow.names.index(name)]
            table = file.reader.read_row_group(group, column_indices=columns, use_threads=False)
            times, lists = table[0].to_numpy(), table[1].combine_chunks()
            wanted = lists.is_valid().to_numpy(zero_copy_only=False)
            if (wanted := wanted & (times >= start_s) & (times < end_s)).any():
                yield times[wanted], lists if wanted.all() else lists.filter(wanted)

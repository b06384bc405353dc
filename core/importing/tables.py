"""Import a CSV or Parquet file, or a folder of them."""

import re
from collections import Counter, defaultdict
from fnmatch import fnmatch
from pathlib import Path
from typing import TypeAlias

import numpy as np

from covey.core.errors import InputError
from covey.core.importing import times
from covey.core.importing.intake import Intake
from covey.core.importing.mapping import MAX_WIDTH, ChannelRule, Map, Time, channel_name
from covey.core.importing.parquet_columns import ParquetColumns
from covey.core.importing.text_columns import TextColumns
from covey.core.system.progress import Progress
from covey.core.text import delimited
from covey.core.text.names import short_list

PARQUET = {".parquet", ".pq"}
SUFFIXES = delimited.SUFFIXES | PARQUET

Columns: TypeAlias = TextColumns | ParquetColumns
_INDEXED = re.compile(r"(.+?)(?:\[\d+\]|[._]\d+)")


def files_of(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    return sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in SUFFIXES)


def read_tables(path: Path, mapping: Map, intake: Intake, progress: Progress) -> None:
    rules = {name: rule for name, rule in mapping.channels.items() if rule.columns}
    if mapping.channels and not rules:
        raise InputError(f"{path}: a table, but the map names only topics; give it columns")
    plan = _plan(path, rules, intake.warnings) if rules else {file: {} for file in files_of(path)}
    counted: Counter[str] = Counter()  # rows so far, where a rate stands in for times
    for done, (file, file_rules) in enumerate(plan.items()):
        progress("Reading tables", done, len(plan))
        table: Columns = (
            ParquetColumns(file)
            if file.suffix.lower() in PARQUET
            else TextColumns(file, mapping.decimal, intake.warnings)
        )
        by_time: dict[Time, dict[str, ChannelRule]] = defaultdict(dict)
        for name, rule in (file_rules or _unmapped(table, mapping, intake, len(plan) > 1)).items():
            by_time[rule.time or mapping.time][name] = rule
        for time, chosen in by_time.items():
            _read(table, time, chosen, mapping, intake, counted)
    progress("Reading tables", len(plan), len(plan))


def _plan(
    path: Path, rules: dict[str, ChannelRule], warnings: list[str]
) -> dict[Path, dict[str, ChannelRule]]:
    """The rules for each file. Several files for one rule are parts of one run."""
    patterns = {rule.file or "*" for rule in rules.values()}
    if path.is_file() and len(patterns) == 1:
        return {path: rules}
    files = files_of(path)
    plan: dict[Path, dict[str, ChannelRule]] = defaultdict(dict)
    lacking = []
    for name, rule in rules.items():
        matches = [file for file in files if fnmatch(file.name.lower(), (rule.file or "*").lower())]
        if not matches:
            lacking.append(name)
        for file in sorted(matches, key=lambda file: (len(file.name), file.name)):
            plan[file][name] = rule
    if not plan:
        wanted = short_list(sorted(patterns))
        raise InputError(f"{path}: no file matches the map's {wanted}; name one run's folder")
    if lacking:
        warnings.append(f"no file for {short_list(lacking)}")
    return plan


def _unmapped(
    table: Columns, mapping: Map, intake: Intake, among_others: bool
) -> dict[str, ChannelRule]:
    """A channel for each column. NAME_0, NAME_1 and so on make one, as do columns without names."""
    time_column = _time_column(table, mapping.time, intake.warnings)
    groups: dict[str, list[int]] = defaultdict(list)
    for index in table.numeric:
        if index != time_column and (name := table.names[index]):
            name = indexed[1] if (indexed := _INDEXED.fullmatch(name)) else name
            name = f"{table.path.stem}.{name}" if among_others else name
            groups[channel_name(name if table.named else table.path.stem)].append(index)
    if not groups:
        raise InputError(f"{table.path}: no column of numbers beside the time; is it a log?")
    used = {time_column, *table.numeric}
    if words := [name for index, name in enumerate(table.names) if name and index not in used]:
        intake.warnings.append(f"{table.path.name}: no numbers in column {short_list(words)}")
    return {name: ChannelRule(columns=tuple(columns)) for name, columns in groups.items()}


def _read(
    table: Columns,
    time: Time,
    rules: dict[str, ChannelRule],
    mapping: Map,
    intake: Intake,
    counted: Counter[str],
) -> None:
    time_column = _time_column(table, time, intake.warnings)
    columns = {
        name: [index for column in rule.columns for index in _positions(table, column)]
        for name, rule in rules.items()
    }
    named = [str(column) for rule in rules.values() for column in rule.columns]
    positional = mapping.channels and any(word[:1].isdigit() for word in named)
    if positional and table.names[0].lower() in ("", "unnamed: 0"):
        raise InputError(
            f"{table.path}: its first column has no name, like a row index, and would shift the "
            "map's positions; remove it or name it"
        )
    wanted = [index for positions in columns.values() for index in positions]
    if time_column is not None:
        wanted.append(time_column)
    unit: str | None = "s" if time_column in table.dated else time.unit
    for lines, block in table.blocks(wanted):
        if time_column is not None:
            unit = unit or times.unit_of(table.names[time_column], block[:, -1], table.path)
            time_s = block[:, -1] / times.PER_SECOND[unit]
            if len(late := np.flatnonzero(np.abs(time_s) >= times.LAST_S)):
                raise InputError(
                    f"{table.path} {table.unit} {lines[late[0]]}: the time {block[late[0], -1]:g} "
                    f"{unit} is past the year 2100; correct it, or time.unit in the map"
                )
        start = 0
        for name, rule in rules.items():
            if time.rate_hz:
                time_s = (counted[name] + np.arange(len(block))) / time.rate_hz
                counted[name] += len(block)
            logged, start = block[:, start : start + len(columns[name])], start + len(columns[name])
            values = rule.convert(logged, mapping.missing)
            if (fault := rule.outside(logged, values)) is not None:
                raise InputError(f"{table.path} {table.unit} {lines[fault[0]]}: {name} {fault[1]}")
            intake.add(name, time_s, values, table.path)


def _time_column(table: Columns, time: Time, warnings: list[str]) -> int | None:
    if time.rate_hz:
        return None
    if time.column is not None:
        positions = _positions(table, time.column)
    elif table.named:
        positions = [index for index, name in enumerate(table.names) if times.is_time(name)]
        positions = positions or sorted(table.dated)
    else:
        warnings.append(f"{table.path.name}: no header; took the first column as the time")
        positions = [0]
    if len(positions) != 1:
        raise InputError(
            f"{table.path}: {len(positions) or 'no'} time columns among {short_list(table.names)}; "
            "give time.column or time.rate_hz in a map"
        )
    return positions[0]


def _positions(table: Columns, column: int | str) -> list[int]:
    """A name stands for its column, or for NAME[0], NAME[1] and so on."""
    if isinstance(column, str) and table.named:
        keys, key = [name.casefold() for name in table.names], column.strip().casefold()
        exact = [index for index, name in enumerate(table.names) if name == column]
        matches = exact or [index for index, name in enumerate(keys) if name == key]
        if len(matches) > 1:
            raise InputError(f"{table.path}: {len(matches)} columns are {column!r}; rename one")
        if matches:
            return matches
        indexed = [_INDEXED.fullmatch(name) for name in keys]
        if matches := [index for index, match in enumerate(indexed) if match and match[1] == key]:
            return matches
    span = re.fullmatch(r"(\d{1,9})(?: *- *(\d{1,9}))?", str(column).strip())
    if not span:
        remedy = f"it has {short_list(table.names)}" if table.named else "it has no header"
        raise InputError(f"{table.path}: no column {column!r}, for {remedy}; correct the map")
    first, last = int(span[1]), int(span[2] or span[1])
    if not first <= last < len(table.names) or last - first >= MAX_WIDTH:
        raise InputError(
            f"{table.path}: no column {column}, for its columns are 0 to {len(table.names) - 1}; "
            "correct the map"
        )
    return list(range(first, last + 1))

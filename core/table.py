"""Read states and actions from a table of text: one header row, then one row a step."""

import csv
import io
import re
from pathlib import Path

import numpy as np

from covey.core.dataset import UNDATED, Dataset
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError
from covey.core.values import Array

SUFFIXES = {".csv", ".tsv", ".data"}
MAX_BYTES = 2**28
MAX_CLASSES = 1000
_EPISODE = {"episode", "episode_id", "episode_index"}
_UNUSED = {"", "index", "frame_index", "t", "time", "timestamp", "unnamed: 0"}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-", "?"}


def read_table(path: Path) -> Dataset:
    """The action is the columns whose names start with "action", or else the last one."""
    names, lines, columns, decimal = _cells(path)
    keys = [name.lower() for name in names]
    used = [at for at, key in enumerate(keys) if key not in _EPISODE | _UNUSED and any(columns[at])]
    named = [at for at in used if keys[at].startswith("action")]
    actions = named or used[-1:]
    states = [at for at in used if at not in actions]
    if not states:
        raise InputError(f"{path}: it needs a column for the state and one for the action")

    def numbers(at: int) -> Array:
        values = [_number(cell, decimal) for cell in columns[at]]
        if decimal == "," and all(any(mark in cell for cell in columns[at]) for mark in ",."):
            raise InputError(
                f"{path}: {names[at]} has commas and points; use one decimal mark only"
            )
        if None in values:
            row = values.index(None)
            raise InputError(
                f"{path} line {lines[row]}: {names[at]} is {columns[at][row]!r}, which is not a "
                "number; correct it, or remove the column"
            )
        with np.errstate(over="ignore"):
            return np.array(values, dtype=np.float32)

    cells = [cell for cell in columns[actions[0]] if cell.lower() not in _MISSING]
    wordy = len(actions) == 1 and all(_number(cell, decimal) is None for cell in cells)
    classes = sorted(set(columns[actions[0]]) - {""}) if wordy else []
    if len(classes) == 1 or len(classes) > MAX_CLASSES:
        raise InputError(
            f"{path}: the action, {names[actions[0]]}, has {len(classes)} values, and needs 2 to "
            f'{MAX_CLASSES}; start the right column\'s name with "action"'
        )
    order = {word: number for number, word in enumerate(classes)}
    action = np.column_stack(
        [
            [order.get(cell, np.nan) for cell in columns[at]] if classes else numbers(at)
            for at in actions
        ]
    ).astype(np.float32)
    state = np.column_stack([numbers(at) for at in states])
    whole = np.isfinite(state).all(axis=1) & np.isfinite(action).all(axis=1)
    if not whole.any():
        raise InputError(f"{path}: no row has a whole state and action; fill in the gaps")

    labels = next(
        (columns[at] for at, key in enumerate(keys) if key in _EPISODE), ["0"] * len(lines)
    )
    if "" in labels:
        raise InputError(
            f"{path} line {lines[labels.index('')]}: it names no episode; fill that in"
        )
    warnings = [f"left out {(~whole).sum()} rows that lack a value"] * (not whole.all())
    if not named:
        warnings.append(
            f"took the last column, {names[actions[0]]}, as the action, and "
            f"{names[states[0]]} to {names[states[-1]]} as the state"
        )
    rows: dict[str, list[int]] = {}
    for row in np.flatnonzero(whole).tolist():
        rows.setdefault(labels[row], []).append(row)
    episodes = [
        Episode(UNDATED, {OBSERVATION: state[at], ACTION: action[at]}) for at in rows.values()
    ]
    return Dataset(
        hardware="unknown",
        control_hz=1.0,
        state_names=[names[at] for at in states],
        action_names=[names[at] for at in actions],
        episodes=dict(enumerate(episodes)),
        warnings=warnings,
        classes=classes,
    )


def _cells(path: Path) -> tuple[list[str], list[int], list[list[str]], str]:
    """The header, each row's line number, the columns, and the decimal mark."""
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES:,} bytes; convert it to LeRobot")
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter = max(
            ";\t,", key=lambda mark: sum(mark in line for line in text.split("\n", 50)[:50])
        )
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = {line: [cell.strip() for cell in row] for line, row in enumerate(reader, start=1)}
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: not a table in UTF-8 ({error}); save it as CSV UTF-8") from None
    rows = {line: row for line, row in rows.items() if any(row)}
    # Titles above the header, and comments anywhere, fill one cell.
    first = next((line for line, row in rows.items() if sum(map(bool, row)) > 1), 0)
    rows = {
        line: row
        for line, row in rows.items()
        if line >= first and (any(row[1:]) or not row[0].startswith("#"))
    }
    if len(rows) < 2:
        raise InputError(f"{path}: it needs a header row, and rows of data below it")
    names = [name.removeprefix("#").strip() for name in rows.pop(min(rows))]
    decimal = "." if delimiter == "," else ","
    if all(_number(name, decimal) is not None for name in names[:-1] or names):
        raise InputError(f"{path}: the first row must name the columns; add a header")
    for line, row in rows.items():
        if any(row[len(names) :]) or any(names[len(row) :]):
            raise InputError(
                f"{path} line {line}: {len(row)} cells under a header of {len(names)}; "
                "leave only the header and the data"
            )
    columns = [
        [row[at] if at < len(row) else "" for row in rows.values()] for at in range(len(names))
    ]
    return names, list(rows), columns, decimal


def _number(cell: str, decimal: str) -> float | None:
    if cell.lower() in _MISSING:
        return np.nan
    text = cell.replace(decimal, ".").replace("\N{MINUS SIGN}", "-")
    return (
        float(text) if re.fullmatch(r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|inf)", text) else None
    )

"""Read states and actions from a table of text: one header row, then one row a step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from covey.core.data.dataset import UNDATED, Dataset
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError
from covey.core.text.delimited import MISSING, number, sniff
from covey.core.values import Array

MAX_BYTES = 2**28
MAX_CLASSES = 1000
_EPISODE = {"episode", "episode_id", "episode_index"}
_UNUSED = {"", "index", "frame_index", "t", "time", "timestamp", "unnamed: 0"}


def read_table(path: Path, listed: Sequence[str] = ()) -> Dataset:
    """The action is the columns whose names start with "action", or else the last one.

    An action in words is one of the `listed` classes, or if there are none, of the words in its
    column. Rows with any other word are left out.
    """
    names, lines, columns, decimal = _cells(path)
    keys = [name.lower() for name in names]
    used = [at for at, key in enumerate(keys) if key not in _EPISODE | _UNUSED and any(columns[at])]
    named = [at for at in used if keys[at].startswith("action")]
    actions = named or used[-1:]
    states = [at for at in used if at not in actions]
    if not states:
        raise InputError(f"{path}: it needs a column for the state and one for the action")

    def numbers(at: int) -> Array:
        values = [number(cell, decimal) for cell in columns[at]]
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

    cells = [cell for cell in columns[actions[0]] if cell.lower() not in MISSING]
    wordy = len(actions) == 1 and all(number(cell, decimal) is None for cell in cells)
    classes = sorted(set(columns[actions[0]]) - {""}) if wordy else []
    if listed and not set(listed) & set(classes):
        raise InputError(
            f"{path}: the action, {names[actions[0]]}, has none of the words in "
            "simulation.classes; correct that list, or remove it if the action is a number"
        )
    classes = list(listed) or classes
    if len(classes) == 1 or len(classes) > MAX_CLASSES:
        raise InputError(
            f"{path}: the action, {names[actions[0]]}, has {len(classes)} values, and needs 2 to "
            f'{MAX_CLASSES}; start the right column\'s name with "action"'
        )
    order = {word: at for at, word in enumerate(classes)}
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
    lacking = "a value or a listed class" if listed else "a value"
    warnings = [f"left out {(~whole).sum()} rows that lack {lacking}"] * (not whole.all())
    if not named:
        warnings.append(
            f"took the last column, {names[actions[0]]}, as the action, and "
            f"{names[states[0]]} to {names[states[-1]]} as the state"
        )
    rows: dict[str, list[int]] = {}
    for row in np.flatnonzero(whole).tolist():
        rows.setdefault(labels[row], []).append(row)
    header = UNDATED.model_copy(update={"demonstration": True})
    episodes = [
        Episode(header, {OBSERVATION: state[at], ACTION: action[at]}) for at in rows.values()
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
    layout = sniff(path)
    if not layout.sample:
        raise InputError(f"{path}: it needs a header row, and rows of data below it")
    if layout.names is None:
        raise InputError(f"{path}: the first row must name the columns; add a header")
    rows = {line: layout.fitted(line, row) for line, row in layout.rows()}
    columns = [[row[at] for row in rows.values()] for at in range(layout.width)]
    return layout.names, list(rows), columns, "." if layout.delimiter == "," else ","

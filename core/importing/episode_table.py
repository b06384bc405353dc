"""Read states and actions from a table of text: one header row, then one row a step."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from covey.core.data.columns import UNKNOWN_HARDWARE
from covey.core.data.dataset import UNDATED, Dataset
from covey.core.episode import ACTION, OBSERVATION, Episode
from covey.core.errors import InputError
from covey.core.importing.text_columns import TextColumns, is_word
from covey.core.text.delimited import MISSING
from covey.core.text.names import duplicates

MAX_BYTES = 2**28
MAX_CLASSES = 1000
_EPISODE = {"episode", "episode_id", "episode_index"}
_UNUSED = {"", "index", "frame_index", "t", "time", "timestamp", "unnamed: 0"}


def read_table(path: Path, listed: Sequence[str] = ()) -> Dataset:
    """The action is the columns whose names start with "action", or else the last one.

    An action in words is one of the `listed` classes, or if there are none, of the words in its
    column. Rows with any other word are left out.
    """
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: larger than {MAX_BYTES:,} bytes; convert it to LeRobot")
    warnings: list[str] = []
    table = TextColumns(path, None, warnings)
    if not table.named:
        raise InputError(f"{path}: the first row must name the columns; add a header")
    rows, names = dict(table.rows()), table.names
    keys = [name.lower() for name in names]
    used = [
        column
        for column, key in enumerate(keys)
        if key not in _EPISODE | _UNUSED and any(row[column] for row in rows.values())
    ]
    named_actions = [column for column in used if keys[column].startswith("action")]
    actions = named_actions or used[-1:]
    states = [column for column in used if column not in actions]
    if not states:
        raise InputError(f"{path}: it needs a column for the state and one for the action")

    words = [row[actions[0]] for row in rows.values()]
    classes = _classes(path, names[actions[0]], set(words) if len(actions) == 1 else set(), listed)
    table.dated.clear()  # a date is no state
    values = np.vstack(
        [block for _, block in table.blocks(states if classes else states + actions)]
    )
    if classes:
        numbers = {word: number for number, word in enumerate(classes)}
        values = np.column_stack([values, [numbers.get(word, np.nan) for word in words]])
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    is_whole = np.isfinite(values).all(axis=1)
    if not is_whole.any():
        raise InputError(f"{path}: no row has a whole state and action; fill in the gaps")
    if not is_whole.all():
        lacking = "a value or a listed class" if listed else "a value"
        warnings.append(f"left out {(~is_whole).sum()} rows that lack {lacking}")
    for spellings in duplicates(classes):
        warnings.append(f"took {' and '.join(spellings)} as different actions; are they one?")
    if not named_actions:
        warnings.append(
            f"took the last column, {names[actions[0]]}, as the action, and "
            f"{names[states[0]]} to {names[states[-1]]} as the state"
        )

    episode_column = next((column for column, key in enumerate(keys) if key in _EPISODE), None)
    steps: dict[str, list[int]] = {}
    for step, (line, row) in enumerate(rows.items()):
        label = "0" if episode_column is None else row[episode_column]
        if not label:
            raise InputError(f"{path} line {line}: it names no episode; fill that in")
        if is_whole[step]:
            steps.setdefault(label, []).append(step)
    header = UNDATED.model_copy(update={"demonstration": True})
    state, action = np.hsplit(values, [len(states)])
    return Dataset(
        hardware=UNKNOWN_HARDWARE,
        control_hz=1.0,
        state_names=[names[column] for column in states],
        action_names=[names[column] for column in actions],
        episodes={
            number: Episode(header, {OBSERVATION: state[chosen], ACTION: action[chosen]})
            for number, chosen in enumerate(steps.values())
        },
        warnings=list(dict.fromkeys(warnings)),
        classes=classes,
    )


def _classes(path: Path, name: str, cells: set[str], listed: Sequence[str]) -> list[str]:
    """The classes of an action with these cells, or none if it is a number."""
    is_in_words = all(is_word(cell) or cell.lower() in MISSING for cell in cells)
    words = sorted(cells - {""}) if is_in_words else []
    if listed and not set(listed) & set(words):
        raise InputError(
            f"{path}: the action, {name}, has none of the words in "
            "simulation.classes; correct that list, or remove it if the action is a number"
        )
    classes = list(listed) or words
    if len(classes) == 1 or len(classes) > MAX_CLASSES:
        raise InputError(
            f"{path}: the action, {name}, has {len(classes)} values, and needs 2 to "
            f'{MAX_CLASSES}; start the right column\'s name with "action"'
        )
    return classes

"""Read the states and actions of a LeRobot v2 or v3 dataset.

The Parquet files are the truth. Totals in `info.json` are only compared with them.
"""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, ValidationError

from covey.core.data.columns import UNKNOWN_HARDWARE, Columns
from covey.core.data.dataset import MAX_VALUES, UNDATED, Dataset
from covey.core.episode import ACTION, OBSERVATION, OPERATOR, Episode, task_label
from covey.core.errors import InputError
from covey.core.system.files import read_limited
from covey.core.values import Array, describe

STATE = "observation.state"
SUCCESS = "next.success"
TASK = "task_index"
FRAME = "frame"  # the channel that holds each row's frame_index
MAX_INFO_BYTES = 16 * 2**20


class Feature(BaseModel):
    dtype: str = ""
    names: Any = None
    shape: Any = None


class Info(BaseModel):
    codebase_version: str = "v2.0"
    robot_type: str | None = None
    fps: float = Field(gt=0, allow_inf_nan=False)
    total_episodes: Any = None
    total_frames: Any = None
    video_path: str | None = None
    features: dict[str, Feature] = {}

    @property
    def cameras(self) -> tuple[str, ...]:
        features = self.features.items()
        return tuple(key for key, feature in features if feature.dtype in ("video", "image"))


@dataclass(frozen=True)
class Labels:
    """What a dataset says of one episode."""

    task: str | None = None
    succeeded: bool | None = None


def is_dataset(folder: Path) -> bool:
    return (folder / "meta" / "info.json").is_file()


def read_info(folder: Path) -> Info:
    path = folder / "meta" / "info.json"
    if not path.is_file():
        cause = "it has no meta/info.json" if folder.is_dir() else "there is no such folder"
        raise InputError(
            f"{folder}: not a LeRobot dataset, for {cause}; name the one that holds meta and data"
        )
    try:
        info = Info.model_validate(json.loads(read_limited(path, MAX_INFO_BYTES)))
    except ValidationError as error:
        raise InputError(f"{path}: {describe(error)}; correct the file") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not JSON ({error}); correct the file") from None
    if not info.codebase_version.strip().lstrip("vV").startswith(("2", "3")):
        raise InputError(f"{path}: version {info.codebase_version}; convert it to LeRobot v2 or v3")
    return info


def read_dataset(folder: Path) -> Dataset:
    """Every episode is a demonstration, in which an operator gave each action."""
    info = read_info(folder)
    parts = _read_parts(folder)
    frames = sum(len(order) for part in parts.values() for order, _, _ in part)
    warnings = compare_with_info(folder, info, len(parts), frames)

    episodes, labels = {}, read_labels(folder)
    for number, pieces in sorted(parts.items()):
        order, states, actions = (np.concatenate(column) for column in zip(*pieces, strict=True))
        rows = np.unique(order, return_index=True)[1]
        rows = rows[np.isfinite(states[rows]).all(axis=1) & np.isfinite(actions[rows]).all(axis=1)]
        if len(rows):
            channels = {OBSERVATION: states[rows], ACTION: actions[rows], FRAME: order[rows, None]}
            channels[OPERATOR] = np.ones((len(rows), 1), np.float32)
            facts = {"demonstration": True, **asdict(labels[number])}
            episodes[number] = Episode(UNDATED.model_copy(update=facts), channels)
    if not episodes:
        raise InputError(f"{folder}: no frame has a whole state and action; check the data files")
    if dropped := frames - sum(len(episode.channels[ACTION]) for episode in episodes.values()):
        warnings.append(f"left out {dropped} frames that repeat another or lack a value")

    first = next(iter(episodes.values())).channels
    columns = columns_of(info, first[OBSERVATION].shape[1], first[ACTION].shape[1])
    return Dataset(
        hardware=columns.hardware,
        control_hz=columns.control_hz,
        state_names=list(columns.state_names),
        action_names=list(columns.action_names),
        episodes=episodes,
        warnings=warnings,
    )


def columns_of(info: Info, state_width: int, action_width: int) -> Columns:
    return Columns(
        hardware=info.robot_type or UNKNOWN_HARDWARE,
        control_hz=info.fps,
        state_names=tuple(_names(info.features.get(STATE, Feature()).names, state_width)),
        action_names=tuple(_names(info.features.get(ACTION, Feature()).names, action_width)),
        cameras=info.cameras,
    )


def read_labels(folder: Path) -> dict[int, Labels]:
    """Each episode's task, which is its first row's, and whether any of its rows shows success.

    For a dataset whose data files `read_file` has accepted.
    """
    texts = _read_tasks(folder)
    labels: dict[int, Labels] = {}
    for path in data_files(folder):
        try:
            file = pq.ParquetFile(path)
            present = [name for name in (TASK, SUCCESS) if name in file.schema_arrow.names]
            table = file.read(["episode_index", *present])
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path}: not Parquet: {error} Fetch it again") from None
        numbers = matrix(table, "episode_index", path)[:, 0]
        tasks, successes = (
            matrix(table, name, path)[:, 0] if name in present else np.full(len(table), np.nan)
            for name in (TASK, SUCCESS)
        )
        for number, first in zip(*np.unique(numbers, return_index=True), strict=True):
            earlier = labels.get(int(number), Labels(task=texts.get(tasks[first])))
            outcomes = successes[(numbers == number) & ~np.isnan(successes)]
            succeeded = bool(outcomes.any()) if len(outcomes) else earlier.succeeded
            labels[int(number)] = Labels(earlier.task, earlier.succeeded or succeeded)
    return labels


def _read_tasks(folder: Path) -> dict[float, str | None]:
    """By task_index. Version 3 keeps the text in the table's index."""
    lines, table = folder / "meta" / "tasks.jsonl", folder / "meta" / "tasks.parquet"
    path = table if table.is_file() else lines
    if not path.is_file():
        return {}
    data = read_limited(path, MAX_INFO_BYTES)
    try:
        rows = pq.ParquetFile(path).read().to_pylist() if path == table else _json_lines(path, data)
        texts = {float(row[TASK]): row.get("task", row.get("__index_level_0__")) for row in rows}
    except (pa.ArrowException, ValueError, KeyError, TypeError, OverflowError) as error:
        raise InputError(
            f"{path}: not a list of tasks, each with its {TASK} ({error}); correct or remove it"
        ) from None
    return {index: task_label(text) for index, text in texts.items() if isinstance(text, str)}


def _json_lines(path: Path, data: bytes) -> list[Any]:
    rows = []
    for number, line in enumerate(data.splitlines(), start=1):
        try:
            if line.strip():
                rows.append(json.loads(line))
        except (ValueError, RecursionError):
            raise InputError(
                f"{path} line {number}: not JSON; put one task's object on each line"
            ) from None
    return rows


def compare_with_info(folder: Path, info: Info, episodes: int, frames: int) -> list[str]:
    """A warning for each thing that `info.json` promises and the files lack."""
    warnings = []
    for name, stated, counted in (
        ("episodes", info.total_episodes, episodes),
        ("frames", info.total_frames, frames),
    ):
        if stated is not None and str(stated) not in (str(counted), f"{counted}.0"):
            warnings.append(f"info.json gives {stated} {name}, but the data has {counted}")
    for key, feature in info.features.items():
        if feature.dtype == "video" and (lack := _missing_videos(folder, info, key, episodes)):
            warnings.append(f"{key}: {lack}")
    return warnings


def data_files(folder: Path) -> list[Path]:
    paths = sorted(file for file in folder.glob("data/**/*.parquet") if file.name[0] != ".")
    if not paths:
        raise InputError(f"{folder}: no Parquet file under data; fetch the dataset's data files")
    return paths


def _read_parts(folder: Path) -> dict[int, list[tuple[Array, Array, Array]]]:
    """For each episode, runs of frame numbers, states and actions. It may span files."""
    parts: dict[int, list[tuple[Array, Array, Array]]] = defaultdict(list)
    widths, room = None, MAX_VALUES
    for path in data_files(folder):
        numbers, order, states, actions = read_file(path, room)
        if not len(numbers):
            continue
        room -= states.size + actions.size
        file_widths = states.shape[1], actions.shape[1]
        if file_widths != (widths := widths or file_widths):
            raise InputError(
                f"{path}: states and actions have {file_widths} values, but earlier files have "
                f"{widths}; remove the files of another robot"
            )
        by_episode = np.argsort(numbers, kind="stable")
        for rows in np.split(by_episode, np.flatnonzero(np.diff(numbers[by_episode])) + 1):
            parts[int(numbers[rows[0]])].append((order[rows], states[rows], actions[rows]))
    return parts


def read_file(path: Path, room: int = MAX_VALUES) -> list[Array]:
    """Each row's episode, frame, state and action."""
    wanted = ["episode_index", "frame_index", STATE, ACTION]
    try:
        file = pq.ParquetFile(path)
        if missing := [name for name in wanted if name not in file.schema_arrow.names]:
            raise InputError(
                f"{path}: no column {', '.join(missing)} among "
                f"{', '.join(file.schema_arrow.names)}; rename or merge the columns"
            )
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        chunks = [chunk for chunk in chunks if chunk.path_in_schema.startswith((STATE, ACTION))]
        if sum(chunk.num_values for chunk in chunks) > room:
            raise InputError(f"{path}: the dataset passes {MAX_VALUES:,} values; use a part of it")
        table = file.read(wanted)
    except (pa.ArrowException, OSError) as error:
        with path.open("rb") as raw:
            pointer = raw.read(32).startswith(b"version https://git-lfs")
        cause = "a Git LFS pointer; run `git lfs pull`" if pointer else f"{error} Fetch it again"
        raise InputError(f"{path}: not Parquet: {cause}") from None
    numbers, order, states, actions = (matrix(table, name, path) for name in wanted)
    if not (np.isfinite(numbers).all() and np.isfinite(order).all()):
        raise InputError(
            f"{path}: a frame lacks its episode_index or frame_index; correct the file"
        )
    with np.errstate(over="ignore"):
        return [numbers[:, 0], order[:, 0], states.astype(np.float32), actions.astype(np.float32)]


def matrix(table: pa.Table, name: str, path: Path) -> Array:
    """[rows, width], with NaN for a missing value or row."""
    column = table[name].combine_chunks()
    try:
        if not hasattr(column.type, "value_type"):
            return np.asarray(column.cast(pa.float64()).to_numpy(zero_copy_only=False)[:, None])
        lengths = column.value_lengths().fill_null(0).to_numpy()
        values = column.flatten().cast(pa.float64()).to_numpy(zero_copy_only=False)
    except (pa.ArrowException, AttributeError):
        raise InputError(f"{path}: {name} is {column.type}, not a row of numbers") from None
    width = int(lengths.max(initial=1))
    if len(odd := np.flatnonzero((lengths != width) & (lengths > 0))):
        raise InputError(
            f"{path} row {odd[0]}: {name} has {lengths[odd[0]]} values, but other rows have "
            f"{width}; correct the file"
        )
    matrix = np.full((len(column), width), np.nan)
    matrix[lengths > 0] = values.reshape(-1, width)
    return matrix


def _names(names: Any, width: int) -> list[str]:
    """Datasets give a list, a list in a list, a list in a table, or nothing."""
    if isinstance(names, dict) and len(names) == 1:
        names = next(iter(names.values()))
    if isinstance(names, list) and len(names) == 1 and isinstance(names[0], list):
        names = names[0]
    fits = isinstance(names, list | dict) and len(names) == width
    return [str(name) for name in (names if fits else range(width))]


def _missing_videos(folder: Path, info: Info, key: str, episodes: int) -> str | None:
    present = sum(key in path.parts for path in folder.glob("videos/**/*.mp4"))
    if "episode_index" in (info.video_path or "") and present < episodes:
        return f"{episodes - present} of {episodes} videos are missing"
    return None if present else "its videos are missing"

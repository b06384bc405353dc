"""Write a dataset's parts as they are, as LeRobot v3, or as a ROS 2 bag in MCAP."""

import json
from collections.abc import Callable, Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Any, Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from mcap.writer import Writer
from rosbags.typesys import Stores, get_typestore

from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import RefusedError
from covey.core.importing.lerobot.reader import STATE
from covey.core.importing.standard import OURS
from covey.core.package.records import EPISODE_END, EPISODE_START
from covey.core.policy.contract import PolicyContract
from covey.core.system.files import sync_file, write_atomically
from covey.core.values import Array, Value, sha256

Format: TypeAlias = Literal["parquet", "lerobot", "mcap"]
MANIFEST = "covey-dataset.json"

_EPISODES_A_FILE = 500
_CHUNK_FILES = 1000
_DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_TASK_COLUMN = "__index_level_0__"  # LeRobot reads a task's words from the index of a pandas frame
_NUMBERS, _TEXT = "std_msgs/msg/Float32MultiArray", "std_msgs/msg/String"
_GAP_NS = 10**9  # between the episodes of a bag


class PartHeader(Value):
    format: Literal[1] = 1
    robot: str
    clip: str
    day: date
    kind: str
    event_row: int
    tags: tuple[str, ...]
    policy_sha256: str | None


Parts: TypeAlias = Iterable[tuple[bytes, PartHeader, Mapping[str, Array]]]


def write_parquet(out: Path, _: PolicyContract, parts: Parts, manifest: bytes) -> None:
    for data, _header, _channels in parts:
        write_atomically(out / f"{sha256(data)}.parquet", data)
    write_atomically(out / f"_{MANIFEST}", manifest)  # Arrow and Spark pass over such a name


def write_lerobot(out: Path, contract: PolicyContract, parts: Parts, manifest: bytes) -> None:
    """The state is the policy's observation if clips carry it, and else their channels in a row."""
    episodes: list[dict[str, Any]] = []
    held: list[pa.Table] = []
    features: dict[str, Any] = {}
    stats: dict[str, list[dict[str, Array]]] = {}
    frames = 0

    def flush() -> None:
        chunk, file = (episodes[-1][f"data/{level}_index"] for level in ("chunk", "file"))
        path = _DATA_PATH.format(chunk_index=chunk, file_index=file)
        _write_table(out / path, pa.concat_tables(held))
        held.clear()

    for number, (_, header, channels) in enumerate(parts):
        columns, names = _frames(contract, channels, number, frames)
        for key, values in columns.items():
            shape = list(values.shape[1:]) or [1]
            if features.get(key, {"shape": shape})["shape"] != shape:
                raise RefusedError(
                    f"clip {header.clip[:12]} has another width of {key} than those before it, "
                    "and LeRobot takes only one; export as mcap or parquet"
                )
            features[key] = {"dtype": values.dtype.name, "shape": shape, "names": names.get(key)}
            stats.setdefault(key, []).append(_stats(values))
        length = len(columns[ACTION])
        chunk, file = divmod(number // _EPISODES_A_FILE, _CHUNK_FILES)
        episodes.append(
            {"episode_index": number, "tasks": [contract.hardware], "length": length}
            | {"data/chunk_index": chunk, "data/file_index": file}
            | {"dataset_from_index": frames, "dataset_to_index": frames + length}
            | {"meta/episodes/chunk_index": 0, "meta/episodes/file_index": 0}
            | {f"stats/{k}/{s}": v.tolist() for k in stats for s, v in stats[k][-1].items()}
        )
        frames += length
        held.append(pa.table({key: _column(values) for key, values in columns.items()}))
        if len(held) == _EPISODES_A_FILE:
            flush()
    if held:
        flush()

    meta, hz = out / "meta", contract.control_hz
    _write_table(meta / "episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(episodes))
    index = {"index_columns": [_TASK_COLUMN], "column_indexes": [], "columns": []}
    tasks = {"task_index": [0], _TASK_COLUMN: [contract.hardware]}
    _write_table(meta / "tasks.parquet", pa.table(tasks, metadata={"pandas": json.dumps(index)}))
    info = {
        "codebase_version": "v3.0",
        "robot_type": contract.hardware,
        "total_episodes": len(episodes),
        "total_frames": frames,
        "total_tasks": 1,
        "chunks_size": _CHUNK_FILES,
        "data_files_size_in_mb": 100,
        "video_files_size_in_mb": 500,
        "fps": int(hz) if hz == int(hz) else hz,
        "splits": {"train": f"0:{len(episodes)}"},
        "data_path": _DATA_PATH,
        "video_path": None,
        "features": features,
    }
    pooled = {key: _pooled(figures) for key, figures in stats.items()}
    for name, content in ("info.json", info), ("stats.json", pooled):
        write_atomically(meta / name, json.dumps(content, indent=1).encode())
    write_atomically(meta / MANIFEST, manifest)


def write_mcap(out: Path, contract: PolicyContract, parts: Parts, manifest: bytes) -> None:
    """A topic for each channel. Clips have no time of day, so they follow each other from zero."""
    store, step_ns = get_typestore(Stores.ROS2_HUMBLE), round(1e9 / contract.control_hz)
    layout = store.types["std_msgs/msg/MultiArrayLayout"](dim=[], data_offset=0)
    with out.open("wb") as file:
        writer, topics, now_ns = Writer(file), {}, 0
        writer.start(profile="ros2", library="covey")
        schemas = {
            kind: writer.register_schema(kind, "ros2msg", store.generate_msgdef(kind)[0].encode())
            for kind in (_NUMBERS, _TEXT)
        }

        def publish(name: str, kind: str, time_ns: int, **fields: Any) -> None:
            if name not in topics:
                topics[name] = writer.register_channel(OURS + name, "cdr", schemas[kind])
            data = bytes(store.serialize_cdr(store.types[kind](**fields), kind))
            writer.add_message(topics[name], time_ns, data, time_ns)

        for _, header, channels in parts:
            publish(EPISODE_START, _TEXT, now_ns, data=header.policy_sha256 or "")
            for row in range(len(channels[ACTION])):
                for name, values in channels.items():
                    publish(name, _NUMBERS, now_ns, layout=layout, data=values[row])
                now_ns += step_ns
            publish(EPISODE_END, _TEXT, now_ns, data="failed" if "failure" in header.tags else "")
            now_ns += _GAP_NS
        writer.add_attachment(0, 0, MANIFEST, "application/json", manifest)
        writer.finish()  # type: ignore[no-untyped-call]
        sync_file(file)


WRITERS: dict[Format, Callable[[Path, PolicyContract, Parts, bytes], None]] = {
    "parquet": write_parquet,
    "lerobot": write_lerobot,
    "mcap": write_mcap,
}


def _frames(
    contract: PolicyContract, channels: Mapping[str, Array], episode: int, first: int
) -> tuple[dict[str, Array], dict[str, list[str]]]:
    """LeRobot's columns, and the names of the state's and the action's values."""
    if OBSERVATION in channels and channels[OBSERVATION].shape[1] == contract.observation_size:
        state = {
            term.name: channels[OBSERVATION][:, contract.columns(term.name)]
            for term in contract.observation
        }
    else:
        state = {channel.name: channels[channel.name] for channel in contract.clip_channels}
    rows = np.arange(len(channels[ACTION]), dtype=np.int64)
    others = {
        f"clip.{name}": values[:, 0] if values.shape[1] == 1 else values
        for name, values in channels.items()
        if name not in (ACTION, OBSERVATION)
    }
    columns = {STATE: np.hstack(list(state.values()))} if state else {}
    columns |= {ACTION: channels[ACTION], **others}
    columns |= {"timestamp": (rows / contract.control_hz).astype(np.float32), "frame_index": rows}
    columns |= {"episode_index": np.full_like(rows, episode), "index": first + rows}
    columns["task_index"] = np.zeros_like(rows)
    names = [
        f"{name}[{column}]" for name, values in state.items() for column in range(values.shape[1])
    ]
    return columns, {STATE: names, ACTION: [actuator.name for actuator in contract.actuators]}


def _column(values: Array) -> pa.Array:
    flat = pa.array(values.ravel())
    return flat if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(flat, values.shape[1])


def _stats(values: Array) -> dict[str, Array]:
    rows = values.reshape(len(values), -1).astype(float)
    statistics = {name: getattr(rows, name)(axis=0) for name in ("min", "max", "mean", "std")}
    return statistics | {"count": np.array([len(rows)])}


def _pooled(episodes: list[dict[str, Array]]) -> dict[str, list[float]]:
    low, high, means, spreads, counts = (
        np.array([e[key] for e in episodes]) for key in episodes[0]
    )
    shares = counts / counts.sum()
    mean = (shares * means).sum(axis=0)
    spread = (shares * (spreads**2 + (means - mean) ** 2)).sum(axis=0) ** 0.5
    pooled = low.min(axis=0), high.max(axis=0), mean, spread, counts.sum(axis=0)
    return {key: column.tolist() for key, column in zip(episodes[0], pooled, strict=True)}


def _write_table(path: Path, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    write_atomically(path, bytes(sink.getvalue()))

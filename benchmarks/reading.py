"""Import a log, and then ten times that log: time should grow tenfold, and memory not at all.

The peer is the plain script: read the whole log with NumPy or rosbags, sort it, and write Parquet.
"""

import re
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from rosbags.highlevel import AnyReader
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from benchmarks.processes import apart
from covey.core.importing.importer import import_log

JOINTS = 12
ROWS = 20_000  # at 1 kHz
_KIND = "sensor_msgs/msg/JointState"
_START_NS = 1_760_000_000 * 10**9
_DISTINCT = 1000


def compare(*, quick: bool) -> dict[str, Any]:
    rows, runs = 200 if quick else ROWS, {}
    for name, write in ("csv", _write_csv), ("mcap", _write_mcap):
        with TemporaryDirectory() as folder:
            once, tenfold = (write(Path(folder) / str(n), n * rows) for n in (1, 10))
            runs[name] = {
                "once": apart(ours, once),
                "tenfold": apart(ours, tenfold),
                "peer_tenfold": apart(peer, tenfold),
            }
    growth = {
        name: {key: run["tenfold"][key] / run["once"][key] for key in ("cpu_s", "peak_mib")}
        for name, run in runs.items()
    }
    mine, theirs = (runs["mcap"][side]["peak_mib"] for side in ("tenfold", "peer_tenfold"))
    unit = f"peak MiB to import {10 * rows:,} JointState messages"
    summary = {"ours": mine, "peer": theirs, "unit": unit, "ratio": theirs / mine}
    return summary | {"rows": rows, "growth": growth, "runs": runs}


def ours(log: Path) -> dict[str, float]:
    import covey.core.importing.bags  # noqa: F401  (loading is not reading)

    started = time.process_time(), time.perf_counter()
    import_log(log, log.with_name(f"{log.name}-package"))
    return _used(*started)


def peer(log: Path) -> dict[str, float]:
    started = time.process_time(), time.perf_counter()
    if (table := log / "joints.csv").exists():
        rows = np.loadtxt(table, delimiter=",")
    else:
        with AnyReader([log]) as reader:
            states: list[tuple[int, Any]] = [
                (time_ns, reader.deserialize(data, _KIND)) for _, time_ns, data in reader.messages()
            ]
        rows = np.array(
            [[at, *state.position, *state.velocity, *state.effort] for at, state in states]
        )
    rows = rows[rows[:, 0].argsort()]
    columns = {str(at): column.astype("f4" if at else "f8") for at, column in enumerate(rows.T)}
    pq.write_table(pa.table(columns), log.with_suffix(".parquet"))
    return _used(*started)


def _used(cpu_s: float, wall_s: float) -> dict[str, float]:
    """The peak is from /proc, because getrusage carries the parent's over to a new process."""
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {
        "cpu_s": time.process_time() - cpu_s,
        "wall_s": time.perf_counter() - wall_s,
        "peak_mib": int(peak_kib) / 1024,
    }


def _values() -> Any:
    return np.random.default_rng(0).normal(size=(_DISTINCT, 3, JOINTS))


def _write_csv(folder: Path, rows: int) -> Path:
    lines = [",".join(f"{value:.6g}" for value in row.ravel()) for row in _values()]
    folder.mkdir()
    with (folder / "joints.csv").open("w") as file:
        file.writelines(f"{_START_NS + at * 10**6},{lines[at % _DISTINCT]}\n" for at in range(rows))
    return folder


def _write_mcap(folder: Path, rows: int) -> Path:
    store = get_typestore(Stores.ROS2_HUMBLE)
    types: dict[str, Any] = store.types
    header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](0, 0), "base")
    names = [f"joint_{at}" for at in range(JOINTS)]
    states = [store.serialize_cdr(types[_KIND](header, names, *row), _KIND) for row in _values()]
    with Writer(folder, version=9, storage_plugin=StoragePlugin.MCAP) as writer:
        topic = writer.add_connection("/joint_states", _KIND, typestore=store)
        for at in range(rows):
            writer.write(topic, _START_NS + at * 10**6, states[at % _DISTINCT])
    return folder

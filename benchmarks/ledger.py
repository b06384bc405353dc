"""The ledger with a million entries beside itself with ten thousand, on SQLite or PostgreSQL.

For PostgreSQL, set COVEY_BENCHMARK_DATABASES to the URLs of two empty databases.
"""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.processes import apart
from covey.compliance.exports import verify_export
from covey.compliance.ledger.log import Leaf, commitment, size
from covey.server.fleet import Fleet
from covey.server.founding import init


def compare(*, quick: bool) -> dict[str, Any]:
    sizes, calls = ((100, 1000), 10) if quick else ((10_000, 1_000_000), 300)
    databases = os.environ.get("COVEY_BENCHMARK_DATABASES", "").split() or ["", ""]
    with tempfile.TemporaryDirectory() as folder:
        fleets = [
            filled(init(Path(folder, str(count)), database=database or None), count)
            for count, database in zip(sizes, databases, strict=True)
        ]
        found: dict[str, Any] = {"entries": sizes}
        for call in _append, _inclusion, _consistency:  # in turns, so that both meet the same load
            times = [[_seconds(call, fleet) for fleet in fleets] for _ in range(calls)]
            found[f"{call.__name__[1:]}_ms"] = [
                round(1000 * statistics.median(samples), 3) for samples in zip(*times, strict=True)
            ]
        for fleet in fleets:
            fleet.export_ledger(fleet.path / "export")
        checks = [apart(_verify, fleet.path / "export") for fleet in fleets]
    found["verify_s"], found["verify_mb"] = zip(*checks, strict=True)
    small, large = found["append_ms"]
    return {"ours": large, "peer": small, "unit": "ms an append", "ratio": small / large} | found


def filled(fleet: Fleet, count: int) -> Fleet:
    def rows(start: int) -> Iterator[dict[str, Any]]:
        for position in range(start, count):
            salt, subject = os.urandom(32), f"owner-{position % 5000}"
            body = f'{{"robot": "robot-{position % 5000}", "subject": "{subject}"}}'
            leaf = Leaf(
                position=position,
                kind="clip.received",
                day=fleet.clock.now().date(),
                personal=True,
                commitment=commitment(salt, body),
            )
            yield {"leaf": leaf.model_dump_json(), "subject": subject, "salt": salt, "body": body}

    with fleet.transaction() as ledger:
        ledger.extend(rows(size(ledger.connection)))
    return fleet


def _seconds(call: Callable[[Fleet], object], fleet: Fleet) -> float:
    started = time.perf_counter()
    call(fleet)
    return time.perf_counter() - started


def _append(fleet: Fleet) -> object:
    with fleet.transaction() as ledger:
        return ledger.append("clip.viewed", f"owner-{random.randrange(5000)}")


def _inclusion(fleet: Fleet) -> object:
    with fleet.reading() as connection:
        return fleet.ledger(connection).inclusion(random.randrange(size(connection)))


def _consistency(fleet: Fleet) -> object:
    with fleet.reading() as connection:
        return fleet.ledger(connection).growth(random.randrange(1, size(connection)))


def _verify(export: Path) -> tuple[float, int]:
    started = time.perf_counter()
    verify_export(export)
    status = Path("/proc/self/status").read_text()  # getrusage would count the parent's peak
    return round(time.perf_counter() - started, 2), int(status.split("VmHWM:")[1].split()[0]) >> 10

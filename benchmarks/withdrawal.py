"""How long a withdrawal of consent takes while the bucket is stalled, and during a long import.

The busy work runs in another process, as a server's does. The target is under two seconds.
"""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import Any

from benchmarks import bucket
from covey.compliance.consent import decisions
from covey.core.protocol.consent import Purpose
from covey.server import consent_import, subjects
from covey.server.clips import encrypted_objects
from covey.server.fleet import Fleet
from covey.server.founding import init

_TARGET_S, _PAUSE_S = 2.0, 0.2
_STALLED = 3  # two uploads and a deletion


def compare(*, quick: bool) -> dict[str, Any]:
    rows, calls = (500, 2) if quick else (10_000, 10)
    os.environ.update(AWS_ACCESS_KEY_ID="mock", AWS_SECRET_ACCESS_KEY="mock")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, bucket.serving() as store:
        fleet = init(Path(folder, "fleet"), store=store.url)
        with fleet.transaction() as ledger:
            decisions.grant(ledger, "leaver", Purpose.TRAIN)
        times = {"idle": [_withdraw(fleet) for _ in range(calls)]}

        _upload(fleet, "dossiers/old")
        store.flowing.clear()
        (server := spawn.Process(target=_use_the_bucket, args=(fleet.path,))).start()
        if not all(store.stalled.acquire(timeout=120) for _ in range(_STALLED)):
            raise RuntimeError("the calls to the bucket kept each other waiting")
        times["stalled_bucket"] = [_withdraw(fleet) for _ in range(calls)]
        store.flowing.set()
        server.join()

        lines = (f"owner-{number},train,yes,2020-01-25\n" for number in range(rows))
        (sheet := Path(folder, "sheet.csv")).write_text(
            "subject,purpose,consent,date\n" + "".join(lines)
        )
        began = spawn.Event()
        (importer := spawn.Process(target=_import, args=(fleet.path, sheet, began))).start()
        began.wait(120)
        start_s, times["import"] = time.perf_counter(), [_withdraw(fleet)]
        while importer.is_alive():
            times["import"].append(_withdraw(fleet))
        import_s = time.perf_counter() - start_s
        if server.exitcode or importer.exitcode:
            raise RuntimeError("the busy work failed")
    slowest = max(*times["stalled_bucket"], *times["import"])
    return {
        "ours": round(slowest, 3),
        "unit": "s for the slowest withdrawal",
        "target_s": _TARGET_S,
        "slowest_s": {case: round(max(found), 3) for case, found in times.items()},
        "withdrawals": {case: len(found) for case, found in times.items()},
        "import": {"rows": rows, "seconds": round(import_s, 1)},
    }


def _withdraw(fleet: Fleet) -> float:
    time.sleep(_PAUSE_S)
    start_s = time.perf_counter()
    subjects.withdraw(fleet, "leaver", [Purpose.TRAIN])
    return time.perf_counter() - start_s


def _upload(fleet: Fleet, name: str) -> None:
    with (
        encrypted_objects.staged(fleet, name, bytes(100_000)) as new,
        fleet.transaction() as ledger,
    ):
        encrypted_objects.keep(fleet, ledger.connection, new, ())


def _use_the_bucket(path: Path) -> None:
    fleet = Fleet(path)
    with ThreadPoolExecutor() as threads:
        uploads = [threads.submit(_upload, fleet, f"dossiers/{name}") for name in "ab"]
        with fleet.transaction() as ledger:
            encrypted_objects.drop(fleet, ledger.connection, ["dossiers/old"])
    for upload in uploads:
        upload.result()


def _import(path: Path, sheet: Path, began: Event) -> None:
    fleet = Fleet(path)
    began.set()
    consent_import.import_sheet(fleet, sheet, consent_import.ImportOptions(new_subjects=True))

"""How long a withdrawal takes during a fleet's first backup, beside the two seconds it may take."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from covey.compliance.consent import decisions
from covey.core.protocol.consent import Purpose
from covey.core.system.files import scratch_writes
from covey.server import subjects
from covey.server.founding import init

_ALLOWED_S = 2.0
_BETWEEN_S = 0.5


def compare(*, quick: bool) -> dict[str, Any]:
    count = 100 if quick else 10_000
    with tempfile.TemporaryDirectory() as folder:
        fleet = init(Path(folder, "fleet"))
        with scratch_writes(), fleet.transaction() as ledger:
            for number in range(count):
                decisions.grant(ledger, f"owner-{number}", Purpose.TRAIN)
        command: list[str | Path] = [
            Path(sys.executable).with_name("covey"),
            "backup",
            "--fleet",
            fleet.path,
        ]
        command += ["--out", Path(folder, "backup.zip"), "--vault-mirror", Path(folder, "mirror")]
        times_s: list[float] = []
        began_s = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as backup:
            while backup.poll() is None:
                started_s = time.perf_counter()
                subjects.withdraw(fleet, f"owner-{len(times_s) % count}", [Purpose.TRAIN])
                times_s.append(time.perf_counter() - started_s)
                time.sleep(_BETWEEN_S)
        if backup.returncode:
            raise RuntimeError(f"the backup ended with status {backup.returncode}")
        backup_s = time.perf_counter() - began_s
    return {
        "ours": max(times_s),
        "peer": _ALLOWED_S,
        "unit": "s for the slowest withdrawal",
        "ratio": _ALLOWED_S / max(times_s),
        "median_s": statistics.median(times_s),
        "withdrawals": len(times_s),
        "subjects": count,
        "backup_s": backup_s,
    }

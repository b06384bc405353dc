"""Work that reads the whole ledger, in a process of its own so that pages answer meanwhile.

The process prints a `ReportTask` on a line at each step. It ends at its next step if the
console has gone.
"""

import shutil
import subprocess
import sys
import threading
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, TypeAlias

from covey.compliance import exports
from covey.compliance.ledger.verification import VerifiedLedger
from covey.compliance.reports import audit
from covey.core.errors import InputError, RefusedError
from covey.core.system.files import InputFile
from covey.core.system.progress import Progress
from covey.core.values import Value
from covey.server.fleet import Fleet

Task: TypeAlias = Literal["verify", "audit", "export"]
FILES: dict[Task, str] = {"audit": "audit-pack.zip", "export": "ledger.jsonl"}
_EARLIER = "checkpoint"


class ReportTask(Value):
    task: Task
    by: str
    started: datetime
    against_checkpoint: bool
    state: Literal["running", "done", "refused", "failed"] = "running"  # refused: a check failed
    done: int = 0  # entries, in this pass
    total: int = 0
    verified: VerifiedLedger | None = None
    error: str | None = None
    file: str | None = None  # to download; it names no subject


class ReportTasks:
    """One at a time. The last of each task is kept, with its file, until the console stops."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: dict[Task, tuple[ReportTask, TemporaryDirectory[str]]] = {}

    def listed(self) -> list[ReportTask]:
        """Newest first."""
        with self._lock:
            return [job for job, _ in reversed(self._last.values())]

    def file(self, task: Task) -> Path:
        job, folder = self._last.get(task, (None, None))
        if not (job and folder and job.file):
            raise RefusedError("that file has not been made since the server started; make it anew")
        return Path(folder.name, job.file)

    def start(
        self, fleet: Fleet, task: Task, by: str, checkpoint: InputFile | None = None
    ) -> ReportTask:
        if checkpoint and task != "verify":
            raise InputError("an earlier checkpoint serves only to verify the ledger")
        if checkpoint:
            exports.read_checkpoint(checkpoint, fleet.public_key("ledger"))
        job = ReportTask(
            task=task, by=by, started=fleet.clock.now(), against_checkpoint=bool(checkpoint)
        )
        with self._lock:
            if any(task.state == "running" for task, _ in self._last.values()):
                raise RefusedError("the ledger is being read already; wait until that has ended")
            if earlier := self._last.pop(task, None):
                earlier[1].cleanup()
            folder = TemporaryDirectory(dir=fleet.scratch)
            if checkpoint:
                with checkpoint.open("rb") as given, Path(folder.name, _EARLIER).open("wb") as copy:
                    shutil.copyfileobj(given, copy)
            self._last[task] = job, folder
        threading.Thread(target=self._follow, args=(fleet.path, job, folder), daemon=True).start()
        return job

    def _follow(self, fleet: Path, job: ReportTask, folder: TemporaryDirectory[str]) -> None:
        command = [sys.executable, "-m", __name__, str(fleet), folder.name]
        try:
            pipe = subprocess.PIPE
            with subprocess.Popen(command, stdin=pipe, stdout=pipe) as worker:
                assert worker.stdin and worker.stdout
                with worker.stdin:
                    worker.stdin.write(job.to_json())
                for line in worker.stdout:
                    self._last[job.task] = (job := ReportTask.model_validate_json(line)), folder
        finally:
            if job.state == "running":
                ended = {"state": "failed", "error": "it broke off; the server's log says why"}
                self._last[job.task] = job.model_copy(update=ended), folder


def _carry_out(fleet: Fleet, task: Task, folder: Path, progress: Progress) -> VerifiedLedger:
    if task == "verify":
        earlier = folder / _EARLIER
        return fleet.verify_ledger(earlier if earlier.exists() else None, progress)
    if task == "export":
        return fleet.export_ledger(folder / FILES[task], progress)
    return write_audit_zip(fleet, folder / FILES[task], progress)


def write_audit_zip(fleet: Fleet, out: Path, progress: Progress) -> VerifiedLedger:
    """Write the audit pack as one file, whose name must end in `.zip`."""
    with TemporaryDirectory(dir=out.parent) as scratch:
        verified = audit.write(fleet, Path(scratch, "audit-pack"), progress)
        shutil.make_archive(str(out.with_suffix("")), "zip", scratch)
    return verified


def _work(path: Path, folder: Path, job: ReportTask) -> None:
    def report(**changes: object) -> None:
        print(job.model_copy(update=changes).model_dump_json(), flush=True)

    def progress(_label: str, done: int, total: int) -> None:
        report(done=done, total=total)

    try:
        verified = _carry_out(Fleet(path).acting(job.by), job.task, folder, progress)
    except RefusedError as error:  # the export of a damaged ledger is still evidence
        name = FILES.get(job.task)
        file = name if name and (folder / name).exists() else None
        report(state="refused", error=str(error), file=file)
    except (InputError, OSError) as error:
        report(state="failed", error=str(error))
    else:
        report(state="done", verified=verified, file=FILES.get(job.task))


if __name__ == "__main__":
    _work(
        Path(sys.argv[1]),
        Path(sys.argv[2]),
        ReportTask.model_validate_json(sys.stdin.buffer.read()),
    )

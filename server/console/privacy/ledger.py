"""Browse and verify the ledger, and take reports for authorities and auditors."""

from contextlib import nullcontext
from typing import Annotated, Literal

from fastapi import Form, Query, Response, UploadFile
from fastapi.responses import FileResponse

from covey.compliance.ledger.log import Inclusion
from covey.compliance.reports import browsing, processing, request_log
from covey.compliance.reports.browsing import ShownEntry
from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.api.paging import PAGE_SIZE, Page
from covey.server.console.privacy.forms import saved
from covey.server.console.routing import Router, Windowed
from covey.server.console.visit import Visiting, download
from covey.server.rights.background import ReportTask, ReportTasks, Task

area = Router("Ledger and reports")
Position = Annotated[int, Query(ge=0, lt=2**31)]
Before = Annotated[int | None, Query(ge=0, lt=2**31)]


class Entries(Page[ShownEntry]):
    size: int  # of the whole ledger
    earlier: int | None  # give it as `before`, to search on


class Head(Value):
    checkpoint: str
    key: str


@area.api("GET", "/ledger", Scope.LEDGER_READ)
def list_entries(visit: Visiting, window: Windowed, before: Before = None) -> Entries:
    """Newest first. `q` is a subject, a position or words. Personal bodies need `subjects:read`."""
    found = browsing.find(
        visit.fleet,
        window.q.strip(),
        before=before,
        personal=visit.may(Scope.SUBJECTS_READ),
        offset=window.offset,
        limit=PAGE_SIZE,
    )
    return Entries(**dict(found), page=window.page)


@area.api("GET", "/ledger/checkpoint", Scope.LEDGER_READ)
def show_checkpoint(visit: Visiting) -> Head:
    """The signed head of the ledger, to be kept away from the server."""
    with visit.fleet.reading() as connection:
        ledger = visit.fleet.ledger(connection)
        return Head(checkpoint=ledger.checkpoint(), key=ledger.public_key.hex())


@area.api("GET", "/ledger/proof", Scope.LEDGER_READ)
def prove_entry(visit: Visiting, position: Position) -> Inclusion:
    """The proof that one entry is in the ledger, without the others."""
    with visit.fleet.reading() as connection:
        return visit.fleet.ledger(connection).inclusion(position)


@area.api("GET", "/ledger/jobs", Scope.LEDGER_READ)
def list_ledger_jobs(visit: Visiting) -> list[ReportTask]:
    """The last verification, audit pack and export since the server started, with progress."""
    return _jobs(visit).listed()


@area.api("POST", "/ledger/jobs", Scope.SUBJECTS_WRITE)
def start_ledger_job(
    visit: Visiting, task: Annotated[Task, Form()], checkpoint: UploadFile | None = None
) -> ReportTask:
    """Begin to verify the ledger, against an earlier `checkpoint` if given, or to pack it."""
    given = saved(visit.fleet, checkpoint) if checkpoint and checkpoint.filename else nullcontext()
    with given as path:
        return _jobs(visit).start(visit.fleet, task, visit.user.name, path)


@area.page("/ledger/file", Scope.LEDGER_READ)
@area.api("GET", "/ledger/file", Scope.LEDGER_READ)
def download_ledger_file(visit: Visiting, task: Task) -> Response:
    """The audit pack or the export that a job has made."""
    path = _jobs(visit).file(task)
    return FileResponse(path, filename=path.name, media_type="application/octet-stream")


@area.page("/reports/requests", Scope.SUBJECTS_READ)
@area.api("GET", "/reports/requests", Scope.SUBJECTS_READ)
def report_requests(
    visit: Visiting,
    months: Annotated[int, Query(ge=1, le=1200)] = request_log.MONTHS,
    format: Literal["json", "csv"] = "json",
) -> Response:
    """The log of requests that are open, or had any step in the last `months`, as a file."""
    lines = request_log.lines(visit.fleet, months)
    if format == "csv":
        return download(request_log.as_csv(lines), "requests.csv", "text/csv")
    listed = b",".join(line.to_json() for line in lines)
    return download(b'{"requests":[%b]}' % listed, "requests.json", "application/json")


@area.page("/reports/processing", Scope.SUBJECTS_READ)
@area.api("GET", "/reports/processing", Scope.SUBJECTS_READ)
def report_processing(visit: Visiting, format: Literal["json", "html"] = "json") -> Response:
    """The record of processing of GDPR Article 30, as a file."""
    record = processing.record(visit.fleet)
    if format == "html":
        return download(processing.html(record).encode(), "processing.html", "text/html")
    return download(record.to_json(), "processing.json", "application/json")


@area.page("/ledger", Scope.LEDGER_READ)
def ledger_page(visit: Visiting) -> Response:
    jobs = {task.task: task for task in list_ledger_jobs(visit)}
    return visit.page("privacy/ledger.html", jobs=jobs, key=visit.fleet.public_key("ledger").hex())


@area.page("/ledger/entries", Scope.LEDGER_READ)
def entries_page(visit: Visiting, window: Windowed, before: Before = None) -> Response:
    found = list_entries(visit, window, before)
    return visit.page("privacy/entries.html", entries=found, window=window, before=before)


@area.page("/ledger/checkpoint", Scope.LEDGER_READ)
def checkpoint_file(visit: Visiting) -> Response:
    name = f"checkpoint-{visit.fleet.clock.now():%F}.txt"
    return download(show_checkpoint(visit).checkpoint.encode(), name, "text/plain")


@area.page("/ledger/proof", Scope.LEDGER_READ)
def proof_file(visit: Visiting, position: Position) -> Response:
    proof = prove_entry(visit, position).to_json()
    return download(proof + b"\n", f"proof-{position}.json", "application/json")


@area.form("/ledger/jobs", Scope.SUBJECTS_WRITE)
def job_form(
    visit: Visiting, task: Annotated[Task, Form()], checkpoint: UploadFile | None = None
) -> Response:
    start_ledger_job(visit, task, checkpoint)
    return visit.done("/ledger")


def _jobs(visit: Visiting) -> ReportTasks:
    jobs: ReportTasks = visit.request.app.state.ledger_jobs
    return jobs

"""Ledger and reports. Browse and verify the ledger, and take reports for authorities."""

from typing import Annotated, Literal

from pydantic import Field, RootModel

from covey.compliance.ledger.log import Inclusion
from covey.compliance.ledger.verification import VerifiedLedger
from covey.compliance.reports import browsing, processing, request_log
from covey.compliance.reports.browsing import ShownEntry
from covey.core.errors import RefusedError
from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import Form, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, Option, Upload
from covey.server.rights.background import ReportTask, ReportTasks, Task, write_audit_zip

_Position = Annotated[int, Field(ge=0, lt=2**31)]


class EntriesQuery(PageParams):
    before: _Position | None = None


class ProofQuery(Value):
    position: Annotated[_Position, Argument("Counted from 0.", "ENTRY")]


class NamedTask(Value):
    task: Task


class VerifyRequest(Value):
    checkpoint: Annotated[Upload | None, Option("An earlier one, to verify against.")] = None


class TaskRequest(VerifyRequest, NamedTask):
    pass


class LedgerExport(Value):
    verified: VerifiedLedger | None = None
    fault: str = ""  # why it does not verify


class RequestLogQuery(Value):
    months: int = Field(default=request_log.MONTHS, ge=1, le=1200)
    format: Literal["json", "csv"] = "json"


class ProcessingQuery(Value):
    format: Literal["json", "html"] = "json"


class EntryPage(Page[ShownEntry]):
    size: int  # of the whole ledger
    earlier: int | None  # give it as `before`, to search on


class CheckpointAndKey(Value):
    checkpoint: str
    key: str


class LedgerTasks(RootModel[list[ReportTask]]):
    pass


class MissingSettings(Value):
    incomplete: tuple[str, ...]


@operation("GET", "/ledger", Scope.LEDGER_READ)
def list_entries(caller: Caller, request: EntriesQuery) -> EntryPage:
    """Newest first. `q` is a subject, a position or words. Personal bodies need `subjects:read`."""
    entries = browsing.find(
        caller.fleet,
        request.q.strip(),
        before=request.before,
        personal=caller.may(Scope.SUBJECTS_READ),
        offset=request.offset,
        limit=request.size,
    )
    return EntryPage(**dict(entries), page=request.page)


@operation("GET", "/ledger/checkpoint", Scope.LEDGER_READ)
def show_checkpoint(caller: Caller, _request: Value) -> CheckpointAndKey:
    """Give the signed head of the ledger, to be kept away from the server."""
    with caller.fleet.reading() as connection:
        ledger = caller.fleet.ledger(connection)
        return CheckpointAndKey(checkpoint=ledger.checkpoint(), key=ledger.public_key.hex())


@operation("GET", "/ledger/proof", Scope.LEDGER_READ)
def prove_entry(caller: Caller, request: ProofQuery) -> Inclusion:
    """Give the proof that one entry is in the ledger, without the others."""
    with caller.fleet.reading() as connection:
        return caller.fleet.ledger(connection).inclusion(request.position)


@operation("POST", "/ledger/verify", Scope.SUBJECTS_WRITE, slow=True)
def verify_ledger(caller: Caller, request: VerifyRequest) -> VerifiedLedger:
    """Check every entry against the signed checkpoint."""
    return caller.fleet.verify_ledger(request.checkpoint, caller.progress)


@operation(
    "POST", "/ledger/export", Scope.SUBJECTS_WRITE, Scope.LEDGER_READ, slow=True, gives_file=True
)
def export_ledger(caller: Caller, _request: Value) -> LedgerExport:
    """Give the ledger for an auditor. One that does not verify is still given, as evidence."""
    out = caller.output("ledger.jsonl")
    try:
        return LedgerExport(verified=caller.fleet.export_ledger(out, caller.progress))
    except RefusedError as error:
        if not out.exists():
            raise
        return LedgerExport(fault=str(error))


@operation(
    "POST", "/reports/audit", Scope.SUBJECTS_WRITE, Scope.LEDGER_READ, slow=True, gives_file=True
)
def make_audit_pack(caller: Caller, _request: Value) -> VerifiedLedger:
    """Give a ZIP file that an auditor can verify offline. It names no data subject."""
    return write_audit_zip(caller.fleet, caller.output("audit-pack.zip"), caller.progress)


def _tasks(caller: Caller) -> ReportTasks:
    assert caller.report_tasks, "only the console runs tasks in the background"
    return caller.report_tasks


@operation("GET", "/ledger/jobs", Scope.LEDGER_READ)
def list_ledger_jobs(caller: Caller, _request: Value) -> LedgerTasks:
    """Show the last verification, audit pack and export since the server started, with progress."""
    return LedgerTasks(_tasks(caller).listed())


@operation("POST", "/ledger/jobs", Scope.SUBJECTS_WRITE, form=Form("/ledger"))
def start_ledger_job(caller: Caller, request: TaskRequest) -> ReportTask:
    """Begin to verify the ledger, to export it or to make an audit pack."""
    by = caller.person_or_login(None)
    return _tasks(caller).start(caller.fleet, request.task, by, request.checkpoint)


@operation("GET", "/ledger/file", Scope.LEDGER_READ, gives_file=True)
def download_ledger_file(caller: Caller, request: NamedTask) -> Value:
    """Give the audit pack or the export that a job has made."""
    path = _tasks(caller).file(request.task)
    caller.output(path.name).symlink_to(path.absolute())
    return Value()


@operation("GET", "/reports/requests", Scope.SUBJECTS_READ, gives_file=True)
def report_requests(caller: Caller, request: RequestLogQuery) -> Value:
    """Give the log of requests that are open, or had any step in the last `months`."""
    rows = request_log.lines(caller.fleet, request.months)
    if request.format == "csv":
        caller.write("requests.csv", request_log.as_csv(rows))
    else:
        caller.write("requests.json", b'{"requests":[%b]}' % b",".join(map(Value.to_json, rows)))
    return Value()


@operation("GET", "/reports/processing", Scope.SUBJECTS_READ, gives_file=True)
def report_processing(caller: Caller, request: ProcessingQuery) -> MissingSettings:
    """Give the record of processing of GDPR Article 30."""
    record = processing.record(caller.fleet)
    text = processing.html(record) if request.format == "html" else record.model_dump_json(indent=2)
    caller.write(f"processing.{request.format}", text.encode())
    return MissingSettings(incomplete=record.incomplete)

"""Requests. The queue of subjects' requests, and all that is done about one."""

from datetime import date
from pathlib import Path
from typing import Annotated, Literal, get_args

from covey.compliance.requests import filing, queue, scope, subject_requests
from covey.compliance.requests.erasable import ErasureTarget
from covey.compliance.requests.queue import Case, Queued, QueueSummary
from covey.compliance.requests.subject_requests import (
    Kind,
    Law,
    RecordingSpan,
    Request,
    Step,
    Words,
)
from covey.core.values import Label, Name, Value
from covey.server import erasures
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.operations.consent import NamedSubject
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, Option, TimePeriod, Upload
from covey.server.erasures import orders
from covey.server.rights import affected_models, certificates, exports, signed, stores
from covey.server.rights.affected_models import AffectedModels
from covey.server.rights.exports import Exported

_CASE_PAGE = "/requests/show?id={result.id}"
_STEPS = tuple(step.replace(" ", "-") for step in get_args(Step))


class QueueQuery(PageParams):
    state: Literal["open", "closed"] = "open"


class NewRequest(NamedSubject):
    kind: Annotated[Kind, Option("What they ask for.", default="erasure")]
    received: Annotated[date | None, Option("If not today.", "DATE")] = None
    law: Annotated[Law, Option("It sets the due date.")] = "gdpr"
    channel: Annotated[Label | None, Option("How it came, such as email.")] = None
    site: Annotated[Label | None, Option("For a visitor: where they were.")] = None
    visit: TimePeriod = scope.ALWAYS


class RequestFiling(NewRequest):
    verified: Annotated[bool, Option("You know who asks. An erasure then begins at once.")]
    identity: Annotated[Words | None, Option("How you checked. Null records no check.")] = None


class RequestId(Value):
    id: Annotated[Name, Argument(metavar="REQUEST")]


class NewStep(RequestId):
    step: Annotated[Step, Argument(choices=_STEPS, read=lambda text: text.replace("-", " "))]
    note: Annotated[Words, Argument("How, why or who. It outlives an erasure.", "WORDS")]
    day: Annotated[date | None, Option("If not today.", "DATE", "--on")] = None


class LostRobot(RequestId):
    robot: Annotated[Name, Argument(metavar="ROBOT")]
    reason: Annotated[Words, Option("It goes on the certificate.")]


class CertificateQuery(RequestId):
    format: Literal["html", "json"] = "json"


class CertificateUpload(Value):
    file: Upload


class DetailedCase(Case):
    models: AffectedModels


class ErasurePreview(Value):
    subject: str  # as the fleet spells it
    spans: tuple[RecordingSpan, ...]
    stores: dict[str, int]  # the most that would go from each


class IssuedCertificate(Value):
    final: bool


class CertificateSigner(Value):
    key: str  # that signed it


@operation("GET", "/requests", Scope.SUBJECTS_READ)
def list_requests(caller: Caller, request: QueueQuery) -> Page[Queued]:
    """Show those that are open or lack a reply, overdue first. `q` is a subject, id or kind."""
    closed = request.state == "closed"
    return request.of(queue.listed(caller.fleet, request.q.strip(), closed=closed))


_COLUMNS = {"REQUEST": "id"} | {
    name.upper(): name for name in ("kind", "subject", "law", "due", "status", "answered")
}


@operation(
    "GET",
    "/requests/records",
    Scope.SUBJECTS_READ,
    command=CliCommand("erasure list", columns=_COLUMNS),
)
def list_records(caller: Caller, request: PageParams) -> Page[Request]:
    """Show every request, the open ones first. A search covers subjects, ids and kinds."""
    with caller.fleet.reading() as connection:
        records = subject_requests.listed(connection)
    return request.of(
        [record for record in records if request.matches(record.subject, record.id, record.kind)]
    )


@operation("GET", "/requests/summary", Scope.SUBJECTS_READ)
def summarise_requests(caller: Caller, _request: Value) -> QueueSummary:
    """Count those that are open, overdue and due within a week, and say if the sweep stopped."""
    return queue.summary(caller.fleet)


@operation("GET", "/requests/show", Scope.SUBJECTS_READ, command=CliCommand("erasure show"))
def show_request(caller: Caller, request: RequestId) -> DetailedCase:
    """Show one request, by store and by robot, with the recipients to notify."""
    case = queue.case(caller.fleet, request.id)
    with caller.fleet.reading() as connection:
        models = affected_models.of_request(connection, case.record, case.record.entered)
    return DetailedCase(**dict(case), models=models)


@operation("POST", "/requests/preview", Scope.SUBJECTS_WRITE, Scope.SUBJECTS_READ)
def preview_erasure(caller: Caller, request: NewRequest) -> ErasurePreview:
    """Show what an erasure would cover. It changes nothing."""
    fleet, site = caller.fleet, request.site
    with fleet.reading() as connection:
        ledger = fleet.ledger(connection)
        subject, spans = filing.scope_of(ledger, request.subject, "erasure", site, request.visit)
        counts = stores.count(
            fleet, connection, ErasureTarget.whole("" if site else subject, spans)
        )
    return ErasurePreview(subject=subject, spans=tuple(spans), stores=counts)


@operation(
    "POST",
    "/requests",
    Scope.SUBJECTS_WRITE,
    form=Form(
        _CASE_PAGE,
        "The request is filed, and due on {result.due}",
        prepare=lambda entered: {"verified": False} | entered,
    ),
)
def file_request(caller: Caller, request: RequestFiling) -> Case:
    """Enter a request. A verified erasure ends all consent, and cannot be undone."""
    fields = dict(request)
    if request.verified and "identity" not in request.model_fields_set:
        fields["identity"] = "stated when it was filed"
    return queue.case(caller.fleet, erasures.request(caller.fleet, **fields).id)


def _recorded(case: Case) -> str:
    if (step := case.record.events[-1].step) == "extended":
        return f"Recorded: {step}. It is now due on {case.due}"
    return f"Recorded: {step}"


@operation(
    "POST",
    "/requests/step",
    Scope.SUBJECTS_WRITE,
    command=CliCommand(
        "erasure note", "Request {result.id} is {result.status}, and due on {result.due}"
    ),
    form=Form(_CASE_PAGE, _recorded),
)
def record_step(caller: Caller, request: NewStep) -> Case:
    """Record a step, and act on it: an identity check, an extension, a refusal or a reply."""
    filing.note(caller.fleet, request.id, request.step, request.note, request.day)
    return queue.case(caller.fleet, request.id)


@operation(
    "POST",
    "/requests/lost",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("erasure lost", "Request {result.id} no longer waits for {request.robot}"),
    form=Form(_CASE_PAGE),
)
def close_as_lost(caller: Caller, request: LostRobot) -> Case:
    """Stop waiting for a robot. If it comes back, it still erases."""
    orders.close_as_lost(caller.fleet, request.id, request.robot, request.reason)
    return queue.case(caller.fleet, request.id)


def _failure(page: Page[Request]) -> str | None:
    for request in page.items:
        if request.has_failing_store:
            return f"request {request.id}: {'; '.join(request.obstacles)}"
    return None


@operation(
    "POST",
    "/requests/sweep",
    Scope.SUBJECTS_WRITE,
    Scope.SUBJECTS_READ,
    command=CliCommand("erasure run", columns=_COLUMNS, refusal=_failure),
    slow=True,
)
def run_sweep(caller: Caller, _request: Value) -> Page[Request]:
    """Erase now, and apply retention. A running server does so by itself."""
    records = erasures.run(caller.fleet)
    return PageParams().with_items(records, len(records))


@operation("POST", "/requests/certificate", Scope.SUBJECTS_WRITE, form=Form(), gives_file=True)
def issue_certificate(caller: Caller, request: CertificateQuery) -> IssuedCertificate:
    """Give an erasure's signed certificate. It is interim until the request is complete."""
    issued = certificates.issue(caller.fleet, request.id)
    name = f"{'' if issued.completed else 'interim-'}certificate-{request.id}.{request.format}"
    caller.write(name, signed.as_file(caller.fleet, issued, request.format))
    return IssuedCertificate(final=bool(issued.completed))


@operation(
    "POST",
    "/requests/certificate/check",
    Scope.SUBJECTS_WRITE,
    form=Form(template="privacy/certificate_checked.html"),
)
def check_certificate(caller: Caller, request: CertificateUpload) -> CertificateSigner:
    """Check that this fleet signed a certificate, and that it is unchanged."""
    signed.verify_file(request.file, key := caller.fleet.public_key("ledger").hex())
    return CertificateSigner(key=key)


def _contents(exported: Exported) -> str:
    episodes = f"{count} public episodes and " if (count := exported.public_episodes) else ""
    left_out = (f"; {count} left out, for {reason}" for reason, count in exported.withheld.items())
    return f"It has {episodes}{exported.clips} clips{''.join(left_out)}"


@operation(
    "POST",
    "/requests/export",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("erasure export", _contents, out_name="path"),
    form=Form(),
    slow=True,
    gives_file=True,
)
def export_data(caller: Caller, request: RequestId) -> Exported:
    """Complete a request for access or portability, with a ZIP file of JSON and MCAP.

    The server keeps no copy.
    """
    name = f"data-{request.id}.zip"
    exported = exports.export(caller.fleet, request.id, caller.output(name), caller.progress)
    return exported.model_copy(update={"path": Path(name)})

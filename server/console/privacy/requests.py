"""The queue of subjects' requests, and all that is done about one."""

from collections.abc import Iterator
from datetime import date
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, BinaryIO, Literal

from fastapi import Form, Response, UploadFile
from fastapi.responses import StreamingResponse

from covey.compliance.requests import filing, queue, scope
from covey.compliance.requests.queue import Case, Queued, QueueSummary
from covey.compliance.requests.subject_requests import Kind, Law, Step, Words
from covey.core.errors import InputError
from covey.core.values import Label, Name, Value
from covey.server import erasures
from covey.server.access.roles import Scope
from covey.server.api.paging import PAGE_SIZE, Page
from covey.server.api.parameters import Stretch
from covey.server.console.privacy.forms import During, MaybeDay, saved, zones
from covey.server.console.routing import Router, Windowed
from covey.server.console.sign_in import Field
from covey.server.console.templating import link
from covey.server.console.visit import Visiting, download
from covey.server.erasures import orders
from covey.server.rights import certificates, exports, register, signed

area = Router("Requests")
Format = Literal["html", "json"]


class Filing(Value):
    subject: Label
    kind: Kind
    verified: bool  # who is asking; an erasure then begins at once, and cannot be undone
    law: Law = "gdpr"
    received: date | None = None
    channel: Label | None = None
    site: Label | None = None  # of a visitor, with the time of the visit
    visit: Stretch = scope.ALWAYS


class RequestId(Value):
    id: Name


class Noting(RequestId):
    step: Step
    note: Words  # how, why or who; it outlives the erasure
    day: date | None = None


class Loss(RequestId):
    robot: Name
    reason: Words


class Certifying(RequestId):
    format: Format = "json"


class Genuine(Value):
    key: str  # that signed it


@area.api("GET", "/requests", Scope.SUBJECTS_READ)
def list_requests(
    visit: Visiting, window: Windowed, state: Literal["open", "closed"] = "open"
) -> Page[Queued]:
    """Those that are open or lack a reply, overdue first. `q` searches subjects, ids and kinds."""
    found = queue.listed(
        visit.fleet,
        window.q.strip(),
        closed=state == "closed",
        offset=window.offset,
        limit=PAGE_SIZE,
    )
    return window.holding(*found)


@area.api("GET", "/requests/summary", Scope.SUBJECTS_READ)
def summarise_requests(visit: Visiting) -> QueueSummary:
    """How many are open, overdue and due within a week, and whether the sweep has stopped."""
    return queue.summary(visit.fleet)


@area.api("GET", "/requests/show", Scope.SUBJECTS_READ)
def show_request(visit: Visiting, id: Name) -> Case:
    """One request, by store and by robot, with the recipients to notify."""
    return queue.case(visit.fleet, id)


@area.api("POST", "/requests", Scope.SUBJECTS_WRITE)
def file_request(visit: Visiting, asked: Filing) -> Case:
    """Enter a request. A verified erasure ends all consent, and cannot be undone."""
    identity = "stated when it was filed" if asked.verified else None
    made = erasures.request(visit.fleet, **dict(asked), identity=identity)
    return show_request(visit, made.id)


@area.api("POST", "/requests/step", Scope.SUBJECTS_WRITE)
def record_step(visit: Visiting, asked: Noting) -> Case:
    """Record an identity check, an extension, a refusal, a reply or a notice to a recipient."""
    filing.note(visit.fleet, asked.id, asked.step, asked.note, asked.day)
    return show_request(visit, asked.id)


@area.api("POST", "/requests/lost", Scope.SUBJECTS_WRITE)
def close_as_lost(visit: Visiting, asked: Loss) -> Case:
    """Stop waiting for a robot. If it comes back, it still erases."""
    orders.close_as_lost(visit.fleet, asked.id, asked.robot, asked.reason)
    return show_request(visit, asked.id)


@area.api("POST", "/requests/certificate", Scope.SUBJECTS_WRITE)
def issue_certificate(visit: Visiting, asked: Certifying) -> Response:
    """An erasure's signed certificate, as a file. It is interim until the request is complete."""
    issued = certificates.issue(visit.fleet, asked.id)
    name = f"{'' if issued.completed else 'interim-'}certificate-{asked.id}.{asked.format}"
    if asked.format == "html":
        return download(signed.as_html(visit.fleet, issued), name, "text/html")
    text = signed.as_json(visit.fleet, issued).model_dump_json(indent=2)
    return download(f"{text}\n".encode(), name, "application/json")


@area.api("POST", "/requests/certificate/check", Scope.SUBJECTS_WRITE)
def check_certificate(visit: Visiting, file: UploadFile) -> Genuine:
    """Check that this fleet signed a certificate, and that it is unchanged."""
    with saved(visit.fleet, file) as path:
        signed.verify_file(path, key := visit.fleet.public_key("ledger").hex())
    return Genuine(key=key)


@area.api("POST", "/requests/export", Scope.SUBJECTS_WRITE)
def export_data(visit: Visiting, asked: RequestId) -> Response:
    """Complete a request for access or portability, with a ZIP file. The server keeps no copy."""
    with TemporaryDirectory(dir=visit.fleet.scratch) as folder:
        path = exports.export(visit.fleet, asked.id, Path(folder, "export.zip")).path
        headers = dict(download(b"", f"data-{asked.id}.zip", "application/zip").headers)
        headers["content-length"] = str(path.stat().st_size)
        return StreamingResponse(_chunks(path.open("rb")), headers=headers)


@area.page("/requests", Scope.SUBJECTS_READ)
def queue_page(
    visit: Visiting, window: Windowed, state: Literal["open", "closed"] = "open"
) -> Response:
    found, summary = list_requests(visit, window, state), summarise_requests(visit)
    return visit.page(
        "privacy/queue.html", requests=found, summary=summary, window=window, state=state
    )


@area.page("/requests/new", Scope.SUBJECTS_WRITE)
def filing_page(visit: Visiting, subject: str = "", visitor: bool = False) -> Response:
    sites = register.sites(visit.fleet) if visitor else []
    return visit.page(
        "privacy/filing.html", subject=subject, visitor=visitor, sites=sites, zones=zones()
    )


@area.page("/requests/show", Scope.SUBJECTS_READ)
def request_page(visit: Visiting, id: Name) -> Response:
    case, summary = show_request(visit, id), summarise_requests(visit)
    return visit.page("privacy/request.html", case=case, summary=summary)


@area.form("/requests", Scope.SUBJECTS_WRITE)
def filing_form(
    visit: Visiting,
    subject: Field,
    kind: Annotated[Kind, Form()],
    law: Annotated[Law, Form()],
    during: During,
    verified: Annotated[bool, Form()] = False,
    received: MaybeDay = None,
    channel: Field = "",
    site: Field = "",
) -> Response:
    asked = Filing(
        subject=subject.strip(),
        kind=kind,
        verified=verified,
        law=law,
        received=received,
        channel=channel.strip() or None,
        site=site.strip() or None,
        visit=during,
    )
    case = file_request(visit, asked)
    return _back(visit, case, f"The request is filed, and due on {case.due}.")


@area.form("/requests/step", Scope.SUBJECTS_WRITE)
def step_form(
    visit: Visiting, id: Field, step: Annotated[Step, Form()], note: Field, day: MaybeDay = None
) -> Response:
    if not note.strip():
        raise InputError("say how, why or who, in a few words")
    case = record_step(visit, Noting(id=id, step=step, note=note.strip(), day=day))
    return _back(
        visit, case, f"Recorded: {step}." + f" It is now due on {case.due}." * (step == "extended")
    )


@area.form("/requests/lost", Scope.SUBJECTS_WRITE)
def lost_form(visit: Visiting, id: Field, robot: Field, reason: Field) -> Response:
    case = close_as_lost(visit, Loss(id=id, robot=robot, reason=reason))
    return _back(visit, case, f"The request no longer waits for {robot}.")


@area.form("/requests/certificate", Scope.SUBJECTS_WRITE)
def certificate_form(visit: Visiting, id: Field, format: Annotated[Format, Form()]) -> Response:
    return issue_certificate(visit, Certifying(id=id, format=format))


@area.form("/requests/certificate/check", Scope.SUBJECTS_WRITE)
def check_form(visit: Visiting, file: UploadFile) -> Response:
    check_certificate(visit, file)
    return visit.result("privacy/genuine.html")


@area.form("/requests/export", Scope.SUBJECTS_WRITE)
def export_form(visit: Visiting, id: Field) -> Response:
    return export_data(visit, RequestId(id=id))


def _back(visit: Visiting, case: Case, notice: str) -> Response:
    return visit.done(link("/requests/show", id=case.id), notice)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from iter(lambda: file.read(2**20), b"")

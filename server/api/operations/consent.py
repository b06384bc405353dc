"""Consent. Decisions, receipts, notices, and the import of a spreadsheet."""

from typing import Annotated, Any

from pydantic import StringConstraints

from covey.compliance.consent import notices
from covey.compliance.consent.decisions import Remark, Terms
from covey.compliance.consent.notices import Notice
from covey.compliance.consent.standing import ConsentStanding
from covey.compliance.reports import receipts
from covey.compliance.reports.receipts import Receipt
from covey.core.errors import InputError
from covey.core.protocol.consent import Method, Purpose
from covey.core.text import dates
from covey.core.values import Label, Value
from covey.server import consent_import, subjects
from covey.server.access.roles import Scope
from covey.server.api.caller import Caller
from covey.server.api.operation import CliCommand, Form, operation
from covey.server.api.paging import Page, PageParams
from covey.server.api.parameters import Argument, Option, Timestamp, Upload
from covey.server.consent_import import ConsentImport, ImportOptions

SUBJECT_PAGE = "/subject?name={result.subject}"


class NamedSubject(Value):
    subject: Annotated[Label, Argument("As in `covey fleet list`.", "SUBJECT")]


class ConsentQuery(NamedSubject):
    at: Annotated[
        Timestamp | None,
        Option("In UTC. A day counts to its end.", "TIME", read=lambda text: dates.read(text).last),
    ] = None


class WithdrawalRequest(NamedSubject):
    purposes: Annotated[tuple[Purpose, ...], Option("One or several.", flag="--purpose")]
    method: Annotated[Method, Option("How the subject made it known.")] = Method.UNSTATED
    by: Annotated[Remark | None, Option("Who decided, or took it down.", "NAME")] = None
    note: Annotated[Remark | None, Option("Such as where the form is filed.")] = None


class GrantRequest(WithdrawalRequest):
    notice: Annotated[Label | None, Option("That they saw, if not the newest.", "VERSION")] = None
    until: Annotated[
        Timestamp | None,
        Option("Its end, or its last day, in UTC.", "TIME", read=lambda text: dates.read(text).end),
    ] = None


class NoticeText(Value):
    version: Label
    text: Annotated[str, StringConstraints(min_length=1)]  # which refuses broken Unicode too
    language: str = "en"


class SheetUpload(Value):
    file: Annotated[Upload, Argument("CSV or xlsx.")]
    dry_run: Annotated[bool, Option("Show, and change nothing.", default=False)]
    order: Annotated[dates.Order | None, Option("How to read 01/02/2030.", flag="--dates")] = None
    timezone: Annotated[str | None, Option("Of times that name none, if not UTC.", "ZONE")] = None
    notice: Annotated[str | None, Option("For rows that name none.", "VERSION")] = None
    sheet: Annotated[str | None, Option("Of a workbook.", "NAME")] = None
    encoding: Annotated[str | None, Option("Of a CSV file.", "NAME")] = None
    new_subjects: Annotated[bool, Option("Accept names that the fleet does not know.")] = False
    ignore: Annotated[
        tuple[str, ...], Option("Each column, 'line 3' or sheet that changes no decision.", "NAME")
    ] = ()


@operation(
    "GET",
    "/consent",
    Scope.SUBJECTS_READ,
    command=CliCommand("consent show"),
    form=Form(template="privacy/consent_at.html"),
)
def show_consent(caller: Caller, request: ConsentQuery) -> ConsentStanding:
    """Show what a subject agrees to, now or at another time, and all their decisions."""
    return subjects.standing(caller.fleet, request.subject, request.at)


def _decision_form(notice: str) -> Form:
    return Form(SUBJECT_PAGE, notice, prepare=lambda entered: {"purposes": ()} | entered)


def _terms(caller: Caller, request: WithdrawalRequest) -> Terms:
    if not request.purposes:
        raise InputError("choose at least one purpose")
    fields = request.model_dump(exclude={"subject", "purposes"})
    return Terms.model_validate(fields | {"by": request.by or caller.fleet.actor})


@operation(
    "POST",
    "/consent/grant",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("consent grant"),
    form=_decision_form("The consent is recorded, and counts from now"),
)
def grant_consent(caller: Caller, request: GrantRequest) -> ConsentStanding:
    """Record consent, from now. A robot has it once all its subjects have given it."""
    return subjects.grant(caller.fleet, request.subject, request.purposes, _terms(caller, request))


@operation(
    "POST",
    "/consent/withdraw",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("consent withdraw"),
    form=_decision_form("The withdrawal is recorded. Each robot learns of it at its next check-in"),
)
def withdraw_consent(caller: Caller, request: WithdrawalRequest) -> ConsentStanding:
    """End consent: on the server at once, and on each robot at its next check-in."""
    terms = _terms(caller, request)
    return subjects.withdraw(caller.fleet, request.subject, request.purposes, terms)


@operation("GET", "/consent/receipt", Scope.SUBJECTS_READ)
def show_receipt(caller: Caller, request: NamedSubject) -> Receipt:
    """Give a subject's consent receipt, with the fields of ISO/IEC TS 27560."""
    return receipts.receipt(caller.fleet, request.subject)


@operation("GET", "/consent/notices", Scope.SUBJECTS_READ)
def list_notices(caller: Caller, request: PageParams) -> Page[Notice]:
    """Show the versions of the privacy notice, newest first."""
    with caller.fleet.reading() as connection:
        listed = reversed(notices.listed(connection).values())
    return request.of([notice for notice in listed if request.matches(notice.version, notice.text)])


def _with_plain_line_ends(entered: dict[str, Any]) -> dict[str, Any]:
    """Browsers send each as CR LF."""
    return entered | {"text": entered.get("text", "").replace("\r\n", "\n")}


@operation(
    "POST",
    "/consent/notices",
    Scope.SUBJECTS_WRITE,
    form=Form("/consent/notices", "The notice is kept", prepare=_with_plain_line_ends),
)
def add_notice(caller: Caller, request: NoticeText) -> Notice:
    """Keep a version of the notice. Its text never changes."""
    with caller.fleet.transaction() as ledger:
        return notices.add(ledger, request.version, request.text, request.language)


@operation(
    "POST",
    "/consent/import",
    Scope.SUBJECTS_WRITE,
    command=CliCommand("consent import"),
    form=Form(template="privacy/imported.html"),
    slow=True,
)
def import_consent(caller: Caller, request: SheetUpload) -> ConsentImport:
    """Enter the decisions of a spreadsheet, if all of it is understood. It is safe to run twice."""
    options = ImportOptions.model_validate(request, from_attributes=True)
    return consent_import.import_sheet(
        caller.fleet, request.file, options, dry_run=request.dry_run, progress=caller.progress
    )

"""Consent: decisions, receipts, notices, and the import of a spreadsheet."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Form, Response, UploadFile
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
from covey.server.api.paging import Page
from covey.server.api.parameters import Moment
from covey.server.consent_import import ConsentImport, FaultsError, ImportOptions
from covey.server.console.privacy.forms import saved, zones
from covey.server.console.routing import Router, Windowed
from covey.server.console.sign_in import Field
from covey.server.console.templating import link
from covey.server.console.visit import Visiting, download

area = Router("Consent")


class WithdrawalRequest(Value):
    subject: Label
    purposes: tuple[Purpose, ...]
    method: Method = Method.UNSTATED
    by: Remark | None = None  # who decided or took it down; you, if it is left out
    note: Remark | None = None


class GrantRequest(WithdrawalRequest):
    notice: Label | None = None  # the newest, if it is left out
    until: Moment | None = None


class NoticeText(Value):
    version: Label
    text: Annotated[str, StringConstraints(min_length=1)]  # which refuses broken Unicode too
    language: str = "en"


@dataclass(frozen=True)
class SheetUpload:
    file: UploadFile
    dry_run: Annotated[bool, Form()]
    order: Annotated[dates.Order | None, Form()] = None
    timezone: Field = ""
    sheet: Field = ""
    encoding: Field = ""
    notice: Field = ""
    new_subjects: Annotated[bool, Form()] = False
    ignore: Annotated[str, Form(max_length=10_000)] = ""  # a name on each line

    @property
    def options(self) -> ImportOptions:
        fields = {
            name: given for name in ImportOptions.model_fields if (given := getattr(self, name))
        }
        ignore = tuple(filter(str.strip, self.ignore.splitlines()))
        return ImportOptions.model_validate(fields | {"ignore": ignore})


Uploaded = Annotated[SheetUpload, Depends()]


@area.api("GET", "/consent", Scope.SUBJECTS_READ)
def show_consent(visit: Visiting, subject: Label, at: Moment | None = None) -> ConsentStanding:
    """What a subject agrees to, now or `at` another time, and all their decisions."""
    return subjects.standing(visit.fleet, subject, at)


@area.api("POST", "/consent/grant", Scope.SUBJECTS_WRITE)
def grant_consent(visit: Visiting, asked: GrantRequest) -> ConsentStanding:
    """Record consent. It counts from now."""
    return subjects.grant(visit.fleet, asked.subject, asked.purposes, _terms(visit, asked))


@area.api("POST", "/consent/withdraw", Scope.SUBJECTS_WRITE)
def withdraw_consent(visit: Visiting, asked: WithdrawalRequest) -> ConsentStanding:
    """End consent: on the server at once, and on each robot at its next check-in."""
    return subjects.withdraw(visit.fleet, asked.subject, asked.purposes, _terms(visit, asked))


@area.api("GET", "/consent/receipt", Scope.SUBJECTS_READ)
def show_receipt(visit: Visiting, subject: Label) -> Receipt:
    """A subject's consent receipt, with the fields of ISO/IEC TS 27560."""
    return receipts.receipt(visit.fleet, subject)


@area.api("GET", "/consent/notices", Scope.SUBJECTS_READ)
def list_notices(visit: Visiting, window: Windowed) -> Page[Notice]:
    """The versions of the privacy notice, newest first."""
    return window.of(
        [notice for notice in _notices(visit) if window.matches(notice.version, notice.text)]
    )


@area.api("POST", "/consent/notices", Scope.SUBJECTS_WRITE)
def add_notice(visit: Visiting, asked: NoticeText) -> Notice:
    """Keep a version of the notice. Its text never changes."""
    with visit.fleet.transaction() as ledger:
        return notices.add(ledger, asked.version, asked.text, asked.language)


@area.api("POST", "/consent/import", Scope.SUBJECTS_WRITE)
def import_consent(visit: Visiting, asked: Uploaded) -> ConsentImport:
    """Enter the decisions of a CSV or xlsx file that has no fault. It is safe to send twice."""
    with saved(visit.fleet, asked.file) as path:
        done = consent_import.import_sheet(
            visit.fleet, path, asked.options, dry_run=asked.dry_run, name=asked.file.filename
        )
    warnings = (warning.replace(str(path), "the file") for warning in done.warnings)
    return done.model_copy(update={"warnings": tuple(warnings)})


@area.page("/consent/receipt", Scope.SUBJECTS_READ)
def receipt_file(visit: Visiting, subject: Label) -> Response:
    text = show_receipt(visit, subject).model_dump_json(indent=2)
    return download(f"{text}\n".encode(), "consent-receipt.json", "application/json")


@area.page("/consent/notices", Scope.SUBJECTS_READ)
def notices_page(visit: Visiting, window: Windowed) -> Response:
    return visit.page("privacy/notices.html", notices=list_notices(visit, window), window=window)


@area.page("/consent/import", Scope.SUBJECTS_WRITE)
def import_page(visit: Visiting) -> Response:
    return visit.page("privacy/import.html", notices=versions(visit), zones=zones())


@area.form("/consent", Scope.SUBJECTS_WRITE)
def decision_form(
    visit: Visiting,
    subject: Field,
    act: Annotated[Literal["grant", "withdraw"], Form()],
    method: Annotated[Method, Form()],
    purposes: Annotated[tuple[Purpose, ...], Form()] = (),
    until: Field = "",
    notice: Field = "",
    by: Field = "",
    note: Field = "",
) -> Response:
    asked = WithdrawalRequest(
        subject=subject, purposes=purposes, method=method, by=by or None, note=note or None
    )
    if act == "withdraw":
        withdraw_consent(visit, asked)
        said = "The withdrawal is recorded. Each robot learns of it at its next check-in."
    else:
        end = dates.read(until).end if until else None
        grant_consent(visit, GrantRequest(**dict(asked), notice=notice or None, until=end))
        said = "The consent is recorded, and counts from now."
    return visit.done(link("/subject", name=subject), said)


@area.form("/consent/at", Scope.SUBJECTS_READ)
def validity_form(visit: Visiting, subject: Field, at: Field) -> Response:
    standing = show_consent(visit, subject, dates.read(at).last)
    return visit.result("privacy/valid.html", standing=standing)


@area.form("/consent/notices", Scope.SUBJECTS_WRITE)
def notice_form(
    visit: Visiting, version: Field, language: Field, text: Annotated[str, Form()]
) -> Response:
    text = text.replace("\r\n", "\n")  # which is the browser's doing
    add_notice(visit, NoticeText(version=version.strip(), text=text, language=language.strip()))
    return visit.done("/consent/notices", "The notice is kept.")


@area.form("/consent/import", Scope.SUBJECTS_WRITE)
def import_form(visit: Visiting, asked: Uploaded) -> Response:
    try:
        done = import_consent(visit, asked)
    except FaultsError as error:
        return visit.result("privacy/faults.html", faults=error.faults)
    effects = Counter(change.effect for change in done.changes)
    return visit.result("privacy/imported.html", done=done, effects=effects)


def versions(visit: Visiting) -> list[str]:
    return [notice.version for notice in _notices(visit)]


def _notices(visit: Visiting) -> list[Notice]:
    with visit.fleet.reading() as connection:
        return list(reversed(notices.listed(connection).values()))


def _terms(visit: Visiting, asked: WithdrawalRequest) -> Terms:
    if not asked.purposes:
        raise InputError("choose at least one purpose")
    fields = asked.model_dump(exclude={"subject", "purposes"})
    return Terms.model_validate(fields | {"by": asked.by or visit.user.name})

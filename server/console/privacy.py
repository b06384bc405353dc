"""The privacy officer's pages: requests, subjects, consent, holds and the ledger."""

import re
from contextlib import suppress
from functools import cache
from typing import Annotated
from zoneinfo import available_timezones

from fastapi import Query, Response

from covey.compliance.requests import queue
from covey.core.errors import InputError
from covey.core.values import Value
from covey.server.access.roles import Scope
from covey.server.api.operations import consent, holds, ledger, requests, subjects
from covey.server.api.paging import LARGEST_PAGE, PageParams
from covey.server.console.actions import add_download, add_page
from covey.server.console.context import Context, download
from covey.server.console.routing import Router
from covey.server.rights import register

router = Router()
add_page(router, subjects.list_subjects, "privacy/subjects.html", "subjects")
add_page(router, consent.list_notices, "privacy/notices.html", "notices")
add_page(router, holds.list_holds, "privacy/holds.html", "holds")
add_page(router, ledger.list_entries, "privacy/entries.html", "entries", "/ledger/entries")
add_download(router, ledger.download_ledger_file)
add_download(router, ledger.report_requests)
add_download(router, ledger.report_processing)


@router.page("/requests", Scope.SUBJECTS_READ)
def queue_page(context: Context, paging: Annotated[requests.QueueQuery, Query()]) -> Response:
    page = requests.list_requests(context.caller, paging)
    summary = requests.summarise_requests(context.caller, Value())
    return context.page("privacy/queue.html", requests=page, summary=summary, paging=paging)


@router.page("/requests/new", Scope.SUBJECTS_WRITE)
def new_request_page(context: Context, subject: str = "", visitor: bool = False) -> Response:
    sites = register.sites(context.fleet) if visitor else []
    return context.page(
        "privacy/new_request.html", subject=subject, visitor=visitor, sites=sites, zones=_zones()
    )


@router.page("/requests/show", Scope.SUBJECTS_READ)
def request_page(context: Context, request: Annotated[requests.RequestId, Query()]) -> Response:
    case = requests.show_request(context.caller, request)
    summary = requests.summarise_requests(context.caller, Value())
    return context.page("privacy/request.html", case=case, summary=summary)


@router.page("/subject", Scope.SUBJECTS_READ)
def subject_page(context: Context, paging: Annotated[subjects.ProfileQuery, Query()]) -> Response:
    profile, standing = subjects.show_subject(context.caller, paging), None
    with suppress(InputError):  # a visitor is known only by their request
        standing = consent.show_consent(context.caller, consent.ConsentQuery(subject=paging.name))
    today = context.fleet.clock.now().date()
    return context.page(
        "privacy/subject.html",
        profile=profile,
        standing=standing,
        requests=[queue.queued(request, today) for request in profile.requests],
        notices=_notice_versions(context),
        paging=paging,
    )


@router.page("/subject/shift", Scope.SUBJECTS_WRITE)
def shift_page(context: Context, subject: str = "") -> Response:
    return context.page("privacy/shift.html", subject=subject, zones=_zones())


@router.page("/consent/receipt", Scope.SUBJECTS_READ)
def receipt_file(context: Context, request: Annotated[consent.NamedSubject, Query()]) -> Response:
    text = consent.show_receipt(context.caller, request).model_dump_json(indent=2)
    return download(f"{text}\n".encode(), "consent-receipt.json", "application/json")


@router.page("/consent/import", Scope.SUBJECTS_WRITE)
def import_page(context: Context) -> Response:
    return context.page("privacy/import.html", notices=_notice_versions(context), zones=_zones())


@router.page("/holds/new", Scope.SUBJECTS_WRITE)
def new_hold_page(context: Context, subject: str = "") -> Response:
    return context.page("privacy/new_hold.html", subject=subject, zones=_zones())


@router.page("/ledger", Scope.LEDGER_READ)
def ledger_page(context: Context) -> Response:
    jobs = {job.task: job for job in ledger.list_ledger_jobs(context.caller, Value()).root}
    key = context.fleet.public_key("ledger").hex()
    return context.page("privacy/ledger.html", jobs=jobs, key=key)


@router.page("/ledger/checkpoint", Scope.LEDGER_READ)
def checkpoint_file(context: Context) -> Response:
    text = ledger.show_checkpoint(context.caller, Value()).checkpoint
    return download(text.encode(), f"checkpoint-{context.fleet.clock.now():%F}.txt", "text/plain")


@router.page("/ledger/proof", Scope.LEDGER_READ)
def proof_file(context: Context, request: Annotated[ledger.ProofQuery, Query()]) -> Response:
    proof = ledger.prove_entry(context.caller, request).to_json()
    return download(proof + b"\n", f"proof-{request.position}.json", "application/json")


def _notice_versions(context: Context) -> list[str]:
    page = consent.list_notices(context.caller, PageParams(size=LARGEST_PAGE))
    return [notice.version for notice in page.items]


@cache
def _zones() -> dict[str, str]:
    places = sorted(zone for zone in available_timezones() if re.match(r"(?!Etc)[A-Z]\w+/", zone))
    return {"": "Choose one", "UTC": "UTC"} | {place: place.replace("_", " ") for place in places}

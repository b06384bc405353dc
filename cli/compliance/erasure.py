"""covey erasure."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.cli.compliance.ledger import LedgerKey, known_key
from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command, printer
from covey.cli.shared.output import Rows, emit, json_fields, notify, show
from covey.compliance.requests.holds import in_words
from covey.compliance.requests.subject_requests import Request
from covey.core.errors import InputError
from covey.core.system.files import check
from covey.server.api.operations import requests
from covey.server.api.operations.requests import DetailedCase, NewRequest, RequestId
from covey.server.api.paging import Page
from covey.server.rights import signed

app = typer.Typer()


@app.command("request")
@fleet_command
def file_request(
    client: ApiClient,
    request: NewRequest,
    unverified: Annotated[
        bool, typer.Option("--unverified", help="Only restrict, until the identity is checked.")
    ] = False,
    identity: Annotated[
        str | None,
        typer.Option("--identity-checked", metavar="HOW", help="Record that you checked who asks."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first on a terminal.")] = False,
) -> None:
    """Enter a request. An erasure ends all consent, and cannot be undone."""
    if request.kind == "erasure" and not (unverified or yes) and sys.stdin.isatty():
        _preview_erasure(client, request)
        if identity is None:
            question = "How did you check who is asking? (Leave it empty if you have not)"
            identity = typer.prompt(question, "", show_default=False, err=True).strip() or None
        unverified = identity is None
        question = "Only restrict this until you have?" if unverified else "Erase this for good?"
        typer.confirm(question, abort=True, err=True)
    fields = dict(request, verified=not unverified, identity=identity)
    filed = client.run(
        requests.file_request, check(requests.RequestFiling, fields, "the options")
    ).record
    robots = ", ".join(dict.fromkeys(span.robot for span in filed.spans)) or "no robot"
    text = f"Request {filed.id} is due on {filed.due}. It covers {robots}"
    if unverified:
        text += f". It waits for `covey erasure note {filed.id} identity-checked HOW`"
    emit(client.as_json, _fields(filed), text)


add_commands(app, "erasure", requests)


@app.command()
@fleet_command
def certificate(
    client: ApiClient,
    request: RequestId,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", dir_okay=False, help="A .html or .json file.")
    ] = None,
) -> None:
    """Give the signed certificate. It is interim until the request is complete."""
    is_page = out and out.suffix.lower() in (".html", ".htm")
    query = requests.CertificateQuery(id=request.id, format="html" if is_page else "json")
    issued = client.write_or_print(requests.issue_certificate, query, out)
    if out and not client.as_json:
        print(f"The certificate is {'final' if issued.final else 'interim'}")


@app.command()
@fleet_command
def verify(
    client: ApiClient,
    file: Annotated[Path, typer.Argument(metavar="FILE", dir_okay=False)],
    key: LedgerKey = None,
) -> None:
    """Check the signature on a certificate."""
    if (key := known_key(client, key)) is None:
        raise InputError("give the fleet's public key with --key, or its directory with --fleet")
    signed.verify_file(file, key)
    emit(client.as_json, {"verified": True, "key": key}, f"{file} is as {key} signed it")


def _preview_erasure(client: ApiClient, request: NewRequest) -> None:
    preview = client.run(requests.preview_erasure, request)
    role = f"a visitor at {request.site}" if request.site else "whose consent ends"
    notify("subject", f"{preview.subject}, {role}")
    for span in preview.spans:
        notify("to erase", f"the logs of {span.robot}, {in_words(span.period)}")
    for store, count in preview.stores.items():
        if count:
            notify("to erase", f"{store} on the server: up to {count:,}")


def _fields(request: Request) -> dict[str, Any]:
    return json_fields(request, status=request.status, answered=request.answered)


def _case_fields(case: DetailedCase) -> dict[str, Any]:
    return _fields(case.record) | case.model_dump(mode="json", include={"recipients", "models"})


def _page_fields(page: Page[Request]) -> dict[str, Any]:
    return {"requests": list(map(_fields, page.items)), "total": page.total}


printer(requests.list_records, _page_fields)
printer(requests.run_sweep, _page_fields)
printer(requests.record_step, lambda case: _fields(case.record))
printer(requests.close_as_lost, lambda case: _fields(case.record))


@printer(requests.show_request, _case_fields)
def _print_case(case: DetailedCase) -> None:
    request, models = case.record, case.models
    rows: Rows = [
        ("Request", f"{case.id}: {case.kind} under the {request.law.upper()}"),
        ("Subject", case.subject + (f", a visitor at {case.site}" if case.site else "")),
        ("Received", f"{case.received}" + (f", by {request.channel}" if request.channel else "")),
        ("Due", f"{case.due}; the law's own deadline is {request.legal_deadline}"),
        ("Status", case.status),
        ("Answered", request.answered or "not yet"),
    ]
    rows += [(f"  {event.day}", f"{event.step}: {event.note}") for event in request.events]
    for store, state in request.stores.items():
        if state.erased or state.held or state.failure:
            held = f", {state.held} held" if state.held else ""
            rows.append((f"  {store}", f"{state.erased} erased{held}"))
    for robot, reply in request.robots.items():
        facts = filter(None, (reply.state, reply.reason, reply.count_in_words))
        rows.append((f"  {robot}", ". ".join(facts)))
    rows += [("Waits for", obstacle) for obstacle in case.obstacles]
    rows += [("Waits for", f"the release of hold {hold}") for hold in request.holds]
    for recipient in case.recipients:
        notice = f"told on {recipient.notified}" if recipient.notified else "not told"
        rows.append(("Recipient", f"{recipient.name}: {notice}"))
    if runs := sorted({joined.run for joined in models.runs} | {*models.runs_by_public_episodes}):
        rows.append(("Reached", f"run {', '.join(map(str, runs))}"))
    rows += [("Reached", f"release {release.version}: {release}") for release in models.releases]
    rows += [("Unknown", text) for text in models.unknown]
    show(rows)

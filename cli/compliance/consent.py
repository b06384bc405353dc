"""covey consent."""

import json
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.shared.client import ApiClient
from covey.cli.shared.derived import add_commands, fleet_command, printer
from covey.cli.shared.output import Rows, emit, print_json, print_line, show, table, warn
from covey.compliance.consent import notices
from covey.compliance.consent.standing import ConsentStanding
from covey.core.errors import InputError, see
from covey.core.system.files import write_new
from covey.server.api.operations import consent
from covey.server.api.paging import PageParams
from covey.server.consent_import import ConsentImport

app = typer.Typer()
notice_app = typer.Typer(help="Keep the versions of the privacy notice.", no_args_is_help=True)
add_commands(app, "consent", consent)
app.add_typer(notice_app, name="notice")
_SHOWN_ROWS = 200


@app.command()
@fleet_command
def receipt(
    client: ApiClient,
    request: consent.NamedSubject,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new JSON file.")] = None,
) -> None:
    """Give a subject's consent receipt, with the fields of ISO/IEC TS 27560."""
    receipt = client.run(consent.show_receipt, request)
    text = receipt.model_dump_json(indent=2)
    if out:
        write_new(out, f"{text}\n".encode(), private=True)
    warn(*(f"the receipt lacks {missing}" for missing in receipt.incomplete))
    print(f"Wrote {out}" if out and not client.as_json else json.dumps(json.loads(text), indent=2))


@notice_app.command("add")
@fleet_command
def add_notice(
    client: ApiClient,
    version: Annotated[str, typer.Argument(help="A name that no other text has had.")],
    file: Annotated[Path, typer.Argument(help="Its text, in UTF-8.")],
    language: Annotated[str, typer.Option(metavar="CODE", help="Such as en or de-CH.")] = "en",
) -> None:
    """Keep a version of the notice. Later grants are under it."""
    added = client(
        consent.add_notice, version=version, text=notices.read_text(file), language=language
    )
    fields = added.model_dump(mode="json", exclude={"text"})
    emit(client.as_json, fields, f"Notice {version} has the SHA-256 {added.sha256}")


@notice_app.command("show")
@fleet_command
def show_notice(
    client: ApiClient,
    version: Annotated[str | None, typer.Argument(help="Without one, list them.")] = None,
) -> None:
    """List the notices, or print the text of one."""
    listed = reversed(client.pages(consent.list_notices, PageParams()).items)
    chosen = [notice for notice in listed if version in (None, notice.version)]
    if version is not None and not chosen:
        raise InputError(f"there is no notice {version!r}", see("consent notice show"))
    if client.as_json:
        print_json({"notices": chosen})
    elif version is None:
        rows = [
            (notice.version, notice.language, _time(notice.added), notice.sha256)
            for notice in chosen
        ]
        table(("VERSION", "LANGUAGE", "ADDED", "SHA-256"), rows)
    else:
        for line in chosen[0].text.splitlines():
            print_line(line)


@printer(consent.grant_consent)
@printer(consent.withdraw_consent)
def _print_standing(standing: ConsentStanding) -> None:
    agreed = ", ".join(standing.purposes) or "nothing"
    rows: Rows = [(standing.subject, f"agrees to: {agreed} (at {_time(standing.at)} UTC)")]
    if standing.restrictions:
        rows.append(("", f"restricted, so nothing is used: {', '.join(standing.restrictions)}"))
    show(rows)


@printer(consent.show_consent)
def _print_history(standing: ConsentStanding) -> None:
    _print_standing(standing)
    rows = []
    for decision in standing.history:
        times = map(_time, (decision.decided, decision.since, decision.until))
        details = decision.notice, decision.method, decision.by, decision.note
        rows.append((decision.act, decision.purpose or decision.reason, *times, *details))
    if rows:
        table(("ACT", "FOR", "DECIDED", "IN FORCE", "UNTIL", "NOTICE", "HOW", "BY", "NOTE"), rows)


@printer(consent.import_consent, warnings=lambda imported: imported.warnings)
def _print_import(imported: ConsentImport) -> None:
    rows = []
    for change in imported.changes[: None if imported.dry_run else _SHOWN_ROWS]:
        times = map(_time, (change.decided, change.until))
        rows.append(
            (change.line, change.subject, change.purpose, change.act, *times, change.effect)
        )
    table(("LINE", "SUBJECT", "PURPOSE", "ACT", "DECIDED", "UNTIL", "EFFECT"), rows)
    verb = "A dry run: would enter" if imported.dry_run else "Entered"
    print(f"{verb} {imported.entered} of {len(imported.changes)} decisions")


def _time(time: datetime | None) -> str | None:
    return f"{time:%F %R}" if time else None

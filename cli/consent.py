"""covey consent."""

import json
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from covey.cli.console import FleetFolder, Json, answer, progress_bars, show, table, tell
from covey.core.errors import InputError
from covey.core.protocol.consent import Method, Purpose

if TYPE_CHECKING:
    from covey.compliance.consent.decisions import Terms
    from covey.compliance.consent.standing import ConsentStanding

app = typer.Typer(help="Record what data subjects agree to.", no_args_is_help=True)
notice_app = typer.Typer(help="Keep the versions of the privacy notice.", no_args_is_help=True)
app.add_typer(notice_app, name="notice")

Subject = Annotated[str, typer.Argument(metavar="SUBJECT", help="As in `covey fleet list`.")]
Purposes = Annotated[
    list[Purpose], typer.Option("--purpose", case_sensitive=False, help="Repeat it for each.")
]
How = Annotated[Method, typer.Option(case_sensitive=False, help="How the subject made it known.")]
By = Annotated[str | None, typer.Option(metavar="NAME", help="Who decided, or took it down.")]
Note = Annotated[str | None, typer.Option(help="Such as where the form is filed.")]
_SHOWN_ROWS = 200


class DateOrder(StrEnum):
    DMY = "dmy"
    MDY = "mdy"
    YMD = "ymd"


@app.command()
def grant(
    subject: Subject,
    purposes: Purposes,
    until: Annotated[
        str | None, typer.Option(metavar="TIME", help="Its end, or its last day, in UTC.")
    ] = None,
    notice: Annotated[
        str | None, typer.Option(metavar="VERSION", help="That they saw. The newest, if not given.")
    ] = None,
    method: How = Method.UNSTATED,
    by: By = None,
    note: Note = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Record consent. A robot has it once all its subjects have given it."""
    from covey.core.text import dates
    from covey.server import subjects
    from covey.server.fleet import Fleet

    end = None if until is None else dates.read(until).end
    terms = _terms(method=method, notice=notice, until=end, by=by, note=note)
    _print(subjects.grant(Fleet(fleet), subject, purposes, terms), as_json)


@app.command()
def withdraw(
    subject: Subject,
    purposes: Purposes,
    method: How = Method.UNSTATED,
    by: By = None,
    note: Note = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """End consent: on the server at once, and on each robot at its next check-in."""
    from covey.server import subjects
    from covey.server.fleet import Fleet

    terms = _terms(method=method, by=by, note=note)
    _print(subjects.withdraw(Fleet(fleet), subject, purposes, terms), as_json)


@app.command("show")
def show_subject(
    subject: Subject,
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="In UTC. A date alone means that day's end.")
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Show what a subject agrees to, now or at another time, and all their decisions."""
    from covey.core.text import dates
    from covey.server import subjects
    from covey.server.fleet import Fleet

    asked = None if at is None else dates.read(at)
    time = asked.last if asked else None
    _print(standing := subjects.standing(Fleet(fleet), subject, time), as_json)
    if standing.history and not as_json:
        rows = [
            (decision.act, decision.purpose or decision.reason, *map(_time, times), *details)
            for decision in standing.history
            for times in [(decision.decided, decision.since, decision.until)]
            for details in [(decision.notice, decision.method, decision.by, decision.note)]
        ]
        table(("ACT", "FOR", "DECIDED", "IN FORCE", "UNTIL", "NOTICE", "HOW", "BY", "NOTE"), rows)


@app.command()
def receipt(
    subject: Subject,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A new JSON file.")] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Give a subject's consent receipt, with the fields of ISO/IEC TS 27560."""
    from covey.compliance.reports import receipts
    from covey.core.system.files import refuse_existing, write_atomically
    from covey.server.fleet import Fleet

    if out:
        refuse_existing(out)
    made = receipts.receipt(Fleet(fleet), subject)
    for missing in made.incomplete:
        tell("warning", f"the receipt lacks {missing}")
    text = made.model_dump_json(indent=2)
    if out:
        write_atomically(out, f"{text}\n".encode(), private=True)
    print(f"Wrote {out}" if out and not as_json else json.dumps(json.loads(text), indent=2))


@app.command("import")
def import_sheet(
    file: Annotated[Path, typer.Argument(help="CSV or xlsx.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show, and change nothing.")] = False,
    dates: Annotated[
        DateOrder | None, typer.Option(case_sensitive=False, help="How to read 01/02/2030.")
    ] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="Of times that name none. UTC otherwise.")
    ] = None,
    notice: Annotated[
        str | None, typer.Option(metavar="VERSION", help="For rows that name none.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook.")] = None,
    encoding: Annotated[str | None, typer.Option(metavar="NAME", help="Of a CSV file.")] = None,
    new_subjects: Annotated[
        bool, typer.Option("--new-subjects", help="Accept names that the fleet does not know.")
    ] = False,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A column, 'line 3' or a sheet that changes no decision. Repeat it for each.",
        ),
    ] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Enter the decisions of a spreadsheet, if all of it is understood. It is safe to run twice."""
    from covey.core.system.files import check
    from covey.server import consent_import
    from covey.server.fleet import Fleet

    given = {"order": dates and dates.value, "timezone": timezone, "notice": notice}
    reading = {"sheet": sheet, "encoding": encoding, "ignore": tuple(ignore or ())}
    options = check(
        consent_import.ImportOptions,
        {**given, **reading, "new_subjects": new_subjects},
        "an option",
    )
    try:
        with progress_bars() as progress:
            done = consent_import.import_sheet(
                Fleet(fleet), file, options, dry_run=dry_run, progress=progress
            )
    except consent_import.FaultsError as error:
        for fault in error.faults:
            tell("error", fault)
        raise InputError("nothing was imported; correct the lines above") from None
    for warning in done.warnings:
        tell("warning", warning)
    if as_json:
        print(done.model_dump_json())
        return
    rows = [
        (change.line, change.subject, change.purpose, change.act, *map(_time, times), change.effect)
        for change in done.changes[: None if dry_run else _SHOWN_ROWS]
        for times in [(change.decided, change.until)]
    ]
    table(("LINE", "SUBJECT", "PURPOSE", "ACT", "DECIDED", "UNTIL", "EFFECT"), rows)
    verb = "A dry run: would enter" if dry_run else "Entered"
    print(f"{verb} {done.entered} of {len(done.changes)} decisions")


@notice_app.command()
def add(
    version: Annotated[str, typer.Argument(help="A name that no other text has had.")],
    file: Annotated[Path, typer.Argument(help="Its text, in UTF-8.")],
    language: Annotated[str, typer.Option(metavar="CODE", help="Such as en or de-CH.")] = "en",
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """Keep a version of the notice. Later grants are under it."""
    from covey.compliance.consent import notices
    from covey.server.fleet import Fleet

    text = notices.read_text(file)
    with Fleet(fleet).transaction() as ledger:
        added = notices.add(ledger, version, text, language)
    fields = added.model_dump(mode="json", exclude={"text"})
    answer(as_json, fields, f"Notice {version} has the SHA-256 {added.sha256}")


@notice_app.command("show")
def show_notice(
    version: Annotated[str | None, typer.Argument(help="Without one, list them.")] = None,
    fleet: FleetFolder = Path(),
    as_json: Json = False,
) -> None:
    """List the notices, or print the text of one."""
    from covey.compliance.consent import notices
    from covey.server.fleet import Fleet

    with Fleet(fleet).reading() as connection:
        known = notices.listed(connection)
    if version is not None and version not in known:
        raise InputError(f"there is no notice {version!r}; see `covey consent notice show`")
    chosen = list(known.values()) if version is None else [known[version]]
    if as_json:
        print(json.dumps({"notices": [notice.model_dump(mode="json") for notice in chosen]}))
    elif version is None:
        rows = [
            (notice.version, notice.language, _time(notice.added), notice.sha256)
            for notice in chosen
        ]
        table(("VERSION", "LANGUAGE", "ADDED", "SHA-256"), rows)
    else:
        for line in chosen[0].text.splitlines():
            answer(False, None, line)


def _terms(**fields: object) -> "Terms":
    from covey.compliance.consent.decisions import Terms
    from covey.core.system.files import check

    return check(Terms, fields, "an option")


def _print(standing: "ConsentStanding", as_json: bool) -> None:
    if as_json:
        print(standing.model_dump_json())
        return
    agreed = ", ".join(standing.purposes) or "nothing"
    rows = [(standing.subject, f"agrees to: {agreed} (at {_time(standing.at)} UTC)")]
    if standing.restrictions:
        rows.append(("", f"restricted, so nothing is used: {', '.join(standing.restrictions)}"))
    show(rows)


def _time(time: datetime | None) -> str | None:
    return f"{time:%F %R}" if time else None

"""Enter the decisions of a spreadsheet: none if it has a fault, and none twice.

They go in by short transactions, so that other writers get their turns. Withdrawals go first, and
then each subject's newest grants. So an import that is cut short allows nothing that the whole
would not, beyond what was allowed before.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from pydantic import AwareDatetime, ValidationError
from sqlalchemy import Connection

from covey.compliance.consent import decisions, notices, sheet_layout, sheet_planning, sheet_rows
from covey.compliance.consent.sheet_layout import Ignored
from covey.compliance.consent.sheet_planning import ConsentChange, ImportPlanner
from covey.compliance.consent.sheet_rows import ConsentAnswer, ConsentRows
from covey.compliance.ledger.journal import EntryKind
from covey.compliance.requests import spellings, subject_requests
from covey.core.errors import InputError, Remedy, give
from covey.core.system.files import InputFile, read_limited
from covey.core.system.progress import Progress, silent
from covey.core.text import dates, sheets
from covey.core.text.names import folded
from covey.core.values import Digest, Value, describe, sha256
from covey.server.alerts import notifications
from covey.server.fleet import Fleet
from covey.server.storage.claims import claim
from covey.server.subjects import make_keys

_BATCH_SIZE = 250  # answers in one transaction


class _Import(Value):
    format: Literal[1] = 1
    sha256: Digest  # of the file
    began: AwareDatetime


_IMPORTS = EntryKind("consent-imports", _Import)  # each lasts while its import is unfinished


class ImportOptions(Value):
    order: dates.Order | None = None  # of day, month and year
    timezone: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    notice: str | None = None  # for rows that name none
    new_subjects: bool = False
    ignore: tuple[str, ...] = ()  # what the officer knows to change no decision


class ConsentImport(Value):
    dry_run: bool
    entered: int  # or that would be
    changes: tuple[ConsentChange, ...]
    warnings: tuple[str, ...]


class FaultsError(InputError):
    """All that is wrong with a sheet, each with its line."""

    def __init__(
        self, path: InputFile, faults: list[tuple[int, str]], remedy: Remedy | None = None
    ) -> None:
        self.faults = [f"{path} line {line}: {text}" for line, text in sorted(set(faults))]
        super().__init__("; ".join([*self.faults, "nothing was imported"]), remedy)


def import_sheet(
    fleet: Fleet,
    path: InputFile,
    options: ImportOptions = ImportOptions(),  # noqa: B008
    *,
    dry_run: bool = False,
    progress: Progress = silent,
) -> ConsentImport:
    """Check a whole CSV or Excel sheet of consent decisions, and then enter them.

    `options` say how to read it. Returns each decision with its effect, and the warnings; `dry_run`
    returns them and enters nothing. Raises `InputError`, with every fault and its line, before
    anything is entered.

        import_sheet(fleet, Path("consent.csv"), dry_run=True).changes
    """
    reading = _read(path, options)
    answers = _checked(fleet, path, reading, options)
    planner = ImportPlanner(answers, reading.warnings)
    batches = [answers[i : i + _BATCH_SIZE] for i in range(0, len(answers), _BATCH_SIZE)]
    if dry_run:
        for batch in batches:
            with fleet.reading() as connection:
                planner.decide(connection, fleet.clock.now(), batch, _erasing(connection))
    else:
        make_keys(fleet, (answer.subject for answer in answers))
        with _importing(fleet, sha256(read_limited(path, sheets.MAX_BYTES))):
            for batch in batches:
                with fleet.transaction() as ledger:
                    erasing = _erasing(ledger.connection)
                    new = planner.decide(ledger.connection, fleet.clock.now(), batch, erasing)
                    decisions.enter(ledger, new, planner.shortening)
                    planner.catch_up(ledger.connection, own=True)
                progress("Decisions", len(planner.outcomes), len(answers))
    return ConsentImport(
        dry_run=dry_run,
        entered=sum(not skipped for _, _, skipped in planner.outcomes),
        changes=planner.changes(fleet.clock.now()),
        warnings=tuple(planner.warnings),
    )


def report_unfinished(fleet: Fleet) -> None:
    """Send an alert for each import that was cut short."""
    try:
        imports = list(fleet.journal.entries(_IMPORTS))
    except FileNotFoundError:  # one has just finished
        return
    for started in imports:
        with claim(fleet.path, [f"{_IMPORTS.folder}/{started.sha256}"], wait=False) as has_stopped:
            if not (has_stopped and fleet.journal.find(_IMPORTS, started.sha256)):
                continue
            text = (
                f"The import of a consent sheet that began at {started.began:%F %R} UTC was cut "
                "short, so only some of its decisions may be entered. Import the same file again."
            )
            once = f"{started.sha256} {started.began}"
            notifications.queue_once(fleet, "consent.import_unfinished", text, once)
            with fleet.transaction():
                fleet.journal.discard(_IMPORTS, started.sha256)


@contextmanager
def _importing(fleet: Fleet, sha256: str) -> Iterator[None]:
    """Around an import, so that `report_unfinished` can tell if it was cut short."""
    with claim(fleet.path, [f"{_IMPORTS.folder}/{sha256}"]):
        with fleet.transaction():
            fleet.journal.record(_IMPORTS, sha256, _Import(sha256=sha256, began=fleet.clock.now()))
        yield
        with fleet.transaction():
            fleet.journal.discard(_IMPORTS, sha256)


def _erasing(connection: Connection) -> set[str]:
    active = subject_requests.listed(connection, active=True)
    return {request.subject for request in active if request.is_own_erasure}


def _read(path: InputFile, options: ImportOptions) -> ConsentRows:
    name, local, ignored = path.name, dates.zone(options.timezone), Ignored(options.ignore)
    sheet = sheets.read(
        path,
        sheet_layout.is_header,
        sheet_layout.HEADER,
        sheet=options.sheet,
        encoding=options.encoding,
    )
    reading = sheet_rows.read(sheet, options.order, local, options.notice, ignored)
    reading.silent = {line: text for line, text in reading.silent.items() if not ignored.has(text)}
    only_grants = {answer.agrees for answer in reading.answers} == {True}
    if not ignored.has(name) and only_grants and sheet_layout.refuses(name):
        doubt = "the file's name speaks against consent, yet every row gives it"
        remedy = f"say no in a column, {sheet_layout.or_ignore(name)}"
        reading.faults.append((sheet.header_line, f"{doubt}; {remedy}"))
    reading.warnings += [f"there is no {unused!r} to ignore" for unused in ignored.unused()]
    if not (reading.answers or reading.faults):
        raise InputError(f"{path}: no row below the header gives an answer; is it the right file?")
    return reading


def _checked(
    fleet: Fleet, path: InputFile, reading: ConsentRows, options: ImportOptions
) -> list[ConsentAnswer]:
    """The answers, in the order in which to enter them. Raises `FaultsError`."""
    faults, now = list(reading.faults), fleet.clock.now()
    with fleet.reading() as connection:
        versions, known = list(notices.listed(connection)), spellings.known(connection)
        answers = list(_respelt(reading.answers, connection, options, faults))
    faults += sheet_planning.contradictions(answers)
    for answer in answers:
        notice = answer.terms.notice if answer.agrees else None
        problems = notices.fault(versions, notice), sheet_planning.fault_in_time(answer, now)
        faults += [(answer.line, fault) for fault in problems if fault]
        try:
            spellings.SubjectName(subject=answer.subject)
        except ValidationError as error:
            faults.append((answer.line, describe(error)))
    subjects = {*map(folded, known), *(folded(answer.subject) for answer in answers)}
    for line, text in reading.silent.items():
        if folded(text) not in subjects:
            faults += sheet_layout.doubt_of_text(line, [text])
        reading.warnings.append(f"line {line} gives no answer, and was left out")
    if faults:
        options_that_help = "order", "timezone", "ignore", "new_subjects"
        raise FaultsError(path, faults, give("see also {}, {}, {} and {}", *options_that_help))
    return sorted(answers, key=sheet_planning.entry_order)


def _respelt(
    answers: list[ConsentAnswer],
    connection: Connection,
    options: ImportOptions,
    faults: list[tuple[int, str]],
) -> Iterator[ConsentAnswer]:
    """With the fleet's spelling of each name. A misspelt one must not pass for a withdrawal."""
    known, merges = spellings.known(connection), spellings.merges(connection)
    undecided = {name: group for group in spellings.all_undecided(connection) for name in group}
    by_fold = defaultdict(list)
    for name in sorted(known):
        by_fold[folded(name)].append(name)
    for answer in answers:
        name = merges.get(answer.subject, answer.subject)
        alike = [name] if name in known else by_fold[folded(name)]
        if name in undecided and not answer.agrees:
            faults.append((answer.line, f"{undecided[name]} have one name; {spellings.REMEDY}"))
        if not alike and options.new_subjects:
            alike.append(name)
        if len(alike) != 1:
            cause = f"may be any of {alike}" if alike else "is not a subject of this fleet"
            remedy = "" if alike else ", or accept new subjects"
            faults.append((answer.line, f"{name[:200]!r} {cause}; correct it{remedy}"))
        yield replace(answer, subject=alike[0] if alike else name)

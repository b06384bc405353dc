"""Enter the decisions of a spreadsheet: none if it has a fault, and none twice.

They go in by short transactions, so that other writers get their turns. Withdrawals go first, and
then each subject's newest grants. So an import that is cut short allows nothing that the whole
would not, beyond what was allowed before.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import ValidationError
from sqlalchemy import Connection, func, select

from covey.compliance.consent import decisions, notices, sheet_layout, sheet_rows
from covey.compliance.consent.history import ConsentRecord, History
from covey.compliance.consent.sheet_layout import Ignored
from covey.compliance.consent.sheet_rows import ConsentAnswer, ConsentRows
from covey.compliance.requests import spellings, subject_requests
from covey.compliance.tables.consent import consents
from covey.core.errors import InputError, Remedy, give
from covey.core.protocol.consent import Purpose
from covey.core.system.progress import Progress, silent
from covey.core.text import dates, sheets
from covey.core.text.names import folded
from covey.core.values import Label, Value, describe, sha256
from covey.server.backup import consent_recovery
from covey.server.fleet import Fleet
from covey.server.subjects import make_keys

Effect: TypeAlias = Literal["in force", "superseded", "expired", "known", "left out"]
_AT_A_TIME = 250  # answers in one transaction


class ImportOptions(Value):
    order: dates.Order | None = None  # of day, month and year
    timezone: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    notice: str | None = None  # for rows that name none
    new_subjects: bool = False
    ignore: tuple[str, ...] = ()  # what the officer knows to change no decision


class ConsentChange(Value):
    line: int
    subject: str
    purpose: Purpose
    act: Literal["granted", "withdrawn"]
    decided: datetime | None
    until: datetime | None
    effect: Effect


class ConsentImport(Value):
    dry_run: bool
    entered: int  # or that would be
    changes: tuple[ConsentChange, ...]
    warnings: tuple[str, ...]


class _Named(Value):
    subject: Label


class FaultsError(InputError):
    """All that is wrong with a sheet, each with its line."""

    def __init__(
        self, path: Path, faults: list[tuple[int, str]], remedy: Remedy | None = None
    ) -> None:
        self.faults = [f"{path} line {line}: {text}" for line, text in sorted(set(faults))]
        super().__init__("; ".join([*self.faults, "nothing was imported"]), remedy)


def import_sheet(
    fleet: Fleet,
    path: Path,
    options: ImportOptions = ImportOptions(),  # noqa: B008
    *,
    dry_run: bool = False,
    name: str | None = None,
    progress: Progress = silent,
) -> ConsentImport:
    """Check a whole sheet, and then enter it. `name` is the file's own, if `path` is a copy."""
    reading = _read(path, options, name or path.name)
    answers = _checked(fleet, path, reading, options)
    planner = _Planner(answers, reading.warnings)
    batches = [answers[at : at + _AT_A_TIME] for at in range(0, len(answers), _AT_A_TIME)]
    if dry_run:
        for batch in batches:
            with fleet.reading() as connection:
                planner.decide(connection, fleet.clock.now(), batch)
    else:
        make_keys(fleet, (answer.subject for answer in answers))
        with consent_recovery.importing(fleet, sha256(path.read_bytes())):
            for batch in batches:
                with fleet.transaction() as ledger:
                    new = planner.decide(ledger.connection, fleet.clock.now(), batch)
                    decisions.enter(ledger, new, planner.shortening)
                    planner.catch_up(ledger.connection, own=True)
                progress("Decisions", len(planner.outcomes), len(answers))
    return ConsentImport(
        dry_run=dry_run,
        entered=sum(not skipped for _, _, skipped in planner.outcomes),
        changes=planner.changes(fleet.clock.now()),
        warnings=tuple(planner.warnings),
    )


def _read(path: Path, options: ImportOptions, name: str) -> ConsentRows:
    local, ignored = dates.zone(options.timezone), Ignored(options.ignore)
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
    fleet: Fleet, path: Path, reading: ConsentRows, options: ImportOptions
) -> list[ConsentAnswer]:
    """The answers, in the order in which to enter them. Raises `FaultsError`."""
    faults, now = list(reading.faults), fleet.clock.now()
    with fleet.reading() as connection:
        versions, known = list(notices.listed(connection)), spellings.known(connection)
        answers = list(_named(reading.answers, connection, options, faults))
    faults += _contradictions(answers)
    for answer in answers:
        notice = answer.terms.notice if answer.agrees else None
        found = notices.fault(versions, notice), _fault_in_time(answer, now)
        faults += [(answer.line, fault) for fault in found if fault]
        try:
            _Named(subject=answer.subject)
        except ValidationError as error:
            faults.append((answer.line, describe(error)))
    subjects = {*map(folded, known), *(folded(answer.subject) for answer in answers)}
    for line, text in reading.silent.items():
        if folded(text) not in subjects:
            faults += sheet_layout.doubt_of_text(line, [text])
        reading.warnings.append(f"line {line} gives no answer, and was left out")
    if faults:
        options_that_help = "dates", "timezone", "ignore", "new_subjects"
        raise FaultsError(path, faults, give("see also {}, {}, {} and {}", *options_that_help))
    return sorted(answers, key=_turn)


def _turn(answer: ConsentAnswer) -> tuple[bool, str, bool, float]:
    newest_first = -answer.when.start.timestamp() if answer.when else 0
    return answer.agrees, answer.subject, not answer.when, newest_first


class _Planner:
    """Decides batch after batch. It reads each history once, and then only what others entered."""

    def __init__(self, answers: Sequence[ConsentAnswer], warnings: Sequence[str]) -> None:
        self.outcomes: list[
            tuple[ConsentAnswer, ConsentRecord, Effect | None]
        ] = []  # with why it was skipped
        self.shortening: set[str] = set()
        self.warnings = list(warnings)
        self._histories: dict[str, History] = {}
        self._ids: set[str] = set()
        self._seen = 0  # the number of the last record
        self._newest_grant = {
            (answer.subject, answer.purpose): answer.when.start
            for answer in reversed(answers)
            if answer.agrees and answer.when
        }

    def decide(
        self, connection: Connection, now: datetime, batch: Sequence[ConsentAnswer]
    ) -> list[tuple[ConsentRecord, decisions.Terms]]:
        """The records to enter."""
        self.catch_up(connection)
        unread = {answer.subject for answer in batch} - self._histories.keys()
        read = decisions.histories(connection, consents.c.subject.in_(unread))
        self._histories |= {subject: read[subject] for subject in unread}
        self._ids.update(record.id for history in read.values() for record in history.records)
        active = subject_requests.listed(connection, active=True)
        erasing = {request.subject for request in active if request.is_own_erasure}
        new = []
        for answer in batch:
            history = self._histories[answer.subject]
            record = _record(answer, history, now)
            if not (skipped := self._skipped(answer, record, answer.subject in erasing)):
                if record.until and history.is_shortened_by(record):
                    self.shortening.add(record.id)
                self._add(record)
                new.append((record, answer.terms))
            self.outcomes.append((answer, record, skipped))
        return new

    def catch_up(self, connection: Connection, *, own: bool = False) -> None:
        """Take in the records since the last call, unless they are this import's `own`."""
        if self._histories and not own:
            newer = decisions.histories(connection, consents.c.number > self._seen)
            for subject in newer.keys() & self._histories.keys():
                for record in newer[subject].records:
                    self._add(record)
        self._seen = connection.scalar(select(func.max(consents.c.number))) or 0

    def changes(self, now: datetime) -> tuple[ConsentChange, ...]:
        changes = [
            ConsentChange(
                line=answer.line,
                subject=answer.subject,
                purpose=answer.purpose,
                act="granted" if answer.agrees else "withdrawn",
                decided=answer.when and answer.when.start,
                until=record.until,
                effect=skipped
                or _effect(answer.purpose, record, self._histories[answer.subject], now),
            )
            for answer, record, skipped in self.outcomes
        ]
        return tuple(sorted(changes, key=lambda change: (change.line, change.purpose, change.act)))

    def _add(self, record: ConsentRecord) -> None:
        self._histories[record.subject].add(record)
        self._ids.add(record.id)

    def _skipped(
        self, answer: ConsentAnswer, record: ConsentRecord, is_erasing: bool
    ) -> Effect | None:
        """An answer with no date cannot be recognised, so it is compared with the last decision."""
        if record.id in self._ids:
            return "known"
        if answer.agrees and is_erasing:
            return self._left_out(answer, "no yes is entered until their erasure is complete")
        if answer.when or (last := self._histories[answer.subject].last(answer.purpose)) is None:
            return None
        is_same = (last.act, last.until, last.notice) == (record.act, record.until, record.notice)
        if not answer.agrees:  # it must also outrank the sheet's grants, which come later
            granted = self._newest_grant.get((answer.subject, answer.purpose))
            return "known" if is_same and not (granted and granted > last.decided) else None
        if is_same:
            return "known"
        cause = f"a yes with no date cannot replace the last decision on {answer.purpose}"
        return self._left_out(answer, cause)

    def _left_out(self, answer: ConsentAnswer, cause: str) -> Effect:
        self.warnings.append(f"line {answer.line}: {cause}")
        return "left out"


def _named(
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


def _contradictions(answers: list[ConsentAnswer]) -> Iterator[tuple[int, str]]:
    """A row that has the day of a grant and of its withdrawal does not contradict itself."""
    first: dict[object, ConsentAnswer] = {}
    for answer in answers:
        other = first.setdefault((answer.subject, answer.purpose, answer.when), answer)
        if other.line != answer.line and (
            other.agrees != answer.agrees
            or (answer.agrees and other.terms.until != answer.terms.until)
        ):
            yield (
                answer.line,
                f"line {other.line} answers otherwise for {answer.purpose}; add times",
            )


def _fault_in_time(answer: ConsentAnswer, now: datetime) -> str | None:
    when, until = answer.when, answer.terms.until
    if when and when.start > now:
        return f"{when.start:%F %R} UTC is still to come; correct it, or choose the time zone"
    if when and until and answer.agrees and until <= when.start:
        return "it ends before it was given; correct the dates"
    return None


def _record(answer: ConsentAnswer, history: History, now: datetime) -> ConsentRecord:
    """Within a day that has no hour, a grant comes first and a withdrawal last."""
    when, terms = answer.when, answer.terms
    fields: dict[str, object] = {"subject": answer.subject, "purpose": answer.purpose}
    if answer.agrees:
        fields |= {"act": "granted", "until": terms.until, "notice": terms.notice}
    else:
        fields |= {"act": "withdrawn"}
    times = {"decided": history.next_turn(now), "entered": now, "since": now}
    if when:
        said = "\n".join(map(str, [*fields.values(), when.start, when.end]))
        fields["id"] = sha256(said.encode())[:32]
        last = min(when.last, now)
        times |= (
            {"decided": when.start} if answer.agrees else {"decided": last, "since": when.start}
        )
    return ConsentRecord.model_validate({**fields, **times, "method": terms.method})


def _effect(purpose: Purpose, record: ConsentRecord, history: History, now: datetime) -> Effect:
    if history.last(purpose) != record:
        return "superseded"
    return "expired" if record.until and record.until <= now else "in force"

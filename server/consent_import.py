"""Enter the decisions of a spreadsheet: all of them or none, and none twice."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Literal, TypeAlias

from pydantic import ValidationError
from sqlalchemy import Connection

from covey.compliance import consent, consent_sheet, notices
from covey.compliance.consent import Terms
from covey.compliance.consent_sheet import Answer, Reading
from covey.compliance.history import History, Record
from covey.core import dates, sheets
from covey.core.consent import Purpose
from covey.core.errors import InputError
from covey.core.progress import Progress, silent
from covey.core.text.names import folded
from covey.core.values import Value, describe, sha256
from covey.server.fleet import Fleet
from covey.server.rights import spellings

Effect: TypeAlias = Literal["in force", "superseded", "expired", "known", "left out"]


class Options(Value):
    order: dates.Order | None = None  # of day, month and year
    timezone: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    notice: str | None = None  # for rows that name none
    new_subjects: bool = False


class Change(Value):
    line: int
    subject: str
    purpose: Purpose
    act: Literal["granted", "withdrawn"]
    decided: datetime | None
    until: datetime | None
    effect: Effect


class Imported(Value):
    dry_run: bool
    entered: int  # or that would be
    changes: tuple[Change, ...]
    warnings: tuple[str, ...]


class FaultsError(InputError):
    """All that is wrong with a sheet, each with its line."""

    def __init__(self, path: Path, faults: list[tuple[int, str]]) -> None:
        self.faults = [f"{path} line {line}: {text}" for line, text in sorted(set(faults))]
        super().__init__("; ".join([*self.faults, "nothing was imported"]))


def import_sheet(
    fleet: Fleet,
    path: Path,
    options: Options = Options(),  # noqa: B008
    *,
    dry_run: bool = False,
    progress: Progress = silent,
) -> Imported:
    reading = _read(path, options)
    if dry_run:
        with fleet.reading() as connection:
            changes, new = _plan(connection, fleet.clock.now(), path, reading, options)
    else:
        with fleet.transaction() as ledger:
            changes, new = _plan(ledger.connection, fleet.clock.now(), path, reading, options)
            consent.enter(ledger, new, progress)
    warnings = reading.warnings + [
        f"line {each.line}: a yes with no date cannot replace the last decision on {each.purpose}"
        for each in changes
        if each.effect == "left out"
    ]
    return Imported(dry_run=dry_run, entered=len(new), changes=changes, warnings=tuple(warnings))


def _read(path: Path, options: Options) -> Reading:
    local = dates.zone(options.timezone)
    sheet = sheets.read(
        path,
        consent_sheet.is_header,
        consent_sheet.HEADER,
        sheet=options.sheet,
        encoding=options.encoding,
    )
    try:
        reading = consent_sheet.read(sheet, options.order, local, options.notice)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not (reading.answers or reading.faults):
        raise InputError(f"{path}: no row below the header gives an answer; is it the right file?")
    return reading


def _plan(
    connection: Connection, now: datetime, path: Path, reading: Reading, options: Options
) -> tuple[tuple[Change, ...], list[tuple[Record, Terms]]]:
    faults, versions = list(reading.faults), list(notices.listed(connection))
    answers = list(_named(reading.answers, connection, options, faults))
    faults += _contradictions(answers)
    histories, new, outcomes = consent.histories(connection), [], []
    for answer in sorted(answers, key=lambda each: (each.subject, not each.when, each.agrees)):
        history = histories[answer.subject]
        try:
            record = _record(answer, history, now)
        except ValidationError as error:
            faults.append((answer.line, describe(error)))
            continue
        found = notices.fault(versions, record.notice), _fault_in_time(answer, now)
        faults += [(answer.line, each) for each in found if each]
        if not (skipped := _skipped(answer, record, history)):
            histories[answer.subject] = History([*history.records, record])
            new.append((record, answer.terms))
        outcomes.append((answer, record, skipped))
    if faults:
        raise FaultsError(path, faults)
    changes = [
        Change(
            line=answer.line,
            subject=answer.subject,
            purpose=answer.purpose,
            act="granted" if answer.agrees else "withdrawn",
            decided=answer.when and answer.when.start,
            until=record.until,
            effect=skipped or _effect(answer.purpose, record, histories[answer.subject], now),
        )
        for answer, record, skipped in outcomes
    ]
    return tuple(sorted(changes, key=lambda each: (each.line, each.purpose))), new


def _named(
    answers: list[Answer], connection: Connection, options: Options, faults: list[tuple[int, str]]
) -> Iterator[Answer]:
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
            remedy = "" if alike else ", or give --new-subjects"
            faults.append((answer.line, f"{name[:200]!r} {cause}; correct it{remedy}"))
        yield replace(answer, subject=alike[0] if alike else name)


def _contradictions(answers: list[Answer]) -> Iterator[tuple[int, str]]:
    """A row that has the day of a grant and of its withdrawal does not contradict itself."""
    first: dict[object, Answer] = {}
    for each in answers:
        other = first.setdefault((each.subject, each.purpose, each.when), each)
        if other.line != each.line and (
            other.agrees != each.agrees or (each.agrees and other.terms.until != each.terms.until)
        ):
            yield each.line, f"line {other.line} answers otherwise for {each.purpose}; add times"


def _fault_in_time(answer: Answer, now: datetime) -> str | None:
    when, until = answer.when, answer.terms.until
    if when and when.start > now:
        return f"{when.start:%F %R} UTC is still to come; correct it, or give --timezone"
    if when and until and answer.agrees and until <= when.start:
        return "it ends before it was given; correct the dates"
    return None


def _record(answer: Answer, history: History, now: datetime) -> Record:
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
    return Record.model_validate({**fields, **times, "method": terms.method})


def _skipped(answer: Answer, record: Record, history: History) -> Effect | None:
    """An answer with no date cannot be recognised, so it is compared with the last decision."""
    if answer.when:
        return "known" if any(each.id == record.id for each in history.records) else None
    if (last := history.last(answer.purpose)) is None:
        return None
    if (last.act, last.until, last.notice) == (record.act, record.until, record.notice):
        return "known"
    return "left out" if answer.agrees else None


def _effect(purpose: Purpose, record: Record, history: History, now: datetime) -> Effect:
    if history.last(purpose) != record:
        return "superseded"
    return "expired" if record.until and record.until <= now else "in force"

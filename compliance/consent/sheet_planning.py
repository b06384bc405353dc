"""Decide which records a sheet's answers add to the decisions that the fleet has already."""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import Literal, TypeAlias

from sqlalchemy import Connection, func, select

from covey.compliance.consent import decisions
from covey.compliance.consent.history import ConsentRecord, History
from covey.compliance.consent.sheet_rows import ConsentAnswer
from covey.compliance.tables.consent import consents
from covey.core.protocol.consent import Purpose
from covey.core.values import Value, sha256

Effect: TypeAlias = Literal["in force", "superseded", "expired", "known", "left out"]


class ConsentChange(Value):
    line: int
    subject: str
    purpose: Purpose
    act: Literal["granted", "withdrawn"]
    decided: datetime | None
    until: datetime | None
    effect: Effect


class ImportPlanner:
    """Decides batch after batch. It reads each history once, and then only what others entered."""

    def __init__(self, answers: Sequence[ConsentAnswer], warnings: Sequence[str]) -> None:
        # Each answer, its record, and why that was skipped, if it was.
        self.outcomes: list[tuple[ConsentAnswer, ConsentRecord, Effect | None]] = []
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
        self,
        connection: Connection,
        now: datetime,
        batch: Sequence[ConsentAnswer],
        erasing: Collection[str],
    ) -> list[tuple[ConsentRecord, decisions.Terms]]:
        """The records to enter. `erasing` are the subjects whose erasure is open."""
        self.catch_up(connection)
        unread = {answer.subject for answer in batch} - self._histories.keys()
        read = decisions.histories(connection, consents.c.subject.in_(unread))
        self._histories |= {subject: read[subject] for subject in unread}
        self._ids.update(record.id for history in read.values() for record in history.records)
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


def entry_order(answer: ConsentAnswer) -> tuple[bool, str, bool, float]:
    """A sort key that puts withdrawals first, and then each subject's newest grants."""
    newest_first = -answer.when.start.timestamp() if answer.when else 0
    return answer.agrees, answer.subject, not answer.when, newest_first


def contradictions(answers: list[ConsentAnswer]) -> Iterator[tuple[int, str]]:
    """A row that has the day of a grant and of its withdrawal does not contradict itself."""
    first: dict[object, ConsentAnswer] = {}
    for answer in answers:
        other = first.setdefault((answer.subject, answer.purpose, answer.when), answer)
        if other.line != answer.line and (
            other.agrees != answer.agrees
            or (answer.agrees and other.terms.until != answer.terms.until)
        ):
            fault = f"line {other.line} answers otherwise for {answer.purpose}; add times"
            yield answer.line, fault


def fault_in_time(answer: ConsentAnswer, now: datetime) -> str | None:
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
        identity = "\n".join(map(str, [*fields.values(), when.start, when.end]))
        fields["id"] = sha256(identity.encode())[:32]
        if answer.agrees:
            times["decided"] = when.start
        else:
            times |= {"decided": min(when.last, now), "since": when.start}
    return ConsentRecord.model_validate({**fields, **times, "method": terms.method})


def _effect(purpose: Purpose, record: ConsentRecord, history: History, now: datetime) -> Effect:
    if history.last(purpose) != record:
        return "superseded"
    return "expired" if record.until and record.until <= now else "in force"

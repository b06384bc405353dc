"""Enter and read decisions of consent and restriction. `history` has the rules."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import cache, partial
from itertools import groupby
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field
from sqlalchemy import ColumnElement, Connection, select

from covey.compliance.consent.history import Act, ConsentRecord, History
from covey.compliance.ledger.journal import EntryKind
from covey.compliance.ledger.log import Ledger
from covey.compliance.tables.consent import consent_remarks, consents
from covey.compliance.tables.sealed import Under, subject_key
from covey.core.errors import InputError
from covey.core.protocol.consent import Method, Purpose
from covey.core.values import Label, Value, sha256

Remark = Annotated[str, Field(max_length=1000, pattern=r"^[^\x00]*$")]
_FIELDS = [consents.c[name] for name in ConsentRecord.model_fields]


class Terms(Value):
    """The circumstances of a decision. Erasure takes `by` and `note`, which are free text."""

    method: Method = Method.UNSTATED
    notice: Label | None = None
    until: AwareDatetime | None = None
    by: Remark | None = None  # who decided or took it down, if not the subject
    note: Remark | None = None


class DecisionBatch(Value):
    """What one act entered, for the journal."""

    format: Literal[1] = 1
    records: tuple[ConsentRecord, ...]


CLOSING = EntryKind("consent-closing", DecisionBatch)  # those that end, shorten or restrict
OPENING = EntryKind("consent-opening", DecisionBatch)
PLAIN = Terms()


def grant(ledger: Ledger, subject: str, *purposes: Purpose, terms: Terms = PLAIN) -> None:
    if terms.until and terms.until <= ledger.clock.now():
        raise InputError(f"consent until {terms.until:%F %R} is over already; give a later end")
    shared = terms.model_dump(include={"method", "notice", "until"})
    _decide(
        ledger, subject, "granted", [shared | {"purpose": purpose} for purpose in purposes], terms
    )


def withdraw(ledger: Ledger, subject: str, *purposes: Purpose, terms: Terms = PLAIN) -> None:
    """It is entered even where there is no consent, so that no older grant can be imported."""
    fields = [{"purpose": purpose, "method": terms.method} for purpose in purposes]
    _decide(ledger, subject, "withdrawn", fields, terms)


def restrict(ledger: Ledger, subject: str, reason: str, note: str | None = None) -> None:
    """Keep the subject's data, and use none. `reason` is a code, such as `hold:ID`."""
    if reason not in history(ledger.connection, subject).restrictions():
        _decide(ledger, subject, "restricted", [{"reason": reason}], Terms(note=note))


def lift(ledger: Ledger, subject: str, reason: str, note: str | None = None) -> None:
    """End the restriction for that reason. Others stand."""
    if reason in history(ledger.connection, subject).restrictions():
        _decide(ledger, subject, "lifted", [{"reason": reason}], Terms(note=note))


def granted_by(connection: Connection, now: datetime, *subjects: str) -> frozenset[Purpose]:
    """What all of them agree to. Nothing, if one is restricted."""
    allowed = [history(connection, subject).allowed(now) for subject in subjects]
    return frozenset.intersection(*allowed) if allowed else frozenset()


def consenting(
    connection: Connection, now: datetime, purpose: Purpose, among: Collection[str] | None = None
) -> set[str]:
    """The subjects who agree to it, and are not restricted."""
    where = [] if among is None else [consents.c.subject.in_(among)]
    by_subject = histories_of(connection, purpose, *where)
    return {
        subject for subject, decisions in by_subject.items() if purpose in decisions.allowed(now)
    }


def restricted(connection: Connection) -> dict[str, list[str]]:
    """Each restricted subject's reasons."""
    by_subject = histories(connection, consents.c.act.in_(["restricted", "lifted"]))
    return {
        subject: reasons
        for subject, history in by_subject.items()
        if (reasons := history.restrictions())
    }


def history(connection: Connection, subject: str) -> History:
    return histories(connection, consents.c.subject == subject)[subject]


def histories_of(
    connection: Connection, purpose: Purpose, *where: ColumnElement[bool]
) -> defaultdict[str, History]:
    """Everyone's decisions on one purpose, with their restrictions."""
    return histories(
        connection, (consents.c.purpose == purpose) | consents.c.purpose.is_(None), *where
    )


def histories(connection: Connection, *where: ColumnElement[bool]) -> defaultdict[str, History]:
    by_subject = defaultdict(list)
    for row in connection.execute(select(*_FIELDS).where(*where).order_by(consents.c.number)):
        by_subject[row.subject].append(ConsentRecord.model_validate(row._asdict()))
    return defaultdict(
        History, {subject: History(history) for subject, history in by_subject.items()}
    )


def enter(
    ledger: Ledger,
    decisions: Sequence[tuple[ConsentRecord, Terms]],
    shortening: Collection[str] | None = None,
) -> None:
    """The journal has them before the transaction commits, so no crash can lose a withdrawal.

    A caller that has read the histories may give the ids of the grants that shorten a consent.
    """
    records, batches = [record for record, _ in decisions], defaultdict(list)
    known = cache(partial(history, ledger.connection))
    if shortening is None:
        ending = [record for record in records if record.until]
        shortening = {grant.id for grant in ending if known(grant.subject).is_shortened_by(grant)}
    for record in records:
        closes = record.id in shortening or record.act in ("withdrawn", "restricted")
        batches[CLOSING if closes else OPENING].append(record)
    store(ledger, records)
    for kind, batch in batches.items():
        ledger.journal.record(kind, secrets.token_hex(16), DecisionBatch(records=tuple(batch)))
    remarks = [
        {"record": record.id, "subject": record.subject} | _sealed(record.subject, terms)
        for record, terms in decisions
        if terms.by or terms.note
    ]
    if remarks:
        ledger.connection.execute(consent_remarks.insert(), remarks)


def store(ledger: Ledger, records: Sequence[ConsentRecord]) -> None:
    """Into the table and the ledger, whose entry commits to every field."""
    rows = []
    for (subject, act), group in groupby(records, lambda record: (record.subject, record.act)):
        alike = list(group)
        entry = ledger.append(
            f"consent.{act}",
            subject,
            purposes=sorted({record.purpose for record in alike if record.purpose}),
            records=[sha256(record.to_json()) for record in alike],
        )
        rows += [record.model_dump() | {"entry": entry} for record in alike]
    if rows:
        ledger.connection.execute(consents.insert(), rows)


def _sealed(subject: str, terms: Terms) -> dict[str, Under[str] | None]:
    texts = {"by": terms.by, "note": terms.note}
    return {
        name: Under(subject_key(subject), text) if text else None for name, text in texts.items()
    }


def _decide(
    ledger: Ledger, subject: str, act: Act, fields: Sequence[Mapping[str, object]], terms: Terms
) -> None:
    now = ledger.clock.now()
    decided = history(ledger.connection, subject).next_turn(now)
    shared = {"subject": subject, "act": act, "decided": decided, "entered": now, "since": now}
    distinct = {own.get("purpose"): own for own in fields}.values()
    enter(ledger, [(ConsentRecord.model_validate({**shared, **own}), terms) for own in distinct])

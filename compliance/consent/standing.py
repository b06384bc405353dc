"""Where one subject's consent stands at a time, with the decisions that led there."""

from datetime import datetime

from sqlalchemy import Connection, select

from covey.compliance.consent import decisions
from covey.compliance.consent.history import ConsentRecord
from covey.compliance.tables.consent import consent_remarks
from covey.core.protocol.consent import Purpose
from covey.core.values import Value


class ConsentDecision(ConsentRecord):
    by: str | None = None
    note: str | None = None


class ConsentStanding(Value):
    subject: str
    at: datetime
    purposes: tuple[Purpose, ...]  # that they agree to, restricted or not
    since: dict[Purpose, datetime]  # from when each of those has stood without a break
    restrictions: tuple[str, ...]
    decisions: tuple[ConsentDecision, ...]  # that count, one for each purpose that has any
    history: tuple[ConsentDecision, ...]  # all that there are, in the order that they were made


def standing_of(
    connection: Connection, subject: str, now: datetime, at: datetime | None = None
) -> ConsentStanding:
    """At the time `at`, or else now. `subject` is in the fleet's spelling."""
    history = decisions.history(connection, subject)
    rows = connection.execute(select(consent_remarks).filter_by(subject=subject))
    remarks = {row.record: {"by": row.by, "note": row.note} for row in rows}
    by_id = {
        record.id: ConsentDecision.model_validate(dict(record) | remarks.get(record.id, {}))
        for record in history.records
    }
    counting = (history.last(purpose, at) for purpose in Purpose)
    purposes = sorted(history.grants_at(at) if at else history.grants(now))
    began = {purpose: history.unbroken_since(purpose, at or now) for purpose in purposes}
    return ConsentStanding(
        subject=subject,
        at=at or now,
        purposes=tuple(purposes),
        since={purpose: time for purpose, time in began.items() if time},
        restrictions=tuple(history.restrictions(at)),
        decisions=tuple(by_id[record.id] for record in counting if record),
        history=tuple(by_id.values()),
    )

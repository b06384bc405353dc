"""One subject's decisions, and what follows from them. No I/O. The rules:

- The decision that was made last counts, in whatever order the records were entered.
- A grant is in force only from when it was entered, so no record makes the past lawful.
- A withdrawal is in force from when it was made, even if it was entered later.
- Of two decisions at one time, a backdated grant loses. Otherwise the later entry wins.
- A restriction forbids every use and ends no consent. Each reason is lifted by itself.
"""

import secrets
from bisect import insort
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, date, datetime, time, timedelta
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, AwareDatetime, Field

from covey.core.protocol.consent import Method, Purpose
from covey.core.protocol.grants import Gap
from covey.core.values import Label, Value

Act: TypeAlias = Literal["granted", "withdrawn", "restricted", "lifted"]
Reason = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,80}$")]  # a code, as it is kept
Instant = Annotated[AwareDatetime, AfterValidator(lambda time: time.astimezone(UTC))]


class ConsentRecord(Value):
    """The evidence that survives erasure."""

    id: str = Field(default_factory=lambda: secrets.token_hex(16))
    subject: Label
    act: Act
    purpose: Purpose | None = None  # of a grant or a withdrawal
    reason: Reason | None = None  # of a restriction or its lifting
    decided: Instant  # which puts the records in order
    entered: Instant
    since: Instant  # in force
    until: Instant | None = None
    notice: Label | None = None
    method: Method = Method.UNSTATED
    proof: str | None = None  # what a robot signed


class History:
    def __init__(self, records: Iterable[ConsentRecord] = ()) -> None:
        """`records` come in the order of their entry."""
        self.records = sorted(records, key=_rank)
        self._by_purpose = defaultdict[Purpose | None, list[ConsentRecord]](list)
        for record in self.records:
            self._by_purpose[record.purpose].append(record)

    def add(self, record: ConsentRecord) -> None:
        """Take in a record that was entered after all the others."""
        for records in self.records, self._by_purpose[record.purpose]:
            insort(records, record, key=_rank)

    def last(self, purpose: Purpose, when: datetime | None = None) -> ConsentRecord | None:
        """The decision that counts: of all, or of those in force by `when`."""
        for record in reversed(self._by_purpose[purpose]):
            if when is None or record.since <= when:
                return record
        return None

    def unbroken_since(self, purpose: Purpose, when: datetime) -> datetime | None:
        """The start of the consent that stands then. A grant that confirms it changes nothing."""
        own, began = self._by_purpose[purpose], None
        for since in sorted({record.since for record in own if record.since <= when}, reverse=True):
            last = self.last(purpose, since)
            ends = last.until if last and last.until else _NEVER
            if not last or last.act != "granted" or (ends < began if began else ends <= when):
                break
            began = since
        return began

    def grants(self, now: datetime) -> dict[Purpose, ConsentRecord]:
        """Every record counts, so that a clock that is set back undoes no withdrawal."""
        return _standing(map(self.last, Purpose), now)

    def grants_at(self, when: datetime) -> dict[Purpose, ConsentRecord]:
        return _standing((self.last(purpose, when) for purpose in Purpose), when)

    def agreed_on(self, day: date, purpose: Purpose) -> bool:
        """At any time of that day in UTC. The robot knows the hour, and the server only the day."""
        start = datetime.combine(day, time(), UTC)
        starts = [
            record.since for record in self.records if timedelta() < record.since - start < _DAY
        ]
        return any(_standing([self.last(purpose, when)], when) for when in (start, *starts))

    def gaps(self, purpose: Purpose, now: datetime) -> list[Gap]:
        """The times without consent, from the first decision on."""
        own = self._by_purpose[purpose]
        ends = {decision.until for decision in own if decision.until and decision.until <= now}
        gaps, since = [], None
        for when in sorted({decision.since for decision in own} | ends):
            if not _standing([self.last(purpose, when)], when):
                since = since or when
            elif since:
                gaps.append(Gap(purpose=purpose, since=since, until=when))
                since = None
        return [*gaps, Gap(purpose=purpose, since=since)] if since else gaps

    def restrictions(self, when: datetime | None = None) -> list[str]:
        acts = {
            record.reason: record.act
            for record in self.records
            if record.reason and (when is None or record.since <= when)
        }
        return sorted(reason for reason, act in acts.items() if act == "restricted")

    def allowed(self, now: datetime) -> frozenset[Purpose]:
        return frozenset(() if self.restrictions() else self.grants(now))

    def next_turn(self, now: datetime) -> datetime:
        """When a decision that is made now ranks: after all others, whatever the clock says."""
        return max(now, self.records[-1].decided) if self.records else now

    def is_shortened_by(self, grant: ConsentRecord) -> bool:
        standing = grant.purpose and self.grants(grant.entered).get(grant.purpose)
        return bool(standing and grant.until and grant.until < (standing.until or _NEVER))


_DAY = timedelta(days=1)
_NEVER = datetime.max.replace(tzinfo=UTC)


def _rank(record: ConsentRecord) -> tuple[datetime, bool]:
    return record.decided, record.act != "granted" or record.decided >= record.entered


def _standing(
    records: Iterable[ConsentRecord | None], when: datetime
) -> dict[Purpose, ConsentRecord]:
    return {
        record.purpose: record
        for record in records
        if record and record.purpose and record.act == "granted" and when < (record.until or _NEVER)
    }

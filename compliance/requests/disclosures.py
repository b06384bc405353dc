"""Who was given clips that a request covers, and so must be told of it."""

from collections import Counter
from collections.abc import Sequence
from datetime import date

from sqlalchemy import Connection, select

from covey.compliance.requests.scope import RequestScope
from covey.compliance.requests.subject_requests import RecordingSpan, Request
from covey.compliance.tables.erasure import disclosures
from covey.core.values import Value


class Recipient(Value):
    name: str
    clips: int
    notified: date | None = None


def recipients(
    connection: Connection, spans: Sequence[RecordingSpan], request: Request | None = None
) -> list[Recipient]:
    """Who was given clips of those days, and when each was told of the `request`."""
    days, counts = RequestScope(spans), Counter[str]()
    for row in connection.execute(select(disclosures).where(disclosures.c.robot.in_(days.periods))):
        if days.touches(row.robot, row.day):
            counts[row.recipient] += row.clips
    events = request.events if request else ()
    notified = {event.note: event.day for event in events if event.step == "recipient notified"}
    return [
        Recipient(name=name, clips=count, notified=notified.get(name))
        for name, count in sorted(counts.items())
    ]

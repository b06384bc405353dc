"""Erasure requests. One is complete only when every store and every robot has erased."""

import calendar
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Literal, TypeAlias

from sqlalchemy import Connection, select

from covey.compliance import consent
from covey.compliance.ledger import Ledger
from covey.compliance.tables.erasure import erasure_receipts, erasures
from covey.core.consent import Purpose
from covey.core.errors import RefusedError
from covey.core.values import Value

Law: TypeAlias = Literal["gdpr", "ccpa"]
Store: TypeAlias = Callable[[Connection, str], int]
"""Erases all that it holds of a subject, and says how many items that was."""

PROMISE = timedelta(days=30)


class Request(Value):
    id: str
    subject: str
    law: Law
    received: date
    due: date
    swept: datetime | None = None
    completed: datetime | None = None

    @property
    def status(self) -> Literal["pending", "completed"]:
        return "completed" if self.completed else "pending"


def due_date(received: date, law: Law) -> date:
    """Thirty days, or the GDPR's calendar month where that is shorter. The CCPA allows 45."""
    if law == "ccpa":
        return received + PROMISE
    year, month = received.year + received.month // 12, received.month % 12 + 1
    month_later = date(year, month, min(received.day, calendar.monthrange(year, month)[1]))
    return min(received + PROMISE, month_later)


def request(ledger: Ledger, subject: str, robots: Sequence[str], law: Law = "gdpr") -> Request:
    """All consent ends with the request, so that nothing new arrives."""
    today, connection = ledger.clock.now().date(), ledger.connection
    made = Request(
        id=secrets.token_hex(8), subject=subject, law=law, received=today, due=due_date(today, law)
    )
    consent.withdraw(ledger, subject, *Purpose)
    connection.execute(erasures.insert(), made.model_dump())
    for robot in robots:
        connection.execute(erasure_receipts.insert(), {"erasure": made.id, "robot": robot})
    ledger.append("erasure.requested", erasure=made.id, law=law, due=made.due)
    return made


def requests(connection: Connection) -> list[Request]:
    rows = connection.execute(select(erasures).order_by(erasures.c.due))
    return [Request.model_validate(row._asdict()) for row in rows]


def awaited_from(connection: Connection, robot: str) -> dict[str, str]:
    """The subject of each request that waits for the robot."""
    awaited = select(erasures.c.id, erasures.c.subject).join(erasure_receipts)
    rows = connection.execute(awaited.filter_by(robot=robot, signature=None))
    return {row.id: row.subject for row in rows}


def acknowledge(ledger: Ledger, erasure: str, robot: str, signature: bytes) -> None:
    receipt = erasure_receipts.update().filter_by(erasure=erasure, robot=robot, signature=None)
    if not ledger.connection.execute(receipt.values(signature=signature)).rowcount:
        raise RefusedError(f"erasure {erasure} does not wait for {robot}")
    ledger.append("erasure.robot_erased", erasure=erasure)


def due(connection: Connection) -> list[Request]:
    """The stores erase at once, and again when the last robot has. They wait for no robot."""
    return [
        each
        for each in requests(connection)
        if not each.completed and not (each.swept and _awaits_robots(connection, each))
    ]


def run(ledger: Ledger, stores: Mapping[str, Store]) -> None:
    connection, now = ledger.connection, ledger.clock.now()
    for each in due(connection):
        counts = {name: erase(connection, each.subject) for name, erase in stores.items()}
        counts["ledger bodies"] = ledger.erase(each.subject)
        if any(counts.values()):
            ledger.append("erasure.stores_erased", erasure=each.id, items=counts)
        completed = None if _awaits_robots(connection, each) else now
        times = {"swept": each.swept or now, "completed": completed}
        connection.execute(erasures.update().filter_by(id=each.id).values(times))
        if completed:
            ledger.append("erasure.completed", erasure=each.id)


def _awaits_robots(connection: Connection, request: Request) -> bool:
    awaited = select(erasure_receipts).filter_by(erasure=request.id, signature=None)
    return connection.execute(awaited).first() is not None

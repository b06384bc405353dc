"""The record of a subject's request, and when it is due.

It holds names, dates and counts, and outlives the data that it is about.
"""

from datetime import date, timedelta
from typing import Annotated, Literal, Self, TypeAlias

from dateutil.relativedelta import relativedelta
from pydantic import AwareDatetime, Field
from sqlalchemy import Connection, select

from covey.compliance.tables.erasure import concerned, requests
from covey.core.errors import InputError, see
from covey.core.protocol.gateway import Period
from covey.core.values import Digest, Label, Value

Law: TypeAlias = Literal["gdpr", "ccpa"]
Kind: TypeAlias = Literal["erasure", "access", "portability", "restriction"]
Status: TypeAlias = Literal["unverified", "pending", "held", "completed", "refused"]
Step: TypeAlias = Literal[
    "acknowledged",
    "identity checked",
    "identity not shown",
    "extended",
    "refused",
    "replied",
    "recipient notified",
    "lifted",
]
Words = Annotated[str, Field(max_length=2000, pattern=r"\S")]

PROMISE = timedelta(days=30)


class RequestEvent(Value):
    step: Step
    day: date
    note: Words  # how, why or who
    by: Label | None = None  # the console's user who recorded it
    final: bool | None = None  # of a reply: the work was done by then. Format 1 does not say


class RecordingSpan(Value):
    """A time in which a robot may have recorded someone."""

    robot: str
    period: Period
    passing: bool = False  # a teleoperator or a visitor: the rest of the day is other people's


class StoreProgress(Value):
    erased: int = 0  # counted in the transaction that erased them
    held: int = 0
    failure: str | None = None


class RobotProgress(Value):
    state: Literal["pending", "erased", "held", "lost"] = "pending"
    day: date | None = None
    reason: str | None = None  # that it is lost, or what its signature is worth
    statement: str | None = None  # that it signed
    signature: bytes | None = None
    clips: tuple[Digest, ...] = ()  # that it named, until they have gone
    episodes: int | None = None  # that it has erased; a robot with protocol 1 gives no count

    @property
    def count_in_words(self) -> str:
        """How many episodes the robot says that it erased. Empty until it has answered."""
        if self.episodes is not None:
            return f"Episodes erased: {self.episodes:,}"
        return "Its version of Covey gave no count of episodes" if self.statement else ""


class Scan(Value):
    time: AwareDatetime
    looked: dict[str, int]
    found: dict[str, int]  # by place, what should have gone
    strangers: int = 0  # files and folders in the fleet directory that are not Covey's


class Request(Value):
    """A subject's request, with all that has been done about it."""

    format: Literal[1, 2] = 2  # in 2, a robot's answer may count its episodes, and a reply be final
    id: str
    kind: Kind
    subject: Label
    law: Law
    channel: Label | None = None  # how it came
    received: date
    entered: AwareDatetime
    by: Label | None = None  # the console's user who entered it
    due: date
    verified: bool = True
    site: Label | None = None  # of a visit
    spans: tuple[RecordingSpan, ...] = ()
    events: tuple[RequestEvent, ...] = ()
    stores: dict[str, StoreProgress] = Field(default_factory=dict)
    robots: dict[str, RobotProgress] = Field(default_factory=dict)
    holds: tuple[str, ...] = ()  # that keep some of the data
    scan: Scan | None = None
    completed: AwareDatetime | None = None

    @property
    def status(self) -> Status:
        if self.last("refused"):
            return "refused"
        if self.completed:
            return "completed"
        if not self.verified:
            return "unverified"
        return "held" if self.holds and self.scan and not self.obstacles else "pending"

    @property
    def is_open(self) -> bool:
        return self.status not in ("completed", "refused")

    @property
    def restricts(self) -> bool:
        """An erasure or a restriction does from the moment that it is entered."""
        if self.kind == "restriction":
            return not (self.last("lifted") or self.last("refused"))
        return self.kind == "erasure" and self.is_open

    @property
    def erases(self) -> bool:
        return self.kind == "erasure" and self.verified and self.is_open

    @property
    def is_own_erasure(self) -> bool:
        """An open erasure of a subject, and not of a visit. It leaves no room for new consent."""
        return self.kind == "erasure" and self.is_open and self.site is None

    @property
    def answered(self) -> date | None:
        """The day of the refusal or the final reply. Until then, the deadline runs."""
        return min((event.day for event in self.events if self._is_answer(event)), default=None)

    @property
    def is_queued(self) -> bool:
        """Until the work is done and the subject has had an answer."""
        return self.is_open or not self.answered

    @property
    def legal_deadline(self) -> date:
        """An extension gives time to act. Under GDPR Article 12(4) it gives none to refuse."""
        is_extended = bool(self.last("extended")) and not (
            self.law == "gdpr" and self.last("refused")
        )
        return legal_date(self.received, self.law, extended=is_extended)

    def was_done_by(self, day: date) -> bool:
        """Whether a reply on that day could give the outcome. A hold is an outcome."""
        return self.completed.date() <= day if self.completed else self.status == "held"

    def _is_answer(self, event: RequestEvent) -> bool:
        if event.step != "replied":
            return event.step == "refused"
        return self.was_done_by(event.day) if event.final is None else event.final

    @property
    def has_failing_store(self) -> bool:
        return any(store.failure for store in self.stores.values())

    @property
    def obstacles(self) -> list[str]:
        """What keeps an erasure from completing, holds aside."""
        causes = [
            f"{name}: {store.failure}" for name, store in self.stores.items() if store.failure
        ]
        causes += [
            f"{name} has not acknowledged it"
            for name, progress in self.robots.items()
            if progress.state == "pending"
        ]
        remaining = self.scan.found if self.scan else {}
        return causes + [f"the scan found {count} in {place}" for place, count in remaining.items()]

    def last(self, step: Step) -> RequestEvent | None:
        return next((event for event in reversed(self.events) if event.step == step), None)

    @property
    def robots_without_clips(self) -> dict[str, RobotProgress]:
        """The robots' answers, without the hashes of the clips that they named."""
        answers = self.robots.items()
        return {robot: answer.model_copy(update={"clips": ()}) for robot, answer in answers}

    def with_progress(self, robots: dict[str, RobotProgress]) -> Self:
        """With these robots' new states. If it is still open, the stores will erase again."""
        return self.but(robots=self.robots | robots, scan=self.scan if self.completed else None)

    def but(self, **changes: object) -> Self:
        return self.model_copy(update={"format": 2} | changes)


def legal_date(received: date, law: Law, *, extended: bool = False) -> date:
    """It is never moved forward for a weekend."""
    if law == "ccpa":
        return received + timedelta(days=90 if extended else 45)
    return received + relativedelta(months=3 if extended else 1)


def due_date(received: date, law: Law) -> date:
    return min(received + PROMISE, legal_date(received, law))


def listed(
    connection: Connection,
    *,
    subject: str | None = None,
    robot: str | None = None,
    active: bool = False,
) -> list[Request]:
    """Open ones first, by due date. `active` leaves those that are open or restrict data."""
    query = select(requests.c.record).order_by(
        requests.c.closed.is_not(None), requests.c.due, requests.c.id
    )
    if subject is not None:
        query = query.where(requests.c.subject == subject)
    if robot is not None:
        query = query.join(concerned).where(concerned.c.robot == robot)
    if active:
        query = query.where(requests.c.closed.is_(None))
    return [Request.model_validate_json(record) for record in connection.scalars(query)]


def unanswered(connection: Connection) -> list[Request]:
    """Those whose deadline still runs, done or not, by due date."""
    query = select(requests.c.record).order_by(requests.c.due, requests.c.id)
    stored = map(Request.model_validate_json, connection.scalars(query).all())
    return [request for request in stored if not request.answered]


def open_erasure(connection: Connection, subject: str) -> Request | None:
    """The subject's own erasure that is not yet complete, if there is one."""
    active = listed(connection, subject=subject, active=True)
    return next((request for request in active if request.is_own_erasure), None)


def find(connection: Connection, name: str) -> Request:
    query = select(requests.c.record).where(requests.c.id == name)
    if not (name.isprintable() and (record := connection.scalar(query))):
        raise InputError(f"there is no request {name!r}", see("erasure list"))
    return Request.model_validate_json(record)

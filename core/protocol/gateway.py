"""What a robot and its server say to each other, training aside."""

from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Literal, Protocol, TypeAlias

from pydantic import AwareDatetime, Field, NonNegativeInt

from covey.core.protocol.consent import Purpose
from covey.core.protocol.grants import Gap, Grant, Withdrawal
from covey.core.protocol.health import HealthReport, Incident
from covey.core.protocol.identity import Certificate
from covey.core.values import Bytes32, Digest, Label, Name, Value, sha256

CHUNK_BYTES = 2**20  # of a clip or a download, at most
DATED_S = 1e9  # a smaller time is from the log's start, or from the robot's, and is no date
UNKNOWN_DAY = date(1970, 1, 1)  # stands for the day of something that may be from any time
PROTOCOL = 2  # of this robot software. The first release is 1, and sends no number
_LAST_S = 2e11  # a later time is no date that Python can hold
_MOST_CHARGES = 2**31 - 1
BUDGET_LOST, LEDGER_CONFLICT = "budget.json", "ledger-conflict"  # faults that wait for a person
PUT_BACK = "put-back"  # the fault of a directory that lacked charges or erasures
COPIED_ADVICE = (
    "neither trains or sends. Enrol the right one again in its own folder, with a token from "
    "`covey fleet invite ROBOT --again`, and delete the folder on the other"
)

NotReadyReason: TypeAlias = Literal[
    "no consent",
    "isolated",
    "wrong clock",
    "disk full",
    "budget lost",
    "copied",
    "ledger conflict",
    "conditions unknown",
    "not charging",
    "busy",
    "battery low",
    "too hot",
    "metered network",
    "release awaits idle",
]


class Enrolment(Value):
    """What a robot pins when it joins a fleet."""

    format: Literal[1] = 1
    certificate: Certificate
    fleet_key: Bytes32
    ledger_key: Bytes32
    release_root: bytes  # TUF root metadata


class FolderReport(Value):
    """What shows whether a robot's directory is damaged, or a copy. No log affects any of it."""

    start: Name  # random, for this start of the service
    follows: Name | None = None  # the last start that the directory knows the server to have heard
    charges: int | None = Field(default=None, ge=0, le=_MOST_CHARGES)  # none if the budget is lost
    erasures: tuple[str, ...] = ()  # that were carried out in it, named by `ErasureOrder.mark`
    faults: tuple[Name, ...] = Field(default=(), max_length=32)  # the names of damaged files


class Charges(Value):
    """How many answers a robot has charged. Each counts one, whatever episodes it had.

    The other fields show that the directory has not been put back since it checked in.
    """

    count: int = Field(ge=0, le=_MOST_CHARGES)
    start: Name | None = None  # of the robot's service
    erasures: tuple[str, ...] = ()  # as in a `FolderReport`


class CheckIn(Value):
    """The reason and the budget are given only with consent to monitoring."""

    ready: bool = False
    hindrance: NotReadyReason | None = None
    budget_tenths: int | None = Field(default=None, ge=0, le=10)  # that are left
    epsilon_left: float | None = Field(default=None, ge=0, le=10**4)  # to its least spent episode
    protocol: int = Field(default=PROTOCOL, ge=1, le=2**16)
    folder: FolderReport | None = None  # from the service; protocol 1 gives none


class Period(Value):
    """A stretch of time, with both its ends. An end that is left out is open.

    Every stored item has the period that it covers, and `overlaps` decides whether an erasure, a
    hold or a restriction reaches it. `Period()` is an unknown time, and overlaps every other.
    """

    since: AwareDatetime | None = None
    until: AwareDatetime | None = None

    @classmethod
    def of_seconds(cls, start_s: float, end_s: float) -> "Period":
        """From a log's own clock. It is unknown unless that clock gives dates."""
        if not DATED_S < start_s <= end_s < _LAST_S:
            return cls()
        return cls(
            since=datetime.fromtimestamp(start_s, UTC), until=datetime.fromtimestamp(end_s, UTC)
        )

    @classmethod
    def of_day(cls, day: date) -> "Period":
        """A day in UTC. It is unknown if only a clock that was never set would give that day."""
        start = datetime.combine(day, time.min, UTC)
        if start.timestamp() <= DATED_S:
            return cls()
        return cls(since=start, until=datetime.combine(day, time.max, UTC))

    def overlaps(self, other: "Period") -> bool:
        pairs = (self.since, other.until), (other.since, self.until)
        return all(since <= until for since, until in pairs if since and until)

    def holds(self, moment: datetime) -> bool:
        return (self.since or moment) <= moment <= (self.until or moment)

    def touches(self, day: date) -> bool:
        return self.overlaps(_of_day(day))

    @property
    def whole_days(self) -> "Period":
        since, until = (
            end and datetime.combine(end.astimezone(UTC).date(), at, UTC)
            for end, at in ((self.since, time.min), (self.until, time.max))
        )
        return Period(since=since, until=until)

    def within(self, other: "Period") -> "Period":
        """The part that it shares with a period that it overlaps."""
        since = max(filter(None, (self.since, other.since)), default=None)
        until = min(filter(None, (self.until, other.until)), default=None)
        return Period(since=since, until=until)


_of_day = lru_cache(maxsize=1024)(Period.of_day)  # it is asked for each of a fleet's clips


class Restraint(Value):
    """What was recorded in the period is neither used nor expired."""

    period: Period
    hold: bool = False  # a legal hold: it is not erased either


class ErasureOrder(Value):
    id: Name
    periods: tuple[Period, ...]  # in which the robot held the subject's data
    visits: tuple[Period, ...] = ()  # of a teleoperator or a visitor: only that time goes
    clips: tuple[Digest, ...] = ()  # that the server has from the days of the visits
    ended: AwareDatetime | None = None  # of one that is ordered again, for a copy that lacks it

    @staticmethod
    def mark(erasure: str, *, held: bool) -> str:
        """How a robot lists an erasure that it has carried out, wholly or around a legal hold."""
        return f"{erasure} held" if held else erasure

    def up_to_its_end(self) -> "ErasureOrder":
        """The order as visits, which leave what was recorded after the erasure had ended."""
        if (ended := self.ended) is None:
            return self
        past = (
            Period(since=period.since, until=min(period.until or ended, ended))
            for period in self.periods
        )
        return self.model_copy(update={"periods": (), "visits": (*self.visits, *past)})


class Orders(Value):
    time: AwareDatetime  # the server's
    check_in_s: float = Field(gt=0)
    consent: frozenset[Purpose] = frozenset()
    consent_since: AwareDatetime | None = None  # older logs are other subjects'
    erasures: tuple[ErasureOrder, ...] = ()  # that the robot has yet to acknowledge
    restraints: tuple[Restraint, ...] = ()
    hardware: Label
    release: int | None = None  # a hint: TUF decides
    directions: int = 0  # it changes when TUF has something new for this robot
    train: bool = False  # a run wants this robot
    isolated: bool = False
    dismissal: Literal["revoked", "retired"] | None = None  # it has left the fleet
    grants: tuple[Grant, ...] = ()  # with their ends, and with those that a restriction pauses
    restricted: bool = False  # it keeps all that it has, and uses none
    withdrawal_heard: str | None = None  # the last that the server has had from this robot
    gaps: tuple[Gap, ...] = ()  # in its present subjects' consent
    start_heard: str | None = None  # the start in the check-in's report, once the server keeps it
    charges: NonNegativeInt = 0  # the highest count that the server has had from this robot
    copied: bool = False  # two machines use its key


class ClipChunk(Value):
    """Without data, it asks where to go on from."""

    sha256: Digest  # of the whole clip
    size: int = Field(ge=1)
    offset: NonNegativeInt = 0
    data: bytes = Field(default=b"", max_length=CHUNK_BYTES)


class ErasureReceipt(Value):
    erasure: Name
    clips: tuple[Digest, ...] = ()  # of the order's, those not known to lie outside the visits
    held: bool = False  # a legal hold covers some of the time
    episodes: NonNegativeInt | None = None  # that it has removed in all; protocol 1 gives none
    signature: bytes = b""  # the robot's, on the statement

    @property
    def statement(self) -> str:
        named = sha256("".join(self.clips).encode())
        count = "" if self.episodes is None else f" {self.episodes}"
        return f"{self.erasure} {'held' if self.held else 'erased'} {named}{count}"


class Downloads(Protocol):
    """The files that a robot may fetch from its server."""

    def download(self, path: str, offset: int = 0) -> bytes | None:
        """A chunk of a file of the release repository, if there is one. The last is short."""


class Gateway(Downloads, Protocol):
    """A connection on which the server knows which robot is speaking.

    `InputError` means that the request will never do, `RefusedError` that a rule says no for now,
    and `ConnectionError` that the server cannot be reached or cannot work.
    """

    def check_in(self, state: CheckIn) -> Orders: ...

    def upload_clip(self, chunk: ClipChunk) -> int:
        """How many bytes of the clip the server holds. When that is all, the clip is stored."""

    def count_charges(self, charges: Charges) -> Charges:
        """The highest count that the server has had from this robot, with this one."""

    def report_health(self, report: HealthReport) -> None: ...

    def report_incident(self, incident: Incident) -> None: ...

    def withdraw_consent(self, withdrawal: Withdrawal) -> None: ...

    def acknowledge_erasure(self, receipt: ErasureReceipt) -> None: ...

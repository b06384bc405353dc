"""What a robot and its server say to each other, training aside. gateway.proto is made from it.

A field is annotated with its protobuf number, which never changes and is never used again. A field
that may be None is `optional` there, and an integer is a `uint32` unless it names another type.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from functools import lru_cache
from typing import Annotated, Generic, Literal, Protocol, TypeAlias, TypeVar

from pydantic import AwareDatetime, Field, NonNegativeInt, field_validator

from covey.core.protocol.consent import Purpose
from covey.core.protocol.grants import Gap, Grant, Withdrawal
from covey.core.protocol.health import HealthReport, Incident
from covey.core.protocol.identity import Certificate, Identity
from covey.core.values import Bytes32, Digest, Label, Name, Value, WireMessage, sha256

CHUNK_BYTES = 2**20  # of a clip or a download, at most
DATED_S = 1e9  # a smaller time is from the log's start, or from the robot's, and is no date
UNKNOWN_DAY = date(1970, 1, 1)  # stands for the day of something that may be from any time
PROTOCOL = 2  # of this robot software. The first release is 1, and sends no number
_LAST_S = 2e11  # a later time is no date that Python can hold
BUDGET_LOST, LEDGER_CONFLICT = "budget.json", "ledger-conflict"  # faults that wait for a person
PUT_BACK = "put-back"  # the fault of a directory that lacked charges or erasures
COPIED_ADVICE = (
    "neither trains or sends. Enrol the right one again in its own folder, with a token from "
    "`covey fleet invite ROBOT --again`, and delete the folder on the other"
)

_Charges = Annotated[int, Field(ge=0, lt=2**31)]
_Epsilon = Annotated[float, Field(ge=0, le=10**4)]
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


class Nothing(WireMessage, wire_name="Nothing"):
    pass


class EnrolRequest(WireMessage, wire_name="EnrolRequest"):
    identity: Annotated[Identity, 1]
    signing_request: Annotated[bytes, 2]  # PKCS #10 in DER, for a P-256 key


class EnrolReply(WireMessage, wire_name="EnrolReply"):
    enrolment: Annotated[bytes, 1]  # the robot's enrolment.json
    certificate: Annotated[bytes, 2]  # DER
    hardware: Annotated[str, 3]


class TlsCertificate(WireMessage, wire_name="TlsCertificate"):
    certificate: Annotated[bytes, 1]  # DER


class DirectoryReport(WireMessage, wire_name="FolderReport"):
    """What shows whether a robot's directory is damaged, or a copy. No log affects any of it."""

    start: Annotated[Name, 1]  # random, for this start of the service
    follows: Annotated[Name | None, 2] = None  # the last start that the server confirmed
    charges: Annotated[_Charges | None, 3] = None  # none if the budget is lost
    erasures: Annotated[tuple[str, ...], 4] = ()  # that were carried out in the directory
    faults: Annotated[tuple[Name, ...], 5] = Field(default=(), max_length=32)  # damaged files


class ChargeCount(WireMessage, wire_name="Charges"):
    """How many answers a robot has charged. Each counts one, whatever episodes it had.

    The other fields show that the directory has not been put back since it checked in.
    """

    count: Annotated[_Charges, 1]
    start: Annotated[Name | None, 2] = None  # of the robot's service
    erasures: Annotated[tuple[str, ...], 3] = ()  # as in its check-in


class CheckIn(WireMessage, wire_name="CheckInRequest"):
    """A robot's state. The reason and the budget are given only with consent to monitoring."""

    ready: Annotated[bool, 1] = False
    hindrance: Annotated[NotReadyReason | None, 2] = None
    budget_tenths: Annotated[int | None, 3] = Field(default=None, ge=0, le=10)  # that are left
    epsilon_left: Annotated[_Epsilon | None, 50] = None  # to its least spent episode
    protocol: Annotated[int, 4] = Field(default=PROTOCOL, ge=1, le=2**16)  # absent means 1
    folder: Annotated[DirectoryReport | None, 70] = None  # from the service; protocol 1 gives none

    @field_validator("protocol", mode="before")
    @classmethod
    def _absent_means_one(cls, protocol: int) -> int:
        """Protobuf reads a number that was not sent as 0."""
        return 1 if protocol == 0 else protocol


class Period(WireMessage, wire_name="Period"):
    """A stretch of time, with both its ends. An end that is left out is open.

    Every stored item has the period that it covers, and `overlaps` decides whether an erasure, a
    hold or a restriction reaches it. `Period()` is an unknown time, and overlaps every other.

        Period(since=datetime(2030, 3, 1, tzinfo=UTC), until=datetime(2030, 3, 8, tzinfo=UTC))
    """

    since: Annotated[AwareDatetime | None, 1] = None
    until: Annotated[AwareDatetime | None, 2] = None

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
        since = self.since and datetime.combine(self.since.astimezone(UTC).date(), time.min, UTC)
        until = self.until and datetime.combine(self.until.astimezone(UTC).date(), time.max, UTC)
        return Period(since=since, until=until)

    def within(self, other: "Period") -> "Period":
        """The part that it shares with a period that it overlaps."""
        since = max(filter(None, (self.since, other.since)), default=None)
        until = min(filter(None, (self.until, other.until)), default=None)
        return Period(since=since, until=until)


_of_day = lru_cache(maxsize=1024)(Period.of_day)  # it is asked for each of a fleet's clips


class RestrictedPeriod(WireMessage, wire_name="Restraint"):
    """What was recorded in the period is neither used nor expired."""

    period: Annotated[Period, 1]
    hold: Annotated[bool, 2] = False  # a legal hold: it is not erased either


class ErasureOrder(WireMessage, wire_name="ErasureOrder"):
    id: Annotated[Name, 1]
    periods: Annotated[tuple[Period, ...], 2]  # in which the robot held the subject's data
    visits: Annotated[tuple[Period, ...], 3] = ()  # a teleoperator's or visitor's time only
    clips: Annotated[tuple[Digest, ...], 4] = ()  # the server's, from the days of the visits
    ended: Annotated[AwareDatetime | None, 70] = None  # if it is repeated for an old copy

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


class Orders(WireMessage, wire_name="Orders"):
    """The server's answer to a check-in: the consent that stands, and what the robot must do."""

    time: Annotated[AwareDatetime, 1]  # the server's
    check_in_s: Annotated[float, 2] = Field(gt=0)
    consent: Annotated[frozenset[Purpose], 3] = frozenset()
    consent_since: Annotated[AwareDatetime | None, 4] = None  # older logs are other subjects'
    erasures: Annotated[tuple[ErasureOrder, ...], 5] = ()  # not acknowledged yet
    restraints: Annotated[tuple[RestrictedPeriod, ...], 30] = ()
    hardware: Annotated[Label, 6]
    release: Annotated[int | None, 7] = None  # a hint: TUF decides
    directions: Annotated[int, 10, "uint64"] = 0  # it changes when TUF has news for this robot
    train: Annotated[bool, 8] = False  # a run wants this robot
    isolated: Annotated[bool, 9] = False
    dismissal: Annotated[Literal["revoked", "retired"] | None, 60] = None  # revoked or retired
    grants: Annotated[tuple[Grant, ...], 20] = ()  # with those that a restriction pauses
    restricted: Annotated[bool, 21] = False  # it keeps all that it has, and uses none
    withdrawal_heard: Annotated[str | None, 22] = None  # the id of this robot's last withdrawal
    gaps: Annotated[tuple[Gap, ...], 23] = ()  # in its present subjects' consent
    start_heard: Annotated[str | None, 70] = None  # the check-in's start, once it is stored
    charges: Annotated[NonNegativeInt, 71] = 0  # the highest count that this robot has sent
    copied: Annotated[bool, 72] = False  # two machines use its key

    @field_validator("consent", mode="before")
    @classmethod
    def _known_purposes(cls, purposes: Iterable[str]) -> list[str]:
        """A newer server may know more purposes."""
        return [purpose for purpose in purposes if purpose in list(Purpose)]


class ClipChunk(WireMessage, wire_name="ClipChunk"):
    """A part of a clip. Without data, it asks where to go on from."""

    sha256: Annotated[Digest, 1]  # of the whole clip
    size: Annotated[int, 2] = Field(ge=1)
    offset: Annotated[NonNegativeInt, 3] = 0
    data: Annotated[bytes, 4] = Field(default=b"", max_length=CHUNK_BYTES)  # 1 MiB at most


class UploadState(WireMessage, wire_name="UploadState"):
    held: Annotated[int, 1]  # bytes; when it is the clip's size, the clip is stored


class DownloadRequest(WireMessage, wire_name="DownloadRequest"):
    path: Annotated[str, 1]  # in the TUF repository
    offset: Annotated[int, 2] = 0


class FileChunk(WireMessage, wire_name="FileChunk"):
    data: Annotated[bytes | None, 1] = None  # absent if there is no such file; the last is short


class FlowerRequest(WireMessage, wire_name="FlowerRequest"):
    """One call of Flower's Fleet API, which the gateway passes to the SuperLink."""

    route: Annotated[str, 1]
    body: Annotated[bytes, 2]
    timestamp: Annotated[str, 3]
    signature: Annotated[bytes, 4]  # on the timestamp, by the certificate's key


class FlowerReply(WireMessage, wire_name="FlowerReply"):
    body: Annotated[bytes, 1]


class ErasureReceipt(WireMessage, wire_name="ErasureReceipt"):
    erasure: Annotated[Name, 1]
    clips: Annotated[tuple[Digest, ...], 3] = ()  # those of the order that may lie in a visit
    held: Annotated[bool, 4] = False  # a legal hold covers some of the time
    episodes: Annotated[NonNegativeInt | None, 5] = None  # removed in all; not in protocol 1
    signature: Annotated[bytes, 2] = b""  # the robot's, on the statement

    @property
    def statement(self) -> str:
        """What the robot signs."""
        outcome = "held" if self.held else "erased"
        text = f"{self.erasure} {outcome} {sha256(''.join(self.clips).encode())}"
        return text if self.episodes is None else f"{text} {self.episodes}"


Download: TypeAlias = Callable[[str, int], bytes | None]
"""Gives a chunk of the file at a path, from an offset, if there is one. The last is short."""

RequestT = TypeVar("RequestT", bound=WireMessage)
ReplyT = TypeVar("ReplyT", bound=WireMessage)


@dataclass(frozen=True)
class Call(Generic[RequestT, ReplyT]):
    """One method of the gateway's service. `FleetGateway` answers it under its snake-case name."""

    name: str
    request: type[RequestT]
    reply: type[ReplyT]
    logged_as: str | None = None  # its name in `declared.py` and the log, if not the request's


# With a token's certificate. Every other call takes a robot's.
ENROL = Call("Enrol", EnrolRequest, EnrolReply, logged_as="Identity")
CHECK_IN = Call("CheckIn", CheckIn, Orders, logged_as="CheckIn")
ACKNOWLEDGE_ERASURE = Call("AcknowledgeErasure", ErasureReceipt, Nothing)
# A revoked robot may make none of the calls below.
RENEW = Call("Renew", Nothing, TlsCertificate, logged_as="Renewal")
WITHDRAW_CONSENT = Call("WithdrawConsent", Withdrawal, Nothing)
# An isolated robot may make none of the calls below, except to download TUF metadata.
REPORT_HEALTH = Call("ReportHealth", HealthReport, Nothing)
REPORT_INCIDENT = Call("ReportIncident", Incident, Nothing)
UPLOAD_CLIP = Call("UploadClip", ClipChunk, UploadState, logged_as="ClipOffer")
DOWNLOAD = Call("Download", DownloadRequest, FileChunk, logged_as="Download")
FLOWER = Call("Flower", FlowerRequest, FlowerReply, logged_as="Polling")
# Before and after each answer that is charged. The reply has the highest count so far.
COUNT_CHARGES = Call("CountCharges", ChargeCount, ChargeCount)

CALLS = {call.name: call for call in globals().values() if isinstance(call, Call)}


class Gateway(Protocol):
    """A connection on which the server knows which robot is speaking: gRPC, or in one process."""

    def call(self, call: Call[RequestT, ReplyT], request: RequestT) -> ReplyT:
        """Make a call, and give the server's reply.

        `InputError` means that the request will never do, `RefusedError` that a rule says no for
        now, and `ConnectionError` that the server cannot be reached or cannot work.
        """
